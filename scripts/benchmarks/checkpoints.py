"""What checkpoints cost: to make, to hold while rows are evicted, and to go back to."""

import itertools
import pickle
from pathlib import Path

import numpy as np

import replaydb
from benchmarks.buffers import full_sb3
from benchmarks.timing import Results, Scale, race, timed
from benchmarks.transitions import BATCH, filled, transitions

NAMES = map(str, itertools.count())


def making(folder: Path, scale: Scale, results: Results) -> None:
    stock = full_sb3(transitions(scale(1_000_000)))

    def pickle_stock() -> None:
        with (folder / "stock.pkl").open("wb") as file:
            pickle.dump(stock, file, pickle.HIGHEST_PROTOCOL)

    with replaydb.open(folder / "small.duckdb") as small, replaydb.open(folder / "large.duckdb") as large:
        filled(small, "steps", scale(10_000))
        filled(large, "steps", scale(1_000_000), capacity=scale(1_000_000))
        works = {
            "10,000 rows": lambda: small.checkpoint(next(NAMES), keep=3),
            "a million rows": lambda: large.checkpoint(next(NAMES), keep=3),
        }
        median = results.add("`checkpoint`", race(works, 5, 10) | race({"pickling SB3's million": pickle_stock}, 1, 3))
    ours = median["a million rows"]
    results.target("`checkpoint` at a million rows / at 10,000", ours / median["10,000 rows"], at_most=2)
    results.target("`checkpoint` / pickling SB3's buffer", ours / median["pickling SB3's million"], at_most=0.05)


def rewinding(folder: Path, scale: Scale, results: Results) -> None:
    """Both end with a sample, since that is what loads the rows' index."""
    changed, clock = transitions(scale(10_000)), {"open": [], "rewind": []}
    for _ in range(3):
        stores = []
        clock["open"].append(timed(lambda: (stores.append(replaydb.open(folder / "large.duckdb")), sample(stores[0]))))  # noqa: B023
        with stores[0] as db:
            db.checkpoint(name := next(NAMES), keep=1)
            db["steps"].extend(changed)
            db.flush()
            clock["rewind"].append(timed(lambda: (db.rewind(name), sample(db))))
    median = results.add("To the first sample of a million", {work: np.array(times) for work, times in clock.items()})
    results.target("`rewind` over 10,000 rows / `open`", median["rewind"] / median["open"], at_most=1.5)


def sample(db: replaydb.Store) -> None:
    db["steps"].sample(BATCH)


def holding(folder: Path, scale: Scale, results: Results) -> None:
    """Every row that is evicted is one that a checkpoint needs."""
    rows, chunk = scale(300_000), transitions(scale(1000))
    with replaydb.open(folder / "free.duckdb") as free, replaydb.open(folder / "held.duckdb") as held:

        def turn(db: replaydb.Store) -> None:
            if db is held:
                db.checkpoint(next(NAMES), keep=3)
            steps = db["steps"]
            for _ in range(100):
                steps.extend(chunk)
            db.sql("SELECT 1")  # so that the tables have it all

        for db in (free, held):
            filled(db, "steps", rows, capacity=rows)
        times = race({"no checkpoint": lambda: turn(free), "three checkpoints": lambda: turn(held)}, 1, 12)
    results.add("100 x `extend(1,000)` with eviction", times)
    ratio = times["three checkpoints"].mean() / times["no checkpoint"].mean()
    results.target("Adding with three checkpoints held / with none, means", ratio, at_most=1.5)


def run(folder: Path, scale: Scale) -> None:
    results = Results()
    for part in (making, rewinding, holding):
        part(folder, scale, results)
    results.show()
