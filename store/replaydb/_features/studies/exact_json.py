"""Python values as JSON that gives them back with their types, and as the plain JSON that SQL reads.

In the exact form every object is a mark: its one key names a type. A class is found by name among those that the
reader has defined, so reading imports nothing. A reader that lacks the class gets the plain value.
"""

import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from replaydb._core.errors import InvalidType

_ATOMS = (type(None), bool, int, float, str)
_NUMPY_KINDS = "biufU"
_GROUPS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, str)}  # of a defaultdict

# Each type's mark, how it is written, and how it is read.
_SCALARS: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    bytes: ("bytes", bytes.hex, bytes.fromhex),
    complex: ("complex", repr, complex),
    Decimal: ("decimal", str, Decimal),
    date: ("date", date.isoformat, date.fromisoformat),
    datetime: ("datetime", datetime.isoformat, datetime.fromisoformat),
    timedelta: (
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: timedelta(*parts),
    ),
    type(Path()): ("path", PurePosixPath.as_posix, Path),
}
_READERS = {mark: read for mark, _, read in _SCALARS.values()}

encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode

_classes: dict[tuple[str, ...], Any] = {}  # the one that was last written or found under each name


def text_of(what: str, value: Any, form: Callable[[Any], Any]) -> str:
    """The JSON of `form(value)`. `what` names the value in an error."""
    try:
        text = encode(form(value))
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidType(
            f"{what} cannot be stored as JSON: {error}. Use None, numbers, text, enums, numpy's values, and lists, "
            "tuples and dicts of them."
        ) from None
    return text


def is_plain(value: Any, also: tuple[type, ...] = ()) -> bool:
    """Whether plain JSON gives it back as it is, but for the types in `also`."""
    if type(value) is dict:
        return all(type(key) is str and is_plain(inner, also) for key, inner in value.items())
    if type(value) is list or (type(value) is tuple and tuple in also):
        return all(is_plain(inner, also) for inner in value)
    return type(value) in _ATOMS or (isinstance(value, also) and not isinstance(value, tuple))


def plain(value: Any) -> Any:
    """The nearest value that JSON has."""
    if type(value) in _ATOMS:
        return value
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Enum):
        return value.value if isinstance(value, str | int | float) else value.name
    if isinstance(value, dict):
        return {_plain_key(key): plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=encode)
    if type(value) in _SCALARS:
        return value.total_seconds() if isinstance(value, timedelta) else _SCALARS[type(value)][1](value)
    raise TypeError(f"it holds a {type(value).__name__}")


def _plain_key(key: Any) -> str:
    return name if isinstance(name := plain(key), str) else encode(name)


def exact(value: Any) -> Any:
    """The form from which `restored` gives it back."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is list:
        return list(map(exact, value))
    if kind in _GROUPS.values():
        items = list(map(exact, value))
        return {kind.__name__: items if kind is tuple else sorted(items, key=encode)}
    if kind in _MAPPINGS.values():
        return {kind.__name__: _exact_items(value)}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {"defaultdict": [value.default_factory.__name__, _exact_items(value)]}
    if kind in _SCALARS:
        return {_SCALARS[kind][0]: _SCALARS[kind][1](value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _NUMPY_KINDS:
        return {"numpy": [value.dtype.str, value.shape if kind is np.ndarray else None, value.tolist()]}
    if kind is np.ndarray and value.dtype == object:
        return {"objects": [value.shape, list(map(exact, value.flat))]}
    if isinstance(value, Enum):
        return {"enum": [_named(kind, *kind.__members__), value.name, plain(value)]}
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return {"namedtuple": [_named(kind, *kind._fields), list(map(exact, value))]}
    raise TypeError(f"it holds a {kind.__name__}")


def _exact_items(mapping: dict[Any, Any]) -> list[Any]:
    return [[exact(key), exact(inner)] for key, inner in mapping.items()]


def restored(form: Any) -> Any:
    match form:
        case list():
            return list(map(restored, form))
        case {"numpy": [dtype, shape, values]}:
            array = np.array(values, dtype)
            return array[()] if shape is None else array.reshape(shape)
        case {"objects": [shape, values]}:
            return np.fromiter(map(restored, values), object).reshape(shape)
        case {"defaultdict": [factory, items]}:
            return defaultdict(_FACTORIES[factory], restored(items))
        case {"enum": [name, member, value]}:
            return _member(kind, member, value) if (kind := _class(Enum, name)) else value
        case {"namedtuple": [name, items]}:
            return tuple.__new__(_class(tuple, name) or tuple, restored(items))
        case dict():
            ((mark, inner),) = form.items()
            if mark in _MAPPINGS:
                return _MAPPINGS[mark](dict(restored(inner)))
            return _GROUPS[mark](restored(inner)) if mark in _GROUPS else _READERS[mark](inner)
    return form


def _member(kind: Any, name: str | None, value: Any) -> Any:
    """Flags that are joined have their names joined."""
    if name in kind.__members__:
        return kind[name]
    if isinstance(value, int):
        return kind(value)
    return kind(sum(kind[part].value for part in name.split("|")) if name else 0)


def _name_of(kind: type) -> list[str]:
    return [kind.__module__.replace("__mp_main__", "__main__"), kind.__qualname__]


def _named(kind: type, *parts: str) -> list[str]:
    _classes[tuple(name := [*_name_of(kind), *parts])] = kind
    return name


def _class(base: type, name: list[str]) -> Any:
    """The latest with that name and those members or fields. It may have moved to another module, or gained members."""
    if (key := tuple(name)) not in _classes:
        fitting = [kind for kind in _subclasses(base) if kind.__qualname__ == name[1] and _has_parts(kind, name[2:])]
        if not fitting:
            return None
        _classes[key] = max(reversed(fitting), key=lambda kind: _name_of(kind) == name[:2])
    return _classes[key]


def _has_parts(kind: Any, parts: list[str]) -> bool:
    if issubclass(kind, Enum):
        return set(parts).issubset(kind.__members__)
    return getattr(kind, "_fields", None) == tuple(parts)


def _subclasses(base: Any) -> Iterator[type]:
    for kind in base.__subclasses__():
        yield kind
        yield from _subclasses(kind)


def forget_classes() -> None:
    """For a program that starts again in the same process, as a notebook does, and has defined its classes anew."""
    _classes.clear()
