"""Who is evicted next: the policy's choice among the rows that are not kept back."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.score_keys import UNRANKED
from replaydb._kernel.index import MERIT, Index
from replaydb._kernel.rows.rowset import RowSet, Watcher
from replaydb._kernel.select.candidates import Marked
from replaydb._kernel.select.prefix import Prefix
from replaydb._kernel.selectors import VICTIMS, First

if TYPE_CHECKING:
    from replaydb._kernel.collection import LiveCollection


class Victims(Marked):
    """Rows go in three ranks: those that `column` marks, then those of them that are `kept`, and then the others.

    The column is every live row until a feature that holds rows back gives another.
    """

    def __init__(self, collection: LiveCollection, kept: Kept | None) -> None:
        index = collection.index
        super().__init__(collection, lambda: index.alive)
        self._kept, self._policy = kept, VICTIMS[collection.settings.evict]

    def next(self, count: int) -> Array:
        """From 1 to `count` live positions, first victim first. They stay the next until they are removed."""
        index, kept = self._index, self._kept
        if kept:
            self.offer(kept.refresh())
        if not kept or len(kept.positions) < index.count:
            if len(victims := self._policy.pick(self, count, self.collection.context.rng).positions):
                return victims
        elif self.column() is index.alive:
            return kept.last_resort(count)  # the limit wins
        if kept and len(free := self.listed()):
            return kept.worst_first(free)[:count]
        return index.live()[:count]

    def offer(self, positions: Array) -> None:
        """These rows are no longer held back."""
        for prefix in self._prefixes.values():
            prefix.offer(positions)

    def first(self, order: First, count: int) -> Array:
        return self.prefix(order, consumed=True).first(count, self._kept.positions if self._kept else frozenset())


class Kept(Protocol):
    """Rows that are evicted last: the best ones, the best of each niche, or those of a front."""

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
    def __init__(self, rowset: RowSet, best: Prefix, count: int) -> None:
        self._index, self._best, self._count = rowset.index, best, count
        self.renumbered()
        rowset.watchers.append(self)

    def renumbered(self) -> None:
        self.positions: set[int] = set()
        self._version = -1

    def removing(self, positions: Array) -> None:
        if not self.positions.isdisjoint(positions.tolist()):
            self._version = -1

    replacing = removing

    def refresh(self) -> Array:
        if self._version == self._best.version:
            return NO_POSITIONS
        best = self._best.first(min(self._count, self._index.count))
        before, self.positions = self.positions, set(best[self._index[MERIT].take(best) != UNRANKED].tolist())
        self._version = self._best.version if len(self.positions) == self._count else -1
        return np.array(list(before - self.positions), np.int64)

    def last_resort(self, count: int) -> Array:
        return self.worst_first(self._index.live())[:count]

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
