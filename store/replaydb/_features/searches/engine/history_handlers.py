"""Reading a search's results, evicted or not."""

import msgspec
import numpy as np

from replaydb._core import actions
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.errors import InvalidInput, NotFound, QueryFailed
from replaydb._core.sql_text import quote
from replaydb._features.searches import messages as m
from replaydb._features.searches import versions
from replaydb._features.searches.columns import added_names
from replaydb._features.searches.engine import history_view
from replaydb._features.searches.engine.collection import LiveSearch
from replaydb._features.searches.engine.handlers import search_of
from replaydb._features.searches.engine.recording import RANK, SCORE
from replaydb._features.searches.engine.results import ANY_SPELLING, COUNTS, INFEASIBLE, REPLAYS, STANDS
from replaydb._kernel import protocol as p
from replaydb._kernel.dispatch import Call, handles
from replaydb._kernel.handlers import selection
from replaydb._kernel.select.conditions import unless_too_early
from replaydb._kernel.selectors import Best


async def selected_results(call: Call, name: str, filter: p.Filter | None) -> tuple[list[bytes], Array, Array]:
    """The keys, attempt numbers and times of the results that stand and pass the filter."""

    def too_early() -> tuple[list[bytes], Array, Array] | None:
        return ([], NO_POSITIONS, NO_POSITIONS) if search_of(call, name).ledger.is_empty else None

    return await unless_too_early(lambda: _query_selected(call, name, filter), too_early)


async def _query_selected(call: Call, name: str, filter: p.Filter | None) -> tuple[list[bytes], Array, Array]:
    entry = search_of(call, name).entry
    digest, version = (quote(added_names(entry.specs)[name]) for name in ("digest", "version"))
    query = f"""SELECT unhex({digest}), _seq, epoch_us(_time), {version}
        FROM {history_view.view_of(entry)} WHERE (\n{filter.where if filter else "true"}\n) ORDER BY _seq"""
    found = await call.query(query, filter and filter.params)
    if list(map(str, found.schema.types)) != ["binary", "int64", "int64", "string"] or found.column(0).null_count:
        raise QueryFailed("where= must be one condition, such as 'params.depth > ?'.")
    keys = found.column(0).to_pylist()
    if found.column(3).null_count < len(keys):
        keys = list(map(versions.mixed, keys, found.column(3).to_pylist()))
    return keys, found.column(1).to_numpy(), found.column(2).to_numpy()


@handles(m.ListResults)
async def list_results(call: Call, request: m.ListResults) -> m.Listed:
    digests, _, times = await selected_results(call, request.name, request.filter)
    return m.Listed(b"".join(digests), times.tobytes())


@handles(m.ListRarities)
async def list_rarities(call: Call, request: m.ListRarities) -> m.Rarities:
    entry, rare = search_of(call, request.name).entry, ("parents", "lookup_only", "program", "feasible")
    parents, lookup, program, feasible = (quote(added_names(entry.specs)[name]) for name in rare)
    query = f"""SELECT _id, array_to_string({parents}, ' '), {lookup}, {program}, NOT {feasible}
        FROM {history_view.view_of(entry)}
        WHERE len({parents}) > 0 OR {lookup} OR {program} IS NOT NULL OR NOT {feasible}"""
    ids, *columns = (column.to_pylist() for column in (await call.query(query, None)).columns)
    found = ({row_id: value for row_id, value in zip(ids, values, strict=True) if value} for values in columns)
    return m.Rarities(dict(zip(rare, found, strict=True)))


@handles(m.BestResults)
async def best_results(call: Call, request: m.BestResults) -> p.Drawn:
    search, flags = search_of(call, request.name), COUNTS | REPLAYS * request.to_replay
    if request.filter and request.by is None and search.pools_all(request.version):
        # A condition on the pool is kept up to date, whereas one on the history is tested on every result.
        shape = None if request.min_rank is None else m.RankedAtLeast(request.min_rank)
        in_pool = p.Select(request.name, request.count, Best(), request.filter, shape, use=request.use)
        picked = await selection.pick(call, search, in_pool)
        if search.pools_all(request.version):
            return await selection.deliver(call, search, in_pool, picked)
    ordinals = await _best(call, search, request, flags)
    if request.min_rank is not None:
        ordinals = ordinals[search.reach(search.results["score"][ordinals], request.min_rank)]
    return await search.deliver_results(ordinals, request.use and not call.client.readonly)


