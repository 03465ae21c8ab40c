"""Staged rows: durable and within the budget, but unseen until they are published."""

from collections.abc import Iterator, Sequence

import numpy as np

from replaydb._core.arguments import label
from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.eviction_log import EvictionLog
from replaydb._engine.rows.rowset import Derived, RowSet
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.entry import Entry
from replaydb._errors import InvalidInput

_PREFIX = "pool:"
_ORDER = {_PREFIX + "reinforce": -1, _PREFIX + "new": 1}  # other pools are published between these, by name


class Staging:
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

    @property
    def largest(self) -> int:
        return max((len(rowset) for rowset, _ in self._pools.values()), default=0)

    @property
    def dropped(self) -> int:
        return sum(log.total for _, log in self._pools.values())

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

    def drop_oldest(self, nbytes: int) -> None:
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
