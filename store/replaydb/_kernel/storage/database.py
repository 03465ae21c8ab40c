"""The open file: one writer, any number of readers, and recovery when DuckDB gives up."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import duckdb

from replaydb._core import platform
from replaydb._core.errors import Closed, Displaced, Error, QueryFailed, StorageFailed
from replaydb._core.sql_text import literal
from replaydb._kernel.storage import store_file, upgrade
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.placement import Placement, identity_of

T = TypeVar("T")

TRIES = 32  # of a read or a commit, with `relieve` making room between them

_ADJUSTED = ["memory_limit", "operator_memory_limit", "max_vacuum_tasks"]
_REOPEN_SECONDS = 120.0
_MOST_BORROWED = 2**31  # beyond DuckDB's share; enough for rows of the largest size
_BORROW_SECONDS = 3.0
_OUT_OF_MEMORY = re.compile(r"out of memory|(failed to|could not) (allocate|pin)|bad_alloc|allocation failure", re.I)
_AT_OWN_LIMIT = re.compile(r"\(.+/.+ used\)")  # as opposed to the operating system's


@dataclass(eq=False)
class Reader:
    cursor: Cursor
    snapshot: int  # how many commits there had been when it began
    yields: bool  # a user's query, which is cancelled if it is in a writer's way
    spooling: bool = False  # it is writing its result to the disk
    cancelled: Error | None = None

    def cancel(self, reason: Error) -> None:
        self.cancelled = self.cancelled or reason
        with suppress(duckdb.Error):
            self.cursor.duck.interrupt()


class Database:
    """Any thread may read. All else needs the committer's writer lock.

    A store that is opened read-only while it is killed or of an older format is a preview: it is recovered and
    upgraded in memory, and its files stay as they are.
    """

    def __init__(
        self, path: Path, memory: int, *, readonly: bool, create: bool, inspect: upgrade.Inspection | None = None
    ) -> None:
        exists = store_file.check_before_opening(path, readonly=readonly, create=create)
        self.path = path
        self.write_refusal = store_file.write_refusal(path)
        self._outdated = exists and upgrade.needs_upgrade(path, inspect)
        self._mode: store_file.Mode = "read" if self.write_refusal else "write"
        if readonly and (self._outdated or store_file.has_logs(path)):
            self._mode = "preview"
        self.writable = self._mode != "read"
        self.keeps_changes = self._mode == "write"
        self.scratch = store_file.make_scratch(path, self.write_refusal is None)
        self.spools: set[IO[bytes]] = set()  # results on the disk, which are closed if a writer needs the room
        self.commits = 0
        self.broken = False  # DuckDB refuses all work until the file is opened again
        self.share = self.memory = memory  # DuckDB's part of the memory limit, and what it may use just now
        self._borrowed_at = 0.0
        self._retried: set[object] = set()  # one member for each block of `retrying`
        self._readers: set[Reader] = set()
        self._idle: list[Cursor] = []
        self._changed = threading.Condition()
        self._available = False
        self._closed = False
        self._reopen_failure: Exception | None = None
        self._attached = path
        try:
            if not exists:
                upgrade.create(path, self.scratch)
            elif self.keeps_changes and self._outdated:
                upgrade.upgrade(path)
            elif self.write_refusal and self._mode == "preview":  # DuckDB previews only a file that it may write
                self._attached = store_file.copy_with_logs(path, self.scratch / "copy")
            self._identity = identity_of(path)
            self._open()
        except BaseException:
            store_file.remove_scratch(self.scratch)
            raise

    def _open(self) -> None:
        self._root = store_file.connect(
            self._attached,
            self._mode,
            memory_limit=f"{self.memory}B",
            temp_directory=str(self.scratch / "spill"),
            threads=store_file.threads_for(self.share),
        )
        try:
            if self._outdated and not self.keeps_changes:
                upgrade.migrate_open(self._root, self.path)
            self._root.execute(f"SET allowed_directories = [{literal(str(self.scratch))}]")
            self._root.execute(f"SET allowed_configs = {_ADJUSTED}")
            self._root.execute("SET enable_external_access = false; SET lock_configuration = true")
            self.writer = Cursor(self._root)
            self.placement = Placement(self.path)
        except BaseException:
            self._root.close()
            raise
        with self._changed:
            self.broken, self._available, self._reopen_failure = False, True, None
            self._changed.notify_all()

    @contextmanager
    def closed(self, reason: Error) -> Iterator[None]:
        """Let go of the file, and open whatever is at the path afterwards."""
        self._release(reason)
        try:
            yield
        finally:
            self._identity = identity_of(self.path) or self._identity
            self._reopen()

    def _reopen(self) -> None:
        try:
            if identity_of(self.path) != self._identity:  # attaching would make an empty file, or write to another
                raise self.placement.gone("deleted or moved")
            self._open()
        except (Error, duckdb.Error, OSError) as error:
            with self._changed:
                self._reopen_failure = error
                self._changed.notify_all()
            raise (Displaced if isinstance(error, Displaced) else StorageFailed)(str(error)) from error

    def _release(self, reason: Error) -> None:
        with self._changed:
            self.broken, self._available = True, False
        self.cancel(lambda reader: reader.yields or self._closed, reason)
        with self._changed:
            self._changed.wait_for(lambda: not self._readers, _REOPEN_SECONDS)
            self._idle.clear()
        self.writer.appenders.clear()
        with suppress(duckdb.Error):
            self._root.close()
        self.placement.close()

    def recover(self) -> None:
        if self._closed:  # a request can outlast its store
            raise Closed("The store is closed.")
        if self.broken:
            self._release(StorageFailed("The query was cancelled to reopen the file after a disk fault."))
            self._reopen()

    def close(self) -> None:
        self._closed = True
        displaced = self.keeps_changes and self.placement.file_is_displaced()
        self._release(Closed("The store was closed during the query."))
        if displaced:
            self.placement.set_wal_aside()
        elif self.keeps_changes and not self.placement.wal_bytes():  # it was made for a transaction that failed
            with suppress(OSError):
                store_file.wal_of(self.path).unlink()
        store_file.remove_scratch(self.scratch)

    @contextmanager
    def transaction(self) -> Iterator[Cursor]:
        """The one place where a write transaction ends."""
        self.recover()
        with self.placement.writing(checkpoint=False):
            if self.keeps_changes:
                store_file.make_wal(self.path)
            try:
                self.writer.execute("BEGIN")
                yield self.writer
                self.writer.execute("COMMIT")
            except BaseException as error:
                self.writer.roll_back()
                self.note(error)
                raise
        self.commits += 1

    def checkpoint(self, *, merge: bool = False) -> None:
        self.recover()
        try:
            self.writer.execute(f"SET max_vacuum_tasks = {100 * merge}")
            with self.placement.writing(checkpoint=True):
                self.writer.execute(f"CHECKPOINT {store_file.ALIAS}")
        except duckdb.Error as error:
            # Unless it only met another transaction, DuckDB now refuses to touch the file.
            self.broken |= not isinstance(error, duckdb.TransactionException)
            raise
        finally:
            with suppress(duckdb.Error):
                self.writer.execute("SET max_vacuum_tasks = 0")

    def used_bytes(self) -> int:
        """Of the file, as of the last checkpoint."""
        query = "SELECT used_blocks * block_size FROM pragma_database_size() WHERE database_name = ?"
        return int(self.writer.one(query, [store_file.ALIAS]))

    def note(self, error: BaseException) -> None:
        fatal = isinstance(error, duckdb.FatalException | duckdb.InternalException)
        self.broken |= fatal or (isinstance(error, duckdb.Error) and "has been invalidated" in str(error))

    @contextmanager
    def reading(self, *, yields: bool = False, reuse: bool = False) -> Iterator[Reader]:
        with self._changed:
            self._changed.wait_for(lambda: self._available or self._closed or self._reopen_failure, _REOPEN_SECONDS)
            if self._closed:
                raise Closed("The store is closed.")
            if not self._available:
                cause = self._reopen_failure or "Check the disk."
                raise StorageFailed(f"{self.path} could not be opened again after a fault. {cause}")
            cursor = self._idle.pop() if reuse and self._idle else Cursor(self._root)
            self._readers.add(reader := Reader(cursor, self.commits, yields))
        try:
            yield reader
        except BaseException as error:
            reuse = False
            self.note(error)
            raise
        finally:
            if not reuse:
                with suppress(duckdb.Error):
                    cursor.duck.close()
            with self._changed:
                self._readers.discard(reader)
                self._idle += [cursor] * reuse
                self._changed.notify_all()

    def read(self, work: Callable[[Cursor], T]) -> T:
        """Run one of the engine's own reads, again if it ran out of memory or the file was reopened."""
        for attempt in range(TRIES):
            try:
                with self.reading(reuse=True) as reader:
                    return work(reader.cursor)
            except duckdb.Error as error:
                failure = error
                if self.broken:
                    time.sleep(0.3)  # the committer's thread reopens the file
                elif not self.relieve(error, attempt):
                    break
        raise StorageFailed(f"Could not read {self.path}: {failure}") from failure

    def relieve(self, error: BaseException, attempt: int = 0) -> bool:
        """If memory or the disk ran out, make room and say so. Queries give way first, and then the memory limit."""
        if store_file.is_disk_full(error):
            return self._free_disk()
        if not is_out_of_memory(error):
            return False
        cancelled = self.cancel(lambda reader: reader.yields, gave_way("memory", "raise memory_limit"))
        if cancelled and attempt % 3 != 2 and not self._retried:  # a busy analyst always has a query to blame
            return True
        most = self.share + _MOST_BORROWED
        if not _AT_OWN_LIMIT.search(str(error)) or self.memory == most:
            return cancelled
        self._borrowed_at = time.monotonic()  # DuckDB handles 2,048 rows at a time, however large they are
        self._allow(min(self.memory + max(self.memory // 4, 2**24), most))
        return True

    @contextmanager
    def retrying(self) -> Iterator[None]:
        """Around further tries of a request that ran short, in any thread. What is lent stays until they end."""
        self._retried.add(token := object())
        try:
            yield
        finally:
            self._retried.discard(token)

    @property
    def has_borrowed(self) -> bool:
        return self.memory > self.share

    def return_memory(self) -> None:
        """Bring DuckDB back to its share, once it has not run short for a while. It needs the writer lock."""
        in_use = self._readers or self._retried
        if not in_use and time.monotonic() - self._borrowed_at > _BORROW_SECONDS:
            self._allow(self.share)
            platform.return_free_memory()

    def _allow(self, memory: int) -> None:
        with suppress(duckdb.Error):  # it is using more than that, or has no memory for a cursor
            if not self.broken:
                with self.reading() as reader:
                    reader.cursor.execute(f"SET memory_limit = '{memory}B'")
            self.memory = memory

    def _free_disk(self) -> bool:
        spools, spilling = list(self.spools), self.spilled_bytes() > 0
        for spool in spools:
            self.spools.discard(spool)
            spool.close()
        reason = gave_way("disk space", "free some space")
        return self.cancel(lambda reader: reader.spooling or (spilling and reader.yields), reason) or bool(spools)

    def spilled_bytes(self) -> int:
        return store_file.spilled_bytes(self.scratch)

    @property
    def query_memory(self) -> int:
        return store_file.query_memory_for(self.share)

    def cancel(self, which: Callable[[Reader], bool], reason: Error) -> bool:
        """Stop these readers and wait for them. Returns whether there were any."""
        with self._changed:
            doomed = set(filter(which, self._readers))
            deadline = time.monotonic() + 10
            while doomed & self._readers and time.monotonic() < deadline:
                for reader in doomed & self._readers:
                    reader.cancel(reason)  # repeatedly, as an interrupt between two statements is lost
                self._changed.wait(0.02)
        return bool(doomed)

    def await_old_readers(self, seconds: float) -> bool:
        """Wait for readers that began before the last commit, which keep deleted rows in the file."""
        with self._changed:
            return self._changed.wait_for(lambda: all(r.snapshot == self.commits for r in self._readers), seconds)


def is_out_of_memory(error: BaseException) -> bool:
    """Inside a commit, DuckDB reports it as a failed transaction."""
    return isinstance(error, duckdb.OutOfMemoryException) or bool(_OUT_OF_MEMORY.search(str(error)))


def gave_way(resource: str, remedy: str) -> Error:
    return QueryFailed(
        f"The query was cancelled because writers needed the {resource} that it held. "
        f"Narrow it, {remedy}, or run it on a copy from `replaydb backup`."
    )
