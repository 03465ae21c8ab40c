"""Every episode's stream, length, return and end, which outlive its steps."""

import sqlalchemy as sa
from msgspec.structs import replace

from replaydb._engine.commit.changes import EpisodeSaved, now
from replaydb._engine.commit.clients import Holder
from replaydb._engine.commit.committer import Committer
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor


def holder_of(episode: EpisodeSaved) -> Holder:
    return Holder(episode.client, episode.worker, episode.process)


class EpisodeLog:
    """Every method needs the engine's lock. `open` holds the latest record of each unfinished episode."""

    def __init__(self, committer: Committer, cursor: Cursor) -> None:
        self.endings = 0  # how often an episode has stopped being open
        self._committer = committer
        stored = cursor.all(sa.select(schema.episodes).where(schema.episodes.c.status == "open"))
        self.open = {row[0]: EpisodeSaved(*row) for row in stored}

    def begin(self, episode: int, collection: int, stream: str, holder: Holder) -> None:
        self._save(EpisodeSaved(episode, collection, stream, "open", 0, 0.0, now(), None, *holder))

    def advance(self, episode: int, steps: int, reward: float, status: str) -> None:
        """Add steps. An episode that was taken for interrupted, as when a lease ran out, opens again."""
        if found := self.open.get(episode) or self._ended(episode):
            length, total = found.length + steps, found.total_reward + reward
            ended = None if status == "open" else now()
            self._save(replace(found, status=status, length=length, total_reward=total, ended=ended))

    def interrupt(self, episode: int) -> None:
        if episode in self.open:
            self.advance(episode, 0, 0.0, "interrupted")

    def writers_of(self, collection: int, episodes: set[int]) -> dict[int, tuple[str, str]]:
        """The stream and the client of each of these episodes."""
        writers = {e.episode: (e.stream, e.client) for e in [*self._unwritten(), *self.open.values()]}
        if stored := episodes - writers.keys():
            column = schema.episodes.c
            query = sa.select(column.episode, column.stream, column.client).where(
                column.collection == collection, column.episode.between(min(stored), max(stored))
            )
            writers |= {row[0]: row[1:] for row in self._committer.read(lambda cursor: cursor.all(query))}
        return writers

    def _unwritten(self) -> list[EpisodeSaved]:
        return [change for change in self._committer.unwritten() if isinstance(change, EpisodeSaved)]

    def _ended(self, episode: int) -> EpisodeSaved | None:
        saved = [unwritten for unwritten in self._unwritten() if unwritten.episode == episode]
        if not saved:
            query = sa.select(schema.episodes).where(schema.episodes.c.episode == episode)
            saved = [EpisodeSaved(*row) for row in self._committer.read(lambda cursor: cursor.all(query))]
        return saved[-1] if saved else None

    def _save(self, episode: EpisodeSaved) -> None:
        self.open[episode.episode] = episode
        if episode.status != "open":
            del self.open[episode.episode]
            self.endings += 1
        self._committer.record(episode)
