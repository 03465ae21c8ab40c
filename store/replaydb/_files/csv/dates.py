"""Dates as people write them, which are stored as ISO 8601 text so that they sort and compare."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date

from replaydb._core.errors import InvalidInput
from replaydb._files.chunk import shown

ORDERS = ("dmy", "mdy", "ymd")

_MONTHS = "january february march april may june july august september october november december".split()
_MONTH_NUMBERS = {name[:length]: n for n, name in enumerate(_MONTHS, 1) for length in (3, 4, None)}
_TIME = r"(?:(?:,? +|T)(\d\d?):(\d\d)(:\d\d(?:[.,]\d+)?)? ?([ap]m)?( ?(?:Z|UTC|[-+]\d\d:?\d\d))?)?"
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:[-+:.\dZ]+)?", re.ASCII)
_NUMBERS = re.compile(rf"(\d{{1,4}})([-./]) ?(\d\d?)\2 ?(\d{{1,4}}){_TIME}", re.ASCII | re.IGNORECASE)
_WORDS = re.compile(
    rf"(\d\d?|[a-z]{{3,9}})(?:st|nd|rd|th)?\.?([- ])(\d\d?|[a-z]{{3,9}})(?:st|nd|rd|th)?[.,]?\2(\d{{4}}|\d\d){_TIME}",
    re.ASCII | re.IGNORECASE,
)


def readings(cell: str) -> dict[str, str]:
    """The cell in ISO's form, for each order of day, month and year in which it is a date."""
    if _ISO.fullmatch(cell):
        return dict.fromkeys(ORDERS, cell)
    if not (match := _NUMBERS.fullmatch(cell) or _WORDS.fullmatch(cell)):
        return {}
    first, mark, second, third, *time = match.groups()
    if match.re is _WORDS:
        day, month = (first, second) if first.isdigit() else (second, first)
        parts = dict.fromkeys(ORDERS, (third, str(_MONTH_NUMBERS.get(month.lower(), 0)), day))
    elif len(first) == 4:
        parts = dict.fromkeys(ORDERS, (first, second, third))
    elif len(third) == 4 or mark == "/" or len(first) == len(second) == len(third) == 2:  # 1.2.10 is a version
        parts = {"dmy": (third, second, first), "mdy": (third, first, second), "ymd": (first, second, third)}
    else:
        return {}
    found = {}
    for order, (year, month, day) in parts.items():
        with suppress(ValueError):
            if number := _year(year):
                found[order] = date(number, int(month), int(day)).isoformat() + _time(*time)
    return found


def _year(digits: str) -> int | None:
    number = int(digits)
    if len(digits) == 2:
        return number + (2000 if number < 69 else 1900)  # as POSIX has it
    return number if len(digits) == 4 and 1900 <= number < 2200 else None  # others are sizes, such as 1024-8-4


def _time(hour: str | None, minute: str, seconds: str | None, half: str | None, zone: str | None) -> str:
    if hour is None:
        return ""
    hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    return f" {hours:02}:{minute}{(seconds or ':00').replace(',', '.')}{(zone or '').strip().replace('UTC', 'Z')}"


class DateProfile:
    """The orders in which all of a column's cells are dates."""

    def __init__(self) -> None:
        self.orders = set(ORDERS)
        self.rewritten = False  # whether any cell is not in ISO's form already
        self._two_ways: str | None = None  # the first cell whose day and month could be each other's
        self._short_year: str | None = None

    def add(self, cells: Iterable[str], lines: Iterable[int]) -> None:
        for cell, line in zip(cells, lines, strict=True):
            found = readings(cell)
            self.orders &= found.keys()
            if not self.orders:
                return
            if cell in found.values():
                continue
            self.rewritten, place = True, f"line {line} has {shown(cell)}"
            if found.get("dmy") != found.get("mdy") and not re.match(r"\d+\.", cell):  # points put the day first
                self._two_ways = self._two_ways or place
            if not re.search(r"\d{4}|[a-z]{3}", cell.partition(":")[0], re.IGNORECASE):
                self._short_year = self._short_year or place

    def order(self, name: str, given: str | None, others: set[str]) -> str | None:
        """None unless there are dates to rewrite. `others` has the orders that the file's other columns prove."""
        if not self.rewritten or not self.orders:
            return None
        if given in self.orders:
            return given
        orders = self.orders - {"ymd"}
        if self._short_year and not orders:
            return None  # more likely shares, such as 80/10/10
        if len(orders) > 1 and not self._two_ways:
            orders = {"dmy"}
        elif len(orders) > 1 and len(others) == 1:
            orders = others
        if len(orders) > 1 or self._short_year:
            raise InvalidInput(
                f"column {name!r}: {self._short_year or self._two_ways}, which could be more than one date; pass "
                f"{' or '.join(f'--dates {order}' for order in sorted(self.orders))}, or --text {name!r} to keep it"
            )
        return min(orders)
