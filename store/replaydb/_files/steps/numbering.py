"""Tells which transitions belong to one episode."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._files.chunk import Chunk, FieldPath
from replaydb._files.steps.transitions import EARLIER, EPISODE, STEP, TERMINATED, TRUNCATED


class Numbers(NamedTuple):
    episodes: Array
    steps: Array
    begins: Array  # whether each is the first transition of its episode


class Numbering:
    """A transition follows the last one that the file gave for its episode, so episodes may be interleaved.

    It begins a new episode instead if that one was an end, or led to another observation, or a step is missing
    in between. An episode's number is the id of its first row, where each has `lead` rows before its steps.
    """

    def __init__(self, observed: list[FieldPath], first_id: int, lead: int) -> None:
        self.episodes = self.breaks = 0  # breaks are the episodes that were cut short although no flag ended them
        self._observed, self._next_id, self._lead = observed, first_id, lead
        self._unfinished: dict[Any, tuple[int, int, int]] = {}  # the number, next step and hashed observation

    def number(self, chunk: Chunk) -> Numbers:
        keys, given_steps = (_listed(chunk, path) for path in (EPISODE, STEP))
        before = _hashes(chunk, [(EARLIER, *path) for path in self._observed])
        after = _hashes(chunk, self._observed)
        ends = (chunk.columns[TERMINATED] | chunk.columns[TRUNCATED]).tolist()
        numbers = []
        for key, given, seen, led_to, ended in zip(keys, given_steps, before, after, ends, strict=True):
            episode, step, expected = self._unfinished.pop(key, (-1, 0, None))
            if begins := expected != seen or given not in (None, step):
                self.episodes += 1
                self.breaks += episode >= 0
                episode, step = self._next_id, _first_step(given)
                self._next_id += self._lead
            self._next_id += 1
            numbers.append((episode, step, begins))
            if not ended:
                self._unfinished[key] = episode, step + 1, led_to
        episodes, steps, firsts = np.array(numbers, np.int64).T
        return Numbers(episodes, steps, firsts.astype(bool))


def _first_step(given: float | None) -> int:
    """An episode whose start had been evicted keeps its steps' numbers."""
    if given is None:
        return 0
    if not 0 <= given < 2**30 or given != int(given):
        raise InvalidInput(f"A step's number must be a whole number from 0 to 2^30; got {given}.")
    return int(given)


def _listed(chunk: Chunk, path: FieldPath) -> Iterable[Any]:
    return chunk.columns[path].tolist() if path in chunk.columns else repeat(None, len(chunk))


def _hashes(chunk: Chunk, paths: list[FieldPath]) -> Iterator[int]:
    """Of the bits of each row's values, so that NaN equals NaN."""
    return map(hash, zip(*(_bits(chunk, path) for path in paths), strict=True))


def _bits(chunk: Chunk, path: FieldPath) -> Iterator[bytes | str | None]:
    for value, present in zip(chunk.columns[path], chunk.has(path).tolist(), strict=True):
        yield (value if isinstance(value, str | bytes) else value.tobytes()) if present else None
