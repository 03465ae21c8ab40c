"""The public vector quantizer."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.arrays import (
    FLOAT32_MAX,
    Bytes,
    Doubles,
    Singles,
    StoredArrays,
    checked_codes,
    checked_vectors,
    join_size,
    row_chunks,
    split_size,
    to_singles,
)
from replaydb._features.embeddings.codes.directions import DirectionQuantizer, Seed

_TRAILER_BYTES = 8  # two float32: the root mean square, then the miss


class Quantizer:
    """Compresses vectors to `bits` bits a dimension plus 8 bytes, with no training (TurboQuant).

    A vector is rotated at random, and each coordinate is rounded to a Lloyd-Max codebook. `dim` is 1 to
    32,768 and `bits` 1 to 8. `quantize_prod` spends one of the bits on a QJL sketch of the rounding error, in
    place of the default's one scale a vector; both make `inner_products` unbiased, and the default is closer.
    `rng` is a seed or a Generator. Keep `to_arrays()` with the codes: a seed may not give the same rotation
    on another platform.

    Every method takes a batch, or one vector or code, for which the result has no batch axis either.

    >>> quantizer = replaydb.Quantizer(64, bits=4, rng=0)
    >>> codes = quantizer.encode(np.eye(64)[:3])
    >>> codes.shape, quantizer.inner_products(np.eye(64)[0], codes).round(0).tolist().index(1)
    ((3, 40), 0)
    """

    def __init__(self, dim: int, bits: int = 4, *, quantize_prod: bool = False, rng: Seed = None) -> None:
        self._directions = DirectionQuantizer.random(dim, bits, quantize_prod, rng)

    @classmethod
    def from_arrays(cls, arrays: StoredArrays) -> Self:
        """Rebuild the quantizer whose `to_arrays()` gave these `arrays`. Any others raise InvalidInput.

        >>> replaydb.Quantizer.from_arrays(replaydb.Quantizer(64).to_arrays())
        Quantizer(dim=64, bits=4, quantize_prod=False)
        """
        quantizer = cls.__new__(cls)
        quantizer._directions = DirectionQuantizer.from_arrays(arrays)
        return quantizer

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """Return all that decoding needs, as plain arrays that `numpy.savez` can store."""
        return self._directions.to_arrays()

    @property
    def dim(self) -> int:
        """The length of a vector."""
        return self._directions.dim

    @property
    def bits(self) -> int:
        """The bits that a code spends on each dimension."""
        return self._directions.bits

    @property
    def quantize_prod(self) -> bool:
        """Whether one of those bits is a sketch of the rounding error."""
        return self._directions.quantize_prod

    @property
    def code_bytes(self) -> int:
        """The length of a code."""
        return self._directions.packed_bytes + _TRAILER_BYTES

    def __repr__(self) -> str:
        return f"Quantizer(dim={self.dim}, bits={self.bits}, quantize_prod={self.quantize_prod})"

    def encode(self, vectors: ArrayLike) -> Bytes:
        """Compress `vectors` to uint8[n, code_bytes]. Values that float32 cannot hold, or NaN, raise InvalidInput."""
        array = checked_vectors("vectors", vectors, self.dim)
        rows = np.atleast_2d(array)
        codes = np.empty((len(rows), self.code_bytes), np.uint8)
        for chunk in row_chunks(len(rows), self.dim):
            units, rms = _split_within_float32("vectors", rows[chunk])
            codes[chunk, :-_TRAILER_BYTES], misses = self._directions.encode(units)
            codes[chunk, -_TRAILER_BYTES:] = np.column_stack([rms, misses]).astype("<f4").view(np.uint8)
        return codes.reshape(*array.shape[:-1], self.code_bytes)

    def decode(self, codes: ArrayLike) -> Singles:
        """Expand `codes` to the float32[n, dim] of least squared error. These run short, so prefer `inner_products`."""
        array = checked_codes(codes, self.code_bytes)
        rows = np.atleast_2d(array)
        vectors = np.empty((len(rows), self.dim), np.float32)
        for chunk in row_chunks(len(rows), self.dim):
            packed, rms, misses = _read(rows[chunk])
            vectors[chunk] = join_size(self._directions.decode(packed, misses), rms)
        return vectors.reshape(*array.shape[:-1], self.dim)

    def inner_products(self, queries: ArrayLike, codes: ArrayLike) -> Singles:
        """Estimate `queries @ vectors.T` from the vectors' `codes`, as float32[q, n]. It is unbiased over rotations."""
        query_array = checked_vectors("queries", queries, self.dim)
        code_array = checked_codes(codes, self.code_bytes)
        units, query_rms = _split_within_float32("queries", np.atleast_2d(query_array))
        projected = self._directions.project(units).astype(np.float32)
        rows = np.atleast_2d(code_array)
        products = np.empty((len(units), len(rows)), np.float32)
        for chunk in row_chunks(len(rows), self.dim):
            packed, rms, misses = _read(rows[chunk])
            values = self._directions.values(packed, misses)
            weights = self._directions.scales(values, misses) * rms * self.dim
            products[:, chunk] = to_singles((projected @ values.T) * weights * query_rms[:, None])
        return products.reshape(query_array.shape[:-1] + code_array.shape[:-1])


def _split_within_float32(name: str, rows: NDArray[Any]) -> tuple[Doubles, Doubles]:
    if rows.dtype.itemsize > 4 and (peak := np.abs(rows).max(initial=0)) > FLOAT32_MAX:
        raise InvalidInput(f"{name} must be within the range of float32, got a value of size {peak:.3g}")
    return split_size(rows)


def _read(codes: Bytes) -> tuple[Bytes, Doubles, Doubles]:
    rms, misses = np.ascontiguousarray(codes[:, -_TRAILER_BYTES:]).view("<f4").astype(np.float64).T
    return codes[:, :-_TRAILER_BYTES], rms, misses
