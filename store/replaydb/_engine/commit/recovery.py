"""Bringing the tables up to date from the log that a killed owner left."""

from contextlib import closing
from pathlib import Path

import duckdb

from replaydb._engine.commit import log, tables
from replaydb._engine.commit.changes import CounterDropped
from replaydb._engine.storage import schema, store_file
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.database import TRIES, Database
from replaydb._errors import AccessDenied, BadFile, StorageFailed


def read_log(path: Path, cursor: Cursor) -> log.Contents:
    """A log counts only if the store names it, so one that lies beside a restored backup has nothing in it."""
    log_id, file = tables.counter(cursor, schema.LOG_ID), store_file.commit_log_of(path)
    try:
        data = file.read_bytes() if log_id is not None and file.exists() else b""
    except OSError as error:
        raise AccessDenied(f"{file} holds commits, and cannot be read: {error.strerror}.") from None
    return log.read(data, log_id or 0, tables.last_commit(cursor))


def damage(path: Path) -> BadFile:
    return BadFile(
        f"The commit log of {path} is damaged: a commit that was acknowledged is missing from it. "
        f"Run `replaydb repair {path}`, which keeps a copy and recovers the commits before the damage."
    )


def recover(database: Database) -> None:
    """It may be killed at any point and run again. In a preview it leaves the files as they are."""
    file = store_file.commit_log_of(database.path)
    if not file.exists():
        return
    contents = read_log(database.path, database.writer)
    if contents.damaged:
        raise damage(database.path)
    for attempt in range(TRIES):
        try:
            with database.transaction() as cursor:
                _replay(cursor, contents)
            break
        except duckdb.Error as error:
            if attempt + 1 == TRIES or not database.relieve(error, attempt):
                raise StorageFailed(
                    f"Could not recover the last commits of {database.path}, and {file.name} still has them. "
                    f"Free some disk space, or open it with readonly=True. DuckDB said: {error}"
                ) from error
    if database.keeps_changes:
        file.unlink()


def _replay(cursor: Cursor, contents: log.Contents) -> None:
    if contents.commits:
        tables.write_commits(cursor, contents.commits)
    tables.write_changes(cursor, [CounterDropped(schema.LOG_ID)])


def current_copy(path: Path, folder: Path, memory: int) -> Path:
    """A copy in the folder, upgraded and recovered, of a store that may only be read."""
    copy = store_file.copy_with_logs(path, folder)
    with closing(Database(copy, memory, readonly=False, create=False)) as database:
        if read_log(copy, database.writer).damaged:
            raise damage(path)
        recover(database)
    return copy
