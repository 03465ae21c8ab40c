"""Whole episodes beside `extend` of the same transitions, and the ways of sampling an episode set."""

from pathlib import Path

import numpy as np

import replaydb
from benchmarks.timing import Results, Scale, race
from benchmarks.transitions import BATCH, RNG, transitions

STEPS_A_TURN = 20_000


def run(folder: Path, scale: Scale) -> None:
    results = Results()
    with replaydb.open(folder / "episodes.duckdb") as db:
        for steps in (10, 100, 1000):
            writing(db, results, steps, scale)
        sampling(db, results, scale)
    results.show()


def writing(db: replaydb.Store, results: Results, steps: int, scale: Scale) -> None:
    """A turn writes many episodes, and ends once they are committed."""
    buf, eps = db.buffer(f"rows-{steps}"), db.episodes(f"episodes-{steps}")
    columns, count = transitions(steps), scale(STEPS_A_TURN // steps)
    obs = np.concatenate([columns["obs"], columns["next_obs"][-1:]])

    def extend() -> None:
        for _ in range(count):
            buf.extend(columns)
        db.flush()

    def add_episode() -> None:
        for _ in range(count):
            eps.add_episode(obs, columns["action"], columns["reward"])
        db.flush()

    times = race({"add_episode": add_episode, "extend": extend}, calls=1, rounds=10)
    medians = results.add(f"An episode of {steps:,} steps", {name: turns / count for name, turns in times.items()})
    results.target(f"add_episode / extend, {steps:,} steps", medians["add_episode"] / medians["extend"], at_most=2)


def sampling(db: replaydb.Store, results: Results, scale: Scale) -> None:
    eps = db.episodes("goals")
    sizes = {"observation": 10, "achieved_goal": 3, "desired_goal": 3}
    obs = {name: RNG.random((101, size), "float32") for name, size in sizes.items()}
    for _ in range(scale(5000)):
        eps.add_episode(obs, RNG.random((100, 4), "float32"), np.zeros(100, "float32"))
    db.flush()
    hindsight = replaydb.Hindsight(lambda achieved, desired: -np.linalg.norm(achieved - desired, axis=1))
    works = {"plain": lambda: eps.sample(BATCH), "hindsight": lambda: eps.sample(BATCH, hindsight=hindsight)}
    results.add(f"{BATCH} transitions of {len(eps):,}", race(works, scale(50), rounds=10))
    works = {"within": lambda: eps.sequences(16, 64), "across": lambda: eps.sequences(16, 64, across=True)}
    results.add("16 sequences of 64", race(works, scale(50), rounds=10))
