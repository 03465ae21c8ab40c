"""What an eviction policy is, and the policies by the names that `evict=` takes."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from replaydb._core.arrays import Array
from replaydb._engine.rows.index import MERIT
from replaydb._engine.rows.rowset import RowSet
from replaydb._engine.rows.sql_order import SqlOrder
from replaydb._engine.selectors.eviction_order import EvictionOrder, Order
from replaydb._engine.selectors.kept import Kept


class EvictionPolicy(Protocol):
    """Names the rows to evict next. How many must go, and their removal, are the collection's business.

    Both methods run under the engine's lock, and must not release it, wait or change the rows. A policy that
    remembers positions adds a `Watcher` to its row set, which is called under the same lock. It keeps nothing
    durable: it is made anew from the index whenever the collection is loaded.
    """

    def pop(self, count: int) -> Array:
        """From 1 to `count` live positions, first victim first. There is at least one live row."""

    def give_back(self, positions: Array) -> None:
        """These were popped but not evicted, and take their places again."""


# Each is given the rows, the means to order them, and those that are evicted last.
POLICIES: dict[str, Callable[[RowSet, SqlOrder, Kept | None], EvictionPolicy]] = {
    "lru": partial(EvictionOrder, Order(lambda index: index.tick)),
    "fifo": partial(EvictionOrder, Order(lambda index: index.seq)),
    "none": partial(EvictionOrder, Order(lambda index: index.seq)),  # writers wait for room, so only `shrink` asks
    "worst": partial(EvictionOrder, Order(lambda index: index[MERIT], reversed=True)),
}
