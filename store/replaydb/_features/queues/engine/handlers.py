"""Adding groups, leasing them to consumers and room to writers, and moving them on."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from replaydb._core.arguments import brief
from replaydb._core.arrays import NO_POSITIONS, Array, from_bytes
from replaydb._core.embedding import CODE
from replaydb._core.errors import ClaimLost, InvalidInput
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.rows.packing import Packer
from replaydb._features.queues import messages as m
from replaydb._features.queues.engine.collection import Grouped, members_of
from replaydb._features.queues.engine.grants import Grant, Leases
from replaydb._features.queues.engine.leasable import Leasable
from replaydb._features.queues.engine.moves import (
    DROP_ADVICE,
    Move,
    buffer_named,
    carry_out,
    check_fit,
    grouping,
    lack_of_room,
)
from replaydb._kernel import protocol as p
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.dispatch import Call, handles, handles_spooled
from replaydb._kernel.handlers.rows import received
from replaydb._kernel.handlers.selection import matching
from replaydb._kernel.handlers.state import write_state
from replaydb._kernel.storage.cursor import Cursor

_FILTER_PAUSE = 0.01  # between the queries of a consumer that waits while others write


def _leases(call: Call) -> Leases:
    return call.store.registry.held(Leases)


def _own(call: Call, token: str) -> Grant | None:
    lease = _leases(call).by_token.get(token)
    return lease if lease and lease.holder.client == call.client.holder.client else None


def _standing(call: Call, token: str) -> Grant | None:
    """The lease that an earlier try of this request was granted."""
    leases = _leases(call)
    if leases.has_ended(token):
        raise ClaimLost("The lease ended before its holder heard of it. Ask again.")
    return leases.by_token.get(token)


# Adding


@handles(m.LeaseRoom)
async def lease_room(call: Call, request: m.LeaseRoom) -> p.Held | None:
    def attempt() -> p.Held | None:
        buffer = buffer_named(call, request.name)
        if _standing(call, request.token) or buffer.settings.evict != "none":
            return None
        nbytes = request.count * buffer.rows.layout.fixed_bytes + request.variable_bytes
        if not (held := lack_of_room(call, buffer, request.count, nbytes)):
            room = Grant(request.token, buffer.entry.id, NO_POSITIONS, request.count, nbytes, call.client.holder)
            _leases(call).grant(room)
        return held

    if not (held := await call.until_free(request.wait, attempt)):
        call.reply_when_kept()
    return held


@handles(m.ListGroups)
def list_groups(call: Call, request: m.ListGroups) -> bytes:
    members = members_of(buffer := buffer_named(call, request.name))
    ids: Array = buffer.index.id[members.of(np.flatnonzero(members.is_head[: buffer.index.end]))]
    return ids.astype(np.int64).tobytes()


@handles_spooled(m.AppendGroups)
def append_groups(call: Call, cursor: Cursor, part: m.AppendGroups) -> None:
    buffer = buffer_named(call, part.name)
    rows, sizes = buffer.conformed(received(call, buffer, part.rows)), np.array(part.sizes, np.int64)
    if not (isinstance(buffer, Grouped) and buffer.settings.grouped and 0 < len(rows) == sizes.sum()):
        raise InvalidInput(f"These rows do not make groups that {part.name!r} can take.")
    check_fit(buffer, int(sizes.max()), 0)
    buffer.append_groups(rows, sizes)
    buffer.limits.check_room()


@handles(m.AddGroup)
async def add_group(call: Call, request: m.AddGroup) -> None:
    def add(cursor: Cursor | None) -> None:
        if cursor:
            settings = buffer_named(call, request.name).settings
            is_default = settings.evict == "lru" and not settings.lru_chosen  # so nobody asked to lose groups
            call.store.registry.change(cursor, grouping(request.name, evict="none" if is_default else settings.evict))
        buffer = buffer_named(call, request.name)
        assert isinstance(buffer, Grouped)
        if not len(rows := buffer.conformed(received(call, buffer, request.rows))):
            raise InvalidInput("A group needs at least one row.")
        check_fit(buffer, len(rows), len(rows) * buffer.rows.layout.fixed_bytes + int(rows.variable_bytes().sum()))
        buffer.append_groups(rows, np.array([len(rows)]))
        if request.priorities is not None:
            buffer.priorities.set_by_id(rows.ids, from_bytes(request.priorities, "float64"))
        if request.room and _own(call, request.room):
            _leases(call).end(request.room)

    await call.keep_pace()
    if call.is_repeat or buffer_named(call, request.name).settings.grouped:
        call.once(lambda: add(None))
    else:
        await call.exclusively(lambda cursor: call.once(lambda: add(cursor)))
    call.reply_when_durable()


# Taking


@handles(m.LeaseRows)
async def lease_rows(call: Call, request: m.LeaseRows) -> p.Drawn | p.Held | m.Dropped:
    store, deadline = call.store, time.monotonic() + min(request.wait, p.LONGEST_WAIT)
    while True:
        version = store.committer.version
        dropped = await _drop_failing(call, request)
        if dropped and not isinstance(dropped, p.Held):
            call.reply_when_kept()
            return m.Dropped(dropped)
        buffer, allowed = await _passing(call, request, request.filter)
        if not isinstance(chosen := _lease(call, buffer, request, allowed), p.Held):
            call.reply_when_kept()
            leasable = _leases(call).leasable(buffer)
            groups = buffer.members.groups_of(chosen).tobytes() if isinstance(buffer, Grouped) else b""
            return p.Drawn(buffer.decoded(await leasable.fetch(chosen)).pack(), groups=groups)
        if (left := deadline - time.monotonic()) <= 0:
            return dropped if isinstance(dropped, p.Held) else chosen
        unchanged = request.filter is None or version == store.committer.version
        await store.lock.progress(left if unchanged else min(left, _FILTER_PAUSE))


async def _passing(call: Call, request: m.LeaseRows, filter: p.Filter | None) -> tuple[LiveCollection, Array | None]:
    """The buffer, and the sorted positions of its rows that pass, if there is a filter."""
    buffer = buffer_named(call, request.name)
    among = await matching(call, buffer, filter, partial(_lacks_fields, buffer, request.require))
    buffer.rows.still_current()
    return buffer, None if filter is None else among.listed()


def _lacks_fields(buffer: LiveCollection, names: list[str]) -> bool:
    return not all(_paths_of(buffer, name) for name in names)


def _paths_of(collection: LiveCollection, name: str) -> tuple[Path, ...]:
    """The stored fields of which a row needs one to have this field, or this dict of fields."""
    settings = collection.settings
    paths = tuple(s.path for s in collection.layout.specs if name in (s.name, s.path[0]))
    names = settings.only if settings.names is None else settings.names
    if not paths and (settings.declared or (names is not None and name.partition(".")[0] not in names)):
        raise InvalidInput(f"require names {name!r}, which is not a field of {collection.entry.name!r}.")
    return (CODE,) if paths and name == settings.embedding else paths


def _lease(call: Call, buffer: LiveCollection, request: m.LeaseRows, allowed: Array | None) -> Array | p.Held:
    leases = _leases(call)
    leasable = leases.leasable(buffer)
    if lease := _standing(call, request.token):
        return leasable.held(lease.ids)
    if not isinstance(positions := _choose(leasable, request, allowed), p.Held):
        buffer.rows.check_size(positions)
        leasable.withhold(positions)
        ids = buffer.index.id[positions].astype(np.int64)
        leases.grant(Grant(request.token, buffer.entry.id, ids, 0, 0, call.client.holder))
        buffer.rate_limit.sampled(len(positions))
        call.store.lock.announce()
    return positions


def _choose(leasable: Leasable, request: m.LeaseRows, allowed: Array | None) -> Array | p.Held:
    buffer, settings = leasable.collection, leasable.collection.settings
    fewest = request.count * (1 if settings.grouped else settings.group_size or 1)
    if fewest > (settings.capacity or np.inf):
        raise InvalidInput(
            f"{request.name!r} has capacity={settings.capacity:,}, so it can never hold the "
            f"{fewest:,} rows that were asked for. Take fewer."
        )
    required, leasable.passed_over = [_paths_of(buffer, name) for name in request.require], 0
    if not all(required):
        missing, known = request.require[required.index(())], [spec.name for spec in buffer.entry.specs]
        return p.Held(f"a first row with the field {missing!r}; its fields are {brief(known)}")
    if len(heads := leasable.oldest(request.count, required, allowed)) == request.count:
        return leasable.members.of(heads)
    complete, leased = leasable.census()
    unit = ("complete group" if buffer.entry.has_groups else "row") + "s" * (request.count != 1)
    reason = f"{request.count:,} {unit} to take; of the {complete:,} that it holds, {leased:,} are leased and "
    reason += f"{len(heads):,} qualify"
    if unfinished := leasable.members.unfinished_rows():
        reason += f", and {unfinished:,} more rows are in unfinished groups"
    if settings.evict == "none" and buffer.limits.passed(*leasable.mean_group()):
        reason += ". It is full, so no more can arrive"
    if allowed is not None:
        leasable.passed_over = complete - leased - len(leasable.free_among(allowed))
    if leasable.passed_over and request.drop is None:
        reason += f". {leasable.passed_over:,} do not pass where= or having=. If they are stale, {DROP_ADVICE}"
    return p.Held(reason)


async def _drop_failing(call: Call, request: m.LeaseRows) -> int | p.Held:
    """Returns how many groups went. A condition that gives NULL has not failed, since a value may be yet to come."""
    if request.drop is None or request.filter is None or _standing(call, request.token):
        return 0
    buffer, allowed = await _passing(call, request, request.filter)
    complete, leased = (leasable := _leases(call).leasable(buffer)).census()
    if allowed is None or complete - leased == len(leasable.free_among(allowed)):
        return 0
    dropped = 0
    for reason, filter in _failures(request.filter):
        if isinstance(count := await _drop(call, request, reason, filter), p.Held):
            return dropped or count
        dropped += count
    return dropped


def _failures(filter: p.Filter) -> list[tuple[str, p.Filter]]:
    """Each way to fail it, with a filter for the rows that do. Both clauses stay in each, to use up the parameters."""
    where, having = filter.where, filter.having
    failures = [(f"where: {where}", f"NOT (\n{where}\n)", having and f"true OR (\n{having}\n)")] * (where != "true")
    failures += [(f"having: {having}", f"true OR (\n{where}\n)", f"NOT (\n{having}\n)")] * (having is not None)
    return [(reason, p.Filter(where, filter.params, having)) for reason, where, having in failures]


async def _drop(call: Call, request: m.LeaseRows, reason: str, filter: p.Filter) -> int | p.Held:
    buffer, failing = await _passing(call, request, filter)
    assert request.drop and failing is not None
    if not len(failing) or not all(required := [_paths_of(buffer, name) for name in request.require]):
        return 0
    into, ids, heads = request.drop.into, buffer.index.id[failing].astype(np.int64), NO_POSITIONS

    def plan() -> Move:
        nonlocal heads
        leasable = _leases(call).leasable(source := buffer_named(call, request.name))
        heads = leasable.free_around(leasable.held(ids), required)
        positions = leasable.members.of(heads)
        is_told = into is not None and m.REASON not in into.without
        return Move(call, source, positions, into, _reasons(reason, len(positions)) if is_told else None)

    return await carry_out(call, plan, lambda _: len(heads))


def _reasons(reason: str, count: int) -> Rows:
    one = Packer.of(Layout.of([Spec(m.REASON, "text")])).pack_columns({m.REASON: [reason]}, 1)
    return one.take(np.zeros(count, np.int64))


# Ending


@handles(m.EndLease)
def end_lease(call: Call, write: m.EndLease) -> None:
    leases = _leases(call)
    if _own(call, write.token) or write.token not in leases.by_token:
        leases.end(write.token)


@handles(m.FinishLease)
async def finish_lease(call: Call, request: m.FinishLease) -> int | p.Held:
    def plan() -> Move | None:
        if (lease := _own(call, request.token)) is None:
            return None
        buffer = call.store.registry.get(call.store.registry.name_of(lease.collection))
        return Move(call, buffer, _leases(call).leasable(buffer).held(lease.ids), request.into)

    def conclude(_: int) -> int:
        _leases(call).end(request.token)
        return 1

    return await _remove(call, request, plan, conclude)


@handles(m.MoveRows)
async def move_rows(call: Call, request: m.MoveRows) -> int | p.Held:
    def plan() -> Move:
        buffer = buffer_named(call, request.name)
        found = buffer.index.find_ids(from_bytes(request.ids, "int64"))
        positions = members_of(buffer).around(found[found >= 0])
        if request.spares_leased:
            positions = _leases(call).leasable(buffer).unleased(positions)
        return Move(call, buffer, positions, request.into)

    return await _remove(call, request, plan, lambda count: count)


async def _remove(
    call: Call, request: m.Removal, plan: Callable[[], Move | None], conclude: Callable[[int], int]
) -> int | p.Held:
    def with_state(count: int) -> int:
        write_state(call, p.SetState(p.USER_STATE, request.state))
        return conclude(count)

    if request.into:
        await call.keep_pace()
    deadline = time.monotonic() + min(request.wait, p.LONGEST_WAIT)
    while isinstance(answer := await carry_out(call, plan, with_state), p.Held):
        if (left := deadline - time.monotonic()) <= 0:
            return answer
        await call.store.lock.progress(left)
    call.reply_when_durable()
    return answer
