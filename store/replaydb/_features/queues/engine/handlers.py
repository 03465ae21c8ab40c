"""Leasing a buffer's groups to consumers, and its room to writers."""

import time
from functools import partial

import numpy as np

from replaydb._core.arguments import brief
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.embedding import CODE
from replaydb._core.errors import ClaimLost, InvalidInput
from replaydb._core.rows.fields import Path
from replaydb._features.queues import messages as m
from replaydb._features.queues.engine.collection import Grouped
from replaydb._features.queues.engine.grants import Grant, Leases
from replaydb._features.queues.engine.leasable import Leasable
from replaydb._kernel import protocol as p
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.dispatch import Call, handles
from replaydb._kernel.handlers.selection import matching
from replaydb._kernel.handlers.state import write_state

_FILTER_PAUSE = 0.01  # between the queries of a consumer that waits while others write


@handles(m.LeaseRows)
async def lease_rows(call: Call, request: m.LeaseRows) -> p.Drawn | p.Held:
    store, deadline = call.store, time.monotonic() + min(request.wait, p.LONGEST_WAIT)
    while True:
        buffer, version = _buffer(call, request.name), store.committer.version
        awaits_fields = partial(_lacks_fields, buffer, request.require)
        among = await matching(call, buffer, request.filter, awaits_fields)
        chosen = _lease(call, buffer, request, None if request.filter is None else among.listed())
        if not isinstance(chosen, p.Held):
            call.reply_when_kept()
            return p.Drawn((await buffer.deliver(chosen, use=False)).pack())
        if (left := deadline - time.monotonic()) <= 0:
            return chosen
        unchanged = request.filter is None or version == store.committer.version
        await store.lock.progress(left if unchanged else min(left, _FILTER_PAUSE))


def _lacks_fields(buffer: LiveCollection, names: list[str]) -> bool:
    return not all(_paths_of(buffer, name) for name in names)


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


def _buffer(call: Call, name: str) -> LiveCollection:
    buffer: LiveCollection = call.store.registry.get_of_kind(name, "buffer")
    return buffer


def _leases(call: Call) -> Leases:
    return call.store.registry.held(Leases)


def _standing(call: Call, token: str) -> Grant | None:
    """The lease that an earlier try of this request was granted."""
    leases = _leases(call)
    if leases.has_ended(token):
        raise ClaimLost("The lease ended before its holder heard of it. Ask again.")
    return leases.by_token.get(token)


def _choose(leasable: Leasable, request: m.LeaseRows, allowed: Array | None) -> Array | p.Held:
    collection, size = leasable.collection, leasable.members.size
    if request.count * size > (collection.settings.capacity or np.inf):
        raise InvalidInput(
            f"{request.name!r} has capacity={collection.settings.capacity:,}, so it can never hold the "
            f"{request.count * size:,} rows that were asked for. Take fewer."
        )
    required = [_paths_of(collection, name) for name in request.require]
    if not all(required):
        missing, known = request.require[required.index(())], [spec.name for spec in collection.entry.specs]
        return p.Held(f"a first row with the field {missing!r}; its fields are {brief(known)}")
    if len(groups := leasable.oldest(request.count, required, allowed)) == request.count:
        return groups.reshape(-1)
    (complete, leased), unfinished = leasable.census(), leasable.members.unfinished_rows()
    unit = ("complete group" if collection.settings.group_by else "row") + "s" * (request.count != 1)
    return p.Held(
        f"{request.count:,} {unit} to take; of the {complete:,} that it holds, {leased:,} are leased and "
        f"{len(groups):,} qualify" + f", and {unfinished:,} more rows are in unfinished groups" * bool(unfinished)
    )


def _paths_of(collection: LiveCollection, name: str) -> tuple[Path, ...]:
    """The stored fields of which a row needs one to have this field, or this dict of fields."""
    settings = collection.settings
    paths = tuple(s.path for s in collection.layout.specs if name in (s.name, s.path[0]))
    names = settings.only if settings.names is None else settings.names
    if not paths and (settings.declared or (names is not None and name.partition(".")[0] not in names)):
        raise InvalidInput(f"require names {name!r}, which is not a field of {collection.entry.name!r}.")
    return (CODE,) if paths and name == settings.embedding else paths


@handles(m.LeaseRoom)
async def lease_room(call: Call, request: m.LeaseRoom) -> p.Held | None:
    def attempt() -> p.Held | None:
        collection, leases = _buffer(call, request.name), _leases(call)
        settings = collection.settings
        if _standing(call, request.token) or settings.evict != "none":
            return None
        nbytes = request.count * collection.rows.layout.fixed_bytes + request.variable_bytes
        if request.count > (settings.capacity or np.inf) or nbytes > (settings.budget or np.inf):
            raise InvalidInput(
                f"{request.count:,} rows of {nbytes:,} bytes would not fit even an empty {request.name!r}, which "
                "never evicts. Add fewer at a time, or raise its limit."
            )
        promised_rows, promised_bytes = leases.room_promised(collection.entry.id)
        if limit := collection.limits.passed(promised_rows + request.count, promised_bytes + nbytes):
            unfinished = collection.members.unfinished_rows() if isinstance(collection, Grouped) else 0
            stuck = f", {unfinished:,} of them in unfinished groups" * bool(unfinished)
            advice = ". Take or delete some, raise the limit, or let it drop rows with evict='fifo'"
            return p.Held(f"room: it never evicts, has {limit} and holds {len(collection):,} rows{stuck}{advice}")
        leases.grant(Grant(request.token, collection.entry.id, NO_POSITIONS, request.count, nbytes, call.client.holder))
        return None

    if not (held := await call.until_free(request.wait, attempt)):
        call.reply_when_kept()
    return held


def _own(call: Call, token: str) -> Grant | None:
    lease = _leases(call).by_token.get(token)
    return lease if lease and lease.holder.client == call.client.holder.client else None


@handles(m.EndLease)
def end_lease(call: Call, write: m.EndLease) -> None:
    leases = _leases(call)
    if _own(call, write.token) or write.token not in leases.by_token:
        leases.end(write.token)


@handles(m.FinishLease)
def finish_lease(call: Call, request: m.FinishLease) -> int:
    def finish() -> int:
        registry = call.store.registry
        if (lease := _own(call, request.token)) is None:
            return 0
        _leases(call).finish(lease, registry.get(registry.name_of(lease.collection)))
        write_state(call, p.SetState(p.USER_STATE, request.state))
        return 1

    finished = call.once(finish)
    call.reply_when_durable()
    return finished
