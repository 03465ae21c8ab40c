"""Making a fit from a sample, if a trial on rows that it has not seen shows that it helps."""

from collections.abc import Sequence

import numpy as np

from replaydb._core.codes.arrays import Doubles
from replaydb._core.codes.directions import DirectionQuantizer
from replaydb._core.codes.fits.axes import PrincipalAxes
from replaydb._core.codes.fits.errors import Examiner
from replaydb._core.codes.fits.fit import Fit

_HELD_OUT_ROWS = 256
_MOST_DECODING_ERROR = 0.85  # as a share of that without the fit; a smaller gain is not worth a number
_LEAST_VARIANCE = 1e-12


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
