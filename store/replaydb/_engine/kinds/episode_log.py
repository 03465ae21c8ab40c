"""Every episode's stream, length, return and end, which outlive its steps."""

from dataclasses import dataclass

import sqlalchemy as sa

from replaydb._engine.commit.clients import Holder
from replaydb._engine.commit.committer import Committer
from replaydb._engine.commit.pending import Changes, now
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor


@dataclass(slots=True)
class Episode:
    id: int
    collection: int
    stream: str
    status: str
    length: int
    total_reward: float
    started: int
    ended: int | None
    holder: Holder


class EpisodeLog:
    def __init__(self, committer: Committer, cursor: Cursor) -> None:
        self.endings = 0  # how often an episode has stopped being open
        self._committer = committer
        self._unsaved: dict[int, Episode] = {}
        self._committing: dict[int, Episode] = {}
        stored = cursor.all(sa.select(schema.episodes).where(schema.episodes.c.status == "open"))
        self.open = {row[0]: _episode(row) for row in stored}

    def begin(self, episode: int, collection: int, stream: str, holder: Holder) -> None:
        self._save(Episode(episode, collection, stream, "open", 0, 0.0, now(), None, holder))

    def advance(self, episode: int, steps: int, reward: float, status: str) -> None:
        """Add steps. An episode that was taken for interrupted, as when a lease ran out, opens again."""
        found = self._in_memory(episode)
        if found is None:
            query = sa.select(schema.episodes).where(schema.episodes.c.episode == episode)
            found = next(map(_episode, self._committer.read(lambda cursor: cursor.all(query))), None)
        if found is not None:
            found.length += steps
            found.total_reward += reward
            found.status, found.ended = status, None if status == "open" else now()
            self._save(found)

    def interrupt(self, episode: int) -> None:
        if episode in self.open:
            self.advance(episode, 0, 0.0, "interrupted")

    def writers_of(self, collection: int, episodes: set[int]) -> dict[int, tuple[str, str]]:
        """The stream and the client of each of these episodes."""
        in_memory = filter(None, map(self._in_memory, episodes))
        writers = {episode.id: (episode.stream, episode.holder.client) for episode in in_memory}
        if stored := episodes - writers.keys():
            column = schema.episodes.c
            query = sa.select(column.episode, column.stream, column.client).where(
                column.collection == collection, column.episode.between(min(stored), max(stored))
            )
            writers |= {row[0]: row[1:] for row in self._committer.read(lambda cursor: cursor.all(query))}
        return writers

    def _in_memory(self, episode: int) -> Episode | None:
        return self.open.get(episode) or self._unsaved.get(episode) or self._committing.get(episode)

    def _save(self, episode: Episode) -> None:
        self._unsaved[episode.id] = self.open[episode.id] = episode
        if episode.status != "open":
            del self.open[episode.id]
            self.endings += 1
        self._committer.expect(self)

    def drain(self, changes: Changes) -> None:
        self._committing, self._unsaved = self._unsaved, {}
        for e in self._committing.values():
            row = (e.id, e.collection, e.stream, e.status, e.length, e.total_reward, e.started, e.ended, *e.holder)
            changes.put(schema.episodes, *row)


def _episode(row: tuple) -> Episode:  # type: ignore[type-arg]
    return Episode(*row[:8], Holder(*row[8:]))  # type: ignore[call-arg]
