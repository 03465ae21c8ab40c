"""Reading and correcting a search's results, evicted or not."""

import math
from collections.abc import Callable

import msgspec
import numpy as np

from replaydb import _protocol as p
from replaydb._core import actions
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.search.columns import added_names
from replaydb._core.sql_text import quote
from replaydb._engine.commit.changes import now
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.handlers.rows import filtered
from replaydb._engine.handlers.searches import check_actions
from replaydb._engine.handlers.selections import ranking_values
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.search.claims import Doubt
from replaydb._engine.kinds.search.collection import LiveSearch
from replaydb._engine.kinds.search.results import ANY_SPELLING, COUNTS, REPLAYS, STANDS
from replaydb._engine.query.filters.selection import Selection
from replaydb._engine.query.unknown_fields import run_or_too_early
from replaydb._engine.selectors.weighted import best_by
from replaydb._engine.storage.entry import Entry
from replaydb._engine.storage.views import history
from replaydb._errors import InvalidInput, NotFound, QueryFailed


def _selected(call: Call, name: str, filter: p.Filter | None) -> tuple[list[bytes], Array, Array]:
    """The digests, attempt numbers and times of the results that stand and pass the filter."""

    def too_early() -> tuple[list[bytes], Array, Array] | None:
        return None if call.store.registry.search(name).ledger.evaluated else ([], NO_POSITIONS, NO_POSITIONS)

    return run_or_too_early(call.store.lock, lambda: _query_selected(call, name, filter), too_early)


def _query_selected(call: Call, name: str, filter: p.Filter | None) -> tuple[list[bytes], Array, Array]:
    store = call.store
    with store.lock:
        entry = store.registry.search(name).entry
    query = f"""SELECT unhex({quote(added_names(entry.specs)["digest"])}), _seq, epoch_us(_time)
        FROM {history.view_of(entry)} WHERE (\n{filter.where if filter else "true"}\n) ORDER BY _seq"""
    found = store.select(call.client.holder.client, query, filter and filter.params)
    if [str(kind) for kind in found.schema.types] != ["binary", "int64", "int64"] or found.column(0).null_count:
        raise QueryFailed("where= must be one condition, such as 'params.depth > ?'.")
    return found.column(0).to_pylist(), found.column(1).to_numpy(), found.column(2).to_numpy()


@handles(p.ListResults, locked=False)
def list_results(call: Call, request: p.ListResults) -> p.Listed:
    digests, _, times = _selected(call, request.name, request.filter)
    return p.Listed(b"".join(digests), times.tobytes())


@handles(p.BestResults, locked=False)
def best_results(call: Call, request: p.BestResults) -> p.Drawn:
    store, flags = call.store, COUNTS | REPLAYS * request.to_replay
    use = request.use and not call.client.readonly

    def deliver(search: LiveSearch, ordinals: Array) -> p.Drawn:
        if request.min_rank is not None:
            ordinals = ordinals[search.reach(search.results["score"][ordinals], request.min_rank)]
        return search.deliver_results(ordinals, use)

    def from_pool(search: LiveBuffer, allowed: Callable[[], Array | None]) -> p.Drawn | None:
        if not (isinstance(search, LiveSearch) and search.pools_all()):
            return None
        among = allowed.best(request.count) if isinstance(allowed, Selection) else allowed()
        return search.top_k(request.count, among, request.min_rank, use)

    with store.lock:
        search = store.registry.search(request.name)
        if request.filter is None and request.by is None:
            return deliver(search, search.ledger.leaders.best(request.count, flags))
        pools_all = search.pools_all()
    # A filter on the pool is kept up to date, whereas one on the history is tested on every result.
    if pools_all and request.by is None and (drawn := filtered(call, request.name, request.filter, from_pool)):
        return drawn
    numbers, values = run_or_too_early(
        store.lock, lambda: _values(call, request, search.entry),
        lambda: None if search.ledger.evaluated else (NO_POSITIONS, np.zeros(0)),
    )  # fmt: skip
    with store.lock:
        search.rows.still_current()
        found, ordinals = search.ledger.ordinals_of(numbers, search.results["number"].argsort(kind="stable"))
        order = ordinals.argsort()
        order = order[search.results["flags"][ordinals[order]] & flags == flags]
        return deliver(search, best_by(ordinals[order], values[found[order]], request.count, search.settings.goal))


