"""Sampling from ten times `memory_limit`, beside the same data within it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import replaydb
from benchmarks.timing import Results, Scale, race, timed
from benchmarks.transitions import BATCH, RNG, filled, prioritized_step

STEPS = 1000  # in an episode

OF_ROWS = {
    "uniform": lambda rows: rows.sample(BATCH),
    "seeded": lambda rows: rows.sample(BATCH, rng=RNG),
    "prioritized": prioritized_step,
}
OF_EPISODES = {
    "seeded": OF_ROWS["seeded"],
    "prioritized": prioritized_step,
    "3-step": lambda eps: eps.sample(BATCH, n_step=3),
    "16 sequences of 64": lambda eps: eps.sequences(16, 64),
}


def transitions(db: replaydb.Store, scale: Scale) -> replaydb.Buffer:
    return filled(db, "steps", scale(1_000_000))


def humanoid(db: replaydb.Store, scale: Scale) -> replaydb.Episodes:
    eps = db.episodes("steps")
    obs, actions = RNG.random((STEPS + 1, 348), "float32"), RNG.random((STEPS, 17), "float32")
    for _ in range(scale(250)):
        eps.add_episode(obs, actions, np.ones(STEPS, "float32"))
    return eps


def texts(db: replaydb.Store, scale: Scale) -> replaydb.Buffer:
    buf = db.buffer("steps")
    chunk = {"text": [RNG.bytes(size).hex() for size in RNG.integers(1000, size=2000)], "reward": RNG.random(2000)}
    for _ in range(scale(100)):
        buf.extend(chunk)
    return buf


def compare(folder: Path, scale: Scale, results: Results, title: str, fill: Callable, works: dict) -> None:
    with replaydb.open(folder / f"{fill.__name__}.duckdb", memory_limit="4GiB") as roomy:
        within = fill(roomy, scale)
        limit = max(within.stats().bytes // 10, 2**24)
        with replaydb.open(folder / f"{fill.__name__} tight.duckdb", memory_limit=limit) as tight:
            beyond, settle = fill(tight, scale), [roomy.flush, tight.flush]
            for _ in range(1000):  # until the cache has been filled
                if timed(partial(works["seeded"], beyond)) < 0.002:
                    break
            for name, work in works.items():
                contestants = {"within": partial(work, within), "10 x the limit": partial(work, beyond)}
                median = results.add(f"{title}, {name}", race(contestants, scale(200), 8, settle))
                ratio = median["10 x the limit"] / median["within"]
                results.target(f"{title}, {name}, 10 x the limit / within it", ratio, at_most=2)


def run(folder: Path, scale: Scale) -> None:
    results = Results()
    compare(folder, scale, results, "Transitions", transitions, OF_ROWS)
    compare(folder, scale, results, "Humanoid episodes", humanoid, OF_EPISODES)
    compare(folder, scale, results, "Texts of 1 kB", texts, {"seeded": OF_ROWS["seeded"]})
    results.show()
