"""Finding rows by id, many at a time."""

import itertools

import numpy as np

from replaydb._core.arrays import Array

_EMPTY = -1


class IdMap:
    """An open-addressing table of positions, filled only when someone asks.

    Ids mostly run in sequence, so their low bits are the hash and few of them collide.
    """

    def __init__(self) -> None:
        self._table: Array = np.full(16, _EMPTY, np.int32)
        self._known = 0

    @property
    def nbytes(self) -> int:
        return self._table.nbytes

    def find(self, wanted: Array, ids: Array, alive: Array) -> Array:
        """The live position of each wanted id, or -1. `ids` may only have grown since the last call."""
        if not len(ids):
            return np.full(len(wanted), _EMPTY)
        if self._known < len(ids):
            self._learn(ids)
        mask = len(self._table) - 1
        slots = wanted & mask
        found = self._table.take(slots).astype(np.int64)
        unsure = ((ids.take(found) != wanted) | ~alive.take(found)).nonzero()[0]
        probes = 0
        while len(unsure) and len(unsure := unsure[found[unsure] != _EMPTY]):
            slots[unsure] = _next_slots(slots[unsure], wanted[unsure], probes := probes + 1) & mask
            found[unsure] = tried = self._table[slots[unsure]]
            unsure = unsure[(ids[tried] != wanted[unsure]) | ~alive[tried]]
        return found

    def _learn(self, ids: Array) -> None:
        if 3 * len(ids) > 2 * len(self._table):
            self._table = np.full(1 << (3 * len(ids) // 2).bit_length(), _EMPTY, np.int32)
            self._known = 0
        mask = len(self._table) - 1
        for start in range(self._known, len(ids), 2**18):
            positions = np.arange(start, min(start + 2**18, len(ids)))
            slots = ids[positions].astype(np.int64) & mask
            for probes in itertools.count(1):
                free = self._table[slots] == _EMPTY
                self._table[slots[free]] = positions[free]
                lost = self._table[slots] != positions
                if not lost.any():
                    break
                positions = positions[lost]
                slots = _next_slots(slots[lost], ids[positions], probes) & mask
        self._known = len(ids)


def _next_slots(slots: Array, ids: Array, probes: int) -> Array:
    """Scattered, since a fixed step can crawl along a run of ids. Once the hash is used up, it visits every slot."""
    mixed = ids.astype(np.int64).view(np.uint64) * np.uint64(0x2545F4914F6CDD1D)
    scattered = mixed >> np.uint64(min(4 * probes + 16, 64))
    following: Array = 5 * slots + 1 + scattered.view(np.int64)
    return following
