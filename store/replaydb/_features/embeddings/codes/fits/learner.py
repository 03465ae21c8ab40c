"""A collection's fits: learning them from its own rows as they arrive."""

import zlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.arrays import (
    Bytes,
    Doubles,
    Positions,
    StoredArrays,
    checked_integer,
    stored_array,
    stored_integer,
)
from replaydb._features.embeddings.codes.directions import DirectionQuantizer
from replaydb._features.embeddings.codes.fits.fit import Fit
from replaydb._features.embeddings.codes.fits.rounding import NO_FIT, Rounded, round_closest
from replaydb._features.embeddings.codes.fits.trial import helpful_fit

MAX_FITS = 5  # all that a code has numbers for
ARRAY_PREFIX = "fit_"

_DIMS = range(16, 4096 + 1)  # learning holds up the store, for about a second at the greatest length
# With 1 bit, half the axes would get none, and a stream may later differ only along those. With 8, none could get more.
_BITS = range(2, 7 + 1)
SAMPLE_ROWS = 1024
_BLOCK_ROWS = 8  # a new row changes one block, so a commit of one row writes little
_MOST_HALVINGS = 6
_SERVED_PERIOD = 8


class Sample:
    """Takes every row in its first round, and half as many in each later one, down to 1 in 64.

    Of the rows that a fit serves it takes an eighth of that. A new distribution thus soon fills the sample, while
    the stray rows of an old one are outnumbered, and use up no fit.

    Rows are chosen by a checksum of their code. That needs no counter, so a row that is passed over changes
    nothing that must be stored, and neither batching nor a restart affects the choice.
    """

    def __init__(self) -> None:
        self._round = np.array(0, np.int64)
        self._blocks: list[NDArray[np.float16]] = []
        self._count = 0

    @classmethod
    def from_arrays(cls, arrays: StoredArrays, dim: int) -> Self:
        sample = cls()
        if "round" in arrays:
            sample._round = np.array(checked_integer("round", stored_integer(arrays, "round"), 0, 2**62), np.int64)
        while (name := f"sample_{len(sample._blocks)}") in arrays:
            block = stored_array(arrays, name).astype(np.float16)
            sample._blocks.append(block)
            sample._count += block.size // dim
            if block.shape[1:] != (dim,) or sample._count >= SAMPLE_ROWS:
                raise InvalidInput(f"a stored sample must be fewer than {SAMPLE_ROWS} rows of {dim} numbers")
        return sample

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        blocks: dict[str, NDArray[Any]] = {f"sample_{number}": block for number, block in enumerate(self._blocks)}
        return blocks | ({"round": self._round} if self._round else {})

    @property
    def room(self) -> int:
        return SAMPLE_ROWS - self._count

    @property
    def nbytes(self) -> int:
        return self._count * self._blocks[0][0].nbytes if self._blocks else 0

    def choose(self, packed: Bytes, is_served: NDArray[np.bool_]) -> Positions:
        """Return the positions of the rows that it would take if it had room."""
        periods = np.where(is_served, _SERVED_PERIOD, 1) << min(int(self._round), _MOST_HALVINGS)
        checksums = np.array([zlib.crc32(code.tobytes()) for code in packed])
        return np.flatnonzero(checksums % periods == 0)

    def add(self, rows: Doubles) -> None:
        halves = rows.astype(np.float16)
        if self._blocks and len(self._blocks[-1]) < _BLOCK_ROWS:
            halves = np.vstack([self._blocks.pop(), halves])
        self._blocks += [halves[start : start + _BLOCK_ROWS] for start in range(0, len(halves), _BLOCK_ROWS)]
        self._count += len(rows)

    def end_round(self) -> Doubles:
        """Hand over the rows, in order of arrival, and start again."""
        rows = np.vstack(self._blocks).astype(np.float64)
        self._round, self._blocks, self._count = np.array(self._round + 1), [], 0
        return rows


class FitLearner:
    """Rounds rows, and feeds a sample with them. When that is full, it gives a new fit if one would help.

    Attributes:
        fits: By number. The list only grows.
        revision: Grows whenever `to_arrays()` changes. It is not stored.
    """

    def __init__(self, directions: DirectionQuantizer) -> None:
        self.fits: list[Fit] = []
        self.revision = 0
        self._directions = directions
        self._sample = Sample()
        # QJL's estimate needs the even codebook.
        self._can_fit = directions.dim in _DIMS and directions.bits in _BITS and not directions.quantize_prod

    @classmethod
    def from_arrays(cls, arrays: StoredArrays, directions: DirectionQuantizer) -> Self:
        learner, own = cls(directions), _without_prefix(arrays, ARRAY_PREFIX)
        while fit_arrays := _without_prefix(own, f"{len(learner.fits)}_"):
            learner.fits.append(Fit.from_arrays(fit_arrays, directions.dim, directions.packed_bytes))
        learner._sample = Sample.from_arrays(own, directions.dim)
        return learner

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """The arrays are shared and never written to: one that changes is replaced."""
        arrays = self._sample.to_arrays()
        for number, fit in enumerate(self.fits):
            arrays |= {f"{number}_{name}": array for name, array in fit.arrays.items()}
        return {ARRAY_PREFIX + name: array for name, array in arrays.items()}

    @property
    def memory_bytes(self) -> int:
        return self._sample.nbytes + sum(fit.memory_bytes for fit in self.fits)

    def encode(self, rotated: Doubles) -> Rounded:
        """Round at least one rotated residual, and learn from the rows as if they had come singly."""
        return Rounded(*map(np.concatenate, zip(*self._runs(rotated), strict=True)))

    def _runs(self, rotated: Doubles) -> Iterator[Rounded]:
        """A run ends with the row that fills the sample, since the next may be served by a new fit."""
        while len(rotated):
            rounded, _ = round_closest(rotated, self._directions, self.fits)
            stop = self._feed_sample(rotated, rounded)
            if not self._sample.room and (fit := helpful_fit(self._sample.end_round(), self._directions, self.fits)):
                self.fits.append(fit)
            yield rounded.take(slice(stop))
            rotated = rotated[stop:]

    def _feed_sample(self, rotated: Doubles, rounded: Rounded) -> int:
        """Return how many rows were dealt with: all, or those up to the one that filled the sample."""
        if not self._can_fit or len(self.fits) >= MAX_FITS:
            return len(rotated)
        chosen = self._sample.choose(rounded.packed, rounded.fit_numbers != NO_FIT)
        chosen = chosen[rotated[chosen].any(axis=1)][: self._sample.room]
        if len(chosen):
            self._sample.add(rotated[chosen])
            self.revision += 1
        return len(rotated) if self._sample.room else int(chosen[-1]) + 1


def _without_prefix(arrays: StoredArrays, prefix: str) -> StoredArrays:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
