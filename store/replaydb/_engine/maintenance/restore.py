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

from replaydb._core.sql_text import distinct_name, fold, quote
from replaydb._engine.commit import recovery, tables
from replaydb._engine.commit.committer import Committer, RoomMade
from replaydb._engine.kinds.registry import Registry
from replaydb._engine.kinds.study.trial import COPIED
from replaydb._engine.storage import catalog, row_groups, schema, store_file
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.database import Database
from replaydb._engine.storage.entry import Entry
from replaydb._engine.storage.row_table import SYSTEM_COLUMNS_DDL, add_columns
from replaydb._engine.storage.views import history
from replaydb._errors import BadFile, Error, InvalidInput, NotFound, StorageFailed
from replaydb._protocol import TRIAL_IDS_PER_STUDY

_PREFIX = "restoring_"  # of the attached copy's alias, and of the tables that wait to be renamed

# Who held what when the backup was made says nothing of now, and `catalog.save` writes the fields.
_NOT_COPIED = (schema.claims, schema.leases, schema.fields)
_RECORDS = [table for table in schema.metadata.tables.values() if "collection" in table.c and table not in _NOT_COPIED]


@dataclass(frozen=True)
class Backup:
    path: Path
    alias: str  # under which an up-to-date copy of it is attached
    entries: dict[str, Entry]
    next_id: int

    def waiting_table(self, entry: Entry) -> str:
        return f"{schema.ROWS_SCHEMA}.{self.alias}_{entry.id}"

    def chosen(self, names: Sequence[str] | None) -> list[Entry]:
        if missing := [name for name in names or () if name not in self.entries]:
            held = ", ".join(map(repr, list(self.entries)[:10])) + ", ..." * (len(self.entries) > 10)
            raise NotFound(f"{self.path} has nothing named {missing[0]!r}. It holds {held or 'nothing'}.")
        return [entry for name, entry in self.entries.items() if names is None or name in names]


@contextmanager
def opened(path: Path, database: Database) -> Iterator[Backup]:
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


def _attached(database: Database, path: Path, copy: Path, alias: str) -> Backup:
    with database.reading() as reader:
        cursor = reader.cursor
        try:
            store_file.attach(cursor.duck, copy, alias, "read")
            cursor.duck.execute(f"USE {alias}")
            if tables.counter(cursor, schema.SHARD_NUMBER) is not None:
                raise InvalidInput(f"{path} is one shard of a store. Merge the shards, and restore from the result.")
            return Backup(path, alias, catalog.load(cursor), tables.counter(cursor, schema.NEXT_ID) or 1)
        except duckdb.Error as error:
            raise BadFile(f"{path} is damaged, so nothing was restored. DuckDB said: {error}") from error


