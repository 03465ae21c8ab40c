"""Action strings, their digests, and ranks. The strings are part of the file format."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from replaydb._core.arguments import brief, utf8
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.forms import Spelling

MAX_ACTION_BYTES = 16 * 2**20
MAX_ACTION_DEPTH = 64
DIGEST_BYTES = 16
STEM_BYTES = 10  # with which the digests of 1 and 1.0 both start

_NUMBERS, _SCALARS, _TEXT = {int, float}, {int, float, str, bool, type(None)}, {str}
_encode_quickly = msgspec.json.Encoder(order="sorted").encode
_encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True, ensure_ascii=False).encode
_ENDS_IN_ZERO = re.compile(rb"\.0(?!\d)")
_STRING_OR_WHOLE_FLOAT = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|\.0(?!\d)|(\d(?:\.\d{1,17})?e\+\d{1,3})')


def canonical(action: Any) -> bytes:
    """The action's canonical JSON in UTF-8."""
    return _flat(action) or _encoded(action, None)


def spelled(action: Any) -> tuple[bytes, str]:
    """The action's canonical JSON, and the form that turns it back into the action as it was given."""
    if encoded := _flat(action):
        return encoded, _form_of_keys(tuple(action)) if type(action) is dict else ""
    return _encoded(action, spelling := Spelling()), spelling.form()


def _flat(action: Any) -> bytes | None:
    """Most actions are a list of numbers or a dict of scalars, for which a quicker encoder gives the same bytes."""
    if type(action) is np.ndarray and action.size <= MAX_ACTION_BYTES:
        action = action.tolist()
    try:
        if type(action) is list and (kinds := set(map(type, action))) <= _NUMBERS:
            numbers = encoded = _encode_quickly(action)
        elif type(action) is dict and (kinds := set(map(type, action.values()))) <= _SCALARS:
            encoded = _encode_quickly(action) if set(map(type, action)) <= _TEXT else b""
            numbers = _encode_quickly([value for value in action.values() if type(value) is float])
        else:
            return None
    except (ValueError, OverflowError):
        return None
    # Python writes very large and very small floats otherwise, and -0.0, NaN and infinity need the long way.
    is_odd = float in kinds and any(map(numbers.__contains__, (b"e", b"n", b"0.0000", b"-0.0,", b"-0.0]")))
    return None if is_odd or len(encoded) > MAX_ACTION_BYTES else encoded


@functools.lru_cache(maxsize=256)
def _form_of_keys(keys: tuple[str, ...]) -> str:
    (spelling := Spelling()).note_keys(list(keys))
    return spelling.form()


def _encoded(action: Any, spelling: Spelling | None) -> bytes:
    if type(action) is np.ndarray and action.size <= MAX_ACTION_BYTES:
        action = action.tolist()
    try:
        encoded = utf8("The action", _encode(_Simplifier(spelling).plain(action, 0)))
    except InvalidInput:
        raise
    except (ValueError, OverflowError):
        raise InvalidInput("The action holds an integer with too many digits to print.") from None
    if len(encoded) > MAX_ACTION_BYTES:
        raise _too_large()
    return encoded


def _too_large() -> InvalidInput:
    return InvalidInput(
        f"The action is larger than the limit of {MAX_ACTION_BYTES >> 20} MiB as JSON. "
        "Use a key as the action, and store the rest in a field."
    )


class _Simplifier:
    def __init__(self, spelling: Spelling | None) -> None:
        self._spelling = spelling
        self._values = 0  # a list may hold one list many times, so size is counted and not assumed

    def plain(self, value: Any, depth: int) -> Any:
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            if not math.isfinite(value):
                raise InvalidInput(f"An action cannot hold {value}, which JSON lacks. Use None or text.")
            return float(value) + 0.0  # which clears -0.0
        if depth >= MAX_ACTION_DEPTH:
            raise InvalidInput(f"The action nests more than {MAX_ACTION_DEPTH} deep, or contains itself.")
        if isinstance(value, list | tuple):
            self._count(len(value))
            return [self.plain(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            self._count(len(value))
            if not all(isinstance(key, str) for key in value):
                raise InvalidType(f"An action's dict keys must be text; got {brief(list(value))}.")
            if self._spelling:
                self._spelling.note_keys(list(value))
            return {key: self.plain(item, depth + 1) for key, item in value.items()}
        if hasattr(value, "columns"):
            raise InvalidType("An action cannot hold a table. Convert it to a dict or an array.")
        if hasattr(value, "keys") and hasattr(value, "items") and str in map(type, value.keys()):
            return self.plain(dict(value.items()), depth)  # a pandas Series
        if hasattr(value, "__array__") and (array := np.asarray(value)).dtype.kind in "biufUOT":
            self._count(array.size)
            return self.plain(array.tolist(), depth + 1)
        raise InvalidType(f"An action holds numbers, text, bools, None, lists, arrays and dicts; got {brief(value)}.")

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_ACTION_BYTES // 2:
            raise _too_large()


def without_floats(action: bytes) -> bytes:
    """The same canonical JSON with whole floats as integers, which is how the first two formats wrote it."""
    if not (b"e+" in action or (b".0" in action and _ENDS_IN_ZERO.search(action))):
        return action
    return _STRING_OR_WHOLE_FLOAT.sub(lambda found: b"%.0f" % float(found[2]) if found[2] else found[1] or b"", action)


def digest(action: bytes) -> bytes:
    """Actions that differ only in whole floats share a stem, and so a shard, with each other and with old results."""
    own, plain = _hash(action), without_floats(action)
    return own if plain == action else _hash(plain)[:STEM_BYTES] + own[STEM_BYTES:]


def _hash(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=DIGEST_BYTES).digest()


def split_digests(joined: bytes) -> list[bytes]:
    return [joined[start : start + DIGEST_BYTES] for start in range(0, len(joined), DIGEST_BYTES)]


def ranks(scores: Array, goal: str, reference: float | None) -> Array:
    """Scores as shares of the best achievable one; NaN without a reference."""
    if reference is None:
        return np.full(len(scores), np.nan)
    with np.errstate(all="ignore"):
        return scores / reference if goal == "max" else np.where(scores <= 0, np.inf, reference / scores)
