"""What a search keeps in memory of each action that has had a result. Actions and fields stay in the file."""

import math
from typing import NamedTuple

import numpy as np

from replaydb._core.actions import DIGEST_BYTES
from replaydb._core.arrays import Array
from replaydb._core.structures.digests import DigestNumbers

# A result's flags.
STANDS = 1  # it has not been withdrawn
COUNTS = 2  # it stands, has a score, and is not only to be looked up
REPLAYS = 4  # it belongs in the pool
HAS_FIELDS = 8  # in the history
HAS_FORM = 16

_RESULT = np.dtype([("score", "f8"), ("id", "i8"), ("number", "i8"), ("flags", "u1")])
_DRAWS = np.dtype([("further", "u4"), ("spread", "f8")])
_PARENTS = np.dtype([("start", "i8"), ("count", "u2")])


class Summary(NamedTuple):
    score: float  # NaN if it failed or was withdrawn
    id: int
    number: int  # of its latest attempt
    flags: int


class Draws(NamedTuple):
    repeats: int
    spread: float  # the sample standard deviation, and 0 for one draw


ONE_DRAW = Draws(1, 0.0)


class Results:
    """Columns with an ordinal for each action, which take 45 bytes, and more only for the features that are used."""

    def __init__(self, digests: bytes, objectives: int, has_niches: bool) -> None:
        """The digests are distinct, and get the first ordinals in their order."""
        self.ordinals = DigestNumbers(digests)
        self._capacity = self.ordinals.end
        self._parents = bytearray()
        self._columns: dict[str, Array] = {"result": np.zeros(self._capacity, _RESULT)}
        if objectives:
            self._columns["objectives"] = np.zeros((self._capacity, objectives))
        if has_niches:
            self._columns["niche"] = np.zeros(self._capacity, np.int64)

    @property
    def nbytes(self) -> int:
        return self.ordinals.nbytes + len(self._parents) + sum([column.nbytes for column in self._columns.values()])

    def __getitem__(self, name: str) -> Array:
        """A view of one of Summary's columns, "objectives" or "niche". It must not be kept across `add`."""
        column = self._columns[name] if name in self._columns else self._columns["result"][name]
        return column[: self.ordinals.end]

    def add(self, digest: bytes) -> int:
        if (ordinal := self.ordinals.add(digest)) == self._capacity:
            self._capacity += self._capacity // 4 + 16
            for name, column in self._columns.items():
                self._columns[name] = np.zeros((self._capacity, *column.shape[1:]), column.dtype)
                self._columns[name][:ordinal] = column
        return ordinal

    def get(self, ordinal: int) -> Summary:
        return Summary(*self._columns["result"].item(ordinal))

    def set(self, ordinal: int, score: float, row_id: int, number: int, flags: int) -> None:
        self._columns["result"][ordinal] = score, row_id, number, flags

    def standing(self, digest: bytes) -> int | None:
        """The action's ordinal, if it has a result now."""
        ordinal = self.ordinals.get(digest)
        return ordinal if ordinal is not None and self._columns["result"].item(ordinal)[3] & STANDS else None

    def is_latest(self, digest: bytes, number: int) -> bool:
        ordinal = self.ordinals.get(digest)
        return ordinal is not None and self.get(ordinal).number == number

    def _optional(self, name: str, dtype: np.dtype[np.void]) -> Array:
        if name not in self._columns:
            self._columns[name] = np.zeros(self._capacity, dtype)
        return self._columns[name]

    def draws(self, ordinal: int) -> Draws:
        further, spread = self._columns["draws"].item(ordinal) if "draws" in self._columns else (0, 0.0)
        return Draws(further + 1, spread)

    def draws_of(self, ordinals: Array) -> tuple[Array, Array]:
        """How many draws each has, and their spread, which is NaN for one."""
        draws = self._columns["draws"][ordinals] if "draws" in self._columns else np.zeros(len(ordinals), _DRAWS)
        return draws["further"].astype(np.int64) + 1, np.where(draws["further"], draws["spread"], np.nan)

    def set_draws(self, ordinal: int, draws: Draws) -> None:
        if draws.repeats > 1 or "draws" in self._columns:
            self._optional("draws", _DRAWS)[ordinal] = draws.repeats - 1, draws.spread

    def parents(self, ordinal: int) -> bytes:
        """Their digests, one after another."""
        start, count = self._columns["parents"].item(ordinal) if "parents" in self._columns else (0, 0)
        return bytes(self._parents[start : start + count * DIGEST_BYTES])

    def set_parents(self, ordinal: int, parents: bytes) -> None:
        if parents != self.parents(ordinal):
            self._optional("parents", _PARENTS)[ordinal] = len(self._parents), len(parents) // DIGEST_BYTES
            self._parents += parents


def mean_with(mean: float, repeats: int, draw: float) -> float:
    """The mean of so many draws and one more."""
    step = (draw - mean) / (repeats + 1)
    return mean + step if math.isfinite(step) else mean * (repeats / (repeats + 1)) + draw / (repeats + 1)


def draws_with(mean: float, draws: Draws, draw: float) -> Draws:
    """Welford's update. The spread is NaN once a draw is not finite."""
    repeats, spread = draws
    squares = spread * spread * (repeats - 1) + (draw - mean) * (draw - mean) * repeats / (repeats + 1)
    return Draws(repeats + 1, math.sqrt(squares / repeats) if math.isfinite(squares) else math.nan)
