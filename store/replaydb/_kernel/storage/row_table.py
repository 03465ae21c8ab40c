"""One set of rows in the file: a collection's main rows, its on-policy window, a staged pool or its codes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.sql_text import literal
from replaydb._kernel.storage.columns import Column
from replaydb._kernel.storage.cursor import Cursor

SYSTEM_COLUMNS_DDL = (
    "collection BIGINT, part VARCHAR, seq BIGINT, id BIGINT, tick BIGINT, time BIGINT, priority DOUBLE, "
    "variable_bytes BIGINT"
)
GROUP_COLUMN = "group_id"  # only in the tables of buffers with groups
CHUNK_BYTES = 8 * 2**20  # how much of a large read or write is converted at a time

_NEVER_NULL = {GROUP_COLUMN: f"coalesce({GROUP_COLUMN}, 0) AS {GROUP_COLUMN}"}  # rows may be older than the column
_MOST_COLUMN_VERSIONS = 50_000  # at about 500 bytes each


def scope_of(collection: int, part: str | None) -> str:
    """The condition that selects one set's rows, or its entries in the catalog's tables."""
    return f"collection = {collection} AND part {'IS NULL' if part is None else '= ' + literal(part)}"


def add_columns(cursor: Cursor, table: str, wanted: list[Column]) -> None:
    """Each ALTER keeps a version of all the table's columns until the commit, so for many the table is copied."""
    if not wanted:
        return
    present = set(cursor.duck.sql(f"FROM {table}").columns)  # another search may have added some
    new = [column for column in wanted if column.name not in present]
    if len(new) * (len(present) + len(new)) <= _MOST_COLUMN_VERSIONS:
        for column in new:
            cursor.execute(f"ALTER TABLE {table} ADD COLUMN {column.name} {column.sql_type}")
        return
    blanks = ", ".join(f"NULL::{column.sql_type} AS {column.name}" for column in new)
    cursor.duck.execute(f"CREATE OR REPLACE TABLE {table} AS SELECT *, {blanks} FROM {table}")


class RowTable:
    def __init__(
        self, name: str, collection: int, part: str | None, columns: Sequence[Column], *, has_groups: bool = False
    ) -> None:
        self.has_groups = has_groups
        self.name, self.collection, self.part, self.columns = name, collection, part, columns
        self.layout = Layout.of([column.spec for column in columns])
        self.scope = scope_of(collection, part)

    def insert(self, cursor: Cursor, every: Rows, system: dict[str, Array], keep: Array) -> None:
        """Write those of the rows that `keep` lists. `system` has their seq, tick, time and priority."""
        sizes = every.variable_bytes()
        system = system | {"id": every.ids, "variable_bytes": sizes}
        step = max(1, 4 * CHUNK_BYTES // (self.layout.width + 64 + int(sizes.mean())))
        for start in range(0, len(keep), step):
            which = keep[start : start + step]
            rows = every.between(start, start + step) if len(keep) == len(every) else every.take(which)
            columns: dict[str, Any] = {name: values[which] for name, values in system.items()}
            columns["collection"] = np.full(len(rows), self.collection)
            if self.part is not None:
                columns["part"] = pa.repeat(self.part, len(rows))
            cursor.insert(self.name, columns | {column.name: column.to_arrow(rows) for column in self.columns})

    def fetch(self, cursor: Cursor, pieces: Sequence[Array]) -> Rows:
        """The rows with these arrival numbers, which are sorted and distinct. Each piece takes one statement."""
        seqs = np.concatenate(pieces)
        rows, found = Rows.blank(self.layout, np.zeros(len(seqs), np.int64)), 0
        for piece in pieces:
            with cursor.among("seq", piece) as (condition, _):
                for system, some in self.scan(cursor, ["seq"], self.columns, condition):
                    rows.put(seqs.searchsorted(system["seq"]), some)
                    found += len(some)
        if found != len(seqs):
            raise LookupError(f"{self.name} has {found} of {len(seqs)} rows that are live")
        return rows

    def scan(
        self, cursor: Cursor, system: Sequence[str], columns: Sequence[Column], condition: str = "true"
    ) -> Iterator[tuple[dict[str, Array], Rows]]:
        """System columns and fields, in pieces and in no promised order."""
        layout = Layout.of([column.spec for column in columns])
        selected = ", ".join(
            ["id", *(_NEVER_NULL.get(name, name) for name in system), *(column.name for column in columns)]
        )
        query = f"SELECT {selected} FROM {self.name} WHERE {self.scope} AND {condition}"
        batch_rows = 2048 if layout.variable else min(2**18, max(2048, CHUNK_BYTES // (layout.width + 1)))
        for batch in cursor.batches(query, batch_rows):
            rows = Rows.blank(layout, batch.column("id").to_numpy())
            for column in columns:
                column.from_arrow(batch.column(column.name), rows)
            yield {name: batch.column(name).to_numpy() for name in system}, rows
