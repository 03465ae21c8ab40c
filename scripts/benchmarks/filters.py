"""Sampling and `top_k` under `where=`, with a row added before each call."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import replaydb
from benchmarks.timing import Results, Scale, Work, race
from benchmarks.transitions import BATCH, RNG, ROW, filled

SIMPLE, OTHER = "obs[1] > ? AND NOT done", "sqrt(obs[1]) > ? AND NOT done"


def after_add(buf: replaydb.Buffer, call: Callable, *arguments: object, **options: object) -> Work:
    def work() -> None:
        buf.add(ROW | {"reward": RNG.random(dtype=np.float32), "obs": RNG.random(17, np.float32)})
        call(*arguments, **options)

    return work


def sampling(db: replaydb.Store, results: Results, scale: Scale) -> None:
    buf = filled(db, "steps", rows := scale(200_000), capacity=rows)
    sample = partial(after_add, buf, buf.sample, BATCH)
    works = {
        "unfiltered": sample(),
        "half of the rows": sample(where=SIMPLE, params=[0.5]),
        "half of the rows, by a function": sample(where=OTHER, params=[0.7]),
        "1% of the rows": sample(where=SIMPLE, params=[0.99]),
        "prioritized, unfiltered": sample(prioritized=True),
        "prioritized, half of the rows": sample(prioritized=True, where=SIMPLE, params=[0.5]),
    }
    median = results.add("`add` then `sample(256)`", times := race(works, scale(300), 8, [db.flush]))
    for name in (name for name in works if "unfiltered" not in name):
        plain = "prioritized, unfiltered" if "prioritized" in name else "unfiltered"
        results.target(f"`add` then `sample`, {name} / unfiltered", median[name] / median[plain], at_most=5)
    ratio = times["half of the rows, by a function"].mean() / times["unfiltered"].mean()
    results.target("`add` then `sample`, half of the rows, by a function / unfiltered, means", ratio, at_most=5)


def ranking(db: replaydb.Store, results: Results, scale: Scale, rows: int) -> float:
    """Returns the median with a repeated simple condition."""
    buf = filled(db, name := f"ranked{rows}", rows, capacity=rows, score="reward")
    query = f"FROM {name} WHERE {SIMPLE} ORDER BY reward DESC LIMIT 10"
    works = {
        "plain SQL": after_add(buf, db.sql, query, [0.5]),
        "a new condition each time": after_add(buf, lambda: buf.top_k(10, SIMPLE, [0.5 + RNG.random() / 1e6])),
        "a repeated condition with a function": after_add(buf, buf.top_k, 10, OTHER, [0.7]),
        "a repeated simple condition": after_add(buf, buf.top_k, 10, SIMPLE, [0.5]),
    }
    median = results.add(f"`add` then `top_k(10, where)`, {rows:,} rows", race(works, scale(10), 5))
    slowest = max(seconds for name, seconds in median.items() if name != "plain SQL")
    results.target(f"`top_k` at {rows:,} rows, slowest case / plain SQL", slowest / median["plain SQL"], at_most=2)
    return median["a repeated simple condition"]


def run(folder: Path, scale: Scale) -> None:
    results = Results()
    with replaydb.open(folder / "filters.duckdb") as db:
        sampling(db, results, scale)
        small, large = (ranking(db, results, scale, scale(rows)) for rows in (100_000, 1_000_000))
    results.target("`top_k`, repeated simple condition, 10 x the rows", large / small, at_most=1.5)
    results.show()
