"""Who is evicted next: the policy's choice among the rows that are not kept back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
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

    The column is every live row until a feature that holds rows back gives another. Pinned rows never go.
    """

    def __init__(self, collection: LiveCollection, kept: Kept | None) -> None:
        index = collection.index
        super().__init__(collection, lambda: index.alive)
        self._kept, self._policy = kept, VICTIMS[collection.settings.evict]

    def next(self, count: int) -> Array:
        """From 1 to `count` live positions, first victim first. They stay the next until they are removed."""
        index, kept, pins = self._index, self._kept, self.collection.pins
        if kept:
            self.offer(kept.refresh())
        if not kept or len(kept.positions) < index.count:
            if len(victims := self._policy.pick(self, count, self.collection.context.rng).positions):
                return victims
        elif self.column() is index.alive and not pins:
            return kept.last_resort(count)  # the limit wins
        free, live = (some[~pins.among(some)] if pins else some for some in (self.listed(), index.live()))
        return (kept.worst_first(free) if kept and len(free) else live)[:count]

    def offer(self, positions: Array) -> None:
        """These rows are no longer held back."""
        for prefix in self._prefixes.values():
            prefix.offer(positions)

    def first(self, order: First, count: int) -> Array:
        kept, pinned = self._kept.positions if self._kept else frozenset(), self.collection.pins.positions
        return self.prefix(order, consumed=True).first(count, _Either(kept, pinned) if pinned else kept)


class _Either(Set[int]):
    """The union of two sets, which would cost too much to make for each victim."""

    def __init__(self, one: Set[int], other: Set[int]) -> None:
        self._one, self._other = one, other

    def __contains__(self, position: object) -> bool:
        return position in self._one or position in self._other

    def __iter__(self) -> Iterator[int]:
        return iter(self._one | self._other)

    def __len__(self) -> int:
        return len(self._one | self._other)

    def __bool__(self) -> bool:
        return bool(self._one or self._other)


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
        return self.worst_first(np.array(list(self.positions)))[:count]

    def worst_first(self, positions: Array) -> Array:
        on_front = np.isin(positions, list(self._front))
        spare = self._others.worst_first(positions[~on_front]) if self._others else NO_POSITIONS
        return np.concatenate([spare, by_worst_score(self._index, positions[on_front])])
