"""The record of what was evicted, so that totals survive and plots are not drawn from survivors only."""

from collections.abc import Callable

import numpy as np

from replaydb._core.arrays import Array
from replaydb._kernel.commit.changes import EvictionsLogged, EvictionsMerged, now
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.commit.pending import Pending
from replaydb._kernel.index import MERIT
from replaydb._kernel.rows.rowset import RowSet
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor, name_of

_MOST_ENTRIES = 8192  # for one set of rows; beyond it, neighbours are merged
_TABLE = name_of(schema.evictions)


class EvictionLog:
    def __init__(self, committer: Committer, rowset: RowSet, scores: Callable[[Array], Array] | None = None) -> None:
        """`scores` turns the index's merits back into scores."""
        self.total = 0
        self._committer, self._rowset, self._scores = committer, rowset, scores
        self._entries = self._rows = self._bytes = 0
        self._merits: list[Array] = []

    def load(self, cursor: Cursor) -> None:
        query = f"SELECT count(*), coalesce(sum(row_count), 0) FROM {_TABLE} WHERE {self._rowset.table.scope}"
        ((self._entries, self.total),) = cursor.all(query)

    def evict(self, positions: Array, counted: int | None = None) -> None:
        if self._scores:
            self._merits.append(self._rowset.index[MERIT][positions])
        self.count(len(positions) if counted is None else counted, self._rowset.remove(positions))

    def count(self, rows: int, nbytes: int) -> None:
        self.total += rows
        self._rows += rows
        self._bytes += nbytes
        self._committer.expect(self)

    def drain(self, pending: Pending) -> None:
        scores = self._scores(np.concatenate(self._merits)) if self._scores and self._merits else np.zeros(0)
        scores = scores[~np.isnan(scores)]
        with np.errstate(all="ignore"):
            summary = (float(scores.min()), float(scores.sum()), float(scores.max())) if len(scores) else (None,) * 3
        place, number = self._rowset.place, self._committer.next_number()
        totals = (self._rows, self._bytes, len(scores))
        pending.add(EvictionsLogged(number, place.collection, place.part, now(), *totals, *summary))
        self._rows, self._bytes, self._merits = 0, 0, []
        self._entries += 1
        if self._entries > _MOST_ENTRIES:
            pending.add(EvictionsMerged(place, _MOST_ENTRIES // 2))
            self._entries //= 2
