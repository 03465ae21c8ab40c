"""Choosing the largest values, with ties going to the lower position."""

import numpy as np

from replaydb._core.codes.arrays import Doubles, Positions

_MAX_UNSAMPLED = 2048
_SAMPLE_STRIDE = 61  # a prime, so that rows which repeat in cycles are still sampled evenly


def largest(values: Doubles, count: int) -> Positions:
    """Return the positions of the `count` largest values, in order of position. `count` is at least 1."""
    if count >= len(values):
        return np.arange(len(values))
    positions = _contenders(values, count)
    contenders = values[positions]
    bar = _nth_largest(contenders, count)
    chosen = contenders > bar
    chosen[np.flatnonzero(contenders == bar)[: count - np.count_nonzero(chosen)]] = True
    return positions[chosen]


def best_first(values: Doubles, count: int) -> Positions:
    """Return the positions of the `count` largest values, from the largest down."""
    positions = largest(values, count)
    return positions[np.argsort(-values[positions], kind="stable")]


def _contenders(values: Doubles, count: int) -> Positions:
    """Partitioning everything is slow, so first cut at a bar that a sample says a few too many will clear."""
    if len(values) > _MAX_UNSAMPLED:
        sample = values[::_SAMPLE_STRIDE]
        sample_count = min(count * 5 // (4 * _SAMPLE_STRIDE) + 8, len(sample))
        positions = np.flatnonzero(values >= _nth_largest(sample, sample_count))
        if len(positions) >= count:
            return positions
    return np.arange(len(values))


def _nth_largest(values: Doubles, nth: int) -> float:
    return float(np.partition(values, -nth)[-nth])
