"""Every episode's stream, length, return and end, which outlive its steps."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import sqlalchemy as sa
from msgspec import Struct

from replaydb._core.arrays import NO_POSITIONS, Array, distinct, last_of_each
from replaydb._features.episodes.engine.cuts import Cuts
from replaydb._features.episodes.engine.progress import INTERRUPTED, OPEN, STATUSES, Progress, Stretch
from replaydb._kernel.commit.changes import Change, Insert, KeyDeleted, now
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.commit.tables import follows, write_records
from replaydb._kernel.holds import Holdings, held_by_clients
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.kept import Keeper
from replaydb._kernel.storage.schema import INT, REAL, TEXT, Care, declare

RECORD_BYTES = 160  # what an episode's record takes in the file, with its stream and its worker
STATUS_IN_COPY = "if(status = 'open', 'interrupted', status)"
ALONE = -1  # the `env` of an episode whose stream has just its writer's name

_CARE = Care(
    row_ids="episode",
    # An episode keeps its holder, who may carry it on after a restore.
    disowned="status = 'interrupted', ended = epoch_us(now()) WHERE status = 'open'",
    restored=lambda _: {"status": STATUS_IN_COPY},
)
episode_records = declare(
    "episodes", _CARE, episode=INT, collection=INT, stream=TEXT, status=TEXT, length=INT, total_reward=REAL,
    started=INT, ended=INT, client=TEXT, worker=TEXT, process=TEXT,
)  # fmt: skip

# The commit log holds these bytes. `ended` means nothing while an episode is open.
_RECORD = np.dtype([
    ("episode", "<i8"), ("writer", "<i8"), ("env", "<i4"), ("status", "<i4"), ("length", "<i8"),
    ("total_reward", "<f8"), ("started", "<i8"), ("ended", "<i8"),
])  # fmt: skip
_NUMBERED = re.compile(r"(.*)-(0|[1-9][0-9]{0,8})", re.DOTALL)


class Writer(Struct, frozen=True, array_like=True):
    """What the episodes of all a writer's environments share. A record names it by its hash."""

    collection: int
    stream: str
    client: str
    worker: str
    process: str

    @property
    def holder(self) -> Holder:
        return Holder(self.client, self.worker, self.process)


class Records(NamedTuple):
    """Of distinct episodes, in the order of their ids."""

    table: Array
    writers: dict[int, Writer]

    @classmethod
    def latest(cls, parts: Sequence[Self]) -> Self:
        table = np.frombuffer(b"".join([part.table.tobytes() for part in parts]), _RECORD)
        writers = {code: writer for part in parts for code, writer in part.writers.items()}
        return cls(table.take(last_of_each(table["episode"])), writers)

    @classmethod
    def stored(cls, rows: list[tuple[Any, ...]]) -> Self:
        """Streams are taken apart again, so that a vector's environments share a writer after a restart too."""
        records, writers = [], {}
        for episode, collection, stream, status, length, total, started, ended, *holder in sorted(rows):
            stream, env = match.groups() if (match := _NUMBERED.fullmatch(stream)) else (stream, ALONE)
            writer = Writer(collection, stream, *holder)
            writers[code := hash(writer)] = writer
            records.append((episode, code, int(env), STATUSES.index(status), length, total, started, ended or 0))
        return cls(np.array(records, _RECORD), writers)

    def where(self, chosen: Array) -> Self:
        return self._replace(table=self.table[chosen])

    def streams(self) -> dict[int, tuple[str, str]]:
        """The stream and the client of each episode."""
        found = {}
        for episode, code, env in self.table[["episode", "writer", "env"]].tolist():
            writer = self.writers[code]
            found[episode] = writer.stream if env == ALONE else f"{writer.stream}-{env}", writer.client
        return found

    def columns(self) -> dict[str, Any]:
        import pyarrow.compute  # an owner with no episodes is spared the import

        table = self.table
        codes, which = np.unique(table["writer"], return_inverse=True)
        writers = [self.writers[code] for code in codes.tolist()]

        def shared(name: str) -> Any:
            return pa.array([getattr(writer, name) for writer in writers]).take(which)

        envs = pa.array(table["env"], mask=table["env"] == ALONE).cast(pa.string())
        return {
            **{name: table[name].copy() for name in ("episode", "length", "total_reward", "started")},
            **{name: shared(name) for name in ("collection", "client", "worker", "process")},
            "stream": pyarrow.compute.binary_join_element_wise(shared("stream"), envs, "-", null_handling="skip"),
            "status": pa.array(STATUSES).take(table["status"]),
            "ended": pa.array(table["ended"], mask=table["status"] == OPEN),
        }


