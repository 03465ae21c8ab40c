"""Every episode's stream, length, return and end, which outlive its steps."""

from collections.abc import Collection

import numpy as np
import sqlalchemy as sa
from msgspec.structs import replace

from replaydb._kernel.commit.changes import Insert, KeyDeleted, now
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.holds import Holdings, held_by_clients
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.schema import INT, REAL, TEXT, Care, declare

RECORD_BYTES = 160  # what an episode's record takes in the file, with its stream and its worker
INTERRUPTED = "if(status = 'open', 'interrupted', status)"  # in a copy

_CARE = Care(
    row_ids="episode",
    # An episode keeps its holder, who may carry it on after a restore.
    disowned="status = 'interrupted', ended = epoch_us(now()) WHERE status = 'open'",
    restored=lambda _: {"status": INTERRUPTED},
)
episode_records = declare(
    "episodes", _CARE, episode=INT, collection=INT, stream=TEXT, status=TEXT, length=INT, total_reward=REAL,
    started=INT, ended=INT, client=TEXT, worker=TEXT, process=TEXT,
)  # fmt: skip


class EpisodeSaved(Insert):
    table = episode_records
    replaces = True
    episode: int
    collection: int
    stream: str
    status: str
    length: int
    total_reward: float
    started: int
    ended: int | None
    client: str
    worker: str
    process: str


class EpisodeDeleted(KeyDeleted):
    table = episode_records
    episode: int


@held_by_clients
class EpisodeLog(Holdings):
    """`open` holds the latest record of each unfinished episode."""

    def __init__(self, registry: Registry, cursor: Cursor) -> None:
        self.endings = 0  # how often an episode has stopped being open
        self._committer = registry.context.committer
        stored = cursor.all(sa.select(episode_records).where(episode_records.c.status == "open"))
        self.open = {row[0]: EpisodeSaved(*row) for row in stored}

    def holders(self) -> set[Holder]:
        return {Holder(episode.client, episode.worker, episode.process) for episode in list(self.open.values())}

    def release(self, holder: Holder, loss: str | None) -> bool:
        for episode in (held := [e.episode for e in self.open.values() if e.client == holder.client]):
            self.interrupt(episode)
        return bool(held)

    def dropped(self, entry: Entry) -> None:
        self.open = {number: episode for number, episode in self.open.items() if episode.collection != entry.id}

    def begin(self, episode: int, collection: int, stream: str, holder: Holder) -> None:
        self._save(EpisodeSaved(episode, collection, stream, "open", 0, 0.0, now(), None, *holder))

    def advance(self, episode: int, steps: int, reward: float, status: str) -> None:
        """Add steps. An episode that was taken for interrupted, as when a lease ran out, opens again."""
        if found := self.open.get(episode) or self.records([episode]).get(episode):
            length, total = found.length + steps, found.total_reward + reward
            ended = None if status == "open" else now()
            self._save(replace(found, status=status, length=length, total_reward=total, ended=ended))

    def interrupt(self, episode: int) -> None:
        if episode in self.open:
            self.advance(episode, 0, 0.0, "interrupted")

    def set_total(self, record: EpisodeSaved, total_reward: float) -> None:
        self._save(replace(record, total_reward=total_reward))

    def delete(self, episode: int) -> None:
        self.open.pop(episode, None)
        self._committer.record(EpisodeDeleted(episode))

    def writers_of(self, episodes: set[int]) -> dict[int, tuple[str, str]]:
        """The stream and the client of each of these episodes."""
        return {episode: (record.stream, record.client) for episode, record in self.records(episodes).items()}

    def records(self, episodes: Collection[int]) -> dict[int, EpisodeSaved]:
        """The latest record of each of these episodes that has one. It takes at most one statement."""
        found: dict[int, EpisodeSaved | None] = {e: self.open[e] for e in episodes if e in self.open}
        if ended := set(episodes) - found.keys():
            for change in self._committer.unwritten():
                if isinstance(change, EpisodeSaved | EpisodeDeleted) and change.episode in ended:
                    found[change.episode] = change if isinstance(change, EpisodeSaved) else None
        if stored := sorted(ended - found.keys()):
            found |= self._committer.read(lambda cursor: _stored(cursor, stored))
        return {episode: record for episode, record in found.items() if record}

    def _save(self, episode: EpisodeSaved) -> None:
        self.open[episode.episode] = episode
        if episode.status != "open":
            del self.open[episode.episode]
            self.endings += 1
        self._committer.record(episode)


def _stored(cursor: Cursor, episodes: list[int]) -> dict[int, EpisodeSaved]:
    with cursor.among("episode", np.array(episodes)) as (condition, _):
        rows = cursor.all(f"FROM {name_of(episode_records)} WHERE {condition}")
    return {row[0]: EpisodeSaved(*row) for row in rows}
