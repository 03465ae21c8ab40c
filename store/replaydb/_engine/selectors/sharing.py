"""Letting clients on this host read a collection's cache by themselves."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Packed
from replaydb._core.rows.mapped import MARKS
from replaydb._engine.rows.cache.mapped import MappedShelf
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.rowset import RowSet
from replaydb._engine.selectors.matches import Matches
from replaydb._protocol import Marked, Places, Sample, SharedFiles

_SAMPLES_FIRST = 16  # a cache in private memory is moved only for those who keep coming back
_FEWEST_ROWS = 4096
_FEWEST_BYTES = 2**20

Forecast = Callable[[int], tuple[int, Array]]  # how many more rows fit, and up to so many of the victims after them


@dataclass
class _Marks:
    bit: int
    made_for: tuple[int, int] = (0, 0)  # the files' token, and how many updates there had been
    samples: int = 0  # since either changed
    next_seq: int = 0  # the rows before it are marked if they match


class Sharing:
    """Every method needs the engine's lock."""

    def __init__(self, context: Context, rowset: RowSet, forecast: Forecast) -> None:
        self._context, self._rowset, self._forecast = context, rowset, forecast
        self._samples = 0
        self._marks = WeakKeyDictionary[Matches, _Marks]()

    def locate(self, request: Sample, positions: Array) -> tuple[Packed, Places] | None:
        """The ids of these rows and where the client finds them, or None if they must be sent."""
        rowset, cache, index, mapping = self._rowset, self._rowset.cache, self._rowset.index, request.mapping
        if mapping is None or mapping.repeats or not self._context.committer.write_ahead():
            return None
        self._samples += 1
        worth_moving = self._samples > _SAMPLES_FIRST and (
            len(rowset) >= _FEWEST_ROWS or rowset.nbytes >= _FEWEST_BYTES
        )
        if (shelf := cache.share(may_move=worth_moving)) is None:
            return None
        rowset.check_size(positions)
        if mapping.adding:
            # The client comes back when it has added this many rows, or has drawn one of as many victims.
            room, victims = self._forecast(math.isqrt(len(rowset) // max(request.count, 1)) + 1)
            shelf.foresee(room, index.slot.take(victims))
        self._context.files.publish()
        control, records, heap = (file.fileno() for file in shelf.files)
        files = SharedFiles(shelf.token, os.getpid(), self._context.files.lifeline, control, records, heap)
        ids = index.id.take(positions).astype(np.int64, copy=False).tobytes()
        places = Places(files, index.slot.take(positions).tobytes(), shelf.version, shelf.rewrites)
        return Packed(rowset.layout.key, ids, b"", []), places

    def mark(self, matches: Matches, condition: bytes, places: Places) -> None:
        """After `locate`: mark the matches in the cache, if the same filter keeps coming and no row is updated."""
        rowset, shelf = self._rowset, self._rowset.cache.shelf
        if not isinstance(shelf, MappedShelf) or rowset.layout.variable or rowset.cache.drawn_from is None:
            return
        marks = self._marks.pop(matches, None) or _Marks(self._free_bit())
        self._marks[matches] = marks
        if marks.made_for != (made_for := (shelf.token, shelf.rewrites)):  # a slot that is written loses its marks
            marks.made_for, marks.samples, marks.next_seq = made_for, 0, 0
        marks.samples += 1
        if marks.samples < _SAMPLES_FIRST:
            return
        states = shelf.view.states
        if not marks.next_seq:
            shelf.begin()  # a reader may still be using the bit for another filter
            states &= 255 ^ marks.bit
        states[rowset.index.slot.take(matches.positions_from(marks.next_seq))] |= marks.bit
        marks.next_seq = rowset.next_seq
        self._context.files.publish()
        victims = (states.take(shelf.doomed) & marks.bit).astype(bool).tobytes()
        places.version, places.marked = shelf.version, Marked(marks.bit, len(matches.positions()), victims, condition)

    def _free_bit(self) -> int:
        """If all are taken, that of the filter which was used longest ago."""
        if len(self._marks) == len(MARKS):
            return self._marks.pop(next(iter(self._marks))).bit
        return min(set(MARKS) - {marks.bit for marks in self._marks.values()})
