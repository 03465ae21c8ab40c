"""Kill a store's clients and owners at random, then compare the file with what was acknowledged.

    python scripts/torture.py [--kills 200] [--seed 0]

The seed fixes the order of victims and the pauses; where each kill lands is up to the scheduler. It needs fork.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import replaydb
from replaydb._connection.election import Seat

BUDGET = 2_000_000
STALL_SECONDS = 180.0

Note = Callable[..., None]
Role = Callable[[replaydb.Store, int, Note], Iterator[None]]


def writer(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    kept, churn, rng, count = db["kept"], db["churn"], random.Random(me), 0
    while True:
        size = rng.choice([1, 1, 7, 40])
        note("offered", count + size)
        if size == 1:
            first = kept.add({"writer": me, "n": count})
        else:
            first = int(kept.extend({"writer": [me] * size, "n": range(count, count + size)})[0])
        note("added", count, size, first)
        count += size
        churn.extend({"tag": np.full(size, count % 256, np.uint8), "obs": np.full((size, 10_000), count % 256)})
        if rng.random() < 0.2:
            db.flush()
            note("flushed", count)
        yield


def searcher(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    """All searchers go through the same actions, and each call of `fn` gives a score of its own."""
    search, calls = db["search"], itertools.count()

    def fn(action: int) -> float:
        note("paid", action)
        time.sleep(0.05)
        return me * 10**6 + next(calls)

    for action in itertools.count(max(0, search.stats().evaluated - 3)):
        note("scored", action, search.evaluate(action, fn, state={f"action {action}": me}))
        yield


def actor(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    stream = db["episodes"].writer(str(me))
    while True:
        episode = stream.reset(0.0)
        for step in range(5):
            stream.step(0, 1.0, step + 1.0, terminated=step == 4)
            yield
        db.flush()
        note("ended", episode)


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
        time.sleep(0.2)
        yield


ROLES: list[Role] = [writer, writer, writer, searcher, searcher, actor, sampler, sampler, analyst]


def work(role: Role, path: Path, me: int) -> None:
    """Notes go straight to the kernel, so that a kill loses none."""
    notes = os.open(path.with_name(f"{me}.notes"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(*event: Any) -> None:
        os.write(notes, json.dumps(event).encode() + b"\n")

    try:
        with replaydb.open(path) as db:
            for _ in role(db, me, note):
                if path.with_name("stop").exists():
                    break
                time.sleep(0.05)
        note("closed")
    except Exception:
        note("problem", traceback.format_exc())


def read_notes(folder: Path) -> dict[str, list[tuple[Any, ...]]]:
    """By kind, each with its worker's number in front."""
    events = defaultdict(list)
    for file in folder.glob("*.notes"):
        for line in file.read_text().split("\n")[:-1]:
            kind, *details = json.loads(line)
            events[kind].append((int(file.stem), *details))
    return events


