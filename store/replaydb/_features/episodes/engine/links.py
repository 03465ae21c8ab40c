"""The links between the rows of one episode.

A row holds an action, its reward and the observation (or newest frame) that it led to, so each observation
is stored once. An episode starts with `frame_stack` rows that hold only the frames of its first observation.
A row is a step, and can be sampled, while the `frame_stack` rows before it in its episode are there.
"""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._features.episodes.engine.walks import follow
from replaydb._kernel.index import Index, IndexColumn

EPISODE_ID = IndexColumn(np.int64)
STEP_NUMBER = IndexColumn(np.int32)
BACK = IndexColumn(np.int32)  # how many positions earlier the episode's previous row is; 0 if it is not held
FORWARD = IndexColumn(np.int32)  # how many positions later its next row is; 0 if there is none yet
IS_STEP = IndexColumn(np.bool_)  # all the frames of its observation are held, so it can be sampled

FEW_ROWS = 24  # up to here, a loop over rows is quicker than numpy


class Links:
    """Rows are linked by their distance in the index, which changes only when a deletion's gap is closed up."""

    def __init__(self, index: Index, stack: int) -> None:
        self.steps = 0
        self._index, self._stack = index, stack
        self._tails: dict[int, int] = {}  # the arrival number of each unfinished episode's last row
        for column in (BACK, FORWARD, IS_STEP):
            index.add_column(column)

    def load(self, unfinished: list[int]) -> None:
        index = self._index
        _, lasts = self._link_within(slice(0, index.end))
        self._find_steps(slice(0, index.end))
        self._note_tails(lasts[np.isin(index[EPISODE_ID][lasts], unfinished)])

    def forget_tail(self, episode: int) -> None:
        """No more rows will follow the episode's last."""
        self._tails.pop(episode, None)

    def add(self, span: slice) -> None:
        if span.stop - span.start <= FEW_ROWS:
            return self._add_few(span)
        firsts, lasts = self._link_within(span)
        for position, episode in zip(firsts.tolist(), self._index[EPISODE_ID][firsts].tolist(), strict=True):
            if episode in self._tails:
                self._link_to_tail(position, episode)
        self._find_steps(span)
        self._note_tails(lasts)

    def _add_few(self, span: slice) -> None:
        index, back = self._index, self._index[BACK]
        for position, episode in enumerate(index[EPISODE_ID][span].tolist(), span.start):
            oldest = self._link_to_tail(position, episode)
            for _ in range(self._stack - 1):
                if oldest < 0:
                    break
                oldest -= back.item(oldest) or oldest + 1  # an evicted row's successor links back to nothing
            if oldest >= 0:
                index[IS_STEP][position] = True
                self.steps += 1
            self._tails[episode] = index.seq.item(position)

    def _link_to_tail(self, position: int, episode: int) -> int:
        """Returns the position of the episode's row before this one, or -1 if that is not held."""
        index = self._index
        if (wanted := self._tails.get(episode)) is None:
            return -1
        tail: int = position - (index.seq.item(position) - wanted)
        if tail < 0 or index.seq.item(tail) != wanted:  # rows in between were deleted, or it was evicted
            tail = index.first_from(wanted)
        if index.seq.item(tail) != wanted or not index.alive.item(tail):
            return -1
        index[BACK][position] = index[FORWARD][tail] = position - tail
        return tail

    def _link_within(self, span: slice) -> tuple[Array, Array]:
        """Link the span's rows to each other. Returns the first and the last row that each episode has in it."""
        index = self._index
        order = index[EPISODE_ID][span].argsort(kind="stable") + span.start
        episodes = index[EPISODE_ID].take(order)
        gaps = (order[1:] - order[:-1]) * (episodes[1:] == episodes[:-1])
        index[FORWARD][order[:-1]] = index[BACK][order[1:]] = gaps
        firsts, lasts = (np.flatnonzero(index[link][span] == 0) + span.start for link in (BACK, FORWARD))
        return firsts, lasts

    def _find_steps(self, span: slice) -> None:
        back = self._index[BACK]
        oldest = np.arange(span.start, span.stop)
        for _ in range(self._stack - 1):
            oldest -= back.take(oldest)
        self._index[IS_STEP][span] = is_step = back.take(oldest) > 0
        self.steps += int(np.count_nonzero(is_step))

    def _note_tails(self, lasts: Array) -> None:
        index = self._index
        self._tails.update(zip(index[EPISODE_ID][lasts].tolist(), index.seq[lasts].tolist(), strict=True))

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
        self._link_within(slice(0, self._index.end))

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
