"""Fields are learned from rows, so a reader that starts before the writers names fields that do not exist yet."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._errors import QueryFailed

T = TypeVar("T")

_ADVICE = (
    "A field can be named once a row has had a value for it, or if it is declared with fields=. "
    "In a search, an action's parameter is params.NAME."
)


def awaits_first_row(collection: LiveBuffer) -> bool:
    return not collection.rows.next_seq and not collection.settings.declared


def run_or_too_early(
    lock: AbstractContextManager[object], run: Callable[[], T], too_early: Callable[[], T | None]
) -> T:
    """Run a user's SQL. If a name in it is unknown, `too_early` may answer instead, and is called under the lock."""
    try:
        return run()
    except QueryFailed as error:
        if not str(error).startswith("Binder Error"):
            raise
    with lock:
        if (answer := too_early()) is not None:
            return answer
    try:
        return run()  # it is a mistake, unless the field has arrived since
    except QueryFailed as error:
        if "Referenced column" in str(error):
            raise QueryFailed(f"{error}\n{_ADVICE}") from None
        raise
