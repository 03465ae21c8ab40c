"""Groups of 8 x 4,000 tokens with their log-probabilities: archiving them, judging them, and the durable rate."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import replaydb
from benchmarks.timing import Results, Scale, Work, race, table

GROUP_SIZE, TOKENS, BACKLOG = 8, 4000, 5000
FIELDS = {"tokens": ("int32", (None,)), "logprobs": ("float32", (None,)), "reward": "float32"}
MIXED = "min(reward) < max(reward)"
ROUNDS = 8

_rng = np.random.default_rng(0)
_POOL = _rng.integers(150_000, size=2**22, dtype=np.int32), -_rng.exponential(size=2**22).astype(np.float32)


def group(*, mixed: bool = True) -> dict[str, object]:
    starts = _rng.integers(2**22 - TOKENS, size=GROUP_SIZE)
    tokens, logprobs = ([values[start : start + TOKENS] for start in starts] for values in _POOL)
    return {"tokens": tokens, "logprobs": logprobs, "reward": np.arange(GROUP_SIZE, dtype=np.float32) * mixed}


def fill(queue: replaydb.Buffer, count: int, *, mixed: bool = True) -> None:
    for _ in range(count):
        queue.add_group(group(mixed=mixed))


def step(queue: replaydb.Buffer, into: replaydb.Buffer | None = None, having: str | None = None) -> None:
    queue.take(having=having, timeout=60).done(into=into, fields=into and {"step": 1}, state={"step": 1})


def settle(db: replaydb.Store) -> Work:
    """So that neither contestant pays for what the other left to the background."""
    return partial(db.sql, "SELECT 1")


def archiving(db: replaydb.Store, queue: replaydb.Buffer, calls: int, case: str, results: Results) -> None:
    """The queue has the groups already."""
    archive = db.buffer("archive", budget="200MB", evict="fifo")
    works = {"done()": partial(step, queue), "done(into=)": partial(step, queue, archive)}
    times = race(works, calls, ROUNDS, [settle(db)])
    median = results.add(f"`take` and `done`, {case}", times)
    results.target(f"archiving / finishing, {case}", median["done(into=)"] / median["done()"], at_most=2)


def judging(db: replaydb.Store, empty: replaydb.Buffer, behind: replaydb.Buffer, calls: int, results: Results) -> None:
    """Each group is new when it is taken, so it has to be judged."""

    def cycle(queue: replaydb.Buffer) -> None:
        queue.add_group(group())
        step(queue, having=MIXED)

    works = {"no backlog": partial(cycle, empty), f"behind {BACKLOG:,} that fail": partial(cycle, behind)}
    none, many = results.add(
        "`add_group`, `take(having=)` and `done`", race(works, calls, ROUNDS, [settle(db)])
    ).values()
    results.target(f"`having=` behind {BACKLOG:,} groups that fail it / behind none", many / none, at_most=2)


@contextmanager
def straw_cycle(folder: Path) -> Iterator[Work]:
    """Its coordinator is called in this process, so it opens no socket and pays for none."""
    import straw

    numbers = map(str, itertools.count())
    with (
        straw.SharedFilesystemStore(folder, "bench") as store,
        straw.Coordinator(store, exclusive_owner="the benchmark") as queue,
    ):

        def cycle() -> None:
            name, columns = next(numbers), group()
            records = [
                straw.Record(field, np.concatenate(values, axis=None).tobytes()) for field, values in columns.items()
            ]
            task = straw.TaskSpec(name, store.publish(records, submission_id=name))
            queue.submit_tasks(name, [task], producer_id="generator", producer_state={"cursor": 1})
            (taken,) = queue.acquire("trainer").assignments
            list(store.read(taken.task.input_ref))
            step = straw.Record("step", b"1", metadata={"task_id": name, "attempt_id": taken.lease.attempt_id})
            done = store.publish([step], submission_id=f"done {name}")
            queue.complete_task(taken.lease, submission_id=f"done {name}", result_ref=done, result_digest=done.digest)

        yield cycle


def durable_rate(folder: Path, calls: int, results: Results) -> None:
    def cycle(queue: replaydb.Buffer, into: replaydb.Buffer | None) -> None:
        queue.add_group(group(), state={"cursor": 1})
        step(queue, into)

    with replaydb.open(folder / "rate.duckdb") as db, ExitStack() as peers:
        queue, archive = db.buffer("queue", fields=FIELDS), db.buffer("archive")
        works = {"replaydb": partial(cycle, queue, None), "replaydb, archiving": partial(cycle, queue, archive)}
        if find_spec("straw"):
            works["straw-queue"] = peers.enter_context(straw_cycle(folder / "straw"))
        times = race(works, calls, 3, [settle(db)])
    results.add("Add a group with its cursor, take it and finish it, durably", times)
    megabytes = GROUP_SIZE * TOKENS * 8 / 1e6
    rates = ([name, f"{1 / turns.mean():.0f}", f"{megabytes / turns.mean():.0f}"] for name, turns in times.items())
    table(["Store", "Groups a second", "MB a second"], rates)


def run(folder: Path, scale: Scale) -> None:
    results, calls = Results(), scale(16)
    durable_rate(folder, scale(100), results)
    with replaydb.open(folder / "queue.duckdb") as db:
        empty, behind = db.buffer("empty", fields=FIELDS), db.buffer("behind", fields=FIELDS)
        needed = 2 * calls * (ROUNDS + 1)
        fill(empty, needed)
        archiving(db, empty, calls, f"with at most {needed} groups waiting", results)
        empty.clear()
        fill(behind, scale(BACKLOG), mixed=False)
        judging(db, empty, behind, calls, results)
        fill(behind, needed)
        archiving(db, behind, calls, f"with {BACKLOG:,} groups waiting", results)
    results.show()
