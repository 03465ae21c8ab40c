"""Open episodes that a deletion, a rewind or a restore has taken from under their writers.

A writer does not wait for its steps, so it cannot be told in time. Its further steps become a new episode, which
starts from the observation that the old one had reached. Only the owner's memory has this. After its death they begin
yet another, in which the first is no step, as after an eviction.
"""

from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows
from replaydb._features.episodes.engine.progress import EPISODE, OPEN, STEP, Progress
from replaydb._kernel.commit.clients import Holder


class Cut(NamedTuple):
    """Where an episode was when it was taken."""

    holder: Holder
    stream: str
    env: int
    length: int
    frames: Rows | None  # those of its last observation


class _Successor(NamedTuple):
    episode: int
    skipped: int  # the steps that came before it
    client: str


class Cuts:
    """Both dicts go by the id of the episode that was cut. A successor may be cut in its turn."""

    def __init__(self) -> None:
        self.waiting: dict[int, Cut] = {}
        self._successors: dict[int, _Successor] = {}

    def succeed(self, episode: int, by: int, skipped: int, client: str) -> None:
        self._successors[episode] = _Successor(by, skipped, client)
        self._successors.pop(by, None)  # an episode keeps its id if none of its rows had arrived

    def redirected(self, rows: Rows) -> Rows:
        """The rows, with the episodes and the step numbers under which they are stored."""
        if not self._successors or self._successors.keys().isdisjoint(rows.stored(EPISODE).tolist()):
            return rows
        progress, rows = Progress(rows, OPEN), rows.copy()
        runs = progress.runs
        statuses = np.full(len(runs.episodes), OPEN) if progress.statuses is None else progress.statuses
        latest = np.array(list(map(self._latest, runs.episodes.tolist(), (statuses != OPEN).tolist())))[runs.of_each]
        rows.stored(EPISODE)[runs.order] = latest[:, 0]
        rows.stored(STEP)[runs.order] -= latest[:, 1]
        return rows

    def ended(self, episodes: Array) -> Array:
        """Their writer has given these up. Returns the episodes that stand for them."""
        if not (self.waiting or self._successors):
            return episodes
        latest = [self._latest(episode, True)[0] for episode in episodes.tolist()]
        for episode in latest:
            self.waiting.pop(episode, None)
        return np.array(latest, np.int64)

    def _latest(self, episode: int, forget: bool) -> tuple[int, int]:
        """Its last successor, and the steps that came before that."""
        skipped, find = 0, self._successors.pop if forget else self._successors.get
        while successor := find(episode, None):
            episode, skipped = successor.episode, skipped + successor.skipped
        return episode, skipped

    def release(self, client: str) -> None:
        self.waiting = {episode: cut for episode, cut in self.waiting.items() if cut.holder.client != client}
        self._successors = {episode: to for episode, to in self._successors.items() if to.client != client}
