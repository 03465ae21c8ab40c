"""Values in a condition, with the types that DuckDB gives them and its rules for mixing those."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.layout import Rows

Kind = Literal["bool", "text", "integer", "decimal", "float", "double"]
Values = tuple[Any, Any]  # an array or one value for all rows, and likewise whether each is NULL

_DECIMAL = re.compile(r"-?\d*\.\d*")
_MOST_DIGITS = 15  # with no more, a decimal lies on the same side of every integer as its nearest double
_KINDS: dict[str, Kind] = {"b": "bool", "i": "integer", "u": "integer"}
_DTYPES: dict[Kind, Any] = {"integer": np.int64, "decimal": np.float64, "float": np.float32, "double": np.float64}


class NeedsSql(Exception):
    """The condition, or its value for these rows, is not one whose outcome in DuckDB is known here."""


class Source(NamedTuple):
    """The field that a column's name stands for."""

    spec: Spec
    form: str  # of its column: "scalar", "array", "list", "text" or "blob"
    nan_is_null: bool


class Operand(NamedTuple):
    kind: Kind
    read: Callable[[Rows], Values]
    constant: Any = None  # its value, if it has only one
    limits: tuple[int, int] = (-(2**31), 2**31 - 1)  # of integers that its type in DuckDB surely holds


def constant(value: Any, kind: Kind | None = None) -> Operand:
    if kind is None:
        kinds: dict[type, Kind] = {bool: "bool", int: "integer", float: "decimal", str: "text"}
        if (kind := kinds.get(type(value))) is None or (kind == "integer" and abs(value) >= 2**63):
            raise NeedsSql
    held = np.array(value.encode(), object) if kind == "text" else _DTYPES.get(kind, np.bool_)(value)
    return Operand(kind, lambda rows: (held, np.False_), value)


def fits_float(value: float) -> bool:
    """Whether it is neither too large nor too small to be rounded to a FLOAT."""
    return value == 0 or 1e-45 < abs(value) < 3.4e38


def _is_short_decimal(text: str) -> bool:
    return bool(_DECIMAL.fullmatch(text)) and len(text.lstrip("-")) <= _MOST_DIGITS + 1


def literal(kind: str, text: str) -> Operand:
    """By the parser's name for its kind."""
    if kind == "STRING":
        return constant(text)
    if kind == "BOOLEAN":
        return constant(text == "true")
    if kind == "INTEGER" and text.removeprefix("-").isdecimal():
        return constant(int(text))
    if kind == "NUMERIC" and ("e" in text.lower() or _is_short_decimal(text)):
        return constant(float(text))
    raise NeedsSql


def field(column: Source, element: int | None) -> Operand:
    """A field with one value, or the `element` of an array field, counted from 1."""
    spec, path = column.spec, column.spec.path
    if element is None and column.form == "text" and spec.dtype == "text":
        return Operand("text", lambda rows: (rows.stored(path), rows.absent(path)))
    is_array = column.form in ("array", "list") and not spec.variable and 0 < (element or 0) <= spec.elements
    if not (is_array or (element is None and column.form == "scalar")) or spec.dtype == "uint64":
        raise NeedsSql
    dtype = np.dtype(spec.dtype)
    kind = _KINDS.get(dtype.kind, "double" if dtype.itemsize == 8 else "float")
    place: Any = (slice(None), *np.unravel_index(element - 1, spec.fixed_shape)) if element else slice(None)

    def read(rows: Rows) -> Values:
        values, absent = rows.stored(path)[place].astype(_DTYPES.get(kind, bool)), rows.absent(path)
        return values, absent | np.isnan(values) if column.nan_is_null and dtype.kind == "f" else absent

    if kind == "integer":
        return Operand(kind, read, limits=(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)))
    return Operand(kind, read)


def in_common_type(operands: Sequence[Operand]) -> list[Operand]:
    """A fraction, whether a literal or a parameter, takes the precision of the floats that it meets."""
    kinds = {operand.kind for operand in operands}
    if len(kinds) == 1:
        return list(operands)
    if kinds & {"bool", "text"}:
        raise NeedsSql
    kind: Kind = "double" if "double" in kinds else "float" if "float" in kinds else "decimal"
    return [_cast(operand, kind) for operand in operands]


def _cast(operand: Operand, kind: Kind) -> Operand:
    if operand.kind == kind:
        return operand
    if operand.kind == "decimal":
        if kind == "float" and not fits_float(operand.constant):
            raise NeedsSql
        return constant(operand.constant, kind)
    if operand.kind == "integer" and operand.constant is not None:
        if abs(operand.constant) >= 10**_MOST_DIGITS:
            raise NeedsSql
        return constant(float(operand.constant), kind)

    def read(rows: Rows) -> Values:
        values, null = operand.read(rows)
        return values.astype(_DTYPES[kind]), null

    return Operand(kind, read)


def arithmetic(name: str, left: Operand, right: Operand) -> Operand:
    """`+`, `-`, `*` or `%` of operands of one type. An integer that DuckDB might refuse as too large needs SQL."""
    if left.kind not in ("integer", "float", "double") or (name == "%" and left.kind != "integer"):
        raise NeedsSql
    operation: Callable[..., Array] = {"+": np.add, "-": np.subtract, "*": np.multiply, "%": np.fmod}[name]
    typed = [operand.limits for operand in (left, right) if operand.constant is None] or [left.limits]
    low, high = max(-(2**53), *(low for low, _ in typed)), min(2**53, *(high for _, high in typed))

    def read(rows: Rows) -> Values:
        (first, first_null), (second, second_null) = left.read(rows), right.read(rows)
        with np.errstate(all="ignore"):
            if left.kind == "integer":
                exact = operation(first, second, dtype=np.float64)
                if not ((low < exact) & (exact < high) | (exact == 0)).all() or (name == "%" and (second < 0).any()):
                    raise NeedsSql
            return operation(first, second), first_null | second_null

    return Operand(left.kind, read, limits=(low, high))
