"""Keeping DuckDB's row groups small when the rows are large.

DuckDB reads up to 2,048 rows of a group at once, however large they are, and a checkpoint merges small groups
into large ones. So while a store has a wide table, merging is off. Each checkpoint then closes a group of
modest size, DuckDB drops the groups whose rows are all deleted, and the oldest survivors are moved to the end.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.sql_text import quote
from replaydb._engine.storage import schema, store_file
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.database import Database

GROUP_BYTES = 16 * 2**20

_VECTOR_ROWS = 2048
_PIECE_BYTES = 6 * 2**20
_MOST_STORED_PER_LIVE = 1.5
_GATHER_EVERY = 64  # checkpoints; each leaves a part-filled block, which append-only tables never give back
_SIZES = {
    name_of(schema.state): "octet_length(value)",
    name_of(schema.usage): "octet_length(seqs) + octet_length(marks)",
}


class Shape(NamedTuple):
    """A table of users' rows."""

    table: str
    fixed_bytes: int
    variable: bool


def fetches(seqs: Array, row_bytes: int, memory: int) -> list[Array]:
    """Split sorted arrival numbers, since a result holds on to a whole group for each large row that it has."""
    if row_bytes * _VECTOR_ROWS < GROUP_BYTES // 2:
        return [seqs]
    group_starts = np.flatnonzero(np.diff(seqs // max(1, GROUP_BYTES // row_bytes))) + 1
    at_once = max(1, memory // (4 * GROUP_BYTES))
    return np.split(seqs, group_starts[at_once - 1 :: at_once])


class RowGroups:
    def __init__(self, database: Database) -> None:
        self.shapes: Callable[[], Iterable[Shape]] = list
        self._database = database
        self._checkpoints = 0
        self._gathered_to: dict[str, int] = {}

    def _row_sizes(self) -> dict[str, str]:
        """For each table of users' rows, the SQL for a row's size."""
        widest = {shape.table: shape for shape in sorted(self.shapes(), key=lambda shape: shape.fixed_bytes)}
        variable = {shape.table for shape in self.shapes() if shape.variable}
        return {table: f"{s.fixed_bytes}" + " + variable_bytes" * (table in variable) for table, s in widest.items()}

    def _widths(self, cursor: Cursor) -> Iterator[tuple[float, int]]:
        for table, size in self._row_sizes().items():
            if not size.isdigit() or int(size) * _VECTOR_ROWS > self._database.memory // 4:
                yield cursor.all(f"SELECT coalesce(avg({size}), 0), count(*) FROM {table}")[0]

    def exist(self, cursor: Cursor) -> bool:
        most = self._database.memory // 4
        return any(width * min(count, _VECTOR_ROWS) > most for width, count in self._widths(cursor))

    def _tables(self, cursor: Cursor) -> list[tuple[str, str, int]]:
        """Each table, the SQL for a row's size, and how many rows it stores, deleted ones included."""
        sizes = self._row_sizes() | _SIZES
        listed = "SELECT schema_name, table_name, estimated_size FROM duckdb_tables() WHERE database_name = ?"
        tables = []
        for within, name, stored in cursor.all(listed, [store_file.ALIAS]):
            quoted = f"{within}.{quote(name)}"
            tables.append((quoted, sizes.get(quoted) or sizes.get(f"{within}.{name}", "256"), stored))
        return tables

    def repack(self) -> bool:
        """After a checkpoint, move about one group's worth of rows. Returns whether it took any from old groups."""
        cursor, moved = self._database.writer, 0
        self._checkpoints += 1
        for table, size, stored in self._tables(cursor):
            live = cursor.one(f"SELECT count(*) FROM {table}") if stored else 0
            if live and stored > _MOST_STORED_PER_LIVE * live and self._worth_moving(table, size, stored - live):
                for span, nbytes in _pieces(cursor, table, size):
                    if moved < GROUP_BYTES:
                        self._move(table, span)
                        moved += nbytes
            elif live and self._checkpoints % _GATHER_EVERY == 0:
                recent = _pieces(cursor, table, size, self._gathered_to.get(table, 0))
                if len(recent) == 1:
                    self._move(table, recent[0][0])
                self._gathered_to[table] = cursor.one(f"SELECT max(rowid) + 1 FROM {table}")
        return moved > 0

    def _worth_moving(self, table: str, size: str, dead: int) -> bool:
        """A deleted value of the state may have been any size, so the survivors say nothing of it."""
        width = self._database.writer.one(f"SELECT avg({size}) FROM {table}") if table not in _SIZES else None
        return width is None or dead * width > _PIECE_BYTES

    def _move(self, table: str, span: str) -> None:
        with self._database.transaction() as cursor:
            cursor.duck.execute(f"INSERT INTO {table} FROM {table} WHERE {span}; DELETE FROM {table} WHERE {span}")

    def copy(self, source: Cursor, target: Cursor, alias: str) -> None:
        """Copy what `source` sees in its open transaction to the same tables under `alias`, in small groups."""
        written = 0
        for table, size, _ in self._tables(source):
            for span, nbytes in _pieces(source, table, size):
                rows = source.duck.sql(f"FROM {table} WHERE {span}").to_arrow_table()
                target.duck.from_arrow(rows).query("piece", f"INSERT INTO {alias}.{table} FROM piece")
                if (written := written + nbytes) >= GROUP_BYTES:
                    target.duck.execute(f"CHECKPOINT {alias}")
                    written = 0


def _pieces(cursor: Cursor, table: str, size: str, first: int = 0) -> list[tuple[str, int]]:
    """Conditions that split the table, from a row on, into pieces of a few megabytes, with their sizes."""
    pieces = cursor.duck.sql(
        f"""SELECT min(place), max(place), sum(size) FROM (
            SELECT rowid AS place, 64 + {size} AS size, sum(size) OVER (ORDER BY rowid) // {_PIECE_BYTES} AS piece
            FROM {table} WHERE rowid >= {first}
        ) GROUP BY piece ORDER BY piece"""
    ).fetchall()
    return [(f"rowid BETWEEN {start} AND {end}", int(nbytes)) for start, end, nbytes in pieces]
