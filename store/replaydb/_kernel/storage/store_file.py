"""Attaching the file: telling what it is, and saying clearly why it cannot be opened."""

import itertools
import os
import re
import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

import duckdb

from replaydb._core import platform
from replaydb._core.errors import AccessDenied, BadFile, Busy, Error, FileMissing, StorageFailed
from replaydb._core.sql_text import literal

ALIAS = "store"
HEADER_BYTES = 3 * 4096  # they name the database and its last checkpoint, whose blocks stay until after the next

_CONFIG = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "checkpoint_threshold": "1000TB",  # the committer checkpoints, so that a commit's failure is only its own
    "max_vacuum_tasks": 0,  # only the engine's own checkpoints may merge row groups: see row_groups.py
    "write_buffer_row_group_count": 1,
    "allocator_flush_threshold": "16MB",
    "allocator_bulk_deallocation_flush_threshold": "32MB",
    "fsync_mode": "FULL",
    "async_threads": 2,
}
# These cost more CPU than writing the floats does, and save little. DuckDB ignores the option unless it is SET.
_PLAIN_FLOATS = "SET GLOBAL disabled_compression_methods = 'alp,alprd'"
# Space is reclaimed a row group at a time, and only in this storage version.
_WRITABLE = "STORAGE_VERSION 'v2.0.0', ROW_GROUP_SIZE 16384"
_OPTIONS = {"write": _WRITABLE, "preview": f"{_WRITABLE}, RECOVERY_MODE no_wal_writes", "read": "READ_ONLY"}

Mode = Literal["write", "preview", "read"]  # a preview takes changes, and keeps them in memory only


def wal_of(path: Path) -> Path:
    """DuckDB's own write-ahead log."""
    return path.with_name(path.name + ".wal")


def commit_log_of(path: Path) -> Path:
    return path.with_name(path.name + ".commits")


def claim_notes_of(path: Path) -> Path:
    """Only a killed store of format 0001 has these."""
    return path.with_name(path.name + ".claims")


def logs_of(path: Path) -> list[Path]:
    """All that may lie beside the file and belong to it. DuckDB keeps more logs during and after a checkpoint."""
    wals = [path.with_name(f"{path.name}.wal{suffix}") for suffix in ("", ".checkpoint", ".recovery")]
    return [*wals, commit_log_of(path), claim_notes_of(path)]


def has_logs(path: Path) -> bool:
    """A store that was closed cleanly has none."""
    return any(log.exists() for log in logs_of(path))


def create_beside(path: Path, file: Path) -> int:
    """The descriptor of a new file that holds some of the store's data, and is as private as the store."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT | os.O_EXCL | platform.BINARY, 0o600)
    platform.share_like(path, file)
    return descriptor


def make_wal(path: Path) -> None:
    """Before a transaction. DuckDB would make its log with the umask's mode, and would not sync the folder."""
    with suppress(OSError):  # it is there already, or DuckDB will meet the same trouble
        os.close(create_beside(path, wal_of(path)))
        platform.sync(path.parent)
    for log in (wal_of(path), commit_log_of(path)):  # the store's own mode may have been changed
        platform.share_like(path, log)


def set_aside(log: Path) -> None:
    """Its store has left the path. It must not be taken for the log of what is there now, but may be wanted."""
    names = (log.with_name(f"{log.name}.orphaned{f'-{n}' * (n > 1)}") for n in itertools.count(1))
    log.replace(next(name for name in names if not name.exists()))


def copy_with_logs(path: Path, folder: Path) -> Path:
    """The store must not be open in this process, since reading its file would drop DuckDB's lock."""
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        for file in filter(Path.exists, [path, *logs_of(path)]):
            os.close(create_beside(path, copy := folder / file.name))
            platform.sync(Path(shutil.copyfile(file, copy)))
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise StorageFailed(f"A copy of {path} must be made in {folder} first, and: {error.strerror}.") from None
    return folder / path.name


def is_disk_full(error: BaseException) -> bool:
    return any(sign in str(error) for sign in ("No space left", "File too large", "quota exceeded", "not enough space"))


def attach(duck: duckdb.DuckDBPyConnection, path: Path, alias: str, mode: Mode = "write") -> None:
    duck.execute(f"ATTACH {literal(str(path))} AS {alias} (TYPE duckdb, {_OPTIONS[mode]})")


