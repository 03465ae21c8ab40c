"""The values of JSON fields. Whatever JSON would silently change is refused."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from replaydb._core.arguments import brief
from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput, InvalidType

MAX_JSON_DEPTH = 64

_SKIPS = msgspec.json.Decoder(msgspec.Raw)  # checks the syntax and builds nothing


def is_json(value: Any, depth: int = 0) -> bool:
    """Whether a new field with this value is JSON: a dict, or a list with text or a dict in it."""
    if isinstance(value, list | tuple):
        return depth > MAX_JSON_DEPTH or any(isinstance(item, str) or is_json(item, depth + 1) for item in value)
    return isinstance(value, Mapping)


def is_empty_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and not value


def encode(name: str, value: Any) -> bytes:
    plain = _plain(name, value, 0)
    try:
        return msgspec.json.encode(plain)
    except ValueError as error:  # a lone surrogate, or an integer with thousands of digits
        raise InvalidInput(f"Field {name!r} holds JSON, and this value cannot be written as that: {error}") from None


def decode(data: bytes) -> Any:
    return msgspec.json.decode(data) if data else None


def texts(values: Array) -> Array:
    """A column of JSON values or of actions, as text again."""
    return objects([msgspec.json.encode(value, enc_hook=_listed).decode() for value in values])


def _listed(value: Array | np.generic) -> Any:
    return value.tolist()


def is_valid(data: bytes) -> bool:
    try:
        _SKIPS.decode(data.decode())
    except (ValueError, RecursionError):
        return False
    return True


def _plain(name: str, value: Any, depth: int) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    if depth > MAX_JSON_DEPTH:
        raise InvalidInput(f"Field {name!r} nests more than {MAX_JSON_DEPTH} deep, or contains itself.")
    if isinstance(value, list | tuple):
        return [_plain(name, item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        if wrong := [key for key in value if not isinstance(key, str)]:
            raise InvalidType(f"Field {name!r} holds JSON, whose keys are text; got the key {brief(wrong[0])}.")
        return {str.__str__(key): _plain(name, item, depth + 1) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufUO":
        return _plain(name, value.tolist(), depth + 1)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, str | int):  # as a member of an enum is
        return str.__str__(value) if isinstance(value, str) else int(value)
    raise InvalidType(
        f"Field {name!r} holds JSON: None, bools, finite numbers, text, and lists and dicts of these; "
        f"got {brief(value)}."
    )
