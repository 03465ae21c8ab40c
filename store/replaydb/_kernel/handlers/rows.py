"""Writing, editing and reading the rows of any collection."""

from contextlib import suppress
from itertools import accumulate, pairwise

from replaydb._core.arrays import NO_POSITIONS, from_bytes
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.layout import Packed, Rows
from replaydb._kernel import protocol as p
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.dispatch import Call, handles, handles_spooled
from replaydb._kernel.storage.cursor import Cursor


def received(call: Call, collection: LiveCollection, packed: Packed) -> Rows:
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
    if sum(write.calls) != len(rows):
        raise InvalidInput(f"These rows cannot be added to {write.name!r} in this way.")
    try:
        accepted, calls, refusal = collection.conformed(rows), write.calls, None
    except InvalidInput as error:
        (accepted, calls), refusal = _fitting_calls(collection, rows, write.calls), error
    collection.accept(write, accepted, calls, call.client.holder)
    if write.priorities is not None:  # under the same hold of the lock, so no draw comes between
        collection.priorities.set_by_id(rows.ids, from_bytes(write.priorities, "float64"))
    if refusal:
        lost = len(write.calls) - len(calls)
        raise refusal if lost == 1 else InvalidInput(f"{refusal} {lost - 1} more calls were refused too.")


@handles_spooled(p.Append)
def append_spooled(call: Call, cursor: Cursor, write: p.Append) -> None:
    append(call, write)
    call.store.registry.get(write.name).limits.check_room()


def _fitting_calls(collection: LiveCollection, rows: Rows, calls: list[int]) -> tuple[Rows, list[int]]:
    """Calls travel together, and one that no longer fits the fields must not take its neighbours with it."""
    fitting = []
    for start, stop in pairwise(accumulate(calls, initial=0)):
        with suppress(InvalidInput):
            fitting.append(collection.conformed(rows.between(start, stop)))
    return Rows.concatenate(fitting or [Rows.blank(collection.layout, NO_POSITIONS)]), [len(some) for some in fitting]


@handles(p.SetPriorities)
def set_priorities(call: Call, write: p.SetPriorities) -> int:
    ids, priorities = from_bytes(write.ids, "int64"), from_bytes(write.priorities, "float64")
    return call.store.registry.get(write.name).priorities.set_by_id(ids, priorities)


@handles(p.Update)
async def update(call: Call, request: p.Update) -> int:
    patch = Rows.unpack(request.rows, trusted=False)
    await call.keep_pace()
    await call.store.conditions.await_retests(request.name)
    count = call.once(lambda: call.store.registry.get(request.name).editor().update(patch))
    call.reply_when_kept()
    return count


@handles(p.Delete)
def delete(call: Call, request: p.Delete) -> int:
    count = call.once(lambda: call.store.registry.get(request.name).editor().delete(from_bytes(request.ids, "int64")))
    call.reply_when_durable()
    return count


@handles(p.CountDoomed)
def count_doomed(call: Call, request: p.CountDoomed) -> int:
    return call.store.registry.get(request.name).editor().count_doomed(from_bytes(request.ids, "int64"))


@handles(p.GetStats)
def stats(call: Call, request: p.GetStats) -> p.Stats:
    registry = call.store.registry
    totals = registry.stats(load=True, name=request.name)[request.name]
    totals.checkpoint_bytes = registry.checkpoints.kept_bytes(registry.entry(request.name).id)
    return totals


@handles(p.Get)
async def get(call: Call, request: p.Get) -> p.Drawn:
    ids, use = from_bytes(request.ids, "int64"), request.use and not call.client.readonly
    return await call.store.registry.get(request.name).get(ids, request.skip_missing, use)


@handles(p.Prefetch)
async def prefetch(call: Call, request: p.Prefetch) -> None:
    collection = call.store.registry.get(request.name)
    if not await collection.filler.warm():
        positions = collection.positions_of(from_bytes(request.ids, "int64"), skip_missing=True)
        await collection.rows.fetch(positions[: collection.rows.chunk_rows()])


@handles(p.AwaitRows)
async def await_rows(call: Call, request: p.AwaitRows) -> p.Held | None:
    def attempt() -> p.Held | None:
        collection = call.store.registry.get(request.name)
        size, wanted = len(collection), request.size
        if wanted is None:
            reason = collection.rate_limit.holds_sampler(size)
        else:
            reason = f"{wanted:,} rows; there are {size:,}" if size < wanted else None
        return p.Held(reason) if reason else None

    return await call.until_free(request.wait, attempt)


@handles(p.Admit)
async def admit(call: Call, request: p.Admit) -> p.Held | None:
    def attempt() -> p.Held | None:
        collection = call.store.registry.get(request.name)
        if reason := collection.rate_limit.holds_writer(len(collection)):
            return p.Held(reason)
        collection.rate_limit.inserted(request.count)
        return None

    return await call.until_free(request.wait, attempt)
