"""Packing the commonest kind of step in one call, since a cheap environment's step takes little longer."""

import functools
import struct
from typing import Any

import numpy as np

from replaydb._core.rows.layout import Layout
from replaydb._core.settings import OWN_FIELDS

_REWARD_CODES = {"float32": "f", "float64": "d"}


class PlainStep:
    """For a set whose steps have one array as the observation, one as the action, a reward and nothing else."""

    def __init__(self, layout: Layout) -> None:
        *_, obs, action, reward = layout.specs
        self.layout = layout
        self._obs = np.dtype(obs.dtype), obs.shape
        self._action = np.dtype(action.dtype), action.shape
        absent = "x" * len(layout.specs)
        self._pack = struct.Struct(f"<qi??{obs.nbytes}s{action.nbytes}s{_REWARD_CODES[reward.dtype]}{absent}").pack

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(layout: Layout) -> "PlainStep | None":
        own, others = layout.specs[:4], layout.specs[4:]
        if own != OWN_FIELDS["episodes"] or [spec.path for spec in others] != [("obs",), ("action",), ("reward",)]:
            return None
        plain = not layout.variable and others[2].dtype in _REWARD_CODES and not others[2].shape
        return PlainStep(layout) if plain else None

    def record(
        self, episode: int, step: int, terminated: bool, truncated: bool, obs: Any, action: Any, reward: Any
    ) -> bytes | None:
        """None unless every value already has its field's type and shape."""
        if (
            type(obs) is np.ndarray
            and (obs.dtype, obs.shape) == self._obs
            and (type(action) is np.ndarray or isinstance(action, np.number))
            and (action.dtype, action.shape) == self._action
            and (type(reward) is float or type(reward) is np.float32)
        ):
            try:
                return self._pack(episode, step, terminated, truncated, obs.tobytes(), action.tobytes(), reward)
            except (struct.error, OverflowError):
                pass
        return None
