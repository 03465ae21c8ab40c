"""bfloat16, which numpy lacks. It is the upper half of a float32, so values are handled as those and lose nothing."""

from typing import Any

import numpy as np

from replaydb._core.arrays import Array

NAME = "bfloat16"

_WIDENED = np.dtype("float32", metadata={NAME: True})  # on its way in, until a field has been learned from it


def is_named(dtype: Any) -> bool:
    """Whether this is its name, or its type in torch, JAX or ml_dtypes."""
    return NAME in (str(dtype).removeprefix("torch."), getattr(dtype, "__name__", None))


def widened(value: Any) -> Any:
    """A bfloat16 tensor or array as float32. Anything else is returned as it is."""
    if (dtype := getattr(value, "dtype", None)) is None or getattr(dtype, "kind", "V") != "V" or not is_named(dtype):
        return value
    return np.asarray(value.float() if hasattr(value, "detach") else value).astype(np.float32).view(_WIDENED)


def dtype_name(array: Array) -> str:
    """The array's own, unless it has been widened."""
    return NAME if array.dtype.metadata and NAME in array.dtype.metadata else array.dtype.name


def rounded(values: Array) -> Array:
    """These float32 to the nearest bfloat16, with ties to even."""
    bits = np.atleast_1d(values).view(np.uint32)
    nearest = ((bits + (np.uint32(0x7FFF) + (bits >> 16 & 1))) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.where(np.isnan(values), np.float32(np.nan), nearest.reshape(values.shape))


def to_bytes(values: Array) -> bytes:
    """Of float32 that have been rounded."""
    return (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()


def from_bytes(data: bytes) -> Array:
    return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
