"""A buffer's live state: a collection that may also have staged rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from replaydb._core.arguments import label
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import unseen_ranking
from replaydb._features.buffers import messages as m
from replaydb._features.embeddings.engine.copying import EmbeddedCopier
from replaydb._features.embeddings.engine.field import Embedded
from replaydb._features.embeddings.engine.recount import EmbeddedRecount
from replaydb._features.queues.engine.collection import Grouped
from replaydb._features.queues.engine.grants import fill_groups
from replaydb._features.queues.engine.members import KEY, whole_groups
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.dispatch import Call, handles
from replaydb._kernel.index import GROUP
from replaydb._kernel.kinds import Kind
from replaydb._kernel.limits import Part
from replaydb._kernel.protocol import Append, Select, Stats
from replaydb._kernel.registry import Registry
from replaydb._kernel.rows.context import Context
from replaydb._kernel.rows.eviction_log import EvictionLog
from replaydb._kernel.rows.rowset import Derived, RowSet
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry

_PREFIX = "pool:"
_ORDER = {_PREFIX + "reinforce": -1, _PREFIX + "new": 1}  # other pools are published between these, by name


class LiveBuffer(Embedded):
    def __init__(self, context: Context, entry: Entry) -> None:
        super().__init__(context, entry)
        self.pools = Staging(context, entry)
        self.parts.append(self.pools)
        self.limits.blindness = unseen_ranking(entry.settings, entry.specs)

    def accept(self, write: Append, rows: Rows, calls: Sequence[int], holder: Holder) -> None:
        if write.pool is None:
            super().accept(write, rows, calls, holder)
        elif calls:
            rows = self.encoded(rows)
            self.limits.check_room(0, rows.nbytes)
            if self.pins:
                self.pins.check_room(0, rows.nbytes)
            self.pools.stage(write.pool, rows, self._staged_groups(rows))
            self.limits.enforce()

    def _staged_groups(self, rows: Rows) -> Array | None:
        return None

    def publish(self) -> None:
        """Hand every staged row over. It must run in the committer's exclusive section."""
        for pool in self.pools.rowsets():
            for rows, _ in self.pools.drained(pool):
                self.append(rows)

    def check_shape(self, request: Select) -> None:
        if request.shape is not None and not self.rate_limit.holds_sampler(len(self)):  # or its first may yet come
            raise InvalidInput(
                f"{request.name!r} has no groups. Add one with add_group, or create a buffer with group_by=."
            )


class LiveGroups(Grouped, LiveBuffer):
    def __init__(self, context: Context, entry: Entry) -> None:
        super().__init__(context, entry)
        self.pools.derived = self._key_columns()

    def _staged_groups(self, rows: Rows) -> Array | None:
        size = self.settings.group_size
        return None if size is None else whole_groups(self._keys(rows), rows.ids, [len(rows)], size)

    def publish(self) -> None:
        """Nothing is evicted meanwhile, since a piece may end in the middle of a group."""
        if self.settings.group_by is None:
            return super().publish()
        for pool in self.pools.rowsets():
            index, live = pool.index, pool.index.live()
            index[GROUP][live] = self.members.placed(index[KEY][live], index.id[live], index[GROUP][live])
            for rows, positions in self.pools.drained(pool):
                self.rows.append(rows, index[GROUP][positions])
        self.limits.enforce()
        self.context.announce()


