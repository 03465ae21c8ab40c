"""Uniform draws fetched many batches at a time, for data that is larger than the cache."""

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.layout import Rows
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.rowset import RowSet, Watcher

_AHEAD_ROWS = 2**16


class DrawnAhead(Watcher):
    """Each batch is still drawn afresh.

    A draw that falls on a row older than the fetch is swapped for the next fetched draw that is still live,
    which is just as uniform over those older rows. If that row has been updated since, it is read again.
    """

    def __init__(self, context: Context, rowset: RowSet) -> None:
        self._context, self._rowset, self._index = context, rowset, rowset.index
        self._seqs = NO_POSITIONS
        self._rows = Rows.blank(rowset.layout, NO_POSITIONS)
        self._used = self._older_than = 0
        self._updated: list[Array] = []  # arrival numbers, since the fetch began
        self._noted = 0
        self._outdated: Array = np.zeros(0, bool)  # which of the draws are known to be among those
        self._fetching = False
        rowset.watchers.append(self)

    def replaced(self, positions: Array) -> None:
        if self._fetching or self._used < len(self._seqs):
            self._updated.append(self._index.seq[positions])
            self._noted += len(positions)
            if self._noted > _AHEAD_ROWS and not self._fetching:  # nobody seems to be sampling
                self._seqs, self._used = NO_POSITIONS, 0

    def refill(self, needed: int) -> None:
        rowset, index = self._rowset, self._index
        if len(self._seqs) - self._used >= needed or self._fetching:
            return
        self._seqs, self._used = NO_POSITIONS, 0
        count = min(_AHEAD_ROWS, 256 * needed, self._context.memory.limit // 6 * len(rowset) // rowset.nbytes)
        if count > 2 * needed:
            positions = index.any_live(count, self._context.rng)
            seqs, older_than = index.seq[positions], rowset.next_seq
            self._updated, self._noted, self._fetching = [], 0, True
            try:
                self._rows = rowset.read(positions, admit=False)
            finally:
                self._fetching = False
            self._seqs, self._older_than, self._outdated = seqs, older_than, np.zeros(count, bool)
            rowset.still_current()

    def substitute(self, positions: Array) -> tuple[Array, Rows] | None:
        """Change the draws in place. Returns which of them have their rows ready, and those rows."""
        if self._updated and self._used < len(self._seqs):
            self._outdated |= np.isin(self._seqs, np.concatenate(self._updated))
            self._updated, self._noted = [], 0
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
        draws = np.concatenate([NO_POSITIONS, *taken])
        current = ~self._outdated[draws]
        return (older[:filled][current], self._rows.take(draws[current])) if current.any() else None
