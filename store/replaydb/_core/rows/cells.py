"""One field's values: learning their type, fitting them to it, and holding them as bytes."""

import functools
import itertools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from replaydb._core.arguments import brief, utf8
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import bfloat16, json_values
from replaydb._core.rows.fields import MAX_ROW_BYTES, NUMERIC, Path, Spec

_SIZE_PREFIX = 4  # a compressed value starts with its plain size, little-endian
_STRUCT_CODES = {"float64": "d", "float32": "f", "int64": "q", "int32": "i", "bool": "?"}


class Outgrown(Exception):
    """The values need a field that is not there yet, or a wider one."""


def as_numbers(name: str, value: Any) -> Array:
    if getattr(value, "_mask", None) is not None and np.ma.is_masked(value):  # np.asarray would show what it hides
        raise InvalidInput(f"Field {name!r} has masked entries, and its value is whole or absent. Fill them first.")
    try:
        array = np.asarray(bfloat16.widened(value))
    except (TypeError, ValueError, RuntimeError) as error:
        advice = " Convert it with .detach().float().cpu()." * hasattr(value, "detach")
        raise InvalidInput(f"Field {name!r} is not a rectangular array of numbers: {error}{advice}") from None
    if array.dtype.name not in NUMERIC:
        raise InvalidType(
            f"Field {name!r} needs bools, integers or floats of up to 64 bits; got {brief(value)}. "
            "Other values can be stored as one text, bytes or JSON value a row."
        )
    return array


def learn(path: Path, value: Any) -> Spec:
    if isinstance(value, str):
        return Spec(path, "text")
    if isinstance(value, bytes | bytearray | memoryview):
        return Spec(path, "bytes")
    if json_values.is_empty_list(value):  # as the first of some tool calls often is
        return Spec(path, "json")
    try:
        array = as_numbers(".".join(path), value)
    except InvalidInput:
        if json_values.is_json(value):
            return Spec(path, "json")
        raise
    from_python_int = array.dtype.kind == "i" and not hasattr(value, "dtype")
    return Spec(path, bfloat16.dtype_name(array), array.shape, widens=from_python_int)


def fit(spec: Spec, array: Array) -> Array:
    """The array in the field's dtype. Floats may round; no other value may change."""
    target, is_narrower = np.dtype(spec.read_dtype), spec.dtype == bfloat16.NAME
    if array.dtype == target and not is_narrower:
        return array
    if spec.widens and array.dtype.kind == "f":
        raise Outgrown
    with np.errstate(all="ignore"):
        cast = bfloat16.rounded(array.astype(target)) if is_narrower else array.astype(target)
        if array.dtype.kind == "f" and target.kind == "f":
            wrong = np.isinf(cast) & np.isfinite(array)
        else:
            # Casting back catches rounding, and comparing directly catches a wrapped sign.
            wrong = (cast.astype(array.dtype) != array) | (cast != array)
    if wrong.any():
        raise InvalidInput(
            f"Field {spec.name!r} is {spec.dtype}, which cannot hold {array[wrong].flat[0].item()!r}. "
            "Convert the value, or declare a wider dtype with fields= on a new buffer."
        )
    return cast


def check_shape(spec: Spec, shape: tuple[int, ...]) -> None:
    if shape != spec.shape and not (spec.ragged and shape and shape[1:] == spec.shape[1:]):
        advice = "For arrays whose length varies, create the collection with a field whose first dimension is None."
        if shape == (*spec.shape, 1):
            advice = "Remove the last dimension, as squeeze(-1) does."
        elif shape and shape[1:] == spec.shape:
            advice = "Remove the leading dimension or, if these are several rows, use extend."
        raise InvalidInput(
            f"Field {spec.name!r} has shape {spec.shape}, but a value of shape {shape} arrived. {advice}"
        )


def encoder(spec: Spec) -> Callable[[Any], bytes]:
    """A function from one value to its bytes. The common case of each kind is tried first."""
    plain = _number_encoder(spec) if spec.numeric else _string_encoder(spec)
    return (lambda value: _compress(plain(value))) if spec.compress else plain


