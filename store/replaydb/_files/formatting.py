"""Turns Arrow record batches into CSV and JSON text."""

import base64
import functools
import math
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa

from replaydb._files.chunk import FieldPath, distinct

# Spreadsheets skip leading white space, and some take the full-width signs for the plain ones. Apostrophes
# are allowed for so that the reader can always remove exactly the one that was added.
_FORMULA_START = "'*(?:[\t\r\n]|[ \t\r\n\u00a0\u3000\ufeff\\x00]*[-=+@\uff1d\uff0b\uff0d\uff20])"
GUARDED_CELL = f"^'({_FORMULA_START})"
_FORMULA = re.compile(_FORMULA_START)
# Semicolons and tabs separate cells in some spreadsheets, whatever the file is called.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n|]|^\s|\s$')
# What a reader would take for a number, a flag, a date, a list or a gap.
_LOOKS_TYPED = re.compile(r"[\d.,\[\u2212]|(true|false|nan|inf|infinity|na|#?n/a|<na>|null|none|)$|[a-z]+\.? \d", re.I)
_encode = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode


def csv_header(names: Iterable[str]) -> str:
    """The header line, without a line end."""
    return ",".join(map(csv_cell, names))


def csv_lines(batch: Any, exact: bool = False) -> Iterator[str]:
    """A line of CSV for each row, without line ends.

    With `exact`, quotes mark the text that would not be read back as text, and the row that has only gaps.
    """
    for row in plain_rows(batch):
        cells = list(map(csv_cell, row))
        for index, value in enumerate(row) if exact else ():
            if isinstance(value, str) and _LOOKS_TYPED.match(cells[index]):
                cells[index] = '"' + value.replace('"', '""') + '"'
        yield '""' * (not any(cells) and (exact or len(cells) == 1)) + ",".join(cells)


def json_lines(batch: Any, json_paths: Sequence[FieldPath] = ()) -> Iterator[str]:
    """A JSON object for each row, without line ends. Repeated column names get a number.

    The text at `json_paths` is JSON already, and is written as the value that it spells.
    """
    names = distinct(batch.schema.names)
    for row in plain_rows(batch):
        values = dict(zip(names, row, strict=True))
        for *outer, name in json_paths:
            holder = functools.reduce(operator.getitem, outer, values)
            holder[name] = holder[name] and msgspec.Raw(holder[name])
        yield json_text(values)


def plain_rows(batch: Any) -> Iterator[tuple[Any, ...]]:
    """The rows as Python values, with times as text and 32-bit floats in their shortest spelling."""
    return zip(*map(plain_values, batch.columns), strict=True)


def plain_values(array: Any) -> list[Any]:
    # Going through text gives 0.1 for a float32, where widening gives 0.10000000149011612.
    spelled, widened = _readable_type(array.type, pa.string()), _readable_type(array.type, pa.float64())
    values = array.cast(spelled).cast(widened).to_pylist()
    if array.type == pa.month_day_nano_interval():
        return [None if v is None else f"P{v.months}M{v.days}DT{v.nanoseconds / 1e9:f}S" for v in values]
    return list(values)


def csv_cell(value: Any) -> str:
    """Nothing for NULL, base64 for bytes, JSON for lists and dicts. Text cannot run as a formula."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else _non_finite(value)
    if isinstance(value, int | Decimal):
        return str(value)
    if isinstance(value, bytes):
        text = base64.b64encode(value).decode()
    else:
        text = json_text(value) if isinstance(value, list | tuple | dict) else str(value)
    if _FORMULA.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def json_text(value: Any) -> str:
    """Valid JSON: bytes become base64, and NaN and the infinities become "NaN" and "Infinity" in quotes."""
    encoded = _encode(value)
    if b"null" in encoded:  # which is what the encoder makes of NaN
        encoded = _encode(_quote_non_finite(value))
    return encoded.decode()


def _non_finite(value: float) -> str:
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _quote_non_finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else _non_finite(value)
    if isinstance(value, dict):
        return {key: _quote_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_quote_non_finite(item) for item in value]
    return value


def _readable_type(kind: Any, narrow_float: Any) -> Any:
    if pa.types.is_float32(kind):
        return narrow_float
    if pa.types.is_float16(kind):
        return pa.float64()
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        return pa.string()  # Python's own types lack nanoseconds and distant years
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_readable_type(field.type, narrow_float)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_readable_type(kind.value_type, narrow_float))
    return kind
