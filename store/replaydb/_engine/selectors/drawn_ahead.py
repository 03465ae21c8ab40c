"""Uniform draws fetched many batches at a time, for data that is larger than the cache."""

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.layout import Rows
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.rowset import RowSet

_AHEAD_ROWS = 2**16


class DrawnAhead:
    """Each batch is still drawn afresh.

    A draw that falls on a row older than the fetch is swapped for the next fetched draw that is still live,
    which is just as uniform over those older rows.
    """

    def __init__(self, context: Context, rowset: RowSet) -> None:
        self._context, self._rowset, self._index = context, rowset, rowset.index
        self._seqs = NO_POSITIONS
        self._rows = Rows.blank(rowset.layout, NO_POSITIONS)
        self._used = self._older_than = self._rewrites = 0

    def refill(self, needed: int) -> None:
        rowset, index = self._rowset, self._index
        if len(self._seqs) - self._used >= needed and self._rewrites == rowset.rewrites:
            return
        self._seqs, self._used = NO_POSITIONS, 0
        count = min(_AHEAD_ROWS, 256 * needed, self._context.memory.limit // 6 * len(rowset) // rowset.nbytes)
        if count > 2 * needed:
            positions = index.any_live(count, self._context.rng)
            seqs, older_than, rewrites = index.seq[positions], rowset.next_seq, rowset.rewrites
            self._rows = rowset.read(positions, admit=False)
            self._seqs, self._used, self._older_than, self._rewrites = seqs, 0, older_than, rewrites
            rowset.still_current()

    def substitute(self, positions: Array) -> tuple[Array, Rows] | None:
        if self._rewrites != self._rowset.rewrites:
            return None
        older = np.flatnonzero(self._index.seq[positions] < self._older_than)
        taken: list[Array] = []
        filled = 0
        while filled < len(older) and self._used < len(self._seqs):
            found = self._index.find_seqs(self._seqs[self._used : self._used + len(older) - filled])
            live = np.flatnonzero(found >= 0)
            positions[older[filled : filled + len(live)]] = found[live]
            taken.append(self._used + live)
            self._used += len(found)
            filled += len(live)
        return (older[:filled], self._rows.take(np.concatenate(taken))) if filled else None
