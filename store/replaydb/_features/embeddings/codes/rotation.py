"""A random rotation that stays small at any dimension."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.arrays import Doubles, Singles, StoredArrays, stored_array

_MAX_DENSE_DIM = 512
_BLOCK = 256
_ROUNDS = 3  # two spread one coordinate over all the others, and the third evens them out


class Rotation:
    """Rounds that each reorder the coordinates, then multiply every block of them by one orthogonal matrix.

    Up to 512 dimensions there is one round and one block: a uniformly random dense matrix.
    """

    def __init__(self, matrices: NDArray[Any], orders: NDArray[Any]) -> None:
        # Rounded as they will be stored, so that a reloaded rotation is the same one.
        self._matrices = matrices.astype(np.float32).astype(np.float64)
        self._orders = orders.astype(np.intp)
        self._block: int = matrices.shape[1]
        dim = orders.shape[1]
        self._in_whole_blocks: int = dim - dim % self._block
        self._dense = matrices[0].astype(np.float32) if matrices.shape[:2] == (1, dim) else None

    @classmethod
    def random(cls, dim: int, rng: np.random.Generator) -> Self:
        if dim <= _MAX_DENSE_DIM:
            return cls(_random_orthogonal(dim, rng)[None], np.arange(dim)[None])
        matrices = np.stack([_random_orthogonal(_BLOCK, rng) for _ in range(_ROUNDS)])
        return cls(matrices, np.stack([rng.permutation(dim) for _ in range(_ROUNDS)]))

    @classmethod
    def from_arrays(cls, arrays: StoredArrays, name: str, dim: int) -> Self:
        matrices = stored_array(arrays, name)
        if matrices.ndim != 3 or not matrices.size or not matrices.shape[1] == matrices.shape[2] <= dim:
            raise InvalidInput(
                f"stored array {name!r} must be square matrices of side 1 to {dim}, got {matrices.shape}"
            )
        orders = stored_array(arrays, f"{name}_order", (len(matrices), dim))
        if (np.sort(orders) != np.arange(dim)).any():
            raise InvalidInput(f"stored array '{name}_order' must hold permutations of 0 to {dim - 1}")
        return cls(matrices, orders)

    def to_arrays(self, name: str) -> dict[str, NDArray[Any]]:
        return {name: self._matrices.astype(np.float32), f"{name}_order": self._orders.astype(np.int32)}

    def apply_roughly(self, rows: Doubles) -> Doubles:
        """`apply` to float32's precision. For a few rows it takes half the time, which goes on reading the matrix."""
        if self._dense is None:
            return self.apply(rows)
        turned: Singles = rows.take(self._orders[0], axis=1).astype(np.float32) @ self._dense
        return turned.astype(np.float64)

    def apply(self, rows: Doubles) -> Doubles:
        for matrix, order in zip(self._matrices, self._orders, strict=True):
            rows = rows.take(order, axis=1)
            self._turn_whole_blocks(rows, matrix)
            self._turn_remainder(rows, matrix)
        return rows

    def undo(self, rows: Doubles) -> Doubles:
        for matrix, order in zip(self._matrices[::-1], self._orders[::-1], strict=True):
            turned = rows.copy()
            self._turn_remainder(turned, matrix.T)
            self._turn_whole_blocks(turned, matrix.T)
            rows = np.empty_like(turned)
            rows[:, order] = turned
        return rows

    def _turn_whole_blocks(self, rows: Doubles, matrix: Doubles) -> None:
        blocks = rows[:, : self._in_whole_blocks]
        blocks[:] = (blocks.reshape(-1, self._block) @ matrix).reshape(blocks.shape)

    def _turn_remainder(self, rows: Doubles, matrix: Doubles) -> None:
        """Reach leftover coordinates with a last block that overlaps the one before it."""
        if self._in_whole_blocks < rows.shape[1]:
            rows[:, -self._block :] = rows[:, -self._block :] @ matrix


def _random_orthogonal(side: int, rng: np.random.Generator) -> Doubles:
    basis, triangle = np.linalg.qr(rng.standard_normal((side, side)))
    # QR's sign convention would favour some rotations over others.
    uniform: Doubles = basis * np.where(np.diag(triangle) < 0, -1.0, 1.0)
    return uniform
