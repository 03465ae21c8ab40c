"""Checks of users' arguments. Each returns the value in its plain Python form."""

import math
import operator
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, InvalidType

Rng = int | np.random.Generator | None

MAX_NAME_LENGTH = 1000


def brief(value: object) -> str:
    try:
        shown = repr(value)
    except (ValueError, RecursionError):  # Python refuses to print huge integers and deep nests
        shown = f"a very large {type(value).__name__}"
    except Exception:  # the error that is being worded matters more than a broken __repr__
        shown = object.__repr__(value)
    return shown if len(shown) <= 80 else shown[:77] + "..."


def first_few(names: Collection[str]) -> str:
    """For a message that says what there is. It is empty if there is nothing."""
    return ", ".join(map(repr, list(names)[:10])) + ", ..." * (len(names) > 10)


def whole(name: str, value: Any, least: int = 0, most: int = 2**62) -> int:
    if type(value) is not int:
        if isinstance(value, float) and value.is_integer():  # people write capacities as 1e6
            value = int(value)
        elif isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
            raise InvalidType(f"{name} must be a whole number; got {brief(value)}.")
    count = operator.index(value)
    if not least <= count <= most:
        bound = f"at least {least}" if count < least else f"at most {most:,}"
        raise InvalidInput(f"{name} must be {bound}; got {brief(count)}.")
    return count


def any_number(name: str, value: Any) -> float:
    """A float, which may be NaN or infinite."""
    if not isinstance(value, str | bytes | complex | np.complexfloating):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
    raise InvalidType(f"{name} must be a number; got {brief(value)}.")


def number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    real = any_number(name, value)
    if not (least <= real <= most and math.isfinite(real)):
        bounds = f" of at least {least:g}" if most == math.inf else f" from {least:g} to {most:g}"
        raise InvalidInput(f"{name} must be a finite number{bounds * (least > -math.inf)}; got {real!r}.")
    return real


def positive(name: str, value: Any) -> float:
    real = any_number(name, value)
    if not 0 < real < math.inf:
        raise InvalidInput(f"{name} must be positive and finite; got {real!r}.")
    return real


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise InvalidType(f"{name} must be True or False; got {brief(value)}.")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidInput(f"{name} must be one of {', '.join(map(repr, choices))}; got {brief(value)}.")
    return str(value)


def utf8(name: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{name} holds a lone surrogate, which is not Unicode text.") from None


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidType(f"{name} must be text; got {brief(value)}.")
    return utf8(name, value).decode()


def label(name: str, value: Any) -> str:
    """The name of a collection, field, pool, stream or state key."""
    checked = text(name, value)
    if not 0 < len(checked) <= MAX_NAME_LENGTH or "\0" in checked:
        raise InvalidInput(f"{name} must have 1 to {MAX_NAME_LENGTH} characters and no NUL; got {brief(value)}.")
    return checked


def field_names(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InvalidType(f"{name} must be a list of field names; got {brief(value)}.")
    return tuple(label("A field's name", item) for item in value)


def seconds(name: str, value: Any) -> float:
    """A time limit, where None means no limit."""
    return math.inf if value is None or value == math.inf else number(name, value, 0)


def id_array(ids: Any, *, any_shape: bool = False) -> Array:
    try:
        array = np.asarray(ids if hasattr(ids, "__array__") or np.isscalar(ids) else list(ids))
    except (TypeError, ValueError):
        array = np.asarray(None)
    if (array.ndim > 1 and not any_shape) or (array.size and array.dtype.kind not in "iu"):
        form = "an array" if any_shape else "a flat sequence"
        raise InvalidType(f"ids must be {form} of integers, such as batch.ids; got {brief(ids)}.")
    return array.astype(np.int64, copy=False).reshape(array.shape if any_shape else -1)


def generator(rng: Rng) -> np.random.Generator:
    if isinstance(rng, np.random.Generator):
        return rng
    if rng is not None and not isinstance(rng, int | np.integer):
        raise InvalidType(f"rng must be an integer seed, a numpy Generator or None; got {brief(rng)}.")
    return np.random.default_rng(None if rng is None else whole("rng", rng, most=2**256))


class DrawnSeed(int):
    """One that is random already, and so is spared the generator that an integer is put through."""


def seed_from(rng: Rng) -> int | None:
    """The seed of one call's draws, which advances a Generator by one step whatever is drawn."""
    if type(rng) is DrawnSeed:
        return int(rng)
    return None if rng is None else int(generator(rng).bit_generator.random_raw()) >> 1
