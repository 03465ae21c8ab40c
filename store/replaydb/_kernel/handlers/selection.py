"""The one path from a request to its rows: the candidates, the selector's pick among them, and the delivery."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.errors import QueryFailed
from replaydb._kernel import protocol as p
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.dispatch import Call, handles
from replaydb._kernel.lock import unlocked
from replaydb._kernel.select.candidates import Candidates, Narrowed
from replaydb._kernel.select.conditions import Condition, unless_too_early
from replaydb._kernel.selectors import Picked, Selector

T = TypeVar("T")

_REJECTION_ROUNDS = 4  # each draws four times as many as the last
_FEW_CANDIDATES = 4096  # of a condition's: these are all tested against a shape, and so counted exactly
_QUERIES = 3  # for the best rows by an expression, while others keep removing them


@handles(p.Select)
async def select(call: Call, request: p.Select) -> p.Drawn | p.Held:
    collection = call.store.registry.get(request.name)
    collection.check_shape(request)
    if held := _held(collection, request):  # until then, the fields that it names may not exist
        return held
    picked = await pick(call, collection, request)
    return _held(collection, request) or await deliver(call, collection, request, picked)


def _held(collection: LiveCollection, request: p.Select) -> p.Held | None:
    is_limited = request.selector.draws and not request.again
    return p.Held(reason) if is_limited and (reason := collection.rate_limit.holds_sampler(len(collection))) else None


async def pick(call: Call, collection: LiveCollection, request: p.Select, *, exact: bool = False) -> Picked:
    """With `exact`, the population and the probabilities count just the rows that could be picked."""
    if request.selector.draws:
        await collection.filler.warm()
    rng = collection.context.rng if request.seed is None else np.random.default_rng(request.seed)

    def among(candidates: Candidates, count: int = request.count) -> Picked:
        return _pick_among(request, collection.narrowed(request, candidates), count, rng, exact)

    async def by_expression() -> Picked:
        return among(await _valued(call, collection, request))

    async def by_condition() -> Picked:
        assert request.filter
        conditions = call.store.conditions
        with conditions.using(condition := await conditions.get(collection, request.filter)):
            stands_alone = not request.selector.draws or (request.selector.repeats and request.seed is None)
            if condition.may_wait and stands_alone and not exact and not (request.shape and request.shape.reads_others):
                return await _testing_late(call, condition, request.selector, among)
            await conditions.settle(call.client.holder.client, condition)
            return among(condition.matches.tested())

    def too_early() -> Picked | None:
        return among(Candidates(collection)) if collection.awaits_first_row else None

    if request.selector.sql or request.filter:
        return await unless_too_early(by_expression if request.selector.sql else by_condition, too_early)
    return among(collection.all_rows)


def _pick_among(request: p.Select, among: Candidates, count: int, rng: np.random.Generator, exact: bool) -> Picked:
    selector, seeded = request.selector, request.seed is not None
    if isinstance(among, Narrowed) and selector.repeats and count and not exact:
        is_many = among.wider is among.collection.all_rows or among.wider.size > _FEW_CANDIDATES
        for round_ in range(_REJECTION_ROUNDS if is_many else 0):
            picked = selector.pick(among.wider, (count + count // 4 + 8) * 4**round_, rng, seeded=seeded)
            if len(kept := np.flatnonzero(among.accept(picked.positions))[:count]) == count:
                picked.population = min(picked.population, len(among.collection))
                return picked.take(kept)
    return selector.pick(among, count, rng, seeded=seeded)


async def _testing_late(call: Call, condition: Condition, selector: Selector, among: Callable[..., Picked]) -> Picked:
    """Pick among the untested rows too, and test them only if one is picked.

    Only the draws that then fail are made again. Making them all again would leave new rows too rare.
    """
    matches, index = condition.matches, condition.collection.index
    picked = among(matches)
    if not (matches.untested and matches.are_untested(picked.positions).any()):
        return picked
    seqs = index.seq[picked.positions]
    await call.store.conditions.settle(call.client.holder.client, condition)
    if not selector.draws:
        return among(matches.tested())
    picked.positions = positions = index.find_seqs(seqs)
    picked.population = matches.size - matches.untested
    if len(failed := np.flatnonzero((positions < 0) | ~matches.column()[positions] | matches.are_untested(positions))):
        if len((others := among(matches.tested(), len(failed))).positions) < len(failed):
            return others
        picked.put(failed, others)
    return picked


async def _valued(call: Call, collection: LiveCollection, request: p.Select) -> Candidates:
    """The rows that the selector's query gives, in its order."""
    selector, filter = request.selector, request.filter or p.Filter("true")
    assert selector.sql
    source = await unlocked(collection.source, call.store.queries.mentions, selector.sql[1], filter.where)
    for attempt in range(_QUERIES):
        count = request.count if attempt + 1 < _QUERIES else 2**62
        seqs, values = await values_of(call, source, selector, filter, count, collection.settings.goal)
        collection.rows.still_current()  # after a clear or a restore, the same numbers mean other rows
        is_held = (positions := collection.index.find_seqs(seqs)) >= 0
        if selector.draws or is_held.all():
            break
    return Candidates(collection, positions[is_held], values[is_held])


