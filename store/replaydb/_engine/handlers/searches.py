"""Results, claims and the queue."""

from collections.abc import Sequence

import numpy as np

from replaydb import _protocol as p
from replaydb._core import actions
from replaydb._core.rows import cells
from replaydb._core.settings import OWN_FIELDS
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.handlers.rows import received, wait_until
from replaydb._engine.handlers.state import write_state
from replaydb._engine.kinds.search import ledger
from replaydb._engine.kinds.search.ledger import Attempt
from replaydb._engine.kinds.search.recording import ACTION
from replaydb._errors import ClaimLost, InvalidInput


def check_actions(encoded: list[bytes], forms: Sequence[str] = ()) -> None:
    if len(forms) not in (0, len(encoded)):
        raise InvalidInput("The forms do not match the actions.")
    cells.check_encoded(OWN_FIELDS["search"][0], encoded)


@handles(p.Lookup)
def lookup(call: Call, request: p.Lookup) -> p.Known | None:
    search = call.store.registry.search(request.name)
    if (ordinal := search.results.standing(request.digest)) is None:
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


def apply_record(call: Call, request: p.Record) -> str:
    """Returns a note on what the history left out, if anything. It needs the lock."""
    search, claims = call.store.registry.search(request.name), call.store.registry.claims
    rows = search.conformed(received(call, search, request.rows))
    running = claims.by_token.get(request.token)
    if request.claimed:
        if running is None or running.holder.client != call.client.holder.client:
            raise ClaimLost(
                "This claim has ended: it was released, its lease ran out, or it belongs to another process. "
                "The result was not recorded. To keep it all the same, use search.record()."
            )
        digests = [actions.digest(action) for action in rows.stored(ACTION)]
        if (search.entry.id, digests) != (running.collection, [running.digest]):
            raise InvalidInput("The result is not for the action that was claimed.")
        attempt = running.attempt(request.error, request.program)
    elif running:
        raise InvalidInput("The token belongs to a claim.")
    else:
        source = "lookup" if request.lookup_only else "record"
        attempt = Attempt(
            call.client.holder.worker, request.token, source, error=request.error, program=request.program
        )
    note = search.record(rows, attempt, request.replay and not request.lookup_only, request.repeat, request.parents)
    claims.end(request.token)
    write_state(call, p.SetState(p.USER_STATE, request.state))
    return note
