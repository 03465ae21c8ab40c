"""Making a file of the current format, from nothing or from an older one."""

from collections.abc import Callable
from pathlib import Path

import duckdb

from replaydb._core import state_codec
from replaydb._core.errors import BadFile, StorageFailed
from replaydb._kernel.kinds import by_kind
from replaydb._kernel.protocol import USER_STATE
from replaydb._kernel.storage import catalog, schema, store_file, views
from replaydb._kernel.storage.cursor import GIVEN, Cursor, name_of

Inspection = Callable[[Path, Cursor], object]  # it reads what every format has, and raises to refuse the store


def needs_upgrade(path: Path, inspect: Inspection | None = None) -> bool:
    """Whether the store is of an older format. It looks read-only, so that a refused file is untouched."""
    with store_file.attached(path, "read") as duck:
        try:
            older = is_older(path, duck)
            if inspect:
                inspect(path, Cursor(duck))
        except duckdb.Error as error:
            raise store_file.explained(path, error) from error
    return older


def is_older(path: Path, duck: duckdb.DuckDBPyConnection, alias: str = store_file.ALIAS) -> bool:
    try:
        found = duck.execute(f"FROM {alias}.{schema.CATALOG_SCHEMA}.alembic_version").fetchall()
    except duckdb.CatalogException:
        found = []
    if len(found) != 1:
        raise BadFile(f"{path} is a DuckDB database of another program, not a replaydb store. Give another path.")
    if found[0][0] == schema.REVISION:
        return False
    from replaydb._kernel.storage import migrate

    if found[0][0] not in migrate.known_revisions():
        writer = f"a newer release of replaydb (format {found[0][0]}; this one reads {schema.REVISION})"
        raise store_file.too_new(path, writer)
    return True


def upgrade(path: Path) -> None:
    with store_file.attached(path) as duck:
        store_file.make_wal(path)
        migrate_open(duck, path)
        try:
            duck.execute(f"CHECKPOINT {store_file.ALIAS}")
        except duckdb.Error as error:
            raise _failed(path, error) from error


def migrate_open(duck: duckdb.DuckDBPyConnection, path: Path) -> None:
    """All in one transaction, so that a failure or a kill changes nothing."""
    from sqlalchemy.exc import DBAPIError

    from replaydb._kernel.storage import migrate

    try:
        cursor = Cursor(duck)
        with migrate.upgrading(cursor.duck):
            for entry in catalog.load(cursor).values():  # they follow from the catalog, so no revision writes them
                views.create(cursor, entry)
            for kind, entries in by_kind(catalog.load(cursor).values()).items():
                kind.migrated(cursor, entries, path)
            _make_state_readable(cursor)
            if not store_file.commit_log_of(path).exists():  # or else recovery does it
                finish(cursor)
    except (duckdb.Error, DBAPIError) as error:
        raise _failed(path, error) from error


def finish(cursor: Cursor) -> None:
    """The steps that rewrite data, which must follow the recovery of an old commit log. It needs a transaction."""
    if not is_unfinished(cursor):
        return
    for kind, entries in by_kind(catalog.load(cursor).values()).items():
        kind.finish_upgrade(cursor, entries)
    cursor.execute(f"DELETE FROM {name_of(schema.counters)} WHERE name = '{schema.UNFINISHED_UPGRADE}'")


def is_unfinished(cursor: Cursor) -> bool:
    return bool(cursor.all(f"FROM {name_of(schema.counters)} WHERE name = '{schema.UNFINISHED_UPGRADE}'"))


def _failed(path: Path, error: Exception) -> StorageFailed:
    return StorageFailed(f"Could not bring {path} to the current format: {error}")


def create(path: Path, scratch: Path) -> None:
    """Make the file elsewhere and move it in, so that a kill never leaves half a store."""
    draft = scratch / "new.duckdb"
    upgrade(draft)
    store_file.replace(draft, path)


def _make_state_readable(cursor: Cursor) -> None:
    state = name_of(schema.state)
    small = f"starts_with(key, '{USER_STATE}:') AND octet_length(value) <= {state_codec.LARGEST_READABLE}"
    if rows := cursor.all(f"SELECT key, value FROM {state} WHERE {small} AND readable IS NULL"):
        with cursor.given(name=[key for key, _ in rows], text=[state_codec.readable(value) for _, value in rows]):
            cursor.execute(f"UPDATE {state} SET readable = text FROM {GIVEN} WHERE key = name")
