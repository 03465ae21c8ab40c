"""Decides what a column of text cells holds, from every cell, and converts it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replaydb._core.arrays import Array
from replaydb._core.rows.fields import Spec
from replaydb._errors import InvalidInput
from replaydb._files.chunk import shown
from replaydb._files.formatting import GUARDED_CELL
from replaydb._files.json.types import MISSING_WORDS, IntegerRange, ValueProfile, fill

_SPACES = "\u00a0\u202f\u2009'\u2019"  # thousands marks that no list of numbers would use


@dataclass(frozen=True, slots=True)
class NumberStyle:
    decimal: str
    grouped: bool = False

    @property
    def thousands(self) -> str:
        return f"[{',' if self.decimal == '.' else '.'} {_SPACES}]"

    @property
    def pattern(self) -> str:
        """Leading zeros make a code, not a number. So does an exponent past a float's, as in a hash."""
        whole = r"0|[1-9]\d*"
        if self.grouped:
            whole += rf"|[1-9]\d{{0,2}}({self.thousands}\d{{3}}){{1,4}}"
        digits = rf"({whole})([{self.decimal}]\d*)?|[{self.decimal}]\d+"
        exponent = r"e(-\d{1,3}|\+?([0-2]?\d?\d|30[0-8]))"
        return rf"(?i)^[-+\x{{2212}}]?(({digits})({exponent})?|nan|inf|infinity)$"


POINT, COMMA = NumberStyle("."), NumberStyle(",")
GROUPED_POINT, GROUPED_COMMA = NumberStyle(".", True), NumberStyle(",", True)
_STYLES = POINT, COMMA, GROUPED_POINT, GROUPED_COMMA
_INTEGER = r"^-?(0|[1-9]\d{0,14})$"
_LONG_INTEGER = r"^[-+\x{2212}]?[1-9]\d{15,}$"
_LONGEST_NUMBER = 300  # characters; more digits would overflow a float
_SURELY_GROUPED = rf"\d(,\d{{3}}\.|[. ]\d{{3}},|[{_SPACES}])\d"
_NUMBER_LIKE = r"^[-+\x{2212}(]?[$€£¥]?[\d\x{ff10}-\x{ff19}]+([.,][\d\x{ff10}-\x{ff19}]+)*([eE][-+]?\d+)?[-%)]?$"


def trimmed(cells: Sequence[str]) -> Any:
    return pc.utf8_trim_whitespace(pa.array(cells, pa.string()))


def _flags(booleans: Any) -> Array:
    return np.asarray(booleans.to_numpy(zero_copy_only=False))


def _matches(cells: Any, pattern: str) -> Array:
    return _flags(pc.match_substring_regex(cells, pattern))


def _has_value(cells: Any) -> Array:
    return ~_flags(pc.is_in(pc.ascii_lower(cells), pa.array(sorted(MISSING_WORDS))))


class CellProfile:
    """What one column's cells could all be."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.values = 0
        self.number_like = 0
        self.missing_word: str | None = None
        # For each style that the column is not in, how far it held and the cell that ended it.
        self.misfits: dict[NumberStyle, tuple[int, str]] = {}
        self.fractional: set[str] = set()
        self.surely_grouped = False
        self.booleans = True
        self.integers = IntegerRange()
        self.arrays: ValueProfile | None = ValueProfile((name,))

    def fits(self, style: NumberStyle) -> bool:
        return style not in self.misfits

    def add(self, cells: Any, lines: Array) -> None:
        has_value = _has_value(cells)
        if not has_value.all():
            words = np.flatnonzero(~has_value & (_flags(pc.binary_length(cells)) > 0))
            if len(words) and self.missing_word is None:
                self.missing_word = f"line {lines[words[0]]} has {shown(cells[words[0]].as_py())}"
            cells, lines = cells.filter(has_value), lines[has_value]
        if not len(cells):
            return
        self.values += len(cells)
        self.booleans = self.booleans and bool(_matches(cells, "(?i)^(true|false)$").all())
        self._add_arrays(cells, lines)
        if _matches(cells, r"^[-\x{2212}]0*[1-9]").any():
            self.integers.low = min(self.integers.low, -1)
        if _matches(cells, _INTEGER).all():
            self.number_like += len(cells)
            return
        self.number_like += int(_matches(cells, _NUMBER_LIKE).sum())
        short = _flags(pc.binary_length(cells)) <= _LONGEST_NUMBER
        for style in filter(self.fits, _STYLES):
            if style.grouped and self.fits(NumberStyle(style.decimal)):
                continue  # grouping is optional, so what fits without it fits with it
            fitting = _matches(cells, style.pattern) & short
            if not fitting.all():
                first = int(fitting.argmin())
                self.misfits[style] = lines[first], f"line {lines[first]} has {shown(cells[first].as_py())}"
        if len(self.misfits) < len(_STYLES):
            self._add_numbers(cells, lines)

    def _add_numbers(self, cells: Any, lines: Array) -> None:
        for mark in {".", ","} - self.fractional:
            if _matches(cells, f"[{mark}a-zA-Z]").any():
                self.fractional.add(mark)
        if not (self.fits(POINT) or self.fits(COMMA) or self.surely_grouped):
            self.surely_grouped = bool(_matches(cells, _SURELY_GROUPED).any())
        long = _matches(cells, _LONG_INTEGER)
        for text, line in zip(cells.filter(long).to_pylist(), lines[long], strict=True):
            self.integers.add(int(text.replace("\u2212", "-")), f"line {line}")

    def _add_arrays(self, cells: Any, lines: Array) -> None:
        if self.arrays is None or not _matches(cells, r"^\[").all():
            self.arrays = None
            return
        try:
            for text, line in zip(cells.to_pylist(), lines, strict=True):
                self.arrays.add(json.loads(text), f"line {line}")
        except (ValueError, RecursionError):
            self.arrays = None


@dataclass(frozen=True, slots=True)
class CellType:
    column: Spec
    style: NumberStyle | None = None
    non_number: str | None = None
    note: str | None = None

    def convert(self, cells: Any) -> tuple[Array, Array]:
        """The column's array and presence flags."""
        if self.column.dtype == "text":
            texts = pc.replace_substring_regex(cells, GUARDED_CELL, r"\1")
            return texts.to_numpy(zero_copy_only=False), _flags(pc.binary_length(cells)) > 0
        present = _has_value(cells)
        if self.column.shape:
            texts = zip(cells.to_pylist(), present, strict=True)
            return fill(self.column, [json.loads(text) if has else None for text, has in texts])
        values = np.zeros(len(cells), self.column.dtype)
        cells = cells.filter(present)
        if self.style is None:
            values[present] = _matches(cells, "^[tT]")
            return values, present
        if self.style.grouped:
            cells = pc.replace_substring_regex(cells, self.style.thousands, "")
        if self.style.decimal == ",":
            cells = pc.replace_substring(cells, ",", ".")
        cells = pc.ascii_ltrim(pc.replace_substring(cells, "\u2212", "-"), "+")
        if self.column.dtype == "uint64":
            cells = pc.ascii_ltrim(cells, "-")  # only -0 can be here
        values[present] = cells.cast(self.column.dtype).to_numpy()
        return values, present


