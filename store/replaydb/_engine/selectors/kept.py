"""The rows that are evicted last: the best ones, and those of a front. `niches.py` has the best of each niche."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._engine.rows.index import MERIT, Index
from replaydb._engine.rows.rowset import RowSet, Watcher
from replaydb._engine.selectors.top_k import BestRows


class Kept(Protocol):
    """Every method needs the engine's lock."""

    positions: set[int]  # as of the last refresh

    def refresh(self) -> Array:
        """Bring `positions` up to date, and return those that have left it."""

    def last_resort(self, count: int) -> Array:
        """From 1 to `count` victims, for when every live row is kept and the limit must still be met."""

    def worst_first(self, positions: Array) -> Array:
        """Some of the kept positions, in the order in which they would go."""


def by_worst_score(index: Index, positions: Array) -> Array:
    ordered: Array = positions[np.lexsort((positions, index[MERIT][positions]))[::-1]]
    return ordered


class KeptBest(Watcher):
    def __init__(self, rowset: RowSet, best_rows: BestRows, count: int) -> None:
        self._index, self._best_rows, self._count = rowset.index, best_rows, count
        self.renumbered()
        rowset.watchers.append(self)

    def renumbered(self) -> None:
        self.positions: set[int] = set()
        self._version = -1

    def refresh(self) -> Array:
        if self._version == self._best_rows.version:
            return NO_POSITIONS
        before, self.positions = self.positions, set(self._best_rows.top(self._count).tolist())
        self._version = self._best_rows.version
        return np.array(list(before - self.positions), np.int64)

    def last_resort(self, count: int) -> Array:
        return self._best_rows.top(self._index.count)[::-1][:count]

    def worst_first(self, positions: Array) -> Array:
        return by_worst_score(self._index, positions)


class KeptFront(Watcher):
    """Keeps the rows with certain ids for longer than the `others` that are kept."""

    def __init__(self, rowset: RowSet, ids: Callable[[], Array], others: Kept | None) -> None:
        self._index, self._ids, self._others = rowset.index, ids, others
        self.renumbered()
        rowset.watchers.append(self)

    def renumbered(self) -> None:
        self.positions: set[int] = set()
        self._front: set[int] = set()

    def refresh(self) -> Array:
        found = self._index.find_ids(self._ids())
        before, self._front = self.positions, set(found[found >= 0].tolist())
        if self._others:
            self._others.refresh()
        self.positions = self._front | self._others.positions if self._others else self._front
        return np.array(list(before - self.positions), np.int64)

    def last_resort(self, count: int) -> Array:
        if self._others and (spare := self.positions - self._front):
            return self._others.worst_first(np.array(list(spare)))[:count]
        return self.worst_first(np.array(list(self._front)))[:count]

    def worst_first(self, positions: Array) -> Array:
        return by_worst_score(self._index, positions)
