"""Searchers that all go through the same actions, and must pay for none twice."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np

import replaydb
from ordeals.notes import Note, Notes


def prepare(db: replaydb.Store) -> None:
    db.search("search", capacity=20, max_attempts=1000, history="full")


def searcher(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    """Each call of `fn` gives a score of its own."""
    search, calls = db["search"], itertools.count()

    def fn(action: int) -> replaydb.Result:
        note("paid", action)
        time.sleep(0.05 * (action % 2))
        score = me * 10**6 + next(calls)
        return replaydb.Result(score, {"curve": np.full(100, float(score))})

    for action in itertools.count(max(0, search.stats().evaluated - 3)):
        note("scored", action, search.evaluate(action, fn, state={f"action {action}": me}))
        yield


def breeder(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    """The same in populations, which overlap each other and the searchers' actions."""
    search, calls = db["search"], itertools.count()

    def fn(actions: list[int]) -> Iterator[replaydb.Result]:
        for action in actions:
            note("paid", action)
            score = me * 10**6 + next(calls)
            yield replaydb.Result(score, {"curve": np.full(100, float(score))}, {f"action {action}": me})

    for first in itertools.count(max(0, search.stats().evaluated - 3), 3):
        population = range(first, first + 5)
        for action, score in zip(population, search.evaluate_many(population, fn), strict=True):
            note("scored", action, score)
        time.sleep(0.05)
        yield


ROLES = [searcher, searcher, breeder]


def problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    attempts = db.sql("SELECT action_str::INT AS action, status, score FROM meta.attempts WHERE collection = 'search'")
    tries = Counter((attempt["action"], attempt["status"]) for attempt in attempts.to_pylist())
    scores = {attempt["action"]: attempt["score"] for attempt in attempts.to_pylist() if attempt["status"] == "done"}
    for _, action, score in notes["scored"]:
        if scores.get(action) != score:
            yield f"action {action} was acknowledged with {score}, and holds {scores.get(action)}"
    for action, calls in Counter(action for _, action in notes["paid"]).items():
        cut_short = tries[action, "lost"] + tries[action, "released"]
        if tries[action, "done"] > 1 or calls > tries[action, "done"] + cut_short:
            yield f"action {action} was paid for {calls} times, with {cut_short} cut short"
    saved = {key: db.state[key] for key in db.state if key.startswith("action ")}
    if saved != {f"action {action}": score // 10**6 for action, score in scores.items()}:
        yield "the state did not commit with the results"
    if any((row["curve"] != row["score"]).any() for row in db["search"]):
        yield "a result has another's curve"


def summary(db: replaydb.Store) -> str:
    return f"{db['search'].stats().evaluated:,} evaluations"
