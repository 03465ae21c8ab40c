"""Steps of recording results that need no live state."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from replaydb._core import actions
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import Settings

ACTION, SCORE, RANK, ON_POLICY = ("action_str",), ("score",), ("rank",), ("on_policy",)


def rank(rows: Rows, settings: Settings) -> None:
    if settings.reference is None:
        if 0 in rows.records[:, rows.layout.flags_at + rows.layout.number[RANK]].tobytes():  # it seldom has one
            rows.assign(RANK, 0, absent=True)
        return
    ranks = actions.ranks(rows.stored(SCORE), settings.goal, settings.reference)
    rows.assign(RANK, np.where(np.isnan(ranks), 0, ranks), np.isnan(ranks))


def runs_without_repeats(digests: list[bytes]) -> Iterator[Array]:
    """Offsets of neighbouring rows, in order."""
    start, seen = 0, set[bytes]()
    for offset, digest in enumerate(digests):
        if digest in seen:
            yield np.arange(start, offset)
            start, seen = offset, set()
        seen.add(digest)
    if digests:
        yield np.arange(start, len(digests))


def rounds_of_draws(digests: list[bytes]) -> Iterator[Array]:
    """The offsets of every action's first draw, then those of every second draw, and so on."""
    seen, rounds = Counter[bytes](), defaultdict(list)
    for offset, digest in enumerate(digests):
        rounds[seen[digest]].append(offset)
        seen[digest] += 1
    return map(np.array, rounds.values())


def fill_left_out(rows: Rows, which: Array, old: Rows, paths: Iterable[Path]) -> None:
    """Give these rows the old values of the fields that they lack."""
    merged = rows.take(which)
    for path in paths:
        if (left_out := merged.absent(path)).any():
            values = merged.stored(path).copy()
            values[left_out] = old.stored(path)[left_out]
            merged.assign(path, values, left_out & old.absent(path))
    rows.put(which, merged)


class Objectives:
    """The fields that hold a search's objectives. The first is also its score."""

    def __init__(self, settings: Settings) -> None:
        self.names = [name for name, _ in settings.objectives or ()]
        self.goals = [goal for _, goal in settings.objectives or ()]
        self.paths: list[Path] = [(name,) for name in self.names]

    def check(self, rows: Rows) -> None:
        """Refuse a score that lacks an objective, and make a failure of a result in which one is NaN."""
        scores = rows.stored(SCORE)
        rows.assign(self.paths[0], scores.copy())
        for path in self.paths[1:]:
            if (rows.absent(path) & ~np.isnan(scores)).any():
                raise InvalidInput(f"A result lacks the objective {path[0]!r}. Give all of {self.names}.")
            rows.assign(path, np.where(rows.absent(path), np.nan, rows.stored(path)))
        scores[np.isnan(self.values(rows)).any(axis=1)] = np.nan

    def values(self, rows: Rows) -> Array:
        return np.stack([rows.stored(path) for path in self.paths], axis=1)

    def assign(self, rows: Rows, values: Array) -> None:
        for path, column in zip(self.paths, values.T, strict=True):
            if path != SCORE:
                rows.assign(path, column)

    def as_json(self, values: list[float]) -> str:
        return json.dumps(dict(zip(self.names, values, strict=True)), separators=(",", ":"), ensure_ascii=False)
