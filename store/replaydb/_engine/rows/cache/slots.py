"""Which of a cache's slots are in use."""

import numpy as np

from replaydb._core.arrays import Array


class Slots:
    """Freed slots are used again before new ones, so those in use stay close together from 0."""

    def __init__(self) -> None:
        self.used = 0
        self.end = 0  # no slot from here on has been used
        self._free: Array = np.zeros(0, np.int32)  # a stack: the first `end - used` entries

    def take(self, count: int) -> Array:
        """In ascending order."""
        top = self.end - self.used
        self.used += count
        if count <= top:
            return self._free[top - 1 : top].copy() if count == 1 else np.sort(self._free[top - count : top])
        fresh = np.arange(self.end, self.used, dtype=np.int32)
        self.end = self.used
        return np.concatenate([np.sort(self._free[:top]), fresh]) if top else fresh

    def give_back(self, slots: Array) -> None:
        top = self.end - self.used
        if top + len(slots) > len(self._free):
            self._free = np.resize(self._free, 2 * top + len(slots))
        self._free[top : top + len(slots)] = slots
        self.used -= len(slots)

    def cut(self, end: int) -> None:
        """Forget the slots from here on, which are all free."""
        free = self._free[: self.end - self.used]
        self._free, self.end = free[free < end], min(self.end, end)
