"""Clients that add, update, delete, take and read the same few rows, and set the same keys of `db.state`.

Each notes when a call began, when it ended and what it saw. One order of all the calls must explain that: an order that
agrees with the clock, and in which each call sees what the calls before it left. It is enough to find one for each row
and key, since such orders always fit together (linearizability is local).
"""

import itertools
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import replaydb
from ordeals.notes import Note, Notes

ROWS, KEYS = 4, 2
UNBORN, GONE = "unborn", "gone"


class Call(NamedTuple):
    """One that was cut short has no end and no answer. It may have had its effect at any later time, or never."""

    kind: str
    value: int | None
    began: float
    ended: float = math.inf
    answer: Any = None


def prepare(db: replaydb.Store) -> None:
    db.buffer("shared", fields={"name": "int64", "value": "int64"})
    db.state.update({f"shared {key}": 0 for key in range(KEYS)})


def sharer(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    """Every value is written once, and a row is named by its first."""
    rows, rng, numbers = db["shared"], random.Random(me), itertools.count((me + 1) * 10**7)

    def timed(subject: object, kind: str, call: Callable[[int], Any]) -> Any:
        note("began", number := next(numbers), subject, kind, time.monotonic())
        answer = call(number)
        note("answered", number, time.monotonic(), answer)
        return answer

    def read(row_id: int) -> int | None:
        return next(iter(rows.get([row_id], skip_missing=True)["value"].tolist()), None)

    def saw(began: float, batch: Any) -> None:
        note("saw", began, time.monotonic(), batch["name"].tolist(), batch["value"].tolist())

    def turn() -> None:
        began, held = time.monotonic(), rows.sample(4 * ROWS, replace=False)
        saw(began, held)
        key, choice = f"shared {rng.randrange(KEYS)}", rng.random()
        if len(held) < ROWS:
            timed(None, "add", lambda number: read(rows.add({"name": number, "value": number})))
            return
        at = rng.randrange(len(held))
        name, row_id = int(held["name"][at]), int(held.ids[at])
        if choice < 0.65:
            timed(name, "update", lambda number: rows.update([row_id], {"value": [number]}))
        elif choice < 0.8:
            timed(name, "read", lambda _: read(row_id))
        elif choice < 0.84:
            timed(name, "delete", lambda _: rows.delete([row_id]))
        elif choice < 0.88:
            began = time.monotonic()
            with suppress(replaydb.Timeout, replaydb.ClaimLost), rows.take(timeout=0) as lease:
                saw(began, lease.batch)
                timed(int(lease.batch["name"][0]), "done", lambda _: lease.done())
        elif choice < 0.94:
            timed(key, "set", lambda number: db.state.update({key: number}))
        else:
            timed(key, "read", lambda _: db.state[key])

    while True:
        turn()
        yield


ROLES = [sharer, sharer, sharer]


def histories(notes: Notes) -> dict[object, list[Call]]:
    """The calls that concern each row and key."""
    answers = {number: (ended, answer) for _, number, ended, answer in notes["answered"]}
    calls = defaultdict(list)
    for _, number, subject, kind, began in notes["began"]:
        end = answers.get(number, ())
        if kind == "add":  # it returns at once, and takes effect by the end of the read that follows
            calls[number] += [Call("add", number, began, *end[:1]), *[Call("read", None, began, *end)] * bool(end)]
        elif end or kind != "read":
            calls[subject].append(Call(kind, number, began, *end))
    for _, began, ended, names, values in notes["saw"]:
        for name, value in zip(names, values, strict=True):
            calls[name].append(Call("read", None, began, ended, value))
    return calls


def after(call: Call, state: object) -> object:
    """What a row or key holds after the call, or None if the call could not have had its answer in this state."""
    is_held = state not in (UNBORN, GONE)
    if call.kind == "read":
        return state if call.answer == (state if is_held else None) and state != UNBORN else None
    if call.kind == "add":
        return call.value if state == UNBORN else None
    if call.kind == "set":
        return call.value
    if state == UNBORN or call.answer not in (None, int(is_held)):
        return None
    return call.value if call.kind == "update" and is_held else GONE


def unexplained(calls: list[Call], first: object) -> Call | None:
    """The earliest call that no order explains.

    It goes through time, keeping every possibility: a state, with those of the open calls that have had their effect.
    """
    seen = {call.answer for call in calls if call.kind == "read"}
    calls = [c for c in calls if c.ended < math.inf or c.kind not in ("update", "set") or c.value in seen]
    events = sorted((at, ends, n) for n, call in enumerate(calls) for ends, at in enumerate((call.began, call.ended)))
    possible, under_way = {(first, frozenset[int]())}, set[int]()
    for at, ends, n in events:
        if not ends:
            under_way.add(n)
        elif at < math.inf:
            reached, fresh = set(possible), possible
            while fresh:
                waiting = [(state, done) for state, done in fresh if n not in done]
                steps = ((after(calls[m], state), done | {m}) for state, done in waiting for m in under_way - done)
                reached |= (fresh := {step for step in steps if step[0] is not None} - reached)
            if not (possible := {(state, done - {n}) for state, done in reached if n in done}):
                return calls[n]
            under_way.remove(n)
            # A write that was cut short has had its effect by now in every possibility, or is still to be decided.
            settled = {m for m in frozenset.intersection(*(done for _, done in possible)) if calls[m].ended == math.inf}
            possible, under_way = {(state, done - settled) for state, done in possible}, under_way - settled
    return None


def problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    now, rows = time.monotonic(), db["shared"].to_dict()
    last = dict(zip(rows["name"].tolist(), rows["value"].tolist(), strict=True))
    if len(last) < len(rows["name"]):
        yield "a shared row is held twice"
    last |= {key: db.state[key] for key in db.state if key.startswith("shared ")}
    for subject, calls in histories(notes).items():
        if subject in last or len(calls) > 1:  # an add that was cut short may have come to nothing
            calls.append(Call("read", None, now, now, last.get(subject)))
        if call := unexplained(calls, 0 if isinstance(subject, str) else UNBORN):
            yield f"no order of the {len(calls)} calls on {subject!r} explains {call}"
        if Counter(call.kind for call in calls if call.ended < math.inf)["done"] > 1:
            yield f"row {subject} was consumed twice"


def summary(db: replaydb.Store) -> str:
    return f"{len(db['shared'])} rows shared"
