"""Users' names and text as they must be written in SQL."""

import functools
import string

_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def view_name(sql_name: str) -> str:
    """A collection's view."""
    return f"main.{quote(sql_name)}"


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@functools.lru_cache(maxsize=2**16)
def fold(name: str) -> str:
    """The name as DuckDB compares it, which ignores the case of ASCII letters even inside quotes."""
    return name.translate(_ASCII_LOWER)


def distinct_name(name: str, taken: set[str]) -> str:
    """The name, or `name_2`, `name_3`... if a name in `taken` differs from it only in case. Adds it there."""
    candidates = (name if n == 1 else f"{name}_{n}" for n in range(1, len(taken) + 2))
    chosen = next(candidate for candidate in candidates if fold(candidate) not in taken)
    taken.add(fold(chosen))
    return chosen
