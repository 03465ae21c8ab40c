"""Results, claims and the queue."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replaydb._core import actions
from replaydb._core.errors import ClaimLost, InvalidInput, QueryFailed, Timeout
from replaydb._core.rows import cells
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import FORM, OWN_FIELDS
from replaydb._features.searches import messages as m
from replaydb._features.searches.engine import doubts, ledger
from replaydb._features.searches.engine.archive import Details
from replaydb._features.searches.engine.claims import Claims, Doubt, Running
from replaydb._features.searches.engine.collection import LiveSearch
from replaydb._features.searches.engine.kind import SearchKind
from replaydb._features.searches.engine.ledger import Attempt
from replaydb._features.searches.engine.recording import ACTION, SCORE
from replaydb._features.searches.engine.results import Draws
from replaydb._kernel import protocol as p
from replaydb._kernel.dispatch import Call, handles, handles_on_shard, handles_spooled
from replaydb._kernel.handlers.rows import received
from replaydb._kernel.handlers.state import write_state
from replaydb._kernel.lock import unlocked
from replaydb._kernel.storage.cursor import Cursor


def search_of(call: Call, name: str) -> LiveSearch:
    search: LiveSearch = call.store.registry.get_of_kind(name, SearchKind.name)
    return search


def check_actions(encoded: list[bytes], forms: Sequence[str] = ()) -> None:
    if len(forms) not in (0, len(encoded)):
        raise InvalidInput("The forms do not match the actions.")
    cells.check_encoded(OWN_FIELDS["search"][0], encoded)


@handles(m.Lookup)
async def lookup(call: Call, request: m.Lookup) -> m.Known | None:
    search = search_of(call, request.name)
    if (ordinal := search.results.find(request.digest)) is None:
        return None
    known = search.jobs.known(ordinal)
    if request.fields and search.has_fields(ordinal):
        known.row = (await search.read_results(np.array([ordinal]))).pack()
    return known


@handles(m.Contains)
def contains(call: Call, request: m.Contains) -> bool:
    return search_of(call, request.name).contains(request.digest)


@handles(m.Recent)
def recent(call: Call, request: m.Recent) -> p.Drawn:
    return search_of(call, request.name).recent(request.count)


@handles(m.Revisit)
def revisit(call: Call, write: m.Revisit) -> None:
    search_of(call, write.name).revisit(write.action, write.form)


@handles(m.Claim, m.Take)
async def claim(call: Call, request: m.Claim | m.Take) -> m.Known | m.Granted | p.Held | None:
    holder = call.client.holder

    def attempt() -> m.Known | m.Granted | p.Held | None:
        search = search_of(call, request.name)
        if isinstance(request, m.Take):
            return search.jobs.take(request.token, holder, request.untried)
        check_actions([request.action])
        answer = search.jobs.claim(request.token, request.action, holder, request.repeats)
        if request.admit and isinstance(answer, m.Known):
            search.admit(request.action)
        return answer

    result = await call.until_free(request.wait, attempt)
    if isinstance(result, m.Granted):  # its holder may be unable to speak up when the next owner starts
        call.reply_when_kept()
    elif isinstance(result, m.Known):
        call.awaited_commit = search_of(call, request.name).ledger.last_commit
    return result


@handles(m.EndClaim)
def end_claim(call: Call, write: m.EndClaim) -> None:
    registry = call.store.registry
    running = registry.held(Claims).by_token.get(write.token)
    if running is None:
        registry.held(Claims).end(write.token)
    elif running.holder.client == call.client.holder.client:
        search_of(call, registry.name_of(running.collection)).jobs.abandon(running, write.status, write.error)


@handles(m.Enqueue)
async def enqueue(call: Call, request: m.Enqueue) -> int:
    check_actions(request.actions, request.forms)
    await call.keep_pace()
    jobs = search_of(call, request.name).jobs
    added = call.once(lambda: jobs.enqueue(request.actions, request.forms, request.priority))
    call.reply_when_durable()
    return added


@handles(m.Dequeue)
def dequeue(call: Call, request: m.Dequeue) -> int:
    removed = call.once(lambda: search_of(call, request.name).jobs.cancel(request.digests))
    call.reply_when_durable()
    return removed


@handles(m.Record)
async def record(call: Call, request: m.Record) -> p.Texts | None:
    committer, token = call.store.committer, request.token
    await call.keep_pace()
    await call.store.conditions.await_retests(request.name)
    await _refuse_if_withdrawn(call, request)
    claims, is_done = call.store.registry.held(Claims), False
    if claims.has_ended(token) or (token not in claims.by_token and (request.claimed or call.again)):
        await unlocked(committer.commit)
        is_done = await unlocked(committer.read_acknowledged, lambda cursor: ledger.has_result(cursor, token))
    note = "" if is_done else apply_record(call, request)
    call.reply_when_durable()
    return p.Texts([note]) if note else None


@handles_spooled(m.Record)
def record_spooled(call: Call, cursor: Cursor, request: m.Record) -> None:
    apply_record(call, request)


async def _refuse_if_withdrawn(call: Call, request: m.Record) -> None:
    """On its return, no doubt is left untested."""
    store, tested = call.store, 0
    while (claim := store.registry.held(Claims).by_token.get(request.token)) and tested < len(claim.doubts):
        search, doubt = search_of(call, request.name), claim.doubts[tested]
        rows, tested = search.conformed(received(call, search, request.rows)), tested + 1
        _check_claim(call, request, claim, rows)
        if doubt.filter and not await _meets(call, doubt, *doubts.query(search, rows, request, claim, doubt)):
            continue
        if request.token in store.registry.held(Claims).by_token:
            search, action = search_of(call, request.name), rows.stored(ACTION)[0]
            store.registry.held(Claims).end(claim.token)
            attempt = claim.attempt(request.error, request.program)
            search.ledger.void(claim.digest, action, rows.stored(SCORE).item(), attempt, doubt.token)
            if doubt.requeue:
                forms = [rows.stored(FORM)[0].decode()] if FORM in rows.layout.number else []
                search.jobs.enqueue([action], forms, None)
        raise ClaimLost(
            "This job began before a call of invalidate that withdraws its result, so the result does not stand and "
            "its state was not saved. meta.attempts has its score. Evaluate the action again."
        )


async def _meets(call: Call, doubt: Doubt, sql: str, tables: dict[str, bytes]) -> bool:
    try:
        return bool(await call.query(sql, doubt.filter and doubt.filter.params, tables))
    except (QueryFailed, Timeout) as error:  # in doubt it does not stand, but no result has a field that is unknown
        return not str(error).startswith("Binder Error")


def _check_claim(call: Call, request: m.Record, claim: Running | None, rows: Rows) -> Running:
    if not request.claimed:
        raise InvalidInput("The token belongs to a claim.")
    if claim is None or claim.holder.client != call.client.holder.client:
        raise ClaimLost(
            "This claim has ended: it was released or withdrawn, its lease ran out, or it belongs to another process. "
            "The result was not recorded. To keep it all the same, use search.record()."
        )
    digests = [actions.digest(action) for action in rows.stored(ACTION)]
    if (call.store.registry.entry(request.name).id, digests) != (claim.collection, [claim.digest]):
        raise InvalidInput("The result is not for the action that was claimed.")
    return claim


def _details(request: m.Record, count: int) -> list[Details]:
    draws = [Draws(*some) if some[0] > 1 else None for some in request.draws]
    given = (request.parents, draws, request.any_spelling, request.finished)
    if not any(given):
        return [Details()] * count
    if {len(some) for some in given} - {0, count} or any(len(some) % actions.DIGEST_BYTES for some in request.parents):
        raise InvalidInput("The parents, draws or times do not match the results.")
    columns = (some or [default] * count for some, default in zip(given, Details(), strict=True))
    return list(map(Details._make, zip(*columns, strict=True)))


def apply_record(call: Call, request: m.Record) -> str:
    """Returns a note on what the history left out, if anything."""
    search, claims = search_of(call, request.name), call.store.registry.held(Claims)
    rows = search.conformed(received(call, search, request.rows))
    running = claims.by_token.get(request.token)
    if request.claimed or running:
        attempt = _check_claim(call, request, running, rows).attempt(request.error, request.program)
    else:
        source = "lookup" if request.lookup_only else "record"
        attempt = Attempt(
            call.client.holder.worker, request.token, source, error=request.error, program=request.program
        )
    replay, details = request.replay and not request.lookup_only, _details(request, len(rows))
    note = search.record(rows, details, attempt, replay=replay, repeat=request.repeat, fresh=request.fresh)
    claims.end(request.token)
    write_state(call, p.SetState(p.USER_STATE, request.state))
    return note


@handles_on_shard(m.Recent)
async def recent_with_times(call: Call, request: m.Recent) -> p.Drawn:
    """With each record's time of arrival in `lengths`."""
    store = call.store

    def read() -> tuple[p.Drawn, list[Any]]:
        with store.committer.quiet():
            search = search_of(call, request.name)
            window = search.entry.table("recent")
            query = f"SELECT time FROM {window.name} WHERE {window.scope} ORDER BY seq"
            return search.recent(request.count), store.database.writer.all(query)

    drawn, times = await unlocked(read)
    drawn.lengths = np.maximum.accumulate(np.array(times, np.int64).ravel())[len(times) - len(drawn.rows) :].tobytes()
    return drawn
