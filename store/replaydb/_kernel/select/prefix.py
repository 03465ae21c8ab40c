"""The first rows of an order: SQL sorts some, and writes patch that answer until it runs short."""

from bisect import insort
from collections.abc import Callable, Set

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array, distinct
from replaydb._kernel.index import MERIT, Index
from replaydb._kernel.rows.rowset import RowSet, Watcher
from replaydb._kernel.rows.sql_order import SqlOrder
from replaydb._kernel.selectors import First

_MOST_LATE = 4096
_END = (2**63, 0)  # beyond every entry

Entry = tuple[int, int]  # a key and a position, both turned about in a reversed order


def keys_of(index: Index, order: First, where: Array | slice) -> Array:
    values: Array = _column(index, order)[where]
    return ~values if order.reversed else values


def _column(index: Index, order: First) -> Array:
    column: Array = index[MERIT] if order.column == "merit" else getattr(index, order.column)
    return column


class Prefix(Watcher):
    """It lists every eligible row up to a bound. Entries whose rows have gone or changed are dropped as they are met.

    Whoever makes a row eligible again, or stops passing over it, must `offer` it.
    """

    def __init__(
        self, rowset: RowSet, sql_order: SqlOrder, order: First, eligible: Callable[[], Array], *, consumed: bool
    ) -> None:
        """`eligible` gives a column of the index. The rows of a prefix that is `consumed` are about to be removed."""
        self.version = 0  # changes whenever a row enters
        self._index, self._sql_order, self._order, self._eligible = rowset.index, sql_order, order, eligible
        self._consumed = consumed
        self._rises = order.column != "merit" and not order.reversed  # a new or changed row always comes last
        self._depth = 4096 if consumed else 32
        self.renumbered()
        rowset.watchers.append(self)

    def renumbered(self) -> None:
        self._positions = self._keys = NO_POSITIONS
        self._start = 0
        self._late: list[Entry] = []  # those that have entered since, in order
        self._bound: Entry | None = None if self._index.count or self._rises else _END
        self.version += 1

    def added(self, span: slice) -> None:
        if not self._rises and self._bound:
            is_alone = span.stop - span.start == 1
            if not is_alone or self._entry_at(span.start) <= self._bound:
                self.offer(np.arange(span.start, span.stop))

    def replaced(self, positions: Array) -> None:
        if not self._rises:
            self.offer(positions)

    def offer(self, positions: Array) -> None:
        if not (self._bound and len(positions)):
            return
        if self._bound is not _END:
            positions = positions[keys_of(self._index, self._order, positions) <= self._bound[0]]
        if len(self._late) + len(positions) > min(self._depth, _MOST_LATE):
            self._merge(positions)
            return
        for entry in self._entries(positions):
            if entry <= self._bound:
                insort(self._late, entry)
                self.version += 1

    def first(self, count: int, passed_over: Set[int] = frozenset()) -> Array:
        """The positions of the first `count` eligible rows, or of all if there are fewer."""
        found = self._listed(count, passed_over) if self._bound and count else NO_POSITIONS
        if len(found) < count and self._bound is not _END:
            self._query(count, passed_over)
            return self._positions[:count].copy()
        return found

    def _query(self, count: int, passed_over: Set[int]) -> None:
        index = self._index
        eligible = self._eligible()[: index.end].copy()
        eligible[list(passed_over)] = False
        # Victims are sorted a share of the rows at a time, so that the scan costs each of them O(1).
        self._depth = max(self._depth, count + min(count, 4096), index.count // 16 * self._consumed)
        keys = keys_of(index, self._order, slice(0, index.end))
        depth = min(self._depth, index.end + 1)
        self._set(self._sql_order.first(keys, eligible, depth, later_first=self._order.reversed))
        if len(self._positions) < depth and not self._rises:
            self._bound = _END

    def _set(self, positions: Array) -> None:
        self._positions, self._keys = positions, keys_of(self._index, self._order, positions)
        self._start, self._late = 0, []
        self._bound = self._entry_at(positions.item(-1)) if len(positions) else None
        self.version += 1

    def _merge(self, offered: Array) -> None:
        """Sort all that are listed together, and draw the bound in if they are too many."""
        index, bound = self._index, self._bound
        assert bound
        late = np.array([abs(position) for _, position in self._late], np.int64)
        positions = distinct(np.concatenate([self._positions[self._start :], late, offered]))
        positions = positions[self._eligible().take(positions)]
        keys, ties = keys_of(index, self._order, positions), -positions if self._order.reversed else positions
        order = np.lexsort((ties, keys))
        if bound is not _END:
            order = order[((keys < bound[0]) | (keys == bound[0]) & (ties <= bound[1]))[order]]
        self._set(positions[order[: self._depth]])
        if len(order) <= self._depth:
            self._bound = bound

    def _listed(self, count: int, passed_over: Set[int]) -> Array:
        found = self._sorted(count, passed_over)
        if not (late := self._late):
            return found
        eligible, at = self._eligible(), 0
        while at < min(count, len(late)):
            position = abs(late[at][1])
            stands = eligible.item(position) and position not in passed_over and self._entry_at(position) == late[at]
            if stands and late[at - 1 : at] != [late[at]]:
                at += 1
            else:
                del late[at]
        entries = sorted({*self._entries(found), *late[:at]})[:count]
        return np.array([abs(position) for _, position in entries], np.int64)

    def _sorted(self, count: int, passed_over: Set[int]) -> Array:
        """Up to `count` of the rows that were sorted, which are still where they were."""
        eligible, start = self._eligible(), self._start
        for at in range(start, min(start + 3, len(self._positions))) if count == 1 else ():  # one add, one victim
            position = self._positions.item(at)
            is_unchanged = self._entry_at(position)[0] == self._keys.item(at)
            if is_unchanged and eligible.item(position) and position not in passed_over:
                self._start = at
                return self._positions[at : at + 1].copy()
        reach = 2 * count + 16
        while True:
            span = slice(start, min(start + reach, len(self._positions)))
            positions, keys = self._positions[span], self._keys[span]
            stand = eligible.take(positions) & (keys_of(self._index, self._order, positions) == keys)
            if passed_over:
                stand &= np.fromiter((at not in passed_over for at in positions.tolist()), bool, len(positions))
            if (standing := int(np.count_nonzero(stand))) >= count or span.stop == len(self._positions):
                break
            reach *= 4
        if standing < len(positions):
            self._start = start = span.stop - standing
            self._positions[start : span.stop], self._keys[start : span.stop] = positions[stand], keys[stand]
        return self._positions[start : start + min(count, standing)].copy()

    def _entry_at(self, position: int) -> Entry:
        value = _column(self._index, self._order).item(position)
        return (~value, -position) if self._order.reversed else (value, position)

    def _entries(self, positions: Array) -> list[Entry]:
        ties = -positions if self._order.reversed else positions
        return list(zip(keys_of(self._index, self._order, positions).tolist(), ties.tolist(), strict=True))
