"""Cached rows in mapped files: in memory so that local clients can read them, or on the disk when they outgrow it."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import IO

import numpy as np

from replaydb._core import platform
from replaydb._core.arrays import Array, objects
from replaydb._core.rows import mapped
from replaydb._core.rows.layout import Layout, Rows

_PIECE_BYTES = 8 * 2**20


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


class MappedShelf:
    """The writing side of `_core/rows/mapped.py`. A method that raises OSError leaves it fit only to be closed.

    Files on the disk are written with system calls and never through the map, so a full disk is an error and not a
    signal. They are read that way too unless the rows are a sample, so that a scan leaves no pages in the process.
    """

    def __init__(
        self, layout: Layout, files: mapped.Files, capacity: int, on_change: Callable[[], None], *, on_disk: bool
    ) -> None:
        """`on_change` is called when a change begins, and must see to it that `publish` follows."""
        self.on_disk = on_disk
        self.slot_bytes = mapped.slot_bytes(layout)
        self.capacity = 0
        self.files = files
        self._layout, self._on_change = layout, on_change
        self._heap, self._heap_bytes = Heap(), 8
        try:
            self.files.heap.truncate(self._heap_bytes)
            self._extend(max(capacity, 1))
        except OSError:
            self._close_files()
            raise
        self.token = self._header[mapped.TOKEN] = int.from_bytes(os.urandom(7)) + 1

    @property
    def memory_bytes(self) -> int:
        return self.capacity * (1 if self.on_disk else 1 + self.slot_bytes) + self._heap.nbytes

    @property
    def variable_bytes(self) -> int:
        return self._heap.used

    @property
    def file_bytes(self) -> int:
        return self.capacity * self.slot_bytes + self._heap_bytes

    @property
    def version(self) -> int:
        return self._header[mapped.VERSION]

    @property
    def rewrites(self) -> int:
        return self._header[mapped.REWRITES]

    # Reading

    def read(self, slots: Array, ids: Array, mapping: bool) -> Rows:
        layout = self._layout
        if mapping or not self.on_disk:
            records = np.ascontiguousarray(self.view.table.take(slots, 0)[:, : layout.width])
            return Rows(layout, ids, records, [objects(values) for values in self.view.blobs(slots)])
        table = np.empty((len(slots), self.slot_bytes), np.uint8)
        for start, stop in self._runs(slots):
            data = _read(self.files.records, slots.item(start) * self.slot_bytes, (stop - start) * self.slot_bytes)
            table[start:stop] = np.frombuffer(data, np.uint8).reshape(stop - start, -1)
        extents = table[:, mapped.tail_start(layout) :].view(np.int64)[:, mapped.HEAP_OFFSET :]
        blobs = [
            objects([_read(self.files.heap, start, stop - start) for start, stop in zip(starts, stops, strict=True)])
            for starts, stops in pairwise(extents.cumsum(axis=1).T.tolist())
        ]
        return Rows(layout, ids, np.ascontiguousarray(table[:, : layout.width]), blobs)

    def _runs(self, slots: Array) -> Iterator[tuple[int, int]]:
        """Where each run of consecutive slots starts and stops."""
        if len(slots) <= 1:
            return pairwise(range(len(slots) + 1))
        starts = np.diff(slots, prepend=-2) != 1
        starts[:: max(1, _PIECE_BYTES // self.slot_bytes)] = True
        return pairwise([*np.flatnonzero(starts).tolist(), len(slots)])

    # Changing

    def begin(self) -> int:
        """Tell readers that a change is under way, until `publish`. Returns the version that it belongs to."""
        if not (version := self._header[mapped.VERSION]) & 1:
            version = self._header[mapped.VERSION] = version + 1
            self._on_change()
        return version

    def write(self, slots: Array, rows: Rows) -> None:
        version, view = self.begin(), self.view
        if self.on_disk:
            step = max(1, _PIECE_BYTES // self.slot_bytes)
            for start in range(0, len(slots), step):
                self._write_to_disk(slots[start : start + step], rows.between(start, start + step), version)
        elif len(slots) == 1:
            slot = slots.item()
            view.table[slot, : self._layout.width] = rows.records
            view.ids[slot], view.tails[slot, mapped.WRITTEN_IN] = rows.ids.item(), version
            view.states[slot] = mapped.LIVE
            return
        else:
            view.table[slots, : self._layout.width] = rows.records
            view.ids[slots], view.tails[slots, mapped.WRITTEN_IN] = rows.ids, version
        self.view.states[slots] = mapped.LIVE

    def _write_to_disk(self, slots: Array, rows: Rows, version: int) -> None:
        table = np.zeros((len(slots), self.slot_bytes), np.uint8)
        table[:, : self._layout.width] = rows.records
        tails = table[:, mapped.tail_start(self._layout) :].view(np.int64)
        tails[:, mapped.ID], tails[:, mapped.WRITTEN_IN] = rows.ids, version
        if rows.blobs:
            tails[:, mapped.FIRST_LENGTH :] = np.array([list(map(len, blob)) for blob in rows.blobs]).T
            tails[:, mapped.HEAP_OFFSET] = self._write_to_heap(slots, rows, tails[:, mapped.FIRST_LENGTH :].sum(axis=1))
        for start, stop in self._runs(slots):
            _write(self.files.records, slots.item(start) * self.slot_bytes, table[start:stop].data.cast("B"))

    def _write_to_heap(self, slots: Array, rows: Rows, sizes: Array) -> Array:
        extents = rounded(sizes)
        offsets = self._heap.take(slots, extents)
        if self._heap.end > self._heap_bytes:
            self._heap_bytes = self._heap.end + self._heap.end // 8
            self.files.heap.truncate(self._heap_bytes)
            self._map()
        pieces: list[bytes] = []
        first = end = 0
        for offset, size, extent, *values in zip(
            offsets.tolist(), sizes.tolist(), extents.tolist(), *rows.blobs, strict=True
        ):
            if offset != end or end - first > _PIECE_BYTES:
                _write(self.files.heap, first, b"".join(pieces))
                pieces, first = [], offset
            pieces += [*values, bytes(extent - size)]
            end = offset + extent
        _write(self.files.heap, first, b"".join(pieces))
        return offsets

    def clear(self, slots: Array) -> None:
        self.begin()
        self.view.states[slots] = mapped.FREE
        if self._layout.variable:
            self._heap.give_back(slots)

    def count_rewrite(self) -> None:
        self.begin()
        self._header[mapped.REWRITES] += 1

    def resize(self, capacity: int) -> None:
        """It can only grow."""
        self.begin()
        self._extend(max(capacity, self.capacity))

    def _extend(self, capacity: int) -> None:
        platform.reserve(self.files.control, mapped.HEADER_BYTES + capacity)
        if self.on_disk:
            self.files.records.truncate(capacity * self.slot_bytes)
        else:
            platform.reserve(self.files.records, capacity * self.slot_bytes)
        if self._layout.variable:
            self._heap.resize(capacity)
        self.capacity = capacity
        self._map()

    def _map(self) -> None:
        self.view = mapped.MappedRows(self._layout, self.files, writable=True)
        self._header = self.view.header
        self._header[mapped.FILE_BYTES] = self.view.file_bytes

    def publish(self, slots: int, population: int, room: int) -> None:
        header = self._header
        header[mapped.SLOTS], header[mapped.POPULATION], header[mapped.ROOM] = slots, population, room
        header[mapped.VERSION] = self.begin() + 1

    def close(self) -> None:
        self._header[mapped.VERSION] = mapped.RETIRED
        for file, pages in zip(self.files[1:], self.view.maps[1:], strict=True):
            platform.discard(file, pages)  # an idle client may keep it mapped for ever
        self._close_files()

    def _close_files(self) -> None:
        for file in self.files:
            with suppress(OSError):
                file.close()


def _read(file: IO[bytes], offset: int, size: int) -> bytes:
    if len(data := platform.read_at(file.fileno(), size, offset)) != size:
        raise OSError("a cache file is shorter than it was")
    return data


def _write(file: IO[bytes], offset: int, data: bytes | memoryview) -> None:
    if len(data) and platform.write_at(file.fileno(), data, offset) != len(data):
        raise OSError("there is no room for all of a cache file")
