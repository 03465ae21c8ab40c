"""Priorities for prioritized replay (Schaul et al. 2016). Rows cost nothing here until the first is set."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import Array, highest, lowest
from replaydb._core.priorities import checked_priorities
from replaydb._core.structures.sumtree import SumTree
from replaydb._kernel.index import PRIORITY, Index
from replaydb._kernel.rows.context import Context
from replaydb._kernel.rows.packed_log import PackedLog
from replaydb._kernel.rows.rowset import RowSet, Watcher
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor, name_of

# A large alpha takes priority ** alpha out of a float's range, so weights are measured from a unit that follows the
# largest priority. One that still underflows is raised to a floor, which is 0 to any sum but tells it from a true 0.
_SAFE_TOTALS = 1e-100, 1e100
_FLOOR = 1e-300


class Scale(NamedTuple):
    """Its methods take priorities, with 0 for a row that may not be drawn."""

    alpha: float

    def fitted(self, priorities: Array) -> tuple[float, Array]:
        """A unit that suits these rows, and their weights in it."""
        with np.errstate(over="ignore"):
            if _is_safe((weights := self.in_unit(priorities, 1.0)).sum()):
                return 1.0, weights
        unit = float(priorities.max())
        return unit, self.in_unit(priorities, unit)

    def in_unit(self, priorities: Array, unit: float) -> Array:
        if 0 < self.alpha <= 1 and unit == 1:
            return priorities**self.alpha
        with np.errstate(over="ignore", under="ignore"):
            return np.where(priorities > 0, np.clip((priorities / unit) ** self.alpha, _FLOOR, 1 / _FLOOR**0.5), 0)


class Weighing:
    """A sum tree over the weights of some of the rows, made at its first use and patched at each later one."""

    def __init__(self, context: Context, index: Index, scale: Scale, drawable: Callable[[], Array]) -> None:
        self._context, self._index, self._scale, self._drawable = context, index, scale, drawable
        self._unit = 1.0
        self._tree: SumTree | None = None
        self._stale: list[Array] = []  # positions whose weight in the tree is out of date

    @property
    def nbytes(self) -> int:
        return 0 if self._tree is None else self._tree.nbytes

    def reset(self) -> None:
        self._tree, self._stale = None, []
        self._context.memory.need(self, 0)

    def reweigh(self, positions: Array) -> None:
        if self._tree is not None:
            self._stale.append(positions)
            if len(self._stale) > 4096:
                self.reset()

    def catch_up(self) -> None:
        """Do now what the next draw would have to do first."""
        if self._tree is not None and self._stale:
            self.tree().least()

    def tree(self) -> SumTree:
        index, scale, drawable = self._index, self._scale, self._drawable()
        if self._tree is not None and self._stale and len(self._tree.weights) >= index.end:
            positions = self._stale[0] if len(self._stale) == 1 else np.concatenate(self._stale)
            self._stale = []
            self._tree.update(positions, scale.in_unit(index[PRIORITY][positions] * drawable[positions], self._unit))
            if (scale.alpha > 1 or self._unit != 1) and not _is_safe(self._tree.total()):
                self._tree = None
        if self._tree is None or len(self._tree.weights) < index.end:
            self._unit, weights = scale.fitted(index[PRIORITY][: index.end] * drawable[: index.end])
            self._tree, self._stale = SumTree(weights, index.capacity), []
            self._context.memory.need(self, self._tree.nbytes)
        return self._tree

    @property
    def log_scale(self) -> float:
        return self._scale.alpha * math.log(self._unit)


def _is_safe(total: float) -> bool:
    return total == 0 or _SAFE_TOTALS[0] < total < _SAFE_TOTALS[1]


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

    def tree(self, subset: Weighing | None = None) -> SumTree:
        self._activate()
        return (subset or self._all).tree()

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
