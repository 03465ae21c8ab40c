"""Putting a backup's collections in the place of an open store's, in one transaction.

A table that one collection has to itself is first copied under another name, a piece at a time, since DuckDB holds
much of a transaction in memory. The transaction then only renames it.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import sqlalchemy as sa

from replaydb._core.arguments import first_few
from replaydb._core.errors import BadFile, Error, InvalidInput, NotFound, StorageFailed
from replaydb._core.sql_text import distinct_name, fold, quote
from replaydb._kernel.checkpoints import import_prefix
from replaydb._kernel.commit import recovery, tables
from replaydb._kernel.commit.committer import Committer, RoomMade
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage import catalog, row_groups, schema, store_file
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.database import Database
from replaydb._kernel.storage.entry import OWN_TABLE_PREFIX, Entry
from replaydb._kernel.storage.kept import Keeper, records_of
from replaydb._kernel.storage.row_table import SYSTEM_COLUMNS_DDL, add_columns

_PREFIX = "restoring_"  # of the attached copy's alias, and of the tables that wait to be renamed


@dataclass(frozen=True)
class AttachedBackup:
    path: Path
    alias: str  # under which an up-to-date copy of it is attached
    entries: dict[str, Entry]
    next_id: int

    def waiting_table(self, entry: Entry) -> str:
        return f"{schema.ROWS_SCHEMA}.{self.alias}_{entry.id}"

    def chosen(self, names: Sequence[str] | None) -> list[Entry]:
        if missing := [name for name in names or () if name not in self.entries]:
            raise NotFound(
                f"{self.path} has nothing named {missing[0]!r}. It holds {first_few(self.entries) or 'nothing'}."
            )
        return [entry for name, entry in self.entries.items() if names is None or name in names]


@contextmanager
def opened(path: Path, database: Database) -> Iterator[AttachedBackup]:
    """A copy is used, since the store's DuckDB can reach only its own scratch folder, and the backup may be old."""
    if path.exists() and path.samefile(database.path):  # reading it would drop DuckDB's lock
        raise InvalidInput(f"{path} is the store itself. Give the path of a backup.")
    recovery.needs_copy(path)  # which refuses, by the backup's own name, what is not a store or is in use
    alias = f"{_PREFIX}{os.urandom(6).hex()}"
    try:
        copy = recovery.current_copy(path, database.scratch / alias, database.share)
        yield _attached(database, path, copy, alias)
    finally:
        with suppress(Error, duckdb.Error), database.reading() as reader:
            reader.cursor.duck.execute(f"DETACH DATABASE IF EXISTS {alias}")
        shutil.rmtree(database.scratch / alias, ignore_errors=True)


def _attached(database: Database, path: Path, copy: Path, alias: str) -> AttachedBackup:
    with database.reading() as reader:
        cursor = reader.cursor
        try:
            store_file.attach(cursor.duck, copy, alias, "read")
            cursor.duck.execute(f"USE {alias}")
            if tables.counter(cursor, schema.SHARD_NUMBER) is not None:
                raise InvalidInput(f"{path} is one shard of a store. Merge the shards, and restore from the result.")
            return AttachedBackup(path, alias, catalog.load(cursor), tables.counter(cursor, schema.NEXT_ID) or 1)
        except duckdb.Error as error:
            raise BadFile(f"{path} is damaged, so nothing was restored. DuckDB said: {error}") from error


@contextmanager
def tables_copied(
    backup: AttachedBackup, names: Sequence[str] | None, database: Database, committer: Committer
) -> Iterator[None]:
    """Meanwhile others can read, and commit to the log."""
    try:
        with committer.writer.held():
            for entry in backup.chosen(names):
                if not entry.shared:
                    row_groups.copy_table(
                        database, f"{backup.alias}.{entry.table_name}", backup.waiting_table(entry), entry
                    )
        yield
    except duckdb.Error as error:
        failure = RoomMade if database.relieve(error) else StorageFailed
        raise failure(
            f"Nothing was restored. Check the disk's room, and that {backup.path} is whole: {error}"
        ) from error
    finally:
        with committer.writer.held():
            discard_waiting(database, backup.alias)


def discard_waiting(database: Database, prefix: str = _PREFIX) -> None:
    """Drop the tables of a restore that failed or was killed. If that fails too, the next open does it."""
    listed = "SELECT table_name FROM duckdb_tables() WHERE database_name = ? AND starts_with(table_name, ?)"
    with suppress(Error, duckdb.Error):
        database.recover()
        for (name,) in database.writer.all(listed, [store_file.ALIAS, prefix]):
            with database.transaction() as cursor:
                cursor.duck.execute(f"DROP TABLE {schema.ROWS_SCHEMA}.{quote(name)}")


def reset_imports(cursor: Cursor, name: str, backup: str | None = None) -> None:
    """Forget which files the collection has had, or go back to what an attached backup says of that."""
    state, prefix = name_of(schema.state), import_prefix(name)
    with Keeper(cursor).rewriting(records_of(schema.state), "starts_with(key, ?)", [prefix]):
        cursor.execute(f"DELETE FROM {state} WHERE starts_with(key, ?)", [prefix])
        if backup:
            cursor.execute(f"INSERT INTO {state} BY NAME FROM {backup}.{state} WHERE starts_with(key, ?)", [prefix])


