"""What search needs from each code, worked out once, kept in memory and never stored."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.codes.arrays import Bytes, Doubles, Positions, Singles, row_chunks
from replaydb._core.codes.codec import Codec
from replaydb._core.codes.fits.rounding import estimates
from replaydb._core.codes.signs import Signs

_TERMS = np.dtype(
    [
        ("along", np.float64),  # the unit vector's component along its mean
        ("weight", np.float32),  # turns a product with the residual's values into its part of the cosine
        ("lean", np.float32),  # those values' inner product with the mean, which is all rounding error
        ("mean_number", np.uint8),
    ]
)


class Sketch:
    """Room for `capacity` rows, by position. It is out of date once the codec has more than `mean_count` means.

    Attributes:
        norms, terms: What scoring needs beside a row's code.
        sag, across, signs: What a shortlist needs. They describe every row about the newest mean, whichever its
            code names: one less the unit vector's component along it, the length of the rest, and the rest's signs.
    """

    def __init__(self, codec: Codec, capacity: int) -> None:
        self.capacity, self.mean_count = capacity, len(codec.means)
        self.norms: Doubles = np.zeros(capacity)
        self.terms = np.zeros(capacity, _TERMS)
        self.sag: Singles = np.zeros(capacity, np.float32)  # float32 could not tell components near 1 apart
        self.across: Singles = np.zeros(capacity, np.float32)
        self.signs = Signs(codec.dim, capacity)
        self._codec = codec

    @classmethod
    def of(cls, codec: Codec, codes: Bytes) -> Self:
        sketch = cls(codec, len(codes))
        sketch.put(np.arange(len(codes)), codes)
        return sketch

    @property
    def nbytes(self) -> int:
        return self.norms.nbytes + self.terms.nbytes + self.sag.nbytes + self.across.nbytes + self.signs.nbytes

    def put(self, positions: Positions, codes: Bytes) -> None:
        """Describe `codes[positions]`, at those positions."""
        for chunk in row_chunks(len(positions), self._codec.dim):
            self._put(positions[chunk], codes[positions[chunk]])

    def take(self, positions: Positions, capacity: int) -> "Sketch":
        """Return a sketch that starts with these rows."""
        taken = Sketch(self._codec, capacity)
        for name in ("norms", "terms", "sag", "across"):
            getattr(taken, name)[: len(positions)] = getattr(self, name).take(positions)
        taken.signs, taken.mean_count = self.signs.take(positions, capacity), self.mean_count
        return taken

    def cosines(self, rows: Positions, products: Singles, query_along: Doubles) -> Doubles:
        """Estimate [q, rows] from the queries' products with the rows' values, and their components along each mean."""
        return _cosines(self.terms.take(rows), products, query_along)

    def _put(self, positions: Positions, codes: Bytes) -> None:
        codec, means = self._codec, self._codec.projected_means
        parts = codec.read(codes)
        values, scales = estimates(parts.residuals, codec.directions, codec.fits)
        along, across = np.cos(parts.angles), np.sin(parts.angles)
        terms = np.empty(len(codes), _TERMS)
        terms["along"], terms["mean_number"] = along, parts.mean_numbers
        terms["weight"] = across * scales
        terms["lean"] = np.vecdot(values, means[parts.mean_numbers])

        if len(early := np.flatnonzero(parts.mean_numbers != len(means) - 1)):
            own, newest = terms[early], codec.means[-1:]
            along[early] = _cosines(own, means[-1:] @ values[early].T, newest @ codec.means.T)[0]
            across[early] = np.sqrt(1 - along[early] ** 2)
            on_own_mean = (own["along"] - own["weight"] * own["lean"])[:, None] * means[own["mean_number"]]
            values[early] = on_own_mean + own["weight"][:, None] * values[early] - along[early, None] * means[-1]

        self.norms[positions], self.terms[positions] = parts.rms * np.sqrt(codec.dim), terms
        self.sag[positions], self.across[positions] = 1 - along, across
        self.signs.put(positions, values[:, codec.directions.sign_columns] > 0)


def _cosines(terms: NDArray[np.void], products: Singles | Doubles, query_along: Doubles) -> Doubles:
    along = query_along.take(terms["mean_number"], axis=1)
    # The true residual is at right angles to the mean, so the part of its code that is not is dropped.
    cosines: Doubles = (products - along * terms["lean"]) * terms["weight"] + along * terms["along"]
    return cosines.clip(-1, 1)
