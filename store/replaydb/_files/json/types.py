"""Decides the columns that a run of JSON values needs, and fills them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from typing import Any

import numpy as np

from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import FieldPath, blank, shown
from replaydb._files.limits import MAX_COLUMNS, MAX_DEPTH, TOO_DEEP, TOO_MANY_COLUMNS

# Among numbers these mean "no value". Among text they are text: "none" is a common choice of setting.
MISSING_WORDS = frozenset(["", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--"])
# JSON has no spelling for these numbers, so our exports and many others quote them.
_QUOTED_FLOATS = frozenset(["NaN", "Infinity", "-Infinity"])


@dataclass(slots=True)
class IntegerRange:
    """Which dtypes hold every integer seen without changing a digit."""

    low: int = 0
    high: int = 0
    beyond_float: str | None = None

    def add(self, value: int, place: str) -> None:
        if not self.low <= value <= self.high:
            self.low, self.high = min(self.low, value), max(self.high, value)
        if abs(value) > 2**53 and self.beyond_float is None and not _survives_float(value):
            self.beyond_float = f"{place} has {shown(value)}, which a float would round"

    def dtype(self, with_floats: bool) -> str | None:
        if not with_floats and self.low >= -(2**63) and self.high < 2**63:
            return "int64"
        if not with_floats and self.low >= 0 and self.high < 2**64:
            return "uint64"
        return None if self.beyond_float else "float64"


def _survives_float(value: int) -> bool:
    return abs(value) < 10**308 and value in (int(float(value)), Decimal(repr(float(value))))


class ValueProfile:
    """What has been seen at one path."""

    def __init__(self, path: FieldPath = (), root: "ValueProfile | None" = None) -> None:
        self.path = path
        self.children: dict[str, ValueProfile] = {}
        # Each kind of value seen, with the place and value of the first.
        self.kinds: dict[str, str] = {}
        self._root = root or self
        self._columns = 0
        self._integers = IntegerRange()
        self._elements: set[type] = set()
        self._shape: tuple[int | None, ...] | None = None
        self._has_empty = False

    def add(self, value: Any, place: str) -> None:
        if value is None:
            return
        if type(value) is float:
            kind = "float"
        elif type(value) is int:
            kind = "int"
            self._integers.add(value, place)
        elif type(value) is str:
            _check_text(value, place)
            kind = "missing" if _is_missing(value) else "quoted" if value in _QUOTED_FLOATS else "text"
        elif type(value) is dict:
            kind = "object"
            for key, item in value.items():
                (self.children.get(key) or self._new_child(key, place)).add(item, place)
        elif type(value) is list:
            kind = "array" if self._add_array(value, place) else "list"
        else:
            kind = "bool"
        if kind not in self.kinds:
            self.kinds[kind] = f"{place} has {shown(value)}"

    def _new_child(self, key: str, place: str) -> "ValueProfile":
        _check_text(key, place)
        if len(self.path) >= MAX_DEPTH:
            raise InvalidInput(f"{place} {TOO_DEEP}")
        if self.children or self is self._root:  # a first child takes its parent's place as a column
            self._root._columns += 1
        if self._root._columns > MAX_COLUMNS:
            raise InvalidInput(f"by {place} the file {TOO_MANY_COLUMNS}")
        self.children[key] = ValueProfile((*self.path, key), self._root)
        return self.children[key]

    def _add_array(self, value: list[Any], place: str) -> bool:
        """Take in a list, and say whether it is a block of numbers that fits the earlier ones."""
        if not value:
            self._has_empty = True
            return True
        shape, items = [len(value)], value
        while (types := set(map(type, items))) == {list} and len(set(map(len, items))) == 1:
            shape.append(len(items[0]))
            items = list(chain.from_iterable(items))
            if len(shape) > MAX_DEPTH:
                raise InvalidInput(f"{place} {TOO_DEEP}")
        if str in types and all(item in _QUOTED_FLOATS for item in items if type(item) is str):
            types = types - {str} | {float}
        if not types <= {int, float, bool}:
            _check_nested(value, place)
            return False
        self._elements |= types
        if int in types:
            whole = [item for item in items if type(item) is int]
            extremes = min(whole), max(whole)
            for item in extremes if max(map(abs, extremes)) <= 2**53 else whole:
                self._integers.add(item, place)
        earlier = self._shape or tuple(shape)
        self._shape = (shape[0] if earlier[0] == shape[0] else None, *earlier[1:])
        return earlier[1:] == tuple(shape[1:]) and (bool not in self._elements or len(self._elements) == 1)

    def leaves(self) -> Iterator["ValueProfile"]:
        """The profiles below this one that each become a column."""
        for child in self.children.values():
            if child.children and child.kinds.keys() == {"object"}:
                yield from child.leaves()
            else:
                yield child

    def column(self) -> Spec | None:
        """The typed column that holds every value, or None if only JSON text can."""
        kinds = self.kinds.keys() - {"missing"}
        if kinds == {"array"}:
            shape = self._shape or (None,)
            dtype = "bool" if bool in self._elements else self._integers.dtype(self._elements != {int})
            return Spec(self.path, dtype, (None, *shape[1:]) if self._has_empty else shape) if dtype else None
        if kinds == {"bool"}:
            return Spec(self.path, "bool")
        if kinds - {"quoted"} == {"text"} or (self.kinds and not kinds):
            return Spec(self.path, "text")
        if kinds <= {"int", "float", "quoted"}:
            dtype = self._integers.dtype(kinds != {"int"})
            return Spec(self.path, dtype) if dtype else None
        return None

    def non_number(self) -> str | None:
        """The place and value that best show why this is not a column of numbers."""
        for kind in ("list", "text", "bool", "object", "array"):
            if kind in self.kinds:
                return self.kinds[kind]
        return self._integers.beyond_float or self.kinds.get("missing")


def _is_missing(value: Any) -> bool:
    return value is None or (type(value) is str and len(value) < 8 and value.strip().lower() in MISSING_WORDS)


def _check_text(text: str, place: str) -> None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InvalidInput(f"{place} has {shown(text)}, with half of a \\u pair; remove that half") from None


def _check_nested(value: Any, place: str, depth: int = 0) -> None:
    if isinstance(value, str):
        _check_text(value, place)
    elif isinstance(value, list | dict):
        if depth >= MAX_DEPTH:
            raise InvalidInput(f"{place} {TOO_DEEP}")
        for item in chain(value, value.values()) if isinstance(value, dict) else value:
            _check_nested(item, place, depth + 1)


def fill(column: Spec, values: Sequence[Any], as_json: bool = False) -> tuple[Array, Array]:
    """The column's array and presence flags for values that its profile has seen."""
    if column.dtype == "text":
        present = np.array([value is not None for value in values], bool)
        if as_json:
            values = [None if value is None else json.dumps(value, ensure_ascii=False) for value in values]
        return objects([value or "" for value in values]), present
    present = np.array([not _is_missing(value) for value in values], bool)
    if column.ragged:
        arrays = [
            np.array(value, column.dtype) if has and value else blank(column)
            for value, has in zip(values, present, strict=True)
        ]
        return objects(arrays), present
    filled = np.zeros((len(values), *column.fixed_shape), column.dtype)
    if present.any():
        filled[present] = np.array([v for v, has in zip(values, present, strict=True) if has], column.dtype)
    return filled, present