def torture(path: Path, kills: int, rng: random.Random) -> Counter[str]:
    numbers, killed, seat = itertools.count(), Counter[str](), Seat(path)

    def start(role: Role) -> Any:
        worker = multiprocessing.get_context("fork").Process(target=work, args=(role, path, next(numbers)), daemon=True)
        worker.start()
        return worker

    def wait_for(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + STALL_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise SystemExit(f"Nothing happened for {STALL_SECONDS:g} s. {read_notes(path.parent)['problem']}")
            time.sleep(0.02)

    def noted() -> int:
        return sum(file.stat().st_size for file in path.parent.glob("*.notes"))

    workers = [start(role) for role in ROLES]
    for _ in range(kills):
        if rng.random() < 0.8:  # the others strike during a start or a recovery
            wait_for(lambda: seat.is_served())
            wait_for(lambda enough=noted() + 200: noted() > enough)  # noqa: B008
        time.sleep(rng.uniform(0, 0.4))
        victim = rng.choices(["client", "owner", "both"], [6, 3, 1])[0]
        killed[victim] += 1
        if victim != "client":
            wait_for(lambda: seat.holder()[0])
            os.kill(int(seat.holder()[1]), signal.SIGKILL)
            wait_for(lambda gone=seat.holder(): seat.holder() != gone or not gone[0])  # noqa: B008
        if victim != "owner":
            workers[slot := rng.randrange(len(ROLES))].kill()
            workers[slot].join()
            workers[slot] = start(ROLES[slot])
    path.with_name("stop").touch()
    wait_for(lambda: not any(worker.is_alive() for worker in workers))
    return killed


def row_problems(db: replaydb.Store, notes: dict[str, list[tuple[Any, ...]]]) -> Iterator[str]:
    stored: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for row in db.sql("SELECT writer, n, _id FROM kept ORDER BY _seq").to_pylist():
        stored[row["writer"]].append((row["n"], row["_id"]))
    ends = {*notes["offered"]}
    for me, rows in stored.items():
        if [n for n, _ in rows] != list(range(len(rows))):
            yield f"writer {me} has rows missing, doubled or out of order"
        if (me, len(rows)) not in ends:
            yield f"writer {me} has part of an extend"
    for me, count in notes["flushed"] + [(me, count) for me, count in ends if (me,) in notes["closed"]]:
        if len(stored[me]) < count:
            yield f"writer {me} was promised {count} rows, and has {len(stored[me])}"
    for me, n, size, first in notes["added"]:
        if any(row_id != first + offset for offset, (_, row_id) in enumerate(stored[me][n : n + size])):
            yield f"row {n} of writer {me} changed its id"


def search_problems(db: replaydb.Store, notes: dict[str, list[tuple[Any, ...]]]) -> Iterator[str]:
    attempts = db.sql("SELECT action_str::INT AS action, status, score FROM meta.attempts").to_pylist()
    tries = Counter((attempt["action"], attempt["status"]) for attempt in attempts)
    scores = {attempt["action"]: attempt["score"] for attempt in attempts if attempt["status"] == "done"}
    for _, action, score in notes["scored"]:
        if scores.get(action) != score:
            yield f"action {action} was acknowledged with {score}, and holds {scores.get(action)}"
    for action, calls in Counter(action for _, action in notes["paid"]).items():
        if tries[action, "done"] > 1 or calls > tries[action, "done"] + tries[action, "lost"]:
            yield f"action {action} was paid for {calls} times, with {tries[action, 'lost']} workers lost"
    if dict(db.state) != {f"action {action}": score // 10**6 for action, score in scores.items()}:
        yield "the state did not commit with the results"


def episode_problems(db: replaydb.Store, notes: dict[str, list[tuple[Any, ...]]]) -> Iterator[str]:
    episodes = {row["episode"]: (row["status"], row["length"]) for row in db.sql("FROM meta.episodes").to_pylist()}
    yield from (f"episode {n} is lost" for _, n in notes["ended"] if episodes.get(n) != ("terminated", 5))
    for n, (status, length) in episodes.items():
        if status != ("terminated" if length == 5 else "interrupted") or length > 5:
            yield f"episode {n} is {status} after {length} steps"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder).resolve() / "run.duckdb"
        with replaydb.open(path) as db:
            db.buffer("kept", fields={"writer": "int64", "n": "int64"})
            db.buffer("churn", budget=BUDGET, fields={"tag": "uint8", "obs": ("uint8", (10_000,))})
            db.search("search", capacity=20, max_attempts=options.kills + 1)
            db.episodes("episodes", capacity=100)
        killed = torture(path, options.kills, random.Random(options.seed))
        notes = read_notes(path.parent)
        with replaydb.open(path) as db:
            problems = [f"worker {me}: {problem}" for me, problem in notes["problem"]] + db.check()
            for compare in (row_problems, search_problems, episode_problems):
                problems += compare(db, notes)
            churn = db["churn"].stats()
            print(
                f"{options.kills} kills: {killed['client']} of a client, {killed['owner']} of the owner, "
                f"{killed['both']} of both. {len(db['kept']):,} rows kept, {churn.evicted:,} evicted, "
                f"{db['search'].stats().evaluated:,} evaluations, {db['episodes'].stats().episodes:,} episodes."
            )
    print(*problems, f"{len(problems)} problems", sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
