"""The best rows: one SQL query, kept up to date by each write until it runs short."""

from bisect import bisect_left, insort

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.score_keys import UNRANKED
from replaydb._engine.rows.index import MERIT
from replaydb._engine.rows.rowset import RowSet, Watcher
from replaydb._engine.rows.sql_order import SqlOrder

_DEEPEST = 2**16  # larger requests go to SQL each time
_FEW = 4096  # rows that are sorted sooner than a statement is prepared


class BestRows(Watcher):
    def __init__(self, rowset: RowSet, sql_order: SqlOrder, keep_best: int) -> None:
        self.version = 0
        self._index, self._sql_order, self._keep_best = rowset.index, sql_order, keep_best
        self._depth = 2 * max(keep_best, 16)
        self._best: list[tuple[int, int]] = []  # (merit, seq): exactly the first rows of the full order
        self._complete = not len(rowset)  # no ranked row is missing from the list
        rowset.watchers.append(self)

    def top(self, count: int, allowed: Array | None = None) -> Array:
        """Positions, best first. Ties go to the earlier row, and rows with no score are left out.

        More than a few `allowed` positions must be in order.
        """
        index = self._index
        count = min(count, index.count)
        if allowed is not None or count > max(_DEEPEST, self._keep_best):
            return self._query(count, allowed)
        if len(self._best) < count and not self._complete:
            self._depth = max(self._depth, 2 * count)
            self._best = self._entries(self._query(self._depth, None))
            self._complete = len(self._best) < self._depth
        seqs = np.array([seq for _, seq in self._best[:count]], index.seq.dtype)
        return index.seq[: index.end].searchsorted(seqs)

    def _query(self, count: int, allowed: Array | None) -> Array:
        index = self._index
        if allowed is None:
            merit = index[MERIT][: index.end]
            return self._sql_order.first(merit, index.alive[: index.end] & (merit != UNRANKED), count)
        merit = index[MERIT].take(allowed)
        if len(allowed) <= _FEW:
            order = np.lexsort((allowed, merit))[:count]
            order = order[merit.take(order) != UNRANKED]
        else:
            order = self._sql_order.first(merit, merit != UNRANKED, count)
        best: Array = allowed.take(order)
        return best

    def _entries(self, where: Array) -> list[tuple[int, int]]:
        return list(zip(self._index[MERIT][where].tolist(), self._index.seq[where].tolist(), strict=True))

    def _contenders(self, positions: Array) -> Array:
        if not self._best and not self._complete:
            self.version += 1  # any of them might be a leader that no query has fetched yet
            return positions[:0]
        cutoff = UNRANKED - 1 if self._complete else self._best[-1][0]
        if len(self._best) < self._keep_best:
            self.version += 1
        contenders: Array = positions[self._index[MERIT][positions] <= cutoff]
        return contenders

    def added(self, span: slice) -> None:
        is_alone = span.stop - span.start == 1
        has_cutoff = not self._complete and len(self._best) >= max(self._keep_best, 1)
        if not (is_alone and has_cutoff and self._index[MERIT].item(span.start) > self._best[-1][0]):
            self.replaced(np.arange(span.start, span.stop))

    def replaced(self, positions: Array) -> None:
        positions = self._contenders(positions)
        if len(positions) > self._depth:
            order = np.lexsort((positions, self._index[MERIT][positions]))
            positions = positions[order[: self._depth + 1]]
        for entry in self._entries(positions) if len(positions) else ():
            if self._complete or entry < self._best[-1]:
                insort(self._best, entry)
                self.version += 1
        if len(self._best) > self._depth:
            del self._best[self._depth :]
            self._complete = False

    def removing(self, positions: Array) -> None:
        positions = self._contenders(positions)
        for entry in self._entries(positions) if len(positions) else ():
            at = bisect_left(self._best, entry)
            if self._best[at : at + 1] == [entry]:
                del self._best[at]
                self.version += 1

    replacing = removing
