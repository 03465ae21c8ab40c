"""Updating and deleting a collection's rows. An update passes every check before any row changes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from replaydb._core.arrays import Array, last_of_each
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import MAX_ROW_BYTES
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import check_updatable
from replaydb._kernel.rows.rowset import RowSet

if TYPE_CHECKING:
    from replaydb._kernel.collection import LiveCollection

C = TypeVar("C", bound="LiveCollection")


class Edit:
    """What an update does to one set of rows. `found` has the position of each of the patch's rows, or -1."""

    def __init__(self, rowset: RowSet, found: Array, patch: Rows) -> None:
        held = np.flatnonzero(found >= 0)
        latest = np.sort(held[last_of_each(found[held])])
        self.rowset, self.count = rowset, len(held)
        self.positions = found[latest]
        self.patch = patch if len(latest) == len(patch) else patch.take(latest)

    def growth(self) -> Array:
        """How many bytes each row gains."""
        growth, step = self.patch.variable_bytes(), self.rowset.chunk_rows()
        for start in range(0, len(growth) if self.patch.layout.sizes_vary else 0, step):
            old = self.rowset.read(self.positions[start : start + step])
            growth[start : start + step] -= old.conformed(self.patch.layout).variable_bytes()
        return growth

    def check_size(self, budget: int | None) -> None:
        if not self.patch.layout.sizes_vary:
            return
        limit, sizes = min(budget or MAX_ROW_BYTES, MAX_ROW_BYTES), self.rowset.sizes(self.positions)
        may_exceed = (sizes + self.patch.variable_bytes()).max(initial=0) > limit  # which needs no read
        if may_exceed and (largest := (sizes + self.growth()).max()) > limit:
            names = " and ".join(repr(spec.name) for spec in self.patch.layout.specs if spec.variable or spec.late)
            bound = "the whole budget" if limit == budget else "the limit"
            raise InvalidInput(
                f"The new {names} would make a row of {largest:,} bytes, which is larger than {bound}, "
                f"{limit:,} bytes. Nothing was updated."
            )


class Editor(Generic[C]):
    """It keeps nothing between requests."""

    def __init__(self, collection: C) -> None:
        self._collection, self._pools = collection, [rowset for part in collection.parts for rowset in part.editable()]

    def update(self, patch: Rows) -> int:
        """Give the rows with these ids, staged ones too, the patch's values. Returns how many ids are held."""
        patch = self._as_stored(patch)
        edits = [Edit(self._collection.rows, self._find(patch.ids), patch)]
        edits += [Edit(pool, pool.index.find_ids(patch.ids), patch) for pool in self._pools]
        if patch.layout.specs:
            self._apply([edit for edit in edits if edit.count])
        return sum(edit.count for edit in edits)

    def _as_stored(self, patch: Rows) -> Rows:
        collection = self._collection
        collection.check_known(patch)
        paths = set(patch.layout.number)
        check_updatable(collection.entry.kind, collection.settings, paths)
        return collection.encoded_patch(patch.conformed(collection.layout.only(paths)))

    def _apply(self, edits: list[Edit]) -> None:
        collection, settings = self._collection, self._collection.settings
        for edit in edits:
            edit.check_size(settings.budget)
        if not collection.limits.may_evict and (growth := sum(int(edit.growth().sum()) for edit in edits)) > 0:
            collection.limits.check_room(0, growth)
        if collection.pins and settings.budget:
            unevictable = (
                edit.growth()[collection.pins.among(edit.positions) | (edit.rowset is not collection.rows)]
                for edit in edits
            )
            collection.pins.check_room(0, sum(int(growth.sum()) for growth in unevictable))
        for edit in edits:
            edit.rowset.update(edit.positions, edit.patch)
        collection.limits.enforce()
        collection.context.announce()

    def _find(self, ids: Array) -> Array:
        """The position of each id that users can see, or -1."""
        return self._collection.index.find_ids(ids)

    def _doomed(self, ids: Array) -> Array:
        """The distinct positions that deleting these ids would remove."""
        return _held(self._collection.rows, ids)

    def count_doomed(self, ids: Array) -> int:
        staged = sum(len(_held(pool, ids)) for pool in self._pools)
        return staged + int(self._collection.drawable()[self._doomed(ids)].sum())

    def delete(self, ids: Array) -> int:
        """Remove the rows, whether published, staged or evicted to a code. It does not count as eviction."""
        collection, count = self._collection, self.count_doomed(ids)
        doomed = [(collection.rows, self._doomed(ids)), *((pool, _held(pool, ids)) for pool in self._pools)]
        for rowset, positions in doomed:
            if len(positions):
                rowset.remove(positions)
        for part in collection.parts:
            part.forget(ids)
        collection.context.announce()
        return count


def _held(rowset: RowSet, ids: Array) -> Array:
    positions = rowset.index.find_ids(ids)
    return np.unique(positions[positions >= 0])
