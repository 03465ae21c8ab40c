"""Writing and reading the rows of any collection."""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import TypeVar

from replaydb import _protocol as p
from replaydb._core.arrays import NO_POSITIONS, Array, from_bytes
from replaydb._core.rows.layout import Packed, Rows
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.query.filters.selection import Selection
from replaydb._engine.query.unknown_fields import awaits_first_row, run_or_too_early
from replaydb._errors import InvalidInput

T = TypeVar("T")


def received(call: Call, collection: LiveBuffer, packed: Packed) -> Rows:
    rows = Rows.unpack(packed, trusted=False)
    ids = rows.ids.view("uint64")  # so that a negative id is a large one
    if len(ids) and (ids.item() if len(ids) == 1 else ids.max()) >= call.store.ids.next:
        raise InvalidInput("The rows carry ids that this store never gave out. Was its file replaced?")
    if len(ids) and ids[0] < call.store.ids.floor and (collection.index.find_ids(rows.ids) >= 0).any():
        raise InvalidInput("The rows' ids have just been taken by rows restored from another store. Add them again.")
    return rows


@handles(p.Append)
def append(call: Call, write: p.Append) -> None:
    collection = call.store.registry.get(write.name)
    rows = received(call, collection, write.rows)
    kind = collection.entry.kind
    if kind == "search" or (write.pool is not None and kind != "buffer") or sum(write.calls) != len(rows):
        raise InvalidInput(f"These rows cannot be added to {write.name!r} in this way.")
    try:
        accepted, calls, refusal = collection.conformed(rows), write.calls, None
    except InvalidInput as error:
        (accepted, calls), refusal = _fitting_calls(collection, rows, write.calls), error
    if write.stream is not None:
        if refusal is None:
            call.store.registry.episodes(write.name).append_whole(accepted, write.stream, call.client.holder)
    elif write.pool is None:
        collection.append(accepted, calls)
        if write.priorities is not None:  # under the same hold of the lock, so no draw comes between
            collection.priorities.set_by_id(rows.ids, from_bytes(write.priorities, "float64"))
    elif len(accepted) or refusal is None:
        collection.stage(write.pool, accepted)
    if refusal:
        lost = len(write.calls) - len(calls)
        raise refusal if lost == 1 else InvalidInput(f"{refusal} {lost - 1} more calls were refused too.")


def _fitting_calls(collection: LiveBuffer, rows: Rows, calls: list[int]) -> tuple[Rows, list[int]]:
    """Calls travel together, and one that no longer fits the fields must not take its neighbours with it."""
    fitting = []
    for start, stop in pairwise(accumulate(calls, initial=0)):
        with suppress(InvalidInput):
            fitting.append(collection.conformed(rows.between(start, stop)))
    return Rows.concatenate(fitting or [Rows.blank(collection.layout, NO_POSITIONS)]), [len(some) for some in fitting]


@handles(p.MarkEpisode)
def mark_episode(call: Call, write: p.MarkEpisode) -> None:
    collection = call.store.registry.episodes(write.name)
    if write.status == "open":
        collection.begin(write.episode, write.stream, call.client.holder)
    else:
        collection.interrupt(write.episode)


@handles(p.SetPriorities)
def set_priorities(call: Call, write: p.SetPriorities) -> int:
    ids, priorities = from_bytes(write.ids, "int64"), from_bytes(write.priorities, "float64")
    return call.store.registry.get(write.name).priorities.set_by_id(ids, priorities)


@handles(p.Refresh, locked=False)
def refresh(call: Call, request: p.Refresh) -> int:
    def publish() -> int:
        collection = call.store.registry.get(request.name)
        count = len(collection.pools)
        collection.publish()
        collection.check_room()
        collection.rate_limit.inserted(count)
        return count

    with call.store.lock:
        call.store.registry.entry(request.name)
    with call.store.exclusive():
        return call.once(publish)


@handles(p.GetStats)
def stats(call: Call, request: p.GetStats) -> p.Stats:
    registry = call.store.registry
    if (entry := registry.entry(request.name)).kind == "study":
        return registry.studies.trials(entry.id).stats()
    return registry.get(request.name).stats()


@handles(p.Get)
def get(call: Call, request: p.Get) -> p.Drawn:
    use = request.use and not call.client.readonly
    return call.store.registry.get(request.name).get(from_bytes(request.ids, "int64"), request.skip_missing, use)


