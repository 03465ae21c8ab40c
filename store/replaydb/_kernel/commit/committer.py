"""The way from a change to the disk: pending, then the log, then DuckDB's tables."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import duckdb

from replaydb._core.errors import AccessDenied, Displaced, Error, StorageFailed
from replaydb._kernel.commit import tables
from replaydb._kernel.commit.changes import Change, Commit, CounterDropped, CounterSet
from replaydb._kernel.commit.log import Log
from replaydb._kernel.commit.pace import TABLES_DELAY, Pace
from replaydb._kernel.commit.pending import Deferred, Pending
from replaydb._kernel.commit.writer_lock import WriterLock
from replaydb._kernel.lock import EngineLock, unlocked
from replaydb._kernel.storage import catalog, schema, store_file
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.database import TRIES, Database
from replaydb._kernel.storage.folding import Folding

T = TypeVar("T")

_LARGEST_LOGGED_BYTES = 2**24  # a larger commit goes straight to the tables, and readers wait for it
_PACE_SECONDS = 2.0  # that a writer waits for the committer's thread, before it does the work itself


class RoomMade(StorageFailed):
    """An exclusive section ran out of memory or disk and changed nothing. With more now, it may be tried again."""


class Committer:
    """Makes the changes to the live state durable in the order in which they were made.

    `lock` is the engine's lock, and guards all live state. `writer` gives DuckDB's writing connection, and is taken
    before `lock` by whoever needs both. A commit enters the log only if all before it are in the log or the tables,
    so what is durable is always a prefix of the history. Nobody is shown a change before it is in one of the two,
    so a new owner carries on the very history that was seen.
    """

    def __init__(self, database: Database, folding: Folding, backlog_limit: int) -> None:
        self.lock = EngineLock()
        self.writer = WriterLock(self.lock)
        self.fault: str | None = None  # why commits are failing
        self.version = 0  # grows with every change that is recorded
        self._database, self._folding, self._backlog_limit = database, folding, backlog_limit
        self._log = Log(database.path)
        self._log_is_named = False  # the store holds the log's id
        self._syncing = threading.Lock()
        # Commit numbers. Each says how far something has come.
        self._in_tables = tables.last_commit(database.writer)
        self._written = self._in_tables  # to the log or the tables
        self._synced = 0
        self.shown = 0  # it holds the last change that a reader could tell
        self._pending = Pending(self._in_tables + 1)
        self._sealed: list[Commit] = []  # not yet in the tables
        self._backlog = 0  # the bytes of those that no transaction is writing
        self._in_doubt = False  # a transaction failed in a way that may have left it committed
        self._exclusive = False
        self._fetches: set[threading.Event] = set()
        self._restore: Callable[[], None] | None = None  # set while the live state cannot be read again
        kept = tables.counter(database.writer, schema.KEPT_NUMBER) or 0
        self._entry_numbers = itertools.count(max(catalog.highest_number(database.writer), kept) + 1)
        self._pace = Pace(self._work_or_wait)
        self._pace.start()

    # These need the lock.

    @property
    def pending(self) -> Pending:
        """The next commit, to add something to."""
        assert self.lock.is_mine
        pending = self._pending
        if not pending.used:
            pending.used = True
            self._pace.changed()
        return pending

    def record(self, change: Change, nbytes: int = 0) -> None:
        """The live state has changed in this way. `nbytes` is the size of its text and arrays."""
        pending = self.pending
        pending.add(change, nbytes)
        self.version += 1
        self.shown = pending.number

    def expect(self, holder: Deferred, *, shows: bool = True) -> None:
        """It has changes for the next commit. Unless they `show`, no reply waits for them."""
        pending = self.pending
        pending.deferred[holder] = None
        if shows:
            self.shown = pending.number

    def write_ahead(self) -> bool:
        """Log what a reader could tell, if that needs no wait. Returns whether all of it now outlives a kill."""
        if self.shown > self._written and self._log_is_next():
            self._seal()
        return self.shown <= self._written

    def next_number(self) -> int:
        """For a new entry of one of the numbered tables."""
        return next(self._entry_numbers)

    def number_after(self, highest: int) -> None:
        """The numbered tables have been given entries up to this one."""
        self._entry_numbers = itertools.count(max(self.next_number(), highest + 1))

    def unwritten(self) -> Iterator[Change]:
        """The changes that the tables may still lack, oldest first."""
        return itertools.chain(*(commit.changes for commit in self._sealed), self._pending.changes)

    def read(self, work: Callable[[Cursor], T]) -> T:
        """Read the tables as they are, keeping the lock."""
        self._check_readable()
        return work(self._database.writer) if self._exclusive else self._database.read(work)

    async def fetch(self, work: Callable[[Cursor], T]) -> T:
        """The same while others use the engine. No row that is live now leaves the tables meanwhile."""
        if self._exclusive or self._restore:
            return self.read(work)
        self._fetches.add(done := threading.Event())

        def read() -> T:
            try:
                return self._database.read(work)
            finally:
                done.set()

        try:
            return await unlocked(read)
        finally:
            self._fetches.discard(done)

    def spill(self, *, always: bool = False) -> None:
        """Inside `exclusive`, move a large backlog into the open transaction."""
        if always or self._pending.nbytes > self._backlog_limit // 2:
            commit = self._pending.seal()
            self._pending = Pending(commit.number)
            tables.write_changes(self._database.writer, commit.changes)
            self._folding.note(commit.nbytes, commit.freed_bytes)

    # These are called without the lock.

    @property
    def latest(self) -> int:
        """The commit that holds, or will hold, every change so far."""
        pending = self._pending
        return pending.number - (not pending.used)

    @property
    def in_tables(self) -> int:
        return self._in_tables

    @property
    def durable(self) -> int:
        return max(self._synced, self._in_tables)

    def _up_to(self, number: int | None) -> int:
        """A failed exclusive section uses up no number, so the one that it promised may be empty."""
        return self.latest if number is None else min(number, self.latest)

    def commit(self, number: int | None = None, *, sync: bool = True) -> None:
        """Return once the commits up to this one, or all, are durable.

        Without `sync` they need only outlive this process, and a power cut may still take them.
        """
        self._check_readable()
        target = self._up_to(number)
        while self.durable < target:
            if self._write_to_log(target) and (not sync or self._sync_log(target)):
                return
            with self.writer.held(unless=lambda: self.durable >= target or self._log_is_open()) as mine:
                if mine:
                    self._write_to_tables()

    def await_written(self, number: int) -> None:
        """Before a reply that could show the commits up to this one. Reads go on while nothing can be written."""
        if self._written >= number:
            return
        with self.lock:
            self.write_ahead()
        if self._written < number and not self.fault:
            with suppress(StorageFailed):  # the reply carries the fault
                self.commit(number, sync=False)

    def update_tables(self, number: int | None = None) -> None:
        """Return once the tables hold the commits up to this one, or all."""
        self._check_readable()
        target = self._up_to(number)
        if self._in_tables < target:
            with self.writer.held(unless=lambda: self._in_tables >= target) as mine:
                if mine:
                    self._write_to_tables()

    @contextmanager
    def acknowledged(self, number: int | None = None, *, live: bool = False) -> Iterator[list[Change]]:
        """For a read that must see every durable commit, and if possible all up to `number`.

        One whose answer is matched with the `live` state must see those that are not durable too.

        It gives the changes that the tables lack, which is none unless they cannot be written, as on a full disk.
        The reader then applies those in a transaction that it rolls back, and meanwhile nothing else writes.
        """
        try:
            if not self.fault:
                self.update_tables(self.durable if number is None else number)
        except StorageFailed:
            pass
        if not self.fault or (self._synced <= self._in_tables and not live):
            yield []
            return
        self._check_readable()
        with self.writer.held():
            self._database.recover()
            with self.lock:
                if live and self._pending.used:
                    self._seal()
                commits = [commit for commit in self._sealed if live or commit.number <= self._synced]
            held = tables.last_commit(self._database.writer)
            yield [change for commit in commits if commit.number > held for change in commit.changes]

    def read_acknowledged(self, work: Callable[[Cursor], T], number: int | None = None) -> T:
        def with_missing(cursor: Cursor) -> T:
            cursor.execute("BEGIN")
            try:
                tables.write_changes(cursor, missing)
                return work(cursor)
            finally:
                cursor.roll_back()

        with self.acknowledged(number) as missing:
            return self._database.read(with_missing if missing else work)

    def verify_place(self) -> None:
        """Raise unless the files that hold the commits are still at the store's path."""
        try:
            self._database.placement.verify()
            if self._log.displaced:
                self._log.ready = False
                raise self._database.placement.lost(self._log.path)
        except Displaced as error:
            self.fault = str(error)
            self._pace.wake()
            raise

    @property
    def is_behind(self) -> bool:
        """Whether writers should wait for the tables."""
        return self._backlog + self._pending.nbytes > self._backlog_limit or self._restore is not None

    def keep_pace(self) -> None:
        """Wait until a transaction has taken the backlog on. The next one then fills while that is being written."""
        self._pace.wake()
        self.writer.wait_until(lambda: not self.is_behind or self.fault or self._restore, _PACE_SECONDS)
        if self.is_behind:
            self.update_tables()

    @contextmanager
    def quiet(self) -> Iterator[None]:
        """Hold the lock and the writer, with the tables equal to the live state."""
        self.update_tables()  # most of the backlog goes while samplers still run
        with self.writer.held(), self.lock:
            self.verify_place()
            for fetch in self._fetches:
                fetch.wait()
            self._write_all()
            yield

    @contextmanager
    def exclusive(self, restore: Callable[[], None]) -> Iterator[Cursor]:
        """Change the tables and the live state in one transaction, which bypasses the log.

        On failure, `restore` is called to read the live state from the tables again.
        """
        if not self._database.keeps_changes:
            raise AccessDenied(f"{self._database.path} cannot be written.")
        with self.quiet():
            self._exclusive = True
            try:
                self._name_log()
                with self._database.transaction() as cursor:
                    yield cursor
                    self.record(CounterSet(schema.LAST_COMMIT, self._pending.number))
                    self.spill(always=True)
                self._go_on_from(self._pending.number)
            except BaseException as error:
                self._exclusive = False
                in_doubt = self._database.broken
                made_room = self._database.relieve(error) and not in_doubt
                self._read_again(restore)
                if isinstance(error, duckdb.Error | OSError) and not isinstance(error, Error):
                    outcome = "The change is whole or absent" if in_doubt else "Nothing was changed"
                    raise (RoomMade if made_room else StorageFailed)(f"{outcome}: {self._cause(error)}") from error
                raise
            finally:
                self._exclusive = False
                self.version += 1
        self._pace.wake()  # a checkpoint may be due

    def drop_log(self) -> None:
        """Leave the file whole without a log. It needs the writer and the lock. The next commit makes a new one."""
        self._log.ready = False
        self._write_all()
        if self._log_is_named:
            self._log_is_named = self._log.ready = False  # if this fails, the next commit names it again
            try:
                self._write_counter(CounterDropped(schema.LOG_ID))
            except duckdb.Error as error:
                raise self._failed(error) from error
        self._log.close(remove=True)

    def close(self) -> None:
        """Write everything to the tables and remove the log. If that fails, it raises and the log stays."""
        self.stop()
        try:
            with self.writer.held():
                if not self._database.placement.file_is_displaced():
                    self._mend_files()
                with self.lock:
                    self.drop_log()
        except BaseException:
            if self._database.placement.file_is_displaced() and not self._log.displaced:
                with suppress(OSError):
                    store_file.set_aside(self._log.path)
            self._log.close(remove=False)
            raise

    def stop(self) -> None:
        self._pace.stop()

    # The log

    def _name_log(self) -> None:
        """Before the first change, have the file itself say that it has a log, so that it is never opened without.

        It needs the writer.
        """
        database = self._database
        if self._log_is_named or self._pace.is_stopping or not database.keeps_changes:
            return
        self._log.prepare(self._in_tables)
        self._log.ready = False
        self._write_counter(CounterSet(schema.LOG_ID, self._log.id))
        database.checkpoint()
        self._log_is_named = self._log.ready = True

    def _write_counter(self, change: CounterSet | CounterDropped) -> None:
        with self._database.transaction() as cursor:
            tables.write_changes(cursor, [change])

    def _log_is_next(self) -> bool:
        """Whether the pending commit may enter the log."""
        return self._log.ready and self._written == self._pending.number - 1

    def _log_is_open(self) -> bool:
        """Whether it can be acknowledged from there, too."""
        return self._log_is_next() and not self.fault

    def _write_to_log(self, target: int) -> bool:
        with self.lock:
            if self._written < target and self._log_is_open():
                self._seal()
            return self._written >= target and not self.fault

    def _seal(self) -> None:
        """End the pending commit, and write it to the log if that will take it. It needs the lock."""
        may_log = self._log_is_next()
        commit = self._pending.seal()
        self._sealed.append(commit)
        self._pending = Pending(commit.number + 1)
        if may_log and commit.nbytes <= _LARGEST_LOGGED_BYTES and self._log.append(commit, self.durable):
            self._written = commit.number
        self._backlog += commit.nbytes
        if self._backlog > self._backlog_limit // 4:
            self._pace.wake()

    def _sync_log(self, target: int) -> bool:
        """One sync serves all who have written by the time it starts."""
        with self._syncing:
            if self.durable < target and self._log.sync(written := self._written):
                self.verify_place()
                self._synced = written
            return self.durable >= target

    # The tables. These need the writer.

    def _seal_all(self) -> list[Commit]:
        """It needs the lock too."""
        if self._pending.used:
            self._seal()
        self._pace.caught_up()
        self._backlog = 0
        return list(self._sealed)

    def _write_all(self) -> None:
        """It needs the lock too."""
        if commits := self._seal_all():
            self._transact(commits)
            self._finish(commits)

    def _write_to_tables(self) -> None:
        with self.lock:
            commits = self._seal_all()
            fetches = list(self._fetches) if any(commit.freed_bytes for commit in commits) else []
        self.writer.announce()
        for fetch in fetches:
            fetch.wait()
        if commits:
            self._transact(commits)
            with self.lock:
                self._finish(commits)
        if self._log_is_named and not self._log.ready and self._written == self._in_tables:
            with suppress(OSError):  # commits go to the tables meanwhile, and a full disk is reported from there
                self._log.prepare(self._in_tables)
        self.writer.announce()
        self._folding.run_if_due()

    def _transact(self, commits: list[Commit]) -> None:
        database = self._database
        if not database.writable:  # the changes are notes on dead workers, and can wait
            return
        for attempt in range(TRIES):
            try:
                self.verify_place()
                self._name_log()
                with database.transaction() as cursor:
                    held = tables.last_commit(cursor) if self._in_doubt else 0
                    if lacking := [commit for commit in commits if commit.number > held]:
                        tables.write_commits(cursor, lacking)
                self._in_doubt = False
                return
            except Exception as error:
                self._in_doubt |= database.broken or isinstance(error, Displaced)
                if attempt + 1 == TRIES or not database.relieve(error, attempt):
                    raise self._failed(error) from error

    def _finish(self, commits: list[Commit]) -> None:
        """It needs the lock too."""
        self._folding.note(sum(c.nbytes for c in commits), sum(c.freed_bytes for c in commits))
        del self._sealed[: len(commits)]
        self._in_tables = commits[-1].number
        self._written = max(self._written, self._in_tables)
        self._log.release(self._in_tables)
        self.fault = None

    def _go_on_from(self, number: int) -> None:
        """After an exclusive section, which leaves the tables with every commit, this being the last."""
        self._pending = Pending(number + 1)
        self._in_tables = self._written = self.shown = number
        self._log.release(number)

    # Faults

    def _failed(self, error: Exception) -> StorageFailed:
        failure = error if isinstance(error, Displaced) else StorageFailed(
            f"A commit failed: {self._cause(error)} Earlier commits are whole. Accepted writes are "
            "held in memory, and commit by themselves once the cause is gone."
        )  # fmt: skip
        self.fault, self._backlog = str(failure), sum(commit.nbytes for commit in list(self._sealed))
        self._pace.wake()
        return failure

    def _cause(self, error: BaseException) -> str:
        if store_file.is_disk_full(error):
            return f"the disk that holds {self._database.path} is full. Free some space. ({error})"
        return f"{self._database.path} could not be written. ({type(error).__name__}: {error})"

    def _check_readable(self) -> None:
        if self._restore:
            raise StorageFailed(self.fault)

    def _read_again(self, restore: Callable[[], None]) -> None:
        """Bring the live state back to the tables'. If they cannot be read, all work is refused until they can."""
        self._pending = Pending(self._pending.number)
        self._restore = fault = None
        for step in (self._database.recover, lambda: self._go_on_from(self.read(tables.last_commit)), restore):
            try:
                step()
            except Error as error:
                self._restore = restore
                self.fault = fault = fault or str(error)
        self.fault = fault

    def _mend_files(self) -> None:
        """What a deleted log held is still in memory, so it can be written again. It needs the writer."""
        self._database.recover()
        if self._database.placement.wal_is_missing():
            self._database.checkpoint()
        if self._log.displaced and not self._log.path.exists():
            self._log.close(remove=False)

    # The background thread

    def _work_or_wait(self) -> None:
        delay = self._pace.due_in(is_syncing=self._synced > self._in_tables)
        if self._restore:
            with self.writer.held(), self.lock:
                self._read_again(self._restore)
            time.sleep(TABLES_DELAY)
        elif self.fault:
            with self.writer.held():
                self._mend_files()
                with self.lock:
                    self.pending  # noqa: B018  (even an empty commit shows whether the fault has passed)
                self._write_to_tables()
        elif delay is not None and (delay <= 0 or self._backlog > self._backlog_limit // 4 or self.is_behind):
            with self.writer.held():
                self._write_to_tables()
        elif self._database.broken or self._folding.due():
            with self.writer.held():
                self._database.recover()
                self._folding.run_if_due()
            self._pace.wait(TABLES_DELAY)
        elif not self._pace.is_stopping:
            if self._pace.is_idle:
                self._log.shrink()
            if self._database.has_borrowed:
                with self.writer.held():  # never from under a transaction
                    self._database.return_memory()
            self._pace.wait(delay)
