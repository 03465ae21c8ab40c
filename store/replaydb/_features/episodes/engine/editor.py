"""Updating the steps of an episode set, and deleting whole episodes."""

from typing import TYPE_CHECKING

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._features.episodes.engine.episode_log import EpisodeLog, Records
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
        relabelled: Records | None = None
        for edit in edits:
            if REWARD in edit.patch.layout.number:
                if edit.patch.absent(REWARD).any():
                    raise InvalidInput("Field 'reward' cannot be absent from a step. Give a number for each.")
                relabelled = with_new_totals(rows, log, edit.positions, edit.patch.stored(REWARD))
        super()._apply(edits)
        if relabelled:
            log.save(relabelled)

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


def with_new_totals(rows: RowSet, log: EpisodeLog, positions: Array, rewards: Array) -> Records:
    """The episodes' records once these steps have these rewards. It is called before they do.

    Evicted steps still count, so a total moves by the difference. That cannot take back a NaN, an infinity or
    a huge reward, and then the total is summed again if all the steps are held.
    """
    index, old = rows.index, rewards_at(rows, positions)
    episodes, of_step = np.unique(index[EPISODE_ID][positions], return_inverse=True)
    records = log.records(episodes)
    table, recorded = records.table, episodes.searchsorted(records.table["episode"])
    removed, magnitude, added = (np.bincount(of_step, values)[recorded] for values in (old, np.abs(old), rewards))
    with np.errstate(all="ignore"):
        table["total_reward"] = totals = table["total_reward"] - removed + added
        for place in np.flatnonzero(~(magnitude < _MOST_CANCELLED * np.fmax(1, np.abs(totals)))):
            if len(steps := _steps(rows, table["episode"][place])) == table["length"][place]:
                table["total_reward"][place] = rewards_at(rows, np.setdiff1d(steps, positions)).sum() + added[place]
    return records


def _steps(rows: RowSet, episode: int) -> Array:
    index, held = rows.index, slice(0, rows.index.end)
    return np.flatnonzero((index[EPISODE_ID][held] == episode) & (index[STEP_NUMBER][held] >= 0) & index.alive[held])
