"""A collection's fits: learning them from its own rows as they arrive."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.codes.arrays import Doubles, StoredArrays
from replaydb._core.codes.directions import DirectionQuantizer
from replaydb._core.codes.fits.fit import Fit
from replaydb._core.codes.fits.rounding import NO_FIT, Rounded, round_closest
from replaydb._core.codes.fits.sample import Sample
from replaydb._core.codes.fits.trial import helpful_fit

MAX_FITS = 5  # all that a code has numbers for
ARRAY_PREFIX = "fit_"

_DIMS = range(16, 4096 + 1)  # learning holds up the store, for about a second at the greatest length
# With 1 bit, half the axes would get none, and a stream may later differ only along those. With 8, none could get more.
_BITS = range(2, 7 + 1)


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
