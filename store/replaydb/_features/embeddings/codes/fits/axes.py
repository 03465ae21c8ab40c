"""The principal axes of a sample, as a rotation that stays small at any dimension."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._features.embeddings.codes.arrays import Doubles, Singles, StoredArrays, row_products, stored_array

_MAX_DENSE_DIM = 512
_LEADING_AXES = 256  # of a longer vector; the sample says little about the axes after these


class PrincipalAxes:
    """An orthogonal map after which the first `count` coordinates lie along the principal axes, widest first.

    Up to 512 dimensions it is one dense matrix. Above that, a reflection first moves the span of the leading
    axes onto the first coordinates, so that the matrix need turn only those.
    """

    def __init__(self, mirror: NDArray[Any], matrix: NDArray[Any]) -> None:
        self._mirror = np.ascontiguousarray(mirror, np.float32)
        self._matrix = np.ascontiguousarray(matrix, np.float32)
        # A product with a few rows is several times slower through a transposed view.
        self._mirror_rows, self._inverse = self._mirror.T.copy(), self._matrix.T.copy()
        self.count = len(matrix)

    @classmethod
    def of(cls, centred: Doubles) -> Self:
        """The sample has at least 256 rows."""
        dim = centred.shape[1]
        if dim <= _MAX_DENSE_DIM:
            return cls(np.zeros((dim, 0)), _eigenvectors(centred.T @ centred))
        row_weights = _eigenvectors(centred @ centred.T)[:, :_LEADING_AXES]
        axes, _ = np.linalg.qr(centred.T @ row_weights)  # orthonormal even if the sample spans fewer directions
        mirror = _mirror_onto_first_coordinates(axes)
        return cls(mirror, (axes - 2 * mirror @ (mirror.T @ axes))[:_LEADING_AXES])

    @classmethod
    def from_arrays(cls, arrays: StoredArrays, dim: int) -> Self:
        count, mirrored = (dim, 0) if dim <= _MAX_DENSE_DIM else (_LEADING_AXES, _LEADING_AXES)
        return cls(stored_array(arrays, "mirror", (dim, mirrored)), stored_array(arrays, "axes", (count, count)))

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        return {"mirror": self._mirror, "axes": self._matrix}

    def apply(self, rows: NDArray[np.floating]) -> Singles:
        turned = self._reflected(rows)
        turned[:, : self.count] = row_products(turned[:, : self.count], self._matrix)
        return turned

    def undo(self, rows: Singles) -> Singles:
        turned = rows.copy()
        turned[:, : self.count] = row_products(rows[:, : self.count], self._inverse)
        return self._reflected(turned)

    def _reflected(self, rows: NDArray[np.floating]) -> Singles:
        reflected = rows.astype(np.float32)
        if self._mirror.size:
            reflected -= row_products(2 * row_products(reflected, self._mirror), self._mirror_rows)
        return reflected


def _eigenvectors(symmetric: Doubles) -> Doubles:
    """As columns, by falling eigenvalue."""
    return np.ascontiguousarray(np.linalg.eigh(symmetric).eigenvectors[:, ::-1], np.float64)


def _mirror_onto_first_coordinates(axes: Doubles) -> Doubles:
    """Return orthonormal columns W for which `I - 2 W W^T` swaps the span of `axes` with the first coordinates."""
    count = axes.shape[1]
    left, _, right = np.linalg.svd(axes[:count])
    # Pair each first coordinate with the nearest direction of the span, and mirror along their sum.
    sums = axes @ (left @ right).T + np.eye(len(axes), count)
    return np.linalg.qr(sums).Q.astype(np.float64)
