"""An editor that updates and deletes rows, a worker that restores them, and the users of a queue of groups."""

import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

import replaydb
from ordeals.notes import Note, Notes

GROUP_SIZE, CAPACITY = 4, 200
WIDTH = 16


def backup_of(db: replaydb.Store) -> str:
    return f"{db._connection.address.location}.backup"


def prepare(db: replaydb.Store) -> None:
    db.buffer("rewound").extend({"late": [False] * WIDTH})
    db.backup(backup_of(db))
    db.buffer("edited", fields={"editor": "int64", "turn": "int64", "latent": ("int64", (WIDTH,)), "log": "json"})
    fields = {"group": str, "tokens": ("int32", (None,)), "reward": float}
    db.buffer("queue", fields=fields, group_by="group", group_size=GROUP_SIZE, capacity=CAPACITY, evict="none")


def values_at(turn: int, count: int) -> dict[str, object]:
    return {"turn": [turn] * count, "latent": np.full((count, WIDTH), turn), "log": [["turn"] * (turn % 5)] * count}


def editor(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    """Each turn updates all of its rows at once, so at any time they show one turn."""
    edited, rng, turn = db["edited"], random.Random(me), 0
    ids = edited.extend({"editor": [me] * 6} | values_at(0, 6), priorities=2 + me).tolist()
    while True:
        turn += 1
        if (count := edited.update(ids, values_at(turn, len(ids)))) != len(ids):
            note("problem", f"an update reached {count} of {len(ids)} rows")
        if rng.random() < 0.3:
            ids.append(int(edited.extend({"editor": [me]} | values_at(turn, 1), priorities=2 + me)[0]))
            doomed = ids.pop(rng.randrange(len(ids)))
            if (edited.delete([doomed]) if turn % 2 else edited.delete(where="_id = ?", params=[doomed])) != 1:
                note("problem", "a deletion did not report its row")
            note("deleted", doomed, turn)
        yield


def rewinder(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    rewound = db["rewound"]
    for turn in itertools.count(1):
        note("rewound id", rewound.add({"late": True}))
        if turn % 20 == 0:  # seldom, since it holds everyone up
            db.restore(backup_of(db), names=["rewound"])
            if rewound.to_dict()["late"].tolist() != [False] * WIDTH:
                note("problem", "a restore left other rows than the backup's")
        yield


def producer(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    queue, count = db["queue"], 0
    while True:
        with suppress(replaydb.Timeout):
            tokens = [[count] * length for length in range(GROUP_SIZE)]
            queue.extend({"group": [f"{me} {count}"] * GROUP_SIZE, "tokens": tokens}, timeout=0.05)
            count += 1
            if count % 3 == 0:
                db.flush()
                note("produced", count)
        queue.update(queue.ids("reward IS NULL"), {"reward": 1.0})  # a dead producer's groups too
        if (held := len(queue)) > CAPACITY:
            note("problem", f"the queue holds {held} rows")
        yield


def consumer(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    queue, consumed = db["queue"], []
    while True:
        with suppress(replaydb.Timeout), queue.take(1, require=["reward"], timeout=0.05) as lease:
            (group,) = set(lease.batch["group"])
            lease.done(state={f"consumed {me}": [*consumed, group]})
            consumed.append(group)
            note("consumed", group)
        yield


rewinder.is_local = True  # a backup is written on the owner's disk
ROLES = [editor, rewinder, producer, consumer, consumer]


def problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    yield from edit_problems(db, notes)
    yield from queue_problems(db, notes)
    if len({row_id for _, row_id in notes["rewound id"]}) < len(notes["rewound id"]):
        yield "an id was given out again after a restore"
    if len(db["rewound"].ids("NOT late")) != WIDTH:
        yield "a restore was applied in part"


def edit_problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    turns, edited = defaultdict(set), db["edited"]
    for row in edited:
        turns[row["editor"]].add(turn := row["turn"])
        if (row["latent"] != turn).any() or len(row["log"]) != turn % 5:
            yield f"a row of editor {row['editor']} has part of an update"
    yield from (f"editor {me} has rows from turns {seen}" for me, seen in turns.items() if len(seen) > 1)
    held = set(edited.ids().tolist())
    for me, row_id, turn in notes["deleted"]:
        if row_id in held or max(turns[me], default=0) < turn:
            yield f"editor {me} lost the deletion or the update of turn {turn}"
    if len(edited.ids("_priority != 2 + editor")):
        yield "an edited row lost its priority"


def consumed_groups(db: replaydb.Store) -> Counter[str]:
    return Counter(group for key in db.state if key.startswith("consumed ") for group in db.state[key])


def queue_problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    consumed, held = consumed_groups(db), Counter(db["queue"].to_dict()["group"])
    yield from (f"group {group} has {count} rows" for group, count in held.items() if count != GROUP_SIZE)
    yield from (f"group {group} was served after its end" for group in consumed if consumed[group] > 1 or group in held)
    yield from (f"consumer {me} lost its record of {group}" for me, group in notes["consumed"] if group not in consumed)
    for me, count in dict(notes["produced"]).items():
        if lost := {f"{me} {number}" for number in range(count)} - consumed.keys() - held.keys():
            yield f"groups {sorted(lost)} were lost"


def summary(db: replaydb.Store) -> str:
    return f"{len(db['edited']):,} rows edited, {len(consumed_groups(db)):,} groups consumed"
