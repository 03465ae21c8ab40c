"""Cached rows in files that one process writes and any on its host may map.

The control file has a header, and then a byte for each slot that says what is in it. The records file has each slot's
packed record, followed by a tail of 64-bit integers: the row's id, the version in which it was written and, if there
are variable fields, where their values start in the heap file and how long each is.

Readers take no lock. The version is odd while anything is changing, so a reader that sees the same even version before
and after its work has seen one moment. Files only ever grow, so a stale reader gets wrong bytes and never a signal.
"""

import mmap
import os
from collections.abc import Iterable
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Layout, Packed

# The header's 64-bit words.
TOKEN = 0  # random, and so names these files
VERSION = 1
REWRITES = 2  # how often a live row was given new values
FILE_BYTES = 3  # of all the files, so it changes when any has grown
SLOTS = 4  # no slot from here on has ever been used
POPULATION = 5  # how many rows a reader may draw among by itself; 0 if it must ask the owner
ROOM = 6  # how many rows can be added before one is evicted
HEADER_BYTES = 64

RETIRED = -1  # the last version of all

FREE, LIVE = 0, 1  # a slot's state

ID, WRITTEN_IN, HEAP_OFFSET, FIRST_LENGTH = range(4)  # the tail's columns
StandIn = tuple[int, bytes, bytes, int]  # a place in a batch, and the ids, the records and the one of them to put there


class Files(NamedTuple):
    control: IO[bytes]
    records: IO[bytes]
    heap: IO[bytes]


def tail_start(layout: Layout) -> int:
    return -(-layout.width // 8) * 8


def slot_bytes(layout: Layout) -> int:
    return tail_start(layout) + 8 * (FIRST_LENGTH + len(layout.variable) if layout.variable else HEAP_OFFSET)


class MappedRows:
    """The files at the sizes that they had when it was made. Its maps last for as long as anything refers to them."""

    def __init__(self, layout: Layout, files: Files, *, writable: bool = False) -> None:
        def whole(file: IO[bytes]) -> mmap.mmap:
            size = os.fstat(file.fileno()).st_size
            return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)

        self.layout = layout
        self.maps = control, records, self._heap = [whole(file) for file in files]
        self.file_bytes = sum(map(len, self.maps))
        self.header = memoryview(control)[:HEADER_BYTES].cast("q")
        self.states: Array = np.frombuffer(control, np.uint8, offset=HEADER_BYTES)
        stride = slot_bytes(layout)
        self.table: Array = np.frombuffer(records, np.uint8, len(records) // stride * stride).reshape(-1, stride)
        self.tails: Array = self.table[:, tail_start(layout) :].view(np.int64)
        self.ids: Array = self.tails[:, ID]
        self._id_column = tail_start(layout) // 8 + ID

    def gather(self, slots: Array, ids: bytes | None = None, stand_ins: Iterable[StandIn] = ()) -> Packed:
        """A copy of these slots' rows, for `Rows.unpack` alone: each record is still followed by its tail."""
        table, width = self.table.take(slots, 0), self.layout.width
        for place, their_ids, records, at in stand_ins:
            row = table[place].data
            row[:width] = records[at * width : (at + 1) * width]
            row[8 * self._id_column : 8 * self._id_column + 8] = their_ids[8 * at : 8 * at + 8]
        if ids is None:
            ids = table.view(np.int64)[:, self._id_column].tobytes()
        return Packed(self.layout.key, ids, table.reshape(-1).data, self.blobs(slots))  # type: ignore[arg-type]

    def blobs(self, slots: Array) -> list[list[bytes]]:
        """The values of each variable field."""
        if not self.layout.variable:
            return []
        heap, bounds = self._heap, self.tails[slots, HEAP_OFFSET:].cumsum(axis=1).T.tolist()
        return [
            [heap[start:stop] for start, stop in zip(starts, stops, strict=True)] for starts, stops in pairwise(bounds)
        ]

    def unchanged(self, slots: Array, version: int) -> bool:
        """Whether these slots, which were live in that version, still hold what they held then."""
        if (now := self.header[VERSION]) == version:
            return True
        # In this order: a slot is marked live only once its tail has been written.
        unchanged = self.states.take(slots).all() and self.tails[slots, WRITTEN_IN].max(initial=0) <= version
        return bool(unchanged) and RETIRED not in (now, self.header[VERSION])