def _values(call: Call, request: p.BestResults, entry: Entry) -> tuple[Array, Array]:
    """The attempt numbers of the results that count and pass the filter, and the values that rank them."""
    filter, lookup_only = request.filter or p.Filter("true"), quote(added_names(entry.specs)["lookup_only"])
    counted = f"(FROM {history.view_of(entry)} WHERE score IS NOT NULL AND NOT {lookup_only}) {quote(entry.sql_name)}"
    return ranking_values(call, counted, request.by or "score", filter, "by=" if request.by else "where=")


def _results(search: LiveSearch, ordinals: Array) -> p.Results:
    """It is the last step of a request, since it may release the lock."""
    stands, any_spelling = (search.results["flags"][ordinals] & flag != 0 for flag in (STANDS, ANY_SPELLING))
    repeats, spreads = search.results.draws_of(ordinals)
    types, at_once = msgspec.json.encode(search.ledger.types).decode(), search.results_at_once()
    distinct, places = np.unique(ordinals, return_inverse=True)
    rows = search.read_results(distinct, unlock=True).take(places)
    return p.Results(
        rows.pack(), stands.tobytes(), repeats.tobytes(), spreads.tobytes(), any_spelling.tobytes(), types, at_once
    )


@handles(p.GetResults)
def get_results(call: Call, request: p.GetResults) -> p.Results:
    search = call.store.registry.search(request.name)
    ordinals = [search.results.named(digest) for digest in actions.split_digests(request.digests)]
    if None in ordinals:
        raise NotFound(f"{request.name!r} does not have these results. Was it dropped or restored meanwhile?")
    return _results(search, np.array(ordinals, np.int64))


@handles(p.Pareto)
def pareto(call: Call, request: p.Pareto) -> p.Results:
    search = call.store.registry.search(request.name)
    if search.archive.front is None:
        raise InvalidInput(
            f"pareto needs objectives, and {request.name!r} has one score. Make a search with them, as in "
            "db.search(name, goal={'loss': 'min', 'ms': 'min'})."
        )
    return _results(search, search.archive.front.ordinals)


@handles(p.Ancestry)
def ancestry(call: Call, request: p.Ancestry) -> p.Ancestors:
    found = call.store.registry.search(request.name).archive.ancestry(request.digests)
    return p.Ancestors(list(found), list(found.values()))


@handles(p.Withdraw, locked=False)
def withdraw(call: Call, request: p.Withdraw) -> int:
    store = call.store
    check_actions(request.actions, request.forms)
    forms = request.forms or [""] * len(request.actions)
    given = {actions.digest(action): (action, form) for action, form in zip(request.actions, forms, strict=True)}
    with store.lock:
        seen = last = store.registry.search(request.name).ledger.last_number
    selected = _selected(call, request.name, request.filter) if request.filter else None

    def change() -> int:
        nonlocal last
        search = store.registry.search(request.name)
        digests = _still_latest(search, selected) if selected else [search.results.answering(d) for d in given]
        count = search.withdraw(digests, request.token, request.requeue, {} if request.filter else given)
        _doubt_claims(call, request, search, {*digests, *given})
        last = search.ledger.last_number
        return count

    store.committer.admit_writer()
    with store.lock:
        count = call.once(change)
    if request.filter and last != seen:  # results that arrived during the query were neither tested nor doubted
        selected = _selected(call, request.name, request.filter)
        with store.lock:
            search = store.registry.search(request.name)
            count += search.withdraw(_still_latest(search, selected, last), request.token, request.requeue, {})
    store.committer.commit()
    return count


def _still_latest(
    search: LiveSearch, selected: tuple[list[bytes], Array, Array], last: float = math.inf
) -> list[bytes]:
    pairs = zip(selected[0], selected[1].tolist(), strict=True)
    return [digest for digest, number in pairs if number <= last and search.results.is_latest(digest, number)]


def _doubt_claims(call: Call, request: p.Withdraw, search: LiveSearch, named: set[bytes]) -> None:
    """A further draw of a withdrawn result falls with it. Any other result will be tested when it arrives."""
    claims = call.store.registry.claims
    for claim in claims.within(search.entry.id):
        if claim.digest in named or request.filter:
            filter = None if claim.digest in named else request.filter
            claims.doubt(claim, Doubt(request.token, now(), filter, request.requeue))
