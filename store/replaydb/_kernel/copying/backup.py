"""Copying the open file: to a backup, or over itself without its free space."""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path

import duckdb
import sqlalchemy as sa

from replaydb._core import platform
from replaydb._core.errors import Error, FileMissing, InvalidInput, QueryFailed, StorageFailed
from replaydb._kernel import checkpoints
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.storage import schema, store_file
from replaydb._kernel.storage.cursor import name_of
from replaydb._kernel.storage.database import TRIES, Database
from replaydb._kernel.storage.row_groups import RowGroups

Pause = Callable[[], AbstractContextManager[object]]  # keeps commits off


def write_backup(
    database: Database, committer: Committer, row_groups: RowGroups, destination: Path, checkpoint: str | None
) -> None:
    """Copy one snapshot of the store while writers go on."""
    if not destination.parent.is_dir():
        raise FileMissing(f"The folder {destination.parent} does not exist. Create it first.")
    if destination in store_file.logs_of(database.path):
        raise InvalidInput(f"{destination} is the name of the store's own log. Give another path.")
    if destination.exists() or store_file.has_logs(destination):
        raise InvalidInput(f"{destination} exists already. Remove it, or give another path.")
    committer.update_tables()
    draft = _copy(database, row_groups, committer.writer.held, disown=True)
    partial = destination.with_name(f".{destination.name}.partial")
    try:
        if checkpoint is not None:
            _rewind(draft, checkpoint, database.share)
        _remove(partial)
        os.close(store_file.create_beside(database.path, partial))  # on another disk, the move copies into it
        platform.share_like(database.path, draft)
        shutil.move(draft, partial)
        platform.sync(partial)
        store_file.replace(partial, destination)
    except OSError as error:
        raise StorageFailed(f"Could not write {destination}: {error.strerror}.") from None
    finally:
        _remove(draft, partial)


def _rewind(draft: Path, checkpoint: str, memory: int) -> None:
    try:
        with closing(Database(draft, memory, readonly=False, create=False)) as copy:
            with copy.transaction() as cursor:
                checkpoints.branch(cursor, checkpoint)
            copy.checkpoint()
    except duckdb.Error as error:
        raise StorageFailed(f"Could not take the copy back to {checkpoint!r}: {error}") from error


def compact_file(database: Database, committer: Committer, row_groups: RowGroups) -> None:
    """Rewrite the file without its free space. Until the last rename, a kill leaves the old file whole."""
    with committer.quiet():
        reason = QueryFailed("The query was cancelled because the file is being compacted. Run it again.")
        database.cancel(lambda reader: reader.yields, reason)
        committer.drop_log()
        draft = _copy(database, row_groups, nullcontext)
        try:
            database.checkpoint()
            if draft.stat().st_size < database.path.stat().st_size:  # a copy of a tiny store is larger
                with database.closed(reason):
                    store_file.replace(draft, database.path)
        except Error:  # some of ours are OSErrors too
            raise
        except (duckdb.Error, OSError) as error:
            raise StorageFailed(f"Could not compact {database.path}, which is unchanged: {error}") from error
        finally:
            _remove(draft)


def _disown(duck: duckdb.DuckDBPyConnection, alias: str) -> None:
    """Holders will never end anything in the copy, so there they count as dead even while their processes live."""
    for table, care in schema.tables().items():
        if care.disowned:
            duck.execute(f"UPDATE {alias}.{name_of(table)} SET {care.disowned}")


def _copy(database: Database, row_groups: RowGroups, still: Pause, *, disown: bool = False) -> Path:
    for attempt in range(TRIES):
        alias = f"copy_{os.urandom(6).hex()}"
        draft = database.scratch / f"{alias}.duckdb"
        try:
            _copy_to(draft, alias, database, row_groups, still, disown)
            return draft
        except duckdb.Error as error:
            _remove(draft)
            failure = error
            if not database.relieve(error, attempt):
                break
    raise StorageFailed(
        f"Could not copy the store, which needs room for a second file beside it: {failure}"
    ) from failure


def _copy_to(draft: Path, alias: str, database: Database, row_groups: RowGroups, still: Pause, disown: bool) -> None:
    with database.reading() as source, database.reading() as target:
        duck, everything = target.cursor.duck, f"COPY FROM DATABASE {store_file.ALIAS} TO {alias}"
        try:
            store_file.attach(duck, draft, alias)
            if row_groups.are_wide(source.cursor):
                source.cursor.duck.execute("BEGIN TRANSACTION READ ONLY")
                with still():  # so that the tables are defined as they are in the snapshot
                    source.cursor.all(sa.select(schema.counters))  # the snapshot starts with the first read
                    duck.execute(f"{everything} (SCHEMA)")
                row_groups.copy(source.cursor, target.cursor, alias)
            else:
                duck.execute(f"BEGIN; {everything}; COMMIT")
            # The copy must not take the original's log for its own.
            duck.execute(f"DELETE FROM {alias}.{name_of(schema.counters)} WHERE name = '{schema.LOG_ID}'")
            if disown:
                _disown(duck, alias)
                counters = f"{alias}.{name_of(schema.counters)}"
                duck.execute(f"INSERT INTO {counters} SELECT '{schema.IS_BACKUP}', 1 EXCEPT FROM {counters}")
            duck.execute(f"CHECKPOINT {alias}")
        finally:
            source.cursor.roll_back()
            target.cursor.roll_back()
            duck.execute(f"DETACH DATABASE IF EXISTS {alias}")


def _remove(*drafts: Path) -> None:
    for draft in drafts:
        for file in (draft, *store_file.logs_of(draft)):
            with suppress(OSError):
                file.unlink()
