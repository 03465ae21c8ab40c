"""Bringing the tables up to date from the log that a killed owner left."""

from contextlib import closing
from pathlib import Path

import duckdb

from replaydb._core.errors import AccessDenied, BadFile, StorageFailed
from replaydb._kernel.commit import log, tables
from replaydb._kernel.commit.changes import CounterDropped
from replaydb._kernel.storage import schema, store_file, upgrade
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.database import TRIES, Database


def read_log(path: Path, cursor: Cursor) -> log.Contents | None:
    """None if the store names a log that is not there. One that it does not name, as beside a backup, is empty."""
    log_id, file = tables.counter(cursor, schema.LOG_ID), store_file.commit_log_of(path)
    try:
        data = b"" if log_id is None else file.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise AccessDenied(f"{file} holds commits, and cannot be read: {error.strerror}.") from None
    return None if log.is_anothers(data, log_id or 0) else log.read(data, log_id or 0, tables.last_commit(cursor))


def whole_log(path: Path, cursor: Cursor) -> log.Contents:
    """It raises unless the file and the logs beside it have every commit between them."""
    if (contents := read_log(path, cursor)) and not contents.damaged:
        return contents
    wal, commits = store_file.wal_of(path), store_file.commit_log_of(path)
    missing = [file.name for file, is_there in ((wal, wal.exists()), (commits, contents)) if not is_there]
    if not missing:
        raise BadFile(
            f"The logs of {path} are damaged: a commit that was acknowledged is missing from them. "
            f"Run `replaydb repair {path}`, which keeps a copy and recovers the commits before the damage."
        )
    raise BadFile(
        f"{path} was not closed, so its latest commits are in its logs, and it lacks {' and '.join(missing)}. "
        "If it was copied, moved or linked, bring the files of those endings from beside the original, or open that. "
        f"To do without what they hold, run `replaydb repair {path}`."
    )


def needs_copy(path: Path) -> bool:
    """Whether a store that is only to be read must be recovered or upgraded first. It refuses a bad one by name."""
    store_file.check_before_opening(path, readonly=True, create=False)
    return upgrade.needs_upgrade(path, whole_log) or store_file.commit_log_of(path).exists()


def recover(database: Database) -> None:
    """It may be killed at any point and run again. In a preview it leaves the files as they are."""
    if database.keeps_changes:  # the upgrade has read them, though it may have been killed since
        store_file.claim_notes_of(database.path).unlink(missing_ok=True)
    file = store_file.commit_log_of(database.path)
    if not file.exists() and not (database.writable and upgrade.is_unfinished(database.writer)):
        return
    contents = whole_log(database.path, database.writer)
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
        file.unlink(missing_ok=True)


def _replay(cursor: Cursor, contents: log.Contents) -> None:
    if contents.commits:
        tables.write_commits(cursor, contents.commits)
    tables.write_changes(cursor, [CounterDropped(schema.LOG_ID)])
    upgrade.finish(cursor)


def current_copy(path: Path, folder: Path, memory: int) -> Path:
    """A copy in the folder, upgraded and recovered, of a store that `needs_copy` has looked at."""
    copy = store_file.copy_with_logs(path, folder)
    with closing(Database(copy, memory, readonly=False, create=False)) as database:
        recover(database)
    return copy
