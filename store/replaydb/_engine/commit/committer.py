"""Group commits: each one persists everything that was applied to the live state before it."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import duckdb
import sqlalchemy as sa

from replaydb._engine.commit.pending import Changes, Deferred
from replaydb._engine.commit.writer_lock import WriterLock
from replaydb._engine.storage import schema, store_file
from replaydb._engine.storage.checkpoints import Checkpoints
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.database import TRIES, Database
from replaydb._errors import AccessDenied, Error, StorageFailed

T = TypeVar("T")

COMMIT_DELAY = 0.2  # seconds from a change to the start of its commit
_SMALL_BYTES = 2**17


class Committer:
    """`lock` guards all live state. One thread at a time leads, which gives it the database's writer."""

    def __init__(self, database: Database, backlog_limit: int) -> None:
        self.lock = threading.Lock()
        self.fault: str | None = None
        self.checkpoints = Checkpoints(database)
        self.before_quiet: Callable[[], None] = lambda: None
        self.on_rollback: Callable[[], None] = lambda: None
        self._database = database
        self._backlog_limit = backlog_limit
        self._open = Changes(1)
        self._sealed: Changes | None = None  # being written, or waiting for another try
        self._writer_lock = WriterLock()
        self.leading = self._writer_lock.leading
        self._exclusive = False
        self._fetches: set[threading.Event] = set()
        self._wake = threading.Event()
        self._asleep = False  # while changes keep coming the thread polls, since waking it would slow each one
        self._last_change = 0.0
        self._stopping = False
        self._unreadable: str | None = None  # why the live state could not be read again after a rollback
        highest = sa.union_all(*(sa.select(sa.func.max(table.c.number)) for table in schema.NUMBERED))
        self._numbers = itertools.count(max(n or 0 for (n,) in database.writer.all(highest)) + 1)
        self._thread = threading.Thread(target=self._run, name="replaydb-committer", daemon=True)
        self._thread.start()

    # These need the lock.

    @property
    def changes(self) -> Changes:
        """The next commit, to add something to."""
        if self._open.since is None:
            self._open.since = self._last_change = time.monotonic()
            if self._asleep:
                self._wake.set()
        return self._open

    def expect(self, source: Deferred, nbytes: int = 0) -> None:
        changes = self.changes
        changes.deferred[source] = None
        changes.nbytes += nbytes
        if nbytes and changes.nbytes > self._backlog_limit // 4:
            self._wake.set()

    def next_number(self) -> int:
        return next(self._numbers)

    def read(self, work: Callable[[Cursor], T], *, unlock: bool = False) -> T:
        """Read the file. With `unlock` others use the engine meanwhile, but no row that is live now leaves it."""
        if self._unreadable:
            raise StorageFailed(self._unreadable)
        if self._exclusive:
            return work(self._database.writer)
        if not unlock:
            return self._database.read(work)
        self._fetches.add(done := threading.Event())
        self.lock.release()
        try:
            return self._database.read(work)
        finally:
            done.set()
            self.lock.acquire()
            self._fetches.discard(done)

    def spill(self, *, always: bool = False) -> None:
        """Inside `exclusive`, move a large backlog into the open transaction."""
        if always or self._open.nbytes > self._backlog_limit // 2:
            changes = self._seal()
            changes.write(self._database.writer)
            self._settle(changes)

    # These take the lock themselves.

    @property
    def generation(self) -> int:
        """The commit that will hold everything applied so far."""
        changes = self._open
        return changes.generation - (changes.since is None)

    @property
    def committed(self) -> int:
        return self._writer_lock.committed

    def commit(self, generation: int | None = None) -> None:
        if self._unreadable:
            raise StorageFailed(self._unreadable)
        target = self.generation if generation is None else generation
        if not self._writer_lock.follow_or_lead(target):
            return
        try:
            while self.committed < target:
                self._commit_next()
            self.checkpoints.run_if_due()
        finally:
            self._writer_lock.step_down()

    def admit_writer(self) -> None:
        """Slow a writer down to the speed of the disk."""
        if self._open.nbytes > self._backlog_limit or self._unreadable:
            self.commit()

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Hold the lock and the writer, with the file equal to the live state."""
        self.commit()  # most of the backlog goes while samplers still run
        with self.leading(), self.lock:
            for fetch in self._fetches:
                fetch.wait()
            self.before_quiet()
            while self.committed < self.generation:
                self._sealed = self._sealed or self._seal()
                self._write(self._sealed)
                self._finish(self._sealed)
            yield

    @contextmanager
    def exclusive(self) -> Iterator[Cursor]:
        """Change the file and the live state in one transaction. On failure, both go back."""
        if not self._database.writable:
            raise AccessDenied(f"{self._database.path} cannot be written.")
        with self.quiet():
            self._exclusive = True
            try:
                with self._database.transaction() as cursor:
                    yield cursor
                    self.spill(always=True)
            except BaseException as error:
                self._exclusive = False
                uncertain = self._database.broken
                self._database.relieve(error)
                self._reload()
                if isinstance(error, duckdb.Error):
                    outcome = "The change is whole or absent" if uncertain else "Nothing was changed"
                    raise StorageFailed(f"{outcome}: {self._cause(error)}") from error
                raise
            finally:
                self._exclusive = False
                self._writer_lock.finish(self._open.generation - 1)
        self._wake.set()  # a checkpoint may be due

    def _reload(self) -> None:
        """Bring the live state back to the file's. If that cannot be read, all work is refused until it can."""
        self._open, self._unreadable = Changes(self._open.generation), None
        try:
            self._database.recover()
        except Error as error:
            self._unreadable = str(error)
        try:
            self.on_rollback()
        except Error as error:
            self._unreadable = str(error)
        self.fault = self._unreadable

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(120)

    def _seal(self) -> Changes:
        changes = self._open
        changes.seal()
        self._open = Changes(changes.generation + 1)
        return changes

    def _commit_next(self) -> None:
        with self.lock:
            changes = self._sealed = self._sealed or self._seal()
            fetches = list(self._fetches) if changes.freed_bytes else []
        for fetch in fetches:
            fetch.wait()
        self._write(changes)
        with self.lock:
            self._finish(changes)

    def _write(self, changes: Changes) -> None:
        for attempt in range(TRIES):
            try:
                if self._database.writable:  # otherwise the changes are notes on dead workers, and can wait
                    with self._database.transaction(small=changes.nbytes < _SMALL_BYTES) as cursor:
                        changes.write(cursor)
                return
            except Exception as error:
                changes.uncertain |= self._database.broken
                if attempt + 1 == TRIES or not self._database.relieve(error, attempt):
                    self.fault = (
                        f"A commit failed: {self._cause(error)} Earlier commits are whole. Accepted writes are "
                        "held in memory, and commit by themselves once the cause is gone."
                    )
                    self._wake.set()
                    raise StorageFailed(self.fault) from error

    def _cause(self, error: BaseException) -> str:
        if store_file.is_disk_full(error):
            return f"the disk that holds {self._database.path} is full. Free some space. ({error})"
        return f"{self._database.path} could not be written. ({type(error).__name__}: {error})"

    def _settle(self, changes: Changes) -> None:
        for callback in changes.on_commit:
            callback()
        self.checkpoints.note(changes.nbytes, changes.freed_bytes)
        changes.steps.clear()  # they refer back to it, so its rows would wait for the garbage collector

    def _finish(self, changes: Changes) -> None:
        self._settle(changes)
        self._sealed = self.fault = None
        self._writer_lock.finish(changes.generation)

    def _run(self) -> None:
        while not self._stopping:
            try:
                self._work_or_wait()
            except Exception as error:  # a failed commit is kept in `fault`, which every reply carries
                if not isinstance(error, Error):
                    logging.getLogger("replaydb").exception("The committer failed unexpectedly; trying again")
                time.sleep(COMMIT_DELAY)

    def _work_or_wait(self) -> None:
        self._wake.clear()
        self._asleep = time.monotonic() - self._last_change > 1
        changes = self._open
        delay = None if changes.since is None else changes.since + COMMIT_DELAY - time.monotonic()
        if self._unreadable:
            with self.leading(), self.lock:
                self._reload()
            time.sleep(COMMIT_DELAY)
        elif self.fault or (delay is not None and (delay <= 0 or changes.nbytes > self._backlog_limit // 4)):
            self.commit()
        elif self._database.broken or self.checkpoints.due():
            with self.leading():
                self._database.recover()
                self.checkpoints.run_if_due()
            self._wake.wait(COMMIT_DELAY)
        elif not self._stopping:
            self._wake.wait(delay or (1.0 if self._asleep else COMMIT_DELAY))
