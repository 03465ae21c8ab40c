"""Checks and helpers for the arrays that enter this package."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._core.errors import InvalidInput, InvalidType

Bytes = NDArray[np.uint8]
Singles = NDArray[np.float32]
Doubles = NDArray[np.float64]
Positions = NDArray[np.int64]
StoredArrays = Mapping[str, NDArray[Any]]

FLOAT32_MAX = float(np.finfo(np.float32).max)
_CHUNK_VALUES = 1 << 17  # keeps a chunk's temporaries near the size of a core's cache
_PRODUCT_ROWS = 4


def row_chunks(rows: int, width: int, values: int = _CHUNK_VALUES) -> Iterator[slice]:
    """Cover `rows` rows with slices of about `values` values each."""
    step = max(1, values // max(1, width))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def checked_integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InvalidType(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        raise InvalidInput(f"{name} must be from {low} to {high}, got {value}")
    return int(value)


def checked_vectors(name: str, vectors: ArrayLike, dim: int) -> NDArray[Any]:
    """Return finite real numbers shaped (dim,) or (n, dim), in the dtype they came in."""
    array = _as_array(name, vectors)
    if array.dtype.kind not in "biuf":
        raise InvalidType(f"{name} must hold real numbers, got dtype {array.dtype}")
    _check_width(name, array, dim)
    rows = np.atleast_2d(array)
    for chunk in row_chunks(len(rows), dim):
        finite = np.isfinite(rows[chunk]).all(axis=1)
        if not finite.all():
            row = chunk.start + int(finite.argmin())
            raise InvalidInput(f"{name} must be finite, got NaN or infinity in row {row}")
    return array


def checked_codes(codes: ArrayLike, code_bytes: int) -> Bytes:
    """Return bytes shaped (code_bytes,) or (n, code_bytes)."""
    array = _as_array("codes", codes)
    if array.dtype != np.uint8:
        raise InvalidType(f"codes must have dtype uint8, got {array.dtype}")
    _check_width("codes", array, code_bytes)
    return array


def stored_array(arrays: StoredArrays, name: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
    if name not in arrays:
        raise InvalidInput(f"the stored arrays lack {name!r}")
    array = np.asarray(arrays[name])
    if shape is not None and array.shape != shape:
        raise InvalidInput(f"stored array {name!r} must have shape {shape}, got {array.shape}")
    if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise InvalidInput(f"stored array {name!r} must hold finite numbers")
    return array


def stored_integer(arrays: StoredArrays, name: str) -> int:
    array = stored_array(arrays, name)
    if array.size != 1:
        raise InvalidInput(f"stored array {name!r} must be one integer, got shape {array.shape}")
    return int(array.item())


def split_size(vectors: NDArray[Any]) -> tuple[Doubles, Doubles]:
    """Split rows into unit vectors and root mean squares. A zero row gives zeros.

    The root mean square stands in for the norm because it fits float32 whenever the values do.
    """
    rows = vectors.astype(np.float64)
    peaks = np.abs(rows).max(axis=1)
    rows /= np.where(peaks > 0, peaks, 1.0)[:, None]  # so that no square overflows or vanishes
    lengths = np.sqrt(np.vecdot(rows, rows))
    rows /= np.maximum(lengths, 1.0)[:, None]
    return rows, peaks * np.minimum(lengths / np.sqrt(rows.shape[1]), 1.0)


def join_size(units: Doubles, rms: Doubles) -> Singles:
    """Undo `split_size`, saturating at the limits of float32."""
    rows: Doubles = units * (rms * np.sqrt(units.shape[1]))[:, None]
    return rows.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)


def row_products(rows: Singles, matrix: Singles) -> Singles:
    """Return `rows @ matrix`, in blocks of one shape, since BLAS rounds a row differently by how many there are."""
    count, width = rows.shape
    padded = np.zeros((count + -count % _PRODUCT_ROWS, width), np.float32)
    padded[:count] = rows
    products: Singles = padded.reshape(-1, _PRODUCT_ROWS, width) @ matrix
    return products.reshape(len(padded), -1)[:count]


def to_singles(values: Doubles) -> Singles:
    """Round to float32, where a value out of range is an infinity and not a warning."""
    with np.errstate(over="ignore"):
        return values.astype(np.float32)


def _as_array(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{name} must be a rectangular array: {error}") from error


def _check_width(name: str, array: NDArray[Any], width: int) -> None:
    if array.ndim not in (1, 2) or array.shape[-1] != width:
        raise InvalidInput(f"{name} must have shape ({width},) or (n, {width}), got {array.shape}")
