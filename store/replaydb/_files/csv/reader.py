"""Reads CSV and TSV in two passes: one to decide the types, one to convert."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._core.arrays import Array
from replaydb._errors import InvalidInput
from replaydb._files.chunk import Chunk, distinct, listed, shown
from replaydb._files.csv.rows import Row, find_layout, read_rows
from replaydb._files.csv.types import CellProfile, CellType, NumberHabits, decide, trimmed
from replaydb._files.encoding import detect_encoding
from replaydb._files.formatting import GUARDED_CELL
from replaydb._files.limits import TEXT_BATCH_BYTES
from replaydb._files.source import Source

_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt", re.IGNORECASE)


class CsvSource(Source):
    def __init__(
        self,
        path: Path,
        format: str,
        separator: str | None,
        decimal: str | None,
        encoding: str | None,
        header_line: int | None,
        keep_totals: bool,
    ) -> None:
        separator = "\t" if separator in ("tab", "\\t") else separator
        if separator is not None and (len(separator) != 1 or separator in '"\r\n\0'):
            raise InvalidInput(f"the separator must be one character or 'tab', not {separator!r}")
        if decimal not in (None, ".", ","):
            raise InvalidInput(f"the decimal mark must be '.' or ',', not {decimal!r}")
        if header_line is not None and header_line < 1:
            raise InvalidInput(f"the header line must be 1 or more, not {header_line!r}")
        self.format = format
        self._options = separator, decimal, encoding, header_line
        self._keep_totals = keep_totals
        self._types: dict[int, CellType] = {}
        self._repeated_header: int | None = None
        self._totals_line: int | None = None
        super().__init__(path)

    def _survey(self) -> None:
        separator, decimal, encoding, header_line = self._options
        self._encoding = detect_encoding(self.path, encoding, self.notes)
        self._layout = find_layout(self.path, self._encoding, separator, header_line, self.notes)
        profiles, last = self._profile()
        if last and not self._keep_totals and self._is_totals_row(last):
            self._totals_line = last.line
            name, label = next(pair for pair in zip(self._names(), last.cells, strict=True) if _is_label(pair[1]))
            self.notes.append(
                f"skipped line {last.line}, which holds totals: column {name!r} has {shown(label.strip())} beside "
                "the sum of the rows above; --keep-totals reads it as a row"
            )
            profiles, _ = self._profile()
        if self._repeated_header:
            self.notes.append(f"skipped repeats of the header, the first on line {self._repeated_header}")
        habits = NumberHabits(profiles, self._layout.separator, decimal)
        for index, profile in enumerate(profiles):
            if self._layout.header.cells[index] or profile.values or profile.missing_word:
                self._add_column(index, decide(profile, habits))
        commas = [t.column.name for t in self._types.values() if t.style and t.style.decimal == ","]
        if commas and not decimal:
            self.notes.append(f"read ',' as the decimal mark in {listed(commas, 5)}; --decimal . turns that off")

    def _add_column(self, index: int, cell_type: CellType) -> None:
        self._types[index] = cell_type
        self.columns.append(cell_type.column)
        if cell_type.non_number:
            self.non_numbers[cell_type.column.path] = cell_type.non_number
        if cell_type.note:
            self.notes.append(cell_type.note)

    def _names(self) -> list[str]:
        line, cells, _ = self._layout.header
        names = [re.sub(GUARDED_CELL, r"\1", cell) for cell in cells]
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes it
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise InvalidInput(f"line {line} names {count} columns {shown(name)}; rename all but one")
        numbered = distinct((f"column_{number}" for number in range(1, len(names) + 1)), names)
        return [name or fallback for name, fallback in zip(names, numbered, strict=True)]

    def _profile(self) -> tuple[list[CellProfile], Row | None]:
        profiles = [CellProfile(name) for name in self._names()]
        self.rows, last = 0, None
        for rows in self._batches():
            lines = np.array([row.line for row in rows])
            for profile, cells in zip(profiles, _by_column(rows), strict=True):
                profile.add(trimmed(cells), lines)
            self.rows, last = self.rows + len(rows), rows[-1]
        return profiles, last

    def _is_totals_row(self, last: Row) -> bool:
        """The label alone could be data, so some cell must also be the sum of those above it."""
        if self.rows < 3 or not any(map(_is_label, last.cells)):
            return False
        sums: Array = np.zeros(len(last.cells))
        for row in islice(self._rows(), self.rows - 1):
            sums += [_rough_number(cell) for cell in row.cells]
        totals = map(_rough_number, last.cells)
        if any(total and math.isclose(total, s, rel_tol=1e-4) for total, s in zip(totals, sums, strict=True)):
            return True
        if _is_label(last.cells[0]):
            self.notes.append(f"line {last.line} may hold totals, but they do not add up, so it is kept as a row")
        return False

    def _rows(self) -> Iterator[Row]:
        header = self._layout.header
        width = len(header.cells)
        named = max(index for index, name in enumerate(header.cells, 1) if name)
        for row in read_rows(self.path, self._encoding, self._layout):
            cells = row.cells
            if len(cells) != width:
                if len(cells) < named or any(map(str.strip, cells[width:])):
                    raise self._wrong_width(row, named)
                cells[:] = (cells + [""] * width)[:width]
            if cells[0].strip() == header.cells[0] and width > 1 and [c.strip() for c in cells] == header.cells:
                self._repeated_header = self._repeated_header or row.line
            elif row.line != self._totals_line:
                yield row

    def _wrong_width(self, row: Row, width: int) -> InvalidInput:
        separator = self._layout.separator
        fix = "complete the line or remove it"
        if len(row.cells) > width:
            fix = f"quote cells that contain {separator!r}, name every column, or pass --separator"
        return InvalidInput(
            f"line {row.line} has {len(row.cells)} cell{'s' * (len(row.cells) > 1)} but the header on line "
            f"{self._layout.header.line} has {width}: {shown(separator.join(row.cells))}; {fix}"
        )

    def _batches(self) -> Iterator[list[Row]]:
        most_rows = min(self._rows_per_chunk(), 32_768)
        # Each batch costs some time for every column, so wide files get larger ones.
        most_bytes = TEXT_BATCH_BYTES * (1 if len(self._layout.header.cells) < 200 else 4)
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
                    path, texts = cell_type.column.path, trimmed(cells)
                    values, present = cell_type.convert(texts)
                    chunk.put(path, values, present)
                    if cell_type.note and not present.all():  # a column with such words has a note
                        chunk.words[path] = np.where(present, "", texts.to_numpy(zero_copy_only=False))
            yield chunk

    def locate(self, row: int) -> str:
        return f"line {next(islice(self._rows(), row, None)).line}"


def _by_column(rows: list[Row]) -> Iterator[tuple[Any, ...]]:
    return zip(*(row.cells for row in rows), strict=True)


def _is_label(cell: str) -> bool:
    return bool(_TOTAL.fullmatch(cell.strip()))


def _rough_number(cell: str) -> float:
    try:
        return float(cell.replace(",", "" if "." in cell else "."))
    except ValueError:
        return 0.0