def share_of(memory_limit: int) -> int:
    """DuckDB's part of it."""
    return max(3 * memory_limit // 8, 48 * 2**20)


def query_memory_for(share: int) -> int:
    """Beyond this one operator of a query spills. A search's history alone holds three joins at once."""
    return share // 4


def threads_for(share: int) -> int:
    return max(1, min(os.cpu_count() or 1, 8, share // 2**25))  # each holds its own vectors


def instance(**config: str | int) -> duckdb.DuckDBPyConnection:
    """With no file yet. Closing it does not checkpoint, so a file is written only when the engine means to."""
    duck = duckdb.connect(":memory:", config={**_CONFIG, **config})  # type: ignore[dict-item]
    # Times are stored in UTC, and only a global setting reaches the cursors that are made later.
    return duck.execute(f"PRAGMA disable_checkpoint_on_shutdown; SET GLOBAL TimeZone = 'UTC'; {_PLAIN_FLOATS}")


def connect(path: Path, mode: Mode = "write", **config: str | int) -> duckdb.DuckDBPyConnection:
    duck = instance(**config)
    try:
        if mode == "preview":
            duck.execute("SET GLOBAL enable_optimistic_write = false")
        attach(duck, path, ALIAS, mode)
        duck.execute(f"USE {ALIAS}")
    except duckdb.Error as error:
        duck.close()
        raise explained(path, error) from error
    return duck


def attached(path: Path, mode: Mode = "write", **config: str | int) -> closing[duckdb.DuckDBPyConnection]:
    return closing(connect(path, mode, **config))


def explained(path: Path, error: duckdb.Error) -> Error:
    text = str(error)
    if "Could not set lock" in text or "already open" in text or isinstance(error, duckdb.ResourceInUseException):
        holder = re.search(r"(?:held in|already open in)\s+(.*?\(PID \d+\))", text, re.DOTALL)
        return Busy(
            f"{path} is open in {holder[1] if holder else 'another DuckDB connection'}. Close it there. "
            "To query a live run, use `replaydb sql` or db.sql(), which share the file."
        )
    if "Permission denied" in text or "Read-only file system" in text:
        return _not_writable(path)
    if is_disk_full(error):
        return StorageFailed(f"There is no room to open {path}. Free some disk space. DuckDB said: {text}")
    if "WAL" in text.replace(str(path), ""):
        return BadFile(
            f"The write-ahead log of {path} is damaged. Run `replaydb repair {path}`, which keeps a copy "
            f"and recovers the commits before the damage. DuckDB said: {text}"
        )
    if "newer version" in text:
        return too_new(path, "a newer DuckDB")
    return BadFile(f"{path} is damaged and cannot be opened. Restore it from a backup. DuckDB said: {text}")


def _not_writable(path: Path) -> Error:
    return AccessDenied(f"{path} or its folder cannot be written. Open it with readonly=True, or copy it.")


def too_new(path: Path, writer: str) -> Error:
    return BadFile(f"{path} was written by {writer}. Upgrade the replaydb package to open it.")


def write_refusal(path: Path) -> Error | None:
    """Why the file may only be read, if so."""
    if not os.access(path.parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        return _not_writable(path)
    if kind := platform.untrusted_file_system(path):
        return AccessDenied(
            f"{path} is on a network file system ({kind}), whose locks may not keep two hosts from writing "
            "at once. Use a local disk, with `replaydb serve` for other hosts. If only this host will ever "
            f"open the file, set {platform.ALLOW_NETWORK}=1."
        )
    return None


def make_scratch(path: Path, writable: bool) -> Path:
    """An empty folder for spills and files in the making, beside the file so that renames are atomic."""
    if writable:
        remove_scratch(scratch := platform.scratch_of(path))
        try:
            scratch.mkdir(mode=0o700, exist_ok=True)
            if os.access(scratch, os.W_OK):  # another user may have left it
                return scratch
        except OSError as error:
            if not path.exists():  # a store on a full disk must still open
                raise StorageFailed(f"Cannot make a folder beside {path}: {error.strerror}.") from None
    return Path(tempfile.mkdtemp(prefix="replaydb-"))


def spilled_bytes(scratch: Path) -> int:
    total = 0
    for file in scratch.glob("spill/*"):
        with suppress(OSError):
            total += file.stat().st_size
    return total


def remove_scratch(scratch: Path) -> None:
    """Its lock stays, and the folder with it, until the lock's holder lets go."""
    with suppress(OSError):
        for file in scratch.iterdir():
            if file.is_dir():
                shutil.rmtree(file, ignore_errors=True)
            elif file.name != platform.SCRATCH_LOCK:
                file.unlink()
        scratch.rmdir()


def check_before_opening(path: Path, *, readonly: bool, create: bool) -> bool:
    """Refuse what cannot be a store, touching nothing. Returns whether there is a database already."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise AccessDenied(f"Cannot reach {path}: {error.strerror}. Check the path and its permissions.") from None
    if path.is_dir():
        raise BadFile(f"{path} is a folder. Give the path of a file, such as {path / 'run.duckdb'}.")
    if not path.parent.is_dir():
        raise FileMissing(f"The folder {path.parent} does not exist. Create it first.")
    if not path.exists() and not create:
        raise FileMissing(f"{path} does not exist. Check the path; only opening it for writing creates it.")
    if not readonly and (refusal := write_refusal(path)):
        raise refusal
    if not path.exists() or (create and path.is_file() and not path.stat().st_size and not wal_of(path).exists()):
        return False
    if not path.is_file() or header(path)[8:12] != b"DUCK":
        raise BadFile(f"{path} is not a database. Give another path, or load its data with `replaydb import`.")
    return True


def header(path: Path) -> bytes:
    """The store must not be open in this process, since reading its file would drop DuckDB's lock."""
    try:
        with path.open("rb") as file:
            return file.read(HEADER_BYTES)
    except PermissionError:
        raise AccessDenied(f"{path} cannot be read. Check its permissions, or who has it open.") from None


def replace(draft: Path, path: Path) -> None:
    if path.exists():
        shutil.copymode(path, draft)
    for log in filter(Path.exists, logs_of(path)):  # of a killed store that was moved away or deleted
        set_aside(log) if log.stat().st_size else log.unlink()
    draft.replace(path)
    platform.sync(path.parent)
