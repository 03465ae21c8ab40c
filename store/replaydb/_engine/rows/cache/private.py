"""Cached rows in the engine's own memory."""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Layout, Rows

_BYTES_OBJECT = 41  # Python's overhead on a byte string, with the pointer to it


class PrivateShelf:
    on_disk = False

    def __init__(self, layout: Layout) -> None:
        self.capacity = self.variable_bytes = 0
        self.slot_bytes = layout.width + _BYTES_OBJECT * len(layout.variable)
        self._layout = layout
        self._records: Array = np.zeros((0, layout.width), np.uint8)
        self._blobs: list[Array] = [np.zeros(0, object) for _ in layout.variable]

    @property
    def memory_bytes(self) -> int:
        return self.capacity * self.slot_bytes + self.variable_bytes

    def read(self, slots: Array, ids: Array, mapping: bool) -> Rows:
        return Rows(self._layout, ids, self._records.take(slots, 0), [blob.take(slots) for blob in self._blobs])

    def write(self, slots: Array, rows: Rows) -> None:
        self._records[slots] = rows.records
        for mine, theirs in zip(self._blobs, rows.blobs, strict=True):
            mine[slots] = theirs
            self.variable_bytes += sum(map(len, theirs))

    def clear(self, slots: Array) -> None:
        for blob in self._blobs:
            self.variable_bytes -= sum(map(len, blob[slots]))
            blob[slots] = None

    def resize(self, capacity: int) -> None:
        # In place, so that the old and the new array are never both resident. No view of them outlives a call.
        self._records.resize((capacity, self._layout.width), refcheck=False)
        for blob in self._blobs:
            blob.resize(capacity, refcheck=False)
        self.capacity = capacity

    def close(self) -> None:
        """The arrays go with the object."""
