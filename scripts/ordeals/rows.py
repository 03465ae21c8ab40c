"""Writers whose rows must all be kept, and a small buffer that churns under samplers and an analyst."""

import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

import replaydb
from ordeals.notes import Note, Notes

BUDGET = 2_000_000
CURVE = np.arange(16, dtype=np.float32)


def prepare(db: replaydb.Store) -> None:
    db.buffer("kept", fields={"writer": "int64", "n": "int64", "curve": ("float32", CURVE.shape)})
    db.buffer("churn", budget=BUDGET, fields={"tag": "uint8", "obs": ("uint8", (10_000,))})


def writer(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    kept, churn, rng, count = db["kept"], db["churn"], random.Random(me), 0
    while True:
        size = rng.choice([1, 1, 7, 40])
        numbers = np.arange(count, count + size)
        note("offered", count + size)
        if size == 1:
            first = kept.add({"writer": me, "n": count, "curve": count + CURVE})
        else:
            first = int(kept.extend({"writer": [me] * size, "n": numbers, "curve": numbers[:, None] + CURVE})[0])
        note("added", count, size, first)
        count += size
        churn.extend({"tag": np.full(size, count % 256, np.uint8), "obs": np.full((size, 10_000), count % 256)})
        if rng.random() < 0.2:
            db.flush()
            note("flushed", count)
        yield


def sampler(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    churn = db["churn"]
    while True:
        with suppress(replaydb.Empty):
            batch = churn.sample(8, prioritized=bool(me % 2))
            churn.set_priorities(batch.ids, 1 + me % 5)
            if (batch["obs"] != batch["tag"][:, None]).any():
                note("problem", "a sampled row mixes two rows")
        if (used := churn.stats().bytes) > BUDGET:
            note("problem", f"a sampler saw {used:,} bytes")
        yield


def analyst(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    while True:
        if (used := db.sql("SELECT coalesce(sum(_bytes), 0) FROM churn")[0][0].as_py()) > BUDGET:
            note("problem", f"a commit holds {used:,} bytes")
        time.sleep(0.1)
        yield


ROLES = [writer, writer, writer, sampler, sampler, analyst]


def problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    stored: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for row in db.sql("SELECT writer, n, curve, _id FROM kept ORDER BY _seq").to_pylist():
        stored[row["writer"]].append((row["n"], row["_id"]))
        if row["curve"] != (row["n"] + CURVE).tolist():
            yield f"row {row['n']} of writer {row['writer']} has another's curve"
    ends, closed = {*notes["offered"]}, {*notes["closed"]}
    for me, rows in stored.items():
        if [n for n, _ in rows] != list(range(len(rows))):
            yield f"writer {me} has rows missing, doubled or out of order"
        if (me, len(rows)) not in ends:
            yield f"writer {me} has part of an extend"
    for me, count in notes["flushed"] + [(me, n + size) for me, n, size, _ in notes["added"] if (me,) in closed]:
        if len(stored[me]) < count:
            yield f"writer {me} was promised {count} rows, and has {len(stored[me])}"
    for me, n, size, first in notes["added"]:
        if any(row_id != first + offset for offset, (_, row_id) in enumerate(stored[me][n : n + size])):
            yield f"row {n} of writer {me} changed its id"


def summary(db: replaydb.Store) -> str:
    return f"{len(db['kept']):,} rows kept, {db['churn'].stats().evicted:,} evicted"
