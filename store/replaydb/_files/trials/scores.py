"""The column that holds a file's scores."""

import re

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, find_column, shown
from replaydb._files.json.types import MISSING_WORDS
from replaydb._files.source import Source

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)


def score_column(source: Source, name: str) -> Spec:
    """The named column, provided that it has one number for each row. Numbers in quotes count."""
    column = find_column(source.columns, name)
    if column.dtype not in ("text", "bytes", "bool") and column.shape in ((), (1,)):
        return column
    if column.dtype == "text" and not (source.untyped and column.path in source.non_numbers):  # each spelling was tried
        evidence = _first_non_number(source, column)
        if evidence is None:
            return source.convert(column, "float64", lambda chunk: _as_numbers(source, column, chunk))
    else:
        evidence = source.non_numbers.get(column.path) or _first_value(source, column)
    raise InvalidInput(
        f"{source.path.name}: the score column {column.name!r} must hold numbers, but {evidence}; "
        "correct the value, leave it empty for a failed trial, or choose another column with --score"
    )


def _texts(source: Source, column: Spec, chunk: Chunk) -> list[str]:
    """Each value without the quotes of JSON, and "" where there is none."""
    quotes = '"' * (column.path in source.json_paths)
    texts = (text.strip(quotes).strip() for text in chunk.columns[column.path])
    return ["" if text.lower() in MISSING_WORDS else text for text in texts]


def _first_non_number(source: Source, column: Spec) -> str | None:
    start = 0
    for chunk in source.chunks():
        for row, text in enumerate(_texts(source, column, chunk), start):
            if text and not _NUMBER.fullmatch(text):
                return f"{source.locate(row)} has {shown(text)}"
        start += len(chunk)
    return None


def _as_numbers(source: Source, column: Spec, chunk: Chunk) -> tuple[Array, Array]:
    texts = _texts(source, column, chunk)
    return np.array([float(text or 0) for text in texts]), np.array(list(map(bool, texts)), bool)


def _first_value(source: Source, column: Spec) -> str:
    start = 0
    for chunk in source.chunks():
        for row in np.flatnonzero(chunk.has(column.path))[:1].tolist():
            return f"{source.locate(start + row)} has {shown(np.asarray(chunk.columns[column.path][row]).tolist())}"
        start += len(chunk)
    return f"it holds {column.dtype}"
