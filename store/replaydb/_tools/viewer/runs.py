"""The stores that are being looked at, and the pace that keeps looking from slowing a live one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import NamedTuple, cast

from replaydb import NotFound
from replaydb._store.runs import Place, state_of_store
from replaydb._tools.report.monitor import Rates
from replaydb._tools.report.subject import Held
from replaydb._tools.viewer.columns import ViewColumn
from replaydb.dbapi import Connection

_SHARE = 1 / 40  # of a live run's time, at most, is spent on drawing its pages
_SAVED_SECONDS = 2.0  # of drawing that may be saved up, so that a reader seldom waits


class Throttle:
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


class Inventory(NamedTuple):
    """What a store held at one moment."""

    collections: dict[str, Held]
    columns: dict[str, list[ViewColumn]]  # of the views that have been described since


class Run:
    def __init__(self, name: str, place: Place, connection: Connection) -> None:
        self.name, self._place, self.connection = name, place, connection
        self._contents, self._read_state, self._rates = Inventory({}, {}), "", Rates()
        self._lock = threading.Lock()

    @property
    def state(self) -> str:
        """It is "live" while a process has the store, and otherwise differs once the store has been written to."""
        return "live" if self.is_live else str(state_of_store(cast(Path, self._place)))

    @property
    def is_live(self) -> bool:
        return self.connection._is_live(self.connection.runs[0])

    @property
    def location(self) -> str:
        return str(self._place) if isinstance(self._place, Path) else self._place.address.location

    def read(self) -> Inventory:
        """A live store is asked each time, since any collection or field may have come or gone."""
        with self._lock:
            if (state := self.state) == "live" or state != self._read_state:
                (found,) = self.connection._contents().values()
                self._contents, self._read_state = Inventory({held[0].name: held for held in found}, {}), state
                self._rates.note((stats for stats, _ in found), monotonic())
            return self._contents

    def rate(self, name: str) -> float | None:
        """New rows or results a second, once a live run has been watched for a moment."""
        with self._lock:
            return self._rates.of(name)[0] if self._read_state == "live" and self._rates.seconds >= 0.5 else None


class WatchedRuns:
    """They share one pace, since they may share a machine."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.pace = connection, Throttle()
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
