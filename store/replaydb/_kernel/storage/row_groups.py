"""Keeping DuckDB's row groups small when the rows are large.

DuckDB reads up to 2,048 rows of a group at once, however large they are, and a checkpoint merges small groups
into large ones. So while a store has a wide table, merging is off, and each checkpoint closes a group of modest
size. DuckDB drops a group only when all its rows are deleted, so where a table takes much more of the file than its
live rows need, the oldest survivors are moved to its end.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.sql_text import literal, quote
from replaydb._kernel.kinds import by_kind
from replaydb._kernel.storage import kept, schema, store_file
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.database import Database
from replaydb._kernel.storage.entry import Entry

GROUP_BYTES = 16 * 2**20

_VECTOR_ROWS = 2048
_BLOCK_BYTES = 2**18
_PIECE_BYTES = 6 * 2**20
_MOST_STORED_PER_LIVE = 1.5
_GATHER_EVERY = 64  # checkpoints; each leaves a part-filled block, which append-only tables never give back


def is_large(row_bytes: int) -> bool:
    """Whether fetching one such row reads a whole group."""
    return row_bytes * _VECTOR_ROWS >= GROUP_BYTES // 2


def fetches(seqs: Array, row_bytes: int, memory: int) -> list[Array]:
    """Split sorted arrival numbers, since a result holds on to a whole group for each large row that it has."""
    if not is_large(row_bytes):
        return [seqs]
    group_starts = np.flatnonzero(np.diff(seqs // max(1, GROUP_BYTES // row_bytes))) + 1
    at_once = max(1, memory // (4 * GROUP_BYTES))
    return np.split(seqs, group_starts[at_once - 1 :: at_once])


class RowGroups:
    def __init__(self, database: Database, entries: Mapping[str, Entry]) -> None:
        """`entries` is the catalog, which its owner keeps up to date."""
        self._database, self._entries = database, entries
        self._checkpoints = 0
        self._gathered_to: dict[str, int] = {}

    def _row_sizes(self, cursor: Cursor) -> dict[str, str]:
        """For each table of users' rows, the SQL for a row's size."""
        sharers: dict[str, list[Entry]] = defaultdict(list)
        for entry in list(self._entries.values()):
            sharers[entry.table_name].append(entry)
        sizes = {table: row_size(entries) for table, entries in sharers.items()}
        for kind, entries in by_kind(chain.from_iterable(sharers.values())).items():
            sizes |= kind.row_sizes(entries)
        for table, size in kept.mean_sizes(cursor).items():
            if len(sharers.get(table, ())) != 1:
                sizes[table] = f"if(collection < 0, {size}, {sizes[table]})" if table in sizes else str(size)
        return sizes

    def are_wide(self, cursor: Cursor) -> bool:
        """Whether some table's largest rows, read together, would take much of DuckDB's memory."""
        most = self._database.share // 4
        for table, size in self._row_sizes(cursor).items():
            if not size.isdigit() or int(size) * _VECTOR_ROWS > most:
                largest = f"SELECT {size} AS size FROM {table} ORDER BY size DESC LIMIT {_VECTOR_ROWS}"
                if cursor.one(f"SELECT coalesce(sum(size), 0) FROM ({largest})") > most:
                    return True
        return False

    def _tables(self, cursor: Cursor) -> list[tuple[str, str, int]]:
        """Each table, the SQL for a row's size, and how many rows it stores, deleted ones included."""
        sizes = self._row_sizes(cursor) | {
            name_of(t): care.row_size for t, care in schema.tables().items() if care.row_size
        }
        listed = "SELECT schema_name, table_name, estimated_size FROM duckdb_tables() WHERE database_name = ?"
        tables = []
        for within, name, stored in cursor.all(listed, [store_file.ALIAS]):
            quoted = f"{within}.{quote(name)}"
            tables.append((quoted, sizes.get(quoted) or sizes.get(f"{within}.{name}", "256"), stored))
        return tables

    def repack(self) -> bool:
        """After a checkpoint, move about one group's worth of rows out of old groups. Returns whether it did."""
        cursor, moved = self._database.writer, 0
        for table, size, stored in self._tables(cursor):
            if stored and moved < GROUP_BYTES and _is_wasteful(cursor, table, size, stored):
                for span, nbytes in _pieces(cursor, table, size):
                    if moved < GROUP_BYTES:
                        self._move(table, span)
                        moved += nbytes
        return moved > 0

    def gather(self) -> None:
        """Before a checkpoint that does not merge: now and then, make one group of each table's small recent ones."""
        cursor = self._database.writer
        self._checkpoints += 1
        for table, size, stored in self._tables(cursor) if self._checkpoints % _GATHER_EVERY == 0 else ():
            if stored and len(recent := _pieces(cursor, table, size, self._gathered_to.get(table, 0))) == 1:
                self._move(table, recent[0][0])
            self._gathered_to[table] = cursor.one(f"SELECT coalesce(max(rowid) + 1, 0) FROM {table}")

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


