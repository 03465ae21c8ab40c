"""Choosing the largest values, with ties going to the lower position."""

import numpy as np

from replaydb._features.embeddings.codes.arrays import Doubles, Positions, Singles

_MAX_UNSAMPLED = 2048
_SAMPLE_STRIDE = 61  # a prime, so that rows which repeat in cycles are still sampled evenly


def largest(values: Singles | Doubles, count: int) -> Positions:
    """Return the positions of the `count` largest values, in order of position. `count` is at least 1."""
    if count >= len(values):
        return np.arange(len(values))
    if len(values) <= _MAX_UNSAMPLED:
        return _largest(values, count)
    positions = contenders(values, count)
    return positions[_largest(values.take(positions), count)]


def best_first(values: Doubles, count: int) -> Positions:
    """Return the positions of the `count` largest values, from the largest down."""
    positions = largest(values, count)
    return positions[(-values[positions]).argsort(kind="stable")]


def contenders(values: Singles | Doubles, count: int) -> Positions:
    """Return the positions of the `count` largest values and of some more, in order of position.

    Partitioning everything is slow, so this cuts at a bar that a sample says a few too many will clear.
    """
    sample = values[::_SAMPLE_STRIDE]
    sample_count = min(count * 5 // (4 * _SAMPLE_STRIDE) + 8, len(sample))
    positions = (values >= nth_largest(sample, sample_count)).nonzero()[0]
    return positions if len(positions) >= count else np.arange(len(values))


def nth_largest(values: Singles | Doubles, nth: int) -> float:
    ordered = values.copy()
    ordered.partition(-nth)
    return float(ordered[-nth])


def _largest(values: Singles | Doubles, count: int) -> Positions:
    bar = nth_largest(values, count)
    positions = (values >= bar).nonzero()[0]
    if surplus := len(positions) - count:
        return np.delete(positions, (values[positions] == bar).nonzero()[0][-surplus:])
    return positions
