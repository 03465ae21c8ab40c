"""Priorities for prioritized replay (Schaul et al. 2016). Rows cost nothing here until the first is set."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.structures.sumtree import SumTree
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.index import PRIORITY
from replaydb._engine.rows.packed_log import PackedLog
from replaydb._engine.rows.rowset import RowSet, Watcher
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of

# A large alpha takes priority ** alpha out of a float's range, so weights are measured from a unit that follows the
# largest priority. One that still underflows is raised to a floor, which is 0 to any sum but tells it from a true 0.
_SAFE_TOTALS = 1e-100, 1e100
_FLOOR = 1e-300


class Weights(NamedTuple):
    values: Array  # (priority / unit) ** alpha, or 0 for a row that may not be drawn
    log_scale: float  # of unit ** alpha


class Priorities(Watcher):
    def __init__(self, context: Context, rowset: RowSet, alpha: float, drawable: Callable[[], Array]) -> None:
        """`drawable` gives the index column that says which rows may be drawn."""
        self._context, self._rowset, self._index = context, rowset, rowset.index
        self._alpha, self._drawable = alpha, drawable
        self.log = PackedLog(context.committer, rowset.place, rowset.index, "priority")
        self._tree: SumTree | None = None
        self._tree_unit = 1.0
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

    def weights(self, positions: Array) -> Weights:
        unit, values = self._scaled(positions)
        return Weights(values, self._alpha * math.log(unit))

    def log_weights(self, positions: Array) -> Array:
        """Exact however far apart they are. The rows' priorities must be positive."""
        logs: Array = self._alpha * np.log(self._values()[positions])
        return logs

    def _scaled(self, where: Array | slice) -> tuple[float, Array]:
        """A unit that suits these rows, and their weights in it."""
        with np.errstate(over="ignore"):
            if _is_safe((weights := self._in_unit(where, 1.0)).sum()):
                return 1.0, weights
        unit = float((self._values()[where] * self._drawable()[where]).max())
        return unit, self._in_unit(where, unit)

    def _in_unit(self, where: Array | slice, unit: float) -> Array:
        self._activate()
        priorities: Array = self._values()[where] * self._drawable()[where]
        if 0 < self._alpha <= 1 and unit == 1:
            return priorities**self._alpha
        with np.errstate(over="ignore", under="ignore"):
            return np.where(priorities > 0, np.clip((priorities / unit) ** self._alpha, _FLOOR, 1 / _FLOOR**0.5), 0)

    def tree(self) -> SumTree:
        index = self._index
        if self._tree is not None and self._stale and len(self._tree.weights) >= index.end:
            positions = self._stale[0] if len(self._stale) == 1 else np.concatenate(self._stale)
            self._stale = []
            self._tree.update(positions, self._in_unit(positions, self._tree_unit))
            if (self._alpha > 1 or self._tree_unit != 1) and not _is_safe(self._tree.total()):
                self._tree = None
        if self._tree is None or len(self._tree.weights) < index.end:
            self._tree_unit, weights = self._scaled(slice(0, index.end))
            self._tree, self._stale = SumTree(weights, index.capacity), []
            self._context.memory.need(self, self._tree.nbytes)
        return self._tree

    @property
    def tree_log_scale(self) -> float:
        return self._alpha * math.log(self._tree_unit)


def _is_safe(total: float) -> bool:
    return total == 0 or _SAFE_TOTALS[0] < total < _SAFE_TOTALS[1]
