"""Measure the two bounds of docs/durability.md: the file's size under churn, and the owner's memory.

It prints a Markdown row for each case, and exits with 1 if any is over its bound.
"""

import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import replaydb
from benchmarks.timing import Scale
from replaydb._connection.election import Seat

MB = 10**6
ROW_SIZES = {"100B": 100, "10kB": 10_000, "1MB": MB}


@contextmanager
def meanwhile(work: Callable[[], object], pause: float) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(pause):
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def size_on_disk(path: Path) -> int:
    """The file and its logs."""
    total = 0
    for file in path.parent.glob(f"{path.name}*"):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


class Gauge:
    def __init__(self, path: Path) -> None:
        self.disk = self.memory = 0
        self._path, self._owner = path, psutil.Process(int(Seat(path).holder()[1]))

    def read(self) -> None:
        self.disk = max(self.disk, size_on_disk(self._path))
        self.memory = max(self.memory, self._owner.memory_info().rss)
        if sys.platform == "linux":  # the kernel's own peak misses nothing between two readings
            status = Path(f"/proc/{self._owner.pid}/status").read_text()
            self.memory = max(self.memory, 1024 * int(status.partition("VmHWM:")[2].split()[0]))


def analyse(db: replaydb.Store, outcomes: Counter[str]) -> None:
    """A quick query, then one that holds its snapshot for as long as it is allowed to."""
    for query in (
        "SELECT count(*), avg(reward), max(_time) FROM steps",
        "SELECT count(sleep_ms(20 + (reward > 2)::INT)) FROM steps",
    ):
        try:
            db.sql(query, timeout=10)
            outcomes["finished"] += 1
        except replaydb.Timeout:
            outcomes["timed out"] += 1
        except replaydb.QueryFailed as error:
            outcomes["gave way" if "writers needed" in str(error) else "failed"] += 1


def pour(buffer: replaydb.Buffer, row_bytes: int, total: int, sample: bool) -> None:
    rng, count = np.random.default_rng(0), max(1, 2 * MB // row_bytes)
    for _ in range(total // (count * (row_bytes + 36))):
        noise = np.frombuffer(rng.bytes(count * row_bytes), np.uint8).reshape(count, row_bytes)
        buffer.extend({"obs": noise, "reward": rng.random(count, np.float32)})
        if sample:
            buffer.sample(count)
    buffer.flush()


def measure(folder: Path, row_bytes: int, evict: str, budget: int | None, total: int, limit: int) -> tuple[str, bool]:
    path, outcomes = folder.resolve() / "run.duckdb", Counter[str]()
    with replaydb.open(path, memory_limit=limit) as db, replaydb.open(path, readonly=True) as analyst:
        fields = {"obs": ("uint8", (row_bytes,)), "reward": "float32"}
        buffer, gauge = db.buffer("steps", budget=budget, evict=evict, fields=fields), Gauge(path)
        with meanwhile(gauge.read, 0.005), meanwhile(partial(analyse, analyst, outcomes), 0.05):
            pour(buffer, row_bytes, total, sample=bool(budget) and evict == "lru")
            for _ in range(0 if budget else 30):
                buffer.sample(min(256, 8 * MB // row_bytes))
        if problems := db.check():
            raise SystemExit(problems)
        gauge.read()
    disk_bound, memory_bound = 3 * (budget or total) + 100 * MB, limit + 300 * MB
    queries = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
    sizes = " | ".join(f"{size / MB:,.0f}" for size in (gauge.disk, disk_bound, gauge.memory, memory_bound))
    return f"{sizes} | {queries}", gauge.disk <= disk_bound and gauge.memory <= memory_bound


def run(folder: Path, scale: Scale) -> None:
    print("| Case | File and log, MB | Bound | Owner's memory, MB | Bound | Queries |\n" + "|---" * 6 + "|")
    held, limit = True, 64 * MB
    for kind in ("fifo", "lru", "large"):
        for size, row_bytes in ROW_SIZES.items():
            budget = None if kind == "large" else 50 * MB
            with tempfile.TemporaryDirectory(dir=folder) as own:
                evict = "lru" if kind == "lru" else "fifo"
                row, within = measure(Path(own), row_bytes, evict, budget, scale(10 * (budget or limit)), limit)
            print(f"| {kind}-{size} | {row} |" + " over" * (not within), flush=True)
            held &= within
    if not held:
        raise SystemExit(1)
