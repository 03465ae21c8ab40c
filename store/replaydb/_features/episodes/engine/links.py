"""The links between the rows of one episode.

A row holds an action, its reward and the observation (or newest frame) that it led to, so each observation
is stored once. An episode starts with `frame_stack` rows that hold only the frames of its first observation.
A row is a step, and can be sampled, while the `frame_stack` rows before it in its episode are there.
"""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._features.episodes.engine.progress import Runs
from replaydb._features.episodes.engine.walks import follow
from replaydb._kernel.index import Index, IndexColumn

EPISODE_ID = IndexColumn(np.int64)
STEP_NUMBER = IndexColumn(np.int32)
BACK = IndexColumn(np.int32)  # how many positions earlier the episode's previous row is; 0 if it is not held
FORWARD = IndexColumn(np.int32)  # how many positions later its next row is; 0 if there is none yet
IS_STEP = IndexColumn(np.bool_)  # all the frames of its observation are held, so it can be sampled


class Links:
    """Rows are linked by their distance in the index, which changes only when a deletion's gap is closed up."""

    def __init__(self, index: Index, stack: int) -> None:
        self.steps = 0
        self._index, self._stack = index, stack
        for column in (BACK, FORWARD, IS_STEP):
            index.add_column(column)

    def load(self) -> None:
        self.relink()
        self._find_steps(slice(0, self._index.end))

    def tails(self, episodes: Array) -> Array:
        """The arrival number of the last row of each of these ascending episodes, or -1. It scans the index."""
        index, tails = self._index, np.full(len(episodes), -1)
        lasts = np.flatnonzero(index.alive[: index.end] & (index[FORWARD][: index.end] == 0))
        lasts = lasts[np.isin(index[EPISODE_ID][lasts], episodes)]
        tails[episodes.searchsorted(index[EPISODE_ID][lasts])] = index.seq[lasts]
        return tails

    def add(self, span: slice, runs: Runs, tails: Array) -> Array:
        """Link new rows to each other and to their episodes' `tails`, and return what those are now."""
        self._link(span.start, runs, self._index.find_seqs(tails))
        self._find_steps(span)
        return self._index.seq[span].take(runs.last_rows)

    def add_stretch(self, span: slice, tail: int) -> int:
        """The same for the rows of one episode."""
        index, back, forward = self._index, self._index[BACK], self._index[FORWARD]
        back[span.start + 1 : span.stop] = forward[span.start : span.stop - 1] = 1
        if index.seq.item(before := index.first_from(tail)) == tail and index.alive.item(before):
            back[span.start] = forward[before] = span.start - before
        self._find_steps(span)
        last: int = index.seq.item(span.stop - 1)
        return last

    def _link(self, start: int, runs: Runs, before_firsts: Array | int) -> None:
        positions = runs.order + start
        previous = np.empty_like(positions)
        previous[1:], previous[runs.firsts] = positions[:-1], before_firsts
        (linked,) = (previous >= 0).nonzero()
        positions, previous = positions.take(linked), previous.take(linked)
        self._index[BACK][positions] = self._index[FORWARD][previous] = positions - previous

    def _find_steps(self, span: slice) -> None:
        back = self._index[BACK]
        oldest: Array | slice = span if self._stack == 1 else np.arange(span.start, span.stop)
        for _ in range(self._stack - 1):
            oldest = oldest - back[oldest]
        self._index[IS_STEP][span] = is_step = back[oldest] > 0
        self.steps += int(np.count_nonzero(is_step))

    def unlink(self, oldest: Array) -> Array:
        """Before the oldest rows are evicted. Returns the rows that stop being steps, since they lose a frame."""
        index = self._index
        window, lengths = self.following(oldest, self._stack + 1)
        orphans: Array = window[lengths > self._stack, -1]
        orphans = orphans[index[IS_STEP][orphans]]
        index[IS_STEP][orphans] = False
        index[BACK][window[lengths > 1, 1]] = 0
        self.steps -= len(orphans)
        return orphans

    def drop(self, rows: Array) -> None:
        """Before all the rows of some episodes are deleted."""
        self.steps -= int(np.count_nonzero(self._index[IS_STEP][rows]))
        self._index[IS_STEP][rows] = False

    def relink(self) -> None:
        """After the index has closed up gaps that lay between the rows of an episode."""
        if end := self._index.end:
            self._link(0, Runs(self._index[EPISODE_ID][:end]), -1)

    def gaps(self, positions: Array) -> Array:
        """How far ahead the next row of each one's episode is, or 0."""
        return self._index[FORWARD].take(positions)

    def following(self, positions: Array, steps: int) -> tuple[Array, Array]:
        return follow(positions, steps, self.gaps)

    def frames_before(self, positions: Array) -> Array:
        """For each step, the rows with the frames of its observation, oldest first."""
        frames = np.empty((len(positions), self._stack), np.int64)
        for column in reversed(range(self._stack)):
            frames[:, column] = positions = positions - self._index[BACK].take(positions)
        return frames
