"""The one write path and the one read path for rows: an index, a cache and a table kept in step."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile

import numpy as np

from replaydb._core.arrays import Array, from_bytes, last_of_each
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Layout, Rows
from replaydb._kernel.commit.changes import (
    Place,
    RowsAppended,
    RowsRemoved,
    RowsReplaced,
    RowsUpdated,
    RowsWritten,
    now,
)
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.index import GROUP, PRIORITY, UNCACHED, VARIABLE_BYTES, Index, IndexColumn
from replaydb._kernel.lock import Stale, in_one_hold
from replaydb._kernel.protocol import MAX_BATCH_BYTES
from replaydb._kernel.rows.cache import Cache
from replaydb._kernel.rows.context import Context
from replaydb._kernel.rows.packed_log import PackedLog
from replaydb._kernel.storage import row_groups
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.row_table import CHUNK_BYTES, GROUP_COLUMN, RowTable

_STORED_COLUMNS = {
    "variable_bytes": VARIABLE_BYTES,
    "priority": PRIORITY,
    GROUP_COLUMN: GROUP,
}  # by their names in the table
ReadTables = Callable[[Array], Awaitable[Rows]]  # by arrival numbers


@dataclass(frozen=True)
class Derived:
    """An extra column of the index that is computed from some of a row's fields."""

    column: IndexColumn
    needs: Sequence[Path]
    compute: Callable[[Rows], Array]
    shape: tuple[int, ...] = ()


class Watcher:
    """Keeps something in step with a RowSet."""

    def added(self, span: slice) -> None: ...

    def removing(self, positions: Array) -> None: ...

    def withdrawn(self, positions: Array) -> None:
        """These rows stay, but users can no longer see them."""

    def replacing(self, positions: Array) -> None: ...

    def replaced(self, positions: Array) -> None: ...

    def renumbered(self) -> None: ...

    def closing(self) -> None: ...


