"""Updating the steps of an episode set, and deleting whole episodes."""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._engine.kinds.edits import Edit, Editor
from replaydb._engine.kinds.episodes.collection import LiveEpisodes
from replaydb._engine.kinds.episodes.links import EPISODE_ID
from replaydb._engine.kinds.episodes.progress import REWARD
from replaydb._engine.kinds.episodes.returns import relabelled_totals
from replaydb._errors import InvalidInput


class EpisodeEditor(Editor[LiveEpisodes]):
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
