"""Changing results after the fact: annotating, pinning and withdrawing them."""

import math

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.errors import InvalidInput, NotFound
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import FORM, OWN_FIELDS, shown_fields
from replaydb._features.searches import messages as m
from replaydb._features.searches import versions
from replaydb._features.searches.engine.claims import Claims, Doubt
from replaydb._features.searches.engine.collection import LiveSearch
from replaydb._features.searches.engine.handlers import check_actions, search_of
from replaydb._features.searches.engine.history_handlers import selected_results
from replaydb._features.searches.engine.recording import ACTION, ON_POLICY
from replaydb._kernel import protocol as p
from replaydb._kernel.commit.changes import now
from replaydb._kernel.dispatch import Call, handles
from replaydb._kernel.edits import Editor
from replaydb._kernel.lock import in_one_hold

Wanted = tuple[bytes, str, str]  # an action's text and form, and a version


def _fields(search: LiveSearch) -> list[Path]:
    return [spec.path for spec in shown_fields("search", search.layout.specs[len(OWN_FIELDS["search"]) :])]


def _standing(search: LiveSearch, digests: list[bytes]) -> Array:
    if missing := (ordinals := search.results.find_all(digests)).count(None):
        which = "this action" if len(digests) == 1 else f"{missing:,} of these {len(digests):,} actions"
        under = " under this handle's version" * bool(search.settings.versions)
        raise NotFound(f"{search.entry.name!r} has no result for {which}{under}. Evaluate or record it first.")
    return np.array(ordinals, np.int64)


@handles(m.Annotate)
async def annotate(call: Call, request: m.Annotate) -> p.Texts | None:
    patch, notes = Rows.unpack(request.patch, trusted=False), list[str]()
    await call.keep_pace()
    await call.store.conditions.await_retests(request.name)
    call.once(lambda: notes.append(_annotate(search_of(call, request.name), request.digest, patch)))
    call.reply_when_durable()
    return p.Texts(notes) if any(notes) else None


def _annotate(search: LiveSearch, digest: bytes, patch: Rows) -> str:
    """Give a result the patch's fields. Returns a note on what the history had to leave out, if anything."""
    search.check_known(patch)
    patch, own = patch.conformed(search.layout.only(patch.layout.number)), {*search.archive.objectives.paths}
    if len(patch) != 1 or not all(path in _fields(search) and path not in own for path in patch.layout.number):
        raise InvalidInput("Only a result's own fields can be annotated.")
    (ordinal,) = ordinals = _standing(search, [digest])
    patch.ids = search.results["id"][ordinals]
    niches = search.results["niche"][ordinals] if search.niches else NO_POSITIONS
    is_held, history = search.index.find_ids(patch.ids)[0] >= 0, search.archive.history
    if not is_held and (lost := patch.layout.number.keys() - history.paths):
        raise InvalidInput(f"Only the pool keeps the codes of {'.'.join(min(lost))!r}, and this result is not in it.")
    old = in_one_hold(search.archive.read(ordinals))
    old_bytes, search.archive.left_out = in_one_hold(history.size_of(search.results.get(ordinal).number)), ""
    if is_held:
        Editor(search).update(patch)
        is_held = search.index.find_ids(patch.ids)[0] >= 0  # as it grew, it may have been evicted
    search.archive.annotate(ordinal, old, old_bytes, patch, is_held=is_held)
    if search.niches and (niches != search.results["niche"][ordinals]).any():
        search.bring_back(NO_POSITIONS, np.append(niches, search.results["niche"][ordinals]))
    return search.left_out()


@handles(m.PinResults)
def pin(call: Call, request: m.PinResults) -> int:
    search, keys = search_of(call, request.name), request.digests
    count = call.once(lambda: _pin(search, keys, request.rehearsal) if request.pinned else _unpin(search, keys))
    call.reply_when_durable()
    return count


