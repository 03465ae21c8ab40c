"""Which columns make a trial's action, and what their cells stand for."""

import json
import math
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, FieldPath, find_column, listed, loose, shown
from replaydb._files.source import Source

ABSENT: Any = object()  # in place of a cell that gives its action nothing, since None is a value

# Among numbers, the readers take these words for "no value". In an action they are choices like any other.
_CHOICE_WORDS = ("none", "null")


def match_action(columns: Sequence[Spec], pattern: str) -> dict[FieldPath, Spec]:
    """The columns that a pattern selects, each under its path inside the action; () is the bare value."""
    if named := _named(columns, pattern):
        depth, members = named
        return {column.path[depth:]: column for column in members}
    chosen: dict[FieldPath, Spec] = {}
    for part in filter(None, map(str.strip, pattern.split(","))):
        members = (
            (_named(columns, part) or (0, []))[1]
            or [column for column in columns if fnmatchcase(column.name, part)]
            or [column for column in columns if fnmatchcase(loose(column.name), loose(part))]
        )
        if not members:
            raise InvalidInput(f"no column matches {part!r}; the columns are {listed(c.name for c in columns)}")
        chosen.update((column.path, column) for column in members)
    if not chosen:
        raise InvalidInput(f"--action needs a column; the columns are {listed(c.name for c in columns)}")
    return chosen


def _named(columns: Sequence[Spec], name: str) -> tuple[int, list[Spec]] | None:
    """The column of that name, or the columns of the nested dict of that name, and the name's depth."""
    for spelling in str, loose:
        wanted = spelling(name)
        if any(spelling(column.name) == wanted for column in columns):
            column = find_column(columns, name)
            return len(column.path), [column]
        for column in columns:
            for depth in range(1, len(column.path)):
                if spelling(".".join(column.path[:depth])) == wanted:
                    return depth, [other for other in columns if other.path[:depth] == column.path[:depth]]
    return None


def cell_values(source: Source, column: Spec, chunk: Chunk, *, as_json: bool = False) -> list[Any]:
    """The column's values as Python's, with ABSENT where it has none."""
    stored = chunk.columns[column.path]
    values = [value.tolist() for value in stored] if column.ragged else stored.tolist()
    as_json = column.dtype == "text" and (as_json or column.path in source.json_paths)
    if column.path in chunk.written and not as_json:
        values = [_like(written, value) for written, value in zip(chunk.written[column.path], values, strict=True)]
    return [
        ABSENT if not has else _json_value(column, value) if as_json else value
        for value, has in zip(values, chunk.has(column.path), strict=True)
    ]


def _like(written: Any, value: Any) -> Any:
    """The value as it was written, but for a number that was in quotes, as "NaN" is in JSON."""
    if isinstance(written, list) and len(written) == len(value):
        return list(map(_like, written, value))
    return value if isinstance(written, str) and not isinstance(value, str) else written


def _json_value(column: Spec, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidInput(f"column {column.name!r} must hold JSON, but has {shown(text)}") from None


def choice_words(column: Spec, chunk: Chunk) -> Iterator[tuple[int, str]]:
    """The rows with a word such as None in place of a number, and that word."""
    return ((row, word) for row, word in chunk.words_in(column.path) if word and word.lower() in _CHOICE_WORDS)


class Actions:
    """Builds actions from columns, each under its path inside the action; () is the bare value."""

    def __init__(self, source: Source, columns: dict[FieldPath, Spec], *, as_json: bool = False) -> None:
        self.columns = columns
        self.notes: list[str] = []
        self._source, self._as_json = source, as_json
        source.wanted_as_written |= {column.path for column in columns.values()}
        self._blurred = set() if as_json or source.origin else self._blurred_columns()

    def _blurred_columns(self) -> set[Spec]:
        """Those whose file does not keep 1 apart from 1.0.

        A workbook never does. And pandas writes integers as floats beside a gap, so that all of them are whole.
        """
        numbers = {column for column in self.columns.values() if column.numeric and column.dtype != "bool"}
        if self._source.format == "xlsx":
            return {column for column in numbers if not column.shape}
        whole, gaps = {column for column in numbers if (column.dtype, column.shape) == ("float64", ())}, set()
        for chunk in self._source.chunks() if whole else ():
            for column in list(whole):
                values = [v for v in cell_values(self._source, column, chunk) if v is not ABSENT]
                if len(values) < len(chunk) and not any(word for _, word in choice_words(column, chunk)):
                    gaps.add(column)
                if not all(type(value) is float and value.is_integer() and abs(value) < 2**53 for value in values):
                    whole.discard(column)
            if not whole:
                break
        return whole & gaps

    def blurred(self, chunk: Chunk) -> Array:
        """Which rows have a whole number that may have been an integer or a float."""
        rows = np.zeros(len(chunk), bool)
        for column in self._blurred:
            values = chunk.columns[column.path]
            rows |= chunk.has(column.path) & (values == np.round(values))
        return rows

    def _cells(self, column: Spec, chunk: Chunk) -> list[Any]:
        values = cell_values(self._source, column, chunk, as_json=self._as_json)
        if column in self._blurred:
            return [int(value) if type(value) is float and value.is_integer() else value for value in values]
        return values

    def of(self, chunk: Chunk) -> list[Any]:
        """Each row's action, or ABSENT if none of its cells gives anything."""
        if () in self.columns:
            return self._values((), chunk)
        actions: list[dict[str, Any]] = [{} for _ in range(len(chunk))]
        for path in self.columns:
            for action, value in zip(actions, self._values(path, chunk), strict=True):
                if value is not ABSENT:
                    _put(action, path, value)
        return [action or ABSENT for action in actions]

    def empty(self) -> Any:
        """The action of a row that has a result and nothing in these columns, which is how pandas writes None."""
        if () in self.columns:
            return None
        action: dict[str, Any] = {}
        for path in self.columns:
            _put(action, path, None)
        return action

    def not_finite(self, column: Spec, chunk: Chunk) -> Array:
        """Which rows have an infinity or a NaN in that column."""
        stored = chunk.columns[column.path]
        if column.numeric and not column.ragged:
            return np.asarray(~np.isfinite(stored).reshape(len(chunk), -1).all(axis=1))
        if not column.numeric and not any("NaN" in text or "Infinity" in text for text in stored):
            return np.zeros(len(chunk), bool)
        values = cell_values(self._source, column, chunk, as_json=self._as_json)
        return np.array([value != spelled_out(value) for value in values])

    def _values(self, path: FieldPath, chunk: Chunk) -> list[Any]:
        column = self.columns[path]
        values = self._cells(column, chunk)
        for row, word in chunk.words_in(column.path):
            if word is not None and not path:
                values[row] = word  # with nothing else in the action, "NA" and "-" must not become one
            elif word is None and (not path or len(path) < len(column.path)):
                values[row] = None  # a null that was written inside the action, and not a table's empty cell
        quoted = not self._source.untyped
        for row, word in choice_words(column, chunk):
            values[row] = word if quoted or word == "none" else None
        return values


def _put(action: dict[str, Any], path: FieldPath, value: Any) -> None:
    for key in path[:-1]:
        action = action.setdefault(key, {})
    action[path[-1]] = value


def spelled_out(value: Any) -> Any:
    """The value with each infinity and NaN in it as text, since an action is JSON, which lacks them."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: spelled_out(item) for key, item in value.items()}
    return list(map(spelled_out, value)) if isinstance(value, list) else value
