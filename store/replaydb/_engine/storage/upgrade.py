"""Making a file of the current format, from nothing or from an older one."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import duckdb
import msgspec

from replaydb._core import state_codec
from replaydb._engine.storage import catalog, old_searches, schema, store_file, views
from replaydb._engine.storage.cursor import GIVEN, Cursor, name_of
from replaydb._engine.storage.views import history
from replaydb._errors import BadFile, StorageFailed
from replaydb._protocol import USER_STATE

Inspection = Callable[[Path, Cursor], object]  # it reads what every format has, and raises to refuse the store


def needs_upgrade(path: Path, inspect: Inspection | None = None) -> bool:
    """Whether the store is of an older format. It looks read-only, so that a refused file is untouched."""
    with store_file.attached(path, "read") as duck:
        try:
            is_older = _is_older(path, duck)
            if inspect:
                inspect(path, Cursor(duck))
        except duckdb.Error as error:
            raise store_file.explained(path, error) from error
    return is_older


def _is_older(path: Path, duck: duckdb.DuckDBPyConnection) -> bool:
    try:
        found = duck.execute(f"FROM {schema.CATALOG_SCHEMA}.alembic_version").fetchall()
    except duckdb.CatalogException:
        found = []
    if len(found) != 1:
        raise BadFile(f"{path} is a DuckDB database of another program, not a replaydb store. Give another path.")
    if found[0][0] == schema.REVISION:
        return False
    from replaydb._engine.storage import migrate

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
    store_file.claim_notes_of(path).unlink(missing_ok=True)


def migrate_open(duck: duckdb.DuckDBPyConnection, path: Path) -> None:
    """All in one transaction, so that a failure or a kill changes nothing."""
    from sqlalchemy.exc import DBAPIError

    from replaydb._engine.storage import migrate

    try:
        cursor = Cursor(duck)
        with migrate.upgrading(cursor.duck):
            for entry in catalog.load(cursor).values():  # they follow from the catalog, so no revision writes them
                views.create(cursor, entry)
                if entry.kind == "search":
                    history.learn_action_types(cursor, entry.id)
                    history.create(cursor, entry)
            _make_state_readable(cursor)
            _adopt_claim_notes(cursor, store_file.claim_notes_of(path))
            if not store_file.commit_log_of(path).exists():  # or else recovery does it
                finish(cursor)
    except (duckdb.Error, DBAPIError) as error:
        raise _failed(path, error) from error


def finish(cursor: Cursor) -> None:
    """The steps that rewrite data, which must follow the recovery of an old commit log. It needs a transaction."""
    if not is_unfinished(cursor):
        return
    old_searches.rewrite(cursor)
    for entry in catalog.load(cursor).values():
        if entry.has_groups:
            catalog.fill_groups(cursor, entry)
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


class _NotedClaim(msgspec.Struct):
    token: str
    collection: int
    digest: bytes
    action: str | None
    started: int
    holder: tuple[str, str, str]


def _adopt_claim_notes(cursor: Cursor, notes: Path) -> None:
    """Format 0001 kept young claims in a file. Each line is `[token, claim]`, or `[token, null]` to cancel one."""
    noted: dict[str, _NotedClaim | None] = {}
    for line in notes.read_bytes().splitlines() if notes.exists() else ():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):  # cut short by a power cut or a full disk
            token, noted[token] = msgspec.json.decode(line, type=tuple[str, _NotedClaim | None])
    claims, attempts = name_of(schema.claims), name_of(schema.attempts)
    for claim in filter(None, reversed(noted.values())):
        cursor.execute(
            f"""INSERT INTO {claims} SELECT $1, $2, $3, $4, $5, $6, $7, $8, NULL
            WHERE $2 IN (SELECT id FROM {name_of(schema.collections)} WHERE kind = 'search')
                AND $1 NOT IN (SELECT token FROM {attempts})
                AND NOT EXISTS (FROM {claims} WHERE collection = $2 AND digest = $3)""",
            [claim.token, claim.collection, claim.digest, claim.action, claim.started, *claim.holder],
        )
