"""Checks of the path and the memory limit that a local address holds."""

import os
from pathlib import Path

from replaydb._core.arguments import brief
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.sizes import Size, parse_size

_LEAST_MEMORY = 16 * 2**20


def memory_bytes(memory_limit: Size) -> int:
    if (limit := parse_size("memory_limit", memory_limit)) < _LEAST_MEMORY:
        raise InvalidInput(f"memory_limit must be at least 16MiB; got {memory_limit!r}.")
    return limit


def resolved(path: str | os.PathLike[str]) -> Path:
    """The file's one true path, so that symlinks and relative paths meet at the same owner."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidType(f"The store's path must be text or a Path; got {brief(path)}.")
    text = os.fsdecode(path)
    if "://" in text:  # not repeated, since an address may hold a secret
        raise InvalidInput(
            "An address is not the path of a file. Give one such as 'run.duckdb', on this host. "
            "Where a served store will do, its address starts with replaydb://."
        )
    if not text or text == ":memory:" or "\0" in text:
        raise InvalidInput(f"{brief(text)} is not the path of a file. Give one such as 'run.duckdb'.")
    real = Path(os.path.realpath(os.path.expanduser(text)))
    try:
        too_long = len(real.name.encode()) > 220 or len(str(real).encode()) > 3800  # its helpers' names are longer
    except UnicodeEncodeError:
        raise InvalidInput(f"DuckDB needs a path that is valid Unicode; got {brief(text)}.") from None
    if too_long or "?" in str(real):
        raise InvalidInput(f"A store's name has at most 220 bytes, its path 3,800, and neither a '?': {brief(text)}.")
    if "\\" in str(real) and os.sep == "/":
        raise InvalidInput(f"DuckDB takes a backslash for a slash, so a store's path cannot have one: {real}")
    return real