def copy_table(database: Database, source: str, target: str, entry: Entry) -> None:
    """Make a table like that of one collection in another file, in small groups. It needs the writer."""
    with database.transaction() as cursor:
        cursor.duck.execute(f"CREATE TABLE {target} AS FROM {source} LIMIT 0")
    written = 0
    for span, nbytes in _pieces(database.writer, source, row_size([entry])):
        with database.transaction() as cursor:
            cursor.duck.execute(f"INSERT INTO {target} FROM {source} WHERE {span} AND collection = {entry.id}")
        if (written := written + nbytes) >= GROUP_BYTES:
            database.checkpoint()
            written = 0


def row_size(sharers: Sequence[Entry]) -> str:
    collections: dict[int, list[str]] = defaultdict(list)
    for entry in sharers:
        collections[entry.stored_layout.fixed_bytes].append(str(entry.id))
    cases = " ".join(f"WHEN collection IN ({', '.join(ids)}) THEN {fixed}" for fixed, ids in collections.items())
    size = str(min(collections)) if len(collections) == 1 else f"CASE {cases} ELSE 0 END"
    return size + " + variable_bytes" * any(entry.stored_layout.sizes_vary for entry in sharers)


def _is_wasteful(cursor: Cursor, table: str, size: str, stored: int) -> bool:
    """It goes by the table's real blocks, since the rows that survive say nothing of the size of those deleted."""
    ((live, live_bytes),) = cursor.all(f"SELECT count(*), coalesce(sum(32 + {size}), 0) FROM {table}")
    if live in (0, stored) or (size.isdigit() and stored < 1.25 * live):  # listing the blocks is slow
        return False
    blocks = f"SELECT unnest(additional_block_ids || [block_id]) AS block FROM pragma_storage_info({literal(table)})"
    real_bytes = _BLOCK_BYTES * cursor.one(f"SELECT count(DISTINCT block) FROM ({blocks}) WHERE block >= 0")
    return bool(real_bytes > _MOST_STORED_PER_LIVE * live_bytes + _PIECE_BYTES)


def _pieces(cursor: Cursor, table: str, size: str, first: int = 0) -> list[tuple[str, int]]:
    """Conditions that split the table, from a row on, into pieces of a few megabytes, with their sizes."""
    pieces = cursor.duck.sql(
        f"""SELECT min(place), max(place), sum(size) FROM (
            SELECT rowid AS place, 64 + {size} AS size, sum(size) OVER (ORDER BY rowid) // {_PIECE_BYTES} AS piece
            FROM {table} WHERE rowid >= {first}
        ) GROUP BY piece ORDER BY piece"""
    ).fetchall()
    return [(f"rowid BETWEEN {start} AND {end}", int(nbytes)) for start, end, nbytes in pieces]