class EpisodesSaved(Change):
    """The latest records of some episodes."""

    records: bytes
    writers: dict[int, Writer]


class EpisodeSaved(Insert):
    """In the logs of earlier formats."""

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


def _net_of(changes: Sequence[Change]) -> tuple[Records, Array]:
    """The latest records among these changes, and the episodes that they delete."""
    saved = [change for change in changes if isinstance(change, EpisodesSaved)]
    deleted = np.array([change.episode for change in changes if isinstance(change, EpisodeDeleted)], np.int64)
    writers = {code: writer for change in saved for code, writer in change.writers.items()}
    records = Records.latest([Records(np.frombuffer(b"".join([c.records for c in saved]), _RECORD), writers)])
    return records.where(~np.isin(records.table["episode"], deleted)) if len(deleted) else records, deleted


@follows(EpisodesSaved, EpisodeDeleted)
def _write_records(cursor: Cursor, changes: list[Change]) -> None:
    records, _ = _net_of(changes)
    if len(records.table):
        columns = records.columns()
        write_records(Keeper(cursor), episode_records, columns["episode"], columns)


@held_by_clients
class EpisodeLog(Holdings):
    """The records of the open episodes, as arrays in the order of their ids, so that thousands advance in one call.

    A slot is a place in those arrays, and is valid until an episode begins or reopens. One that has ended keeps its
    slot until the room is needed.

    Attributes:
        tails: By slot, the arrival number of the episode's last row, or -1. Its collection keeps this.
        endings: How often episodes have stopped being open.
    """

    def __init__(self, registry: Registry, cursor: Cursor) -> None:
        self.endings, self.cuts = 0, Cuts()
        self.tails: Array = NO_POSITIONS
        self._ids: Array = NO_POSITIONS  # the records' own, side by side for searching
        self._table: Array = np.zeros(0, _RECORD)
        self._end = 0
        self._writers: dict[int, Writer] = {}
        self._holders: set[Holder] = set()
        self._registry, self._committer = registry, registry.context.committer
        self.reopen(Records.stored(cursor.all(sa.select(episode_records).where(episode_records.c.status == "open"))))

    def holders(self) -> set[Holder]:
        return self._holders.copy()

    def release(self, holder: Holder, loss: str | None) -> bool:
        self._holders -= {held for held in self._holders if held.client == holder.client}
        self.cuts.release(holder.client)
        self._interrupt(slots := self._open_with("client", holder.client))
        return bool(len(slots))

    def dropped(self, entry: Entry) -> None:
        if len(slots := self.open_in(entry.id)):
            episodes: Any = self._registry.get(entry.name)
            episodes.note_cuts(slots)
            self._table["status"][slots] = INTERRUPTED

    # Slots

    def find(self, episodes: Array) -> Array:
        """Each one's slot, or -1 if it is not open."""
        if not self._end:
            return np.full(len(episodes), -1)
        slots = self._ids[: self._end - 1].searchsorted(episodes)
        slots[(self._ids.take(slots) != episodes) | (self._table["status"][slots] != OPEN)] = -1
        return slots

    def carried_on_by(self, stretch: Stretch) -> int | None:
        """Its episode's slot, if that is open and has got to where the stretch starts."""
        if (slot := int(self._ids[: self._end].searchsorted(stretch.episode))) == self._end:
            return None
        episode, _, _, status, length, *_ = self._table.item(slot)
        return slot if (episode, status, length) == (stretch.episode, OPEN, stretch.before) else None

    def open_in(self, collection: int) -> Array:
        return self._open_with("collection", collection)

    def _open_with(self, name: str, value: object) -> Array:
        codes = [code for code, writer in self._writers.items() if getattr(writer, name) == value]
        table = self._table[: self._end]
        return np.flatnonzero(np.isin(table["writer"], codes) & (table["status"] == OPEN)) if codes else NO_POSITIONS

    def writer_at(self, slot: int) -> Writer:
        return self._writers[self._table["writer"].item(slot)]

    def at(self, slots: Array, name: str) -> Array:
        values: Array = self._table[name][slots]
        return values

    def reopen(self, records: Records) -> None:
        """Episodes that were taken for interrupted, as when a lease ran out, have gone on."""
        records.table["status"] = OPEN
        for episode in records.table["episode"].tolist():
            self.cuts.waiting.pop(episode, None)
        self.make_room(len(records.table))
        self._enter(records)

    def _enter(self, records: Records) -> None:
        if not (count := len(records.table)):
            return
        if self._end + count > len(self._ids):
            self.make_room(count)
        self._writers |= records.writers
        self._holders.update(writer.holder for writer in records.writers.values())
        new, episodes = slice(self._end, self._end + count), records.table["episode"]
        self._ids[new], self._table[new], self.tails[new], self._end = episodes, records.table, -1, new.stop
        if (first := self._ids[: new.start].searchsorted(episodes[0])) < new.start:  # clients' ranges of ids interleave
            order = first + self._ids[first : new.stop].argsort(kind="stable")
            for column in (self._ids, self._table, self.tails):
                column[first : new.stop] = column.take(order)

    def make_room(self, count: int) -> None:
        """The episodes that have ended lose their slots."""
        kept = np.flatnonzero(self._table["status"][: self._end] == OPEN)
        self._end, spare = len(kept), len(kept) // 2 + count + 256
        self._ids, self._table, self.tails = (
            np.concatenate([column.take(kept), np.zeros(spare, column.dtype)])
            for column in (self._ids, self._table, self.tails)
        )
        self._writers = _used(self._writers, self._table[: self._end])

    # Changes

    def begin(self, episodes: Array, envs: Array | int, writer: Writer) -> None:
        """Their ids ascend."""
        table = np.zeros(len(episodes), _RECORD)
        table["episode"], table["writer"], table["env"], table["started"] = episodes, hash(writer), envs, now()
        self._enter(records := Records(table, {hash(writer): writer}))
        self._record(*records)

    def advance(self, slots: Array, progress: Progress) -> None:
        table = self._table.take(slots)
        table["length"] += progress.steps
        with np.errstate(all="ignore"):  # one by one, so that a total does not depend on how its steps were batched
            np.add.at(table["total_reward"], progress.runs.of_each, progress.rewards)
        if progress.statuses is not None:
            table["status"], table["ended"] = progress.statuses, now()
            self.endings += 1
        self._table[slots] = table
        self._record(table, self._writers)

    def advance_one(self, slot: int, stretch: Stretch) -> None:
        episode, writer, env, _, _, total, started, _ = self._table.item(slot)
        for reward in stretch.rewards:
            total += reward
        self._table[slot] = episode, writer, env, stretch.status, stretch.after, total, started, now()
        self.endings += stretch.status != OPEN
        self._record(self._table[slot : slot + 1], {writer: self._writers[writer]})

    def interrupt(self, episodes: Array) -> None:
        slots = self.find(episodes)
        self._interrupt(slots[slots >= 0])

    def _interrupt(self, slots: Array) -> None:
        self._table["status"][slots], self._table["ended"][slots] = INTERRUPTED, now()
        self.endings += bool(len(slots))
        self._record(self._table.take(slots), self._writers)

    def save(self, records: Records) -> None:
        slots = self.find(records.table["episode"])
        self._table[slots[slots >= 0]] = records.table[slots >= 0]
        self._record(*records)

    def _record(self, table: Array, writers: dict[int, Writer]) -> None:
        if len(table):
            self._committer.record(EpisodesSaved(table.tobytes(), _used(writers, table)), table.nbytes)
            self._committer.pending.freed_bytes += table.nbytes  # for the records that these replace

    def delete(self, episodes: Array) -> None:
        slots = self.find(episodes)
        self._table["status"][slots[slots >= 0]] = INTERRUPTED
        for episode in episodes.tolist():
            self._committer.record(EpisodeDeleted(episode))

    def records(self, episodes: Array) -> Records:
        """The latest of those of these sorted and distinct episodes that have one. It takes at most one statement."""
        slots = self.find(episodes)
        parts, ended = [Records(self._table.take(slots[slots >= 0]), self._writers)], episodes[slots < 0]
        if len(ended):
            unwritten, deleted = _net_of(list(self._committer.unwritten()))
            ended = np.setdiff1d(ended, deleted)
            parts.append(unwritten.where(np.isin(unwritten.table["episode"], ended)))
            if len(stored := np.setdiff1d(ended, parts[-1].table["episode"])):
                parts.append(self._committer.read(lambda cursor: _stored(cursor, stored)))
        return Records.latest(parts)


def _used(writers: dict[int, Writer], table: Array) -> dict[int, Writer]:
    if len(writers) == 1:
        return writers.copy()
    return {code: writers[code] for code in distinct(table["writer"]).tolist()}


def _stored(cursor: Cursor, episodes: Array) -> Records:
    with cursor.among("episode", episodes) as (condition, _):
        return Records.stored(cursor.all(f"FROM {name_of(episode_records)} WHERE {condition}"))
