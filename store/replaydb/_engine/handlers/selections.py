"""Choosing rows by their niche, or by a SQL expression."""

from typing import NamedTuple

import numpy as np

from replaydb import _protocol as p
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.search.collection import LiveSearch
from replaydb._engine.kinds.search.results import COUNTS
from replaydb._engine.query import joins
from replaydb._engine.query.unknown_fields import awaits_first_row, run_or_too_early
from replaydb._engine.selectors.weighted import best_by, draw_weighted
from replaydb._errors import InvalidInput, QueryFailed


@handles(p.Elites)
def elites(call: Call, request: p.Elites) -> p.Drawn:
    collection = call.store.registry.get(request.name)
    if collection.niches is None:
        raise InvalidInput(
            f"elites needs niches. Name the field that holds them: db.{collection.entry.kind}({request.name!r}, "
            "niche=...)."
        )
    if isinstance(collection, LiveSearch):
        best = collection.ledger.leaders.best(request.count, COUNTS, by_niche=True)
        return collection.deliver_results(best, not call.client.readonly)
    positions = collection.niches.elites(min(request.count, len(collection)))
    return p.Drawn(collection.deliver(positions, not call.client.readonly).pack())


class _Values(NamedTuple):
    collection: LiveBuffer
    seqs: Array
    values: Array

    def still_held(self) -> tuple[Array, Array]:
        """The positions and values of those that are left. It needs the lock."""
        self.collection.rows.still_current()  # after a clear or a restore, the same numbers mean other rows
        positions = self.collection.index.find_seqs(self.seqs)
        return positions[positions >= 0], self.values[positions >= 0]


def _values(call: Call, request: p.TopBy | p.WeightedSample, option: str) -> _Values:
    """The expression's value for each row that passes the filter."""
    store = call.store
    with store.lock:
        if store.registry.entry(request.name).kind not in ("buffer", "search"):
            raise InvalidInput(f"{option} needs a buffer or a search.")
        collection = store.registry.get(request.name)

    def too_early() -> _Values | None:
        return _Values(collection, NO_POSITIONS, np.zeros(0)) if awaits_first_row(collection) else None

    return run_or_too_early(store.lock, lambda: _query_values(call, request, collection, option), too_early)


def _query_values(call: Call, request: p.TopBy | p.WeightedSample, collection: LiveBuffer, option: str) -> _Values:
    source = joins.source(collection.entry, call.store.queries.mentions, request.expression, request.filter.where)
    return _Values(collection, *ranking_values(call, source, request.expression, request.filter, option))


def ranking_values(call: Call, source: str, expression: str, filter: p.Filter, option: str) -> tuple[Array, Array]:
    """The sorted `_seq` of the source's rows that pass the filter, and the expression's value for each."""
    query = f"SELECT _seq, (\n{expression}\n)::DOUBLE FROM {source} WHERE (\n{filter.where}\n)"
    found = call.store.select(call.client.holder.client, query, filter.params)
    if [str(kind) for kind in found.schema.types] == ["int64", "double"] and not found.column(0).null_count:
        seqs, first = np.unique(found.column(0).to_numpy(), return_index=True)
        if len(seqs) == len(found):
            return seqs, found.column(1).to_numpy()[first]
    raise QueryFailed(f"{option} must be one SQL expression with a number for each row, such as 'score - 0.1 * cost'.")


@handles(p.TopBy, locked=False)
def top_by(call: Call, request: p.TopBy) -> p.Drawn:
    found = _values(call, request, "by=")
    with call.store.lock:
        collection = found.collection
        best = best_by(*found.still_held(), request.count, collection.settings.goal)
        return p.Drawn(collection.deliver(best, not call.client.readonly).pack())


@handles(p.WeightedSample, locked=False)
def weighted_sample(call: Call, request: p.WeightedSample) -> p.Drawn | p.Held:
    store = call.store
    if held := _held(call, request):  # until then, the fields that the expression names may not exist
        return held
    found = _values(call, request, "weight=")
    with store.lock:
        collection, (positions, weights) = found.collection, found.still_held()
        if reason := collection.rate_limit.holds_sampler(len(collection)):
            return p.Held(reason)
        rng = store.context.rng if request.seed is None else np.random.default_rng(request.seed)
        draw = draw_weighted(request, positions, weights, rng)
        collection.count_samples(p.Sample(request.name, request.count), len(draw.positions))
        return draw.with_rows(collection.deliver(draw.positions, use=False).pack())


def _held(call: Call, request: p.WeightedSample) -> p.Held | None:
    with call.store.lock:
        collection = call.store.registry.get(request.name)
        reason = collection.rate_limit.holds_sampler(len(collection))
    return p.Held(reason) if reason else None
