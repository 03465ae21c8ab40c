"""Gymnasium's spaces beside an episode set's fields."""

import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows.fields import Spec, nest
from replaydb._files.chunk import FieldPath

Space = spaces.Space[Any]

_LONGEST_TEXT = 2**20


def widest_space(fields: Sequence[Spec]) -> Space:
    """A space that allows whatever the fields of one observation or action can hold."""
    (members,) = nest((field.path, field) for field in fields).values()
    return _widest(members)


def _widest(field: Spec | dict[str, Any]) -> Space:
    if isinstance(field, dict):
        return spaces.Dict({key: _widest(member) for key, member in field.items()})
    if field.dtype == "text":
        return spaces.Text(_LONGEST_TEXT, min_length=0, charset=string.printable)
    dtype: Any = np.dtype(field.dtype)
    if dtype.kind in "iu":
        return spaces.Box(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max), field.fixed_shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, field.fixed_shape, dtype)


def check_space(option: str, space: Space, fields: Sequence[Spec], *, shapes_too: bool) -> None:
    """Refuse a space whose members are not those of the fields."""
    wanted = dict(_shapes(option, space, fields[0].path[:1]))
    held = {field.path: field.shape if field.numeric else None for field in fields}
    for path in sorted(wanted.keys() | held.keys()):
        forms = [_in_words(shapes, path) for shapes in (wanted, held)]
        if forms[0] != forms[1] and (shapes_too or "missing" in forms):
            raise InvalidInput(
                f"{'.'.join(path)!r} is {forms[0]} in the {option}, but {forms[1]} in the episode set. "
                f"Pass the {option}= that its steps were recorded with."
            )


def _shapes(option: str, space: Space, path: FieldPath) -> Iterator[tuple[FieldPath, tuple[int, ...] | None]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, member in _members(space):
            yield from _shapes(option, member, (*path, key))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete | spaces.Text):
        yield path, space.shape
    else:
        raise InvalidType(f"{option} must be a Gymnasium space that Minari can store; got {type(space).__name__}.")


def _in_words(shapes: Mapping[FieldPath, Any], path: FieldPath) -> str:
    if path not in shapes:
        return "missing"
    return "text" if shapes[path] is None else f"of shape {shapes[path]}"


def _members(space: Any) -> list[tuple[str, Space]]:
    members = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return [(str(key), member) for key, member in members]


def in_form_of(space: Space, values: Any) -> Any:
    """Nested columns as Minari takes them for that space: with tuples as tuples, and text as lists."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        members = {key: in_form_of(member, values[key]) for key, member in _members(space)}
        return members if isinstance(space, spaces.Dict) else tuple(members.values())
    return values.tolist() if isinstance(space, spaces.Text) else values