async def values_of(
    call: Call, source: str, selector: Selector, filter: p.Filter, count: int, goal: str
) -> tuple[Array, Array]:
    """The `_seq` of the source's rows that pass the filter, and the value of the selector's expression for each."""
    assert selector.sql
    option, expression = selector.sql
    value = f"CASE WHEN true THEN (\n{expression}\n) END"  # in which two expressions are an error
    rows = f"SELECT _seq, {value} AS value FROM {source} WHERE (\n{filter.where}\n)"
    found = await call.query(selector.query(rows, count, goal), filter.params)
    if [str(kind) for kind in found.schema.types] == ["int64", "double"] and not found.column(0).null_count:
        seqs = found.column(0).to_numpy()
        if (seqs[1:] > seqs[:-1]).all() or len(np.unique(seqs)) == len(seqs):
            return seqs, found.column(1).to_numpy()
    raise QueryFailed(f"{option} must be one SQL expression with a number for each row, such as 'score - 0.1 * cost'.")


async def deliver(call: Call, collection: LiveCollection, request: p.Select, picked: Picked) -> p.Drawn:
    selector = request.selector
    if selector.repeats and request.count and not len(picked.positions):
        raise collection.nothing_to_draw(request)
    drawn = p.Drawn(p.NO_ROWS, picked.population)
    picked = collection.shaped(request, picked, drawn)
    if picked.probabilities is not None and picked.weights is not None:
        drawn.probabilities, drawn.weights = picked.probabilities.tobytes(), picked.weights.tobytes()
    if selector.draws and collection.settings.samples_per_insert and not request.again:
        collection.rate_limit.sampled(len(drawn.lengths) // 8 or len(picked.positions))
        call.store.lock.announce()
    is_local = bool(call.client.holder.process)  # or else it cannot open this process's files
    if request.maps and is_local and (located := collection.sharing.locate(picked.positions)):
        drawn.rows, drawn.places = located
    elif selector.draws:
        drawn.rows = (await collection.sampled(picked.positions, scattered=not (request.maps and is_local))).pack()
    else:
        drawn.rows = (await collection.deliver(picked.positions, request.use and not call.client.readonly)).pack()
    return drawn


async def matching(
    call: Call, collection: LiveCollection, filter: p.Filter | None, awaits_fields: Callable[[], bool] | None = None
) -> Candidates:
    """For a request that needs every row of a condition. They are valid until its next `await`.

    While the collection `awaits_fields`, a condition that names an unknown one has no rows.
    """
    if filter is None:
        return collection.all_rows

    async def settled() -> Candidates:
        conditions = call.store.conditions
        with conditions.using(condition := await conditions.get(collection, filter)):
            await conditions.settle(call.client.holder.client, condition)
            return condition.matches.tested()

    def too_early() -> Candidates | None:
        is_early = collection.awaits_first_row or (awaits_fields is not None and awaits_fields())
        return Candidates(collection, NO_POSITIONS) if is_early else None

    return await unless_too_early(settled, too_early)


@handles(p.ListIds)
async def list_ids(call: Call, request: p.ListIds) -> bytes:
    collection = call.store.registry.get(request.name)
    positions = (await matching(call, collection, request.filter)).listed()
    if request.filter is None:
        positions = positions[collection.drawable().take(positions)]
    return collection.index.id[positions].astype(np.int64).tobytes()
