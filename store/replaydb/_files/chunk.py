"""The form in which rows pass between files and the store."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Path, Spec
from replaydb._files.limits import CHUNK_BYTES

FieldPath = Path  # under a name that cannot be taken for a file's

_OBJECT_OVERHEAD = 64


def least_bytes(columns: Iterable[Spec]) -> int:
    """What a row takes in a chunk, apart from the contents of text, bytes and ragged arrays."""
    return sum(_OBJECT_OVERHEAD if column.holds_objects else column.nbytes for column in columns)


def blank(column: Spec) -> Any:
    """The value that stands in for an absent one."""
    if not column.numeric:
        return "" if column.dtype == "text" else b""
    return np.zeros([size or 0 for size in column.shape], column.dtype)


@dataclass(slots=True)
class Chunk:
    """Consecutive rows by column. `present` has an entry only where this chunk lacks some value.

    `words` holds what a text file wrote in cells that have no value: a word such as "NA", or None for JSON's null.
    It is "" in all other cells, and has an entry only where this chunk has such a word.

    `written` holds, on request, the Python values of a column whose one type blurs them, as float64 does 1 beside 0.5.
    """

    columns: dict[FieldPath, Array]
    present: dict[FieldPath, Array] = field(default_factory=dict)
    words: dict[FieldPath, Array] = field(default_factory=dict)
    written: dict[FieldPath, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def put(self, path: FieldPath, values: Array, present: Array | None = None) -> None:
        self.columns[path] = values
        if present is not None and not present.all():
            self.present[path] = present

    def has(self, path: FieldPath) -> Array:
        """Which rows have a value in that column."""
        return self.present[path] if path in self.present else np.ones(len(self), bool)

    def words_in(self, path: FieldPath) -> Iterator[tuple[int, str | None]]:
        """Each row that has a word in place of a value, and the word."""
        return ((row, word) for row, word in enumerate(self.words.get(path, ())) if word != "")

    def take(self, rows: slice | Array, paths: Iterable[FieldPath] | None = None) -> "Chunk":
        part = Chunk({})
        for path in self.columns if paths is None else paths:
            present = self.present.get(path)
            part.put(path, self.columns[path][rows], None if present is None else present[rows])
            if path in self.words:
                part.words[path] = self.words[path][rows]
            if path in self.written:
                part.written[path] = self.written[path][rows]
        return part

    def split(self, limit: int = CHUNK_BYTES) -> Iterator["Chunk"]:
        """Yield the same rows in parts of at most `limit` bytes, or of one row."""
        sizes = np.zeros(len(self), np.int64)
        for values in self.columns.values():
            if values.dtype == object:
                sizes += np.fromiter(map(_object_bytes, values), np.int64, len(values))
            else:
                sizes += values[:1].nbytes
        for rows in spans(sizes, limit):
            yield self.take(rows)


def joined(chunks: Sequence[Chunk]) -> Chunk:
    """The rows of chunks that have the same columns, one after another."""
    if len(chunks) == 1:
        return chunks[0]
    whole = Chunk({})
    for path in chunks[0].columns:
        values, present = zip(*((chunk.columns[path], chunk.has(path)) for chunk in chunks), strict=True)
        whole.put(path, np.concatenate(values), np.concatenate(present))
    return whole


def _object_bytes(value: Any) -> int:
    return _OBJECT_OVERHEAD + (value.nbytes if isinstance(value, np.ndarray) else len(value or ""))


def spans(sizes: Array, limit: int) -> Iterator[slice]:
    """Cut rows of the given sizes into runs that total at most `limit`, or hold one row."""
    ends = np.cumsum(sizes)
    start = 0
    while start < len(ends):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] - sizes[start] + limit, "right")))
        yield slice(start, stop)
        start = stop


def loose(name: str) -> str:
    """A name without its letter case, spaces or Unicode spelling."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_column(columns: Sequence[Spec], name: str) -> Spec:
    """The column with exactly that name, else the one that has it ignoring case and spaces.

    A nested column goes by its path joined with dots.
    """
    found = (
        [column for column in columns if column.path == (name,)]
        or [column for column in columns if column.name == name]
        or [column for column in columns if loose(column.name) == loose(name)]
    )
    if len(found) > 1:
        raise InvalidInput(f"{name!r} could be any of the columns {listed(c.name for c in found)}")
    if not found:
        raise InvalidInput(f"there is no column {name!r}; the columns are {listed(c.name for c in columns)}")
    return found[0]


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """The names, with a number added to each repeat."""
    wanted = list(names)
    used, reserved = set(taken), set(wanted)
    result = []
    for name in wanted:
        candidate, number = name, 1
        while candidate in used or (number > 1 and candidate in reserved):
            number += 1
            candidate = f"{name}_{number}"
        used.add(candidate)
        result.append(candidate)
    return result


def shown(value: object) -> str:
    """A value as a message quotes it."""
    text = repr(value[:80] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 70 else text[:67] + "..."


def listed(names: Iterable[str], most: int = 40) -> str:
    quoted = [shown(name) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "none") + rest
