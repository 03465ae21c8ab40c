"""Whether the files that DuckDB has open are still the ones at the store's path.

An open file goes on taking writes after it is deleted or moved, so without this they would be acknowledged and lost.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from replaydb._core import platform
from replaydb._core.errors import Displaced
from replaydb._kernel.storage import store_file


def identity_of(path: Path) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


class Placement:
    """Any thread may verify. Only the holder of the writer calls `writing`.

    Closing any descriptor of the file drops DuckDB's lock on it, so this is closed only after DuckDB is.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._wal_path = path, store_file.wal_of(path)
        self._descriptor = platform.open_beside_duckdb(path)
        self._identity, self._wal_identity = identity_of(path), identity_of(self._wal_path)
        self._header, self._modified = self._read_header(), 0
        self._closed = False
        self._writes = 0  # odd while DuckDB may be changing the header, or making or removing its log

    def close(self) -> None:
        self._closed = True
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _read_header(self) -> bytes:
        descriptor = self._descriptor
        try:
            return b"" if descriptor is None else os.pread(descriptor, store_file.HEADER_BYTES, 0)
        except OSError:  # closed by another thread
            return b""

    def file_is_displaced(self) -> bool:
        writes = self._writes
        try:
            found = os.stat(self._path)
        except OSError:
            return True
        if (found.st_dev, found.st_ino) != self._identity:
            return True
        if found.st_mtime_ns == self._modified or self._descriptor is None:
            return False
        if self._read_header() == self._header:  # `cp` overwrites a file in place, and `touch` changes nothing
            self._modified = found.st_mtime_ns
            return False
        return writes == self._writes and writes % 2 == 0

    def _wal_is_displaced(self) -> bool:
        writes = self._writes
        return identity_of(self._wal_path) != self._wal_identity and writes == self._writes and writes % 2 == 0

    def wal_is_missing(self) -> bool:
        return not self.file_is_displaced() and self._wal_is_displaced() and not self._wal_path.exists()

    def verify(self) -> None:
        """While DuckDB is being opened again the files may change, and the opening does the checking."""
        self.verify_file()
        if self._wal_is_displaced() and not self._closed:
            raise self.lost(self._wal_path)

    def verify_file(self) -> None:
        if self.file_is_displaced() and not self._closed:
            raise self.gone("deleted or replaced")

    def gone(self, how: str) -> Displaced:
        return Displaced(
            f"{self._path} was {how} while it was open, or its folder was, so nothing more is written. "
            "Put it back, or end the programs that use it."
        )

    def lost(self, log: Path) -> Displaced:
        remedy = "Move the new file away, and it is made again" if log.exists() else "It is being made again"
        return Displaced(
            f"{log} is part of the open store, and was deleted or replaced. {remedy} from memory. Then repeat the call."
        )

    @contextmanager
    def writing(self, *, checkpoint: bool) -> Iterator[None]:
        """A checkpoint rewrites the header and removes DuckDB's log, and the next transaction makes a new log."""
        if not (checkpoint and self.wal_is_missing()):
            self.verify()
        changes_files = checkpoint or self._wal_identity is None
        self._writes += changes_files
        try:
            yield
        finally:
            if changes_files:
                self._wal_identity = identity_of(self._wal_path)
                self._header = self._read_header() if checkpoint else self._header
                self._writes += 1
        self.verify()

    def wal_bytes(self) -> int:
        try:
            return self._wal_path.stat().st_size
        except OSError:
            return 0

    def set_wal_aside(self) -> None:
        if self._wal_identity is not None and identity_of(self._wal_path) == self._wal_identity:
            with suppress(OSError):
                store_file.set_aside(self._wal_path)
