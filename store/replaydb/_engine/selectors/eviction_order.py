"""Eviction in the order of one column. SQL picks many at a time, and rows that changed since are skipped."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._engine.rows.index import Index
from replaydb._engine.rows.rowset import RowSet, Watcher
from replaydb._engine.rows.sql_order import SqlOrder
from replaydb._engine.selectors.kept import Kept

_FEW = 8
_MOST_LATE = 2**14


class Order(NamedTuple):
    """Lowest value first, and ties to the earlier row. A new or changed row's value must be the highest so far."""

    column: Callable[[Index], Array]
    reversed: bool = False  # by merit, from the worst and the latest row; new rows may then fall anywhere


class EvictionOrder(Watcher):
    def __init__(self, order: Order, rowset: RowSet, sql_order: SqlOrder, last: Kept | None) -> None:
        self._index, self._sql_order, self._last = rowset.index, sql_order, last
        self._column, self._reversed = order
        self.renumbered()
        rowset.watchers.append(self)

    def renumbered(self) -> None:
        self._queue = self._queue_keys = NO_POSITIONS
        self._next = 0
        self._late: list[tuple[int, int]] = []  # a heap of rows that belong before the queue's end
        self._kept: set[int] = set()

    def pop(self, count: int) -> Array:
        """Up to `count` rows in order, and at least one. The caller removes them or gives them back."""
        if self._last:
            self.give_back(self._last.refresh())
            self._kept = self._last.positions
            if len(self._kept) == self._index.count:
                return self._last.last_resort(count)  # the limit wins
        while True:
            if self._next < len(self._queue) or self._late:
                victims = self._pop_singly(count) if self._late or count < _FEW else self._pop_many(count)
                if len(victims):
                    return victims
            elif not self._refill(count):
                raise LookupError("No row can be evicted, although some are not kept")

    def upcoming(self, count: int) -> Array:
        """Up to `count` of the rows that `pop` would give next, whatever is added first, if no row is kept back."""
        if self._reversed or self._late or self._last:
            return NO_POSITIONS
        places = self._standing(count, 16 * count)
        self._next = places.item(0) if len(places) else self._next
        return self._queue.take(places)

    def give_back(self, positions: Array) -> None:
        """Put rows in their place if that is before the queue's end. The next query finds the others."""
        if not len(self._queue) or not len(positions):
            return
        keys = self._keys(positions)
        last = self._entry(self._queue_keys.item(-1), self._queue.item(-1))
        early = keys <= last[0]
        if len(self._late) + early.sum() > _MOST_LATE:
            self._queue, self._next, self._late = NO_POSITIONS, 0, []
            return
        for key, position in zip(keys[early].tolist(), positions[early].tolist(), strict=True):
            if (entry := self._entry(key, position)) <= last:
                heapq.heappush(self._late, entry)

    def added(self, span: slice) -> None:
        if self._reversed:  # in the other orders a new row is always last
            self.give_back(np.arange(span.start, span.stop))

    def replaced(self, positions: Array) -> None:
        if self._reversed:
            self.give_back(positions)

    def _entry(self, key: int, position: int) -> tuple[int, int]:
        return key, -position if self._reversed else position

    def _values(self) -> Array:
        return self._column(self._index)

    def _keys(self, where: Array | slice) -> Array:
        return ~self._values()[where] if self._reversed else self._values()[where]

    def _refill(self, count: int) -> bool:
        index = self._index
        eligible = index.alive[: index.end].copy()
        eligible[list(self._kept)] = False
        keys = self._keys(slice(0, index.end))
        wanted = max(count, 4096, index.count // 16)  # a share of the rows, so the scan is O(1) a victim
        self._queue = self._sql_order.first(keys, eligible, wanted, later_first=self._reversed)
        self._queue_keys, self._next = keys[self._queue], 0
        return bool(len(self._queue))

    def _standing(self, count: int, reach: int) -> Array:
        """The places in the queue of up to `count` of the next `reach` rows, which have not changed or gone since."""
        span = slice(self._next, self._next + reach)
        positions = self._queue[span]
        valid = self._index.alive.take(positions) & (self._keys(positions) == self._queue_keys[span])
        if self._kept:
            valid &= ~np.isin(positions, list(self._kept))
        return self._next + np.flatnonzero(valid)[:count]

    def _pop_many(self, count: int) -> Array:
        places = self._standing(count, reach := count + min(3 * count, 1024))  # under LRU many have been used since
        self._next = places.item(-1) + 1 if len(places) == count else min(self._next + reach, len(self._queue))
        return self._queue.take(places)

    def _pop_singly(self, count: int) -> Array:
        values, alive, late = self._values(), self._index.alive, self._late
        victims: dict[int, None] = {}
        while len(victims) < count:
            entry = None
            if self._next < len(self._queue):
                entry = self._entry(self._queue_keys.item(self._next), self._queue.item(self._next))
            if late and (entry is None or late[0] < entry):
                entry = heapq.heappop(late)
            elif entry is None:
                break
            else:
                self._next += 1
            key, position = ~entry[0] if self._reversed else entry[0], abs(entry[1])
            if values.item(position) == key and alive.item(position) and position not in self._kept:
                victims[position] = None
        return np.array(list(victims), np.int64)
