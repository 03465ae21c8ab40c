"""The commit log: a small file in front of DuckDB, in which a commit is durable after one write and one sync.

docs/format.md gives the bytes of a record. The file is filled with zeros first and then reused from its start,
because a sync that changes no file size is the cheap one.
"""

import os
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from replaydb import _platform
from replaydb._engine.commit.changes import AnyChange, Commit
from replaydb._engine.storage.placement import identity_of

LOG_BYTES = 2 * 2**20

_PREFIX = struct.Struct("<qI")  # the log's id, and the CRC-32 of the rest of the record
_HEADER = struct.Struct("<Iqq")  # the changes' size, the commit's number, and the last commit known to be durable
_OVERHEAD = _PREFIX.size + _HEADER.size
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[AnyChange]).decode


class Log:
    """The writing side. Any thread may call any method.

    It takes no commit until `prepare`, nor after it is full or has failed. Those commits go straight to the tables.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = int.from_bytes(os.urandom(8), "little", signed=True)  # the store holds it too, and so owns the log
        self.ready = False
        self.last_number = 0
        self._lock = threading.Lock()  # held for writes
        self._syncing = threading.Lock()  # keeps the descriptor open during a sync
        self._descriptor: int | None = None
        self._identity: tuple[int, int] | None = None
        self._end = 0
        self._failed = False

    @property
    def displaced(self) -> bool:
        """Whether the file that is being written is no longer at the path."""
        return self._identity is not None and identity_of(self.path) != self._identity

    def prepare(self) -> None:
        """Start from the beginning, making the file if need be. The tables must hold every commit that it has."""
        with self._syncing, self._lock:
            if self._descriptor is None or self._failed:
                self._discard()
                try:
                    self._create()
                except OSError:  # commits go to the tables meanwhile, and a full disk is reported from there
                    self._discard()
                    return
            self._end, self._failed, self.ready = 0, False, True

    def _create(self) -> None:
        self._descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL | _platform.BINARY, 0o600)
        self._identity = identity_of(self.path)
        self.path.chmod(self.path.with_suffix("").stat().st_mode & 0o666)  # whoever may read the store needs it too
        self._write(bytes(LOG_BYTES), 0)
        _platform.sync_data(self._descriptor)
        _platform.sync(self.path.parent)

    def append(self, commit: Commit, durable: int) -> bool:
        """Write the commit, unsynced, and say whether it was taken. It now outlives a kill, if not a power cut."""
        record = self._record(commit.number, durable, _encode(commit.changes))
        with self._lock:
            self.ready = self.ready and self._end + len(record) + _OVERHEAD <= LOG_BYTES
            if self.ready and self._try_write(record):
                self._end += len(record)
                self.last_number = commit.number
            return self.ready

    def sync(self, number: int) -> bool:
        """Make the commits up to this one durable, and say whether that worked."""
        with self._syncing:
            if self._descriptor is None or self._failed:
                return False
            try:
                _platform.sync_data(self._descriptor)
            except OSError:
                self.give_up()
                return False
        with self._lock:  # an empty record, so that damage to the last real one is not taken for a crash
            self._try_write(self._record(0, number, b""))
        return True

    def give_up(self) -> None:
        """Take nothing more until `prepare` has made a new file."""
        self.ready, self._failed = False, True

    def close(self, *, remove: bool) -> None:
        with self._syncing, self._lock:
            self._discard(remove=remove)

    def _record(self, number: int, durable: int, changes: bytes) -> bytes:
        checked = _HEADER.pack(len(changes), number, durable) + changes
        return _PREFIX.pack(self.id, zlib.crc32(checked)) + checked

    def _try_write(self, record: bytes) -> bool:
        try:
            self._write(record, self._end)
        except OSError:
            self.give_up()
            return False
        return True

    def _write(self, data: bytes, offset: int) -> None:
        if self._descriptor is None or _platform.write_at(self._descriptor, data, offset) != len(data):
            raise OSError("the log did not take a whole record")

    def _discard(self, *, remove: bool = True) -> None:
        is_ours = self._identity is not None and not self.displaced
        descriptor, self._descriptor, self._identity, self.ready = self._descriptor, None, None, False
        with suppress(OSError):
            if descriptor is not None:
                os.close(descriptor)
        with suppress(OSError):
            if remove and is_ours:
                self.path.unlink()


class Record(NamedTuple):
    number: int  # 0 in an empty record
    durable: int
    start: int
    end: int


class Contents(NamedTuple):
    commits: list[Commit]  # those that follow the tables' last, with no gap
    kept: list[Record]  # their records
    lost: list[Record]  # whole records beyond a gap
    damaged: bool  # the commit at the gap was durable, so no crash explains it


def read(data: bytes, log_id: int, last_commit: int) -> Contents:
    """What a log adds to tables that hold the commits up to `last_commit`.

    A power cut may keep any part of what was written since the last sync. So a gap before whole records is
    damage only if one of them says that the missing commit had been synced.
    """
    records = list(_records(data, log_id))
    by_number = {record.number: record for record in records if record.number > last_commit}
    kept: list[Record] = []
    while record := by_number.pop(last_commit + len(kept) + 1, None):
        kept.append(record)
    commits = [Commit(record.number, _decode(data[record.start + _OVERHEAD : record.end])) for record in kept]
    damaged = any(record.durable > last_commit + len(kept) for record in records)
    return Contents(commits, kept, list(by_number.values()), damaged)


def _records(data: bytes, log_id: int) -> Iterator[Record]:
    """Every whole record of this log, wherever it lies. Those of another log have another id."""
    marker = struct.pack("<q", log_id)
    start = data.find(marker)
    while 0 <= start <= len(data) - _OVERHEAD:
        _, checksum = _PREFIX.unpack_from(data, start)
        size, number, durable = _HEADER.unpack_from(data, start + _PREFIX.size)
        end = start + _OVERHEAD + size
        is_whole = end <= len(data) and zlib.crc32(data[start + _PREFIX.size : end]) == checksum
        if is_whole:
            yield Record(number, durable, start, end)
        start = data.find(marker, end if is_whole else start + 1)
