"""Splits delimited text into rows, and finds its separator and header.

DuckDB's reader is not used. Strict, it refuses mixed line ends, a line of spaces and a space before a
quote; lenient, it drops surplus cells and lets an unclosed quote swallow later rows, without a word.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from replaydb._core.errors import InvalidInput
from replaydb._files.chunk import shown
from replaydb._files.json.types import MISSING_WORDS
from replaydb._files.limits import MAX_COLUMNS, MAX_ROW_BYTES, ROW_TOO_LARGE, TEXT_BATCH_BYTES, TOO_MANY_COLUMNS

# In order of preference: where two fit, the commas are more likely to be inside the cells.
_SEPARATORS = "\t;|,"
SAMPLE_ROWS = 200
_NUMBER = re.compile(r"[-+\u2212]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_NUMBER_WORDS = MISSING_WORDS | {"nan", "inf", "-inf", "infinity", "-infinity"}
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
_FENCE = re.compile(r"```\w*\s*")


class Quoted(str):
    """A cell that the file marks as text. Its spaces are data, where those around any other are removed."""

    __slots__ = ()


class Padded(str):
    """A cell without quotes, less the spaces that it was `written` with."""

    written: str


class Row(NamedTuple):
    line: int
    cells: list[str]
    size: int


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, newline="") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_BYTES + 1), ""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise InvalidInput(f"line {number} {ROW_TOO_LARGE}")
            yield line.removeprefix("\ufeff")  # joined files keep their byte-order marks


def _split(lines: Iterator[str], separator: str, first_line: int, check_quotes: bool) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    # The module's own limit is global, so it is only ever raised. Ours is enforced below.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
    mark = re.escape(separator)
    # Groups under `*+` are atomic, since before Python 3.11.5 a plain one that fails midway keeps what it has read.
    cell = rf'(?: *+"(?>[^"]++|"")*+"(?>(?!{mark})[ \t])*+| *+(?!")[^{mark}]*+)'
    well_quoted = re.compile(rf"{cell}(?>{mark}{cell})*+[\r\n]*")
    each_cell = re.compile(rf"({cell})(?:{mark}|[\r\n]*\Z)")
    held: list[str] = []
    line, size = first_line, 0

    def feed() -> Iterator[str]:
        nonlocal size
        for text in lines:
            held.append(text)
            size += len(text)
            if size > MAX_ROW_BYTES:
                raise InvalidInput(f"the row on line {line} {ROW_TOO_LARGE}; is a quote left open?")
            yield text

    for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=True):
        cells = list(map(str.strip, cells))
        if '"' in held[0] and well_quoted.fullmatch(text := "".join(held)):
            cells = list(map(_as_marked, cells, each_cell.findall(text)))
        elif '"' not in held[0] and " " in held[0] and separator != " ":
            cells = list(map(_as_marked, cells, held[0].rstrip("\r\n").split(separator)))
        elif '"' in held[0] and check_quotes:
            raise InvalidInput(
                f"line {line} has a quote that does not close at the end of its cell: "
                f'{shown(held[0].strip())}; put the whole cell in quotes, and write a quote inside it as ""'
            )
        if not is_filler(cells):
            yield Row(line, cells, size)
        line, size = line + len(held), 0
        held.clear()


def _as_marked(cell: str, raw: str) -> str:
    if raw == cell:
        return cell
    if (bare := raw.strip())[:1] == '"':
        return Quoted(bare[1:-1].replace('""', '"'))
    if bare == (raw := raw.rstrip("\r\n")):
        return cell
    padded = Padded(cell)
    padded.written = raw
    return padded


def is_filler(cells: list[str]) -> bool:
    """An empty row or a code fence."""
    if len(cells) == 1:
        return type(cells[0]) is not Quoted and (not cells[0] or bool(_FENCE.fullmatch(cells[0])))
    return not any(cells) and Quoted not in map(type, cells)


def is_rule(cells: list[str]) -> bool:
    """A line of dashes across a table. One or two dashes are more often a value, or mark a gap."""
    return not any(cell.strip("-") for cell in cells) and any(len(cell) > 2 for cell in cells)


def read_rows(path: Path, encoding: str, separator: str, header: Row) -> Iterator[Row]:
    """Yield the rows below the header."""
    rows = _split(islice(_lines(path, encoding), header.line - 1, None), separator, header.line, True)
    return islice(rows, 1, None)


def first_rows(path: Path, encoding: str, separator: str | None, header_line: int | None) -> tuple[str, list[Row]]:
    """The separator, and enough rows to find the header among."""
    start = header_line or 1
    sample: list[str] = []
    size = filled = 0
    for text in islice(_lines(path, encoding), start - 1, None):
        if not sample and not text.strip():
            start += 1
            continue
        sample.append(text)
        size += len(text)
        filled += bool(text.strip())
        if filled >= SAMPLE_ROWS or (filled > 3 and size > TEXT_BATCH_BYTES) or size > MAX_ROW_BYTES:
            break
    if sample and (declared := _SEPARATOR_LINE.fullmatch(sample[0])):
        separator, sample, start = separator or declared[1], sample[1:], start + 1
    separator = separator or _likeliest_separator(sample, "\t" if path.suffix.lower() == ".tsv" else ",")
    if sample and '"' not in sample[0] and sample[0].count(separator) >= MAX_COLUMNS:
        raise InvalidInput(f"line {start} {TOO_MANY_COLUMNS}")
    return separator, list(_split(iter(sample), separator, start, False))


def find_header(sample: list[Row], header_line: int | None, notes: list[str]) -> Row:
    sample = [row for row in sample if any(row.cells) and not is_rule(row.cells)]
    if not sample:
        raise InvalidInput(f"there is no line {header_line}" if header_line else "the file is empty")
    rows = [Row(row.line, [cell.strip() for cell in row.cells], row.size) for row in sample]
    index = 0 if header_line else _header_index(rows)
    if not header_line:
        _refuse_second_header(rows[index:])
    if index:
        _refuse_rival_header(rows, index)
        first = shown(next(filter(None, rows[0].cells), ""))
        notes.append(f"the header is on line {rows[index].line}; skipped the title above it, from {first}")
    if len(rows[index].cells) > MAX_COLUMNS:
        raise InvalidInput(f"line {rows[index].line} {TOO_MANY_COLUMNS}")
    return sample[index]


def _likeliest_separator(sample: list[str], default: str) -> str:
    def rows_that_agree(separator: str) -> int:
        widths = [len(row.cells) for row in _split(iter(sample), separator, 1, False)]
        counts = Counter(width for width in widths if width > 1)
        # A mark that splits only a few late rows is part of their text.
        if not counts or (widths[0] == 1 and counts.total() < max(2, len(widths) / 4)):
            return 0
        return max(counts.values())

    agreement = {separator: rows_that_agree(separator) for separator in _SEPARATORS}
    best = max(agreement, key=agreement.__getitem__)
    return best if agreement[best] else default


def _numbers(row: Row) -> list[str]:
    return [cell for cell in row.cells if _NUMBER.fullmatch(cell)]


def _names(row: Row) -> int:
    """How many columns the row could name. An index column's name may be blank."""
    return 1 + sum(map(bool, row.cells[1:]))


