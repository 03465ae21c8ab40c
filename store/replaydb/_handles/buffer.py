"""Buffer: rows of named fields under a budget."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replaydb import _protocol as p
from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._core.priorities import checked_priorities
from replaydb._core.rows import packing
from replaydb._core.rows.layout import Rows
from replaydb._errors import InvalidInput
from replaydb._handles.batch import Batch, with_gaps
from replaydb._handles.editing import Editable
from replaydb._handles.table import Table
from replaydb._handles.waiting import DEFAULT_TIMEOUT

Columns = Mapping[str, Any] | Batch


class Buffer(Table, Editable):
    """Get one from `Store.buffer`."""

    def add(
        self, row: Mapping[str, Any], *, priority: float | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> int:
        """Add one row and return its id. The values are copied, and None means absent.

        It commits within a second. The row arrives with its `priority`, by default the highest so far.
        `timeout` bounds the wait for a rate limit.
        """
        priorities = None if priority is None else checked_priorities(priority, 1).tobytes()
        connection, encoder = self._connection, self._encoder.current()
        packer, settings = encoder.packer, encoder.settings
        layout = packer.layout
        blobs: list[list[bytes]] = []
        plain = settings.embedding is None and (settings.budget is None or layout.fixed_bytes <= settings.budget)
        if not plain or (record := packer.pack_plain(row)) is None:
            if not (values := encoder.chosen(packing.values_of("row", row, layout.json_paths))):
                raise InvalidInput(f"The row has no value for any field that {self.name!r} keeps.")
            layout, record, blobs = encoder.row(values)
        row_id = connection.take_ids(1)
        self._admit(1, timeout)
        connection.stage(self.name, layout.key, row_id.to_bytes(8, "little"), record, blobs, None, priorities)
        if settings.samples_per_insert:
            connection.push()
        return row_id

    def extend(
        self, columns: Columns, *, priorities: ArrayLike | None = None, timeout: float | None = DEFAULT_TIMEOUT
    ) -> Array:
        """Add columns of equal length, all rows or none, and return the rows' ids.

        A column is an array or a list. A None in a list, or a masked row of a masked array, is absent.
        `priorities` has one for each row, or one for all.
        """
        rows = self._rows(columns)
        given = None if priorities is None else checked_priorities(priorities, len(rows)).tobytes()
        if len(rows):
            self._admit(len(rows), timeout)
            packed = rows.pack()
            self._connection.stage(self.name, packed.layout, packed.ids, packed.records, packed.blobs, None, given)
            if self._encoder.settings.samples_per_insert:
                self._connection.push()
        return rows.ids

    def __call__(self, columns: Columns | None = None, /, **named: Any) -> Array:
        """`extend`, for use as an after-step callback that is given a dict of columns or keywords."""
        return self.extend({**(with_gaps(columns) if columns is not None else {}), **named})

    def stage(self, columns: Columns, pool: str = "new") -> Array:
        """Like `extend`, but the rows stay unseen in a named pool until `refresh`.

        Staged rows are durable and count against the budget. None is dropped unless `pool_capacity` is set.
        """
        pool, rows = arguments.label("pool", pool), self._rows(columns)
        if len(rows):
            self._connection.apply(p.Append(self.name, rows.pack(), [len(rows)], pool))
        return rows.ids

    def refresh(self) -> int:
        """Publish every staged row in one transaction, "reinforce" first and "new" last. Returns how many."""
        return self._connection.call(p.Refresh(self.name))

    def _rows(self, columns: Columns) -> Rows:
        encoder = self._encoder.current()
        given = packing.values_of("columns", with_gaps(columns), encoder.json_paths)
        values, count = packing.columns_of(encoder.chosen(given))
        if not count:
            return Rows.blank(encoder.packer.layout, np.zeros(0, np.int64))
        rows = encoder.columns(values, count)
        first = self._connection.take_ids(count)
        rows.ids = np.arange(first, first + count)
        return rows
