"""Continuous actions, which Stable-Baselines3 keeps in [-1, 1] and other writers keep in the environment's units."""

from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from replaydb._core.arrays import Array

ADVICE = (
    "Stable-Baselines3 expects actions scaled to [-1, 1]. If the set holds them in the environment's own units, "
    'as RecordEpisodes writes them, pass "scale_actions": True in replay_buffer_kwargs.'
)


@dataclass(frozen=True)
class ActionRange:
    middle: Array
    half_width: Array

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "ActionRange | None":
        """None for a space whose actions are the same in both units."""
        if not isinstance(space, spaces.Box) or not space.is_bounded():
            return None
        if (space.low == -1).all() and (space.high == 1).all():
            return None
        return cls((space.high + space.low) / 2, (space.high - space.low) / 2)

    def scaled(self, actions: Array) -> Array:
        divisor = self.half_width + (self.half_width == 0)  # an action with one possible value becomes 0
        scaled: Array = ((actions - self.middle) / divisor).astype(actions.dtype)
        return scaled

    def unscaled(self, actions: Array) -> Array:
        unscaled: Array = (actions * self.half_width + self.middle).astype(actions.dtype)
        return unscaled
