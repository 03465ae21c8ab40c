"""Reading stores that belong to others, whatever state each is in, without changing any or being in its way.

An open store is asked through its owner. A closed one is attached where it lies, with no lock, and read again if a run
starts on it meanwhile. Any other is read through a private copy. Between two readings nothing at all is held.
"""

from __future__ import annotations

import glob
import math
import os
import re
import shutil
import tempfile
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from msgspec.structs import replace

from replaydb._client.sql import Caller, batches_of, pages_of
from replaydb._core.errors import BadFile, Busy, Closed, ConnectionFailed, Error, FileMissing, QueryFailed
from replaydb._kernel import protocol as p
from replaydb._kernel.analysis import snapshot
from replaydb._kernel.analysis.union import CannotNarrow, Union
from replaydb._kernel.analysis.workbench import HeldElsewhere, Workbench
from replaydb._kernel.protocol.base import new_token
from replaydb._kernel.query import queries
from replaydb._kernel.storage import store_file
from replaydb._transport import process_hooks
from replaydb._transport.address import resolved
from replaydb._transport.election import Seat
from replaydb._transport.guest import Guest
from replaydb._transport.interface import Connection
from replaydb._transport.link import LinkDown
from replaydb._transport.shield import shielded, start_thread

T = TypeVar("T")
Contents = list[tuple[p.Stats, p.Description]]
Place = Path | Connection  # of an open `Store`

_WATCH_SECONDS = 0.03
_STOP_SECONDS = 1.0
_HELD_RESULT_BYTES = 2**24  # more waits on the disk
_LOG_ENDINGS = [log.name[1:] for log in store_file.logs_of(Path("x"))]
_MOST_COPIES = 8  # of a store that is written to during each


class _Changed(Error):
    """A store was opened, closed or altered while it was read, so it must be read again."""


class Glob:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._start = pattern, os.getcwd()

    def files(self) -> list[Path]:
        names = glob.glob(os.path.expanduser(self._pattern), root_dir=self._start, recursive=True)
        found = (os.path.join(self._start, name) for name in sorted(names, key=_in_natural_order))
        if not (files := [resolved(file) for file in found if not os.path.isdir(file)]):
            raise FileMissing(f"No file matches {self}. Check the pattern, and the folder that it starts from.")
        return files

    def __str__(self) -> str:
        return self._pattern


def _in_natural_order(name: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]


def source_of(given: str | os.PathLike[str]) -> Path | Glob:
    """The name of a file that exists is never taken for a glob."""
    text = os.fsdecode(given) if isinstance(given, str | os.PathLike) else ""
    if glob.has_magic(text) and "://" not in text and not os.path.exists(os.path.expanduser(text)):
        return Glob(text)
    if not os.path.isfile(path := resolved(given)):
        store_file.check_before_opening(path, readonly=True, create=False)
    return path


def labelled(sources: Iterable[Place | Glob]) -> dict[str, Place]:
    """Each store once, by its stem or as much of its path as tells it from the others. Their logs are left out."""
    places = [place for each in sources for place in (each.files() if isinstance(each, Glob) else [each])]
    distinct = {str(at) if isinstance(at, Path) else at.address.location: at for at in places}
    for log in [f"{at}{ending}" for at in distinct for ending in _LOG_ENDINGS]:
        distinct.pop(log, None)
    choices = {location: _labels_of(location) for location in distinct}
    users = Counter(label for each in choices.values() for label in set(each))
    return {next((c for c in choices[at] if users[c] == 1), at): place for at, place in distinct.items()}


def _labels_of(location: str) -> list[str]:
    if "://" in location:
        return [location.partition("://")[2]]
    *folders, name = Path(location).parts[1:]
    depths = range(len(folders), -1, -1)
    return ["/".join([*folders[n:], last]) for last in (os.path.splitext(name)[0], name) for n in depths]


class StoreReader:
    """Threads may share it. It keeps only the copies, each for as long as its store stays as it is."""

    def __init__(self, memory_limit: int, within: Path | None = None) -> None:
        self.memory_limit = memory_limit
        self.folder = Path(tempfile.mkdtemp(prefix="replaydb-", dir=within)).resolve()
        self.copies: dict[Path, _Copy] = {}
        self.close = weakref.finalize(self, _remove, self.folder, os.getpid())

    def query(self, place: Place, query: p.Query) -> Any:
        """A pyarrow.RecordBatchReader of a query on one store."""
        return _Reading(self, {"": place}, query).perform(_Reading.query_one)

    def query_all(self, places: dict[str, Place], query: p.Query) -> Any:
        return _Reading(self, places, query).perform(_Reading.query_all)

    def contents(self, places: dict[str, Place], timeout: float) -> dict[str, Contents]:
        """The totals and the description of each collection of each store."""
        return _Reading(self, places, p.Query(new_token(), "", None, {}, timeout)).perform(_Reading.contents)

    def private_copies(self, places: dict[str, Place]) -> dict[str, Path]:
        """Of each store's file as it is now, closed and of the current format. They last until `close`."""
        return _Reading(self, places, p.Query(new_token(), "", None, {}, math.inf)).perform(_Reading.private_copies)


