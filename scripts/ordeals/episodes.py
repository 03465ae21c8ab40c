"""An actor whose finished episodes must all be on record, and whose others must end as interrupted."""

from collections.abc import Iterator

import replaydb
from ordeals.notes import Note, Notes

STEPS = 5


def prepare(db: replaydb.Store) -> None:
    db.episodes("episodes", capacity=100)


def actor(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    stream = db["episodes"].writer(str(me))
    while True:
        episode = stream.reset(0.0)
        for step in range(1, STEPS + 1):
            stream.step(0, 1.0, float(step), terminated=step == STEPS)
            yield
        db.flush()
        note("ended", episode)


ROLES = [actor]


def problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    records = db.sql("FROM meta.episodes WHERE collection = 'episodes'").to_pylist()
    episodes = {row["episode"]: (row["status"], row["length"]) for row in records}
    yield from (f"episode {n} is lost" for _, n in notes["ended"] if episodes.get(n) != ("terminated", STEPS))
    for n, (status, length) in episodes.items():
        if status != ("terminated" if length == STEPS else "interrupted") or length > STEPS:
            yield f"episode {n} is {status} after {length} steps"


def summary(db: replaydb.Store) -> str:
    return f"{db['episodes'].stats().episodes:,} episodes"