class Staging(Part):
    def __init__(self, context: Context, entry: Entry) -> None:
        self._context, self._entry = context, entry
        self.derived: Sequence[Derived] = ()
        self._pools: dict[str, tuple[RowSet, EvictionLog]] = {}

    def load(self, cursor: Cursor) -> None:
        staged = f"WHERE collection = {self._entry.id} AND part LIKE '{_PREFIX}%'"
        sources = (f"SELECT part FROM {name} {staged}" for name in (self._entry.table_name, name_of(schema.evictions)))
        for (part,) in cursor.all(" UNION ".join(sources)):
            for holder in self._pool(part):
                holder.load(cursor)

    def close(self) -> None:
        for rowset in self.rowsets():
            rowset.close()

    def rowsets(self) -> list[RowSet]:
        return [self._pools[part][0] for part in sorted(self._pools, key=lambda part: (_ORDER.get(part, 0), part))]

    def __len__(self) -> int:
        return sum(len(rowset) for rowset, _ in self._pools.values())

    @property
    def nbytes(self) -> int:
        return sum(rowset.nbytes for rowset, _ in self._pools.values()) if self._pools else 0

    editable = rowsets

    def totals(self) -> dict[str, int]:
        return {"staged": len(self), "staged_dropped": sum(log.total for _, log in self._pools.values())}

    def excess(self) -> str | None:
        largest, capacity = max(map(len, self.rowsets()), default=0), self._entry.settings.pool_capacity
        is_over = capacity is not None and largest > capacity
        return f"a pool of {largest:,} staged rows, more than pool_capacity={capacity}" if is_over else None

    def _pool(self, part: str) -> tuple[RowSet, EvictionLog]:
        if part not in self._pools:
            rowset = RowSet(self._context, self._entry.table(part), self.derived)
            self._pools[part] = rowset, EvictionLog(self._context.committer, rowset)
        return self._pools[part]

    def stage(self, pool: str, rows: Rows, groups: Array | None) -> None:
        rowset, _ = self._pool(_PREFIX + label("pool", pool))
        budget, capacity = self._entry.settings.budget, self._entry.settings.pool_capacity
        excess = 0 if capacity is None else max(0, len(rowset) + len(rows) - capacity)
        oldest = rowset.sizes(rowset.index.nth(np.arange(min(excess, len(rowset)))))
        sizes = np.concatenate([oldest, rows.variable_bytes() + rows.layout.fixed_bytes])
        if budget is not None and self.nbytes - oldest.sum() + sizes[excess:].sum() > budget:
            raise InvalidInput(
                f"The staged rows of {self._entry.name!r} would exceed its budget of {budget:,} bytes by "
                "themselves, so these were not staged. Call refresh(), raise the budget or set pool_capacity."
            )
        if len(rows):
            rowset.append(rows, groups)
        self.trim()

    def trim(self) -> None:
        """Hold each pool to `pool_capacity`."""
        capacity = self._entry.settings.pool_capacity
        for rowset, log in self._pools.values():
            if capacity is not None and len(rowset) > capacity:
                log.evict(rowset.index.nth(np.arange(len(rowset) - capacity)))

    def free(self, nbytes: int) -> None:
        """Only a budget that shrinks below the staged rows comes to this."""
        rowset, log = max(self._pools.values(), key=lambda pool: pool[0].nbytes)
        positions = rowset.index.live()
        log.evict(positions[: int(rowset.sizes(positions).cumsum().searchsorted(nbytes)) + 1])

    def drained(self, rowset: RowSet) -> Iterator[tuple[Rows, Array]]:
        """Take a pool's rows out, a piece at a time, with their positions. It needs the exclusive section."""
        while len(rowset):
            positions = rowset.index.nth(np.arange(min(len(rowset), rowset.chunk_rows())))
            rows = rowset.read(positions, admit=False)
            rowset.remove(positions)
            yield rows, positions
            self._context.committer.spill()


class BufferRecount(EmbeddedRecount):
    def stats(self, entry: Entry) -> Stats:
        stats, parts, evicted = super().stats(entry), self.parts[entry.id], self.evicted[entry.id]
        for pool in (part for part in {*parts, *evicted} if part and part.startswith(_PREFIX)):
            stats.bytes += parts[pool].nbytes
            stats.staged += parts[pool].count
            stats.staged_dropped += evicted[pool]
        return stats


class BufferKind(Kind):
    name, article = "buffer", "a buffer"
    recount, copier = BufferRecount, EmbeddedCopier
    rewinds = True

    def live(self, registry: Registry, entry: Entry) -> LiveBuffer:
        return (LiveGroups if entry.has_groups else LiveBuffer)(registry.context, entry)

    def finish_upgrade(self, cursor: Cursor, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.has_groups:
                fill_groups(cursor, entry)


@handles(m.Refresh)
async def refresh(call: Call, request: m.Refresh) -> int:
    def publish() -> int:
        buffer: LiveBuffer = call.store.registry.get_of_kind(request.name, BufferKind.name)
        count = len(buffer.pools)
        buffer.publish()
        buffer.limits.check_room()
        buffer.rate_limit.inserted(count)
        return count

    call.store.registry.get_of_kind(request.name, BufferKind.name)
    return await call.exclusively(lambda _: call.once(publish))


@handles(m.Pin)
def pin(call: Call, request: m.Pin) -> int:
    pins, ids = call.store.registry.get_of_kind(request.name, BufferKind.name).pins, from_bytes(request.ids, "int64")
    count: int = call.once(lambda: pins.pin(ids) if request.pinned else pins.unpin(ids))
    call.reply_when_durable()
    return count
