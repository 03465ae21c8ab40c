"""Size and opening time of a file with 3,150 searches of 30 rows each."""

import time
from pathlib import Path

import numpy as np

import replaydb
from benchmarks.timing import Scale

SEARCHES, ROWS = 3150, 30


def run(folder: Path, scale: Scale) -> None:
    rng, path, count = np.random.default_rng(0), folder / "searches.duckdb", scale(SEARCHES)
    started = time.perf_counter()
    with replaydb.open(path) as db:
        for number in range(count):
            search = db.search(f"graph {number}", reference=1)
            fields = {"utilisation": rng.random((ROWS, 8), "float32")}
            search.record_many(rng.integers(8, size=(ROWS, 20)), rng.random(ROWS), fields, on_policy=True)
    print(f"written in {time.perf_counter() - started:.0f} s, {path.stat().st_size / 1e6:.1f} MB")
    started = time.perf_counter()
    with replaydb.open(path) as db:
        best = db.search(f"graph {count - 1}").top_k(5)
        print(f"opened and read {len(best)} rows in {time.perf_counter() - started:.2f} s")
        started = time.perf_counter()
        print(f"summed up {len(db.stats()):,} searches in {time.perf_counter() - started:.2f} s")
        print("problems:", db.check())
