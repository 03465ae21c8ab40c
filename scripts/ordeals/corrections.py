"""A worker that repeats noisy evaluations and withdraws some, in a pool too small to hold them."""

import itertools
from collections.abc import Iterator

import replaydb
from ordeals.notes import Note, Notes

REPEATS = 3


def prepare(db: replaydb.Store) -> None:
    db.search("noisy", capacity=5, max_attempts=1000)


def corrector(db: replaydb.Store, me: int, note: Note) -> Iterator[None]:
    """An action's draws are 0, 1 and 2, so a draw that is lost or doubled changes their mean."""
    search = db["noisy"]
    for turn in itertools.count():
        action, draws = {"worker": me, "turn": turn}, itertools.count()
        if (mean := search.evaluate(action, lambda _, draws=draws: next(draws), repeats=REPEATS)) != 1:
            note("problem", f"the mean of three draws was {mean}")
        if turn % 2 and (count := search.invalidate([action])) != 1:
            note("problem", f"a withdrawal reported {count} results")
        note("withdrawn" if turn % 2 else "stands", turn)
        yield


ROLES = [corrector]


def problems(db: replaydb.Store, notes: Notes) -> Iterator[str]:
    history = db["noisy"].history()
    standing = {(row["action"]["worker"], row["action"]["turn"]): row["repeats"] for row in history.rows()}
    yield from (f"result {key} is lost or miscounted" for key in notes["stands"] if standing.get(key) != REPEATS)
    yield from (f"result {key} was withdrawn, and stands" for key in notes["withdrawn"] if key in standing)


def summary(db: replaydb.Store) -> str:
    return f"{db['noisy'].stats().evaluated:,} noisy results"
