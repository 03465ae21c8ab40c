"""Results, claims and the queue."""

from collections.abc import Sequence

import numpy as np

from replaydb import _protocol as p
from replaydb._core import actions
from replaydb._core.rows import cells
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import FORM, OWN_FIELDS
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.handlers.rows import received, wait_until
from replaydb._engine.handlers.state import write_state
from replaydb._engine.kinds.search import doubts, ledger
from replaydb._engine.kinds.search.archive import Details
from replaydb._engine.kinds.search.claims import Doubt, Running
from replaydb._engine.kinds.search.ledger import Attempt
from replaydb._engine.kinds.search.recording import ACTION, SCORE
from replaydb._engine.kinds.search.results import Draws
from replaydb._errors import ClaimLost, InvalidInput, QueryFailed, Timeout


def check_actions(encoded: list[bytes], forms: Sequence[str] = ()) -> None:
    if len(forms) not in (0, len(encoded)):
        raise InvalidInput("The forms do not match the actions.")
    cells.check_encoded(OWN_FIELDS["search"][0], encoded)


@handles(p.Lookup)
def lookup(call: Call, request: p.Lookup) -> p.Known | None:
    search = call.store.registry.search(request.name)
    if (ordinal := search.results.find(request.digest)) is None:
        return None
    known = search.jobs.known(ordinal)
    if request.fields and search.has_fields(ordinal):
        known.row = search.read_results(np.array([ordinal]), unlock=True).pack()
    return known


@handles(p.Contains)
def contains(call: Call, request: p.Contains) -> bool:
    return call.store.registry.search(request.name).contains(request.digest)


@handles(p.Recent)
def recent(call: Call, request: p.Recent) -> p.Drawn:
    return call.store.registry.search(request.name).recent(request.count)


@handles(p.Revisit)
def revisit(call: Call, write: p.Revisit) -> None:
    call.store.registry.search(write.name).revisit(write.action, write.form)


@handles(p.Claim, p.Take, locked=False)
def claim(call: Call, request: p.Claim | p.Take) -> p.Known | p.Granted | p.Held | None:
    store, holder = call.store, call.client.holder

    def attempt() -> p.Known | p.Granted | p.Held | None:
        search = store.registry.search(request.name)
        if isinstance(request, p.Take):
            return search.jobs.take(request.token, holder, request.untried)
        check_actions([request.action])
        answer = search.jobs.claim(request.token, request.action, holder, request.repeats)
        if request.admit and isinstance(answer, p.Known):
            search.admit(request.action)
        return answer

    with store.lock:
        result = wait_until(call, request.wait, attempt)
        results_in = store.registry.search(request.name).ledger.last_commit
        granted_in = store.committer.latest
    if isinstance(result, p.Granted):
        # Its holder may be unable to speak up when the next owner starts. A power cut ends a local one too.
        call.awaited_commit, call.needs_sync = granted_in, not holder.process
    elif isinstance(result, p.Known):
        call.awaited_commit = results_in
    return result


@handles(p.EndClaim)
def end_claim(call: Call, write: p.EndClaim) -> None:
    registry = call.store.registry
    running = registry.claims.by_token.get(write.token)
    if running is None:
        registry.claims.end(write.token)
    elif running.holder.client == call.client.holder.client:
        registry.search(registry.name_of(running.collection)).jobs.abandon(running, write.status, write.error)


@handles(p.Enqueue, locked=False)
def enqueue(call: Call, request: p.Enqueue) -> int:
    check_actions(request.actions, request.forms)
    call.store.committer.admit_writer()
    with call.store.lock:
        jobs = call.store.registry.search(request.name).jobs
        added = call.once(lambda: jobs.enqueue(request.actions, request.forms, request.priority))
    call.store.committer.commit()
    return added


@handles(p.Dequeue, locked=False)
def dequeue(call: Call, request: p.Dequeue) -> int:
    with call.store.lock:
        removed = call.once(lambda: call.store.registry.search(request.name).jobs.cancel(request.digests))
    call.store.committer.commit()
    return removed


@handles(p.Record, locked=False)
def record(call: Call, request: p.Record) -> p.Texts | None:
    store, note = call.store, ""
    store.committer.admit_writer()
    with store.lock:
        if store.filters.retesting:
            store.filters.await_retests([request.name])
        _refuse_if_withdrawn(call, request)
        claims = store.registry.claims
        unknown = request.token not in claims.by_token
        maybe_done = claims.has_ended(request.token) or (unknown and (request.claimed or call.again))
        if not maybe_done:
            note = apply_record(call, request)
        call.awaited_commit = store.committer.latest
    if maybe_done:
        store.committer.commit(call.awaited_commit)
        if not store.committer.read_acknowledged(lambda cursor: ledger.has_result(cursor, request.token)):
            with store.lock:
                note = apply_record(call, request)
                call.awaited_commit = store.committer.latest
    return p.Texts([note]) if note else None


def _refuse_if_withdrawn(call: Call, request: p.Record) -> None:
    """It needs the lock, and releases it to test a condition. On its return, none is left untested."""
    store, tested = call.store, 0
    while (claim := store.registry.claims.by_token.get(request.token)) and tested < len(claim.doubts):
        search, doubt = store.registry.search(request.name), claim.doubts[tested]
        rows, tested = search.conformed(received(call, search, request.rows)), tested + 1
        _check_claim(call, request, claim, rows)
        if doubt.filter and not _meets(call, doubt, *doubts.query(search, rows, request, claim, doubt)):
            continue
        if request.token in store.registry.claims.by_token:
            search, action = store.registry.search(request.name), rows.stored(ACTION)[0]
            store.registry.claims.end(claim.token)
            attempt = claim.attempt(request.error, request.program)
            search.ledger.void(claim.digest, action, rows.stored(SCORE).item(), attempt, doubt.token)
            if doubt.requeue:
                forms = [rows.stored(FORM)[0].decode()] if FORM in rows.layout.number else []
                search.jobs.enqueue([action], forms, None)
        raise ClaimLost(
            "This job began before a call of invalidate that withdraws its result, so the result does not stand and "
            "its state was not saved. meta.attempts has its score. Evaluate the action again."
        )


def _meets(call: Call, doubt: Doubt, sql: str, tables: dict[str, bytes]) -> bool:
    store = call.store
    store.lock.release()
    try:
        return bool(store.select(call.client.holder.client, sql, doubt.filter and doubt.filter.params, tables))
    except (QueryFailed, Timeout) as error:  # in doubt it does not stand, but no result has a field that is unknown
        return not str(error).startswith("Binder Error")
    finally:
        store.lock.acquire()


def _check_claim(call: Call, request: p.Record, claim: Running | None, rows: Rows) -> Running:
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


def _details(request: p.Record, count: int) -> list[Details]:
    draws = [Draws(*some) if some[0] > 1 else None for some in request.draws]
    given = (request.parents, draws, request.any_spelling, request.finished)
    if not any(given):
        return [Details()] * count
    if {len(some) for some in given} - {0, count} or any(len(some) % actions.DIGEST_BYTES for some in request.parents):
        raise InvalidInput("The parents, draws or times do not match the results.")
    columns = (some or [default] * count for some, default in zip(given, Details(), strict=True))
    return list(map(Details._make, zip(*columns, strict=True)))


def apply_record(call: Call, request: p.Record) -> str:
    """Returns a note on what the history left out, if anything. It needs the lock."""
    search, claims = call.store.registry.search(request.name), call.store.registry.claims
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