def _number_encoder(spec: Spec) -> Callable[[Any], bytes]:
    dtype, shape = np.dtype(spec.held_dtype), spec.shape
    ready_shape = None if spec.dtype == bfloat16.NAME else shape  # whose values are always to be rounded
    to_bytes = bfloat16.to_bytes if spec.is_halved else np.ndarray.tobytes

    def encode_array(value: Any) -> bytes:
        if type(value) is np.ndarray and value.dtype == dtype and value.shape == ready_shape:
            return value.tobytes()
        array = as_numbers(spec.name, value)
        if spec.ragged and array.shape == (0,):
            return b""
        check_shape(spec, array.shape)
        _check_size(spec, array.size * dtype.itemsize)
        return to_bytes(fit(spec, array))

    if shape or spec.dtype not in _STRUCT_CODES:
        return encode_array
    pack = struct.Struct("<" + _STRUCT_CODES[spec.dtype]).pack
    direct = {"f": (float, np.float64, dtype.type), "i": (int, dtype.type), "b": (bool, np.bool_)}[dtype.kind]

    def encode_scalar(value: Any) -> bytes:
        if type(value) in direct:
            try:
                return pack(value)
            except (struct.error, OverflowError):
                pass
        return encode_array(value)

    return encode_scalar


def _string_encoder(spec: Spec) -> Callable[[Any], bytes]:
    if spec.dtype == "json":
        return functools.partial(json_values.encode, spec.name)
    subject = f"Field {spec.name!r}"

    def encode(value: Any) -> bytes:
        if isinstance(value, str | bytes | bytearray):
            _check_size(spec, len(value))
        if spec.dtype == "text" and isinstance(value, str):
            return utf8(subject, value)
        if spec.dtype == "bytes" and isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        raise InvalidType(f"{subject} holds {spec.dtype}; got {brief(value)}.")

    return encode


def _check_size(spec: Spec, nbytes: int) -> None:
    """Before the value is copied, for which there may be no memory."""
    if nbytes > MAX_ROW_BYTES:
        raise InvalidInput(
            f"Field {spec.name!r} has {nbytes:,} bytes, which is larger than the limit of {MAX_ROW_BYTES >> 20} MiB."
        )


def decode(spec: Spec, data: bytes) -> Any:
    """A variable field's value. An absent one is held as no bytes, and comes back empty, zero or None."""
    if spec.compress and data:
        data = _zstd().decompress(data[_SIZE_PREFIX:], plain_size(data), asbytes=True)
    if spec.dtype == "json":
        return json_values.decode(data)
    if not spec.numeric:
        return data.decode() if spec.dtype == "text" else data
    if not data and not spec.ragged:
        data = bytes(spec.nbytes)
    values = bfloat16.from_bytes(data) if spec.is_halved else np.frombuffer(data, spec.read_dtype)
    return values.reshape([-1 if size is None else size for size in spec.shape])


def check_encoded(spec: Spec, values: list[bytes]) -> None:
    """Refuse bytes that DuckDB would refuse at commit, when it is too late to tell the writer."""
    if spec.compress:
        sound = all(plain_size(value) <= MAX_ROW_BYTES for value in values)
    elif spec.numeric:
        sound = not any(len(value) % spec.nbytes for value in values)
    elif spec.dtype == "json":
        sound = all(map(json_values.is_valid, filter(None, values)))
    else:
        texts = itertools.filterfalse(bytes.isascii, values if spec.dtype == "text" else ())
        sound = all(text.decode(errors="replace").encode() == text for text in texts)
    if not sound:
        raise InvalidInput(f"Field {spec.name!r} arrived with bytes that are not {spec.describe()}.")


def plain_size(data: bytes) -> int:
    return int.from_bytes(data[:_SIZE_PREFIX], "little")


def _compress(data: bytes) -> bytes:
    frame: bytes = _zstd().compress(data, asbytes=True)
    return len(data).to_bytes(_SIZE_PREFIX, "little") + frame


@functools.cache
def _zstd() -> Any:
    import pyarrow  # only programs with compressed fields pay for the import

    return pyarrow.Codec("zstd", compression_level=3)
