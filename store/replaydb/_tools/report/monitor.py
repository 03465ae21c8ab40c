"""Readings of a running store, paced so that taking them does not slow the run."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep

import replaydb
from replaydb import Stats, Store
from replaydb._tools.report.subject import Querier, Subject

EVALUATED_KINDS = ("search", "study")  # their totals count evaluations, and include the best score

_MOST_JOBS = 8
_MOST_BUFFERS = 20
_RATE_SECONDS = 10.0
_REST = 40  # after each kind of reading, leave the owner alone for this many times as long as it took


@dataclass(frozen=True)
class Activity:
    stats: Stats
    per_second: float  # evaluations for a search, and otherwise rows
    evicted_per_second: float
    best: float | None  # for episodes, the best return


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


def added(stats: Stats) -> int:
    return stats.evaluated if stats.kind in EVALUATED_KINDS else stats.rows + stats.evicted + stats.staged


class Monitor:
    """Totals come from the owner's memory. SQL, which makes it commit, runs only for what has changed."""

    def __init__(self, db: Store) -> None:
        self._db = db
        self._history: deque[tuple[float, dict[str, tuple[int, int]]]] = deque()
        self._best: dict[str, tuple[Stats, float | None]] = {}  # with the totals at which it was read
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
        self._next_totals = now + _REST * (now - started) * bool(self._history)  # the first one warms up
        self._history.append((now, {stats.name: (added(stats), stats.evicted) for stats in everything}))
        while len(self._history) > 2 and now - self._history[1][0] >= _RATE_SECONDS:
            self._history.popleft()
        running = any(stats.running for stats in everything)
        if now >= self._next_query:
            with suppress(replaydb.QueryFailed, replaydb.Timeout, replaydb.NotFound):  # writers win, and may drop
                self._query(everything, running)
            self._next_query = now + min(_REST * (monotonic() - now), 60 if len(self._history) > 1 else 1)
        progress = [self._progress(stats, now) for stats in everything]
        return Observation(progress, self._jobs if running else [], max(0.0, now - self._jobs_read))

    def _progress(self, stats: Stats, now: float) -> Activity:
        then, totals = self._history[0]
        before, evicted = totals.get(stats.name, (0, 0))
        rates = [max(0, n) / (now - then or 1) for n in (added(stats) - before, stats.evicted - evicted)]
        best = stats.best if stats.kind in EVALUATED_KINDS else self._best.get(stats.name, (stats, None))[1]
        return Activity(stats, rates[0], rates[1], best)

    def _query(self, everything: list[Stats], running: bool) -> None:
        self._jobs, self._jobs_read = [], monotonic()
        if running:
            rows = Querier(self._db).rows(
                f"""SELECT collection, worker, epoch(now()) - epoch(started), action_str FROM (
                    SELECT collection, worker, started, action_str FROM meta.attempts WHERE status = 'running'
                    UNION ALL SELECT collection, coalesce(worker, ''), coalesce(started, now()), left(params, 1024)
                    FROM meta.trials WHERE state = 'RUNNING'
                ) ORDER BY started LIMIT {_MOST_JOBS}"""
            )
            self._jobs = [RunningJob(*row) for row in rows]
        changed = [s for s in everything if s.kind not in EVALUATED_KINDS and self._best.get(s.name, (None,))[0] != s]
        for stats in sorted(changed, key=lambda stats: stats.name in self._best)[:_MOST_BUFFERS]:
            self._best[stats.name] = (
                stats,
                _best_of(Subject(self._db, stats, self._db[stats.name]._encoder.description)),
            )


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
