"""Array type names and the small conversions that every layer needs."""

import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._core.errors import InvalidInput

Array = NDArray[Any]

NO_POSITIONS: Array = np.empty(0, np.int64)


def objects(values: Sequence[Any]) -> Array:
    """A one-dimensional object array, even when the values are lists of one length."""
    return np.fromiter(values, dtype=object, count=len(values))


def from_bytes(data: bytes, dtype: str) -> Array:
    """A read-only view of an array that was sent as raw bytes."""
    try:
        return np.frombuffer(data, dtype)
    except ValueError:
        raise InvalidInput(f"{len(data)} bytes are not a whole number of {dtype} values.") from None


def to_npy(array: Array) -> bytes:
    if array.dtype.kind in "if" and array.flags.c_contiguous:  # making the header costs more than a small commit
        return _npy_header(array.dtype.str, array.shape) + array.tobytes()
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


@functools.lru_cache(maxsize=256)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    return file.getvalue()


def from_npy(data: bytes) -> Array:
    array: Array = np.load(io.BytesIO(data), allow_pickle=False)
    return array


def lowest(values: Array) -> Any:
    """Of at least one value. On a batch this is a third of the cost of `min`, and NaN wins in both."""
    return values.item(values.argmin())


def highest(values: Array) -> Any:
    return values.item(values.argmax())


def distinct(values: Array) -> Array:
    """In order. `np.unique` hashes integers, which takes ten to fifty times as long as sorting them."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def last_of_each(keys: Array) -> Array:
    """Where each distinct key occurs last, in the order of the keys."""
    _, from_end = np.unique(keys[::-1], return_index=True)
    return len(keys) - 1 - from_end
