"""A view's columns, and their values as they were stored: arrays with their shapes, and JSON parsed."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from replaydb._core.rows import cells
from replaydb._core.rows.fields import Spec, flatten
from replaydb._core.sizes import format_size
from replaydb._core.sql_text import literal, quote
from replaydb._files.formatting import plain_values
from replaydb._tools.viewer.values import Unread, parsed

# The most characters, numbers or bytes of one value that are fetched: for each of many rows, and for one alone.
BRIEF, WHOLE = 2**14, 2**22
_IMAGE_ROOM = 16  # times as many, for bytes
_NUMBER = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)")

Row = dict[str, Any]


@dataclass(frozen=True)
class ViewColumn:
    name: str  # nested names are joined by dots
    sql: str
    type: str
    spec: Spec | None = None

    @property
    def is_number(self) -> bool:
        return bool(_NUMBER.fullmatch(self.type))

    @property
    def is_text(self) -> bool:
        return self.type in ("VARCHAR", "JSON")

    @property
    def is_list(self) -> bool:
        return self.type.endswith("]")

    @property
    def is_sortable(self) -> bool:
        return self.is_number or self.is_text or self.type in ("BOOLEAN", "TIMESTAMP")

    def fetched(self, most: int) -> str:
        """Two expressions: its value if that is not too large, and its size."""
        if self.is_text:
            return f"left({self.sql}::VARCHAR, {most}), length({self.sql}::VARCHAR)"
        if self.type == "BLOB":
            return f"if(octet_length({self.sql}) <= {most * _IMAGE_ROOM}, {self.sql}, NULL), octet_length({self.sql})"
        return f"{self.sql}[:{most}], len({self.sql})" if self.is_list else f"{self.sql}, 0"

    def values(self, fetched: Any, sizes: list[int | None], most: int) -> Iterator[Any]:
        for value, size in zip(python_values(fetched), sizes, strict=True):
            if self.type == "BLOB" and size:
                yield self._unpacked(value, size, most * _IMAGE_ROOM)
            elif size and size > most:
                yield value + "…" if self.is_text else Unread(f"{size:,} values")
            elif isinstance(value, np.ndarray) and self.spec and value.size:
                shape = [-1 if length is None else length for length in self.spec.shape]
                yield value.astype(self.spec.read_dtype, copy=False).reshape(shape)
            else:
                yield parsed(value) if self.type == "JSON" and value else value

    def _unpacked(self, data: bytes | None, size: int, most: int) -> Any:
        if data and self.spec and self.spec.compress:
            size = cells.plain_size(data)
        if data is None or size > most:
            return Unread(format_size(size))
        return cells.decode(self.spec, data) if self.spec else data


def python_values(array: Any) -> list[Any]:
    """Lists of numbers become numpy arrays."""
    item = getattr(array.type, "value_type", pa.null())
    if pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item):
        lists = (each.values for each in array)
        return [v if v is None else v.to_pylist() if v.null_count else v.to_numpy(zero_copy_only=False) for v in lists]
    values = plain_values(array)
    return [value and value.partition(".")[0] for value in values] if pa.types.is_timestamp(array.type) else values


def selected(columns: Sequence[ViewColumn], most: int) -> str:
    return ", ".join(column.fetched(most) for column in columns)


def rows_of(table: Any, columns: Sequence[ViewColumn], most: int) -> list[Row]:
    """From a result that starts with `selected(columns, most)`."""
    each = [c.values(table.column(2 * n), table.column(2 * n + 1).to_pylist(), most) for n, c in enumerate(columns)]
    return [dict(zip((column.name for column in columns), row, strict=True)) for row in zip(*each, strict=True)]


def described(describe: Callable[[str], list[tuple[str, str]]], fields: dict[str, Any]) -> list[ViewColumn]:
    """A view's columns, with one for each nested field. `describe` gives the names and types of a select list."""
    columns = []
    for name, sql_type in describe("*"):
        if isinstance(field := fields.get(name), dict):
            members = [(".".join((name, *path)), _member(name, path), spec) for path, spec in flatten(field)]
            types = describe(", ".join(sql for _, sql, _ in members))
            columns += [
                ViewColumn(*member[:2], kind, member[2]) for member, (_, kind) in zip(members, types, strict=True)
            ]
        else:
            columns.append(ViewColumn(name, quote(name), sql_type, field))
    return columns


def _member(column: str, path: Sequence[str]) -> str:
    return quote(column) + "".join(f"[{literal(key)}]" for key in path)
