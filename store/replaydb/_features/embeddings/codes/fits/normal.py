"""Rounding a standard normal variable to 0 to 8 bits."""

from functools import cache

import numpy as np

from replaydb._core.embedding import MAX_DIM
from replaydb._features.embeddings.codes.arrays import Bytes, Doubles, Positions, Singles
from replaydb._features.embeddings.codes.codebook import lloyd_max_codebook

CODEBOOK_SIZE = 511  # the codebooks for 0 to 8 bits, end to end
SQUARED_ERRORS = np.array([1, 0.3634, 0.1175, 0.03455, 0.009501, 0.002505, 0.000644, 0.000164, 0.000041])  # by bits

_GRID_POINTS = 4096
_GRID_REACH = 5.0  # beyond the last centroid
_GRID_STEP = 2 * _GRID_REACH / _GRID_POINTS


@cache
def normal_codebook() -> Singles:
    """A coordinate of a very long unit vector is as good as normal."""
    centroids: Doubles = np.concatenate([lloyd_max_codebook(MAX_DIM, bits) for bits in range(9)]) * np.sqrt(MAX_DIM)
    return centroids.astype(np.float32)


class Grid:
    """Finds nearest centroids in a table over a fine grid, which is many times faster than a binary search."""

    def __init__(self, codebook: Singles, bits: Positions) -> None:
        """`bits` is for each column of the rows to be rounded."""
        middles = (np.arange(_GRID_POINTS) + 0.5) * _GRID_STEP - _GRID_REACH
        books = [codebook[2**width - 1 : 2 ** (width + 1) - 1] for width in range(9)]
        nearest = [((book[:-1] + book[1:]) / 2).searchsorted(middles) for book in books]
        self._indices: Bytes = np.concatenate(nearest).astype(np.uint8)
        self._starts = bits * _GRID_POINTS

    def round(self, rows: Singles) -> Bytes:
        points = (rows / _GRID_STEP + _GRID_POINTS / 2).clip(0, _GRID_POINTS - 1)
        return self._indices.take(points.astype(np.intp) + self._starts)
