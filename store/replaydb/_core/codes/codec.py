"""The codes a buffer stores: quantized about the running mean of its vectors."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._core.codes.arrays import (
    FLOAT32_MAX,
    Bytes,
    Doubles,
    Positions,
    Singles,
    StoredArrays,
    checked_codes,
    checked_vectors,
    join_size,
    row_chunks,
    split_size,
)
from replaydb._core.codes.directions import DirectionQuantizer, Seed
from replaydb._core.codes.means import RunningMeans
from replaydb._core.codes.sketch import SketchView, Words, sign_words, sketch_words
from replaydb._errors import InvalidInput

_TRAILER = np.dtype([("rms", "<f4"), ("angle", "<u2"), ("miss_and_mean", "<u2")])
_STRAIGHT_ANGLE = 65_535
_MISS_STEPS = 2048
_MEAN_BITS = 4


def code_bytes(dim: int, bits: int) -> int:
    return -(-dim * bits // 8) + _TRAILER.itemsize


class _Parts(NamedTuple):
    packed: Bytes
    rms: Doubles
    angles: Doubles
    misses: Doubles
    mean_numbers: Positions


class Codec:
    """Keeps a vector's norm and its angle to the running mean, and quantizes only the direction left over.

    The mean is taken over unit vectors, so one huge vector cannot spoil the codes of the rest. Values beyond
    the range of float32 keep their direction, while their norm saturates or becomes zero.
    """

    def __init__(self, dim: int, bits: int, quantize_prod: bool, rng: Seed = None) -> None:
        directions = DirectionQuantizer.random(dim, bits, quantize_prod, rng)
        self._adopt(directions, RunningMeans(directions.dim))

    @classmethod
    def from_arrays(cls, arrays: StoredArrays) -> Self:
        """Rebuild from `fixed_arrays() | changing_arrays()`."""
        directions = DirectionQuantizer.from_arrays(arrays)
        codec = cls.__new__(cls)
        codec._adopt(directions, RunningMeans.from_arrays(arrays, directions.dim))
        return codec

    def _adopt(self, directions: DirectionQuantizer, means: RunningMeans) -> None:
        self.directions = directions
        self.dim = directions.dim
        self.code_bytes = code_bytes(directions.dim, directions.bits)
        self.sketch_words = sketch_words(directions.dim)
        self._means = means
        self.projected_means = directions.project(means.directions)

    def fixed_arrays(self) -> dict[str, NDArray[Any]]:
        return self.directions.to_arrays()

    def changing_arrays(self) -> dict[str, NDArray[Any]]:
        """Return copies of the running state, which must be stored no later than the codes made with it."""
        return self._means.to_arrays()

    @property
    def revision(self) -> int:
        """Grows whenever `changing_arrays()` changes, and stops at 1,024."""
        return self._means.count

    @property
    def means(self) -> Doubles:
        return self._means.directions

    def encode(self, vectors: ArrayLike) -> Bytes:
        """Return uint8[n, code_bytes], and count the rows into the running mean in order."""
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
            parts = self._read(rows[chunk])
            means = self.means[parts.mean_numbers]
            residuals = self.directions.decode(parts.packed, parts.misses)
            residuals, _ = split_size(residuals - means * np.vecdot(residuals, means)[:, None])
            units = np.cos(parts.angles)[:, None] * means + np.sin(parts.angles)[:, None] * residuals
            vectors[chunk] = join_size(units, parts.rms)
        return vectors

    def sketch(self, codes: ArrayLike) -> Words:
        """Return uint64[sketch_words, n] for `nearest`. A code's column stays valid as the means move on."""
        rows = np.atleast_2d(checked_codes(codes, self.code_bytes))
        sketch = np.empty((self.sketch_words, len(rows)), np.uint64)
        for chunk in row_chunks(len(rows), self.dim):
            parts = self._read(rows[chunk])
            values = self.directions.values(parts.packed, parts.misses)
            view = SketchView.of(sketch[:, chunk])
            view.mean_numbers[:] = parts.mean_numbers
            view.norms[:] = parts.rms * np.sqrt(self.dim)
            view.along[:] = np.cos(parts.angles)
            view.across[:] = np.sin(parts.angles)
            view.scales[:] = self.directions.scales(values, parts.misses)
            view.leans[:] = np.vecdot(values, self.projected_means[parts.mean_numbers])
            view.signs[:] = sign_words(values[:, self.directions.sign_columns])
        return sketch

    def residual_products(self, projected_queries: Singles, codes: Bytes, rows: Positions) -> Singles:
        """Return float32[q, rows]: each query's inner product with the unscaled values of `codes[rows]`."""
        chosen_products = np.empty((len(projected_queries), len(rows)), np.float32)
        for block in row_chunks(len(rows), self.code_bytes, values=1 << 20):
            chosen = codes.take(rows[block], axis=0)
            packed, products = chosen[:, : -_TRAILER.itemsize], chosen_products[:, block]
            misses = self._read(chosen).misses if self.directions.quantize_prod else np.zeros(len(chosen))
            for chunk in row_chunks(len(packed), self.dim):
                values = self.directions.values(packed[chunk], misses[chunk])
                # A matrix product may round a row differently by its position, and so split ties.
                products[:, chunk] = np.vecdot(projected_queries[:, None], values)
        return chosen_products

    def _encode_chunk(self, rows: NDArray[Any]) -> Bytes:
        units, rms = split_size(rows)
        mean_numbers = self._means.observe(units)
        if len(self.projected_means) < len(self.means):
            self.projected_means = self.directions.project(self.means)
        means = self.means[mean_numbers]
        along = np.vecdot(units, means)
        residuals, residual_rms = split_size(units - along[:, None] * means)
        angles = np.arctan2(residual_rms * np.sqrt(self.dim), along)

        trailer = np.empty(len(rows), _TRAILER)
        trailer["rms"] = np.minimum(rms, FLOAT32_MAX)
        # The square root gives small angles, which a large shared mean makes, the finest steps.
        trailer["angle"] = np.rint(np.sqrt(angles / np.pi) * _STRAIGHT_ANGLE)
        residuals[trailer["angle"] % _STRAIGHT_ANGLE == 0] = 0  # in line with the mean: only noise is left
        packed, misses = self.directions.encode(residuals)
        trailer["miss_and_mean"] = np.rint(misses * _MISS_STEPS).astype(np.int64) << _MEAN_BITS | mean_numbers
        return np.hstack([packed, trailer[:, None].view(np.uint8)])

    def _read(self, codes: Bytes) -> _Parts:
        trailer = np.ascontiguousarray(codes[:, -_TRAILER.itemsize :]).view(_TRAILER)[:, 0]
        mean_numbers = (trailer["miss_and_mean"] & ((1 << _MEAN_BITS) - 1)).astype(np.int64)
        if (newest := mean_numbers.max()) >= len(self.means):
            raise InvalidInput(f"a code names mean number {newest}, but only {len(self.means)} are stored")
        return _Parts(
            packed=codes[:, : -_TRAILER.itemsize],
            rms=trailer["rms"].astype(np.float64),
            angles=np.pi * (trailer["angle"] / _STRAIGHT_ANGLE) ** 2,
            misses=(trailer["miss_and_mean"] >> _MEAN_BITS) / _MISS_STEPS,
            mean_numbers=mean_numbers,
        )
