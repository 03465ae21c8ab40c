"""Writing latents back beside sampling them, and consuming groups beside SQLite's insert."""

import time
from functools import partial
from pathlib import Path

import numpy as np

import replaydb
from benchmarks.searches import Sqlite, new_action
from benchmarks.timing import Results, Scale, race

SEQUENCES, LENGTH, LATENT = 16, 64, 512
GROUP_SIZE, TOKENS = 8, 1000
TRAINING_STEP = 0.1  # seconds


def write_back(folder: Path, scale: Scale, results: Results) -> None:
    rng = np.random.default_rng(0)
    with replaydb.open(folder / "latents.duckdb") as db:
        episodes = db.episodes("play")
        for _ in range(scale(100)):
            obs, latents = rng.random((501, 64), np.float32), rng.random((500, LATENT), np.float32)
            episodes.add_episode(obs, np.zeros(500, int), np.zeros(500), fields={"latent": latents})
        db.flush()
        latents, clock = rng.random((SEQUENCES, LENGTH, LATENT), np.float32), time.perf_counter
        for pace, pause in (("with 0.1 s of training between", TRAINING_STEP), ("back to back", 0)):
            times: dict[str, list[float]] = {"sample": [], "update": []}
            for _ in range(scale(200)):
                started = clock()
                batch = episodes.sequences(SEQUENCES, LENGTH)
                times["sample"].append(clock() - started)
                time.sleep(pause)
                started = clock()
                episodes.update(batch.step_ids, {"latent": latents})
                times["update"].append(clock() - started)
            db.flush()
            median = results.add(f"16 x 64 latents of 2 kB, {pace}", {k: np.array(v) for k, v in times.items()})
            results.target(f"`update` / `sequences`, {pace}, medians", median["update"] / median["sample"], at_most=3)
            means = np.mean(times["update"]) / np.mean(times["sample"])
            results.target(f"`update` / `sequences`, {pace}, means", means, at_most=3)


def add_groups(queue: replaydb.Buffer, count: int, version: int, reward: float | None) -> None:
    tokens = list(np.random.default_rng(0).integers(50_000, size=(GROUP_SIZE, TOKENS), dtype=np.int32))
    for start in range(0, count, 100):
        keys = np.arange(start, min(start + 100, count)).repeat(GROUP_SIZE)
        columns = {"prompt": keys, "tokens": tokens * (len(keys) // GROUP_SIZE), "version": [version] * len(keys)}
        queue.extend(columns | {"reward": [reward] * len(keys)})


def take_and_finish(queue: replaydb.Buffer, **options: object) -> None:
    with queue.take(1, timeout=10, **options) as lease:
        lease.done(state={"step": 1})


def consume(folder: Path, scale: Scale, results: Results) -> None:
    sqlite, calls, rounds = Sqlite(folder / "peer.sqlite"), scale(25), 10
    fields = {"prompt": int, "tokens": ("int32", (None,)), "version": int, "reward": float}
    cases = {
        "no backlog": (0, 5, 1.0, {}),
        "behind 5,000 unscored groups": (scale(5000), 5, None, {"require": ["reward"]}),
        "behind 5,000 stale groups": (scale(5000), 1, 1.0, {"where": "version >= ?", "params": [3]}),
    }
    for number, (case, (backlog, version, reward, options)) in enumerate(cases.items()):
        with replaydb.open(folder / f"queue{number}.duckdb") as db:
            queue = db.buffer("rollouts", fields=fields, group_by="prompt", group_size=GROUP_SIZE, evict="none")
            add_groups(queue, backlog, version, reward)
            add_groups(queue, calls * (rounds + 1), 5, 1.0)
            db.flush()
            works = {
                "replaydb": partial(take_and_finish, queue, **options),
                "SQLite": lambda: sqlite.insert(new_action()),
            }
            median = results.add(f"`take` and `done`, 8 x 1,000 tokens, {case}", race(works, calls, rounds))
            results.target(f"`take` and `done` / SQLite, {case}", median["replaydb"] / median["SQLite"], at_most=8)


def run(folder: Path, scale: Scale) -> None:
    results = Results()
    write_back(folder, scale, results)
    consume(folder, scale, results)
    results.show()
