"""Optuna's own files, which Optuna itself reads for us."""

import re
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from replaydb._core.errors import Error, InvalidInput
from replaydb._files.source import file_errors, is_database

if TYPE_CHECKING:
    from optuna.storages import BaseStorage

StudyFormat = Literal["sqlite", "journal"]

_JOURNAL_START = re.compile(rb'\{\s*"op_code":\s*\d+,\s*"worker_id":')
_BUSY_SECONDS = 30


def study_format(path: Path) -> StudyFormat | None:
    """None for any other file."""
    with file_errors(path):
        if not path.is_file() or is_database(path):
            return None
        with path.open("rb") as file:
            head = file.read(64)
    if head.startswith(b"SQLite format 3\0"):
        return "sqlite" if _has_trials(path) else None
    return "journal" if _JOURNAL_START.match(head) else None


def _read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", timeout=_BUSY_SECONDS, uri=True)


def _has_trials(path: Path) -> bool:
    with reading(path), closing(_read_only(path)) as database:
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
    return {"studies", "trials", "trial_params"} <= tables


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """A damaged file can make Optuna raise anything."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).partition("\n")[0][:300]
        raise InvalidInput(
            f"{path.name} could not be read, and may be damaged: {type(error).__name__}: {cause}"
        ) from None


@contextmanager
def open_studies(path: Path, format: StudyFormat) -> Iterator["BaseStorage"]:
    """The file is only read. SQLite is read from a snapshot, which Optuna may upgrade if it is old."""
    from optuna.storages import JournalStorage, RDBStorage
    from optuna.storages.journal import JournalFileBackend

    if format == "journal":
        with reading(path):
            journal = JournalStorage(JournalFileBackend(str(path)))
        yield journal
        return
    with tempfile.TemporaryDirectory(prefix="replaydb-") as folder:
        with reading(path):
            with closing(_read_only(path)) as source, closing(sqlite3.connect(f"{folder}/copy.db")) as copy:
                source.backup(copy)
            database = RDBStorage(
                f"sqlite:///{folder}/copy.db", skip_compatibility_check=True, skip_table_creation=True
            )
            if database.get_current_version() != database.get_head_version():
                database.upgrade()
        try:
            yield database
        finally:
            database.remove_session()
            database.engine.dispose()
