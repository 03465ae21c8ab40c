"""Users' rows and columns, checked against a layout and packed."""

import functools
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from replaydb._core.arguments import brief
from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import bfloat16, cells, json_values
from replaydb._core.rows.cells import Outgrown
from replaydb._core.rows.fields import Path, Spec, checked_path, flatten, merge
from replaydb._core.rows.layout import Layout, Rows

Values = dict[Path, Any]

_GAP_TYPES = frozenset(["NAType", "NaTType", "MaskedConstant"])  # by name, so that pandas need not be imported
_ROWS_ADVICE = " Turn a list of rows into columns, as with {name: [row[name] for row in rows] for name in rows[0]}."


def values_of(argument: str, given: Any, json_paths: Container[Path] = (), *, keep_absent: bool = False) -> Values:
    """A row or a set of columns by field path, as a rule without the absent ones. A JSON field's dict is one value."""
    if not isinstance(given, Mapping):
        if not (hasattr(given, "items") and hasattr(given, "__array__")):  # a pandas DataFrame or Series
            advice = _ROWS_ADVICE * (argument == "columns" and isinstance(given, list))
            raise InvalidType(f"{argument} must be a dict from field names to values; got {brief(given)}.{advice}")
        gaps = given.isna().tolist() if hasattr(given, "isna") and given.ndim == 1 else []
        given = {name: None if gaps and gaps[n] else value for n, (name, value) in enumerate(given.items())}
    values = ((path, or_none(value)) for path, value in flatten(given, (), json_paths))
    return {path: value for path, value in values if value is not None or keep_absent}


def or_none(value: Any) -> Any:
    """None for what numpy and pandas put in place of a value."""
    return None if type(value).__name__ in _GAP_TYPES else value


def columns_of(given: Values) -> tuple[Values, int]:
    """Columns by field path, each a numeric array or a list, and their common length."""
    columns = {path: _column(path, values) for path, values in given.items()}
    lengths = {len(values) for values in columns.values()}
    if len(lengths) > 1:
        found = ", ".join(f"{'.'.join(map(str, path))!r} has {len(v)}" for path, v in columns.items())
        raise InvalidInput(f"All columns must have the same number of rows, but {found}.")
    return columns, lengths.pop() if lengths else 0


def _column(path: Path, values: Any) -> Any:
    if isinstance(values, list | tuple | range):
        has_stand_ins = any(kind.__name__ in _GAP_TYPES for kind in set(map(type, values)))
        return list(map(or_none, values)) if has_stand_ins else values
    name = ".".join(checked_path(path))
    if not hasattr(values, "__array__") or (array := as_array(path, values)).ndim == 0:
        raise InvalidType(f"Column {name!r} must be an array or a list with one value a row; got {brief(values)}.")
    if array.dtype.kind in "OUST":
        return _column(path, array.tolist())
    cells.as_numbers(name, np.asarray(array))
    return array


def as_array(path: Path, values: Any) -> Array:
    """An array of any dtype, which keeps its mask. The gaps of a pandas, Arrow or Polars column become one."""
    test = getattr(values, "isna", None) or getattr(values, "is_null", None)
    if test and (gaps := np.asarray(test())).ndim == 1 and gaps.any():
        # Converted with its gaps, a column of integers would become floats.
        held = np.asarray(values[~gaps] if hasattr(values, "isna") else values.filter(~gaps))
        spread = np.ma.array(np.zeros(len(gaps), held.dtype if len(held) else object), mask=True)
        spread[~gaps] = held
        return spread
    try:
        array: Array = np.asanyarray(bfloat16.widened(values))
    except (TypeError, ValueError, RuntimeError):
        array = cells.as_numbers(".".join(map(str, path)), values)  # which raises with advice
    return array


def has_gaps(column: Any) -> bool:
    """Whether a column from `columns_of`, or None for one that was not given, leaves some row without a value."""
    if isinstance(column, np.ndarray):
        return bool(np.ma.is_masked(column))
    return column is None or any(value is None for value in column)


def learn_row(values: Values) -> Iterator[Spec]:
    return (cells.learn(checked_path(path), value) for path, value in values.items())


