"""The types of a search's parameters, which are learned from its actions and only ever widen.

A type is None while only nulls have been seen, the name of a SQL type, a list of one type, or a dict of types.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import GenericAlias
from typing import Annotated, Any

import msgspec

from replaydb._core.rows.fields import MAX_DEPTH, Path

Type = Any

MAX_PARAMETERS = 256  # each new one rewrites a view, so actions whose keys never repeat must not go on adding them
TEXT, INTEGER, REAL, FLAG = "VARCHAR", "BIGINT", "DOUBLE", "BOOLEAN"

_SCALARS = {str: TEXT, int: INTEGER, float: REAL, bool: FLAG, type(None): None}
_LARGEST = 2**63 - 1
_ANNOTATIONS = {
    TEXT: str, INTEGER: Annotated[int, msgspec.Meta(ge=-_LARGEST, le=_LARGEST)], REAL: float, FLAG: bool, None: None
}  # fmt: skip
_decode = msgspec.json.Decoder().decode


def learned(known: Type, action: str | bytes) -> Type:
    """The type that also holds this action, which is given as JSON."""
    try:
        value = _decode(action)
    except (msgspec.DecodeError, RecursionError):  # such as an integer of thousands of digits
        return known
    seen = _type_of(value, 2)
    return known if seen == known else combined(known, seen)


def learned_from_all(known: Type, actions: Sequence[bytes]) -> Type:
    """The same for many. The actions of a search are mostly alike, and then one decoder can tell that they all fit."""
    if not actions or _all_fit(known, b"[%b]" % b",".join(actions)):
        return known
    return functools.reduce(learned, actions, known)


def _all_fit(known: Type, actions: bytes) -> bool:
    try:
        _strict_decoder(msgspec.json.encode(known))(actions)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


@functools.lru_cache(maxsize=64)
def _strict_decoder(known: bytes) -> Callable[[bytes], object]:
    return msgspec.json.Decoder(GenericAlias(list, _annotation(_decode(known)))).decode


def _annotation(kind: Type) -> Any:
    """Of some of the values that teach a parameter of this type nothing."""
    if isinstance(kind, list):
        return GenericAlias(list, _annotation(kind[0]))
    if not isinstance(kind, dict):
        return _ANNOTATIONS[kind]
    names = {f"f{n}": key for n, key in enumerate(kind)}
    if not all(key.isprintable() and not {'"', "\\"} & set(key) for key in kind):  # which a struct cannot have
        return None
    fields = [(name, _annotation(kind[key]), None) for name, key in names.items()]
    return msgspec.defstruct("Parameters", fields, rename=names, forbid_unknown_fields=True, gc=False)


def combined(known: Type, seen: Type) -> Type:
    wider = _wider(known, seen)
    if wider == known or sum(1 for _ in leaves(wider)) <= MAX_PARAMETERS:
        return wider
    kept = known if isinstance(known, dict) else {}
    return _wider(kept, _within(seen, kept))


def leaves(kind: Type, path: Path = ()) -> Iterator[tuple[Path, Type]]:
    """Each parameter's keys and type. An action that is no dict is one parameter with no keys."""
    if isinstance(kind, dict) and kind:
        for key, inner in kind.items():
            yield from leaves(inner, (*path, key))
    else:
        yield path, None if kind == {} else kind


def _type_of(value: Any, depth: int, in_list: bool = False) -> Type:
    kind = type(value)
    if kind in _SCALARS:
        return REAL if kind is int and abs(value) > _LARGEST else _SCALARS[kind]
    if depth >= MAX_DEPTH or (in_list and kind is dict):
        return TEXT
    if kind is dict:
        return {key: _type_of(item, depth + 1) for key, item in value.items() if key and "\0" not in key}
    kinds = set(map(type, value))
    if kinds == {int}:
        return [INTEGER if min(value) >= -_LARGEST and max(value) <= _LARGEST else REAL]
    if kinds in ({float}, {int, float}):
        return [REAL]
    items = None
    for item in value:
        items = _wider(items, _type_of(item, depth + 1, in_list=True))
    return [items]


def _wider(one: Type, other: Type) -> Type:
    if one == other or other is None:
        return one
    if one is None:
        return other
    if isinstance(one, dict) and isinstance(other, dict):
        return one | {key: _wider(one.get(key), inner) for key, inner in other.items()}
    if isinstance(one, dict) or isinstance(other, dict):  # one odd action must not take the others' columns away
        return one if isinstance(one, dict) else other
    if isinstance(one, list) and isinstance(other, list):
        return [_wider(one[0], other[0])]
    return REAL if (one, other) in ((INTEGER, REAL), (REAL, INTEGER)) else TEXT


def _within(seen: Type, known: Type) -> Type:
    """What was seen of the parameters that are known already."""
    if not isinstance(seen, dict):
        return seen
    if not isinstance(known, dict):
        return None
    return {key: _within(inner, known[key]) for key, inner in seen.items() if key in known}
