"""A top-k that trades score against similarity."""

import sys
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.arrays import (
    Doubles,
    Positions,
    checked_integer,
    checked_vectors,
    row_chunks,
    split_size,
)


def diverse_top_k(scores: ArrayLike, vectors: ArrayLike, k: int, diversity: float) -> Positions:
    """Return up to k positions in the order picked, by greedy maximal marginal relevance.

    Higher scores are better. The first pick is the best row, and each later one has the greatest

        (1 - diversity) * merit - diversity * (its highest cosine with a row already picked)

    where merit maps the finite scores linearly onto [0, 1], +inf to 1 and -inf to 0; finite scores that are
    all equal get 0.5. Ties go to the higher score, then the lower position, so diversity 0 is the plain
    top-k. A row with a NaN score is never picked.
    """
    k = checked_integer("k", k, 0, sys.maxsize)
    if not isinstance(diversity, Real) or not 0 <= diversity <= 1:
        raise InvalidInput(f"diversity must be a number from 0 to 1, got {diversity!r}")
    score_array = np.asarray(scores, np.float64)
    rows = np.asarray(vectors)
    if rows.ndim != 2 or score_array.shape != rows.shape[:1]:
        raise InvalidInput(
            f"scores and vectors must have shapes (n,) and (n, dim), got {score_array.shape} and {rows.shape}"
        )
    checked_vectors("vectors", rows, rows.shape[1])

    # In this order argmax breaks ties as promised. NaN sorts last.
    order = np.argsort(-score_array, kind="stable")[: np.count_nonzero(~np.isnan(score_array))]
    units = np.empty((len(order), rows.shape[1]), np.float32)
    for chunk in row_chunks(*units.shape):
        units[chunk] = split_size(rows[order[chunk]])[0]
    rewards = (1 - diversity) * _merits(score_array[order])
    closeness = np.full(len(order), -1.0)
    picks = np.empty(min(k, len(order)), np.int64)
    for turn in range(len(picks)):
        picks[turn] = pick = np.argmax(rewards - diversity * closeness)
        rewards[pick] = -np.inf
        np.maximum(closeness, np.vecdot(units, units[pick]), out=closeness)
    return order[picks]


def _merits(scores: Doubles) -> Doubles:
    halves = scores / 2  # the span of the whole scores could overflow
    finite = halves[np.isfinite(halves)]
    span = np.ptp(finite) if len(finite) else 0
    merits: Doubles = (halves - finite.min()) / span if span else np.where(np.isinf(halves), halves, 0.5)
    return merits.clip(0, 1)
