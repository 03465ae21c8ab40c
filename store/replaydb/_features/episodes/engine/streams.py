"""Which episode follows which, for windows that cross the ends of episodes."""

from dataclasses import dataclass

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._features.episodes.engine.episode_log import EpisodeLog
from replaydb._features.episodes.engine.links import EPISODE_ID, FORWARD, IS_STEP, STEP_NUMBER
from replaydb._kernel.index import IndexColumn
from replaydb._kernel.rows.rowset import RowSet

_SEQUEL = IndexColumn(np.int32)  # on an episode's last step: how many positions later the next one's step 0 is


@dataclass(slots=True)
class _End:
    """The last step of an episode that has ended, and that nothing follows yet."""

    seq: int
    client: str
    passed_over: bool = False


class Sequels:
    """An episode follows one of the same stream name that had ended before its step 0.

    Writers may share a name, so several can have ended. One that the same client wrote comes first, and then
    the one that has waited longest, as when a vector of environments is reset in order. An end that was passed
    over yields to newer ones, since its writer may have stopped.

    Nothing is stored. The links are worked out at the first such window, and later only for the new rows.
    """

    def __init__(self, rows: RowSet, log: EpisodeLog) -> None:
        self._rows, self._index, self._log = rows, rows.index, log
        self.forget()

    def forget(self) -> None:
        """Work the links out anew at the next window, since episodes that they led to or over are gone."""
        self._ends: dict[str, dict[int, _End]] = {}  # by stream and episode
        self._open_ends = NO_POSITIONS  # the arrival numbers of the last steps of episodes that were still open
        self._endings = self._log.endings
        self._next_seq = 0  # of the first row that has not been looked at
        self._index.add_column(_SEQUEL)

    def gaps(self, positions: Array) -> Array:
        """How far ahead the next step of each one's stream is, or 0."""
        index = self._index
        within, between = index[FORWARD].take(positions), index[_SEQUEL].take(positions)
        return np.where(within, within, between * index[IS_STEP].take(positions + between))

    def catch_up(self) -> None:
        index = self._index
        if (self._next_seq, self._endings) == (self._rows.next_seq, self._log.endings):
            return
        new = slice(index.first_from(self._next_seq), index.end)
        edges = np.flatnonzero((index[STEP_NUMBER][new] == 0) | (index[FORWARD][new] == 0)) + new.start
        edges = np.concatenate([index.find_seqs(self._open_ends), edges])
        edges = edges[(edges >= 0) & index[IS_STEP][edges]]
        episodes = index[EPISODE_ID][edges]
        begins, ends = (index[STEP_NUMBER][edges] == 0) & (edges >= new.start), index[FORWARD][edges] == 0
        is_open = self._log.find(episodes) >= 0
        self._open_ends, ends = index.seq[edges[ends & is_open]], ends & ~is_open
        due = begins | ends
        writers = self._log.records(np.unique(episodes[due])).streams()
        for edge, episode, is_first, is_last in zip(
            *(c[due].tolist() for c in (edges, episodes, begins, ends)), strict=True
        ):
            if episode not in writers:  # the set was dropped and made anew in the middle of it
                continue
            stream, client = writers[episode]
            waiting = self._ends.setdefault(stream, {})
            if is_first:
                self._join(waiting, edge, client)
            if is_last:
                waiting[episode] = _End(index.seq.item(edge), client)
        self._next_seq, self._endings = self._rows.next_seq, self._log.endings

    def _join(self, waiting: dict[int, _End], first_step: int, client: str) -> None:
        index = self._index
        ended = sorted(waiting, key=lambda e: (waiting[e].client != client, waiting[e].passed_over, waiting[e].seq))
        for episode in ended:
            waiting[episode].passed_over = True
        for episode in ended:
            seq = waiting.pop(episode).seq
            last = index.first_from(seq)
            if index.seq.item(last) == seq and index[IS_STEP].item(last) and not index[FORWARD].item(last):
                index[_SEQUEL][last] = first_step - last
                return
