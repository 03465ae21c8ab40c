"""Leases: of rows, to a consumer, and of room, to a writer of a buffer that never evicts."""

from dataclasses import dataclass, replace

import sqlalchemy as sa

from replaydb._core.arrays import NO_POSITIONS, Array, from_bytes
from replaydb._engine.commit.changes import LeaseEnded, LeaseGranted, now
from replaydb._engine.commit.clients import Holder
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.groups.leasable import Leasable
from replaydb._engine.kinds.holds import Holds
from replaydb._engine.rows.context import Context
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor


@dataclass(frozen=True, slots=True)
class Lease:
    token: str
    collection: int
    ids: Array
    room_rows: int
    room_bytes: int
    holder: Holder


class Leases(Holds[Lease]):
    """A lease names its rows by id, so it outlasts a reload of its buffer and the eviction of some of them."""

    def __init__(self, context: Context, cursor: Cursor) -> None:
        super().__init__()
        self._context = context
        self._leasable: dict[int, Leasable] = {}
        for token, collection, ids, rows, nbytes, _, *holder in cursor.all(sa.select(schema.leases)):
            self.by_token[token] = Lease(token, collection, from_bytes(ids, "int64"), rows, nbytes, Holder(*holder))

    def leasable(self, collection: LiveBuffer) -> Leasable:
        if (leasable := self._leasable.get(collection.entry.id)) is None:
            leasable = self._leasable[collection.entry.id] = Leasable(collection)
            for lease in self.within(collection.entry.id):
                leasable.withhold(leasable.held(lease.ids))
        return leasable

    def loaded(self, collection: LiveBuffer) -> None:
        """Eviction must know of leased rows before anyone takes more."""
        if any(len(lease.ids) for lease in self.within(collection.entry.id)):
            self.leasable(collection)

    def unloaded(self, collection: LiveBuffer) -> None:
        self._leasable.pop(collection.entry.id, None)

    def grant(self, lease: Lease) -> None:
        """Its rows, if it has any, have been withheld."""
        self.by_token[lease.token] = lease
        ids, room = lease.ids.tobytes(), (lease.room_rows, lease.room_bytes)
        self._context.committer.record(
            LeaseGranted(lease.token, lease.collection, ids, *room, now(), *lease.holder), len(ids)
        )

    def finish(self, lease: Lease, collection: LiveBuffer) -> None:
        """End it, and remove those of its rows that are still held."""
        if len(positions := self.leasable(collection).held(lease.ids)):
            collection.rows.remove(positions)
        self.by_token[lease.token] = replace(lease, ids=NO_POSITIONS)  # so there is nothing to give back
        self.end(lease.token)

    def room_promised(self, collection: int) -> tuple[int, int]:
        leases = self.within(collection)
        return sum(lease.room_rows for lease in leases), sum(lease.room_bytes for lease in leases)

    def _let_go(self, hold: Lease) -> None:
        if len(hold.ids) and (leasable := self._leasable.get(hold.collection)):
            leasable.give_back(leasable.held(hold.ids))
        self._context.committer.record(LeaseEnded(hold.token))
        self._context.announce()
