"""A search across shards. An action's results are all on one shard, but its parents may be on any."""

import functools
import json
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace

from replaydb._core import actions, fronts
from replaydb._core.actions import split_digests
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.layout import Rows
from replaydb._features.searches import messages as m
from replaydb._features.searches import parameters
from replaydb._kernel import protocol as p
from replaydb._transport.shards.placing import split
from replaydb._transport.shards.reading import joined, joined_values, no_expressions
from replaydb._transport.shards.router import Router, places, routes
from replaydb._transport.shards.sampling import POLL_SECONDS

WithActions = TypeVar("WithActions", m.Enqueue, m.Withdraw)
WithDigests = TypeVar("WithDigests", m.Ancestry, m.PinResults)


def joined_results(parts: Sequence[m.Results], order: Array | None = None) -> m.Results:
    """The parts one after another, or those of their rows that `order` lists."""
    if len(parts) == 1 and order is None:
        return parts[0]
    rows = joined([part.rows for part in parts])
    order = np.arange(len(rows)) if order is None else order
    dtypes = {"stands": "bool", "repeats": "int64", "spreads": "float64", "feasible": "bool", "any_spelling": "bool"}
    values = {
        name: joined_values([getattr(part, name) for part in parts], dtype)[order].tobytes()
        for name, dtype in dtypes.items()
    }
    types = json.dumps(functools.reduce(parameters.combined, (json.loads(part.types) for part in parts)))
    at_once = min(part.at_once for part in parts)
    return m.Results(rows.take(order).pack(), types=types, at_once=at_once, **values)


def _by_shard(router: Router, digests: Sequence[bytes]) -> dict[int, list[int]]:
    offsets = defaultdict(list)
    for offset, digest in enumerate(digests):
        offsets[router.placer.of_digest(digest)].append(offset)
    return offsets or {0: []}


def _by_digest(router: Router, request: WithDigests, digests: list[bytes]) -> dict[int, WithDigests]:
    return {s: replace(request, digests=[digests[n] for n in some]) for s, some in _by_shard(router, digests).items()}


@routes(m.ListResults)
def list_results(router: Router, request: m.ListResults) -> m.Listed:
    parts = router.group.all(request)
    times = joined_values([part.times for part in parts], "int64")
    order = times.argsort(kind="stable")
    return m.Listed(joined_values([part.digests for part in parts], "V16")[order].tobytes(), times[order].tobytes())


@routes(m.ListRarities)
def list_rarities(router: Router, request: m.ListRarities) -> m.Rarities:
    whole, *others = router.group.all(request)
    for part in others:
        for column, values in part.columns.items():
            whole.columns[column] |= values
    return whole


@routes(m.GetResults)
def get_results(router: Router, request: m.GetResults) -> m.Results:
    offsets = _by_shard(router, digests := split_digests(request.digests))
    asked = {shard: replace(request, digests=b"".join(digests[n] for n in some)) for shard, some in offsets.items()}
    return joined_results(router.group.some(asked), np.concatenate(list(offsets.values())).argsort())


@routes(m.Pareto)
def pareto(router: Router, request: m.Pareto) -> m.Results:
    parts, objectives = router.group.all(request), router.catalog.settings(request.name).objectives or ()
    rows = joined([part.rows for part in parts])
    by_id, values = rows.ids.argsort(), np.stack([rows.stored((name,)) for name, _ in objectives], axis=1)
    points = fronts.costs(values[by_id], [goal for _, goal in objectives])
    return joined_results(parts, by_id[fronts.front_of(points)])


@routes(m.Ancestry)
def ancestry(router: Router, request: m.Ancestry) -> m.Ancestors:
    found: dict[bytes, bytes] = {}
    keys: dict[bytes, bytes] = {}
    asked, pending = set[bytes](), request.digests
    while pending:
        asked.update(pending)
        answers = router.group.some(_by_digest(router, request, pending))
        new = {d: parents for answer in answers for d, parents in zip(answer.digests, answer.parents, strict=True)}
        found |= new
        keys |= {d: key for answer in answers for d, key in zip(answer.digests, answer.keys, strict=True)}
        pending = [d for d in set(split_digests(b"".join(new.values()))) if d not in asked and d not in found]
    return m.Ancestors(list(found), [keys[digest] for digest in found], list(found.values()))


@routes(m.Withdraw)
def withdraw(router: Router, request: m.Withdraw) -> int:
    if request.filter:
        return sum(router.group.all(request))
    return sum(router.group.some(_by_action(router, request)))


@routes(m.Enqueue)
def enqueue(router: Router, request: m.Enqueue) -> int:
    if request.priority:
        raise InvalidInput("enqueue(priority=) does not work on shards, since each has a queue of its own. Omit it.")
    return sum(router.group.some(_by_action(router, request)))


@routes(m.Recent)
def recent(router: Router, request: m.Recent) -> p.Drawn:
    """Each shard keeps a whole window, and says when its records arrived."""
    parts = router.group.all(request)
    order = joined_values([part.lengths for part in parts], "int64").argsort(kind="stable")
    count = min(request.count, router.catalog.settings(request.name).window, len(order))
    return p.Drawn(joined([part.rows for part in parts]).take(order[len(order) - count :]).pack())


@routes(m.BestResults)
def best_results(router: Router, request: m.BestResults) -> p.Drawn:
    if request.by is not None:
        raise no_expressions("top_k(by=)")
    return router.reader.top_k(request, by_niche=request.by_niche)