def _remove(folder: Path, maker: int) -> None:
    if os.getpid() == maker:  # and not a forked child
        shutil.rmtree(folder, ignore_errors=True)


class _Copy:
    """Its folder goes once nothing uses it."""

    def __init__(self, reader: StoreReader, path: Path) -> None:
        self._state = state_of_store(path)
        self.file = Path(tempfile.mkdtemp(dir=reader.folder)) / path.name
        weakref.finalize(self, _remove, self.file.parent, os.getpid())

    def is_of(self, path: Path) -> bool:
        """Whether the store is still as it was when the copy was begun."""
        return self._state == state_of_store(path)


def state_of_store(path: Path) -> list[tuple[int, int, int]]:
    return _state_of(path, *store_file.logs_of(path))


def _state_of(*files: Path) -> list[tuple[int, int, int]]:
    """It differs once any of them has been written to or replaced."""
    state = []
    for file in files:
        with suppress(OSError):
            found = os.stat(file)
            state.append((found.st_ino, found.st_size, found.st_mtime_ns))
    return state


class _Run:
    def __init__(self, label: str, place: Place) -> None:
        self.label, self.place = label, place
        self.needs_copy = self.live = False  # it is live if its holder cannot be asked
        self.copy: _Copy | None = None
        self.copies_spoilt = 0
        self.alias = ""

    @cached_property
    def seat(self) -> Seat:
        return Seat(cast("Path", self.place))


class _OnFiles(Protocol):
    def __call__(self, group: list[_Run], verify: Callable[[], None], *, last: bool) -> None:
        """The runs are attached. What it has read of them counts only once `verify` has passed."""