class Restorer:
    """It runs in the committer's exclusive section, inside `tables_copied`."""

    def __init__(self, cursor: Cursor, committer: Committer, registry: Registry, backup: AttachedBackup) -> None:
        self._cursor, self._committer, self._registry, self._backup = cursor, committer, registry, backup

    def restore(self, names: Sequence[str] | None) -> None:
        registry, chosen = self._registry, self._backup.chosen(names)
        doomed = [entry for name, entry in registry.entries.items() if names is None or name in names]
        heirs = {entry.name: registry.drop(self._cursor, entry.name) for entry in doomed}
        self._committer.spill(always=True)
        shift = self._number_shift(chosen)
        for old in chosen:
            entry = self._copy(old, shift)
            registry.adopt(self._cursor, entry)
            for carry_over in heirs.get(entry.name, ()):
                carry_over(entry)
        if names is None:
            state = name_of(schema.state)
            with Keeper(self._cursor).rewriting(records_of(schema.state), "true"):
                self._run(f"DELETE FROM {state}; INSERT INTO {state} BY NAME FROM {self._backup.alias}.{state}")
        for name in names or ():
            reset_imports(self._cursor, name, self._backup.alias)
        self._committer.number_after(catalog.highest_number(self._cursor))

    def _run(self, statement: str) -> None:
        self._cursor.duck.execute(statement)

    def _theirs(self, table: sa.Table, chosen: Sequence[Entry]) -> str:
        ids = ", ".join(str(entry.id) for entry in chosen) or "NULL"
        return f"FROM {self._backup.alias}.{name_of(table)} WHERE collection IN ({ids})"

    def _clashes(self, table: sa.Table, key: str, chosen: Sequence[Entry]) -> bool:
        theirs = f"SELECT {key} {self._theirs(table, chosen)}"
        return bool(
            self._cursor.duck.sql(f"SELECT 1 FROM {name_of(table)} WHERE {key} IN ({theirs}) LIMIT 1").fetchall()
        )

    def _number_shift(self, chosen: Sequence[Entry]) -> int:
        """Keys are unique across collections, and those that stay may have the backup's."""
        for table, care in schema.tables().items():
            if care.row_ids == (key := table.columns.keys()[0]) and self._clashes(table, key, chosen):
                raise InvalidInput(
                    f"{self._backup.path} is a backup of another store, and its {table.name} have ids that are in use "
                    "here. Combine the two with `replaydb merge`."
                )
        return (
            catalog.highest_number(self._cursor)
            if any(self._clashes(t, "number", chosen) for t in schema.numbered())
            else 0
        )

    def _new_entry(self, old: Entry) -> Entry:
        held = self._registry.entries.values()
        number = old.id
        taken = {*(entry.id for entry in held), *catalog.kept_ids(self._cursor)}
        if not KINDS[old.kind].reuses_ids or number in taken:
            theirs = [entry.id for entry in self._backup.entries.values()]
            number = max(*taken, *theirs, catalog.retired_id(self._cursor)) + 1
        sql_name = distinct_name(old.sql_name, {fold(entry.sql_name) for entry in held})
        return replace(
            old,
            id=number,
            sql_name=sql_name,
            rows_table=old.rows_table if old.shared else f"{OWN_TABLE_PREFIX}{number}",
        )

    def _copy(self, old: Entry, shift: int) -> Entry:
        """The rows keep their columns' names. The records come first, since views are made from some of them."""
        cursor, entry = self._cursor, self._new_entry(old)
        for table, care in schema.tables().items():
            if "collection" not in table.c or care.is_of_holds or table is schema.fields:  # which `catalog.save` writes
                continue
            values = {name: quote(name) for name in table.columns.keys()} | _changed(table, care, entry.id, shift)  # noqa: SIM118
            self._run(f"INSERT INTO {name_of(table)} SELECT {', '.join(values.values())} {self._theirs(table, [old])}")
        if entry.shared:
            self._run(f"CREATE TABLE IF NOT EXISTS {entry.table_name} ({SYSTEM_COLUMNS_DDL})")
            add_columns(cursor, entry.table_name, list(entry.stored_columns))
        else:
            self._run(f"ALTER TABLE {self._backup.waiting_table(old)} RENAME TO {entry.rows_table}")
            if entry.id != old.id:
                self._run(f"UPDATE {entry.table_name} SET collection = {entry.id}")
        catalog.save(cursor, entry, entry.settings, entry.specs)
        if entry.shared and KINDS[entry.kind].has_rows:
            self._copy_rows(entry.table_name, old, f"{entry.id} AS collection")
        if records := KINDS[entry.kind].records_table:
            self._copy_rows(records, old, f"{entry.id} AS collection, seq + {shift} AS seq")
        return entry

    def _copy_rows(self, target: str, old: Entry, changed: str) -> None:
        """Into a table that collections share. It and the backup's may each have more columns, which are others'."""
        source, duck = f"{self._backup.alias}.{target}", self._cursor.duck
        shared = set(duck.sql(f"FROM {source}").columns) & set(duck.sql(f"FROM {target}").columns)
        rows = f"SELECT {', '.join(map(quote, sorted(shared)))} FROM {source} WHERE collection = {old.id}"
        self._run(f"INSERT INTO {target} BY NAME SELECT * REPLACE ({changed}) FROM ({rows})")


def _changed(table: sa.Table, care: schema.Care, collection: int, shift: int) -> dict[str, str]:
    """The columns that are not copied as they are. Whatever was under way when the backup was made has ended."""
    values = {"collection": str(collection)}
    if care.numbered:
        values["number"] = f"number + {shift}"
    if "key" in table.c:  # such a key starts with its collection's id
        values["key"] = f"regexp_replace(key, '^[0-9]+', '{collection}')"
    return values | care.restored(collection)
