"""Rounding each row with whichever comes closest: the even codebook, or one of the fits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from replaydb._features.embeddings.codes.arrays import Bytes, Doubles, Positions, Singles
from replaydb._features.embeddings.codes.directions import DirectionQuantizer
from replaydb._features.embeddings.codes.fits.fit import Fit

NO_FIT = -1

# A row unlike the sample may differ from its neighbours along the very axes that the fit neglects.
_MOST_STRANGENESS = 2.0

# A code has 12 bits for its correction.
_MISS_STEPS = 2048
_STRETCH_STEPS = 256
_ZERO_STRETCH = 2048


class Rounded(NamedTuple):
    packed: Bytes
    corrections: Positions  # in steps: the miss under the even codebook, and the stretch under a fit
    fit_numbers: Positions  # NO_FIT for the even codebook

    def take(self, rows: Positions | slice) -> "Rounded":
        return Rounded(self.packed[rows], self.corrections[rows], self.fit_numbers[rows])

    @property
    def misses(self) -> Doubles:
        return self.corrections / _MISS_STEPS

    @property
    def stretches(self) -> Doubles:
        return (self.corrections - _ZERO_STRETCH) / _STRETCH_STEPS

    def by_fit(self, fits: Sequence[Fit]) -> Iterator[tuple[Fit | None, Positions | slice, "Rounded"]]:
        """Yield each fit in use, or None for the even codebook, with the places of its rows and those rows."""
        counts = np.bincount(self.fit_numbers - NO_FIT).tolist()
        for number, (fit, count) in enumerate(zip([None, *fits], counts, strict=False), NO_FIT):
            if count == len(self.packed):
                yield fit, slice(None), self
            elif count:
                rows = (self.fit_numbers == number).nonzero()[0]
                yield fit, rows, self.take(rows)


def round_closest(rotated: Doubles, directions: DirectionQuantizer, fits: Sequence[Fit]) -> tuple[Rounded, Doubles]:
    """Return the rounded rows, and each one's distance from its decoded vector."""
    packed, misses = directions.round(rotated)
    best = Rounded(packed, np.rint(misses * _MISS_STEPS).astype(np.int64), np.full(len(rotated), NO_FIT))
    for number, fit in enumerate(fits):
        fitted = fit.encode(rotated)
        steps = np.rint(fitted.stretches * _STRETCH_STEPS)
        is_suited = (fitted.strangeness < _MOST_STRANGENESS) & (np.abs(steps) < _ZERO_STRETCH)
        closer = (is_suited & (fitted.misses < misses) & rotated.any(axis=1)).nonzero()[0]  # zero has nothing to gain
        best.packed[closer], best.fit_numbers[closer] = fitted.packed[closer], number
        best.corrections[closer], misses[closer] = steps[closer] + _ZERO_STRETCH, fitted.misses[closer]
    return best, misses


def estimates(rounded: Rounded, directions: DirectionQuantizer, fits: Sequence[Fit]) -> tuple[Singles, Doubles]:
    """Return values and scales. A row's product with a query is about `scale * values @ directions.project(query)`."""
    values = np.empty((len(rounded.packed), directions.dim * (1 + directions.quantize_prod)), np.float32)
    scales = np.ones(len(values))
    for fit, rows, some in rounded.by_fit(fits):
        if fit:
            values[rows] = fit.estimates(some.packed, some.stretches)
        else:
            values[rows] = even = directions.values(some.packed, some.misses)
            scales[rows] = directions.scales(even, some.misses)
    return values, scales
