"""Reads a table of text cells, such as CSV, in two passes: one to decide the types, one to convert."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, distinct, listed, shown
from replaydb._files.csv.dates import ORDERS
from replaydb._files.csv.rows import Padded, Quoted, Row, find_header, first_rows, is_rule, read_rows
from replaydb._files.csv.types import CellProfile, Cells, CellType, NumberHabits, decide
from replaydb._files.encoding import detect_encoding
from replaydb._files.formatting import GUARDED_CELL
from replaydb._files.limits import TEXT_BATCH_BYTES
from replaydb._files.source import Patterns, Reading, Source

_TOTAL = re.compile(r"((grand )?totals?|gesamt|summe|(?P<could_be_data>sum)):?", re.IGNORECASE)
_HEADERS, _RULES = "repeats of the header", "rules of dashes"


class CsvSource(Source):
    """A subclass for another kind of table replaces `_open` and `_body`."""

    untyped = True

    def __init__(self, path: Path, format: str, reading: Reading) -> None:
        separator = "\t" if reading.separator in ("tab", "\\t") else reading.separator
        if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
            raise InvalidInput(f"the separator must be one character or 'tab', not {separator!r}")
        if reading.decimal not in (None, ".", ","):
            raise InvalidInput(f"the decimal mark must be '.' or ',', not {reading.decimal!r}")
        if reading.header_line is not None and reading.header_line < 1:
            raise InvalidInput(f"the header line must be 1 or more, not {reading.header_line!r}")
        if reading.dates not in (None, *ORDERS):
            raise InvalidInput(f"the order of a date's parts must be one of {listed(ORDERS)}, not {reading.dates!r}")
        self.format = format
        self._types: dict[int, CellType] = {}
        self._skips_layout = True
        self._layout_lines: dict[str, int] = {}  # the first line of each kind that may be layout and not data
        self._totals_line: int | None = None
        super().__init__(path, replace(reading, separator=separator))

    def _open(self) -> None:
        """Find the separator and the header."""
        reading = self.reading
        self._encoding = detect_encoding(self.path, reading.encoding, self.notes)
        self._separator, sample = first_rows(self.path, self._encoding, reading.separator, reading.header_line)
        self._header = find_header(sample, reading.header_line, self.notes)

    def _body(self) -> Iterator[Row]:
        return read_rows(self.path, self._encoding, self._separator, self._header)

    def _survey(self) -> None:
        self._open()
        # A writer that quotes names needlessly does so to all text, or to every cell.
        self._quotes_names = all(type(name) is Quoted for name in self._header.cells if name)
        self._pads_names = Padded in map(type, self._header.cells)
        profiles, last = self._profile()
        has_numbers = any(p.number_like == p.values > 0 for p in profiles)  # among which no such line can be data
        for kind, line in self._layout_lines.items():
            kept = f"kept {kind}, the first on line {line}, since they could be data"
            self.notes.append(f"skipped {kind}, the first on line {line}" if has_numbers else kept)
        if self._layout_lines and not has_numbers:
            self._skips_layout = False
            profiles, last = self._profile()
        if last and not self.reading.keep_totals and self._is_totals_row(last):
            self._totals_line = last.line
            self.notes.append(f"skipped line {last.line}, which says that it holds totals, and does")
            profiles, _ = self._profile()
        self._decide_types(profiles)
        self._doubt_spaces(profiles)
        commas = [t.column.name for t in self._types.values() if t.style and t.style.decimal == ","]
        if commas and not self.reading.decimal:
            self.notes.append(f"read ',' as the decimal mark in {listed(commas, 5)}")

    def _decide_types(self, profiles: list[CellProfile]) -> None:
        as_text, decimal = Patterns("--text", self.reading.text), self.reading.decimal
        used = {
            index: profile
            for index, profile in enumerate(profiles)
            if (self._header.cells[index] or profile.values or profile.missing_word) and not self._skips(profile.name)
        }
        self.kept_as_text = {(profile.name,) for profile in used.values() if as_text(profile.name)}
        as_text.check_used()
        # Where numbers go without quotes, a column that has them all the way is text.
        has_bare_numbers = any(p.bare == p.number_like == p.values > 0 for p in profiles)
        quoted = {index for index, p in used.items() if has_bare_numbers and p.quoted_freely and not p.bare}
        others = [p for index, p in used.items() if index not in quoted and (p.name,) not in self.kept_as_text]
        habits = NumberHabits(others, self._separator, decimal)
        orders = {min(p.dates.orders) for p in used.values() if p.dates.orders in ({"dmy"}, {"mdy"})}
        empty_text = not self._quotes_names and any(profile.bare for profile in profiles)
        for index, profile in used.items():
            text = Spec((name := profile.name,), "text")
            if text.path in self.kept_as_text or (index in quoted and not self._quotes_names):
                cell_type = CellType(text)
            elif order := profile.dates.order(name, self.reading.dates, orders):
                cell_type = CellType(text, note=f"column {name!r} holds dates, which become ISO's", dates=order)
            elif index in quoted and profile.values:
                cell_type = CellType(text, bare_gaps=True)
            else:
                cell_type = decide(profile, habits)
            if cell_type.style and not decimal and (place := profile.like_versions()):
                self.doubts[text.path] = (
                    f"column {name!r}: {place}, which loses its last zero as a number; pass --text {name!r} if the "
                    "column holds versions, or --decimal . if it holds numbers"
                )
            self._add_column(index, replace(cell_type, empty_text=empty_text))

    def _doubt_spaces(self, profiles: list[CellProfile]) -> None:
        """Spaces are layout if names or numbers have them too. Otherwise " the" beside "the" may be another token."""
        spaced = {index: profiles[index] for index in self._types if profiles[index].after_a_space}
        if self._pads_names or any(self._types[index].column.dtype != "text" for index in spaced):
            return
        spaced = {index: profile for index, profile in spaced.items() if (profile.name,) not in self.kept_as_text}
        for row in self._rows() if spaced else ():
            for index, profile in spaced.items():
                if type(cell := row.cells[index]) is str and cell in profile.after_a_space:
                    self.doubts[profile.name,] = (
                        f"column {profile.name!r}: line {row.line} has {shown(cell)}, and another has it after a "
                        f"space; pass --text {profile.name!r} if spaces are data, or else remove them from the file"
                    )
                    return

    def _add_column(self, index: int, cell_type: CellType) -> None:
        self._types[index] = cell_type
        self.columns.append(cell_type.column)
        if cell_type.non_number:
            self.non_numbers[cell_type.column.path] = cell_type.non_number
        if cell_type.note:
            self.notes.append(cell_type.note)

    def _names(self) -> list[str]:
        line, cells, _ = self._header
        names = [re.sub(GUARDED_CELL, r"\1", cell.strip() if self._quotes_names else str(cell)) for cell in cells]
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes it
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise InvalidInput(f"line {line} names {count} columns {shown(name)}; rename all but one")
        numbered = distinct((f"column_{number}" for number in range(1, len(names) + 1)), names)
        return [name or fallback for name, fallback in zip(names, numbered, strict=True)]

    def _profile(self) -> tuple[list[CellProfile], Row | None]:
        profiles = [CellProfile(name, self._separator) for name in self._names()]
        self.rows, last = 0, None
        for rows in self._batches():
            lines = np.array([row.line for row in rows])
            for profile, cells in zip(profiles, _by_column(rows), strict=True):
                profile.add(Cells(cells), lines)
            self.rows, last = self.rows + len(rows), rows[-1]
        return profiles, last

    def _is_totals_row(self, last: Row) -> bool:
        """Only a row that says so, and that could be worked out again from the others, is left out."""
        label = next(filter(None, (_TOTAL.fullmatch(cell.strip()) for cell in last.cells)), None)
        if self.rows < 3 or not label:
            return False
        sums: Array = np.zeros((len(last.cells), 2))
        for row in islice(self._rows(), self.rows - 1):
            sums += list(map(_rough_numbers, row.cells))
        filled = [n for n, cell in enumerate(last.cells) if cell.strip(" -") and cell.strip() != label[0]]
        totals = np.array(list(map(_rough_numbers, last.cells)))
        adds_up = np.isclose(totals, sums, rtol=1e-4, atol=0) & (totals != 0)
        is_zero = np.array([cell.strip("0.,") == "" for cell in last.cells]) & ~sums.any(axis=1)
        fits = (adds_up.any(axis=1) | is_zero)[filled]
        if not adds_up.any() or (label["could_be_data"] and not fits.all()):
            return False
        if label["could_be_data"] or not fits.all():
            raise InvalidInput(
                f"line {last.line} has {shown(label[0])} beside the sum of the rows above, so it may hold totals; "
                "remove the line if it does, or pass --keep-totals if it is data"
            )
        return True

    def _rows(self) -> Iterator[Row]:
        names = self._header.cells
        width = len(names)
        named = max(index for index, name in enumerate(names, 1) if name)
        for row in self._body():
            cells = row.cells
            if self._skips_layout and width > 1 and is_rule(cells):
                self._layout_lines.setdefault(_RULES, row.line)
                continue
            if not any(cells):
                if self._quotes_names and width > 1:
                    continue
                if Quoted not in map(type, cells[1:]):
                    cells[:] = [""] * width  # which is how a row of gaps is told from an empty line
            if len(cells) != width:
                if len(cells) < named or any(map(str.strip, cells[width:])):
                    raise self._wrong_width(row, named)
                cells[:] = (cells + [""] * width)[:width]
            if self._skips_layout and cells == names and width > 1:
                self._layout_lines.setdefault(_HEADERS, row.line)
            elif row.line != self._totals_line:
                yield row

    def _wrong_width(self, row: Row, width: int) -> InvalidInput:
        separator = self._separator
        fix = "complete the line or remove it"
        if len(row.cells) > width:
            fix = f"quote cells that contain {separator!r}, name every column, or pass --separator"
        return InvalidInput(
            f"line {row.line} has {len(row.cells)} cell{'s' * (len(row.cells) > 1)} but the header on line "
            f"{self._header.line} has {width}: {shown(separator.join(row.cells))}; {fix}"
        )

    def _batches(self) -> Iterator[list[Row]]:
        most_rows = min(self._rows_per_chunk(), 32_768)
        # Each batch costs some time for every column, so wide files get larger ones.
        most_bytes = TEXT_BATCH_BYTES * (1 if len(self._header.cells) < 200 else 4)
        batch, held = [], 0
        for row in self._rows():
            batch.append(row)
            held += row.size
            if held >= most_bytes or len(batch) >= most_rows:
                yield batch
                batch, held = [], 0
        if batch:
            yield batch

    def _read(self) -> Iterator[Chunk]:
        for rows in self._batches():
            chunk = Chunk({})
            for index, cells in enumerate(_by_column(rows)):
                if cell_type := self._types.get(index):
                    if (path := cell_type.column.path) in self.kept_as_text and not self._pads_names:
                        cells = tuple(getattr(cell, "written", cell) for cell in cells)
                    values, present = cell_type.convert(part := Cells(cells))
                    chunk.put(path, values, present)
                    if cell_type.note and not present.all():  # a column with such words has a note
                        chunk.words[path] = np.where(present, "", part.texts.to_numpy(zero_copy_only=False))
                    if path in self.wanted_as_written and (written := cell_type.as_written(part, values)) is not None:
                        chunk.written[path] = written
            yield chunk

    def locate(self, row: int) -> str:
        return f"line {next(islice(self._rows(), row, None)).line}"


def _by_column(rows: list[Row]) -> Iterator[tuple[Any, ...]]:
    return zip(*(row.cells for row in rows), strict=True)


def _rough_numbers(cell: str) -> tuple[float, float]:
    """What the cell is with a decimal point and with a decimal comma, or 0."""
    text = "".join(cell.replace("\u2212", "-").replace("'", "").split())
    return _number(text.replace(",", "")), _number(text.replace(".", "").replace(",", "."))


def _number(text: str) -> float:
    try:
        return value if math.isfinite(value := float(text)) else 0.0
    except ValueError:
        return 0.0
