"""How each field is held in a DuckDB column, and the conversions through Arrow."""

import re
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from replaydb._core.arrays import Array, objects
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.layout import Rows

Form = Literal["scalar", "array", "list", "text", "blob"]

# DuckDB allocates 2,048 fixed-size arrays at a time, even to handle one.
_LARGEST_ARRAY_BYTES = 8192

_SQL_TYPES = {
    "bool": "BOOLEAN",
    "int8": "TINYINT",
    "int16": "SMALLINT",
    "int32": "INTEGER",
    "int64": "BIGINT",
    "uint8": "UTINYINT",
    "uint16": "USMALLINT",
    "uint32": "UINTEGER",
    "uint64": "UBIGINT",
    "float16": "USMALLINT",  # its bits; views decode them
    "float32": "FLOAT",
    "float64": "DOUBLE",
}


class Column:
    """A field in a table. Arrays are flattened in row-major order."""

    def __init__(self, spec: Spec, name: str, form: Form) -> None:
        self.spec, self.name, self.form = spec, name, form

    @staticmethod
    def form_for(spec: Spec, shared: bool) -> Form:
        if spec.compress or spec.dtype == "bytes":
            return "blob"
        if not spec.shape:
            return "scalar" if spec.numeric else "text"
        if spec.ragged or not spec.elements:
            return "list"
        if spec.nbytes > _LARGEST_ARRAY_BYTES:
            return "blob" if spec.dtype == "uint8" else "list"
        return "list" if shared or spec.variable else "array"  # a NULL array takes its full size

    @staticmethod
    def free(spec: Spec, shared: bool, taken: set[str]) -> "Column":
        """A column for a new field. Names go by type, so that searches share columns whatever they call them."""
        column = Column(spec, "", Column.form_for(spec, shared))
        stem = re.sub(r"\W+", "_", column.sql_type.lower().replace("[]", "_list")).strip("_")
        column.name = next(name for n in range(len(taken) + 1) if (name := f"{stem}__{n}") not in taken)
        return column

    @property
    def sql_type(self) -> str:
        if self.form in ("text", "blob"):
            return "VARCHAR" if self.form == "text" else "BLOB"
        suffix = {"scalar": "", "list": "[]", "array": f"[{self.spec.elements}]"}[self.form]
        return _SQL_TYPES[self.spec.held_dtype] + suffix

    def readable(self, table: str) -> str:
        """The expression that users' SQL sees."""
        column = f"{table}.{self.name}"
        if self.spec.dtype == "json" and self.form == "text":
            return f"{column}::JSON"
        if self.spec.is_halved and self.form == "list":
            return f"list_transform({column}, lambda bits: (bits::UINTEGER * 65536)::BIT::FLOAT)"
        if self.spec.dtype != "float16" or self.form == "blob":
            return column
        if self.form == "scalar":
            return f"_replaydb.half({column})"
        return f"list_transform({column}, lambda bits: _replaydb.half(bits))"

    def stored_size(self) -> str:
        """The SQL that recounts what a variable or late field adds to a row."""
        if not self.spec.variable:
            return f"if({self.name} IS NULL, 0, {self.spec.nbytes})"
        if self.form == "list":
            return f"coalesce(len({self.name}), 0) * {np.dtype(self.spec.held_dtype).itemsize}"
        return f"coalesce({'strlen' if self.form == 'text' else 'octet_length'}({self.name}), 0)"

    def to_arrow(self, rows: Rows) -> Any:
        spec, values, absent = self.spec, rows.stored(self.spec.path), rows.absent(self.spec.path)
        validity = pa.py_buffer(np.packbits(~absent, bitorder="little")) if absent.any() else None
        if self.form == "scalar":
            return _numbers(values, validity)
        if self.form == "array":
            items = _numbers(values)
            return pa.Array.from_buffers(pa.list_(items.type, spec.elements), len(rows), [validity], children=[items])
        offsets = np.zeros(len(rows) + 1, np.int64)
        if spec.variable:
            data = np.frombuffer(b"".join(values), np.uint8)
            np.cumsum(np.fromiter(map(len, values), np.int64, len(rows)), out=offsets[1:])
        else:
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            offsets[:] = np.arange(len(offsets)) * spec.nbytes
        if self.form == "list":
            items = _numbers(data.view(spec.held_dtype))
            buffers = [validity, pa.py_buffer(offsets // np.dtype(spec.held_dtype).itemsize)]
            return pa.Array.from_buffers(pa.large_list(items.type), len(rows), buffers, children=[items])
        kind = pa.large_string() if self.form == "text" else pa.large_binary()
        return pa.Array.from_buffers(kind, len(rows), [validity, pa.py_buffer(offsets), pa.py_buffer(data)])

    def from_arrow(self, array: Any, rows: Rows) -> None:
        """Fill this field of blank rows."""
        spec = self.spec
        present: Any = slice(None)
        if array.null_count:
            present = np.flatnonzero(array.is_valid().to_numpy(zero_copy_only=False))
            array = array.drop_null()
        if self.form in ("text", "blob"):
            values = objects(array.cast(pa.large_binary()).to_pylist())
            if not spec.variable:
                values = np.frombuffer(b"".join(values), spec.held_dtype)
        else:
            values = (array if self.form == "scalar" else array.flatten()).to_numpy(zero_copy_only=False)
            values = values.view(spec.held_dtype)
            if spec.variable:
                ends = np.cumsum(array.value_lengths().to_numpy())
                values = objects([piece.tobytes() for piece in np.split(values, ends)[:-1]])
        target = rows.stored(spec.path)
        target[present] = values.reshape(len(array), *target.shape[1:])
        rows.records[present, rows.layout.flags_at + rows.layout.number[spec.path]] = 0


def variable_size(columns: Iterable[Column]) -> str:
    """The SQL that recounts a row's `variable_bytes`. A column's name may be any expression."""
    return " + ".join([column.stored_size() for column in columns if column.spec.variable or column.spec.late] or ["0"])


def _numbers(values: Array, validity: Any = None) -> Any:
    flat = np.ascontiguousarray(values).reshape(-1)
    if flat.dtype == bool:
        kind, data = pa.bool_(), np.packbits(flat.view(np.uint8), bitorder="little")
    else:
        data = flat.view(np.uint16) if flat.dtype == np.float16 else flat
        kind = pa.from_numpy_dtype(data.dtype)
    return pa.Array.from_buffers(kind, len(flat), [validity, pa.py_buffer(data)])
