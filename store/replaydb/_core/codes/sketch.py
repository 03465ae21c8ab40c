"""The layout of a sketch: what search needs from each code, kept in memory and never stored.

A sketch is uint64[words, n], one column a code, so that each step of a scan reads contiguous memory.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.codes.arrays import Doubles, Positions, Singles

Words = NDArray[np.uint64]

_NUMBER_WORDS = 5


def sketch_words(dim: int) -> int:
    return _NUMBER_WORDS + -(-dim // 64)


def sign_words(values: Singles | Doubles) -> Words:
    """Pack the signs of float[n, dim] into uint64[words, n]."""
    rows, dim = values.shape
    padded = np.zeros((rows, -(-dim // 64) * 8), np.uint8)
    padded[:, : -(-dim // 8)] = np.packbits(values > 0, axis=1)
    return padded.view(np.uint64).T


class SketchView(NamedTuple):
    """Named, writable views of a sketch's words."""

    mean_numbers: Positions
    norms: Doubles
    along: Doubles  # the unit vector's component along its mean
    across: Doubles  # the length of the rest, its residual
    scales: Singles  # makes inner products with the residual's values unbiased
    leans: Singles  # those values' inner product with the mean, which is all rounding error
    signs: Words

    @classmethod
    def of(cls, sketch: Words) -> Self:
        norms, along, across = sketch[1:4].view(np.float64)
        scales, leans = sketch[4, :, None].view(np.float32).T
        return cls(sketch[0].view(np.int64), norms, along, across, scales, leans, sketch[_NUMBER_WORDS:])
