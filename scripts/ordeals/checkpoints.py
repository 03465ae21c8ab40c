"""One client changes a buffer, makes checkpoints and goes back to them. While it has any, all other ordeals' old rows
are kept too.

A checkpoint's name has a digest of the rows. Before each call, the client notes what its successor may find.
"""

import hashlib
import itertools
import random
import time
from collections.abc import Iterator

import replaydb
from ordeals.notes import Note, Notes

NAME, KEEP = "checkpointed", 3


def prepare(db: replaydb.Store) -> None:
    db.buffer(NAME, capacity=30, fields={"value": "int64"})


def digest(db: replaydb.Store) -> str:
    rows = db.sql(f"SELECT _id, value, _priority FROM {NAME} ORDER BY _seq").to_pylist()
    return hashlib.sha256(repr(rows).encode()).hexdigest()[:12]


def listed(db: replaydb.Store) -> list[str]:
    return [checkpoint.name for checkpoint in db.checkpoints()]


def rewinder(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    rows, rng = db[NAME], random.Random(me)
    db.flush()
    note("rewinder", time.monotonic(), "found", (names := listed(db), digest(db)))

    def may_leave(*outcomes: tuple[list[str], str | None]) -> None:
        note("rewinder", time.monotonic(), "may leave", outcomes)

    for number in itertools.count():
        may_leave((names, None))
        ids = rows.extend({"value": [rng.randrange(10**9) for _ in range(8)]})
        rows.update(rng.sample(rows.ids().tolist(), 3), {"value": [number] * 3})
        rows.set_priorities(ids[:4], [rng.random() for _ in range(4)])
        now = digest(db)
        if names and rng.random() < 0.4:
            earlier = names[: rng.randrange(len(names)) + 1]
            may_leave((names, now), (earlier, then := earlier[-1].split()[-1]))
            db.rewind(earlier[-1], names=[NAME])
            may_leave((names := earlier, then))
            if digest(db) != then:
                note("problem", f"a rewind to {earlier[-1]!r} gave other rows")
        else:
            later = [*names, f"{me}-{number} {now}"][-KEEP:]
            may_leave((names, now), (later, now))
            db.checkpoint(later[-1], keep=KEEP)
            may_leave((names := later, now))
        yield


ROLES = [rewinder]


def problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    allowed = [([], None)]
    events = sorted(event for _, *event in notes["rewinder"])
    for _, kind, said in [*events, (0, "found", (listed(db), digest(db)))]:
        if kind == "may leave":
            allowed = said
        elif not any(names == said[0] and rows in (None, said[1]) for names, rows in allowed):
            yield f"the checkpoints and rows were {said}, and could only be one of {allowed}"


def summary(db: replaydb.Store) -> str:
    return f"{len(listed(db))} checkpoints"
