"""Making a fit from a sample, if a trial on rows that it has not seen shows that it helps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replaydb._features.embeddings.codes.arrays import Doubles
from replaydb._features.embeddings.codes.directions import DirectionQuantizer
from replaydb._features.embeddings.codes.fits.axes import PrincipalAxes
from replaydb._features.embeddings.codes.fits.fit import Fit
from replaydb._features.embeddings.codes.fits.rounding import estimates, round_closest

_HELD_OUT_ROWS = 256
_MOST_DECODING_ERROR = 0.85  # as a share of that without the fit; a smaller gain is not worth a number
_LEAST_VARIANCE = 1e-12
_NEIGHBOURS = 4
_TWIN_COSINE = 0.9999  # every code gets a row's product with itself right, so twins tell nothing
_LEAST_ERROR = 1e-12


def helpful_fit(rows: Doubles, directions: DirectionQuantizer, fits: Sequence[Fit]) -> Fit | None:
    """Judge a fit to the earlier rows by the latest ones, which a stream that keeps moving will fail.

    Closer decoded vectors are not enough. Among tight clusters a fit spends its bits on telling the clusters apart,
    and has too few left to rank the rows within one. So products with near neighbours must improve too.
    """
    earlier, latest = rows[:-_HELD_OUT_ROWS], rows[-_HELD_OUT_ROWS:]
    centre = earlier.mean(axis=0)
    axes = PrincipalAxes.of(earlier - centre)
    variances = _variances(axes, latest - centre)  # the rows that chose the axes would flatter the first of them
    trial = Fit.along(centre, axes, variances, directions.packed_bytes)

    examiner = Examiner(latest, earlier, directions)
    before, after = examiner.errors(fits), examiner.errors([*fits, trial])
    if after.decoding > _MOST_DECODING_ERROR * before.decoding or after.search >= before.search:
        return None
    centre = rows.mean(axis=0)
    return Fit.along(centre, PrincipalAxes.of(rows - centre), variances, directions.packed_bytes)


def _variances(axes: PrincipalAxes, centred: Doubles) -> Doubles:
    """Those of the principal axes in falling order, then one that all other coordinates share."""
    variances: Doubles = np.square(axes.apply(centred), dtype=np.float64).mean(axis=0)
    leading, others = variances[: axes.count], variances[axes.count :]
    shared = np.full(len(others), others.sum() / max(len(others), 1))
    return np.concatenate([np.sort(leading)[::-1], shared]).clip(_LEAST_VARIANCE)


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
