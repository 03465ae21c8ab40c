"""Leases: of rows, to a consumer, and of room, to a writer of a buffer that never evicts."""

from dataclasses import dataclass

import sqlalchemy as sa

from replaydb._core.arrays import Array, from_bytes
from replaydb._features.queues.engine.leasable import Leasable
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.commit.changes import Insert, KeyDeleted, now
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.holds import HeldByToken, held_by_clients
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.row_table import GROUP_COLUMN
from replaydb._kernel.storage.schema import BLOB, HOLDS, INT, TEXT, declare

leases = declare(
    "leases", HOLDS, token=TEXT, collection=INT, ids=BLOB, room_rows=INT, room_bytes=INT, started=INT, client=TEXT,
    worker=TEXT, process=TEXT,
)  # fmt: skip


class LeaseGranted(Insert):
    table = leases
    token: str
    collection: int
    ids: bytes  # int64; empty for a lease of room
    room_rows: int
    room_bytes: int
    started: int
    client: str
    worker: str
    process: str


class LeaseEnded(KeyDeleted):
    table = leases
    token: str


@dataclass(frozen=True, slots=True)
class Grant:
    token: str
    collection: int
    ids: Array
    room_rows: int
    room_bytes: int
    holder: Holder


@held_by_clients
class Leases(HeldByToken[Grant]):
    """A lease names its rows by id, so it outlasts a reload of its buffer and the eviction of some of them."""

    def __init__(self, registry: Registry, cursor: Cursor) -> None:
        super().__init__(registry, cursor)
        self._leasable: dict[int, Leasable] = {}
        for token, collection, ids, rows, nbytes, _, *holder in cursor.all(sa.select(leases)):
            self.by_token[token] = Grant(token, collection, from_bytes(ids, "int64"), rows, nbytes, Holder(*holder))

    def leasable(self, collection: LiveCollection) -> Leasable:
        if (leasable := self._leasable.get(collection.entry.id)) is None:
            leasable = self._leasable[collection.entry.id] = Leasable(collection)
            for lease in self.within(collection.entry.id):
                leasable.withhold(leasable.held(lease.ids))
        return leasable

    def loaded(self, collection: LiveCollection) -> None:
        """Eviction must know of leased rows before anyone takes more."""
        if any(len(lease.ids) for lease in self.within(collection.entry.id)):
            self.leasable(collection)

    def unloaded(self, collection: LiveCollection) -> None:
        self._leasable.pop(collection.entry.id, None)

    def grant(self, lease: Grant) -> None:
        """Its rows, if it has any, have been withheld."""
        self.by_token[lease.token] = lease
        ids, room = lease.ids.tobytes(), (lease.room_rows, lease.room_bytes)
        self._committer.record(LeaseGranted(lease.token, lease.collection, ids, *room, now(), *lease.holder), len(ids))

    def passed_over(self, collection: LiveCollection) -> int:
        leasable = self._leasable.get(collection.entry.id)
        return leasable.passed_over if leasable else 0

    def room_promised(self, collection: int) -> tuple[int, int]:
        leases = self.within(collection)
        return sum(lease.room_rows for lease in leases), sum(lease.room_bytes for lease in leases)

    def _let_go(self, hold: Grant) -> None:
        if len(hold.ids) and (leasable := self._leasable.get(hold.collection)):
            leasable.give_back(leasable.held(hold.ids))
        self._committer.record(LeaseEnded(hold.token))
        self._committer.lock.announce()


def fill_groups(cursor: Cursor, entry: Entry) -> None:
    """Earlier formats stored no groups: the rows of a key, in order of arrival, were cut every `group_size`."""
    table, mine = entry.table_name, f"collection = {entry.id}"
    cursor.execute(f"UPDATE {table} SET {GROUP_COLUMN} = 0 WHERE {mine} AND part IS NOT NULL")
    if key := next((column.name for column in entry.columns if column.spec.path == (entry.settings.group_by,)), None):
        cursor.execute(
            f"""UPDATE {table} r SET {GROUP_COLUMN} = head FROM (
                SELECT seq, first_value(id) OVER (PARTITION BY {key}, turn ORDER BY seq) AS head FROM (
                    SELECT seq, id, {key}, (row_number() OVER (PARTITION BY {key} ORDER BY seq) - 1)
                        // {entry.settings.group_size} AS turn FROM {table} WHERE {mine} AND part IS NULL)
            ) cut WHERE r.seq = cut.seq AND {mine} AND part IS NULL"""
        )
