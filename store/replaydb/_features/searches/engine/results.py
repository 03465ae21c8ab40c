"""What a search keeps in memory of each action that has had a result. Actions and fields stay in the file."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from replaydb._core.actions import DIGEST_BYTES, STEM_BYTES
from replaydb._core.arrays import Array
from replaydb._core.structures.digests import DigestNumbers

# A result's flags.
STANDS = 1  # it has not been withdrawn
COUNTS = 2  # it stands, has a score, is feasible, and is not only to be looked up
REPLAYS = 4  # it belongs in the pool
HAS_FIELDS = 8  # in the history
HAS_FORM = 16
ANY_SPELLING = 32  # whether its whole numbers were floats is not known, so it answers for either
IS_OLD = 64  # from before 1 and 1.0 differed, so a child on another shard may name it without its floats
INFEASIBLE = 128

_RESULT = np.dtype([("score", "f8"), ("id", "i8"), ("number", "i8"), ("flags", "u1")])
_DRAWS = np.dtype([("further", "u4"), ("spread", "f8")])
_PARENTS = np.dtype([("start", "i8"), ("count", "u2")])


class ResultSummary(NamedTuple):
    score: float  # NaN if it failed or was withdrawn
    id: int
    number: int  # of its latest attempt
    flags: int


class Draws(NamedTuple):
    repeats: int
    spread: float  # the sample standard deviation, and 0 for one draw

    @property
    def squares(self) -> float:
        """The sum of the squared distances from the mean."""
        return self.spread * self.spread * (self.repeats - 1) if self.repeats > 1 else 0.0


ONE_DRAW = Draws(1, 0.0)


class ResultIndex:
    """Columns with an ordinal for each action, which take 45 bytes, and more only for the features that are used."""

    def __init__(self, digests: bytes, objectives: int, has_niches: bool) -> None:
        """The digests are distinct, and get the first ordinals. Ordinals go in the order of actions' first results."""
        self.ordinals = DigestNumbers(digests)
        self._capacity = self.ordinals.end
        self._parents = bytearray()
        self.has_old = False  # whether any has ever had one of the flags ANY_SPELLING and IS_OLD
        self._new_stand_ins: dict[bytes, bytes] = {}  # digests by stem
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

    def get(self, ordinal: int) -> ResultSummary:
        return ResultSummary(*self._columns["result"].item(ordinal))

    def note_stand_in(self, digest: bytes) -> None:
        self.has_old, self._new_stand_ins[digest[:STEM_BYTES]] = True, digest

    def set(self, ordinal: int, score: float, row_id: int, number: int, flags: int) -> None:
        self._columns["result"][ordinal] = score, row_id, number, flags

    def set_version(self, ordinal: int, version: int) -> None:
        """`version` is its number in the ledger. They start as 0, which is that of no version."""
        self.keep_versions()[ordinal] = version

    def keep_versions(self) -> Array:
        return self._optional("version", np.dtype("u4"))

    def version(self, ordinal: int) -> int:
        return self._columns["version"].item(ordinal) if "version" in self._columns else 0

    def versions_among(self, ordinals: Array) -> list[int]:
        return list(set(self["version"][ordinals].tolist())) if "version" in self._columns else [0]

    def having(self, flags: int, version: int, ordinals: Array | slice = slice(None)) -> Array:
        """Which of the results have all these flags and are of this version."""
        found: Array = self["flags"][ordinals] & flags == flags
        return found & (self["version"][ordinals] == version if "version" in self._columns else version == 0)

    def standing(self, digest: bytes) -> int | None:
        """The action's ordinal, if it has a result now."""
        ordinal = self.ordinals.get(digest)
        return ordinal if ordinal is not None and self._columns["result"].item(ordinal)[3] & STANDS else None

    def standing_of(self, digests: Iterable[bytes]) -> dict[bytes, int]:
        return {digest: ordinal for digest in digests if (ordinal := self.standing(digest)) is not None}

    def answering(self, digest: bytes) -> bytes:
        """The digest of the result that answers for the action: its own, unless one of unknown spelling does."""
        if not self.has_old or self.standing(digest) is not None:
            return digest
        return self._spelled_otherwise(digest, STANDS | ANY_SPELLING) or digest

    def find(self, digest: bytes) -> int | None:
        """The ordinal of the result that answers for the action."""
        return self.standing(self.answering(digest) if self.has_old else digest)

    def find_all(self, digests: list[bytes]) -> list[int | None]:
        if self.has_old:
            return list(map(self.find, digests))
        found, flags = self.ordinals.get_all(digests), self["flags"]
        return [None if ordinal is None or not flags.item(ordinal) & STANDS else ordinal for ordinal in found]

    def named(self, digest: bytes) -> int | None:
        """The ordinal of a parent, even if it was withdrawn."""
        if (ordinal := self.ordinals.get(self.answering(digest))) is None and self.has_old:
            return self.ordinals.get(self._spelled_otherwise(digest, IS_OLD) or digest)
        return ordinal

    def _spelled_otherwise(self, digest: bytes, flags: int) -> bytes | None:
        stem = digest[:STEM_BYTES]
        for other in [*self.ordinals.starting_with(stem), self._new_stand_ins.get(stem, digest)]:
            if (ordinal := self.ordinals.get(other)) is not None and self.get(ordinal).flags & flags == flags:
                return other
        return None

    def is_latest(self, digest: bytes, number: int) -> bool:
        ordinal = self.ordinals.get(digest)
        return ordinal is not None and self.get(ordinal).number == number

    def _optional(self, name: str, dtype: np.dtype[np.generic]) -> Array:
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


def mean_with(mean: float, repeats: int, draw: float, more: int = 1) -> float:
    """The mean of so many draws and `more` others, whose mean is `draw`."""
    total = repeats + more
    step = (draw - mean) * more / total
    return mean + step if math.isfinite(step) else mean * (repeats / total) + draw / (total / more)


def draws_with(mean: float, draws: Draws, draw: float, more: Draws = ONE_DRAW) -> Draws:
    """Welford's update, in its parallel form. The spread is NaN once a draw is not finite."""
    total = draws.repeats + more.repeats
    squares = draws.squares + more.squares + (draw - mean) * (draw - mean) * draws.repeats * more.repeats / total
    return Draws(total, math.sqrt(squares / (total - 1)) if math.isfinite(squares) else math.nan)
