"""How wrong a way of rounding is about some rows, when decoded and when searched."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaydb._core.codes.arrays import Doubles
from replaydb._core.codes.directions import DirectionQuantizer
from replaydb._core.codes.fits.fit import Fit
from replaydb._core.codes.fits.rounding import estimates, round_closest

_NEIGHBOURS = 4
_TWIN_COSINE = 0.9999  # every code gets a row's product with itself right, so twins tell nothing
_LEAST_ERROR = 1e-12


class Errors(NamedTuple):
    """Squared errors, as geometric means over the rows, so that a few outliers do not decide."""

    decoding: float
    search: float  # of a row's product with a near neighbour


class Examiner:
    """Tries ways of rounding on `rows`, with each one's nearest `others` as its queries. All are rotated residuals."""

    def __init__(self, rows: Doubles, others: Doubles, directions: DirectionQuantizer) -> None:
        cosines = rows @ others.T
        cosines[cosines > _TWIN_COSINE] = -1
        self._queries = others[np.argpartition(cosines, -_NEIGHBOURS)[:, -_NEIGHBOURS:]]
        self._rows, self._directions = rows, directions

    def errors(self, fits: Sequence[Fit]) -> Errors:
        """Those of the closest among the even codebook and these fits."""
        rounded, misses = round_closest(self._rows, self._directions, fits)
        values, scales = estimates(rounded, self._directions, fits)
        wrong_by = np.vecdot(self._queries, (values * scales[:, None] - self._rows)[:, None])
        return Errors(_geometric_mean(misses**2), _geometric_mean(np.mean(wrong_by**2, axis=1)))


def _geometric_mean(errors: Doubles) -> float:
    return float(np.exp(np.log(errors.clip(_LEAST_ERROR)).mean()))
