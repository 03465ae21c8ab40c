"""Whole Stable-Baselines3 training runs, with the stock buffer and with ours."""

import time
from collections import Counter
from functools import partial
from pathlib import Path

import torch
from stable_baselines3 import DQN, SAC

from benchmarks.timing import Results, Scale, duration, table, timed
from replaydb.sb3 import ReplayBuffer

TURNS = 50  # a machine's speed drifts by more than the difference, so the two runs take turns


class TimedBuffer(ReplayBuffer):
    seconds: Counter[str] = Counter()  # noqa: RUF012

    def _timed(self, name: str, *arguments: object, **options: object) -> object:
        started = time.perf_counter()
        result = getattr(super(), name)(*arguments, **options)
        self.seconds[name] += time.perf_counter() - started
        return result

    def add(self, *arguments: object) -> None:
        self._timed("add", *arguments)

    def sample(self, *arguments: object, **options: object) -> object:
        return self._timed("sample", *arguments, **options)


def train(algorithm: type, env: str, steps: int, path: Path) -> tuple[float, float, float]:
    """Seconds for the stock run, for ours, and for opening and closing the store, which ours includes."""
    make = partial(algorithm, "MlpPolicy", env, seed=0, device="cpu")
    make().learn(110)
    stock, ours = make(), make(replay_buffer_class=TimedBuffer, replay_buffer_kwargs={"path": path})
    ends = timed(lambda: ours.replay_buffer.store)
    seconds = {stock: 0.0, ours: 0.0}
    for turn in range(TURNS):
        for model in seconds:
            seconds[model] += timed(partial(model.learn, max(1, steps // TURNS), reset_num_timesteps=False))
        if turn + 1 < TURNS:
            ours.replay_buffer.store.flush()  # so that a background commit never slows the stock run
    ends += timed(ours.replay_buffer.close)
    return seconds[stock], seconds[ours] + ends, ends


def run(folder: Path, scale: Scale) -> None:
    torch.set_num_threads(1)
    results, rows = Results(), []
    for algorithm, env, steps in ((DQN, "CartPole-v1", scale(100_000)), (SAC, "Pendulum-v1", scale(5000))):
        TimedBuffer.seconds.clear()
        stock, ours, ends = train(algorithm, env, steps, folder / f"{env}.duckdb")
        parts = (stock, ours, ends, TimedBuffer.seconds["add"], TimedBuffer.seconds["sample"])
        rows.append([f"{algorithm.__name__} on {env}, {steps:,} steps", *map(duration, parts)])
        results.target(f"{algorithm.__name__} wall time, ours / stock buffer", ours / stock, at_most=1.1)
    results.show()
    table(["Training", "Stock buffer", "replaydb", "Of that: open and close", "`add`", "`sample`"], rows)
