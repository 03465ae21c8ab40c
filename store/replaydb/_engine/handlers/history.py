"""Reading and correcting a search's results, evicted or not."""

import msgspec
import numpy as np

from replaydb import _protocol as p
from replaydb._core import actions
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.search.columns import added_names
from replaydb._core.sql_text import quote
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.handlers.searches import check_actions
from replaydb._engine.kinds.search.collection import LiveSearch
from replaydb._engine.kinds.search.results import STANDS
from replaydb._engine.query.unknown_fields import run_or_too_early
from replaydb._engine.storage.views import history
from replaydb._errors import InvalidInput, NotFound, QueryFailed


def _selected(
    call: Call, name: str, filter: p.Filter | None, best: int | None = None
) -> tuple[list[bytes], Array, Array]:
    """The digests, attempt numbers and times of the results that stand and pass the filter."""

    def too_early() -> tuple[list[bytes], Array, Array] | None:
        return None if call.store.registry.search(name).ledger.evaluated else ([], NO_POSITIONS, NO_POSITIONS)

    return run_or_too_early(call.store.lock, lambda: _query_selected(call, name, filter, best), too_early)


def _query_selected(
    call: Call, name: str, filter: p.Filter | None, best: int | None
) -> tuple[list[bytes], Array, Array]:
    store = call.store
    with store.lock:
        entry = store.registry.search(name).entry
    added = {column: quote(name) for column, name in added_names(entry.specs).items()}
    conditions, order = [f"(\n{filter.where}\n)" if filter else "true"], "_seq"
    if best is not None:
        conditions.append(f"score IS NOT NULL AND NOT {added['lookup_only']}")
        order = f"score {'DESC' if entry.settings.goal == 'max' else 'ASC'}, _id LIMIT {best}"
    query = f"""SELECT unhex({added["digest"]}), _seq, epoch_us(_time) FROM {history.view_of(entry)}
        WHERE {" AND ".join(conditions)} ORDER BY {order}"""
    found = store.select(call.client.holder.client, query, filter and filter.params)
    if [str(kind) for kind in found.schema.types] != ["binary", "int64", "int64"] or found.column(0).null_count:
        raise QueryFailed("where= must be one condition, such as 'params.depth > ?'.")
    return found.column(0).to_pylist(), found.column(1).to_numpy(), found.column(2).to_numpy()


@handles(p.ListResults, locked=False)
def list_results(call: Call, request: p.ListResults) -> p.Listed:
    digests, _, times = _selected(call, request.name, request.filter, request.best)
    return p.Listed(b"".join(digests), times.tobytes())


def _results(search: LiveSearch, ordinals: Array) -> p.Results:
    """It is the last step of a request, since it may release the lock."""
    if len(ordinals) * search.layout.width > p.MAX_BATCH_BYTES:
        raise InvalidInput(f"One call returns at most {p.MAX_BATCH_BYTES >> 30} GiB of rows. Query its history view.")
    stands = search.results["flags"][ordinals] & STANDS != 0
    repeats, spreads = search.results.draws_of(ordinals)
    types, at_once = msgspec.json.encode(search.ledger.types).decode(), search.results_at_once()
    rows = search.read_results(ordinals, unlock=True)
    return p.Results(rows.pack(), stands.tobytes(), repeats.tobytes(), spreads.tobytes(), types, at_once)


@handles(p.GetResults)
def get_results(call: Call, request: p.GetResults) -> p.Results:
    search = call.store.registry.search(request.name)
    ordinals = [search.results.ordinals.get(digest) for digest in actions.split_digests(request.digests)]
    if None in ordinals or len(set(ordinals)) < len(ordinals):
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
    digests, numbers, _ = _selected(call, request.name, request.filter) if request.filter else (list(given), None, None)
    store.committer.admit_writer()
    with store.lock:
        search = store.registry.search(request.name)
        if numbers is not None:  # a result that was replaced during the query was never tested
            digests = [
                d for d, number in zip(digests, numbers.tolist(), strict=True) if search.results.is_latest(d, number)
            ]
        spelled = {} if request.filter else given
        count = call.once(lambda: search.withdraw(digests, request.token, request.requeue, spelled))
    store.committer.commit()
    return count
