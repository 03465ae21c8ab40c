"""Writing and reading the rows of any collection."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from replaydb import _protocol as p
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.rows.layout import Packed, Rows
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._errors import InvalidInput

T = TypeVar("T")

_CHANGES_BY_ITSELF = re.compile(r"random|now|today|current_|time|\bag[eo]\b|uuid|sample", re.IGNORECASE)
_FILTERS_KEPT = 8


def received(call: Call, packed: Packed) -> Rows:
    rows = Rows.unpack(packed, trusted=False)
    ids = rows.ids.view("uint64")  # so that a negative id is a large one
    if len(ids) and (ids.item() if len(ids) == 1 else ids.max()) >= call.store.ids.next:
        raise InvalidInput("The rows carry ids that this store never gave out. Was its file replaced?")
    return rows


@handles(p.Append)
def append(call: Call, write: p.Append) -> None:
    collection = call.store.registry.get(write.name)
    rows = collection.conformed(received(call, write.rows))
    kind = collection.entry.kind
    if kind == "search" or (write.pool is not None and kind != "buffer") or sum(write.calls) != len(rows):
        raise InvalidInput(f"These rows cannot be added to {write.name!r} in this way.")
    if write.stream is not None:
        call.store.registry.episodes(write.name).append_whole(rows, write.stream, call.client.holder)
    elif write.pool is None:
        collection.append(rows, write.calls)
    else:
        collection.stage(write.pool, rows)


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
    return call.store.registry.get(write.name).set_priorities(ids, priorities)


@handles(p.Refresh, locked=False)
def refresh(call: Call, request: p.Refresh) -> int:
    with call.store.lock:
        call.store.registry.entry(request.name)
    with call.store.committer.exclusive():
        collection = call.store.registry.get(request.name)
        count = collection.pools.publish(collection.append)
        collection.rate_limit.inserted(count)
        return count


@handles(p.GetStats)
def stats(call: Call, request: p.GetStats) -> p.Stats:
    return call.store.registry.get(request.name).stats()


@handles(p.Get)
def get(call: Call, request: p.Get) -> p.Drawn:
    use = request.use and not call.client.readonly
    return call.store.registry.get(request.name).get(from_bytes(request.ids, "int64"), request.skip_missing, use)


@handles(p.Prefetch)
def prefetch(call: Call, request: p.Prefetch) -> None:
    collection = call.store.registry.get(request.name)
    if not collection.rows.warm():
        positions = collection.positions_of(from_bytes(request.ids, "int64"), skip_missing=True)
        collection.rows.read(positions[: collection.rows.chunk_rows()])


def filtered(
    call: Call, name: str, filter: p.Filter | None, read: Callable[[LiveBuffer, Callable[[], Array | None]], T]
) -> T:
    """Run `read` under the lock, giving it a function for the positions that the filter allows."""
    store = call.store
    if filter is None:
        with store.lock:
            return read(store.registry.get(name), _everything)
    key = msgspec.msgpack.encode([name, filter])
    with store.lock:
        view, version = store.registry.entry(name).sql_name, store.context.version
        found_at, seqs = store.filters.get(key, (None, None))
    if found_at != version or _CHANGES_BY_ITSELF.search(filter.where):
        if "_priority" in filter.where.lower():
            store.update_tables(filter.where)
        store.committer.commit()
        seqs = store.queries.matching(call.client.holder.client, view, filter)
    with store.lock:
        store.filters[key] = version, seqs
        if len(store.filters) > _FILTERS_KEPT:
            store.filters.popitem(last=False)
        collection = store.registry.get(name)

        def allowed() -> Array:
            positions = collection.index.find_seqs(seqs)
            positions = positions[positions >= 0]
            return positions[collection.drawable()[positions]]

        return read(collection, allowed)


def _everything() -> None:
    return None


@handles(p.ListIds, locked=False)
def list_ids(call: Call, request: p.ListIds) -> bytes:
    return filtered(call, request.name, request.filter, lambda rows, allowed: rows.ids(allowed())).tobytes()


@handles(p.TopK, locked=False)
def top_k(call: Call, request: p.TopK) -> p.Drawn:
    use = request.use and not call.client.readonly
    return filtered(
        call,
        request.name,
        request.filter,
        lambda rows, allowed: rows.top_k(request.count, allowed(), request.min_rank, use),
    )


@handles(p.Sample, locked=False)
def sample(call: Call, request: p.Sample) -> p.Drawn | p.Held:
    def draw(collection: LiveBuffer, allowed: Callable[[], Array | None]) -> p.Drawn | p.Held:
        collection.sampler.prepare(request)
        if reason := collection.rate_limit.holds_sampler(len(collection)):
            return p.Held(reason)
        return collection.sample(request, allowed(), not call.client.readonly)

    return filtered(call, request.name, request.filter, draw)


@handles(p.Weigh, locked=False)
def weigh(call: Call, request: p.Weigh) -> p.Weight:
    sample = request.sample
    return filtered(call, sample.name, sample.filter, lambda rows, allowed: rows.weigh(sample, allowed()))


def wait_until(call: Call, seconds: float, attempt: Callable[[], T]) -> T:
    """Repeat the attempt while it is Held, for at most one request's wait. It needs the lock."""
    deadline = time.monotonic() + min(seconds, p.LONGEST_WAIT)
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
