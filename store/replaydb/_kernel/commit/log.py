"""The commit log: a file in front of DuckDB, in which a commit outlives a kill after one write.

docs/contributing/format.md gives the bytes of a record.

The file is filled with zeros first, and the room of the commits that have reached the tables is used again, because a
sync that changes no file size is the cheap one.
"""

import os
import struct
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import GenericAlias
from typing import Any, NamedTuple, cast

import msgspec

from replaydb._core import families, features, platform
from replaydb._kernel.commit.changes import Change, Commit
from replaydb._kernel.storage import store_file
from replaydb._kernel.storage.placement import identity_of

LOG_BYTES = 2 * 2**20  # at rest
_MOST_LOG_BYTES = 48 * 2**20  # while bulk data waits for the tables

_PREFIX = struct.Struct("<qI")  # the log's id, and the CRC-32 of the rest of the record
_HEADER = struct.Struct("<Iqq")  # the changes' size, the commit's number, and the last commit known to be durable
_OVERHEAD = _PREFIX.size + _HEADER.size
_encode_into = msgspec.msgpack.Encoder().encode_into
_decode: Callable[[bytes], list[Change]] = families.decoder(
    cast("Any", GenericAlias(list, families.any_of(Change)))
).decode


class Log:
    """The writing side. Any thread may call any method.

    It takes no commit until `prepare`, nor after a sync has failed. Those that it refuses go straight to the tables.
    """

    def __init__(self, store: Path) -> None:
        self.path = store_file.commit_log_of(store)
        self.id = int.from_bytes(os.urandom(8), "little", signed=True)  # the store holds it too, and so owns the log
        self.ready = False
        self._store = store
        self._lock = threading.Lock()  # held for writes
        self._syncing = threading.Lock()  # keeps the descriptor open during a sync
        self._descriptor: int | None = None
        self._identity: tuple[int, int] | None = None
        self._needed: deque[tuple[int, int, int]] = deque()  # the number, start and end of what the tables lack
        self._size = 0
        self._end = self._free_to = _OVERHEAD  # where the next record goes, and how far it may reach

    @property
    def displaced(self) -> bool:
        """Whether the file that is being written is no longer at the path."""
        return self._identity is not None and identity_of(self.path) != self._identity

    def prepare(self, in_tables: int) -> None:
        """Get ready for the commit after this one, making the file if need be. It raises OSError if it cannot."""
        with self._syncing, self._lock:
            self._needed.clear()
            self._size, self._end, self._free_to = max(self._size, LOG_BYTES), _OVERHEAD, LOG_BYTES
            if self._descriptor is None:
                try:
                    self._create(in_tables)
                except OSError:
                    self._discard()
                    raise
            self.ready = True

    def _create(self, in_tables: int) -> None:
        self._descriptor = store_file.create_beside(self._store, self.path)
        self._identity = identity_of(self.path)
        self._write(self._empty_record(in_tables), 0)
        with suppress(OSError):  # the last of a disk's room is better left to the tables
            self._write(bytes(LOG_BYTES - _OVERHEAD), _OVERHEAD)
        platform.sync_data(self._descriptor)
        platform.sync(self.path.parent)

    def append(self, commit: Commit, durable: int) -> bool:
        """Write the commit, unsynced, and say whether it was taken. It now outlives a kill, if not a power cut."""
        record = bytearray(_OVERHEAD)
        _encode_into(commit.changes, record, _OVERHEAD)
        self._complete(record, commit.number, durable)
        with self._lock:
            if not (self.ready and self._find_room(len(record) + _OVERHEAD)):  # an empty record may follow it
                return False
            try:
                self._write(record, self._end)
            except OSError:
                return False
            self._needed.append((commit.number, self._end, self._end + len(record)))
            self._end += len(record)
            return True

    def _find_room(self, nbytes: int) -> bool:
        """Go on after the last record, or else in the first gap that is large enough, or else in a larger file."""
        if self._end + nbytes <= self._free_to:
            return True
        free = _OVERHEAD
        for start, end in sorted(record[1:] for record in self._needed):
            if free + nbytes <= start:
                self._end, self._free_to = free, start
                return True
            free = end
        if free + nbytes > _MOST_LOG_BYTES:
            return False
        if free + nbytes > self._size:
            self._size = min(free + nbytes + LOG_BYTES, _MOST_LOG_BYTES)
        self._end, self._free_to = free, self._size
        return True

    def sync(self, number: int) -> bool:
        """Make the commits up to this one durable, and say whether that worked."""
        with self._syncing:
            if self._descriptor is None or not self.ready:
                return False
            try:
                platform.sync_data(self._descriptor)
            except OSError:
                self.ready = False
                return False
        with self._lock, suppress(OSError):  # so that damage to the last real record is not taken for a crash
            self._write(self._empty_record(number), self._end)
        return True

    def release(self, in_tables: int) -> None:
        """The tables hold the commits up to this one. The log says so, to tell if DuckDB's own log goes missing."""
        with self._lock, suppress(OSError):
            while self._needed and self._needed[0][0] <= in_tables:
                self._needed.popleft()
            self._write(self._empty_record(in_tables), 0)

    def shrink(self) -> None:
        """Give back the room that bulk data took, unless some is still needed."""
        with self._lock, suppress(OSError):
            if self._size > LOG_BYTES and self._descriptor is not None and not self._needed:
                self._size, self._end, self._free_to = LOG_BYTES, _OVERHEAD, LOG_BYTES
                os.ftruncate(self._descriptor, LOG_BYTES)

    def close(self, *, remove: bool) -> None:
        with self._syncing, self._lock:
            self._discard(remove=remove)

    def _empty_record(self, durable: int) -> bytearray:
        return self._complete(bytearray(_OVERHEAD), 0, durable)

    def _complete(self, record: bytearray, number: int, durable: int) -> bytearray:
        _HEADER.pack_into(record, _PREFIX.size, len(record) - _OVERHEAD, number, durable)
        _PREFIX.pack_into(record, 0, self.id, zlib.crc32(memoryview(record)[_PREFIX.size :]))
        return record

    def _write(self, data: bytes | bytearray, offset: int) -> None:
        if self._descriptor is None:
            raise OSError("the log is closed")
        rest = memoryview(data)
        while rest:  # a short write is followed by the error that explains it
            rest = rest[platform.write_at(self._descriptor, rest, offset + len(data) - len(rest)) :]

    def _discard(self, *, remove: bool = True) -> None:
        is_ours = self._identity is not None and not self.displaced
        descriptor, self._descriptor, self._identity, self.ready = self._descriptor, None, None, False
        self._size = 0
        with suppress(OSError):
            if descriptor is not None:
                os.close(descriptor)
        with suppress(OSError):
            if remove and is_ours:
                self.path.unlink()


