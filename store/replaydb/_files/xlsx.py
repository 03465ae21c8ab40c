"""Reads one sheet of a workbook through calamine, as the table of text that its user sees."""

import datetime
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

from replaydb._core.errors import InvalidInput
from replaydb._core.extras import needs_extra
from replaydb._files.chunk import listed, loose
from replaydb._files.csv.reader import CsvSource
from replaydb._files.csv.rows import SAMPLE_ROWS, Quoted, Row, find_header, is_filler

with needs_extra("xlsx", "python_calamine", user="Reading a workbook"):
    from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported

_MAX_UNPACKED_BYTES = 2**30  # the library holds a whole sheet in memory


class WorkbookSource(CsvSource):
    _damage = (CalamineError, zipfile.BadZipFile, OverflowError, ValueError)

    def _open(self) -> None:
        if zipfile.is_zipfile(self.path):
            with zipfile.ZipFile(self.path) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                    raise InvalidInput("unpacked, it is larger than the limit of 1 GiB; save the sheet as CSV")
        with self.path.open("rb") as file:
            self._sheet = self._chosen(CalamineWorkbook.from_filelike(file))
        self._separator, first = ",", self.reading.header_line
        sample = list(islice((row for row in self._sheet_rows() if row.line >= (first or 1)), SAMPLE_ROWS))
        self._header = find_header(sample, first, self.notes)

    def _chosen(self, workbook: Any) -> Any:
        names, wanted = workbook.sheet_names, self.reading.sheet
        if wanted is not None:
            names = [wanted] if wanted in names else [name for name in names if loose(name) == loose(wanted)]
            if len(names) != 1:
                raise InvalidInput(f"it has no sheet {wanted!r}; its sheets are {listed(workbook.sheet_names)}")
        filled = [sheet for name in names if (sheet := _sheet(workbook, name)).start]
        if not filled:
            raise InvalidInput("the sheet is empty")
        remarks = [s.name for s in filled if s.width == 1 and all(isinstance(row[0], str) for row in s.iter_rows())]
        if len(remarks) == len(filled) - 1 > 0:
            filled = [sheet for sheet in filled if sheet.name not in remarks]
            self.notes.append(f"read the sheet {filled[0].name!r}; there is no table in {listed(remarks, 5)}")
        if len(filled) > 1:
            raise InvalidInput(f"it has several sheets, {listed(s.name for s in filled)}; choose one with --sheet")
        return filled[0]

    def _sheet_rows(self) -> Iterator[Row]:
        """A cell that is merged down several rows belongs to each of them."""
        merged = _merged_downwards(self._sheet)
        carried: dict[int, tuple[int, str]] = {}  # by column, the last row and the cell
        for number, values in enumerate(self._sheet.iter_rows()):
            cells = list(map(_cell, values))
            for column in range(len(cells)) if merged else ():
                if last := merged.get((number, column + self._sheet.start[1])):
                    carried[column] = last, cells[column]
                elif column in carried and number <= carried[column][0]:
                    cells[column] = carried[column][1]
            if not is_filler(cells):
                yield Row(number + 1, cells, sum(map(len, cells)))

    def _body(self) -> Iterator[Row]:
        return (row for row in self._sheet_rows() if row.line > self._header.line)


def _sheet(workbook: Any, name: str) -> Any:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:  # in ods
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _merged_downwards(sheet: Any) -> dict[tuple[int, int], int]:
    """By each such cell's row and column, its last row."""
    try:
        return {first: last[0] for first, last in sheet.merged_cell_ranges if first[1] == last[1]}
    except MergedCellsNotSupported:
        return {}


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return Quoted(value) if value.strip() else ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # a workbook has only floats
    if isinstance(value, datetime.timedelta):
        return repr(value.total_seconds())
    return str(value)