class NumberHabits:
    """How the file as a whole writes numbers, which settles a column such as 1.234 or 1,234."""

    def __init__(self, profiles: Sequence[CellProfile], separator: str, decimal: str | None) -> None:
        self._separator = separator
        self._given = decimal
        self._marks: set[str] = set()
        self._groups = False
        for profile in profiles:
            fitting = [style for style in (GROUPED_POINT, GROUPED_COMMA) if profile.fits(style)]
            self._groups |= bool(fitting) and profile.surely_grouped
            if len(fitting) == 1 and fitting[0].decimal in profile.fractional:
                self._marks.add(fitting[0].decimal)
        if separator != ";" and "." in self._marks:
            self._marks = {"."}  # beside decimal points, "3,5" is a pair of numbers

    def style_of(self, profile: CellProfile) -> NumberStyle | None:
        if profile.fits(POINT) and profile.fits(COMMA):
            return POINT
        if self._given:
            return next(filter(profile.fits, [NumberStyle(self._given), NumberStyle(self._given, True)]), None)
        for plain, rival in (POINT, GROUPED_COMMA), (COMMA, GROUPED_POINT):
            if not profile.fits(plain):
                continue
            if not profile.fits(rival):
                return plain if plain.decimal in self._marks else None
            if self._marks == {rival.decimal} and self._groups:
                return rival
            if self._marks == {plain.decimal} or (plain == POINT and not self._marks and self._separator != ";"):
                return plain
            if plain == COMMA and self._marks == {"."}:
                return None  # "64,128" may be a list, so it stays as written
            raise InvalidInput(
                f"column {profile.name!r}: {profile.misfits[NumberStyle(rival.decimal)][1]}, where "
                f"{plain.decimal!r} could mark decimals or thousands; pass --decimal . or --decimal ,"
            )
        grouped = [style for style in (GROUPED_POINT, GROUPED_COMMA) if profile.fits(style)]
        return grouped[0] if grouped and self._groups else None


def decide(profile: CellProfile, habits: NumberHabits) -> CellType:
    path, name = (profile.name,), repr(profile.name)
    absent = profile.missing_word and f"column {name}: {profile.missing_word}, read as no value"
    if not profile.values:
        dtype = "text" if profile.missing_word else "float64"
        return CellType(Spec(path, dtype), POINT, profile.missing_word)
    style = habits.style_of(profile)
    if style and (number := profile.integers.dtype(style.decimal in profile.fractional)):
        return CellType(Spec(path, number), style, note=absent)
    if style:
        reason = profile.integers.beyond_float
    elif profile.fits(GROUPED_POINT) or profile.fits(GROUPED_COMMA):
        reason = (profile.misfits.get(POINT) or profile.misfits[COMMA])[1]
        reason += " (--decimal . or --decimal , says how to read it)"
    else:
        reason = max(profile.misfits.values())[1]
    if profile.booleans:
        return CellType(Spec(path, "bool"), None, reason, absent)
    if profile.arrays and (column := profile.arrays.column()):
        return CellType(column, None, reason, absent)
    surprising = 2 * profile.number_like >= profile.values
    return CellType(Spec(path, "text"), None, reason, f"column {name} is text: {reason}" if surprising else None)
