"""Putting a backup's collections in the place of an open store's, in one transaction.

A table that one collection has to itself is first copied under another name, a piece at a time, since DuckDB holds
much of a transaction in memory. The transaction then only renames it.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import duckdb
import sqlalchemy as sa

from replaydb._core.arguments import first_few
from replaydb._core.errors import Error, InvalidInput, NotFound, StorageFailed
from replaydb._core.sql_text import distinct_name, fold, quote
from replaydb._kernel.checkpoints import import_prefix
from replaydb._kernel.commit import recovery
from replaydb._kernel.commit.committer import Committer, RoomMade
from replaydb._kernel.copying.sources import InputStore, attached_to
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage import catalog, row_groups, schema, store_file
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.database import Database
from replaydb._kernel.storage.entry import OWN_TABLE_PREFIX, Entry
from replaydb._kernel.storage.kept import Keeper, records_of

_PREFIX = "restoring_"  # of the tables that wait to be renamed


def opened(path: Path, database: Database) -> AbstractContextManager[list[InputStore]]:
    if path.exists() and path.samefile(database.path):  # reading it would drop DuckDB's lock
        raise InvalidInput(f"{path} is the store itself. Give the path of a backup.")
    recovery.needs_copy(path)  # which refuses, by the backup's own name, what is not a store or is in use
    return attached_to(database, [path], partial(recovery.current_copy, memory=database.share), "restored")


def chosen_from(backup: InputStore, names: Sequence[str] | None) -> list[Entry]:
    if missing := [name for name in names or () if name not in backup.entries]:
        held = first_few(backup.entries) or "nothing"
        raise NotFound(f"{backup.path} has nothing named {missing[0]!r}. It holds {held}.")
    return [entry for name, entry in backup.entries.items() if names is None or name in names]


def _waiting_table(backup: InputStore, entry: Entry) -> str:
    return f"{schema.ROWS_SCHEMA}.{_PREFIX}{backup.alias}_{entry.id}"


@contextmanager
def tables_copied(
    backup: InputStore, chosen: Sequence[Entry], database: Database, committer: Committer
) -> Iterator[None]:
    """Meanwhile others can read, and commit to the log."""
    try:
        with committer.writer.held():
            for entry in chosen:
                if not entry.shared:
                    row_groups.copy_table(
                        database, backup.table(entry.table_name), _waiting_table(backup, entry), entry
                    )
        yield
    except duckdb.Error as error:
        failure = RoomMade if database.relieve(error) else StorageFailed
        raise failure(
            f"Nothing was restored. Check the disk's room, and that {backup.path} is whole: {error}"
        ) from error
    finally:
        with committer.writer.held():
            discard_waiting(database, _PREFIX + backup.alias)


def discard_waiting(database: Database, prefix: str = _PREFIX) -> None:
    """Drop the tables of a restore that failed or was killed. If that fails too, the next open does it."""
    listed = "SELECT table_name FROM duckdb_tables() WHERE database_name = ? AND starts_with(table_name, ?)"
    with suppress(Error, duckdb.Error):
        database.recover()
        for (name,) in database.writer.all(listed, [store_file.ALIAS, prefix]):
            with database.transaction() as cursor:
                cursor.duck.execute(f"DROP TABLE {schema.ROWS_SCHEMA}.{quote(name)}")


def forget_imports(cursor: Cursor, name: str) -> None:
    """Forget which files the collection has had."""
    _reset_state(cursor, import_prefix(name), None)


def _reset_state(cursor: Cursor, prefix: str, backup: InputStore | None) -> None:
    state, keys = name_of(schema.state), "starts_with(key, ?)"
    with Keeper(cursor).rewriting(records_of(schema.state), keys, [prefix]):
        cursor.execute(f"DELETE FROM {state} WHERE {keys}", [prefix])
        if backup:
            cursor.execute(f"INSERT INTO {state} BY NAME FROM {backup.table(schema.state)} WHERE {keys}", [prefix])


class Restorer:
    """It runs in the committer's exclusive section, inside `tables_copied`."""

    def __init__(self, cursor: Cursor, committer: Committer, registry: Registry, backup: InputStore) -> None:
        self._cursor, self._committer, self._registry, self._backup = cursor, committer, registry, backup

    def restore(self, names: Sequence[str] | None) -> None:
        registry, chosen = self._registry, chosen_from(self._backup, names)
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
            _reset_state(self._cursor, "", self._backup)
        for name in names or ():
            _reset_state(self._cursor, import_prefix(name), self._backup)
        self._committer.number_after(catalog.highest_number(self._cursor))

    def _run(self, statement: str) -> None:
        self._cursor.duck.execute(statement)

    def _theirs(self, table: sa.Table, chosen: Sequence[Entry]) -> str:
        ids = ", ".join(str(entry.id) for entry in chosen) or "NULL"
        return f"FROM {self._backup.table(table)} WHERE collection IN ({ids})"

    def _clashes(self, table: sa.Table, key: str, chosen: Sequence[Entry]) -> bool:
        theirs = f"SELECT {key} {self._theirs(table, chosen)}"
        return bool(self._cursor.all(f"SELECT 1 FROM {name_of(table)} WHERE {key} IN ({theirs}) LIMIT 1"))

    def _number_shift(self, chosen: Sequence[Entry]) -> int:
        """Keys are unique across collections, and those that stay may have the backup's."""
        for table, care in schema.tables().items():
            if care.row_ids == (key := table.columns.keys()[0]) and self._clashes(table, key, chosen):
                raise InvalidInput(
                    f"{self._backup.path} is a backup of another store, and its {table.name} have ids that are in use "
                    "here. Combine the two with `replaydb merge`."
                )
        numbers_clash = any(self._clashes(table, "number", chosen) for table in schema.numbered())
        return catalog.highest_number(self._cursor) if numbers_clash else 0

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
            catalog.make_table(cursor, entry)
        else:
            self._run(f"ALTER TABLE {_waiting_table(self._backup, old)} RENAME TO {entry.rows_table}")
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
        source, duck = self._backup.table(target), self._cursor.duck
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