@contextmanager
def tables_copied(
    backup: Backup, names: Sequence[str] | None, database: Database, committer: Committer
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


class Restorer:
    """It runs in the committer's exclusive section, inside `tables_copied`."""

    def __init__(self, cursor: Cursor, committer: Committer, registry: Registry, backup: Backup) -> None:
        self._cursor, self._committer, self._registry, self._backup = cursor, committer, registry, backup

    def restore(self, names: Sequence[str] | None) -> None:
        registry, chosen = self._registry, self._backup.chosen(names)
        doomed = [entry for name, entry in registry.entries.items() if names is None or name in names]
        claims = {entry.name: registry.claims.within(entry.id) for entry in doomed}
        for entry in doomed:
            registry.drop(self._cursor, entry.name)
        self._committer.spill(always=True)
        shift = self._number_shift(chosen)
        for old in chosen:
            entry = self._copy(old, shift)
            registry.adopt(entry)
            for claim in claims.get(entry.name, []) if entry.kind == "search" else ():  # so that no paid result is lost
                registry.claims.grant(replace(claim, collection=entry.id))
        if names is None:
            state = name_of(schema.state)
            self._run(f"DELETE FROM {state}; INSERT INTO {state} BY NAME FROM {self._backup.alias}.{state}")
        self._committer.number_after(self._highest_number())

    def _run(self, statement: str) -> None:
        self._cursor.duck.execute(statement)

    def _theirs(self, table: sa.Table, chosen: Sequence[Entry]) -> str:
        ids = ", ".join(str(entry.id) for entry in chosen) or "NULL"
        return f"FROM {self._backup.alias}.{name_of(table)} WHERE collection IN ({ids})"

    def _highest_number(self) -> int:
        return max(self._cursor.one(sa.select(sa.func.max(table.c.number))) or 0 for table in schema.NUMBERED)

    def _clashes(self, table: sa.Table, key: str, chosen: Sequence[Entry]) -> bool:
        theirs = f"SELECT {key} {self._theirs(table, chosen)}"
        return bool(
            self._cursor.duck.sql(f"SELECT 1 FROM {name_of(table)} WHERE {key} IN ({theirs}) LIMIT 1").fetchall()
        )

    def _number_shift(self, chosen: Sequence[Entry]) -> int:
        """Keys are unique across collections, and those that stay may have the backup's."""
        if self._clashes(schema.episodes, "episode", chosen):
            raise InvalidInput(
                f"{self._backup.path} is a backup of another store, and its episodes have ids that are in use here. "
                "Combine the two with `replaydb merge`."
            )
        return self._highest_number() if any(self._clashes(t, "number", chosen) for t in schema.NUMBERED) else 0

    def _new_entry(self, old: Entry) -> Entry:
        """A study gets a new id, so that workers which have cached its trials do not mix them with these."""
        held = self._registry.entries.values()
        number = old.id
        if old.kind == "study" or any(entry.id == number for entry in held):
            used = [entry.id for entry in (*held, *self._backup.entries.values())]
            number = max(*used, tables.counter(self._cursor, schema.DROPPED_STUDY) or 0) + 1
        sql_name = distinct_name(old.sql_name, {fold(entry.sql_name) for entry in held})
        return replace(old, id=number, sql_name=sql_name, rows_table=old.rows_table if old.shared else f"rows_{number}")

    def _copy(self, old: Entry, shift: int) -> Entry:
        """The rows keep their columns' names. The records come first, since views are made from some of them."""
        cursor, entry = self._cursor, self._new_entry(old)
        for table in _RECORDS:
            values = {name: quote(name) for name in table.columns.keys()} | _changed(table, entry.id, shift)  # noqa: SIM118
            self._run(f"INSERT INTO {name_of(table)} SELECT {', '.join(values.values())} {self._theirs(table, [old])}")
        if entry.shared:
            self._run(f"CREATE TABLE IF NOT EXISTS {entry.table_name} ({SYSTEM_COLUMNS_DDL})")
            add_columns(cursor, entry.table_name, list(entry.stored_columns))
        else:
            self._run(f"ALTER TABLE {self._backup.waiting_table(old)} RENAME TO {entry.rows_table}")
            if entry.id != old.id:
                self._run(f"UPDATE {entry.table_name} SET collection = {entry.id}")
        catalog.save(cursor, entry, entry.settings, entry.specs)
        if entry.shared and entry.kind != "study":
            self._copy_rows(entry.table_name, old, f"{entry.id} AS collection")
        if entry.kind == "search":
            self._copy_rows(history.TABLE, old, f"{entry.id} AS collection, seq + {shift} AS seq")
        return entry

    def _copy_rows(self, target: str, old: Entry, changed: str) -> None:
        """Into a table that collections share. It and the backup's may each have more columns, which are others'."""
        source, duck = f"{self._backup.alias}.{target}", self._cursor.duck
        shared = set(duck.sql(f"FROM {source}").columns) & set(duck.sql(f"FROM {target}").columns)
        rows = f"SELECT {', '.join(map(quote, sorted(shared)))} FROM {source} WHERE collection = {old.id}"
        self._run(f"INSERT INTO {target} BY NAME SELECT * REPLACE ({changed}) FROM ({rows})")


def _changed(table: sa.Table, collection: int, shift: int) -> dict[str, str]:
    """The columns that are not copied as they are. Whatever was under way when the backup was made has ended."""
    values = {"collection": str(collection)}
    if table in schema.NUMBERED:
        values["number"] = f"number + {shift}"
    if "key" in table.c:  # such a key starts with its collection's id
        values["key"] = f"regexp_replace(key, '^[0-9]+', '{collection}')"
    if table is schema.episodes:
        values["status"] = "if(status = 'open', 'interrupted', status)"
    if table is schema.trials:
        values |= COPIED | {"id": f"{collection * TRIAL_IDS_PER_STUDY} + number"}
    return values
