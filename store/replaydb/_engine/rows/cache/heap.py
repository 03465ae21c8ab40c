"""Where in a file each slot's variable values lie."""

from collections import defaultdict

import numpy as np

from replaydb._core.arrays import Array


def rounded(sizes: Array) -> Array:
    """Up to one of eight sizes for each doubling, so that a freed extent soon fits another row."""
    _, bits = np.frexp(sizes)
    step = 1 << np.maximum(bits.astype(np.int64) - 4, 3)
    extents: Array = -(-sizes // step) * step
    return extents


class Heap:
    def __init__(self) -> None:
        self.end = 0
        self.used = 0
        self._offsets: Array = np.zeros(0, np.int64)
        self._sizes: Array = np.zeros(0, np.int32)
        self._free: dict[int, list[int]] = defaultdict(list)  # offsets, by size

    @property
    def nbytes(self) -> int:
        return self._offsets.nbytes + self._sizes.nbytes

    def resize(self, capacity: int) -> None:
        self._offsets, self._sizes = np.resize(self._offsets, capacity), np.resize(self._sizes, capacity)

    def take(self, slots: Array, sizes: Array) -> Array:
        """An offset for each slot. The sizes have been rounded."""
        offsets = []
        for size in sizes.tolist():
            if free := self._free.get(size):
                offsets.append(free.pop())
            else:
                offsets.append(self.end)
                self.end += size
        self._offsets[slots], self._sizes[slots] = offsets, sizes
        self.used += int(sizes.sum())
        return self._offsets[slots]

    def give_back(self, slots: Array) -> None:
        for offset, size in zip(self._offsets[slots].tolist(), self._sizes[slots].tolist(), strict=True):
            self._free[size].append(offset)
            self.used -= size
