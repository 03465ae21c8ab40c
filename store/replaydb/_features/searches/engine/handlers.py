"""Results, claims and the queue."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from replaydb._core import actions
from replaydb._core.errors import ClaimLost, InvalidInput, QueryFailed, Timeout
from replaydb._core.rows import cells
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import FORM, OWN_FIELDS
from replaydb._features.searches import messages as m
from replaydb._features.searches import versions
from replaydb._features.searches.engine import doubts, ledger
from replaydb._features.searches.engine.archive import Arrivals, Details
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

_PLAIN = Details()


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


@handles(m.LookupMany)
async def lookup_many(call: Call, request: m.LookupMany) -> m.Answers:
    search = search_of(call, request.name)
    answers = search.jobs.answers(ordinals := search.results.find_all(request.digests))
    if (search.archive.history.paths or search.embeddings) and (known := [n for n in ordinals if n is not None]):
        distinct, places = np.unique(known, return_inverse=True)
        answers.rows = (await search.read_results(distinct)).take(places).pack()
    return answers


@handles(m.GetVersionStats)
def stats(call: Call, request: m.GetVersionStats) -> p.Stats:
    return search_of(call, request.name).stats(request.version)


@handles(m.Contains)
def contains(call: Call, request: m.Contains) -> bool:
    return search_of(call, request.name).contains(request.digest)


@handles(m.Recent)
def recent(call: Call, request: m.Recent) -> p.Drawn:
    return search_of(call, request.name).recent(request.count, request.version)[0]


@handles(m.Revisit)
def revisit(call: Call, write: m.Revisit) -> None:
    search_of(call, write.name).revisit(write.action, write.form, write.version)


@handles(m.Claim)
async def claim(call: Call, request: m.Claim) -> m.Known | m.Granted | p.Held:
    check_actions([request.action])
    result = await call.until_free(
        request.wait, lambda: search_of(call, request.name).jobs.claim(request, call.client.holder)
    )
    if isinstance(result, m.Granted):  # its holder may be unable to speak up when the next owner starts
        call.reply_when_kept()
    elif isinstance(result, m.Known):
        search = search_of(call, request.name)
        if request.admit:
            search.admit(request.action, request.version)
        call.awaited_commit = search.ledger.last_commit
    return result


@handles(m.ClaimMany)
async def claim_many(call: Call, request: m.ClaimMany) -> m.Answers | p.Held:
    def attempt() -> m.Answers | p.Held:
        search = search_of(call, request.name)
        answers, uncounted = search.jobs.claim_many(request, call.client.holder)
        for action in uncounted if request.admit else ():
            search.admit(action, request.version)
        return answers

    check_actions(request.actions)
    if isinstance(result := await call.until_free(request.wait, attempt), m.Answers):
        last_result = search_of(call, request.name).ledger.last_commit
        if m.GRANTED in result.states:
            call.reply_when_kept()
            call.needs_sync |= last_result > call.store.committer.durable
        else:
            call.awaited_commit = last_result
    return result


@handles(m.Take)
async def take(call: Call, request: m.Take) -> m.Granted | p.Held | m.Rest | None:
    def attempt() -> m.Granted | p.Held | m.Rest | None:
        answer = search_of(call, request.name).jobs.take(request, call.client.holder)
        request.pacing = request.pacing and replace(request.pacing, success=None)  # which grows older as it waits
        return answer

    if isinstance(result := await call.until_free(request.wait, attempt), m.Granted):
        call.reply_when_kept()
    return result


@handles(m.EndClaim)
def end_claim(call: Call, write: m.EndClaim) -> None:
    registry, token = call.store.registry, write.token
    claims = registry.held(Claims)
    if running := claims.by_token.get(token):
        ending = [running]
    else:
        ending = [claim for claim in claims.by_token.values() if claim.token.startswith(f"{token}:")]
        claims.end(token)
    for claim in ending:
        if claim.holder.client == call.client.holder.client:
            search = search_of(call, registry.name_of(claim.collection))
            search.jobs.abandon(claim, write.status, write.error, write.pacing)


@handles(m.Enqueue)
async def enqueue(call: Call, request: m.Enqueue) -> int:
    check_actions(request.actions, request.forms)
    await call.keep_pace()
    jobs = search_of(call, request.name).jobs
    added = call.once(lambda: jobs.enqueue(request.actions, request.forms, request.priority, request.version))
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
    claims, is_done = call.store.registry.held(Claims), False
    if (running := claims.by_token.get(token)) and running.doubts:
        await _refuse_if_withdrawn(call, request)
        claims = call.store.registry.held(Claims)
    if request.of_many:  # any one of its claims tells, since they are finished together
        token = m.claim_token(token, b"".join(_keys(Rows.unpack(request.rows, trusted=False).between(0, 1))[0]))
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
        _claims_of(call, request, search, _keys(rows)[0])
        if doubt.filter and not await _meets(call, doubt, *doubts.query(search, rows, request, claim, doubt)):
            continue
        if request.token in store.registry.held(Claims).by_token:
            search, action = search_of(call, request.name), rows.stored(ACTION)[0]
            store.registry.held(Claims).end(claim.token)
            attempt = claim.attempt(request.error, request.program)
            search.ledger.void(claim.digest, action, rows.stored(SCORE).item(), attempt, claim.version, doubt.token)
            if doubt.requeue:
                forms = [rows.stored(FORM)[0].decode()] if FORM in rows.layout.number else []
                search.jobs.enqueue([action], forms, None, claim.version)
        raise ClaimLost(
            "This job began before a call of invalidate that withdraws its result, so the result does not stand and "
            "its state was not saved. meta.attempts has its score. Evaluate the action again."
        )


async def _meets(call: Call, doubt: Doubt, sql: str, tables: dict[str, bytes]) -> bool:
    try:
        return bool(await call.query(sql, doubt.filter and doubt.filter.params, tables))
    except (QueryFailed, Timeout) as error:  # in doubt it does not stand, but no result has a field that is unknown
        return not str(error).startswith("Binder Error")


def _keys(rows: Rows) -> tuple[list[bytes], list[str]]:
    """Of the rows, with their versions."""
    if ACTION not in rows.layout.number:
        raise InvalidInput("A result needs an action and a score.")
    names = versions.versions_of(rows)
    return list(map(versions.key_of, rows.stored(ACTION).tolist(), names)), names


def _claims_of(call: Call, request: m.Record, search: LiveSearch, keys: list[bytes]) -> list[Running]:
    """Those that the request finishes."""
    if not request.claimed:
        raise InvalidInput("The token belongs to a claim.")
    held, client, collection = call.store.registry.held(Claims).by_token, call.client.holder.client, search.entry.id
    tokens = [m.claim_token(request.token, key) for key in keys] if request.of_many else [request.token]
    claims = [claim for claim in map(held.get, tokens) if claim and claim.holder.client == client]
    if len(claims) < len(tokens) or (request.of_many and any(claim.doubts for claim in claims)):
        raise ClaimLost(
            "This claim has ended: it was released or withdrawn, its lease ran out, or it belongs to another process. "
            "The result was not recorded. To keep it all the same, use search.record()."
        )
    if [claim.digest for claim in claims if claim.collection == collection] != keys:
        raise InvalidInput("The result is not for the action that was claimed.")
    return claims


def _details(request: m.Record, count: int) -> list[Details]:
    if not (request.parents or request.draws or request.any_spelling or request.finished or request.infeasible):
        return [_PLAIN] * count
    draws = [Draws(*some) if some[0] > 1 else None for some in request.draws]
    given = (request.parents, draws, request.any_spelling, request.finished, [not no for no in request.infeasible])
    if {len(some) for some in given} - {0, count} or any(len(some) % actions.DIGEST_BYTES for some in request.parents):
        raise InvalidInput("The parents, draws or times do not match the results.")
    columns = (some or [default] * count for some, default in zip(given, _PLAIN, strict=True))
    return list(map(Details._make, zip(*columns, strict=True)))


def apply_record(call: Call, request: m.Record) -> str:
    """Returns a note on what the history left out, if anything."""
    search, claims = search_of(call, request.name), call.store.registry.held(Claims)
    rows = search.conformed(received(call, search, request.rows)).copy()
    keys, names = _keys(rows)
    if request.claimed or request.token in claims.by_token:
        attempts = [claim.attempt(request.error, request.program) for claim in _claims_of(call, request, search, keys)]
        tokens = [attempt.token for attempt in attempts]
    else:
        source, worker = "lookup" if request.lookup_only else "record", call.client.holder.worker
        attempts = [Attempt(worker, request.token, source, None, request.error, request.program)] * len(keys)
        tokens = [request.token]
    replay, details = request.replay and not request.lookup_only, _details(request, len(keys))
    note = search.record(Arrivals(rows, keys, names, details, attempts, replay, request.repeat), fresh=request.fresh)
    for token in tokens:
        claims.end(token)
    if request.state:
        write_state(call, p.SetState(p.USER_STATE, request.state))
    return note


@handles_on_shard(m.Recent)
async def recent_with_times(call: Call, request: m.Recent) -> p.Drawn:
    """With each record's time of arrival in `lengths`."""
    store = call.store

    def read() -> p.Drawn:
        with store.committer.quiet():
            search = search_of(call, request.name)
            window = search.entry.table("recent")
            times = store.database.writer.all(f"SELECT time FROM {window.name} WHERE {window.scope} ORDER BY seq")
            drawn, places = search.recent(request.count, request.version)
            drawn.lengths = np.maximum.accumulate(np.array(times, np.int64).ravel())[places].tobytes()
            return drawn

    return await unlocked(read)
