"""Readings of a running store, paced so that taking them does not slow the run."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep
from typing import NamedTuple

import replaydb
from replaydb import Stats, Store
from replaydb._kernel import protocol as p
from replaydb._tools.report.subject import Querier, Subject, version_label

EVALUATED_KINDS = ("search", "study")  # their totals count evaluations, and include the best score
RUNNING = """(SELECT collection, worker, started, action_str FROM meta.attempts WHERE status = 'running'
    UNION ALL SELECT collection, worker, started, params::VARCHAR FROM meta.trials WHERE state = 'RUNNING')"""

_MOST_JOBS = 8
_MOST_DESCRIBED = 20  # collections at each reading
_RATE_SECONDS = 10.0
_REST = 40  # after each kind of reading, leave the owner alone for this many times as long as it took


@dataclass(frozen=True)
class Activity:
    stats: Stats
    per_second: float  # evaluations for a search, and otherwise rows
    evicted_per_second: float
    best: float | None  # for episodes, the best return
    version: str  # of a search, which its totals are of


@dataclass(frozen=True)
class RunningJob:
    collection: str
    worker: str
    seconds: float
    action_str: str | None


@dataclass(frozen=True)
class Observation:
    collections: list[Activity]
    jobs: list[RunningJob]  # those that had run longest when they were last read
    jobs_age: float  # how many seconds ago that was


class _Details(NamedTuple):
    """What the totals do not say, and the totals at which it was read."""

    stats: Stats | None = None
    best: float | None = None
    version: str = ""


def added(stats: Stats) -> int:
    return stats.evaluated if stats.kind in EVALUATED_KINDS else stats.rows + stats.evicted + stats.staged


class Rates:
    """How fast collections have grown over the last few seconds."""

    def __init__(self) -> None:
        self._totals: deque[tuple[float, dict[str, tuple[int, int]]]] = deque()

    def note(self, everything: Iterable[Stats], now: float) -> None:
        self._totals.append((now, {stats.name: (added(stats), stats.evicted) for stats in everything}))
        while len(self._totals) > 2 and now - self._totals[1][0] >= _RATE_SECONDS:
            self._totals.popleft()

    @property
    def seconds(self) -> float:
        return self._totals[-1][0] - self._totals[0][0]

    def of(self, name: str) -> tuple[float, float]:
        """What was added and what was evicted in a second."""
        before, after = (self._totals[n][1].get(name, (0, 0)) for n in (0, -1))
        new, evicted = (max(0, b - a) / (self.seconds or 1) for a, b in zip(before, after, strict=True))
        return new, evicted


class Monitor:
    """Totals come from the owner's memory. SQL, which makes it commit, runs only for what has changed."""

    def __init__(self, db: Store) -> None:
        self._db = db
        self._rates, self._is_warm = Rates(), False  # the first reading is slower than the others
        self._details: dict[str, _Details] = {}
        self._jobs: list[RunningJob] = []
        self._jobs_read = self._next_query = self._next_totals = 0.0

    def readings(self, interval: float) -> Iterator[Observation]:
        """One now, with no rates yet, and then one every `interval` seconds, or less often if they are costly."""
        while True:
            yield self.read()
            sleep(max(interval, min(self._next_totals - monotonic(), 30)))

    def read(self) -> Observation:
        started = monotonic()
        everything, now = self._db.stats(), monotonic()
        self._next_totals = now + _REST * (now - started) * self._is_warm
        self._rates.note(everything, now)
        running = any(stats.running for stats in everything)
        if now >= self._next_query:
            with suppress(replaydb.QueryFailed, replaydb.Timeout, replaydb.NotFound):  # writers win, and may drop
                self._query(everything, running)
            self._next_query = now + min(_REST * (monotonic() - now), 60 if self._is_warm else 1)
        self._is_warm = True
        activities = list(map(self._activity, everything))
        return Observation(activities, self._jobs if running else [], max(0.0, now - self._jobs_read))

    def _activity(self, stats: Stats) -> Activity:
        _, best, version = self._details.get(stats.name, _Details())
        best = stats.best if stats.kind in EVALUATED_KINDS else best
        return Activity(stats, *self._rates.of(stats.name), best, version)

    def _query(self, everything: list[Stats], running: bool) -> None:
        self._jobs, self._jobs_read = [], monotonic()
        if running:
            rows = Querier(self._db).rows(
                f"""SELECT collection, coalesce(worker, ''), coalesce(epoch(now()) - epoch(started), 0),
                left(action_str, 1024) FROM {RUNNING} ORDER BY started LIMIT {_MOST_JOBS}"""
            )
            self._jobs = [RunningJob(*row) for row in rows]
        changed = [s for s in everything if s.kind != "study" and self._details.get(s.name, _Details()).stats != s]
        changed.sort(key=lambda stats: (stats.name in self._details, stats.kind == "search"))
        for stats in changed[:_MOST_DESCRIBED]:
            subject = Subject(self._db, stats, self._db._connection.call(p.Open(stats.name)))
            best = None if stats.kind == "search" else _best_of(subject)
            self._details[stats.name] = _Details(stats, best, version_label(subject.settings))


def _best_of(subject: Subject) -> float | None:
    if subject.kind == "episodes":
        query = """SELECT max("return") FROM meta.episodes
            WHERE collection = $name AND status IN ('terminated', 'truncated') AND NOT isnan("return")"""
    elif subject.score:
        query = f"SELECT {subject.settings.goal}({subject.column(subject.score.path)})::DOUBLE FROM {subject.view} v"
    else:
        return None
    best: float | None = subject.rows(query)[0][0]
    return best
