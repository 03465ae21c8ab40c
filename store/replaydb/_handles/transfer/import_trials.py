"""Choosing which of a file's trials a search records."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from replaydb._core.actions import canonical, digest, spelled
from replaydb._core.arrays import Array
from replaydb._core.structures.digests import DigestMap
from replaydb._errors import InvalidInput
from replaydb._files import Chunk, Source, Trials

_EXPORTED_COLUMNS = {("action_str",), ("score",), ("rank",), ("on_policy",)}


def is_exported_search(source: Source) -> bool:
    return _EXPORTED_COLUMNS.issubset(column.path for column in source.columns)


def forms_of(actions: list[bytes], as_given: Array) -> list[str | None]:
    """From an exported search's column `action`, wherever that still agrees with the action string."""
    forms: list[str | None] = [None] * len(actions)
    for row, given in enumerate(as_given.tolist()):
        with suppress(ValueError, RecursionError):
            text, form = spelled(json.loads(given) if isinstance(given, str) else given)
            forms[row] = form if form and text == actions[row] else None
    return forms


class BestTrials:
    """For each action, its best trial. Recording them all would let a later, worse run erase the file's best.

    With `every_draw`, all of an action's trials that have a score are chosen instead.
    The trials are read twice, and only a digest and a score for each action are held between.
    """

    def __init__(
        self, source: Source, trials: Trials, goal: str, is_known: Callable[[bytes], bool], every_draw: bool
    ) -> None:
        self.best: bytes | None = None  # the digest of the best action of all
        self.repeats = self.known_failures = self.further_draws = 0
        self._every_draw = every_draw
        self._source, self._trials, self._is_known = source, trials, is_known
        self._sign = 1 if goal == "max" else -1
        self._winners = DigestMap(b"", np.zeros(0), np.zeros(0, np.int64))

    def choose(self) -> Iterator[int]:
        """The first pass. It yields how many trials it has seen."""
        number, highest = 0, -math.inf
        for batch in self._trials:
            for action, merit in zip(self._encoded(batch.actions), (self._sign * batch.scores).tolist(), strict=True):
                earlier = self._winners.get(key := digest(action))
                self.repeats += earlier is not None
                if earlier is None or merit > earlier[0] or (math.isnan(earlier[0]) and not math.isnan(merit)):
                    self._winners.set(key, merit, number)
                if merit > highest:
                    self.best, highest = key, merit
                number += 1
            yield number

    def __iter__(self) -> Iterator[tuple[list[bytes], Array, Chunk]]:
        """The second pass: the chosen trials' action strings, scores and other columns."""
        start = 0
        for batch in self._trials:
            actions = self._encoded(batch.actions)
            keep = np.ones(len(actions), bool)
            if self.repeats:
                winners = (self._winners.get(digest(action)) for action in actions)
                keep[:] = [winner is not None and winner[1] == number for number, winner in enumerate(winners, start)]
            if self._every_draw:
                self.further_draws += int((~keep & ~np.isnan(batch.scores)).sum())
                keep |= ~np.isnan(batch.scores)
            for row in np.flatnonzero(keep & np.isnan(batch.scores)):
                if self._is_known(digest(actions[row])):  # a failure must not erase a result that was paid for
                    keep[row] = False
                    self.known_failures += 1
            start += len(actions)
            if keep.any():
                yield [actions[row] for row in np.flatnonzero(keep)], batch.scores[keep], batch.fields.take(keep)

    def _encoded(self, actions: list[object]) -> list[bytes]:
        try:
            return [canonical(action) for action in actions]
        except InvalidInput as error:
            raise InvalidInput(f"{self._source.path.name}: {error}") from None