@handles(p.Prefetch)
def prefetch(call: Call, request: p.Prefetch) -> None:
    collection = call.store.registry.get(request.name)
    if not collection.sampler.filler.warm():
        positions = collection.positions_of(from_bytes(request.ids, "int64"), skip_missing=True)
        collection.rows.read(positions[: collection.rows.chunk_rows()])


def filtered(
    call: Call, name: str, filter: p.Filter | None, read: Callable[[LiveBuffer, Callable[[], Array | None]], T],
    awaits_fields: Callable[[LiveBuffer], bool] = awaits_first_row, *,
    prepare: Callable[[LiveBuffer], None] | None = None, retest: bool = True,
) -> T:  # fmt: skip
    """Run `read` under the lock, giving it a function for the positions that the filter allows.

    While the collection `awaits_fields`, a filter that names an unknown one allows nothing. `prepare` may
    release the lock, so it comes before the filter is tested, whose answers an update would outdate.
    """
    store = call.store
    with store.lock:
        collection = store.registry.get(name)
        if prepare:
            prepare(collection)
        if filter is None:
            return read(collection, _everything)

    def run() -> T:
        with store.filters.applied(call.client.holder.client, name, filter, retest=retest) as selection:
            return read(selection.collection, selection)

    def too_early() -> T | None:
        return read(collection, lambda: NO_POSITIONS) if awaits_fields(collection := store.registry.get(name)) else None

    return run_or_too_early(store.lock, run, too_early)


def _everything() -> None:
    return None


@handles(p.ListIds, locked=False)
def list_ids(call: Call, request: p.ListIds) -> bytes:
    def listed(collection: LiveBuffer, allowed: Callable[[], Array | None]) -> Array:
        return collection.ids(allowed.matches.as_tested() if isinstance(allowed, Selection) else allowed())

    return filtered(call, request.name, request.filter, listed, retest=False).tobytes()


@handles(p.TopK, locked=False)
def top_k(call: Call, request: p.TopK) -> p.Drawn:
    def best(collection: LiveBuffer, allowed: Callable[[], Array | None]) -> p.Drawn:
        among = allowed.best(request.count) if isinstance(allowed, Selection) else None
        return collection.top_k(request.count, among, request.min_rank, request.use and not call.client.readonly)

    return filtered(call, request.name, request.filter, best)


@handles(p.Sample, locked=False)
def sample(call: Call, request: p.Sample) -> p.Drawn | p.Held:
    if not call.client.holder.process:  # it is not among this host's processes, so it cannot open our files
        request.mapping = None

    def draw(collection: LiveBuffer, allowed: Callable[[], Array | None]) -> p.Drawn | p.Held:
        if not request.repeats and (reason := collection.rate_limit.holds_sampler(len(collection))):
            return p.Held(reason)
        drawn = collection.sample(request, allowed())
        if drawn.places and request.mapping and request.mapping.draws and isinstance(allowed, Selection):
            allowed.share(drawn.places)
        return drawn

    return filtered(call, request.name, request.filter, draw, prepare=lambda rows: rows.sampler.prepare(request))


@handles(p.Weigh, locked=False)
def weigh(call: Call, request: p.Weigh) -> p.Weight:
    sample = request.sample
    return filtered(call, sample.name, sample.filter, lambda rows, allowed: rows.weigh(sample, allowed()))


def wait_until(call: Call, seconds: float, attempt: Callable[[], T]) -> T:
    """Repeat the attempt while it is Held, for at most one request's wait. It needs the lock."""
    deadline = time.monotonic() + (min(seconds, p.LONGEST_WAIT) if call.may_wait else 0)
    while isinstance(result := attempt(), p.Held) and (left := deadline - time.monotonic()) > 0:
        call.store.context.wait(left)
    return result


@handles(p.AwaitRows)
def await_rows(call: Call, request: p.AwaitRows) -> p.Held | None:
    def attempt() -> p.Held | None:
        collection = call.store.registry.get(request.name)
        size, wanted = len(collection), request.size
        if wanted is None:
            reason = collection.rate_limit.holds_sampler(size)
        else:
            reason = f"{wanted:,} rows; there are {size:,}" if size < wanted else None
        return p.Held(reason) if reason else None

    return wait_until(call, request.wait, attempt)


@handles(p.Admit)
def admit(call: Call, request: p.Admit) -> p.Held | None:
    def attempt() -> p.Held | None:
        collection = call.store.registry.get(request.name)
        if reason := collection.rate_limit.holds_writer(len(collection)):
            return p.Held(reason)
        collection.rate_limit.inserted(request.count)
        return None

    return wait_until(call, request.wait, attempt)
