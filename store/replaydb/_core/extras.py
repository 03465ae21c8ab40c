"""A clear error when an integration's library is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from replaydb._core.errors import Error


class MissingExtra(Error, ModuleNotFoundError):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str, *modules: str, user: str | None = None) -> Iterator[None]:
    """Around the imports of `modules`. Any other module that is missing is reported as it is."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (missing := (error.name or "").partition(".")[0]) not in modules:
            raise
        message = f"{user or 'replaydb.' + extra} needs {missing}. Install it with: pip install 'replaydb[{extra}]'"
        raise MissingExtra(message, name=missing) from None
