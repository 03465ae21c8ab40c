"""Groups of any size on their way from generators, through scorers and trainers, into an archive."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

import replaydb
from ordeals.notes import Note, Notes

STAGES = ("generated", "scored", "trained", "dropped")
CAPACITY = 40
WAIT = 0.05


def prepare(db: replaydb.Store) -> None:
    for name in STAGES[:2]:
        db.buffer(name, capacity=CAPACITY, evict="none")
    for name in STAGES[2:]:
        db.buffer(name)


def size_of(number: int) -> int:
    return 1 + number % 4  # the rewards of a group of one are all equal, so it is never trained on


def generator(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    number = 0
    while True:
        size = size_of(number)
        columns = {"generator": [me] * size, "number": [number] * size, "place": range(size)}
        options = {"state": {f"generated {me}": number + 1}, "timeout": WAIT}
        with suppress(replaydb.Timeout):
            if number % 5:
                db["generated"].add_group(columns, **options)
            else:
                asyncio.run(db["generated"].add_group_async(columns, **options))
            note("generated", number := number + 1)
        yield


def scorer(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    while True:
        with suppress(replaydb.Timeout, replaydb.ClaimLost), db["generated"].take(timeout=WAIT) as lease:
            lease.done(into=db["scored"], fields={"reward": lease.batch["place"] / 2}, timeout=WAIT)
        yield


def trainer(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    scored, dropped, step = db["scored"], db["dropped"], 0
    while True:
        with (
            suppress(replaydb.Timeout, replaydb.ClaimLost),
            scored.take(2, having="min(reward) < max(reward)", drop=dropped, timeout=WAIT) as lease,
        ):
            lease.done(into=db["trained"], fields={"trainer": me, "step": step}, state={f"steps {me}": step + 1})
            note("steps", step := step + 1)
        if step % 4 == 3:
            db["generated"].delete(where="number % 7 = 0", into=dropped, fields={"reason": "stale"})
        yield


ROLES = [generator, scorer, trainer]


def problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    found, state = defaultdict(list), dict(db.state)
    for name in filter(lambda name: len(db[name]), STAGES):
        query = f"SELECT generator, number, list(place ORDER BY _seq) FROM {name} GROUP BY _group, generator, number"
        for me, number, places in (row.values() for row in db.sql(query).to_pylist()):
            found[me].append(number)
            if places != list(range(size_of(number))) or (name == "trained" and len(places) == 1):
                yield f"group {number} of generator {me} is in {name} with the rows {places}"
    for me in {*found, *(int(key.split()[1]) for key in state if key.startswith("generated "))}:
        if sorted(found[me]) != list(range(cursor := state.get(f"generated {me}", 0))):
            yield f"generator {me} is at {cursor}, but its groups are {sorted(found[me])}"
    query = "SELECT DISTINCT trainer, step, _group FROM trained"
    steps = Counter((row["trainer"], row["step"]) for row in (db.sql(query).to_pylist() if len(db["trained"]) else ()))
    saved = [(int(key.split()[1]), step) for key in state if key.startswith("steps ") for step in range(state[key])]
    if steps != dict.fromkeys(saved, 2):
        yield "the archive does not have two groups for just the steps that the trainers saved"
    for kind in ("generated", "steps"):
        yield from (f"worker {me} lost its {kind} {n}" for me, n in notes[kind] if state.get(f"{kind} {me}", 0) < n)


def summary(db: replaydb.Store) -> str:
    return f"{len(db['trained']):,} rollouts trained on and {len(db['dropped']):,} dropped"