async def _best(call: Call, search: LiveSearch, request: m.BestResults, flags: int) -> Array:
    entry, filter = search.entry, request.filter or p.Filter("true")
    version = search.ledger.tally(request.version).number
    if request.by_niche:
        search.require_niches()
    if request.by_niche or (request.filter is None and request.by is None):
        return search.ledger.leaders.best(request.count, flags, version, by_niche=request.by_niche)
    added = {name: quote(column) for name, column in added_names(entry.specs).items()}
    counted = f"""FROM {history_view.view_of(entry)} WHERE score IS NOT NULL AND NOT {added["lookup_only"]}
        AND {added["feasible"]} AND {versions.condition(added["version"], request.version)}"""
    source = f"({counted}) {quote(entry.sql_name)}"

    async def in_sql() -> tuple[Array, Array]:
        return await selection.values_of(call, source, Best(request.by or "score"), filter, 2**62, entry.settings.goal)

    numbers, values = await unless_too_early(
        in_sql, lambda: (NO_POSITIONS, np.zeros(0)) if search.ledger.is_empty else None
    )
    search.rows.still_current()
    found, ordinals = search.ledger.ordinals_of(numbers, search.results["number"].argsort(kind="stable"))
    wanted = search.results.having(flags, version, ordinals)
    found, ordinals = found[wanted], ordinals[wanted]
    # SQL has given ties to the earlier attempt, and they go to the action that came first.
    is_tied = (values[found][1:] == values[found][:-1]) & (np.abs(values[found][1:]) < 2**53)
    best: Array = ordinals[np.lexsort((ordinals, np.r_[0, np.cumsum(~is_tied)][: len(ordinals)]))[: request.count]]
    return best


async def _results(search: LiveSearch, ordinals: Array, paths: list[tuple[str, ...]] | None = None) -> m.Results:
    flags = search.results["flags"][ordinals]
    layout = None if paths is None else search.layout.only({SCORE, RANK, *paths})
    marks = flags & STANDS != 0, flags & INFEASIBLE == 0, flags & ANY_SPELLING != 0
    stands, feasible, any_spelling, repeats, spreads = (
        v.tobytes() for v in (*marks, *search.results.draws_of(ordinals))
    )
    types, at_once = msgspec.json.encode(search.ledger.types).decode(), search.results_at_once(layout)
    distinct, places = np.unique(ordinals, return_inverse=True)
    rows = await (search.read_fields(distinct, layout) if layout else search.read_results(distinct))
    return m.Results(rows.take(places).pack(), stands, repeats, spreads, feasible, any_spelling, types, at_once)


@handles(m.GetResults)
async def get_results(call: Call, request: m.GetResults) -> m.Results:
    search = search_of(call, request.name)
    ordinals = [search.results.named(digest) for digest in actions.split_digests(request.digests)]
    if None in ordinals:
        raise NotFound(f"{request.name!r} does not have these results. Was it dropped or restored meanwhile?")
    return await _results(search, np.array(ordinals, np.int64), request.paths)


@handles(m.Pareto)
async def pareto(call: Call, request: m.Pareto) -> m.Results:
    search = search_of(call, request.name)
    if (fronts := search.archive.fronts) is None:
        raise InvalidInput(
            f"pareto needs objectives, and {request.name!r} has one score. Make a search with them, as in "
            "db.search(name, goal={'loss': 'min', 'ms': 'min'})."
        )
    among = None
    if request.filter:
        _, numbers, _ = await selected_results(call, request.name, request.filter)
        search.rows.still_current()
        among = search.ledger.ordinals_of(numbers, search.results["number"].argsort(kind="stable"))[1]
    return await _results(search, fronts.of(search.ledger.tally(request.version).number, among))


@handles(m.Ancestry)
def ancestry(call: Call, request: m.Ancestry) -> m.Ancestors:
    found = search_of(call, request.name).archive.ancestry(request.digests, request.version)
    return m.Ancestors(list(found), [key for key, _ in found.values()], [parents for _, parents in found.values()])
