"""The open file: one writer, any number of readers, and recovery when DuckDB gives up."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import duckdb

from replaydb._core.sql_text import literal
from replaydb._engine.storage import store_file
from replaydb._engine.storage.cursor import Cursor
from replaydb._errors import BadFile, Closed, Error, QueryFailed, StorageFailed

T = TypeVar("T")

TRIES = 24  # of a read or a commit, with `relieve` making room between them

_ADJUSTED = ["memory_limit", "operator_memory_limit", "max_vacuum_tasks", "threads", "enable_optimizer"]
_REOPEN_SECONDS = 120.0
_RUN_OF_SMALL_COMMITS = 8


@dataclass(eq=False)
class Reader:
    cursor: Cursor
    snapshot: int  # how many commits there had been when it began
    yields: bool  # a user's query, which is cancelled if it is in a writer's way
    cancelled: Error | None = None

    def cancel(self, reason: Error) -> None:
        self.cancelled = self.cancelled or reason
        with suppress(duckdb.Error):
            self.cursor.duck.interrupt()


class Database:
    def __init__(self, path: Path, memory: int, *, readonly: bool, create: bool) -> None:
        exists = store_file.check_before_opening(path, readonly=readonly, create=create)
        outdated = exists and store_file.needs_upgrade(path)
        if outdated and readonly:
            raise BadFile(f"{path} is in an older format. Run `replaydb upgrade {path}`, or open it for writing.")
        self.path = path
        self.write_refusal = store_file.write_refusal(path)
        self.writable = self.write_refusal is None
        self.free_spools: Callable[[], bool] = lambda: False
        self.scratch = store_file.make_scratch(path, self.writable)
        self.commits = 0
        self.broken = False  # DuckDB refuses all work until the file is opened again
        self.memory = memory
        self._readers: set[Reader] = set()
        self._idle: list[Cursor] = []
        self._changed = threading.Condition()
        self._available = False
        self._closed = False
        self._reopen_failure: Exception | None = None
        try:
            if not exists:
                store_file.create(path, self.scratch)
            elif outdated:
                store_file.upgrade(path)
            self._open()
        except BaseException:
            shutil.rmtree(self.scratch, ignore_errors=True)
            raise

    def _open(self) -> None:
        self._threads = max(1, min(os.cpu_count() or 1, 8, self.memory // 2**25))  # each holds its own vectors
        self._small_commits = 0
        self._root = store_file.connect(
            self.path,
            writable=self.writable,
            memory_limit=f"{self.memory}B",
            temp_directory=str(self.scratch / "spill"),
            threads=self._threads,
        )
        self._root.execute(f"SET allowed_directories = [{literal(str(self.scratch))}]")
        self._root.execute(f"SET allowed_configs = {_ADJUSTED}")
        self._root.execute("SET enable_external_access = false; SET lock_configuration = true")
        self.writer = Cursor(self._root)
        self.identity = self.path.stat().st_ino
        with self._changed:
            self.broken, self._available, self._reopen_failure = False, True, None
            self._changed.notify_all()

    @contextmanager
    def closed(self, reason: Error) -> Iterator[None]:
        """Let go of the file, and open whatever is at the path afterwards. Only the writer may call this."""
        self._release(reason)
        try:
            yield
        finally:
            self._reopen()

    def _reopen(self) -> None:
        try:
            if not self.path.exists():  # attaching would make an empty file
                raise BadFile(f"{self.path} was deleted or moved while it was open.")
            self._open()
        except (Error, duckdb.Error, OSError) as error:
            with self._changed:
                self._reopen_failure = error
                self._changed.notify_all()
            raise StorageFailed(str(error)) from error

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

    def recover(self) -> None:
        if self.broken:
            with self.closed(StorageFailed("The query was cancelled to reopen the file after a disk fault.")):
                pass

    def close(self) -> None:
        self._closed = True
        self._release(Closed("The store was closed during the query."))
        shutil.rmtree(self.scratch, ignore_errors=True)

    @contextmanager
    def transaction(self, *, small: bool = False) -> Iterator[Cursor]:
        """The one place where a write transaction ends."""
        self.recover()
        try:
            self._fit_threads(self.writer, small)
            self.writer.mark("BEGIN")
            yield self.writer
            self.writer.mark("COMMIT")
        except BaseException as error:
            self.writer.roll_back()
            self.note(error)
            raise
        self.commits += 1

    def _fit_threads(self, cursor: Cursor, small_commit: bool) -> None:
        """Waking DuckDB's workers doubles the time of a small commit, so a run of those does without them."""
        with self._changed:
            was_alone = self._small_commits >= _RUN_OF_SMALL_COMMITS
            run = self._small_commits + 1 if small_commit and not self._readers else 0
            if (alone := run >= _RUN_OF_SMALL_COMMITS) != was_alone:
                cursor.execute(f"SET threads = {1 if alone else self._threads}")
            self._small_commits = run

    def checkpoint(self, *, merge: bool = False) -> None:
        self.recover()
        try:
            self.writer.execute(f"SET max_vacuum_tasks = {100 * merge}")
            self.writer.execute(f"CHECKPOINT {store_file.ALIAS}")
        except duckdb.Error as error:
            # Unless it only met another transaction, DuckDB now refuses to touch the file.
            self.broken |= not isinstance(error, duckdb.TransactionException)
            raise
        finally:
            with suppress(duckdb.Error):
                self.writer.execute("SET max_vacuum_tasks = 0")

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
            self._fit_threads(cursor, small_commit=False)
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
            spilling = any(self.scratch.glob("spill/*"))
            reason = gave_way("disk space", "free some space")
            return self.free_spools() | (spilling and self.cancel(lambda reader: reader.yields, reason))
        text = str(error).lower()
        if not isinstance(error, duckdb.OutOfMemoryException) and not (
            "out of memory" in text or "failed to allocate" in text or "failed to pin" in text
        ):
            return False
        cancelled = self.cancel(lambda reader: reader.yields, gave_way("memory", "raise memory_limit"))
        if not cancelled or attempt % 3 == 2:  # with a busy analyst there is always a query to blame
            self.memory += self.memory // 2  # DuckDB handles 2,048 rows at a time, however large they are
            if not self.broken:
                with self.reading() as reader:
                    reader.cursor.execute(f"SET memory_limit = '{self.memory}B'")
        return True

    @property
    def query_memory(self) -> int:
        return self.memory // 2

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


def gave_way(resource: str, remedy: str) -> Error:
    return QueryFailed(
        f"The query was cancelled because writers needed the {resource} that it held. "
        f"Narrow it, {remedy}, or run it on a copy from `replaydb backup`."
    )
