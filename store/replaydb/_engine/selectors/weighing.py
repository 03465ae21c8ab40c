"""Priorities as weights, and sum trees over them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.structures.sumtree import SumTree
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.index import PRIORITY, Index

# A large alpha takes priority ** alpha out of a float's range, so weights are measured from a unit that follows the
# largest priority. One that still underflows is raised to a floor, which is 0 to any sum but tells it from a true 0.
_SAFE_TOTALS = 1e-100, 1e100
_FLOOR = 1e-300


class Scale(NamedTuple):
    """Its methods take priorities, with 0 for a row that may not be drawn."""

    alpha: float

    def fitted(self, priorities: Array) -> tuple[float, Array]:
        """A unit that suits these rows, and their weights in it."""
        with np.errstate(over="ignore"):
            if _is_safe((weights := self.in_unit(priorities, 1.0)).sum()):
                return 1.0, weights
        unit = float(priorities.max())
        return unit, self.in_unit(priorities, unit)

    def in_unit(self, priorities: Array, unit: float) -> Array:
        if 0 < self.alpha <= 1 and unit == 1:
            return priorities**self.alpha
        with np.errstate(over="ignore", under="ignore"):
            return np.where(priorities > 0, np.clip((priorities / unit) ** self.alpha, _FLOOR, 1 / _FLOOR**0.5), 0)


class Weighing:
    """A sum tree over the weights of some of the rows, made at its first use and patched at each later one."""

    def __init__(self, context: Context, index: Index, scale: Scale, drawable: Callable[[], Array]) -> None:
        self.positions: Array | None = None  # for a subset, the very array that last listed it
        self._context, self._index, self._scale, self._drawable = context, index, scale, drawable
        self._unit = 1.0
        self._tree: SumTree | None = None
        self._stale: list[Array] = []  # positions whose weight in the tree is out of date

    @property
    def nbytes(self) -> int:
        return 0 if self._tree is None else self._tree.nbytes

    def reset(self) -> None:
        self._tree, self._stale = None, []
        self._context.memory.need(self, 0)

    def reweigh(self, positions: Array) -> None:
        if self._tree is not None:
            self._stale.append(positions)
            if len(self._stale) > 4096:
                self.reset()

    def catch_up(self) -> None:
        """Do now what the next draw would have to do first."""
        if self._tree is not None and self._stale:
            self.tree().least()

    def tree(self) -> SumTree:
        index, scale, drawable = self._index, self._scale, self._drawable()
        if self._tree is not None and self._stale and len(self._tree.weights) >= index.end:
            positions = self._stale[0] if len(self._stale) == 1 else np.concatenate(self._stale)
            self._stale = []
            self._tree.update(positions, scale.in_unit(index[PRIORITY][positions] * drawable[positions], self._unit))
            if (scale.alpha > 1 or self._unit != 1) and not _is_safe(self._tree.total()):
                self._tree = None
        if self._tree is None or len(self._tree.weights) < index.end:
            self._unit, weights = scale.fitted(index[PRIORITY][: index.end] * drawable[: index.end])
            self._tree, self._stale = SumTree(weights, index.capacity), []
            self._context.memory.need(self, self._tree.nbytes)
        return self._tree

    @property
    def log_scale(self) -> float:
        return self._scale.alpha * math.log(self._unit)


def _is_safe(total: float) -> bool:
    return total == 0 or _SAFE_TOTALS[0] < total < _SAFE_TOTALS[1]
