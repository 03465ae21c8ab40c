"""Uniform samples that cost one request for many batches."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.fields import Path, flatten, nest
from replaydb._handles.episodes.episode_set import Episodes
from replaydb._protocol import PROMISE_SECONDS, Promise, Stats

_NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_MOST_BATCHES = 64
_MOST_BYTES = 2**22
_MOST_RECENT = 1024  # also the fewest steps to draw ahead among, so that no recent one is ever evicted
_PLAIN_FETCHES = 256  # after an edit, since an editor waits for each promise that it breaks


def seed() -> int:
    return int(np.random.random() * 2**53)  # the algorithm's `seed` is in numpy's global state


class Unedited:
    """Tells whether any process has updated or deleted steps, at the cost of one request every 50 ms."""

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes
        self._stamp: int | None = None
        self._trusted_until = 0.0
        self._refusals = 0

    def holds(self) -> bool:
        """Whether what was fetched since it last said no may still be served. After a no, it says no for a while."""
        if (asked := time.monotonic()) < self._trusted_until:
            return True
        if self._refusals:
            self._refusals -= 1
            return False
        stamp = self._episodes._connection.call(Promise(self._episodes.name))
        if self._stamp not in (None, stamp):
            self._stamp, self._refusals = None, _PLAIN_FETCHES
            return False
        self._stamp, self._trusted_until = stamp, asked + PROMISE_SECONDS
        return True


class DrawnAhead:
    """For the only writer of an episode set, which therefore knows every change to it.

    Each draw is still uniform over the steps held now. It falls on a step added since the fetch with that
    step's own chance, and is otherwise the next fetched draw that has not been evicted. Fetches grow while
    nobody else is seen to write, and stop when someone is, or when steps are updated or deleted.
    """

    def __init__(self, episodes: Episodes, timeout: float | None) -> None:
        self._episodes, self._timeout = episodes, timeout
        self._stats: Stats | None = None  # as of the last fetch
        self._added = 0  # since then
        self._batches = 1
        self._oldest, self._evicted_before_oldest = NO_POSITIONS, 0
        self._row_bytes = 1
        self._unedited = Unedited(episodes)
        self._discard()

    def _discard(self) -> None:
        self._columns: dict[Path, Array] = {}
        self._lives = NO_POSITIONS  # how many more steps can be added before each draw's step is evicted
        self._used, self._shortest_life = 0, _MOST_RECENT
        self._recent: list[tuple[Any, ...]] = []

    def note(self, step: tuple[Any, ...]) -> None:
        """A step that was just added, with its values in the order of `_NAMES`."""
        self._added += 1
        if self._added > _MOST_RECENT:
            self._discard()
        elif self._columns:
            self._recent.append(step)

    def sample(self, n: int) -> dict[str, Any]:
        if self._used < len(self._lives) and not self._unedited.holds():
            self._discard()
        if (
            self._shortest_life < self._added
            and self._lives[self._used : self._used + n].min(initial=_MOST_RECENT) < self._added
        ):
            kept = self._used + np.flatnonzero(self._lives[self._used :] >= self._added)
            self._columns = {path: values[kept] for path, values in self._columns.items()}
            self._lives, self._used = self._lives[kept], 0
        if not 0 < n <= len(self._lives) - self._used:
            self._fetch(n)
        span = slice(self._used, self._used + n)
        self._used += n
        columns = {path: values[span] for path, values in self._columns.items()}
        for row, step in self._recent_draws(n):
            for path, value in flatten(dict(zip(_NAMES, step, strict=True))):
                columns[path][row] = value
        return nest(columns.items())

    def _recent_draws(self, n: int) -> Iterator[tuple[int, tuple[Any, ...]]]:
        if self._recent and self._stats:
            held = min(self._stats.rows + self._added, self._stats.capacity or 2**62)
            places = np.random.random(n) * held
            for row in (places < len(self._recent)).nonzero()[0].tolist():
                yield row, self._recent[int(places[row])]

    def _fetch(self, n: int) -> None:
        self._discard()
        before, stats = self._stats, self._episodes.stats()
        alone = before is not None and stats.rows + stats.evicted == before.rows + before.evicted + self._added
        alone = alone and self._unedited.holds()
        if not alone:
            self._oldest = NO_POSITIONS
        if alone and stats.rows >= _MOST_RECENT and stats.budget is None and self._added <= _MOST_RECENT:
            self._batches = max(1, min(2 * self._batches, _MOST_BATCHES, _MOST_BYTES // (self._row_bytes * n or 1)))
        else:
            self._batches = 1
        self._stats, self._added = stats, 0
        batch = self._episodes.sample(n * self._batches, rng=seed(), timeout=self._timeout)
        lives = self._lives_of(batch.ids, stats)
        self._columns, self._lives = dict(flatten({name: batch[name] for name in _NAMES})), lives
        self._shortest_life = int(lives.min(initial=_MOST_RECENT))
        self._row_bytes = sum(values[:1].nbytes for values in self._columns.values())

    def _lives_of(self, ids: Array, stats: Stats) -> Array:
        lives = np.full(len(ids), _MOST_RECENT)
        if self._batches > 1 and stats.capacity is not None and (room := stats.capacity - stats.rows) < _MOST_RECENT:
            if len(self._oldest) < stats.evicted - self._evicted_before_oldest + _MOST_RECENT:
                self._oldest, self._evicted_before_oldest = self._episodes.ids(), stats.evicted
            doomed = self._oldest[stats.evicted - self._evicted_before_oldest :][:_MOST_RECENT]
            which, order = np.flatnonzero(np.isin(ids, doomed)), doomed.argsort()
            lives[which] = room + order[doomed.searchsorted(ids[which], sorter=order)]
        return lives