class _Reading:
    """One query, from its start to its spooled result. One thread does the work, and another watches over it."""

    def __init__(self, reader: StoreReader, places: dict[str, Place], query: p.Query) -> None:
        reader.folder.mkdir(mode=0o700, exist_ok=True)  # a notebook may outlast a cleaning of /tmp
        self._reader, self._query = reader, query
        self._places = places
        self._deadline = time.monotonic() + query.timeout
        self._stopped: Error | None = None
        self._watched: list[Callable[[], bool]] = []  # each says whether an attached file must be let go of
        self._asking: tuple[Caller, str] | None = None  # an owner, and the token of the query that it is running
        self._bench: Workbench | None = None
        self._cleanup = ExitStack()

    def perform(self, work: Callable[[_Reading], T]) -> T:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_WATCH_SECONDS):
                self._watch()

        def run() -> T:
            try:
                with self._cleanup:
                    start_thread(watch, "replaydb-watch")
                    return work(self)
            except Error as error:
                raise self._stopped or error from None
            finally:
                done.set()

        def give_up(_: float) -> None:
            is_late = time.monotonic() > self._deadline + _STOP_SECONDS
            if self._stopped and is_late:  # the recovery of a copy cannot be stopped
                raise self._stopped

        try:
            return shielded(run, on_silence=give_up)
        finally:
            self._stopped = self._stopped or QueryFailed(queries.CANCELLED)
            done.wait(_STOP_SECONDS)  # after Ctrl-C the program may end next, which DuckDB must not meet at work

    def _watch(self) -> None:
        bench, asking = self._bench, self._asking
        if not self._stopped and time.monotonic() > self._deadline:
            self._stopped = queries.took_too_long(self._query.timeout)
        if bench and not self._stopped:
            given = self._query.spill_limit
            limit = queries.spill_limit_for(bench.input_bytes) if given is None else given
            if bench.spilled_bytes() > limit:
                self._stopped = queries.spilled_too_much(limit)
        if bench and (self._stopped or any(changed() for changed in self._watched)):
            bench.cancel(self._stopped or _Changed())
        if asking and self._stopped:
            with suppress(Error, LinkDown):
                asking[0].call(p.Cancel(asking[1]))

    def _proceed(self) -> None:
        if self._stopped:
            raise self._stopped

    @property
    def bench(self) -> Workbench:
        if self._bench is None:
            scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(dir=self._reader.folder))
            files = [place for place in self._places.values() if isinstance(place, Path)]
            bench = Workbench(self._reader.folder, Path(scratch), files, self._reader.memory_limit)
            self._bench = self._cleanup.enter_context(closing(bench))
        return self._bench

    # The kinds of reading

    def query_one(self) -> Any:
        results = []

        def on_owner(run: _Run, owner: Caller) -> None:
            results.append(self._ask(owner, self._query))

        def on_files(group: list[_Run], verify: Callable[[], None], *, last: bool) -> None:
            results.append(self._spooled(self.bench.run(self._query, live=group[0].live)))
            verify()

        self._visit(on_owner, on_files, alone=True)
        return batches_of(results[-1])

    def query_all(self) -> Any:
        try:
            return self._query_union(union := Union(self.bench, self._query, narrow=True))
        except CannotNarrow:
            union.discard()
            return self._query_union(Union(self.bench, self._query, narrow=False))

    def _query_union(self, union: Union) -> Any:
        """The last few files are read in place. What the query needs of the others is fetched first."""
        results: list[Iterator[bytes]] = []
        may_stay = not union.needs.reads_catalog  # or it would list the files' own views

        def on_owner(run: _Run, owner: Caller) -> None:
            def ask(sql: str, params: Any) -> Iterator[bytes]:
                return self._ask(owner, replace(self._query, sql=sql, params=params, tables={}))

            if (pieces := union.from_owner(run.label, ask)) is None:
                raise _Changed
            union.pieces += pieces

        def on_files(group: list[_Run], verify: Callable[[], None], *, last: bool) -> None:
            nonlocal may_stay
            in_place, may_stay = last and may_stay, may_stay and not last  # once, so that no run can starve the query
            pieces = union.from_files({r.alias: r.label for r in group if r.live}, in_place=False, live=True)
            pieces += union.from_files({r.alias: r.label for r in group if not r.live}, in_place=in_place)
            if in_place:
                union.create_views(pieces)
                result = self._spooled(self.bench.run(self._query, live=False))
            verify()
            results.append(result) if in_place else union.pieces.extend(pieces)

        self._visit(on_owner, on_files)
        if not results:
            union.create_views()
            results.append(self._spooled(self.bench.run(self._query, live=False)))
        return batches_of(results[0])

    def contents(self) -> dict[str, Contents]:
        found: dict[str, Contents] = {label: [] for label in self._places}

        def on_owner(run: _Run, owner: Caller) -> None:
            found[run.label] = [(each, owner.call(p.Open(each.name))) for each in owner.call(p.Summarize()).collections]

        def on_files(group: list[_Run], verify: Callable[[], None], *, last: bool) -> None:
            found.update({run.label: self.bench.contents(run.alias, live=run.live) for run in group})
            verify()

        self._visit(on_owner, on_files)
        return found

    def private_copies(self) -> dict[str, Path]:
        files = {label: Path(tempfile.mkdtemp(dir=self._reader.folder)) / "copy.duckdb" for label in self._places}

        def on_owner(run: _Run, owner: Caller) -> None:
            files[run.label].unlink(missing_ok=True)
            owner.call(p.Backup(str(files[run.label])))

        for label, place in self._places.items():
            (run := _Run(label, place)).needs_copy = True
            while True:
                try:
                    self._asked(run, on_owner)
                    break
                except (_Changed, LinkDown):
                    self._proceed()
                    time.sleep(_WATCH_SECONDS)
            if run.copy:
                files[label] = run.copy.file.parent.rename(files[label]) / run.copy.file.name  # with any log
                self._reader.copies.pop(run.seat.path, None)
        return files

    # Reaching the stores

    def _visit(self, on_owner: Callable[[_Run, Caller], None], on_files: _OnFiles, *, alone: bool = False) -> None:
        """No file is attached while an owner is waited for or a copy is made."""
        pending = deque(_Run(label, place) for label, place in self._places.items())
        while pending:
            group: list[_Run] = []
            while pending and not (group and len(group) >= self.bench.files_at_once):
                self._proceed()
                try:
                    if not self._asked(run := pending.popleft(), on_owner):
                        group.append(run)
                except (_Changed, LinkDown):  # an owner is starting or ending
                    pending.append(run)
                    time.sleep(_WATCH_SECONDS)
            try:
                if group:
                    with self._attached(group, alone) as verify:
                        on_files(group, verify, last=not pending)
            except _Changed:
                pending.extendleft(reversed(group))

    def _asked(self, run: _Run, on_owner: Callable[[_Run, Caller], None]) -> bool:
        """Have the store's owner answer, or else find the file to attach."""
        if not isinstance(path := run.place, Path):
            on_owner(run, path)
            return True
        seat, mine = run.seat, process_hooks.sessions_at(str(path))
        for session in mine:
            with suppress(Error):  # this process sees its own writes
                session.push()
        role, pid = seat.holder()
        engine = next((session for session in mine if session.address.exclusive), None)
        if engine and pid == str(os.getpid()):
            try:
                on_owner(run, engine)
                return True
            except Error as error:
                if isinstance(error, Closed) or (error.args == (queries.CANCELLED,) and not self._stopped):
                    raise _Changed from None  # its program is closing it
                raise
        if role == "owner":
            guest = Guest(seat)
            try:
                on_owner(run, guest)
                return True
            except ConnectionFailed:  # it is of another release
                pass
            finally:
                guest.leave()
        run.live |= bool(role)
        if run.live or run.needs_copy or store_file.has_logs(path) or path in self._reader.copies:
            self._copy(run)
        return False

    def _copy(self, run: _Run) -> None:
        seat, path, copies = run.seat, run.seat.path, self._reader.copies
        if (kept := copies.get(path)) and kept.is_of(path) and kept.file.exists() and not run.live:
            run.copy = kept
            return
        run.copy = None
        if copies.pop(path, None) and not run.needs_copy:
            raise _Changed  # it may need none now
        copy, holder = _Copy(self._reader, path), seat.holder()

        def proceed() -> None:
            self._proceed()
            if seat.holder() != holder:
                raise _Changed

        try:
            with seat.visited():
                if holder[1] == str(os.getpid()):  # its engine is starting here, and a look would drop its lock
                    raise _Changed
                proceed()
                if not snapshot.copy(path, copy.file.parent, proceed):
                    raise BadFile
            snapshot.settle(copy.file, path, self._reader.memory_limit)
        except BadFile:
            if copy.is_of(path):
                raise
            if (spoilt := run.copies_spoilt + 1) == _MOST_COPIES:
                raise Busy(
                    f"{path} is held by a program that cannot be asked, and changes too fast to be copied. Open it "
                    "there without in_process=True, or serve it and give its address."
                ) from None
            run.copies_spoilt = spoilt
            raise _Changed from None
        run.copy = copy
        if not run.live:
            copies[path] = copy

    @contextmanager
    def _attached(self, group: list[_Run], alone: bool) -> Iterator[Callable[[], None]]:
        def verify() -> None:
            if any(changed() for changed in self._watched):
                raise _Changed

        bench = self.bench
        marks = bench.may_read_marks(self._query.sql)
        with ExitStack() as held:
            held.callback(self._watched.clear)
            try:
                for number, run in enumerate(group):
                    run.alias = store_file.ALIAS if alone else f"run_{number:02}"
                    self._attach(run, held, marks)
                if any(run.needs_copy and not run.copy for run in group):
                    raise _Changed
                yield verify
            except Error:
                verify()  # a file that is being written may seem damaged
                raise

    def _attach(self, run: _Run, held: ExitStack, marks: bool) -> None:
        seat, path = run.seat, run.seat.path
        if run.copy:
            held.enter_context(self.bench.attached(run.copy.file, run.alias))
            return
        held.enter_context(seat.visited())
        state = _state_of(path)
        self._watched.append(lambda: bool(seat.holder()[0]) or _state_of(path) != state)
        if seat.holder()[0] or store_file.has_logs(path):
            raise _Changed
        try:
            held.enter_context(self.bench.attached(path, run.alias))
        except HeldElsewhere:
            run.needs_copy = run.live = True
        else:
            run.needs_copy = not self.bench.is_up_to_date(path, run.alias, marks=marks)

    def _ask(self, owner: Caller, query: p.Query) -> Iterator[bytes]:
        """The whole result is taken at once, so that the owner may end."""
        query = replace(query, token=new_token(), timeout=max(0.0, self._deadline - time.monotonic()) + 1)
        self._asking = owner, query.token
        try:
            return self._spooled(pages_of(owner, query))
        finally:
            self._asking = None

    def _spooled(self, pages: Iterable[bytes]) -> Iterator[bytes]:
        file, sizes = tempfile.SpooledTemporaryFile(_HELD_RESULT_BYTES), list[int]()  # noqa: SIM115
        for page in pages:
            self._proceed()
            with queries.needing_room():
                sizes.append(file.write(page))
        file.seek(0)
        replay = (file.read(size) for size in sizes)
        weakref.finalize(replay, file.close)
        return replay
