"""Priorities for prioritized replay (Schaul et al. 2016). Rows cost nothing here until the first is set."""

from collections.abc import Callable

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.structures.sumtree import SumTree
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.index import PRIORITY
from replaydb._engine.rows.packed_log import PackedLog
from replaydb._engine.rows.rowset import RowSet, Watcher
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of


class Priorities(Watcher):
    def __init__(self, context: Context, rowset: RowSet, alpha: float, drawable: Callable[[], Array]) -> None:
        """`drawable` gives the index column that says which rows may be drawn."""
        self._context, self._rowset, self._index = context, rowset, rowset.index
        self._alpha, self._drawable = alpha, drawable
        self.log = PackedLog(context.committer, rowset.place, rowset.index, "priority")
        self._tree: SumTree | None = None
        self._stale: list[Array] = []  # positions whose weight in the tree is out of date

    def _values(self) -> Array:
        return self._index[PRIORITY]

    def _activate(self) -> None:
        if PRIORITY not in self._index:
            self._index.add_column(PRIORITY)[:] = 1.0
            self._rowset.watchers.append(self)

    def prepare(self, cursor: Cursor) -> None:
        """Before the rows load: if there are priorities, have them loaded too."""
        scope = self._rowset.table.scope
        if cursor.one(f"SELECT 1 FROM {name_of(schema.usage)} WHERE {scope} AND kind = 'priority' LIMIT 1"):
            self._activate()

    def load(self, cursor: Cursor) -> None:
        if PRIORITY in self._index:
            self.log.replay(cursor)
            self._rowset.new_priority = max(1.0, self.log.peak)
            self._rowset.skip_past(self.log.highest_seq)

    def close(self) -> None:
        self._context.memory.need(self, 0)

    def get(self, positions: Array) -> Array:
        return self._values()[positions] if PRIORITY in self._index else np.ones(len(positions))

    def set(self, positions: Array, priorities: Array) -> None:
        self._activate()
        self._values()[positions] = priorities
        self.log.peak = self._rowset.new_priority = max(self._rowset.new_priority, float(priorities.max()))
        self.log.note(positions, priorities)
        self.reweigh(positions)

    def added(self, span: slice) -> None:
        self._values()[span] = self._rowset.new_priority
        self.reweigh(np.arange(span.start, span.stop))

    def reweigh(self, positions: Array) -> None:
        if self._tree is not None:
            self._stale.append(positions)
            if len(self._stale) > 4096:
                self.renumbered()

    removing = reweigh

    def renumbered(self) -> None:
        self._tree, self._stale = None, []

    def weights(self, where: Array | slice) -> Array:
        self._activate()
        priorities = self._values()[where]
        weights: Array = (priorities**self._alpha if self._alpha else priorities > 0) * self._drawable()[where]
        return weights.astype(np.float64, copy=False)

    def tree(self) -> SumTree:
        index = self._index
        if self._tree is None or len(self._tree.weights) < index.end:
            self._tree, self._stale = SumTree(self.weights(slice(0, index.end)), index.capacity), []
            self._context.memory.need(self, self._tree.nbytes)
        elif self._stale:
            positions = self._stale[0] if len(self._stale) == 1 else np.concatenate(self._stale)
            self._stale = []
            self._tree.update(positions, self.weights(positions))
        return self._tree
