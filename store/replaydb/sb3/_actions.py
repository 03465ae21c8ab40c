"""Continuous actions, which an algorithm has in [-1, 1] and an episode set holds in the environment's units."""

from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from replaydb._core.arrays import Array


@dataclass(frozen=True)
class ActionRange:
    middle: Array
    half_width: Array

    @classmethod
    def of(cls, space: spaces.Space[Any]) -> "ActionRange | None":
        """None for a space whose actions are the same in both units."""
        if not isinstance(space, spaces.Box) or not space.is_bounded() or space.low.dtype.kind != "f":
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
