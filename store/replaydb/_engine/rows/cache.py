"""Copies of rows in memory, and the limit that all collections share."""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Layout, Rows
from replaydb._engine.rows.index import UNCACHED, Index

_BYTES_OBJECT = 41  # Python's overhead on a byte string, with the pointer to it
_SMALLEST_SHARE = 8 * 2**20  # caches get this much even when the indexes alone fill the limit


class Memory:
    """Indexes and ledgers take what they need of the limit. Caches share the rest, the largest giving way."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.cached = 0
        self.caches: set[Cache] = set()
        self._needs: dict[object, int] = {}
        self._needed = 0

    @property
    def free(self) -> int:
        return max(self.limit - self._needed, _SMALLEST_SHARE) - self.cached

    def need(self, holder: object, nbytes: int) -> None:
        self._needed += nbytes - self._needs.pop(holder, 0)
        if nbytes:
            self._needs[holder] = nbytes

    def grant(self, cache: "Cache", wanted: int) -> int:
        """How much of `wanted` the cache may add, after taking from a larger one."""
        if self.free < wanted:
            largest = max(self.caches, key=lambda other: other.nbytes)
            if largest.nbytes > 2 * (cache.nbytes + wanted):
                largest.shrink(wanted - self.free)
        return max(0, min(wanted, self.free))

    def settle(self) -> None:
        while self.free < 0:
            max(self.caches, key=lambda cache: cache.nbytes).shrink(-self.free)


class Cache:
    def __init__(self, memory: Memory, index: Index, layout: Layout) -> None:
        self.count = 0
        self.nbytes = 0
        self._memory, self._index, self._layout = memory, index, layout
        self._slot_bytes = layout.width + 4 + _BYTES_OBJECT * len(layout.variable)
        self._records: Array = np.zeros((0, layout.width), np.uint8)
        self._blobs: list[Array] = [np.zeros(0, object) for _ in layout.variable]
        self._blob_bytes = 0
        self._free: Array = np.zeros(0, np.int32)  # a stack: the first `capacity - count` entries
        self._hand = 0
        memory.caches.add(self)

    @property
    def capacity(self) -> int:
        return len(self._free)

    def gather(self, slots: Array, ids: Array) -> Rows:
        return Rows(self._layout, ids, self._records.take(slots, 0), [blob.take(slots) for blob in self._blobs])

    def reserve(self, rows: int, variable_bytes: int) -> bool:
        """Make room for so many rows in all without displacing any, if the limit allows."""
        wanted = max(0, rows - self.capacity) * self._slot_bytes + max(0, variable_bytes - self._blob_bytes)
        if self._memory.grant(self, wanted) < wanted:
            return False
        self._resize(max(rows, self.capacity))
        return True

    def admit(self, positions: Array | slice, rows: Rows) -> None:
        """Cache these uncached rows, or as many as fit."""
        count = len(rows)
        if self.capacity - self.count < count:
            self._make_room(count)
            if self.capacity - self.count < count:
                count = self.capacity - self.count
                every = np.r_[positions]
                positions, rows = every[len(every) - count :], rows.between(len(every) - count, len(every))
        top = self.capacity - self.count
        slots = self._free[top - count : top]
        self._records[slots] = rows.records
        self._index.slot[positions] = slots
        self.count += count
        if self._blobs:
            for mine, theirs in zip(self._blobs, rows.blobs, strict=True):
                mine[slots] = theirs
                self._blob_bytes += sum(map(len, theirs))
            self._account()
            self._memory.settle()

    def release(self, positions: Array) -> None:
        slots = self._index.slot[positions]
        if self.count < self._index.count:
            slots = slots[slots != UNCACHED]
        self._index.slot[positions] = UNCACHED
        top = self.capacity - self.count
        self._free[top : top + len(slots)] = slots
        self.count -= len(slots)
        if self._blobs:
            for blob in self._blobs:
                self._blob_bytes -= sum(map(len, blob[slots]))
                blob[slots] = None
            self._account()

    def shrink(self, nbytes: int) -> None:
        share = max(nbytes / max(self.nbytes, 1), 1 / 16)  # in large steps, since each costs a scan
        capacity = max(0, min(self.capacity - 1, int(self.capacity * (1 - share))))
        self._displace(capacity, self.capacity)
        self._resize(capacity)

    def close(self) -> None:
        self._memory.caches.discard(self)
        self._memory.cached -= self.nbytes

    def _make_room(self, count: int) -> None:
        short = count - (self.capacity - self.count)
        granted = self._memory.grant(self, max(short, self.capacity // 4) * self._slot_bytes)
        if (added := granted // self._slot_bytes) >= min(short, max(1, self.capacity // 16)):
            self._resize(self.capacity + added)
        elif self.capacity:
            span = max(count, self.capacity // 16)
            start = self._hand if self._hand + span <= self.capacity else 0
            self._displace(start, start + span)
            self._hand = start + span

    def _displace(self, first_slot: int, stop_slot: int) -> None:
        slots = self._index.slot[: self._index.end]
        self.release(np.flatnonzero((slots >= first_slot) & (slots < stop_slot)))

    def _resize(self, capacity: int) -> None:
        free = self._free[: self.capacity - self.count]
        free = np.concatenate([np.arange(capacity - 1, self.capacity - 1, -1, dtype=np.int32), free[free < capacity]])
        self._free = np.zeros(capacity, np.int32)
        self._free[: len(free)] = free
        # In place, so that the old and the new array are never both resident. No view of them outlives a call.
        self._records.resize((capacity, self._layout.width), refcheck=False)
        for blob in self._blobs:
            blob.resize(capacity, refcheck=False)
        self._account()

    def _account(self) -> None:
        nbytes = self.capacity * self._slot_bytes + self._blob_bytes
        self._memory.cached += nbytes - self.nbytes
        self.nbytes = nbytes
