"""The k-th live position of an array from which positions are being removed."""

import numpy as np

from replaydb._core.arrays import Array

_SMALLEST_LEVEL = 1024
_LEVEL_RATIO = 16


class _Level:
    def __init__(self, holes: Array) -> None:
        self.holes = holes
        self.live_before = holes - np.arange(len(holes))

    def spread(self, ranks: Array) -> Array:
        spread: Array = ranks + self.live_before.searchsorted(ranks, "right")
        return spread


class LiveOrder:
    """Holes are kept in sorted levels of growing size, each numbered as if the older ones were closed up.

    Selecting and removing then cost O(log n) amortised. Removal from the front, as under FIFO, needs no
    level at all.
    """

    def __init__(self) -> None:
        self._head = 0
        self._levels: list[_Level] = []
        self._removed: list[Array] = []

    def remove(self, positions: Array) -> None:
        if not self._levels and not self._removed and self._at_head(positions):
            self._head += len(positions)
        else:
            self._removed.append(positions)
            if len(self._removed) > _SMALLEST_LEVEL:
                self._fold()

    def select(self, ranks: Array) -> Array:
        if self._removed:
            self._fold()
        for level in reversed(self._levels):
            ranks = level.spread(ranks)
        return ranks + self._head if self._head else ranks

    def _at_head(self, positions: Array) -> bool:
        last = positions[0] if len(positions) == 1 else positions.max()
        return bool(last == self._head + len(positions) - 1)

    def _fold(self) -> None:
        holes = np.concatenate(self._removed) - self._head
        holes.sort()
        self._removed.clear()
        for level in self._levels:
            holes -= level.holes.searchsorted(holes)
        while self._levels and len(self._levels[-1].holes) < max(_SMALLEST_LEVEL, _LEVEL_RATIO * len(holes)):
            older = self._levels.pop()
            holes = np.concatenate([older.holes, older.spread(holes)])
            holes.sort(kind="stable")  # merges the two runs in linear time
        self._levels.append(_Level(holes))
