"""Decides what a column of text cells holds, from every cell, and converts it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import shown
from replaydb._files.csv.dates import DateProfile, readings
from replaydb._files.csv.rows import Padded, Quoted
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
_SPACED_CELLS = 10_000
_SURELY_GROUPED = rf"\d(,\d{{3}}\.|[. ]\d{{3}},|[{_SPACES}])\d"
_NUMBER_LIKE = r"^[-+\x{2212}(]?[$€£¥]?[\d\x{ff10}-\x{ff19}]+([.,][\d\x{ff10}-\x{ff19}]+)*([eE][-+]?\d+)?[-%)]?$"


# Thousands that could hardly be a list of sizes, as "64,128" could.
_PLAINLY_THOUSANDS = r"^[-+\x{2212}]?\d,\d|,0\d\d"
_FULL_WIDTH_NUMBER = (
    r"^[-\x{ff0d}]?[\x{ff10}-\x{ff19}][.,\x{ff0c}\x{ff0e}\x{ff10}-\x{ff19}]*$"  # from East Asian keyboards
)
_WORD = r"^[a-zA-Z_][\w-]*$"
# A number among words. A last zero makes a version, such as 3.10, and a long mantissa with a bare exponent a hash.
_LONE_NUMBER = (
    r"^-?((0|[1-9]\d{0,30})([.,](0|\d{0,30}[1-9]))?|\d([.,]\d{1,30})?[eE]([-+]\d\d?|[-+][0-2]\d\d|-3\d\d|\d\d?))$"
)
_is_lone_number = re.compile(_LONE_NUMBER, re.ASCII).fullmatch


def literal(text: str) -> Any:
    """A choice among mixed types, such as "sqrt", 0.5 or True, as it was before it was written."""
    if text in ("True", "False"):
        return text == "True"
    return json.loads(text) if "," not in text and _is_lone_number(text) else text


class Cells:
    """Part of one column."""

    def __init__(self, cells: Sequence[str]) -> None:
        self.texts = self.narrowed = pa.array(cells, pa.string())
        if (wide := _matches(self.texts, _FULL_WIDTH_NUMBER)).any():
            self.narrowed = pc.if_else(wide, pc.utf8_normalize(self.texts, "NFKC"), self.texts)
        self.quoted = np.zeros(len(cells), bool)
        if Quoted in (kinds := set(map(type, cells))):
            self.quoted[:] = [type(cell) is Quoted for cell in cells]
        padded = (cell for cell in cells if isinstance(cell, Padded)) if Padded in kinds else ()
        self.after_a_space = {cell for cell in padded if cell and cell.written.endswith(cell)}


def _flags(booleans: Any) -> Array:
    return np.asarray(booleans.to_numpy(zero_copy_only=False))


def _matches(cells: Any, pattern: str) -> Array:
    return _flags(pc.match_substring_regex(cells, pattern))


def _has_value(cells: Any) -> Array:
    return ~_flags(pc.is_in(pc.ascii_lower(cells), pa.array(sorted(MISSING_WORDS))))


class CellProfile:
    """What one column's cells could all be."""

    def __init__(self, name: str, separator: str) -> None:
        self.name, self._separator = name, separator
        self.bare = 0  # the values that are not in quotes
        self.quoted_freely = False  # whether any cell has quotes that it could have done without
        self.after_a_space: set[str] = set()  # some cells that have spaces only before them, as tokens do
        self.values = 0
        self.number_like = 0
        self.missing_word: str | None = None
        # For each style that the column is not in, how far it held and the cell that ended it.
        self.misfits: dict[NumberStyle, tuple[int, str]] = {}
        self.fractional: set[str] = set()
        self.surely_grouped = False
        self.plainly_thousands = self.plainly_decimal_commas = self.has_whole = False
        self.like_widths = True  # every run of digits is a multiple of 8, as in a list of layers such as 64,128
        self.short_decimals: dict[str, int] | None = {}  # such as 3.10, with their lines, while there is nothing else
        self.choices: set[str] | None = set()  # which kinds of cell there are, while all are words or numbers
        self.dates = DateProfile()
        self.booleans = True
        self.integers = IntegerRange()
        self.arrays: ValueProfile | None = ValueProfile((name,))

    def fits(self, style: NumberStyle) -> bool:
        return style not in self.misfits

    def add(self, part: Cells, lines: Array) -> None:
        cells = part.narrowed
        has_value = _has_value(cells)
        if len(self.after_a_space) < _SPACED_CELLS:
            self.after_a_space |= part.after_a_space
        self.bare += int((has_value & ~part.quoted).sum())
        if part.quoted.any() and not self.quoted_freely:
            self.quoted_freely = bool((part.quoted & ~_flags(pc.match_substring(cells, self._separator))).any())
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
        self._add_choices(cells)
        if self.dates.orders:
            self.dates.add(cells.to_pylist(), lines.tolist())
        if _matches(cells, r"^[-\x{2212}]0*[1-9]").any():
            self.integers.low = min(self.integers.low, -1)
        whole = _matches(cells, _INTEGER)
        self.has_whole |= bool(whole.any())
        if whole.all():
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
        if not self.fits(POINT):
            self.plainly_thousands |= bool(_matches(cells, _PLAINLY_THOUSANDS).any())
            self.plainly_decimal_commas |= bool(_matches(cells, r"^[-+\x{2212}]?0?,\d|,\d+[eE]|,\d{5}").any())
            runs = (run for cell in cells.to_pylist() for run in cell.split(","))
            self.like_widths = self.like_widths and all(run.isdecimal() and not int(run) % 8 for run in runs)
        if self.short_decimals is not None and _matches(cells, r"^\d\d?(\.\d\d?)?$").all():
            self.short_decimals = dict(zip(cells.to_pylist()[::-1], lines[::-1], strict=True)) | self.short_decimals
        else:
            self.short_decimals = None
        long = _matches(cells, _LONG_INTEGER)
        for text, line in zip(cells.filter(long).to_pylist(), lines[long], strict=True):
            self.integers.add(int(text.replace("\u2212", "-")), f"line {line}")

    def like_versions(self) -> str | None:
        """The place of a cell whose last zero may matter: 3.10 beside 3.9, or 1.20 beside 1.2."""
        cells, is_named_so = self.short_decimals or {}, re.search("(?i)version|^python$", self.name)
        for cell, line in cells.items():
            major, _, minor = cell.partition(".")
            if len(minor) == 2 and minor[0] != "0" == minor[1]:
                rivals = [f"{major}.{digit}" for digit in ("123456789" if minor == "10" else minor[0])]
                if is_named_so or not cells.keys().isdisjoint(rivals):
                    return f"line {line} has {shown(cell)}"
        return None

    def _add_choices(self, cells: Any) -> None:
        if self.choices is None:
            return
        numbers, words = _matches(cells, _LONE_NUMBER), _matches(cells, _WORD)
        kinds = {
            "number": numbers, "word": words, "code": words & _matches(cells, r"\d"),
            "fraction": numbers & _matches(cells, "[.,eE]"), ",": numbers & _matches(cells, ","),
        }  # fmt: skip
        found = {kind for kind, rows in kinds.items() if rows.any()}
        self.choices = self.choices | found if (numbers | words).all() else None

    def mixes_words_and_numbers(self, decimal_commas: bool) -> bool:
        """As a setting such as "auto" or 0.1 does. Whole numbers beside "a1" are codes like it."""
        kinds = self.choices or set()
        is_codes = "code" in kinds and "fraction" not in kinds
        return kinds >= {"number", "word"} and not is_codes and ("," not in kinds or decimal_commas)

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
    dates: str | None = None  # the order of their parts
    mixed: bool = False  # text of words and numbers
    empty_text: bool = False  # quotes around nothing are empty text, and not a gap
    bare_gaps: bool = False  # text is in quotes, so a word such as NA without them is a gap

    def as_written(self, part: Cells, values: Array) -> Array | None:
        """Each cell as the Python value that it spells, unless the converted `values` say as much."""
        if self.mixed:
            return objects([None if text == "None" else literal(text.replace(",", ".")) for text in values])
        if self.column.dtype != "float64":
            return None
        if self.column.shape:
            return objects([json.loads(text) if text[:1] == "[" else None for text in part.texts.to_pylist()])
        whole = ~_matches(part.narrowed, f"[{(self.style or POINT).decimal}a-zA-Z]")
        return objects([int(v) if is_whole else v for v, is_whole in zip(values.tolist(), whole, strict=True)])

    def convert(self, part: Cells) -> tuple[Array, Array]:
        """The column's array and presence flags."""
        cells = part.texts
        if self.dates:
            return objects([readings(cell).get(self.dates, "") for cell in cells.to_pylist()]), _has_value(cells)
        if self.column.dtype == "text":
            filled = _flags(pc.binary_length(cells)) > 0
            present = np.where(part.quoted, filled | self.empty_text, _has_value(cells) if self.bare_gaps else filled)
            return pc.replace_substring_regex(cells, GUARDED_CELL, r"\1").to_numpy(zero_copy_only=False), present
        cells = part.narrowed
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
        self._plain_commas = separator != "," or any(profile.plainly_decimal_commas for profile in profiles)
        for profile in profiles:
            fitting = [style for style in (GROUPED_POINT, GROUPED_COMMA) if profile.fits(style)]
            self._groups |= bool(fitting) and profile.surely_grouped
            if len(fitting) == 1 and fitting[0].decimal in profile.fractional:
                self._marks.add(fitting[0].decimal)
        if separator != ";" and "." in self._marks:
            self._marks = {"."}  # beside decimal points, "3,5" is a pair of numbers

    @property
    def decimal_commas(self) -> bool:
        return self._given == "," or (not self._given and "." not in self._marks and self._separator == ";")

    def style_of(self, profile: CellProfile) -> NumberStyle | None:
        if profile.fits(POINT) and profile.fits(COMMA):
            return POINT
        if self._given:
            return next(filter(profile.fits, [NumberStyle(self._given), NumberStyle(self._given, True)]), None)
        if not profile.fits(POINT) and profile.like_widths and not profile.plainly_thousands and self._separator == ",":
            return None
        for plain, rival in (POINT, GROUPED_COMMA), (COMMA, GROUPED_POINT):
            if not profile.fits(plain):
                continue
            if not profile.fits(rival):
                if plain == COMMA and "," in self._marks and not (self._plain_commas or self._groups):
                    raise _in_doubt(profile, POINT, "',' could mark decimals or part a list", "--decimal ,")
                return plain if plain.decimal in self._marks else None
            if self._marks == {rival.decimal} and self._groups:
                return rival
            if self._marks == {plain.decimal} or (plain == POINT and not self._marks and self._separator != ";"):
                return plain
            has_points = self._marks == {"."} or (self._separator == "," and profile.has_whole)
            if plain == COMMA and has_points and profile.plainly_thousands:
                return rival
            doubt = f"{plain.decimal!r} could mark decimals or thousands"
            raise _in_doubt(profile, NumberStyle(rival.decimal), doubt, "--decimal . or --decimal ,")
        grouped = [style for style in (GROUPED_POINT, GROUPED_COMMA) if profile.fits(style)]
        if not grouped or self._groups or (grouped[0] == GROUPED_POINT and profile.plainly_thousands):
            return grouped[0] if grouped else None
        if self._marks == {","} and GROUPED_COMMA in grouped:
            return GROUPED_COMMA
        plain = NumberStyle(grouped[0].decimal)
        raise _in_doubt(profile, plain, "the marks could part thousands or a list", f"--decimal {plain.decimal}")


def _in_doubt(profile: CellProfile, misfit: NumberStyle, doubt: str, options: str) -> InvalidInput:
    return InvalidInput(
        f"column {profile.name!r}: {profile.misfits[misfit][1]}, where {doubt}; "
        f"pass {options} to read numbers, or --text {profile.name!r} to keep it as it is written"
    )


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
    note = f"column {name} is text: {reason}" if surprising else None
    return CellType(
        Spec(path, "text"), None, reason, note, mixed=profile.mixes_words_and_numbers(habits.decimal_commas)
    )
