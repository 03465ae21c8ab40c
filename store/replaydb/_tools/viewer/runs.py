"""The stores that are being looked at, and the pace that keeps looking from slowing a live one."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import cast

from replaydb import NotFound, Stats
from replaydb._kernel.protocol import Description
from replaydb._store.runs import Place
from replaydb._tools.report.monitor import added
from replaydb._tools.viewer.columns import Column
from replaydb.dbapi import Connection

_SHARE = 1 / 40  # of a live run's time, at most, is spent on drawing its pages
_SAVED_SECONDS = 2.0  # of drawing that may be saved up, so that a reader seldom waits
_RATE_SECONDS = 10.0


class Pace:
    """A bucket of seconds of work."""

    def __init__(self) -> None:
        self._saved, self._at = _SAVED_SECONDS, monotonic()
        self._lock = threading.Lock()

    def _now_saved(self, spent: float = 0) -> float:
        with self._lock:
            now = monotonic()
            self._saved, self._at = min(_SAVED_SECONDS, self._saved + (now - self._at) * _SHARE) - spent, now
            return self._saved

    def wait(self, *, following: bool) -> float:
        """The seconds until work may begin. Following a run leaves most of what is saved for the reader's clicks."""
        return max(0.0, _SAVED_SECONDS * 0.75 * following - self._now_saved()) / _SHARE

    @contextmanager
    def charging(self) -> Iterator[None]:
        started = monotonic()
        try:
            yield
        finally:
            self._now_saved(monotonic() - started)


class Run:
    def __init__(self, name: str, place: Place, connection: Connection) -> None:
        self.name, self._place, self.connection = name, place, connection
        self.described: dict[
            str, list[Column]
        ] = {}  # the columns of its views, for as long as its fields stay the same
        self._contents: dict[str, tuple[Stats, Description]] = {}
        self._read_at, self._read_state = 0.0, ""
        self._totals: deque[tuple[float, dict[str, int]]] = deque()
        self._lock = threading.Lock()

    @property
    def state(self) -> str:
        """It is "live" while a process has the store, and otherwise differs once the store has been written to."""
        if self.is_live:
            return "live"
        with suppress(OSError):  # which the next query explains
            found = cast(Path, self._place).stat()
            return f"{found.st_ino} {found.st_size} {found.st_mtime_ns}"
        return "missing"

    @property
    def is_live(self) -> bool:
        return self.connection.is_live(self.connection.runs[0])

    @property
    def location(self) -> str:
        return str(self._place) if isinstance(self._place, Path) else self._place.address.location

    def contents(self) -> dict[str, tuple[Stats, Description]]:
        with self._lock:
            state = self.state
            if state != self._read_state or (state == "live" and monotonic() - self._read_at > 0.5):
                (found,) = self.connection._contents().values()
                contents = {stats.name: (stats, description) for stats, description in found}
                # A view may also gain a column of the store's own, such as `_group`.
                is_old = monotonic() // _RATE_SECONDS != self._read_at // _RATE_SECONDS
                if is_old or [each for _, each in found] != [each for _, each in self._contents.values()]:
                    self.described = {}
                self._contents, self._read_at, self._read_state = contents, monotonic(), state
                self._totals.append((self._read_at, {stats.name: added(stats) for stats, _ in found}))
                while len(self._totals) > 2 and self._read_at - self._totals[1][0] >= _RATE_SECONDS:
                    self._totals.popleft()
            return self._contents

    def rate(self, name: str) -> float | None:
        """New rows or results a second, once a live run has been read twice."""
        (then, before), (now, after) = self._totals[0], self._totals[-1]
        if self._read_state != "live" or now == then:
            return None
        return max(0, after.get(name, 0) - before.get(name, 0)) / (now - then)


class Runs:
    """They share one pace, since they may share a machine."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.pace = connection, Pace()
        self._known: dict[object, Run] = {}

    def every(self) -> list[Run]:
        """A glob may match more as time goes on, and a run's name may then change."""
        places = self.connection._places().items()
        self._known = {key: self._known.get(key) or Run(*key, self.connection.run(key[0])) for key in places}
        return list(self._known.values())

    def named(self, name: str) -> Run:
        every = self.every()
        if found := [run for run in every if run.name == name or (not name and len(every) == 1)]:
            return found[0]
        raise NotFound(f"There is no run named {name!r} here. The first page lists the runs.")
