"""Sampling groups, leasing them to consumers, and leasing room to writers."""

import time
from collections.abc import Callable

import numpy as np

from replaydb import _protocol as p
from replaydb._core.arguments import brief
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.embedding import CODE
from replaydb._core.rows.fields import Path
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.handlers.rows import filtered, wait_until
from replaydb._engine.handlers.state import write_state
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.groups.collection import LiveGroups
from replaydb._engine.kinds.groups.leasable import Leasable
from replaydb._engine.kinds.groups.leases import Lease
from replaydb._engine.query.unknown_fields import awaits_first_row
from replaydb._errors import ClaimLost, InvalidInput

_FILTER_PAUSE = 0.01  # between the queries of a consumer that waits while others write


@handles(p.SampleGroups, locked=False)
def sample_groups(call: Call, request: p.SampleGroups) -> p.Drawn | p.Held:
    sample = request.sample

    def draw(collection: LiveBuffer, allowed: Callable[[], Array | None]) -> p.Drawn | p.Held:
        if not isinstance(collection, LiveGroups):
            raise InvalidInput(f"{sample.name!r} has no groups. Create a buffer with group_by= and group_size=.")
        if reason := collection.rate_limit.holds_sampler(len(collection)):
            return p.Held(reason)
        return collection.sample_groups(sample, allowed())

    return filtered(call, sample.name, sample.filter, draw)


@handles(p.LeaseRows, locked=False)
def lease_rows(call: Call, request: p.LeaseRows) -> p.Drawn | p.Held:
    deadline = time.monotonic() + min(request.wait, p.LONGEST_WAIT)
    while isinstance(result := _try_lease(call, request, deadline), p.Held) and time.monotonic() < deadline:
        pass
    if isinstance(result, p.Drawn):
        _keep(call)
    return result


def _keep(call: Call) -> None:
    """As with a claim, the next owner must know of it. A power cut ends a local holder too."""
    call.store.committer.commit(sync=not call.client.holder.process)


def _try_lease(call: Call, request: p.LeaseRows, deadline: float) -> p.Drawn | p.Held:
    """If it is held, it first waits for something to change."""
    store = call.store
    version = store.committer.version

    def attempt(collection: LiveBuffer, allowed: Callable[[], Array | None]) -> p.Drawn | p.Held:
        leasable = store.registry.leases.leasable(_buffer(collection))
        if lease := _standing(call, request.token):
            positions = leasable.held(lease.ids)
        elif isinstance(chosen := _choose(leasable, request, allowed()), p.Held):
            unchanged = request.filter is None or version == store.committer.version
            store.context.wait(min(max(0, deadline - time.monotonic()), np.inf if unchanged else _FILTER_PAUSE))
            return chosen
        else:
            collection.rows.check_size(positions := chosen)
            leasable.withhold(positions)
            ids = collection.index.id[positions].astype(np.int64)
            store.registry.leases.grant(Lease(request.token, collection.entry.id, ids, 0, 0, call.client.holder))
            collection.rate_limit.sampled(len(positions))
            store.context.announce()
        return p.Drawn(collection.deliver(positions, use=False).pack())

    def awaits_fields(collection: LiveBuffer) -> bool:
        return awaits_first_row(collection) or not all(_paths_of(collection, name) for name in request.require)

    return filtered(call, request.name, request.filter, attempt, awaits_fields)


def _buffer(collection: LiveBuffer) -> LiveBuffer:
    if collection.entry.kind != "buffer":
        raise InvalidInput(f"{collection.entry.name!r} is not a buffer, so it has no leases.")
    return collection


def _standing(call: Call, token: str) -> Lease | None:
    """The lease that an earlier try of this request was granted."""
    leases = call.store.registry.leases
    if leases.has_ended(token):
        raise ClaimLost("The lease ended before its holder heard of it. Ask again.")
    return leases.by_token.get(token)


def _choose(leasable: Leasable, request: p.LeaseRows, allowed: Array | None) -> Array | p.Held:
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


def _paths_of(collection: LiveBuffer, name: str) -> tuple[Path, ...]:
    """The stored fields of which a row needs one to have this field, or this dict of fields."""
    settings = collection.settings
    paths = tuple(s.path for s in collection.layout.specs if name in (s.name, s.path[0]))
    names = settings.only if settings.names is None else settings.names
    if not paths and (settings.declared or (names is not None and name.partition(".")[0] not in names)):
        raise InvalidInput(f"require names {name!r}, which is not a field of {collection.entry.name!r}.")
    return (CODE,) if paths and name == settings.embedding else paths


@handles(p.LeaseRoom, locked=False)
def lease_room(call: Call, request: p.LeaseRoom) -> p.Held | None:
    def attempt() -> p.Held | None:
        collection, leases = _buffer(call.store.registry.get(request.name)), call.store.registry.leases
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
        if limit := collection.limit_passed(promised_rows + request.count, promised_bytes + nbytes):
            unfinished = collection.members.unfinished_rows() if isinstance(collection, LiveGroups) else 0
            stuck = f", {unfinished:,} of them in unfinished groups" * bool(unfinished)
            advice = ". Take or delete some, raise the limit, or let it drop rows with evict='fifo'"
            return p.Held(f"room: it never evicts, has {limit} and holds {len(collection):,} rows{stuck}{advice}")
        leases.grant(Lease(request.token, collection.entry.id, NO_POSITIONS, request.count, nbytes, call.client.holder))
        return None

    with call.store.lock:
        held = wait_until(call, request.wait, attempt)
    if not held:
        _keep(call)
    return held


def _own(call: Call, token: str) -> Lease | None:
    lease = call.store.registry.leases.by_token.get(token)
    return lease if lease and lease.holder.client == call.client.holder.client else None


@handles(p.EndLease)
def end_lease(call: Call, write: p.EndLease) -> None:
    leases = call.store.registry.leases
    if _own(call, write.token) or write.token not in leases.by_token:
        leases.end(write.token)


@handles(p.FinishLease)
def finish_lease(call: Call, request: p.FinishLease) -> int:
    def finish() -> int:
        registry = call.store.registry
        if (lease := _own(call, request.token)) is None:
            return 0
        registry.leases.finish(lease, registry.get(registry.name_of(lease.collection)))
        write_state(call, p.SetState(p.USER_STATE, request.state))
        return 1

    finished = call.once(finish)
    call.awaited_commit = call.store.committer.latest
    return finished