def learn_columns(columns: Values) -> Iterator[Spec]:
    for path, values in columns.items():
        if isinstance(values, np.ndarray):
            yield Spec(checked_path(path), bfloat16.dtype_name(values), values.shape[1:])
        else:
            path = checked_path(path)
            given = [value for value in values if value is not None]
            telling = [value for value in given if not json_values.is_empty_list(value)] or given
            yield from merge((), (cells.learn(path, value) for value in telling))


class Packer:
    """Packs values in one layout. Raises Outgrown when they need another."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._encoders = [cells.encoder(spec) for spec in layout.specs]
        self._plan = [
            (number, spec.path, self._encoders[number], spec.variable, spec.nbytes)
            for number, spec in enumerate(layout.specs)
        ]
        plain = not layout.variable and all(len(spec.path) == 1 for spec in layout.specs)
        self._plain = [(path[0], encode) for _, path, encode, _, _ in self._plan] if plain else []
        self._none_absent = bytes(len(layout.specs))

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(layout: Layout) -> "Packer":
        return Packer(layout)

    def pack_plain(self, row: Any) -> bytes | None:
        """The record of a flat dict that has exactly the layout's fields, or None to take the long way."""
        if type(row) is not dict or len(row) != len(self._plain) or not row:
            return None
        try:
            return b"".join([encode(row[name]) for name, encode in self._plain]) + self._none_absent
        except (KeyError, InvalidInput, Outgrown):
            return None

    def pack_row(self, values: Values) -> tuple[bytes, list[list[bytes]]]:
        if not values.keys() <= self.layout.number.keys():
            raise Outgrown
        parts, blobs, absent = [], [], bytearray(self._none_absent)
        for number, path, encode, variable, nbytes in self._plan:
            if path in values:
                data = encode(values[path])
            else:
                data = b"" if variable else bytes(nbytes)
                absent[number] = 1
            if variable:
                blobs.append([data])
            else:
                parts.append(data)
        return b"".join(parts) + absent, blobs

    def pack_columns(self, columns: Values, count: int) -> Rows:
        """Rows whose ids are still zero. A None in a list or a masked row of an array is absent."""
        rows = Rows.blank(self.layout, np.zeros(count, np.int64))
        for path, values in columns.items():
            if path not in self.layout.number:
                if isinstance(values, np.ndarray) or any(value is not None for value in values):
                    raise Outgrown
            elif isinstance(values, np.ndarray):
                self._pack_array(rows, path, values)
            else:
                self._pack_list(rows, path, values)
        return rows

    def _pack_array(self, rows: Rows, path: Path, values: Any) -> None:
        spec = self.layout.specs[self.layout.number[path]]
        absent: Any = False
        if type(values) is not np.ndarray:
            masked = np.ma.getmaskarray(values).reshape(len(values), -1)
            absent = masked.any(axis=1)
            if (absent & ~masked.all(axis=1)).any():
                raise InvalidInput(f"Column {spec.name!r} masks part of a row. A value is whole or absent.")
            values = np.asarray(np.ma.filled(values, 0))
        if spec.is_halved and not (spec.ragged or spec.compress or np.any(absent)):
            cells.check_shape(spec, values.shape[1:])
            data, size = bfloat16.to_bytes(cells.fit(spec, values)), spec.nbytes
            rows.assign(path, objects([data[start : start + size] for start in range(0, len(data), size)]))
        elif spec.variable:
            gaps = np.broadcast_to(absent, len(values))
            self._pack_list(rows, path, [None if gap else v for v, gap in zip(values, gaps, strict=True)])
        else:
            cells.check_shape(spec, values.shape[1:])
            rows.assign(path, cells.fit(spec, values), absent)

    def _pack_list(self, rows: Rows, path: Path, values: Any) -> None:
        number = self.layout.number[path]
        spec, encode = self.layout.specs[number], self._encoders[number]
        nothing = b"" if spec.variable else bytes(spec.nbytes)
        encoded = [nothing if value is None else encode(value) for value in values]
        absent = np.fromiter((value is None for value in values), bool, len(values))
        if spec.variable:
            rows.assign(path, objects(encoded), absent)
        else:
            numbers = np.frombuffer(b"".join(encoded), spec.read_dtype)
            rows.assign(path, numbers.reshape(rows.stored(path).shape), absent)