class RowSet:
    """Every method needs the engine's lock."""

    def __init__(self, context: Context, table: RowTable, derived: Sequence[Derived] = ()) -> None:
        self.table, self.layout = table, table.layout
        self.index = Index(self._account)
        self.cache = Cache(context.memory, context.files, self.index, self.layout)
        self.watchers: list[Watcher] = []
        self.nbytes = 0
        self.next_seq = 0
        self.new_priority = 1.0
        self.rewrites = 0  # how often a live row's values were replaced
        self.last_written: Collection[Path] | None = None  # for `Watcher.replaced`: the fields, or None for all
        self.closed = False
        self._context, self._committer, self._derived = context, context.committer, derived
        self._tick = 0
        self.place = Place(table.name, table.collection, table.part)
        self.recency = PackedLog(context.committer, self.place, self.index, "tick")
        self._columns = tuple((column.name, column.form) for column in table.columns)
        if self.layout.sizes_vary:
            self.index.add_column(VARIABLE_BYTES)
        if table.has_groups:
            self.index.add_column(GROUP)
        for rule in derived:
            self.index.add_column(rule.column, rule.shape)

    def __len__(self) -> int:
        return self.index.count

    def load(self, cursor: Cursor, *, recency: bool = False) -> None:
        index = self.index
        needed = {path for rule in self._derived for path in rule.needs}
        fields = [column for column in self.table.columns if column.spec.path in needed]
        stored = {name: column for name, column in _STORED_COLUMNS.items() if column in index}
        for system, rows in self.table.scan(cursor, ["seq", "tick", *stored], fields):
            for name, values in (("seq", system["seq"]), ("tick", system["tick"]), ("id", rows.ids)):
                index.allow(name, int(values.max(initial=0)))
            span = index.append(system["seq"], rows.ids, system["tick"])
            for name, column in stored.items():
                index[column][span] = system[name]
            self._derive(span, rows)
        index.sort()
        self.nbytes = self.size_of(slice(0, index.end))
        if recency:
            self.recency.replay(cursor)
        self._tick = int(index.tick.max(initial=0))
        self.skip_past(max(int(index.seq.max(initial=-1)), self.recency.highest_seq))

    def skip_past(self, seq: int) -> None:
        """A log may still name an evicted row, so its number must not be given to another."""
        self.next_seq = max(self.next_seq, seq + 1)

    def close(self) -> None:
        for watcher in self.watchers:
            watcher.closing()
        self.closed = True
        self.cache.close()
        self._context.memory.need(self, 0)

    def _account(self) -> None:
        self._context.memory.need(self, 0 if self.closed else self.index.nbytes)

    def _derive(self, where: slice | Array, rows: Rows) -> None:
        for rule in self._derived:
            self.index[rule.column][where] = rule.compute(rows)

    def sizes(self, positions: Array) -> Array:
        if not self.layout.sizes_vary:
            return np.full(len(positions), self.layout.fixed_bytes)
        sizes: Array = self.index[VARIABLE_BYTES][positions].astype(np.int64) + self.layout.fixed_bytes
        return sizes

    def size_of(self, where: slice | Array) -> int:
        count = where.stop - where.start if isinstance(where, slice) else len(where)
        if not self.layout.sizes_vary:
            return count * self.layout.fixed_bytes
        sizes = self.index[VARIABLE_BYTES][where]
        return count * self.layout.fixed_bytes + int(sizes.item() if count == 1 else sizes.sum(dtype=np.int64))

    def _next_tick(self) -> int:
        self._tick += 1
        self.index.allow("tick", self._tick)
        return self._tick

    def append(self, rows: Rows, groups: Array | None = None) -> slice:
        index, first = self.index, self.next_seq
        if index.sparse:
            index.compact()
            for watcher in self.watchers:
                watcher.renumbered()
        self.next_seq += len(rows)
        index.allow("seq", self.next_seq)
        index.allow("id", rows.ids.item() if len(rows) == 1 else int(rows.ids.max()))
        seqs = np.arange(first, self.next_seq)
        span = index.append(seqs, rows.ids, self._next_tick())
        if groups is not None:
            index[GROUP][span] = groups
        self._store(RowsAppended, span, seqs, rows, self.new_priority)
        for watcher in self.watchers:
            watcher.added(span)
        self._context.memory.settle()
        return span

    def replace(self, positions: Array, rows: Rows) -> None:
        """Give live rows new values. They keep their ids and their places in the order of arrival."""
        index = self.index
        for watcher in self.watchers:
            watcher.replacing(positions)
        self._forget(positions)
        index.tick[positions] = self._next_tick()
        priorities = index[PRIORITY][positions] if PRIORITY in index else np.ones(len(rows))
        for offset, priority in enumerate(priorities.tolist()):
            one = positions[offset : offset + 1]
            self._store(RowsReplaced, one, index.seq[one].astype(np.int64), rows.between(offset, offset + 1), priority)
        self._rewritten(positions, None)

    def update(self, positions: Array, patch: Rows) -> None:
        """Give some fields of distinct live rows new values. Their times, recency and priorities stay."""
        for watcher in self.watchers:
            watcher.replacing(positions)
        step = self.chunk_rows()
        for start in range(0, len(positions), step):
            self._update(positions[start : start + step], patch.between(start, start + step))
        self._rewritten(positions, patch.layout.number.keys())

    def _rewritten(self, positions: Array, fields: Collection[Path] | None) -> None:
        self.rewrites += 1
        self.last_written = fields
        self.cache.note_rewrite()
        for watcher in self.watchers:
            watcher.replaced(positions)

    def _update(self, positions: Array, patch: Rows) -> None:
        uncached = self.index.slot.take(positions) == UNCACHED
        if uncached.any() and self._derive_unread(positions, patch):
            self.cache.losses += 1  # a fetch that is under way must not cache the old values
            if len(cached := np.flatnonzero(~uncached)):
                self._rewrite(positions[cached], patch.take(cached))
        else:
            self._rewrite(positions, patch)
        nbytes = self.size_of(positions)
        columns = tuple(self._columns[self.layout.number[path]] for path in patch.layout.number)
        if not any(form in ("array", "list") for _, form in columns):  # for these DuckDB writes the whole row anew
            nbytes = len(patch) * patch.layout.fixed_bytes + int(patch.variable_bytes().sum())
        seqs = self.index.seq[positions].astype(np.int64).tobytes()
        sizes = self.index[VARIABLE_BYTES][positions].astype(np.int64).tobytes() if patch.layout.sizes_vary else b""
        self._committer.record(RowsUpdated(self.place, columns, seqs, patch.pack(), sizes), nbytes)
        self._committer.pending.freed_bytes += nbytes

    def _derive_unread(self, positions: Array, patch: Rows) -> bool:
        """Bring the index up to date from the patch alone, if that is possible, so that no row need be fetched."""
        paths = patch.layout.number.keys()
        rules = [rule for rule in self._derived if not paths.isdisjoint(rule.needs)]
        if patch.layout.sizes_vary or not all(paths >= set(rule.needs) for rule in rules):
            return False
        for rule in rules:
            self.index[rule.column][positions] = rule.compute(patch)
        return True

    def _rewrite(self, positions: Array, patch: Rows) -> None:
        rows = self.read(positions, admit=False)
        rows.patch(slice(None), patch)
        self.nbytes -= self.size_of(positions)
        self.cache.release(positions)
        self._hold(positions, rows)

    def _store(
        self, kind: type[RowsAppended | RowsReplaced], where: slice | Array, seqs: Array, rows: Rows, priority: float
    ) -> None:
        nbytes = self._hold(where, rows)
        groups = self.index[GROUP][where].tobytes() if self.table.has_groups else b""
        self._committer.record(
            kind(self.place, self._columns, seqs.tobytes(), rows.pack(), self._tick, now(), priority, groups), nbytes
        )

    def _hold(self, where: slice | Array, rows: Rows) -> int:
        """Enter these values in the index and the cache. Returns the bytes that the rows take."""
        if self.layout.sizes_vary:
            self.index[VARIABLE_BYTES][where] = rows.variable_bytes()
        self._derive(where, rows)
        nbytes = self.size_of(where)
        self.nbytes += nbytes
        self.cache.admit(where, rows)
        return nbytes

    def remove(self, positions: Array) -> int:
        """Returns the bytes that they took. Positions stay valid until the next append."""
        for watcher in self.watchers:
            watcher.removing(positions)
        nbytes = self._forget(positions)
        self.index.remove(positions)
        seqs = self.index.seq[positions].astype(np.int64).tobytes()
        self._committer.record(RowsRemoved(self.place, seqs), len(seqs))
        return nbytes

    def _forget(self, positions: Array) -> int:
        nbytes = self.size_of(positions)
        self.nbytes -= nbytes
        self._committer.pending.freed_bytes += nbytes
        self.cache.release(positions)
        return nbytes

    def touch(self, positions: Array) -> None:
        tick = self._next_tick()
        self.index.tick[positions] = tick
        self.recency.note(positions, tick)

    def check_size(self, positions: Array) -> None:
        if len(positions) * self.layout.most_bytes > MAX_BATCH_BYTES or (
            self.layout.sizes_vary and self.size_of(positions) > MAX_BATCH_BYTES
        ):
            raise InvalidInput(f"One call returns at most {MAX_BATCH_BYTES >> 30} GiB of rows. Ask for fewer.")

    def read(self, positions: Array, *, admit: bool = True) -> Rows:
        return in_one_hold(self.fetch(positions, admit=admit))

    async def fetch(self, positions: Array, *, admit: bool = True, scattered: bool = False) -> Rows:
        """These rows, as they are now. If more `scattered` reads will follow, a cache on the disk is worth mapping."""
        index = self.index
        self.check_size(positions)
        slots, ids = index.slot.take(positions), index.id.take(positions)
        complete = self.cache.count == index.count or slots.min(initial=0) != UNCACHED
        hits = slice(None) if complete else np.flatnonzero(slots != UNCACHED)
        if (cached := self.cache.gather(slots[hits], ids[hits], scattered)) is None:
            return await self.fetch(positions, admit=admit)
        if isinstance(hits, slice):
            return cached
        rows, misses = Rows.blank(self.layout, ids), np.flatnonzero(slots == UNCACHED)
        rows.put(hits, cached)
        seqs, places = np.unique(index.seq[positions[misses]].astype(np.int64), return_inverse=True)
        rows.put(misses, (await self.fetch_uncached(seqs, ids[misses[last_of_each(places)]], admit)).take(places))
        return rows

    def read_cached(self, positions: Array) -> Rows | None:
        """These rows, unless some would have to be fetched."""
        slots = self.index.slot.take(positions)
        if self.cache.count < self.index.count and slots.min(initial=0) == UNCACHED:
            return None
        return self.cache.gather(slots, self.index.id.take(positions), False)

    async def fetch_uncached(self, seqs: Array, ids: Array, admit: bool) -> Rows:
        """Uncached rows, by their sorted and distinct arrival numbers."""
        index, rewrites, losses = self.index, self.rewrites, self.cache.losses
        fetched = await fetch(self._committer, self.place, self.layout, seqs, self._read_tables)
        fetched.ids = ids
        # A row that was given new values meanwhile is in the cache already, unless the cache has lost rows.
        if admit and not self.closed and (self.rewrites == rewrites or self.cache.losses == losses):
            found = index.find_seqs(seqs)
            wanted = np.flatnonzero((found >= 0) & (index.slot[found] == UNCACHED))
            self.cache.admit(found[wanted], fetched if len(wanted) == len(seqs) else fetched.take(wanted))
        return fetched

    async def _read_tables(self, seqs: Array) -> Rows:
        pieces = row_groups.fetches(seqs, self.nbytes // max(len(self), 1), self._context.memory.limit)
        return await self._committer.fetch(partial(self.table.fetch, pieces=pieces))

    def chunk_rows(self) -> int:
        """How many rows make a piece of a large read."""
        return max(1, CHUNK_BYTES * len(self) // max(self.nbytes, 1))

    def still_current(self) -> None:
        if self.closed:
            raise Stale


async def fetch(committer: Committer, place: Place, layout: Layout, seqs: Array, read_tables: ReadTables) -> Rows:
    """The rows with these sorted and distinct arrival numbers, as they are now."""
    changes = [c for c in committer.unwritten() if isinstance(c, RowsWritten | RowsUpdated) and c.place == place]
    rows = await _as_written(layout, seqs, [c for c in changes if isinstance(c, RowsWritten)], read_tables)
    since_update = dropwhile(lambda change: isinstance(change, RowsWritten), changes)
    return _patched(rows, seqs, [c for c in since_update if not isinstance(c, RowsAppended)])


async def _as_written(layout: Layout, seqs: Array, written: Sequence[RowsWritten], read_tables: ReadTables) -> Rows:
    unsaved = from_bytes(b"".join(change.seqs for change in written), "int64")
    in_tables = ~np.isin(seqs, unsaved)
    if in_tables.all():
        return await read_tables(seqs)
    rows = Rows.blank(layout, np.zeros(len(seqs), np.int64))
    starts = np.cumsum([0] + [len(change.rows) for change in written])
    offsets = np.flatnonzero(np.isin(unsaved, seqs))
    changes, firsts = np.unique(starts.searchsorted(offsets, "right") - 1, return_index=True)
    for change, some in zip(changes, np.split(offsets, firsts[1:]), strict=True):  # later versions win
        rows.put(seqs.searchsorted(unsaved[some]), Rows.unpack(written[change].rows).take(some - starts[change]))
    if in_tables.any():
        rows.put(np.flatnonzero(in_tables), await read_tables(seqs[in_tables]))
    return rows


def _patched(rows: Rows, seqs: Array, changes: Sequence[RowsUpdated | RowsWritten]) -> Rows:
    """The changes are oldest first."""
    for change in changes:
        changed = from_bytes(change.seqs, "int64")
        places = seqs.searchsorted(changed).clip(max=len(seqs) - 1)
        if len(wanted := np.flatnonzero(seqs[places] == changed)):
            rows.patch(places[wanted], Rows.unpack(change.rows).take(wanted))
    return rows
