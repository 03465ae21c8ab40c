"""How costs grow with the buffer, what it takes on disk and in memory, and stacked Atari sampling."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import replaydb
from benchmarks.timing import Results, Scale, duration, race, table, timed
from benchmarks.transitions import BATCH, RNG, ROW, add_then_sample, filled, prioritized_step


def until_cached(buf: replaydb.Buffer) -> None:
    while timed(partial(buf.sample, BATCH, RNG)) > 0.002:
        pass


def costs(path: Path, rows: int, scale: Scale, first_samples: dict[int, float]) -> dict[str, str]:
    with replaydb.open(path) as db:
        filled(db, "steps", rows, capacity=rows)
    found = {"Bytes on disk a row (165 of data)": f"{path.stat().st_size / rows:.0f}"}
    opened = []
    seconds = timed(lambda: opened.append(replaydb.open(path)) or opened[0]["steps"].sample(BATCH))
    first_samples[rows] = seconds
    found["From then until the cache is full"] = duration(timed(partial(until_cached, opened[0]["steps"])))
    with opened[0] as db:
        buf = db.buffer("steps")
        works = {
            "`sample(256)`": partial(buf.sample, BATCH),
            "`add` then `sample(256)`, evicting": partial(add_then_sample, buf),
            "`add`, evicting": partial(buf.add, ROW),
            "Prioritized sample and update": partial(prioritized_step, buf),
        }
        for name, work in works.items():
            seconds = race({name: work}, scale(100_000 if name.startswith("`add`,") else 10_000), 1, [db.flush])[name]
            found[f"{name}: median, mean"] = f"{duration(np.median(seconds))}, {duration(seconds.mean())}"
        owners = (child for child in psutil.Process().children() if str(path) in " ".join(child.cmdline()))
        found["Owner's resident memory"] = f"{sum(owner.memory_info().rss for owner in owners) / 1e6:,.0f} MB"
    path.unlink()
    return found


def import_time(module: str) -> float:
    code = f"import time; started = time.perf_counter(); import {module}; print(time.perf_counter() - started)"
    return float(np.median([float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]))


def atari(folder: Path, scale: Scale) -> None:
    import ale_py
    import gymnasium

    from replaydb.gym import RecordEpisodes

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    with replaydb.open(folder / "pong.duckdb") as db:
        eps = db.episodes("pong", frame_stack=4)
        env = RecordEpisodes(gymnasium.wrappers.FrameStackObservation(env, 4), eps)
        env.reset(seed=0)
        for _ in range(scale(5000)):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
        results = Results()
        results.add(
            "Pong, `sample(32)` of 4 x 84 x 84", race({"through the owner": partial(eps.sample, 32)}, scale(60))
        )
        results.show()


def run(folder: Path, scale: Scale) -> None:
    sizes = [scale(rows) for rows in (100_000, 1_000_000, 10_000_000)]
    first_samples: dict[int, float] = {}
    columns = [costs(folder / "steps.duckdb", rows, scale, first_samples) for rows in sizes]
    results, ratio = Results(), first_samples[sizes[2]] / first_samples[sizes[1]]
    results.add("`open` to first sample", {f"{rows:,} rows": np.array([took]) for rows, took in first_samples.items()})
    results.target("`open` to first sample, 10 million rows / 1 million", ratio, at_most=3)
    results.show()
    header = ["Through the owner", *(f"{rows:,} rows" for rows in sizes)]
    table(header, [[name, *(column[name] for column in columns)] for name in columns[0]])
    atari(folder, scale)
    print(
        f"`import replaydb` takes {duration(import_time('replaydb'))}; numpy alone, {duration(import_time('numpy'))}."
    )
