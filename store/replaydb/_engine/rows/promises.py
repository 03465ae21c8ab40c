"""What lets a client serve rows that it fetched ahead without asking each time whether they still stand."""

import os
import time

from replaydb._protocol import PROMISE_SECONDS


class Promises:
    """A reader is promised that no edit will be acknowledged for a moment, and an editor's reply waits that out.

    Each side measures the moment by its own clock, the reader from before it asked. So it holds across hosts.
    """

    def __init__(self) -> None:
        self._first_stamp = int.from_bytes(os.urandom(6))  # so that another owner's stamps differ
        self._stamps: dict[str, int] = {}
        self._ends: dict[str, float] = {}
        self._replies_from = 0.0

    def give(self, name: str) -> int:
        """Returns the collection's stamp. It needs the lock."""
        self._ends[name] = time.monotonic() + PROMISE_SECONDS
        return self._stamps.setdefault(name, self._first_stamp)

    def edited(self, name: str) -> None:
        """Rows of the collection have been updated or deleted. It needs the lock."""
        if name in self._stamps:
            self._stamps[name] += 1
            self._replies_from = max(self._replies_from, self._ends[name])

    def wait_out(self) -> None:
        """Before any reply, and without the lock."""
        if self._replies_from and (left := self._replies_from - time.monotonic()) > 0:
            time.sleep(left)
