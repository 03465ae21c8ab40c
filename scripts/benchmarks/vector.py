"""Thousands of environments: a step of them all beside SB3's buffer and a flat `extend`, and `extend` beside DuckDB."""

import time
from collections.abc import Callable
from itertools import count, cycle
from pathlib import Path

import duckdb
import gymnasium
import numpy as np
import psutil
import pyarrow as pa
from stable_baselines3.common.buffers import NStepReplayBuffer

import replaydb
from benchmarks.timing import Results, Scale, Work, race, table, timed
from benchmarks.transitions import RNG
from replaydb._transport.election import Seat
from replaydb.gym import RecordVectorEpisodes

ENVS, OBS, ACTION = 4096, 48, 12
EPISODE_STEPS = 200  # on average, so about 20 of the environments end in each step
PAUSE = 0.05  # seconds between two steps of a simulator that the disk keeps up with


def outcomes(envs: int) -> list[dict[str, np.ndarray]]:
    return [
        {
            "obs": RNG.random((envs, OBS), "float32"),
            "action": RNG.random((envs, ACTION), "float32"),
            "reward": RNG.random(envs, "float32"),
            "next_obs": RNG.random((envs, OBS), "float32"),
            "done": RNG.random(envs) < 1 / EPISODE_STEPS,
        }
        for _ in range(8)
    ]


def vector_step(episodes: replaydb.Episodes, envs: int) -> Work:
    writer, steps = episodes.vector_writer(envs), cycle(outcomes(envs))
    writer.reset(next(steps)["obs"])

    def work() -> None:
        step = next(steps)
        writer.step(step["action"], step["reward"], step["next_obs"], step["done"])
        writer.reset(step["obs"], mask=step["done"])

    return work


def sb3_step(envs: int) -> Work:
    spaces = (gymnasium.spaces.Box(-1, 1, (size,)) for size in (OBS, ACTION))
    buffer = NStepReplayBuffer(250 * envs, *spaces, device="cpu", n_envs=envs, n_steps=3)
    steps, infos = cycle(outcomes(envs)), [{} for _ in range(envs)]

    def work() -> None:
        buffer.add(*map(next(steps).get, ("obs", "next_obs", "action", "reward", "done")), infos)

    for _ in range(250):  # so that its pages are all there
        work()
    return work


def paced(work: Work, steps: int) -> np.ndarray:
    seconds = []
    for _ in range(steps):
        seconds.append(timed(work))
        time.sleep(PAUSE)
    return np.array(seconds)


def processor_time(path: Path) -> Callable[[], float]:
    """A clock that runs while this process or the store's owner does."""
    owner = psutil.Process(int(Seat(path.resolve()).holder()[1]))
    return lambda: time.process_time() + sum(owner.cpu_times()[:2])


def stepping(folder: Path, results: Results, scale: Scale) -> None:
    envs, flat_steps = scale(ENVS), cycle(outcomes(scale(ENVS)))
    with replaydb.open(path := folder / "vector.duckdb") as db:
        flat, clock = db.buffer("flat", capacity=250 * envs, evict="fifo"), processor_time(path)
        ours, theirs = vector_step(db.episodes("steps", capacity=250 * envs), envs), sb3_step(envs)
        many = vector_step(db.episodes("many", capacity=250 * envs), 10 * envs)
        works = {
            "vector writer": (ours, scale(100), 1),
            "flat `extend`": (lambda: flat.extend(next(flat_steps)), scale(100), 1),
            f"a tenth of a step of {10 * envs:,}": (many, scale(10), 10),
        }
        costs: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(7):  # the first three fill the collections
            for name, (work, steps, size) in works.items():
                started = clock()
                for _ in range(steps):
                    work()
                db.flush()
                db.sql("SELECT 1")  # which waits for the tables
                costs[name].append((clock() - started) / steps / size)
        title = f"A step of {envs:,} environments"
        both = results.add(f"{title}, caller's and owner's CPU", {n: np.array(c[3:]) for n, c in costs.items()})
        vector, extend, tenth = both.values()
        turns = [(paced(ours, scale(30)), db.flush(), paced(theirs, scale(30))) for _ in range(4)]
        times = {name: np.concatenate([turn[at] for turn in turns]) for name, at in (("vector writer", 0), ("SB3", 2))}
        results.add(f"{title}, the caller's time, {PAUSE * 1000:g} ms apart", times)
    for figure in (np.median, np.mean):
        ratio = figure(times["vector writer"]) / figure(times["SB3"])
        results.target(
            f"a vector step, the caller's {figure.__name__} / SB3's `NStepReplayBuffer.add`", ratio, at_most=1
        )
    results.target("the same, caller and owner together / a flat `extend`", vector / extend, at_most=1.3)
    results.target("the same for each environment, ten times as many / that", tenth / vector, at_most=1.25)


def recording(folder: Path, results: Results, scale: Scale) -> None:
    with replaydb.open(folder / "recorded.duckdb") as db:
        bare, inner = (gymnasium.make_vec("CartPole-v1", scale(ENVS)) for _ in range(2))
        envs = {"bare": bare, "recorded": RecordVectorEpisodes(inner, db.episodes("steps", capacity=10**6))}
        for env in envs.values():
            env.reset(seed=0)
        actions = cycle(RNG.integers(2, size=(50, scale(ENVS))))
        works = {name: lambda env=env: env.step(next(actions)) for name, env in envs.items()}
        results.add(f"A step of {scale(ENVS):,} CartPoles, without a pause", race(works, scale(100), 4, [db.flush]))


def sustained(folder: Path, results: Results, scale: Scale) -> dict[str, float]:
    """MB a second, until all is in DuckDB's tables."""
    chunk, commits, numbers = RNG.random((ENVS, 108), "float32"), scale(30), count()
    commit = pa.table({"x": pa.FixedSizeListArray.from_arrays(RNG.random(8 * chunk.size, "float32"), 108)})

    def ours() -> float:
        with replaydb.open(folder / f"ours {next(numbers)}.duckdb") as db:
            rows = db.buffer("rows", fields={"x": ("float32", (108,))})
            return timed(lambda: ([rows.extend({"x": chunk}) for _ in range(8 * commits)], db.sql("FROM rows LIMIT 1")))

    def bare() -> float:
        with duckdb.connect(folder / f"bare {next(numbers)}.duckdb") as duck:
            duck.execute("CREATE TABLE rows (x FLOAT[108])")
            return timed(lambda: [duck.from_arrow(commit).insert_into("rows") for _ in range(commits)])

    rates = 8 * commits * chunk.nbytes / 1e6 / np.median([(ours(), bare()) for _ in range(3)], axis=0)
    results.target("sustained `extend` of 4,096 x 108 floats / bare DuckDB", rates[0] / rates[1], at_least=0.75)
    return dict(zip(["`extend` through the owner", "bare DuckDB, in commits of 13.5 MiB"], rates, strict=True))


def run(folder: Path, scale: Scale) -> None:
    results = Results()
    stepping(folder, results, scale)
    recording(folder, results, scale)
    rates = sustained(folder, results, scale)
    results.show()
    table(["Rows of 108 floats", "MB a second"], [[name, f"{rate:.0f}"] for name, rate in rates.items()])
