"""What lets a client serve rows that it fetched ahead without asking each time whether they still stand."""

import os
import time
from typing import Literal

from replaydb._protocol import PROMISE_SECONDS

_Subject = tuple[str, Literal["edits", "rows"]]


class Promises:
    """A reader is promised that no edit will be acknowledged for a moment, and an editor's reply waits that out.

    Each side measures the moment by its own clock, the reader from before it asked. So it holds across hosts.
    """

    def __init__(self) -> None:
        self._first_stamp = int.from_bytes(os.urandom(6))  # so that another owner's stamps differ
        self._stamps: dict[_Subject, int] = {}
        self._ends: dict[_Subject, float] = {}
        self._replies_from = 0.0

    def give(self, name: str) -> int:
        """Returns a stamp of the collection's edits. It needs the lock."""
        return self._stamp((name, "edits"), promised=True)

    def of_rows(self, name: str, *, promised: bool) -> int:
        """Like `give`, for every change to the rows, so also for adds and evictions."""
        return self._stamp((name, "rows"), promised=promised)

    def _stamp(self, subject: _Subject, *, promised: bool) -> int:
        if promised:
            self._ends[subject] = time.monotonic() + PROMISE_SECONDS
        return self._stamps.setdefault(subject, self._first_stamp)

    def edited(self, name: str) -> None:
        """Rows of the collection have been updated or deleted. It needs the lock."""
        self._break((name, "edits"))

    def changed(self, name: str) -> None:
        """The collection's rows have changed in any way. It needs the lock."""
        self._break((name, "rows"))

    def _break(self, subject: _Subject) -> None:
        if subject in self._stamps:
            self._stamps[subject] += 1
            self._replies_from = max(self._replies_from, self._ends.get(subject, 0))

    def wait_out(self) -> None:
        """Before any reply, and without the lock."""
        if self._replies_from and (left := self._replies_from - time.monotonic()) > 0:
            time.sleep(left)
