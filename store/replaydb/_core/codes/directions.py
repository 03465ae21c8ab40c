"""TurboQuant for unit vectors: the part that Quantizer and Codec share."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.codes.arrays import (
    Bytes,
    Doubles,
    Singles,
    StoredArrays,
    checked_integer,
    stored_array,
    stored_integer,
)
from replaydb._core.codes.codebook import lloyd_max_codebook
from replaydb._core.codes.packing import Unpacker, pack
from replaydb._core.codes.rotation import Rotation
from replaydb._errors import InvalidInput, InvalidType

FORMAT_VERSION = 1
MAX_DIM = 32_768

Seed = int | np.random.Generator | None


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
