"""Printing rows as a table, CSV or JSON. Rows are streamed, however many there are."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from decimal import Decimal
from enum import StrEnum
from itertools import chain, islice
from typing import Annotated, Any

import typer
from rich.cells import cell_len, set_cell_size

from replaydb._files.chunk import distinct
from replaydb._tools.cli.app import printable

_MEASURED_ROWS = 1000  # a table's widths are taken from these
_WIDEST_PADDING = 80
_NARROWEST = 12
_GAP = "  "

Row = Sequence[Any]


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    jsonl = "jsonl"


FormatOption = Annotated[Format | None, typer.Option("--format", help="How to print the rows; a table by default.")]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]


class Quantity(str):
    """Text that is aligned as a number."""


def chosen_format(format: Format | None, json: bool, csv: bool) -> Format:
    asked = {choice for choice in (format, json and Format.json, csv and Format.csv) if choice}
    if len(asked) > 1:
        raise typer.BadParameter("give only one of --json, --csv and --format.")
    return Format(asked.pop()) if asked else Format.table


def print_json(value: Any) -> None:
    from replaydb._files.formatting import json_text

    print(json_text(value))


def print_rows(names: Sequence[str], rows: Iterable[Row], format: Format) -> None:
    from replaydb._files.formatting import csv_cell, json_text

    if format == Format.table:
        print_table(names, rows)
    elif format == Format.csv:
        lines = (",".join(map(csv_cell, row)) or '""' for row in chain([names], rows))
        _write(printable(line, lines=True) if sys.stdout.isatty() else line for line in lines)
    else:
        keys = distinct(names)
        objects = (json_text(dict(zip(keys, row, strict=True))) for row in rows)
        if format == Format.jsonl:
            _write(objects)
        else:
            sys.stdout.write("[")
            sys.stdout.writelines(f"{',' * bool(number)}\n{text}" for number, text in enumerate(objects))
            sys.stdout.write("\n]\n")


def print_table(names: Sequence[str], rows: Iterable[Row]) -> None:
    """In a terminal, long text is shortened to fit. Numbers never are, and nothing is in a pipe."""
    rows = iter(rows)
    first = list(islice(rows, _MEASURED_ROWS))
    numeric = [any(_is_number(row[column]) for row in first) for column in range(len(names))]
    header, measured = [printable(name) for name in names], [list(map(_cell, row)) for row in first]
    widths = [max(map(cell_len, column)) for column in zip(header, *measured, strict=True)]
    shorten = sys.stdout.isatty() and _narrow(widths, numeric, shutil.get_terminal_size().columns)
    if not sys.stdout.isatty():
        widths = [min(width, _WIDEST_PADDING) for width in widths]

    def line(cells: Iterable[str]) -> str:
        return _GAP.join(
            _padded(text, width, right, shorten) for text, width, right in zip(cells, widths, numeric, strict=True)
        ).rstrip()

    rule = ["-" * width for width in widths]
    _write(map(line, chain([header, rule], measured, (map(_cell, row) for row in rows))))


def _narrow(widths: list[int], numeric: list[bool], room: int) -> bool:
    """Cap the text columns so that a line fits the room. Returns whether any was narrowed."""
    natural, cap = list(widths), room
    while sum(widths) + len(_GAP) * (len(widths) - 1) > room and cap >= _NARROWEST:
        widths[:] = [width if right else min(width, cap) for width, right in zip(natural, numeric, strict=True)]
        cap -= 1
    return widths != natural


def _padded(text: str, width: int, right: bool, shorten: bool) -> str:
    spare = width - cell_len(text)
    if right:
        return " " * spare + text
    return set_cell_size(text, width - 3) + "..." if shorten and spare < 0 else text + " " * spare


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Decimal | Quantity) and not isinstance(value, bool)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return printable(value)
    if value is None:
        return "NULL"
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    if isinstance(value, bool | list | tuple | dict):
        from replaydb._files.formatting import json_text

        return printable(json_text(value))
    return str(value)


def _write(lines: Iterable[str]) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines)
