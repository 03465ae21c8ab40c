"""Measure the bounds of docs/durability.md: the file's size under churn, the cache's, and the owner's memory.

It prints a Markdown row for each case, and exits with 1 if any is over its bound.
"""

import os
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

import replaydb
from benchmarks.timing import Scale
from replaydb._transport.election import Seat

MB = 10**6
LIMIT = 64 * MB
ROW_SIZES = {"100 B": 100, "10 kB": 10_000, "1 MB": MB}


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


def size_of_caches(path: Path, pid: int) -> int:
    """Cache files have no names, so they are found among the owner's descriptors, which only Linux lists."""
    sizes = {}
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            if f"{path.name}.scratch" in (target := str(link.readlink())) and target.endswith("(deleted)"):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())


class Gauge:
    def __init__(self, path: Path) -> None:
        self.disk = self.caches = self.memory = 0
        self._path, self._owner = path, psutil.Process(int(Seat(path).holder()[1]))

    def read(self) -> None:
        self.disk = max(self.disk, size_on_disk(self._path))
        self.caches = max(self.caches, size_of_caches(self._path, self._owner.pid))
        self.memory = max(self.memory, self._owner.memory_info().rss)
        if sys.platform == "linux":  # the kernel's own peak misses nothing between two readings
            status = Path(f"/proc/{self._owner.pid}/status").read_text()
            self.memory = max(self.memory, 1024 * int(status.partition("VmHWM:")[2].split()[0]))


def analyse(db: replaydb.Store, outcomes: Counter[str]) -> None:
    """A quick query, then one that holds its snapshot for as long as it is allowed to."""
    for query in (
        "SELECT count(*), max(_time) FROM steps",
        "SELECT count(sleep_ms(20 + (_bytes < 0)::INT)) FROM steps",
    ):
        try:
            db.sql(query, timeout=10)
            outcomes["finished"] += 1
        except replaydb.Timeout:
            outcomes["timed out"] += 1
        except replaydb.QueryFailed as error:
            outcomes["gave way" if "writers needed" in str(error) else "failed"] += 1


class Case(NamedTuple):
    """`make` defines the collection "steps", and `work` writes about `total` bytes, of which `kept` stay."""

    make: Callable[[replaydb.Store], object]
    work: Callable[[replaydb.Store, int], None]
    total: int
    kept: int