class LogEntry(NamedTuple):
    number: int  # 0 in an empty record
    durable: int
    start: int
    end: int


class Contents(NamedTuple):
    commits: list[Commit]  # those that follow the tables' last, with no gap
    kept: list[LogEntry]  # their records
    lost: list[LogEntry]  # whole records beyond a gap
    damaged: bool  # the commit at the gap was durable, so no crash explains it


def read(data: bytes, log_id: int, last_commit: int) -> Contents:
    """What a log adds to tables that hold the commits up to `last_commit`.

    A power cut may keep any part of what was written since the last sync. So a gap before whole records is
    damage only if one of them says that the missing commit had been synced.
    """
    records = list(_records(data, log_id))
    by_number = {record.number: record for record in records if record.number > last_commit}
    kept: list[LogEntry] = []
    while record := by_number.pop(last_commit + len(kept) + 1, None):
        kept.append(record)
    features.load("engine")  # their changes may be among these
    commits = [Commit(record.number, _decode(data[record.start + _OVERHEAD : record.end])) for record in kept]
    damaged = any(record.durable > last_commit + len(kept) for record in records)
    return Contents(commits, kept, list(by_number.values()), damaged)


def is_anothers(data: bytes, log_id: int) -> bool:
    return struct.pack("<q", log_id) not in data and any(data)


def _records(data: bytes, log_id: int) -> Iterator[LogEntry]:
    """Every whole record of this log, wherever it lies. Those of another log have another id."""
    marker = struct.pack("<q", log_id)
    start = data.find(marker)
    while 0 <= start <= len(data) - _OVERHEAD:
        _, checksum = _PREFIX.unpack_from(data, start)
        size, number, durable = _HEADER.unpack_from(data, start + _PREFIX.size)
        end = start + _OVERHEAD + size
        is_whole = end <= len(data) and zlib.crc32(data[start + _PREFIX.size : end]) == checksum
        if is_whole:
            yield LogEntry(number, durable, start, end)
        start = data.find(marker, end if is_whole else start + 1)
