"""Updating the steps of an episode set, and deleting whole episodes."""

from typing import TYPE_CHECKING

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._features.episodes.engine.episode_log import EpisodeLog
from replaydb._features.episodes.engine.links import EPISODE_ID, STEP_NUMBER
from replaydb._features.episodes.engine.progress import REWARD
from replaydb._kernel.edits import Edit, Editor
from replaydb._kernel.rows.rowset import RowSet

if TYPE_CHECKING:
    from replaydb._features.episodes.engine.collection import LiveEpisodes  # noqa: F401
_MOST_CANCELLED = 1e6  # beyond this ratio of the old rewards to the new total, subtraction loses too many digits


class EpisodeEditor(Editor["LiveEpisodes"]):
    def _find(self, ids: Array) -> Array:
        positions, episodes = super()._find(ids), self._collection
        return np.where(episodes.drawable()[positions], positions, -1) if episodes.index.end else positions

    def _apply(self, edits: list[Edit]) -> None:
        rows, log = self._collection.rows, self._collection.log
        totals: dict[int, float] = {}
        for edit in edits:
            if REWARD in edit.patch.layout.number:
                if edit.patch.absent(REWARD).any():
                    raise InvalidInput("Field 'reward' cannot be absent from a step. Give a number for each.")
                totals = relabelled_totals(rows, log, edit.positions, edit.patch.stored(REWARD))
        super()._apply(edits)
        for episode, record in log.records(totals).items():
            log.set_total(record, totals[episode])

    def _doomed(self, ids: Array) -> Array:
        """All the rows of each episode that is named by its own id or by a step's."""
        index = self._collection.index
        steps, of_rows = self._find(ids), index[EPISODE_ID][: index.end]
        named = np.concatenate([ids, of_rows[steps[steps >= 0]]])
        return np.flatnonzero(np.isin(of_rows, np.unique(named)) & index.alive[: index.end])

    def delete(self, ids: Array) -> int:
        return self._collection.remove_episodes(positions) if len(positions := self._doomed(ids)) else 0


def rewards_at(rows: RowSet, positions: Array) -> Array:
    step = rows.chunk_rows()
    pieces = np.split(positions, range(step, len(positions), step))
    return np.concatenate([rows.read(some).stored(REWARD).astype(float) for some in pieces])


def relabelled_totals(rows: RowSet, log: EpisodeLog, positions: Array, rewards: Array) -> dict[int, float]:
    """The episodes' totals once these steps have these rewards. It is called before they do.

    Evicted steps still count, so a total moves by the difference. That cannot take back a NaN, an infinity or
    a huge reward, and then the total is summed again if all the steps are held.
    """
    index, old = rows.index, rewards_at(rows, positions)
    episodes, of_step = np.unique(index[EPISODE_ID][positions], return_inverse=True)
    records, totals = log.records(episodes.tolist()), {}
    sums = (np.bincount(of_step, values).tolist() for values in (old, np.abs(old), rewards))
    for episode, removed, magnitude, added in zip(episodes.tolist(), *sums, strict=True):
        if record := records.get(episode):
            totals[episode] = record.total_reward - removed + added
            is_sound = magnitude < _MOST_CANCELLED * max(1.0, abs(totals[episode]))
            if not is_sound and len(steps := _steps(rows, episode)) == record.length:
                with np.errstate(all="ignore"):
                    totals[episode] = float(rewards_at(rows, np.setdiff1d(steps, positions)).sum()) + added
    return totals


def _steps(rows: RowSet, episode: int) -> Array:
    index, held = rows.index, slice(0, rows.index.end)
    return np.flatnonzero((index[EPISODE_ID][held] == episode) & (index[STEP_NUMBER][held] >= 0) & index.alive[held])
