"""Choosing, from signs alone, the rows that are worth scoring."""

import math
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._features.embeddings.codes.arrays import Doubles, Positions, Singles
from replaydb._features.embeddings.codes.ranking import contenders, largest, nth_largest
from replaydb._features.embeddings.codes.sketch import Sketch

Metric = Literal["cosine", "ip", "l2"]

# Among a query's largest third of coordinates, the share of flipped signs falls almost in a straight line as the
# cosine rises. This slope puts the line about 0.15 above the true cosine.
_COSINE_PER_FLIPPED_SHARE = 1.7
_CLOSE_FLIPPED_SHARE = 1 / 32  # a cosine of about 0.8, above which those signs hardly flip at all
_OPTIMISM_DEVIATIONS = 2.0
_MARGIN_DEVIATIONS = 3.0  # of the cosine between random directions
_LEAST_SHARE_KEPT = 0.2


class Probe(NamedTuple):
    """One query, split about the newest mean as the sketch's rows are."""

    norm: float
    along: float
    residual: Doubles  # in the coordinates of the sketch's signs
    metric: Metric

    @property
    def across(self) -> float:
        return math.sqrt(max(1 - self.along**2, 0))


def shortlist(
    sketch: Sketch, rows: slice, allowed: NDArray[np.bool_] | None, probe: Probe, k: int, size: int
) -> Positions:
    """Return the allowed rows whose signs, norm and angle to the mean promise the most, counted from `rows.start`.

    There are `size` of them, fewer if k stand out, and twice as many for a query in a crowd. That many rows must be
    allowed.
    """
    cosines, is_crowded = _hopeful_products(sketch, rows, probe, size)
    cosines -= np.float32(probe.along) * sketch.sag[rows]  # now the whole cosine, less `probe.along`
    norms = sketch.norms[rows]
    promise = _promise(cosines, norms, probe)
    if allowed is not None:
        np.putmask(promise, ~allowed, -np.inf)
    if is_crowded:
        return largest(promise, 2 * size)

    # Drop the rows that would not reach the first k even if the signs had flattered those by a wide margin.
    chosen = contenders(promise, size)
    chosen = chosen if allowed is None else chosen[allowed[chosen]]
    margins = sketch.across[rows].take(chosen) * (_MARGIN_DEVIATIONS / math.sqrt(len(probe.residual)) * probe.across)
    at_worst = _promise(cosines.take(chosen) - margins, norms, probe, chosen)
    promise = promise.take(chosen)
    in_reach = int(np.count_nonzero(promise >= nth_largest(at_worst, k)))
    return chosen[largest(promise, min(max(in_reach, int(size * _LEAST_SHARE_KEPT)), size))]


def _promise(
    cosines: Singles, norms: Doubles, probe: Probe, rows: Positions | slice = slice(None)
) -> Singles | Doubles:
    """Return what rises with the metric, from cosines less `probe.along`. It may be the very same array.

    The cosines are those of `rows` among the norms.
    """
    if probe.norm == 0 and probe.metric != "l2":
        return np.zeros_like(cosines)
    if probe.metric == "cosine":
        return cosines
    norms = norms[rows]
    promise: Doubles = np.add(cosines, probe.along, dtype=np.float64)
    if probe.metric == "l2":  # minus the squared distance, less the query's constant share of it
        promise *= 2 * probe.norm
        promise -= norms
    promise *= norms
    return promise


def _hopeful_products(sketch: Sketch, rows: slice, probe: Probe, size: int) -> tuple[Singles, bool]:
    """Return a high estimate of the query's product with each row's residual, and whether many rows are close.

    Erring high favours the rows whose similarity is least certain, those with a large norm or residual, over rows
    that are surely mediocre. The query's largest coordinates say most about distant rows, and are a third of the
    work. Only the small ones tell close rows apart, so in a crowd all are read.
    """
    residual = probe.residual
    by_size = (-np.abs(residual)).argsort()
    read = max(1, (len(residual) - 1) // 3)  # at the usual lengths, one short of a further binary digit
    flips = sketch.signs.count_flips(residual, by_size[:read], rows)
    is_crowded = bool(np.count_nonzero(flips <= int(read * _CLOSE_FLIPPED_SHARE)) > size // 2)
    if is_crowded:
        all_flips = np.add(flips, sketch.signs.count_flips(residual, by_size[read:], rows), dtype=np.intp)
        products = (probe.across * _hopeful_cosines(len(residual))).take(all_flips)
    else:
        products = flips.astype(np.float32)
        products *= -probe.across * _COSINE_PER_FLIPPED_SHARE / read
        products += probe.across
    products *= sketch.across[rows]
    return products, is_crowded


@lru_cache(maxsize=16)
def _hopeful_cosines(dim: int) -> Singles:
    """By the number of flips among all signs, each of which flips with probability angle / pi."""
    share = np.arange(dim + 1) / dim
    hopeful_share = share - _OPTIMISM_DEVIATIONS * np.sqrt(share * (1 - share) / dim)
    cosines: Singles = np.cos(np.pi * np.maximum(hopeful_share, share / 2)).astype(np.float32)
    return cosines
