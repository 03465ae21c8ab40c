"""Writing a run of updates, each of some of the rows' fields, to the tables."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaydb._core.arrays import from_bytes, last_of_each
from replaydb._core.rows.layout import Layout, Rows
from replaydb._engine.commit.changes import RowsUpdated
from replaydb._engine.storage.columns import Column
from replaydb._engine.storage.cursor import GIVEN, Cursor
from replaydb._engine.storage.row_table import CHUNK_BYTES, scope_of

_SIZES = "variable_bytes"


def write_updates(cursor: Cursor, updates: Sequence[RowsUpdated]) -> None:
    """They are of one place. Each value is written once, however often it changed, and columns go together."""
    setters: dict[str, list[int]] = defaultdict(list)
    for number, update in enumerate(updates):
        for name in [name for name, _ in update.columns] + [_SIZES] * bool(update.variable_bytes):
            setters[name].append(number)
    together: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, numbers in setters.items():
        together[tuple(numbers)].append(name)
    for shared, names in together.items():
        _write_columns(cursor, [updates[number] for number in shared], names)


def _write_columns(cursor: Cursor, updates: list[RowsUpdated], names: list[str]) -> None:
    first, place = updates[0], updates[0].place
    specs = Layout.named(first.rows.layout).specs
    columns = [Column(spec, *column) for spec, column in zip(specs, first.columns, strict=True) if column[0] in names]
    layout = Layout.of([column.spec for column in columns])
    every = Rows.concatenate([Rows.unpack(update.rows).conformed(layout) for update in updates])
    seqs = from_bytes(b"".join(update.seqs for update in updates), "int64")
    sizes = from_bytes(b"".join(update.variable_bytes for update in updates), "int64")
    latest = last_of_each(seqs)
    step = max(1, 4 * CHUNK_BYTES // (layout.width + 64 + int(every.variable_bytes().mean())))
    assignments = ", ".join(f"{name} = new.{name}" for name in names)
    for which in np.split(latest, range(step, len(latest), step)):
        rows = every.take(which)
        values: dict[str, Any] = {column.name: column.to_arrow(rows) for column in columns}
        if _SIZES in names:
            values[_SIZES] = sizes[which]
        span = f"seq BETWEEN {seqs[which[0]]} AND {seqs[which[-1]]}"  # so that DuckDB skips whole row groups
        with cursor.given(key=seqs[which], **values):
            cursor.execute(
                f"UPDATE {place.table} SET {assignments} FROM {GIVEN} new "
                f"WHERE seq = key AND {span} AND {scope_of(place.collection, place.part)}"
            )
