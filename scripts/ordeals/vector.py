"""A vector of environments, each of whose steps must be there for all of them or for none."""

from collections.abc import Iterator
from itertools import count

import numpy as np

import replaydb
from ordeals.notes import Note, Notes

ENVS = 32
LENGTHS = 3 + np.arange(ENVS) % 5  # of each environment's episodes


def prepare(db: replaydb.Store) -> None:
    db.episodes("vector", capacity=20 * ENVS)


def simulator(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    """Every observation is the number of steps that its environment has taken."""
    writer = db["vector"].vector_writer(ENVS, stream=f"{me}")
    writer.reset(np.zeros(ENVS))
    for tick in count(1):
        ended = tick % LENGTHS == 0
        writer.step(np.arange(ENVS), np.ones(ENVS), np.full(ENVS, float(tick)), ended)
        writer.reset(np.full(ENVS, float(tick)), mask=ended)
        if tick % 4 == 0:
            db.flush()
            note("stepped", tick)
        yield


ROLES = [simulator]


def problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    places = "string_split(stream, '-')::INT[] AS place"  # the simulator and the environment
    records = f"(SELECT *, {places} FROM meta.episodes WHERE collection = 'vector')"
    lengths = f"SELECT place, sum(length)::BIGINT AS steps FROM {records} GROUP BY place"
    totals = db.sql(f"SELECT place[1], list(steps) FROM ({lengths}) GROUP BY 1")
    taken = dict(zip(*totals.to_pydict().values(), strict=True))
    for me, steps in taken.items():
        if len(steps) != ENVS or len(set(steps)) > 1:
            yield f"the environments of simulator {me} have taken different numbers of steps: {steps}"
    for me, tick in dict(notes["stepped"]).items():
        if taken.get(me, [0])[0] < tick:
            yield f"step {tick} of simulator {me} is lost"
    ends = "status = if(length = 3 + place[2] % 5, 'terminated', 'interrupted') AND return = length"
    yield from (f"a wrong record: {row}" for row in db.sql(f"FROM {records} WHERE NOT ({ends})").to_pylist())
    steps = f"FROM vector JOIN {records} USING (episode) WHERE next_obs != obs + 1 OR action != place[2]"
    yield from (f"a false step: {row}" for row in db.sql(steps).to_pylist())


def summary(db: replaydb.Store) -> str:
    stats = db["vector"].stats()
    return f"{stats.rows + stats.evicted:,} steps of vectors"