def rows_case(row_bytes: int, budget: int | None, evict: str = "fifo") -> Case:
    def make(db: replaydb.Store) -> None:
        db.buffer("steps", budget=budget, evict=evict, fields={"obs": ("uint8", (row_bytes,)), "reward": "float32"})

    def work(db: replaydb.Store, total: int) -> None:
        buffer, rng, count = db["steps"], np.random.default_rng(0), max(1, 2 * MB // row_bytes)
        for _ in range(total // (count * (row_bytes + 36))):
            noise = np.frombuffer(rng.bytes(count * row_bytes), np.uint8).reshape(count, row_bytes)
            buffer.extend({"obs": noise, "reward": rng.random(count, np.float32)})
            if evict == "lru":
                buffer.get(rng.choice(buffer.ids(), count))
        buffer.flush()
        for _ in range(0 if budget else 30):
            buffer.sample(min(256, 8 * MB // row_bytes))

    return Case(make, work, 10 * (budget or LIMIT), budget or 10 * LIMIT)


def curves(db: replaydb.Store, total: int) -> None:
    """A query after each result makes it a transaction of its own, which DuckDB logs with all the lists before it."""
    search, rng = db["steps"], np.random.default_rng(0)
    for action in range(total // 800):
        search.evaluate(action, lambda _: replaydb.Result(1.0, {"curve": rng.random(100)}))
        db.sql("SELECT count(*) FROM steps")


def two_searches(db: replaydb.Store, total: int) -> None:
    large, small = db["steps"], db.search("small", budget=MB)
    for action in range(total // 100_000):
        large.record(action, 1.0, {"blob": os.urandom(100_000)})
        small.record_many(range(5 * action, 5 * action + 5), [1.0] * 5)


def mixed_sizes(db: replaydb.Store, total: int) -> None:
    buffer = db["steps"]
    buffer.extend({"blob": [b"x"] * 100_000})
    for _ in range(total // MB):
        buffer.add({"blob": os.urandom(MB)})


def many_fields(db: replaydb.Store, total: int) -> None:
    for _ in range(max(1, total // 2**15)):
        db["steps"].add({f"x{n}": float(n) for n in range(4096)})
        db.flush()


def updates_case(make_values: Callable[[int], object]) -> Case:
    """Rows of 2 kB of which one field, of 2 kB more, is written again and again in scattered runs."""
    count = 12_500

    def work(db: replaydb.Store, total: int) -> None:
        buffer, rng = db["steps"], np.random.default_rng(0)
        ids = np.concatenate(
            [buffer.extend({"obs": rng.random((500, 256)), "value": make_values(500)}) for _ in range(count // 500)]
        )
        for _ in range(total // (1024 * 2048)):
            runs = rng.integers(count - 64, size=(16, 1)) + np.arange(64)
            buffer.update(ids[runs.ravel()], {"value": make_values(1024)})

    return Case(plain_buffer, work, 300 * MB, count * (4096 + 32))


def vector_case(envs: int) -> Case:
    """Each environment has an episode open, whose record is written again with every transaction."""

    def work(db: replaydb.Store, total: int) -> None:
        writer, rng = db["steps"].vector_writer(envs), np.random.default_rng(0)
        ended = np.ones(envs, bool)
        for _ in range(max(2, total // (envs * 250))):
            obs = rng.random((envs, 48), np.float32)
            writer.reset(obs, mask=ended)
            writer.step(obs[:, 0], obs[:, 1], obs, ended := rng.random(envs) < 0.005)

    return Case(lambda db: db.episodes("steps", budget=50 * MB), work, 500 * MB, 50 * MB)


def plain_buffer(db: replaydb.Store) -> None:
    db.buffer("steps")


CASES = {
    **{f"FIFO churn, rows of {name}": rows_case(size, 50 * MB) for name, size in ROW_SIZES.items()},
    **{f"LRU churn, rows of {name}": rows_case(size, 50 * MB, "lru") for name, size in ROW_SIZES.items()},
    **{f"Ten times the limit, rows of {name}": rows_case(size, None) for name, size in ROW_SIZES.items()},
    **{f"Churn with {envs:,} open episodes": vector_case(envs) for envs in (4096, 40_960)},
    "Results with 100 floats, one at a time": Case(lambda db: db.search("steps", budget=10 * MB), curves, MB, 10 * MB),
    "Two searches, with rows of 100 kB and tiny ones": Case(
        lambda db: db.search("steps", budget=19 * MB), two_searches, 500 * MB, 20 * MB
    ),
    "100,000 rows of 1 B, and 300 of 1 MB": Case(plain_buffer, mixed_sizes, 300 * MB, 305 * MB),
    "Updates of arrays": updates_case(lambda count: np.random.default_rng().random((count, 256))),
    "Updates of bytes": updates_case(lambda count: [os.urandom(2048) for _ in range(count)]),
    "Rows of 4,096 fields": Case(plain_buffer, many_fields, 2**17, 2**17),
}


def measure(folder: Path, case: Case, scale: Scale) -> tuple[str, bool]:
    path, outcomes = folder.resolve() / "run.duckdb", Counter[str]()
    with replaydb.open(path, memory_limit=LIMIT) as db, replaydb.open(path, readonly=True) as analyst:
        case.make(db)
        gauge = Gauge(path)
        with meanwhile(gauge.read, 0.005), meanwhile(partial(analyse, analyst, outcomes), 0.05):
            case.work(db, scale(case.total))
            db.flush()
        if problems := db.check():
            raise SystemExit(problems)
        gauge.read()
    peaks = [
        (gauge.disk, 3 * case.kept + 100 * MB),
        (gauge.caches, 2 * case.kept + 64 * 2**20),
        (gauge.memory, LIMIT + 300 * MB),
    ]
    queries = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
    sizes = " | ".join(f"{size / MB:,.0f}" for pair in peaks for size in pair)
    return f"{sizes} | {queries}", all(peak <= bound for peak, bound in peaks)


def run(folder: Path, scale: Scale) -> None:
    print(
        "| Case | File and logs, MB | Bound | Cache, MB | Bound | Owner's memory, MB | Bound | Queries |\n"
        + "|---" * 8
        + "|"
    )
    held = True
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory(dir=folder) as own:
            row, within = measure(Path(own), case, scale)
        print(f"| {name} | {row} |" + " over" * (not within), flush=True)
        held &= within
    if not held:
        raise SystemExit(1)
