"""When the committer's own thread works."""

import logging
import threading
import time
from collections.abc import Callable

from replaydb._core.errors import Error

TABLES_DELAY = 0.2  # seconds from a change to the start of the transaction that writes it to the tables
_SYNCED_FACTOR = 2.5  # while the log is being synced it is longer, since each transaction slows the commits beside it


class Pace:
    """While changes keep coming the thread polls, since waking it would slow each one."""

    def __init__(self, step: Callable[[], None]) -> None:
        """`step` does whatever is due, or calls `wait`."""
        self.is_idle = self.is_stopping = False
        self._step, self._wake = step, threading.Event()
        self._behind_since: float | None = None
        self._last_change = 0.0
        self._thread = threading.Thread(target=self._run, name="replaydb-committer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def changed(self) -> None:
        if self._behind_since is None:
            self._behind_since = self._last_change = time.monotonic()
            if self.is_idle:
                self.wake()

    def caught_up(self) -> None:
        self._behind_since = None

    def due_in(self, *, is_syncing: bool) -> float | None:
        """The seconds until the tables should be written, if they lack anything."""
        since, period = self._behind_since, TABLES_DELAY * (_SYNCED_FACTOR if is_syncing else 1)
        return None if since is None else since + period - time.monotonic()

    def wake(self) -> None:
        self._wake.set()

    def wait(self, seconds: float | None = None) -> None:
        if not self.is_stopping:
            self._wake.wait(seconds or (1.0 if self.is_idle else TABLES_DELAY))

    def stop(self) -> None:
        self.is_stopping = True
        self.wake()
        self._thread.join(120)

    def _run(self) -> None:
        while not self.is_stopping:
            self._wake.clear()
            self.is_idle = time.monotonic() - self._last_change > 1
            try:
                self._step()
            except Exception as error:  # a failed commit is kept in `fault`, which every reply carries
                if not isinstance(error, Error | MemoryError):
                    logging.getLogger("replaydb").exception("The committer failed unexpectedly; trying again")
                time.sleep(TABLES_DELAY)