def _header_index(rows: list[Row]) -> int:
    """The first row that is as full as the table, or failing that the fullest row of words above it."""
    comments = next((i for i, row in enumerate(rows) if not row.cells[0].startswith("#")), 0)
    if comments and (_numbers(rows[comments]) or rows[comments - 1].cells[0] == "#"):
        comments -= 1  # numpy writes the header as a comment, and "#" can be a column's name
    widths = Counter(len(row.cells) for row in rows[comments:])
    width = max(widths, key=lambda width: width * widths[width])
    full = max(_names(row) for row in rows[comments:] if len(row.cells) == width)
    index = next(i for i in range(comments, len(rows)) if _names(rows[i]) >= full)
    row, numbers = rows[index], _numbers(rows[index])
    pandas_names = [str(n) for n in range(len(numbers))]
    if not numbers or (index == comments and [cell for cell in row.cells if cell] == pandas_names):
        return index
    above = [i for i in range(comments, index) if not _numbers(rows[i]) and 2 * _names(rows[i]) >= full]
    if above:
        return max(above, key=lambda i: _names(rows[i]))
    if index == comments and 2 * len(numbers) < full and all(map(str.isdecimal, numbers)):
        return index
    raise InvalidInput(
        f"found no header: line {row.line} has the number {shown(numbers[0])} where a column name should be; "
        "add a line that names every column, or give its number with --header-line"
    )


def _refuse_rival_header(rows: list[Row], index: int) -> None:
    """What lies above the header is a title only if it could not be the table's own first rows."""
    header = rows[index]
    above = [row for row in rows[:index] if not row.cells[0].startswith("#") and sum(map(bool, row.cells)) > 1]
    has_numbers = any(map(_numbers, rows[index + 1 :]))
    for row in above:
        is_data = len(_numbers(row)) > 1 and row is not above[0] and _names(row) >= _names(above[0]) > 2
        if is_data or (not has_numbers and not _numbers(row) and 2 * _names(row) > _names(header)):
            raise InvalidInput(
                f"line {above[0].line} or line {header.line} could name the columns; say which with --header-line, "
                "or save each table in a file of its own"
            )


def _refuse_second_header(rows: list[Row]) -> None:
    """Words above numbers in several columns are units or names, and would turn those columns into text."""
    if len(rows) > 1 and set(rows[1].cells) == {"", "-"}:
        raise InvalidInput(
            f"line {rows[1].line} has only dashes and gaps; remove the line if it says that the columns have no units, "
            f"or pass --header-line {rows[0].line} if it is data"
        )
    if len(rows) < 3 or _numbers(rows[1]) or rows[1].cells == rows[0].cells:
        return
    words = []
    for index, cell in enumerate(rows[1].cells):
        below = [row.cells[index] for row in rows[2:] if index < len(row.cells) and row.cells[index]]
        if below and all(map(_NUMBER.fullmatch, below)) and cell.lower() not in _NUMBER_WORDS:
            words.append(cell)
    if len(words) > 1:
        line = rows[1].line
        raise InvalidInput(
            f"line {line} has {shown(words[0])} and {shown(words[1])} above columns of numbers; remove the "
            f"line if it gives units, or pass --header-line {line} if it names the columns, "
            f"or --header-line {rows[0].line} if it is data"
        )
