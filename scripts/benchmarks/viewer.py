"""The viewer's pages as a store grows, and what looking costs a live run."""

import itertools
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

import replaydb
from benchmarks.timing import Results, Scale, duration, table
from benchmarks.transitions import add_then_sample, filled

Open = Callable[..., HTTPResponse]

PAGES = {
    "The run": "/?",
    "A buffer's overview": "/collection?name=steps",
    "Its rows": "/rows?name=steps",
    "Sorted and filtered": "/rows?name=steps&sort=reward&where=_id%252=0",
    "One row": "/row?name=steps&id=50",
    "An episode set's overview": "/collection?name=walks",
    "One episode": "/episode?name=walks&id={episode}",
    "An archive's steps": "/steps?name=archive",
    "One step's groups": "/groups?name=archive&step=0",
    "A search of its text": "/groups?name=archive&find=answer+77",
    "A search's overview": "/collection?name=tuning",
    "Its results": "/results?name=tuning",
    "One result": "/result?name=tuning&id={result}",
}
LOOKS = ["/?", "/collection?name=steps", "/rows?name=steps", "/rows?name=steps&sort=reward&where=_id%252=0"]


@contextmanager
def viewer(path: Path) -> Iterator[Open]:
    command = [sys.executable, "-m", "replaydb", "ui", str(path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            (host, token), opener = process.stdout.readline().strip().split("/?"), build_opener(ProxyHandler({}))
            yield lambda page, **headers: opener.open(Request(f"{host}{page}&{token}", headers=headers), timeout=600)
        finally:
            process.terminate()


def fill(path: Path, rows: int) -> dict[str, int]:
    rng, numbers = np.random.default_rng(0), np.arange(rows)
    with replaydb.open(path) as db:
        filled(db, "steps", rows)
        walks, length = db.episodes("walks"), min(rows, 500)
        for _ in range(rows // length):
            walks.add_episode(rng.random((length + 1, 4), np.float32), np.zeros(length, int), rng.random(length))
        texts = {"prompt": [f"Question {n // 8}" for n in numbers], "answer": [f"Answer {n}" for n in numbers]}
        db.buffer("archive").extend(texts | {"step": numbers // 512, "reward": rng.random(rows)})
        db.search("tuning").record_many([{"x": x} for x in rng.random(rows).tolist()], rng.random(rows))
        episode = db.sql("SELECT max(episode) FROM meta.episodes")[0][0].as_py()
        return {"episode": episode, "result": int(db["tuning"].top_k(1).ids[0])}


def timed_page(fetch: Open, page: str) -> tuple[float, float]:
    """The seconds until it says that it is still working, and until it is whole."""
    started, text, said = time.perf_counter(), b"", 0.0
    with fetch(page) as response:
        while piece := response.read1():
            text += piece
            said = said or (b"Still working" in text) * (time.perf_counter() - started)
    if failure := re.search(rb'role="alert">([^<]*)', text):
        raise RuntimeError(f"{page}: {failure[1].decode()}")
    return said, time.perf_counter() - started


def page_times(folder: Path, sizes: tuple[int, int], results: Results) -> None:
    times = {}
    for rows in sizes:
        ids = fill(path := folder / f"{rows}.duckdb", rows)
        with viewer(path) as fetch:
            for name, page in PAGES.items():
                times[name, rows] = np.median([timed_page(fetch, page.format(**ids)) for _ in range(3)], axis=0)
    small, large = sizes
    heading = ["Page", f"{small:,} rows", f"{large:,} rows", "Says that it is still working after"]
    table(heading, [[name, *map(duration, (times[name, small][1], *times[name, large][::-1]))] for name in PAGES])
    slowest = max(times[name, large][0] / times[name, small][1] for name in PAGES)
    results.target("A page says that it is still working at the large size / whole at the small", slowest, at_most=3)


def slowing(folder: Path, rows: int, seconds: float, results: Results) -> None:
    """The run takes turns alone and while one reader follows it and another asks for page after page."""
    with replaydb.open(path := folder / "live.duckdb") as db:
        steps = filled(db, "steps", rows, capacity=rows, evict="fifo")
        rates, drawn = {False: [], True: []}, []

        def look(pages: list[str], rest: float, stop: threading.Event, **headers: str) -> None:
            for page in itertools.cycle(pages):
                with suppress(OSError, HTTPException), fetch(page, **headers) as response:  # it ends under a reader
                    while not stop.is_set() and (piece := response.read1()):
                        drawn.append(piece.count(b"data-seconds="))
                if stop.wait(rest):
                    return

        def rate() -> float:
            count, end = 0, time.monotonic() + seconds
            while time.monotonic() < end:
                add_then_sample(steps)
                count += 1
            return count / seconds

        with viewer(path) as fetch:
            rate()
            for is_watched in (False, True, True, False) * 2:
                stop = threading.Event()
                readers = [
                    threading.Thread(target=look, args=(LOOKS, 0, stop)),
                    threading.Thread(target=look, args=(LOOKS[1:2], 2, stop), kwargs={"Follow": "live"}),
                ] * is_watched
                for reader in readers:
                    reader.start()
                rates[is_watched].append(rate())
                stop.set()
    print(f"While it was watched, {sum(drawn):,} parts of pages were sent.\n")
    turns = ([label, ", ".join(f"{n:,.0f}" for n in rates[on])] for label, on in (("Alone", False), ("Watched", True)))
    table(["The run", "Steps a second in each turn"], turns)
    results.target("A step of a run while it is watched / alone", sum(rates[False]) / sum(rates[True]), at_most=1.05)


def run(folder: Path, scale: Scale) -> None:
    results = Results()
    page_times(folder, (scale(10_000), scale(1_000_000)), results)
    slowing(folder, scale(1_000_000), scale(1200) / 100, results)
    results.show()
