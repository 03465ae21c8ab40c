"""Runs of up to n steps, from which n-step returns are made."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaydb._client.batch import Batch
from replaydb._core.arrays import Array
from replaydb._features.episodes.handle import Episodes


@dataclass
class Runs:
    """The rewards stay apart, because VecNormalize clips each one before they are summed."""

    obs: Any
    action: Array
    rewards: Array  # (runs, n), zero past a run's length
    lengths: Array
    next_obs: Any  # this and what follows are of each run's last step
    terminated: Array
    truncated: Array

    @classmethod
    def of_steps(cls, batch: Batch, n_steps: int) -> "Runs":
        rewards = np.zeros((len(batch), n_steps), np.float32)
        rewards[:, 0] = batch["reward"]
        last = (batch[name] for name in ("next_obs", "terminated", "truncated"))
        return cls(batch["obs"], batch["action"], rewards, np.ones(len(batch), np.int64), *last)

    @classmethod
    def of_sequences(cls, batch: Batch) -> "Runs":
        lengths = batch.present("reward").sum(axis=1)
        each = np.arange(len(batch))
        first = (_pick(batch[name], (each, 0)) for name in ("obs", "action"))
        last = (_pick(batch[name], (each, lengths - 1)) for name in ("next_obs", "terminated", "truncated"))
        return cls(next(first), next(first), batch["reward"].astype(np.float32), lengths, *last)

    def unfinished(self) -> Array:
        return np.flatnonzero((self.lengths < self.rewards.shape[1]) & ~self.terminated & ~self.truncated)

    def extend(self, episodes: Episodes, following: Mapping[int, list[int]]) -> None:
        """Lengthen runs, given by their place, with the steps of these ids, up to n steps or an episode's end."""
        if not (ids := [step for steps in following.values() for step in steps]):
            return
        batch = episodes.get(np.unique(ids), skip_missing=True)
        row_of = {step: row for row, step in enumerate(batch.ids.tolist())}
        for run, steps in following.items():
            for row in map(row_of.get, steps[: self.rewards.shape[1] - self.lengths[run]]):
                if row is None or self.terminated[run] or self.truncated[run]:
                    break
                self.rewards[run, self.lengths[run]] = batch["reward"][row]
                self.lengths[run] += 1
                for name in ("next_obs", "terminated", "truncated"):
                    _copy_row(getattr(self, name), run, batch[name], row)


def _pick(values: Any, index: tuple[Any, ...]) -> Any:
    return {key: part[index] for key, part in values.items()} if isinstance(values, dict) else values[index]


def _copy_row(target: Any, place: int, source: Any, row: int) -> None:
    if isinstance(target, dict):
        for key, part in target.items():
            part[place] = source[key][row]
    else:
        target[place] = source[row]
