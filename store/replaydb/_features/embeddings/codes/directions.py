"""TurboQuant for unit vectors: the part that Quantizer and Codec share."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.embedding import MAX_DIM
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._features.embeddings.codes.arrays import (
    Bytes,
    Doubles,
    Singles,
    StoredArrays,
    checked_integer,
    stored_array,
    stored_integer,
)
from replaydb._features.embeddings.codes.codebook import lloyd_max_codebook
from replaydb._features.embeddings.codes.rotation import Rotation

FORMAT_VERSION = 1

Seed = int | np.random.Generator | None
# How many indices one table lookup resolves, by bits: a divisor of 8 that keeps the table in a core's cache.
_GROUP_SIZES = {1: 8, 2: 4, 3: 4, 4: 2, 5: 2, 6: 2, 7: 2, 8: 1}


class DirectionQuantizer:
    """Turns a unit vector into packed indices and a miss: its distance from the centroids they name.

    The unbiased estimate of a query's inner products with the unit vectors is
    `scales(...) * (values(...) @ project(query))`. Methods take at least one row, already checked.
    """

    def __init__(self, dim: int, bits: int, rotation: Rotation, codebook: Singles, qjl: Rotation | None) -> None:
        self.dim = dim
        self.bits = bits
        self.quantize_prod = qjl is not None
        self.packed_bytes = -(-dim * bits // 8)
        # The columns of `values` whose signs say most. One bit spent on QJL leaves only zeros as centroids.
        self.sign_columns = slice(dim, None) if len(codebook) == 1 else slice(dim)
        self.rotation = rotation
        self._qjl = qjl
        self._codebook = codebook
        self._borders = (codebook[:-1].astype(np.float64) + codebook[1:]) / 2
        # The mean absolute coordinate of a random unit vector.
        self._mean_size = math.exp(math.lgamma(dim / 2) - math.lgamma((dim + 1) / 2)) / math.sqrt(math.pi)
        self._centroids = Unpacker(codebook if qjl is None else codebook.repeat(2), dim, bits)
        if qjl is not None:
            self._qjl_signs = Unpacker(np.tile(np.array([-1, 1], np.float32), len(codebook)), dim, bits)

    @classmethod
    def random(cls, dim: int, bits: int, quantize_prod: bool, rng: Seed) -> Self:
        dim = checked_integer("dim", dim, 1, MAX_DIM)
        bits = checked_integer("bits", bits, 1, 8)
        if not isinstance(quantize_prod, bool | np.bool_):
            raise InvalidType(f"quantize_prod must be True or False, got {quantize_prod!r}")
        try:
            generator = np.random.default_rng(rng)
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"rng must be a seed, a numpy Generator or None, got {rng!r}") from error
        rotation = Rotation.random(dim, generator)
        qjl = Rotation.random(dim, generator) if quantize_prod else None
        return cls(dim, bits, rotation, lloyd_max_codebook(dim, bits - int(quantize_prod)), qjl)

    @classmethod
    def from_arrays(cls, arrays: StoredArrays) -> Self:
        version = stored_integer(arrays, "version")
        if version != FORMAT_VERSION:
            advice = "; upgrade replaydb" if version > FORMAT_VERSION else ""
            raise InvalidInput(f"this release reads code version {FORMAT_VERSION}, got {version}{advice}")
        dim = checked_integer("dim", stored_integer(arrays, "dim"), 1, MAX_DIM)
        bits = checked_integer("bits", stored_integer(arrays, "bits"), 1, 8)
        qjl = Rotation.from_arrays(arrays, "qjl", dim) if stored_integer(arrays, "quantize_prod") else None
        codebook = stored_array(arrays, "codebook", (2 ** (bits - (qjl is not None)),)).astype(np.float32)
        return cls(dim, bits, Rotation.from_arrays(arrays, "rotation", dim), codebook, qjl)

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "version": np.array(FORMAT_VERSION, np.int64),
            "dim": np.array(self.dim, np.int64),
            "bits": np.array(self.bits, np.int64),
            "quantize_prod": np.array(self.quantize_prod, np.int64),
            "codebook": self._codebook.copy(),
            **self.rotation.to_arrays("rotation"),
            **({} if self._qjl is None else self._qjl.to_arrays("qjl")),
        }

    def encode(self, units: Doubles) -> tuple[Bytes, Doubles]:
        """Return the packed indices and the misses, which never exceed the square root of 2."""
        return self.round(self.rotation.apply(units))

    def round(self, rotated: Doubles) -> tuple[Bytes, Doubles]:
        """`encode`, for unit vectors that are rotated already."""
        indices = self._borders.searchsorted(rotated)
        residuals = rotated - self._codebook[indices]
        if self._qjl is not None:
            indices = 2 * indices + (self._qjl.apply(residuals) > 0)
        return pack(indices.astype(np.uint8), self.bits), np.sqrt(np.vecdot(residuals, residuals))

    def decode(self, packed: Bytes, misses: Doubles) -> Doubles:
        """Return the reconstructions of least squared error, which are a little shorter than 1."""
        rotated = self._centroids(packed).astype(np.float64)
        if self._qjl is not None:
            rotated += self._qjl.undo(self._qjl_signs(packed) * (misses * self._mean_size)[:, None])
        return self.rotation.undo(rotated)

    def project(self, queries: Doubles, *, roughly: bool = False) -> Doubles:
        rotated = self.rotation.apply_roughly(queries) if roughly else self.rotation.apply(queries)
        return rotated if self._qjl is None else np.hstack([rotated, self._qjl.apply(rotated)])

    def values(self, packed: Bytes, misses: Doubles) -> Singles:
        centroids = self._centroids(packed)
        if self._qjl is None:
            return centroids
        weights = (misses / (self.dim * self._mean_size)).astype(np.float32)
        return np.hstack([centroids, self._qjl_signs(packed) * weights[:, None]])

    def scales(self, values: Singles, misses: Doubles) -> Doubles:
        if self._qjl is not None:
            return np.ones(len(values))
        # 1 / <rotated vector, centroids>, by the law of cosines. The floor guards against a rounded miss.
        overlaps: Doubles = (1 + np.vecdot(values, values, dtype=np.float64) - misses**2) / 2
        return 1 / np.maximum(overlaps, 1e-3)


def pack(indices: Bytes, bits: int) -> Bytes:
    rows, dim = indices.shape
    stream = np.empty((rows, dim, bits), np.uint8)
    for bit in range(bits):
        stream[:, :, bit] = (indices >> bit) & 1
    return np.packbits(stream.reshape(rows, dim * bits), axis=1, bitorder="little")


class Unpacker:
    """Turns packed indices straight into the values they stand for, several to a lookup."""

    def __init__(self, values: Singles, dim: int, bits: int) -> None:
        self._dim = dim
        self._bits = bits
        group_size = _GROUP_SIZES[bits]
        self._group_bits = group_size * bits
        groups = np.arange(1 << self._group_bits)[:, None]
        self._table = values[(groups >> (np.arange(group_size) * bits)) & ((1 << bits) - 1)]

    def __call__(self, packed: Bytes) -> Singles:
        # No group is out of range; "wrap" only skips numpy's slower check.
        values: Singles = self._table.take(self._groups(packed), axis=0, mode="wrap")
        return values.reshape(len(packed), -1)[:, : self._dim]

    def _groups(self, packed: Bytes) -> NDArray[Any]:
        if self._group_bits == 8:
            return packed
        # Eight indices fill exactly `bits` bytes, so the same offsets and shifts serve every eight.
        rows, octets = len(packed), -(-self._dim // 8)
        padded = np.zeros((rows, octets * self._bits + 3), np.uint8)
        padded[:, : packed.shape[1]] = packed
        first_bits = range(0, 8 * self._bits, self._group_bits)
        groups = np.empty((rows, octets, len(first_bits)), np.uint32)
        for column, first_bit in enumerate(first_bits):
            windows = np.ndarray((rows, octets), "<u4", padded, first_bit // 8, (padded.shape[1], self._bits))
            np.right_shift(windows, first_bit % 8, out=groups[:, :, column])
        groups &= (1 << self._group_bits) - 1
        return groups