routes(m.Dequeue)(Router.summed)


@routes(m.GetVersionStats)
def stats(router: Router, request: m.GetVersionStats) -> p.Stats:
    return router.catalog._total(router.group.all(request))


@routes(m.PinResults)
def pin(router: Router, request: m.PinResults) -> int:
    """Each shard has its share of the limits, and if one would refuse, none is asked."""
    parts = _by_digest(router, request, request.digests)
    if request.pinned:
        router.group.some({shard: replace(part, rehearsal=True) for shard, part in parts.items()})
    return sum(router.group.some(parts))


@routes(m.LookupMany)
def lookup_many(router: Router, request: m.LookupMany) -> m.Answers:
    offsets = _by_shard(router, request.digests)
    parts = {shard: replace(request, digests=[request.digests[n] for n in some]) for shard, some in offsets.items()}
    return _joined_answers(router.group.some(parts), offsets)


@routes(m.ClaimMany)
def claim_many(router: Router, request: m.ClaimMany) -> m.Answers | p.Held:
    """No shard waits, since another may have granted claims."""
    offsets = _by_shard(router, list(map(actions.digest, request.actions)))
    asked = {s: replace(request, actions=[request.actions[n] for n in some], wait=0) for s, some in offsets.items()}
    parts = router.group.some(asked)
    held = next((part for part in parts if isinstance(part, p.Held)), None)
    if held and not any(isinstance(part, m.Answers) and m.GRANTED in part.states for part in parts):
        time.sleep(min(request.wait, POLL_SECONDS))
        return held
    unknown = (m.Answers(bytes(len(some)), [0.0] * len(some)) for some in offsets.values())
    return _joined_answers([a if isinstance(a, m.Answers) else b for a, b in zip(parts, unknown, strict=True)], offsets)


def _joined_answers(parts: Sequence[m.Answers], offsets: dict[int, list[int]]) -> m.Answers:
    places = np.array([n for some in offsets.values() for n in some], np.int64)
    order, states = places.argsort(), joined_values([part.states for part in parts], "uint8")
    scores = [score for part in parts for score in part.scores]
    answers = m.Answers(states[order].tobytes(), [scores[n] for n in order])
    if any(part.objectives for part in parts):
        objectives = [values for part in parts for values in part.objectives or [[]] * len(part.scores)]
        answers.objectives = [objectives[n] for n in order]
    if packed := [part.rows for part in parts if part.rows]:
        has_row = np.concatenate([from_bytes(part.states, "uint8") * bool(part.rows) != m.UNKNOWN for part in parts])
        rows, known = joined(packed), np.sort(places[states != m.UNKNOWN])
        every = Rows.blank(rows.layout, np.zeros(len(known), np.int64))  # a shard may not know of any field yet
        every.put(known.searchsorted(places[has_row]), rows)
        answers.rows = every.pack()
    return answers


@routes(m.Lookup, m.Contains, m.Annotate)
def ask_by_digest(router: Router, request: Any) -> Any:
    return router.group.sessions[router.placer.of_digest(request.digest)].call(request)


@routes(m.Claim)
def claim(router: Router, request: m.Claim) -> Any:
    return router.group.sessions[router.placer.of_action(request.action)].call(request)


@routes(m.Take)
def take(router: Router, request: m.Take) -> m.Granted | p.Held | m.Rest | None:
    held: p.Held | m.Rest | None = None
    for shard in router.placer.round_from(request.token):
        answer = router.group.sessions[shard].call(replace(request, wait=0))
        if isinstance(answer, m.Granted):
            return answer
        held = answer if isinstance(answer, m.Rest) else held or answer
    time.sleep(min(request.wait, POLL_SECONDS) if isinstance(held, p.Held) else 0)
    return held


@routes(m.Record)
def record(router: Router, request: m.Record) -> p.Texts | None:
    """The state follows the result, so that after a crash it is never ahead of it."""
    router.catalog.check_size(request.name, request.rows)
    notes = router.group.some(_records(router, request))
    if request.state:
        router.call(p.SetState(p.USER_STATE, request.state))
    return next(filter(None, notes), None)


@places(m.Revisit)
def _revisit(router: Router, write: m.Revisit) -> dict[int, m.Revisit]:
    return {router.placer.of_action(write.action): write}


@places(m.Record)
def _records(router: Router, request: m.Record) -> dict[int, m.Record]:
    """Without the state, which lives on the first shard."""
    shards = np.array([router.placer.of_action(a) for a in Rows.unpack(request.rows).stored(("action_str",))])
    parts = {shard: replace(request, rows=rows, state={}) for shard, rows in split(request.rows, shards).items()}
    for name in ("parents", "draws", "any_spelling", "finished", "infeasible"):
        for shard, part in parts.items() if (values := getattr(request, name)) else ():
            setattr(part, name, [values[n] for n in np.flatnonzero(shards == shard)])
    return parts


def _by_action(router: Router, request: WithActions) -> dict[int, WithActions]:
    parts: dict[int, WithActions] = {}
    for action, form in zip(request.actions, request.forms or [""] * len(request.actions), strict=True):
        if (part := parts.get(shard := router.placer.of_action(action))) is None:
            part = parts[shard] = replace(request, actions=[], forms=[])
        part.actions.append(action)
        part.forms.append(form)
    return parts
