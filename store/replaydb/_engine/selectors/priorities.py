"""Priorities for prioritized replay (Schaul et al. 2016). Rows cost nothing here until the first is set."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import Array, highest, lowest
from replaydb._core.priorities import checked_priorities
from replaydb._core.structures.sumtree import SumTree
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.index import PRIORITY
from replaydb._engine.rows.packed_log import PackedLog
from replaydb._engine.rows.rowset import RowSet, Watcher
from replaydb._engine.selectors.weighing import Scale, Weighing
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of


class Weights(NamedTuple):
    values: Array  # (priority / unit) ** alpha, or 0 for a row that may not be drawn
    log_scale: float  # of unit ** alpha


class Priorities(Watcher):
    def __init__(self, context: Context, rowset: RowSet, alpha: float, drawable: Callable[[], Array]) -> None:
        """`drawable` gives the index column that says which rows may be drawn."""
        self._context, self._rowset, self._index = context, rowset, rowset.index
        self._scale, self._drawable = Scale(alpha), drawable
        self.log = PackedLog(context.committer, rowset.place, rowset.index, "priority")
        self._all = Weighing(context, rowset.index, self._scale, drawable)
        self._weighings = [self._all]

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
        self._context.chores.pop(self, None)
        self.renumbered()

    def get(self, positions: Array) -> Array:
        return self._values()[positions] if PRIORITY in self._index else np.ones(len(positions))

    def set_by_id(self, ids: Array, priorities: Array) -> int:
        """Returns how many of the ids are held."""
        priorities = checked_priorities(priorities, len(ids))
        positions = self._index.find_ids(ids)
        if len(positions) and lowest(positions) < 0:
            positions, priorities = positions[positions >= 0], priorities[positions >= 0]
        if len(positions):
            self._set(positions, priorities)
        return len(positions)

    def _set(self, positions: Array, priorities: Array) -> None:
        self._activate()
        self._values()[positions] = priorities
        self.log.peak = self._rowset.new_priority = max(self._rowset.new_priority, highest(priorities))
        self.log.note(positions, priorities)
        self.reweigh(positions)
        self._context.chores[self] = self._all.catch_up

    def added(self, span: slice) -> None:
        self._values()[span] = self._rowset.new_priority
        self.reweigh(np.arange(span.start, span.stop))

    def reweigh(self, positions: Array) -> None:
        for weighing in self._weighings:
            weighing.reweigh(positions)

    removing = withdrawn = reweigh

    def renumbered(self) -> None:
        for weighing in self._weighings:
            weighing.reset()

    def weights(self, positions: Array) -> Weights:
        self._activate()
        unit, values = self._scale.fitted(self._values()[positions] * self._drawable()[positions])
        return Weights(values, self._scale.alpha * math.log(unit))

    def log_weights(self, positions: Array) -> Array:
        """Exact however far apart they are. The rows' priorities must be positive."""
        logs: Array = self._scale.alpha * np.log(self._values()[positions])
        return logs

    def tree(self) -> SumTree:
        self._activate()
        return self._all.tree()

    @property
    def tree_log_scale(self) -> float:
        return self._all.log_scale

    # Subsets

    def subset(self, member: Callable[[], Array]) -> Weighing:
        """`member` gives an index column. Whoever changes it, other than for a removed row, calls `reweigh`."""
        self._weighings.append(weighing := Weighing(self._context, self._index, self._scale, member))
        return weighing

    def drop_subset(self, weighing: Weighing) -> None:
        self._weighings.remove(weighing)
        weighing.reset()

    def tree_over(self, positions: Array) -> SumTree | None:
        """If they are a subset's own list of its rows, a tree with just those."""
        self._activate()
        return next((weighing.tree() for weighing in self._weighings if weighing.positions is positions), None)
