"""Moving whole groups from one buffer to another in one commit, and what any group needs of the buffer it enters."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import Array
from replaydb._core.embedding import stored_layout
from replaydb._core.errors import InvalidInput
from replaydb._core.rows import packing
from replaydb._core.rows.fields import MAX_ROW_BYTES, Spec
from replaydb._core.rows.layout import Layout, Rows
from replaydb._features.queues import messages as m
from replaydb._features.queues.engine.collection import Grouped, members_of
from replaydb._features.queues.engine.grants import Leases
from replaydb._features.queues.engine.members import by_group, starts_of
from replaydb._kernel import protocol as p
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.dispatch import Call
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.row_table import CHUNK_BYTES

DROP_ADVICE = "drop them with take(..., drop=True) or take(..., drop=archive), or with delete(where=...)"

_LARGEST_PIECE = 2 * CHUNK_BYTES  # a larger move goes to the tables a piece at a time, in one transaction


def buffer_named(call: Call, name: str) -> LiveCollection:
    buffer: LiveCollection = call.store.registry.get_of_kind(name, "buffer")
    return buffer


def grouping(name: str, **settings: str) -> p.Open:
    """The change that a buffer needs before its first group of any size."""
    return p.Open(name, "buffer", {"grouped": True, **settings})


def check_fit(buffer: LiveCollection, count: int, nbytes: int) -> None:
    """Of rows that must be held all at once."""
    settings = buffer.settings
    if count > (settings.capacity or np.inf):
        limit = f"capacity={settings.capacity:,}"
    elif nbytes > (settings.budget or np.inf):
        limit = f"a budget of {settings.budget:,} bytes"
    else:
        return
    raise InvalidInput(
        f"{count:,} rows of {nbytes:,} bytes would not fit even an empty {buffer.entry.name!r}, which has {limit}. "
        "Give it fewer at a time, or raise its limit."
    )


def lack_of_room(call: Call, buffer: LiveCollection, count: int, nbytes: int) -> p.Held | None:
    """What these rows must wait for in a buffer that never evicts."""
    check_fit(buffer, count, nbytes)
    leases = call.store.registry.held(Leases)
    promised_rows, promised_bytes = leases.room_promised(buffer.entry.id)
    if not (limit := buffer.limits.passed(promised_rows + count, promised_bytes + nbytes)):
        return None
    unfinished, passed_over = members_of(buffer).unfinished_rows(), leases.passed_over(buffer)
    stuck = f", {unfinished:,} of them in unfinished groups" * bool(unfinished)
    advice = "Take or delete some, raise the limit, or let it drop rows with evict='fifo'"
    if passed_over:
        advice = f"The last take passed over {passed_over:,} groups. If they are stale, {DROP_ADVICE}"
    holds = f"has {limit} and holds {len(buffer):,} rows{stuck}"
    return p.Held(f"room in {buffer.entry.name!r}: it is full and never evicts, {holds}. {advice}")


class Move:
    """Rows on their way out of a buffer, to another or to nowhere. It is valid until the next `await`.

    Their positions are those of whole groups, one after another. They keep their ids and their groups.
    """

    def __init__(
        self,
        call: Call,
        source: LiveCollection,
        positions: Array,
        into: m.Destination | None,
        patch: Rows | None = None,
    ) -> None:
        """`patch` has more fields to add, for each position."""
        self._call, self._registry = call, call.store.registry
        self._source, self._positions, self._into = source, positions, into
        self._changes: list[p.Open | p.Define] = []
        self._is_large = False
        if into is not None and (target := buffer_named(call, into.name)) is source:
            raise InvalidInput(f"Rows cannot move from {into.name!r} into itself. To change them, use update.")
        if into is None or not len(positions):
            self._into = None
            return
        self._target, self._is_large = target, source.rows.size_of(positions) > _LARGEST_PIECE
        self._patches = [rows for rows in (patch, self._added(into)) if rows is not None]
        replaced = [*into.without, *(path for rows in self._patches for path in rows.layout.number)]
        self._carried = {
            path for path in source.layout.number if not any(path[: len(other)] == other for other in replaced)
        }
        self._plan_fields()
        members = members_of(source)
        heads = members.heads_of(positions)
        starts = np.flatnonzero(np.diff(heads, prepend=-1))
        self._sizes, self._are_complete = np.diff(starts, append=len(positions)), members.is_head[heads[starts]]
        if isinstance(source, Grouped) and not target.settings.grouped:
            self._registry.plan(change := grouping(into.name))  # which may refuse it
            self._changes.append(change)

    def _added(self, into: m.Destination) -> Rows | None:
        """The caller's fields, for each position."""
        if into.fields is None or not len(rows := Rows.unpack(into.fields, trusted=False)):
            return None
        if into.for_all:
            return rows.take(np.zeros(len(self._positions), np.int64))
        ids, order = self._source.index.id[self._positions], rows.ids.argsort(kind="stable")
        rows = rows.take(order[rows.ids.searchsorted(ids, "right", order) - 1])
        if (rows.ids != ids).any():
            raise InvalidInput(
                "fields= has a value for each id, but the other rows of their groups move too. Give the ids of whole "
                "groups, or one value for all."
            )
        return rows

    def _plan_fields(self) -> None:
        """The target learns the fields that it lacks. Those that it may not have are left to `_converted`."""
        target, settings = self._target, self._target.settings
        offered = [spec for spec in self._source.layout.specs if spec.path in self._carried]
        offered += [spec for rows in self._patches for spec in rows.layout.specs]
        kept = [names for names in (settings.names, settings.only) if names is not None]
        allowed = {s.path: replace(s, late=None) for s in offered if all(s.path[0] in names for names in kept)}
        change, self._layout = p.Define(target.entry.name, tuple(allowed.values())), target.layout
        if not settings.declared and (plan := self._registry.plan(change)):
            self._changes.append(change)
            self._layout = Layout.of(plan[2])

    @property
    def needs_transaction(self) -> bool:
        return self._is_large or bool(self._changes)

    def held(self) -> p.Held | None:
        """What it must wait for."""
        if self._into is None:
            return None
        target, settings = self._target, self._target.settings
        if reason := target.rate_limit.holds_writer(len(target)):
            return p.Held(f"{target.entry.name!r} to have {reason}")
        if settings.evict != "none":
            return None
        nbytes = sum(int(self._costs(rows).sum()) for rows, _ in self._pieces()) if settings.budget else 0
        return lack_of_room(self._call, target, len(self._positions), nbytes)

    def run(self, cursor: Cursor | None) -> int:
        """Returns the number of rows. Unless it `needs_transaction`, it can fail only before its first change."""
        source, committer = self._source, self._call.store.committer
        if self._into is not None:
            for change in self._changes:
                assert cursor
                self._registry.change(cursor, change)
            target = buffer_named(self._call, self._into.name)
            for rows, groups in self._pieces():
                self._deliver(target, target.conformed(rows), groups)
                if cursor:
                    committer.spill()
            target.rate_limit.inserted(len(self._positions))
        if len(self._positions):
            source.rows.remove(self._positions)
            source.context.announce()
        return len(self._positions)

    def _deliver(self, target: LiveCollection, rows: Rows, groups: slice) -> None:
        sizes = self._sizes[groups]
        check_fit(target, int(sizes.max()), int(by_group(np.add, self._costs(rows), sizes).max()))
        leased = [lease.ids for lease in self._registry.held(Leases).within(target.entry.id)]
        if target.editor().count_doomed(rows.ids) or (leased and np.isin(rows.ids, np.concatenate(leased)).any()):
            # The ids are in use there, as after a restore of the source alone.
            rows.ids = self._call.store.ids.reserve(len(rows))[0] + np.arange(len(rows))
        for part in target.parts:
            part.forget(rows.ids)
        if isinstance(self._source, Grouped) and isinstance(target, Grouped):
            target.append_groups(rows, sizes, self._are_complete[groups])
        else:
            target.append(rows)

    def _costs(self, rows: Rows) -> Array:
        settings = self._target.settings
        stored = stored_layout(self._layout, settings.embedding, settings.bits, settings.keep_exact)
        costs: Array = rows.variable_bytes() + stored.fixed_bytes
        if costs.max() > MAX_ROW_BYTES:
            raise InvalidInput(f"With fields=, a row would be larger than the limit of {MAX_ROW_BYTES >> 20} MiB.")
        return costs

    def _pieces(self) -> Iterator[tuple[Rows, slice]]:
        """The rows in the target's fields, with the groups that they are."""
        if not self._is_large:
            yield self._whole, slice(None)
            return
        edges = np.append(starts_of(self._sizes), len(self._positions))
        pieces = by_group(np.add, self._source.rows.sizes(self._positions), self._sizes).cumsum() // CHUNK_BYTES
        for first, last in pairwise([*np.flatnonzero(np.diff(pieces, prepend=-1)).tolist(), len(pieces)]):
            yield self._converted(edges[first], edges[last]), slice(first, last)

    @cached_property
    def _whole(self) -> Rows:
        return self._converted(0, len(self._positions))

    def _converted(self, start: int, stop: int) -> Rows:
        stored = self._source.decoded(self._source.rows.read(self._positions[start:stop], admit=False))
        moved = Rows.blank(self._layout, stored.ids.astype(np.int64))
        for spec in stored.layout.specs:
            if spec.path in self._carried:
                self._copy(spec, stored, moved)
        for rows in self._patches:
            for spec in rows.layout.specs:
                self._copy(spec, rows.between(start, stop), moved)
        return moved

    def _copy(self, spec: Spec, rows: Rows, moved: Rows) -> None:
        """One field, as `extend` would take its values."""
        path, only, absent = spec.path, self._target.settings.only, rows.absent(spec.path)
        if absent.all() or (only is not None and path[0] not in only):
            return
        if path not in moved.layout.number:
            raise InvalidInput(
                f"Field {spec.name!r} is not one of the fields declared for {self._target.entry.name!r}. Declare it "
                f"there, or leave it behind with fields={{{path[0]!r}: None}}."
            )
        wanted = moved.layout.specs[moved.layout.number[path]]
        if (wanted.describe(), wanted.variable) != (spec.describe(), spec.variable):
            values = rows.conformed(rows.layout.only([path])).columns()[path]
            column = [None if gap else value for value, gap in zip(values, absent, strict=True)]
            packer = packing.Packer.of(Layout.of([replace(wanted, widens=False)]))
            rows = packer.pack_columns({path: column}, len(rows))
        moved.assign(path, rows.stored(path), rows.absent(path))


async def carry_out(call: Call, plan: Callable[[], Move | None], conclude: Callable[[int], int]) -> int | p.Held:
    """Make the move once, and with it whatever `conclude` does, which gives the answer. Without a move that is 0."""

    def attempt(cursor: Cursor | None) -> int | p.Held | None:
        if call.is_repeat or (move := plan()) is None:
            return call.once(lambda: 0)
        if cursor is None and move.needs_transaction:
            return move.held()
        return move.held() or call.once(lambda: conclude(move.run(cursor)))

    if (answer := attempt(None)) is None:
        answer = await call.exclusively(attempt)
    assert answer is not None
    return answer
