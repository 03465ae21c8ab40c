"""What a search's history costs a durable evaluation, and whether fronts, elites and lineages slow as it grows."""

import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np

import replaydb
from benchmarks.searches import Sqlite, new_action, score
from benchmarks.timing import Results, Scale, race

FRONT, CELLS, ANCESTORS = 30, 100, 30

_numbers = itertools.count()


def trial() -> dict[str, object]:
    """Its keys are out of order and it has a whole float, so it has a form to keep."""
    return {"lr": 0.001 * next(_numbers), "depth": 4, "share": 1.0, "optimizer": "adam"}


def with_fields(action: object) -> replaydb.Result:
    return replaydb.Result(0.5, {"epochs": 12, "seconds": 3.5, "note": "converged"})


def evaluations(folder: Path, scale: Scale, results: Results) -> None:
    sqlite = Sqlite(folder / "results.sqlite")
    with replaydb.open(folder / "evaluate.duckdb") as db:
        plain, brief, kept = db.search("plain"), db.search("brief", history="brief"), db.search("kept")
        front = db.search("front", goal={"loss": "min", "ms": "min"}, niche="cell", capacity=200)
        rng, first = np.random.default_rng(0), trial()

        def placed(action: object) -> replaydb.Result:
            return replaydb.Result({"loss": rng.random(), "ms": rng.random()}, {"cell": int(rng.integers(10))})

        works = {
            "20 integers": lambda: plain.evaluate(new_action(), score),
            "a dict and 3 fields, brief": lambda: brief.evaluate(trial(), with_fields),
            "a dict and 3 fields": lambda: kept.evaluate(trial(), with_fields),
            "objectives, niches, a parent and eviction": lambda: front.evaluate(trial(), placed, parents=[first]),
            "SQLite": lambda: sqlite.insert(new_action()),
        }
        median = results.add("`evaluate` through the owner", race(works, scale(200), 10, [lambda: db.sql("SELECT 1")]))
    for name in ("20 integers", "a dict and 3 fields"):
        results.target(f"`evaluate` of {name} / SQLite", median[name] / median["SQLite"], at_most=3)


def grown(db: replaydb.Store, size: int) -> dict[str, Callable[[], object]]:
    """A search of so many results, whose front, niches and lineage have the same size whatever that is."""
    search = db.search("s", goal={"loss": "min", "ms": "min"}, niche="cell", keep_best=1, capacity=1000)
    rng = np.random.default_rng(0)
    points = 1 + rng.random((size, 2))
    points[np.linspace(0, size - 1, FRONT, dtype=int)] = np.linspace([0, 1], [1, 0], FRONT)
    line = np.linspace(1, size - 2, ANCESTORS, dtype=int).tolist()
    parents = dict(zip(line[1:], line, strict=False))
    search.record_many(
        [{"n": n} for n in range(size)], {"loss": points[:, 0], "ms": points[:, 1]}, {"cell": np.arange(size) % CELLS},
        parents=[[{"n": parents.get(n, 0)}] for n in range(size)],
    )  # fmt: skip
    db.sql("SELECT 1")

    def after_a_write(read: Callable[[], object]) -> Callable[[], object]:
        def work() -> object:
            search.record(trial(), {"loss": 2 + rng.random(), "ms": 2}, {"cell": 0}, parents=[{"n": 0}])
            return read()

        return work

    reads = {"pareto": search.pareto, "elites": search.elites, "lineage": lambda: search.lineage({"n": line[-1]})}
    return {name: after_a_write(read) for name, read in reads.items()}


def run(folder: Path, scale: Scale) -> None:
    results = Results()
    evaluations(folder, scale, results)
    with replaydb.open(folder / "small.duckdb") as small, replaydb.open(folder / "large.duckdb") as large:
        sizes = {"at 10,000": grown(small, scale(10_000)), "at 100,000": grown(large, scale(100_000))}
        for read in ("pareto", "elites", "lineage"):
            works = {size: reads[read] for size, reads in sizes.items()}
            median = results.add(f"`record` then `{read}`, owner", race(works, scale(20), 10))
            ratio = median["at 100,000"] / median["at 10,000"]
            results.target(f"`record` then `{read}`, 100,000 / 10,000", ratio, at_most=2)
    results.show()
