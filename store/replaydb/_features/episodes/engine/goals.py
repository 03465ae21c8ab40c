"""The steps of finished episodes, from which hindsight replay takes its goals."""

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._features.episodes.engine.episode_log import EpisodeLog
from replaydb._features.episodes.engine.links import BACK, EPISODE_ID
from replaydb._features.episodes.messages import GoalStrategy
from replaydb._kernel.index import IndexColumn
from replaydb._kernel.rows.rowset import RowSet, Watcher

_GROUP = IndexColumn(np.int32)  # numbers the finished episodes from 1; 0 while the row's episode is open
_KEYS = IndexColumn(np.int64)  # sorted, and so not by position; a column because it never needs more room than one
_POSITION_BITS = 32


class Goals(Watcher):
    """A key is a row's group and position in one integer. Sorted, the keys lay each episode's rows side by side,
    however the streams interleaved, so any step of an episode is found by binary search.

    Nothing is stored. The keys are made at the first hindsight sample, and later only for the new rows.
    """

    def __init__(self, rows: RowSet, log: EpisodeLog, stack: int) -> None:
        self._index, self._log, self._stack = rows.index, log, stack
        self._index.add_column(_GROUP)
        self._index.add_column(_KEYS)
        self.renumbered()
        rows.watchers.append(self)

    def renumbered(self) -> None:
        self._index[_GROUP][:] = 0
        self._keys = self._groups = 0  # how many there are
        self._unfinished, self._seen = NO_POSITIONS, 0  # the rows below `_seen` that have no key
        self._endings = -1

    def finished(self, positions: Array) -> Array:
        grouped: Array = self._index[_GROUP].take(positions) > 0
        return grouped

    def catch_up(self) -> None:
        index = self._index
        if self._endings == self._log.endings:
            return
        rows = np.concatenate([self._unfinished, np.arange(self._seen, index.end)])
        rows = rows[index.alive.take(rows)]
        is_open = self._log.find(index[EPISODE_ID].take(rows)) >= 0
        self._unfinished, self._seen, self._endings = rows[is_open], index.end, self._log.endings
        rows = rows[~is_open]
        rows = rows[index[EPISODE_ID].take(rows).argsort(kind="stable")]
        firsts = np.diff(index[EPISODE_ID].take(rows), prepend=-1) != 0
        if index[BACK].take(rows[firsts]).any():  # it was taken for interrupted, and has gone on since
            self.renumbered()
            return self.catch_up()
        index[_GROUP][rows] = groups = self._groups + firsts.cumsum()
        self._groups += int(firsts.sum())
        index[_KEYS][self._keys : self._keys + len(rows)] = groups << _POSITION_BITS | rows
        self._keys += len(rows)

    def draw(self, steps: Array, strategy: GoalStrategy, rng: np.random.Generator) -> Array:
        """For each of these steps of finished episodes, the step whose outcome becomes its goal."""
        if not len(steps):
            return steps
        keys, groups = self._index[_KEYS][: self._keys], self._index[_GROUP].take(steps).astype(np.int64)
        ends = keys.searchsorted((groups + 1) << _POSITION_BITS)
        if strategy == "final":
            places = ends - 1
        elif strategy == "future":
            places = rng.integers(keys.searchsorted(groups << _POSITION_BITS | steps), ends)
        else:  # the first rows that an episode still has are only frames
            oldest = self._index.nth(np.zeros(1, np.int64))
            places = rng.integers(keys.searchsorted(groups << _POSITION_BITS | oldest) + self._stack, ends)
        goals: Array = keys.take(places) % 2**_POSITION_BITS
        return goals