def _pin(search: LiveSearch, digests: list[bytes], rehearsal: bool) -> int:
    """An evicted result returns to the pool if the history has all of it. One that is not for it is skipped."""
    ordinals = np.unique(_standing(search, digests))
    positions = search.index.find_ids(search.results["id"][ordinals])
    fresh = positions[(positions >= 0) & ~search.pins.among(positions)]
    is_evicted = (positions < 0) & search.archive.belongs_in_pool(ordinals)
    search.pins.check_room(count := len(fresh) + int(is_evicted.sum()), nbytes := search.rows.size_of(fresh))
    evicted = in_one_hold(search.archive.read(ordinals[is_evicted]))
    fields, may_lack = set(_fields(search)), search.archive.history.may_lack
    doubtful = [ACTION, *(spec.path for spec in search.layout.specs if spec.path in fields and may_lack(spec))]
    if lost := [path for path in doubtful if evicted.any_absent(path)]:
        raise InvalidInput(
            f"Nothing was pinned: one of these results did not fit the limits of {search.entry.name!r} and has been "
            f"evicted. The history has no {'.'.join(lost[0])!r} for it, and cannot tell whether one was left out. "
            "Record it again with its fields and then pin it, or use history='full' from now on."
        )
    evicted.assign(ON_POLICY, evicted.stored(ON_POLICY))
    search.pins.check_room(count, nbytes + evicted.conformed(search.rows.layout).nbytes)
    if rehearsal:
        return count
    if len(evicted):
        if search.embeddings:
            search.embeddings.compressed.forget(evicted.ids)
        search.rows.append(search.encoded(evicted))
    positions = search.index.find_ids(search.results["id"][ordinals])
    search.pins.add(positions[positions >= 0])
    search.limits.enforce()
    search.context.announce()
    return count


def _unpin(search: LiveSearch, digests: list[bytes]) -> int:
    ordinals = [ordinal for ordinal in search.results.find_all(digests) if ordinal is not None]
    return search.pins.unpin(search.results["id"][ordinals])


@handles(m.Withdraw)
async def withdraw(call: Call, request: m.Withdraw) -> int:
    check_actions(request.actions, request.forms)
    forms = request.forms or [""] * len(request.actions)
    spelled, version = zip(request.actions, forms, strict=True), request.version
    given = {versions.key_of(action, version): (action, form, version) for action, form in spelled}
    seen = last = search_of(call, request.name).ledger.last_number
    selected = await selected_results(call, request.name, request.filter) if request.filter else None

    def change() -> int:
        nonlocal last
        search = search_of(call, request.name)
        digests = _still_latest(search, selected) if selected else [search.results.answering(d) for d in given]
        count = _withdraw(search, request, digests, {} if request.filter else given)
        _doubt_claims(call, request, search, {*digests, *given})
        last = search.ledger.last_number
        return count

    await call.keep_pace()
    count = call.once(change)
    if request.filter and last != seen:  # results that arrived during the query were neither tested nor doubted
        selected = await selected_results(call, request.name, request.filter)
        search = search_of(call, request.name)
        count += _withdraw(search, request, _still_latest(search, selected, last), {})
    call.reply_when_durable()
    return count


def _withdraw(search: LiveSearch, request: m.Withdraw, digests: list[bytes], given: dict[bytes, Wanted]) -> int:
    """Withdraw the results that these actions have. `given` has any that the caller knows."""
    if standing := search.results.standing_of(digests):
        again = _to_requeue(search, standing, given) if request.requeue else []
        search.withdraw(standing, request.token)
        for action, form, version in again:
            search.jobs.enqueue([action], [form], None, version)
    return len(standing)


def _to_requeue(search: LiveSearch, standing: dict[bytes, int], given: dict[bytes, Wanted]) -> list[Wanted]:
    if given:
        return [spelled for own, spelled in given.items() if search.results.answering(own) in standing]
    ordinals, found = np.array([*standing.values()]), list[Wanted]()
    for start in range(0, len(ordinals), step := search.results_at_once()):
        rows = in_one_hold(search.read_results(ordinals[start : start + step]))
        if rows.absent(ACTION).any():
            raise InvalidInput(
                f"Nothing was withdrawn: {search.entry.name!r} no longer has the text of some of these actions, so "
                "it cannot queue them. Give the actions themselves, or withdraw them without requeue."
            )
        forms = [form.decode() for form in rows.stored(FORM)] if FORM in rows.layout.number else [""] * len(rows)
        found += zip(rows.stored(ACTION), forms, versions.versions_of(rows), strict=True)
    return found


def _still_latest(
    search: LiveSearch, selected: tuple[list[bytes], Array, Array], last: float = math.inf
) -> list[bytes]:
    pairs = zip(selected[0], selected[1].tolist(), strict=True)
    return [digest for digest, number in pairs if number <= last and search.results.is_latest(digest, number)]


def _doubt_claims(call: Call, request: m.Withdraw, search: LiveSearch, named: set[bytes]) -> None:
    """A further draw of a withdrawn result falls with it. Any other result will be tested when it arrives."""
    claims = call.store.registry.held(Claims)
    for claim in claims.within(search.entry.id):
        if claim.digest in named or request.filter:
            filter = None if claim.digest in named else request.filter
            claims.doubt(claim, Doubt(request.token, now(), filter, request.requeue))
