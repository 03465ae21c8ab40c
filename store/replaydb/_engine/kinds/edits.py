"""Checks that an update passes before any row changes."""

import numpy as np

from replaydb._core.arrays import Array, last_of_each
from replaydb._core.rows.fields import MAX_ROW_BYTES
from replaydb._core.rows.layout import Rows
from replaydb._engine.rows.rowset import RowSet
from replaydb._errors import InvalidInput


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
        for start in range(0, len(growth) if self.patch.blobs else 0, step):
            old = self.rowset.read(self.positions[start : start + step], unlock=False)
            growth[start : start + step] -= old.conformed(self.patch.layout).variable_bytes()
        return growth

    def check_size(self, budget: int | None) -> None:
        if not self.patch.blobs:
            return
        limit, sizes = min(budget or MAX_ROW_BYTES, MAX_ROW_BYTES), self.rowset.sizes(self.positions)
        may_exceed = (sizes + self.patch.variable_bytes()).max(initial=0) > limit  # which needs no read
        if may_exceed and (largest := (sizes + self.growth()).max()) > limit:
            names = " and ".join(repr(spec.name) for spec in self.patch.layout.specs if spec.variable)
            bound = "the whole budget" if limit == budget else "the limit"
            raise InvalidInput(
                f"The new {names} would make a row of {largest:,} bytes, which is larger than {bound}, "
                f"{limit:,} bytes. Nothing was updated."
            )
