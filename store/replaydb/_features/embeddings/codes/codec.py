"""The codes a buffer stores: quantized about the running mean of its vectors, and fitted to them."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._core.embedding import TRAILER, code_bytes
from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.arrays import (
    FLOAT32_MAX,
    Bytes,
    Doubles,
    Positions,
    Singles,
    StoredArrays,
    checked_codes,
    checked_integer,
    checked_vectors,
    join_size,
    row_chunks,
    split_size,
    stored_array,
    stored_integer,
)
from replaydb._features.embeddings.codes.directions import DirectionQuantizer, Seed
from replaydb._features.embeddings.codes.fits.fit import Fit
from replaydb._features.embeddings.codes.fits.learner import FitLearner
from replaydb._features.embeddings.codes.fits.rounding import NO_FIT, Rounded

SETTLED_COUNT = 1024
LAST_MEAN = SETTLED_COUNT.bit_length() - 1

_STRAIGHT_ANGLE = 65_535
_LEAST_LENGTH = 1e-100  # so that a residual of zero stays zero
_BASIS_BITS = 4
_BASIS_MASK = (1 << _BASIS_BITS) - 1
_FIRST_FIT = LAST_MEAN + 1  # a basis is a mean's number, or from here on a fit's, which goes with the last mean

# By a code's last byte but one, which holds the basis.
_MEAN_BY_BYTE = np.minimum(np.arange(256) & _BASIS_MASK, LAST_MEAN)
_FIT_BY_BYTE = np.maximum((np.arange(256) & _BASIS_MASK) - _FIRST_FIT, NO_FIT)


class RunningMeans:
    """Mean number j is the direction of the sum of the first 2**j rows, or zero if they cancel.

    A mean never changes once made, so a code that names it decodes the same for ever.
    """

    def __init__(self, dim: int) -> None:
        self.directions: Doubles = np.empty((0, dim))
        self.count = 0
        self._count_array = np.array(0, np.int64)
        self._sum: Doubles = np.zeros(dim)

    @classmethod
    def from_arrays(cls, arrays: StoredArrays, dim: int) -> Self:
        means = cls(dim)
        means.count = checked_integer("count", stored_integer(arrays, "count"), 0, SETTLED_COUNT)
        means.directions = stored_array(arrays, "means", (means.count.bit_length(), dim)).astype(np.float64)
        means._sum = stored_array(arrays, "sum", (dim,)).astype(np.float64)
        return means

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """The arrays are shared and never written to: one that changes is replaced."""
        if self._count_array != self.count:
            self._count_array = np.array(self.count, np.int64)
        return {"means": self.directions, "sum": self._sum, "count": self._count_array}

    def observe(self, units: Doubles) -> Positions:
        """Count these rows in, and return for each the newest mean there was once it had arrived."""
        numbers = np.full(len(units), LAST_MEAN, np.int64)
        # Row by row, so that rounding does not depend on how the rows were batched.
        for row, unit in enumerate(units[: SETTLED_COUNT - self.count]):
            self._sum = self._sum + unit
            self.count += 1
            if self.count.bit_count() == 1:
                self.directions = np.vstack([self.directions, split_size(self._sum[None])[0]])
            numbers[row] = len(self.directions) - 1
        return numbers


class Parts(NamedTuple):
    rms: Doubles
    angles: Doubles
    mean_numbers: Positions
    residuals: Rounded


class Codec:
    """Keeps a vector's norm and its angle to the running mean, and quantizes only the direction left over.

    The mean is taken over unit vectors, so one huge vector cannot spoil the codes of the rest. Values beyond
    the range of float32 keep their direction, while their norm saturates or becomes zero.

    Once there are rows enough to learn from, that direction is quantized by a fit wherever one comes closer.
    """

    def __init__(self, dim: int, bits: int, quantize_prod: bool, rng: Seed = None) -> None:
        directions = DirectionQuantizer.random(dim, bits, quantize_prod, rng)
        self._adopt(directions, RunningMeans(directions.dim), FitLearner(directions))

    @classmethod
    def from_arrays(cls, arrays: StoredArrays) -> Self:
        """Rebuild from `fixed_arrays() | changing_arrays()`."""
        directions = DirectionQuantizer.from_arrays(arrays)
        codec = cls.__new__(cls)
        codec._adopt(
            directions, RunningMeans.from_arrays(arrays, directions.dim), FitLearner.from_arrays(arrays, directions)
        )
        return codec

    def _adopt(self, directions: DirectionQuantizer, means: RunningMeans, learner: FitLearner) -> None:
        self.directions = directions
        self.dim = directions.dim
        self.code_bytes = code_bytes(directions.dim, directions.bits)
        self._means = means
        self._learner = learner
        self._fixed_bytes = 3 * sum(array.nbytes for array in directions.to_arrays().values())  # as float64 and 32
        self.projected_means = directions.project(means.directions)

    def fixed_arrays(self) -> dict[str, NDArray[Any]]:
        return self.directions.to_arrays()

    def changing_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the running state, which must be stored no later than the codes made with it.

        Names come and go. No array is written to once it has been returned.
        """
        return self._means.to_arrays() | self._learner.to_arrays()

    @property
    def revision(self) -> int:
        """Grows whenever `changing_arrays()` changes. It is not kept across `from_arrays`."""
        return self._means.count + self._learner.revision

    @property
    def memory_bytes(self) -> int:
        return self._fixed_bytes + self._learner.memory_bytes

    @property
    def fits(self) -> list[Fit]:
        return self._learner.fits

    @property
    def means(self) -> Doubles:
        return self._means.directions

    def encode(self, vectors: ArrayLike) -> Bytes:
        """Return uint8[n, code_bytes], and learn from the rows in order."""
        rows = np.atleast_2d(checked_vectors("vectors", vectors, self.dim))
        codes = np.empty((len(rows), self.code_bytes), np.uint8)
        for chunk in row_chunks(len(rows), self.dim):
            codes[chunk] = self._encode_chunk(rows[chunk])
        return codes

    def decode(self, codes: ArrayLike) -> Singles:
        """Return float32[n, dim], each row with the norm of the original."""
        rows = np.atleast_2d(checked_codes(codes, self.code_bytes))
        vectors = np.empty((len(rows), self.dim), np.float32)
        for chunk in row_chunks(len(rows), self.dim):
            parts = self.read(rows[chunk])
            means = self.means[parts.mean_numbers]
            residuals = self._residuals(parts.residuals)
            residuals -= means * np.vecdot(residuals, means)[:, None]
            lengths = np.maximum(np.sqrt(np.vecdot(residuals, residuals)), _LEAST_LENGTH)
            units = np.cos(parts.angles)[:, None] * means + (np.sin(parts.angles) / lengths)[:, None] * residuals
            vectors[chunk] = join_size(units, parts.rms)
        return vectors

    def residual_products(self, projected_queries: Singles, codes: Bytes, positions: Positions) -> Singles:
        """Return float32[q, positions]: each query's inner product with the values that `estimates` gives."""
        products = np.empty((len(projected_queries), len(positions)), np.float32)
        for block in row_chunks(len(positions), self.code_bytes, values=1 << 20):
            for fit, rows, some in _rounded(codes.take(positions[block], axis=0)).by_fit(self.fits):
                if fit:
                    products[:, block][:, rows] = fit.products(projected_queries, some.packed, some.stretches)
                else:
                    products[:, block][:, rows] = self._even_products(projected_queries, some)
        return products

    def _even_products(self, projected_queries: Singles, rounded: Rounded) -> Singles:
        products, misses = np.empty((len(projected_queries), len(rounded.packed)), np.float32), rounded.misses
        for chunk in row_chunks(len(misses), self.dim):
            values = self.directions.values(rounded.packed[chunk], misses[chunk])
            # A matrix product may round a row differently by its position, and so split ties.
            products[:, chunk] = np.vecdot(projected_queries[:, None], values)
        return products

    def _residuals(self, rounded: Rounded) -> Doubles:
        residuals = np.empty((len(rounded.packed), self.dim))
        for fit, rows, some in rounded.by_fit(self.fits):
            if fit:
                residuals[rows] = fit.decode(some.packed, self.directions.rotation)
            else:
                residuals[rows] = self.directions.decode(some.packed, some.misses)
        return residuals

    def _encode_chunk(self, rows: NDArray[Any]) -> Bytes:
        units, rms = split_size(rows)
        mean_numbers = self._means.observe(units)
        if len(self.projected_means) < len(self.means):
            self.projected_means = self.directions.project(self.means)
        means = self.means[mean_numbers]
        along = np.vecdot(units, means)
        residuals, residual_rms = split_size(units - along[:, None] * means)
        angles = np.arctan2(residual_rms * np.sqrt(self.dim), along)

        trailer = np.empty(len(rows), TRAILER)
        trailer["rms"] = np.minimum(rms, FLOAT32_MAX)
        # The square root gives small angles, which a large shared mean makes, the finest steps.
        trailer["angle"] = np.rint(np.sqrt(angles / np.pi) * _STRAIGHT_ANGLE)
        residuals[trailer["angle"] % _STRAIGHT_ANGLE == 0] = 0  # in line with the mean: only noise is left
        packed, corrections, fit_numbers = self._learner.encode(self.directions.rotation.apply(residuals))
        # A fit is learnt from 1,024 rows, so by the time there is one every row has the last mean.
        bases = np.where(fit_numbers == NO_FIT, mean_numbers, _FIRST_FIT + fit_numbers)
        trailer["correction_and_basis"] = corrections << _BASIS_BITS | bases
        return np.hstack([packed, trailer[:, None].view(np.uint8)])

    def check_bases(self, last_but_one: Bytes) -> None:
        """Raise unless it has every mean and fit that codes name, given the last byte but one of each."""
        newest = int((last_but_one & _BASIS_MASK).max()) if len(last_but_one) else -1
        if (mean := min(newest, LAST_MEAN)) >= len(self.means):
            raise InvalidInput(f"a code names mean number {mean}, but only {len(self.means)} are stored")
        if (fit := newest - _FIRST_FIT) >= len(self.fits):
            raise InvalidInput(f"a code names fit number {fit}, but only {len(self.fits)} are stored")

    def read(self, codes: Bytes) -> Parts:
        self.check_bases(codes[:, -2])
        trailer = np.ascontiguousarray(codes[:, -TRAILER.itemsize :]).view(TRAILER)[:, 0]
        return Parts(
            rms=trailer["rms"].astype(np.float64),
            angles=np.pi * (trailer["angle"] / _STRAIGHT_ANGLE) ** 2,
            mean_numbers=_MEAN_BY_BYTE.take(codes[:, -2]),
            residuals=_rounded(codes),
        )


def _rounded(codes: Bytes) -> Rounded:
    low, high = codes[:, -2], codes[:, -1].astype(np.int64)
    return Rounded(codes[:, : -TRAILER.itemsize], (high << 8 | low) >> _BASIS_BITS, _FIT_BY_BYTE.take(low))
