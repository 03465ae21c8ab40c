"""Sizes as people write and read them."""

import re
from fractions import Fraction
from numbers import Real

from replaydb._core.errors import InvalidInput

Size = int | str

_SIZE = re.compile(r"\s*(\d[\d_]{0,24}(?:\.\d{1,12})?)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def parse_size(name: str, size: object) -> int:
    count: Fraction | float = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, binary = match.groups()
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        count = Fraction(number.replace("_", "")) * (1024 if binary else 1000) ** power
    elif isinstance(size, Real) and not isinstance(size, bool):
        count = size  # type: ignore[assignment]
    if not 1 <= count < 2**63:
        raise InvalidInput(
            f"{name} must be a positive number of bytes, or text such as '500MB' or '2GiB'; got {size!r}."
        )
    return int(count)


def format_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} TB"
