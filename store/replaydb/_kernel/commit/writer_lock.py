"""Who may use DuckDB's one writing connection."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from replaydb._kernel.lock import EngineLock


class WriterLock:
    """A lock that a thread stops waiting for once its holder has done that thread's work too."""

    def __init__(self, engine_lock: EngineLock) -> None:
        self._engine_lock = engine_lock
        self._held = False
        self._changed = threading.Condition(threading.Lock())

    @contextmanager
    def held(self, unless: Callable[[], bool] = lambda: False) -> Iterator[bool]:
        """Gives True with the lock, or False without it as soon as `unless` holds."""
        assert not self._engine_lock.is_mine, "the writer is taken before the engine's lock"
        with self._changed:
            self._changed.wait_for(lambda: unless() or not self._held)
            if taken := not self._held and not unless():
                self._held = True
        try:
            yield taken
        finally:
            if taken:
                with self._changed:
                    self._held = False
                    self._changed.notify_all()

    def wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        """Without taking the lock. The condition is tested whenever that is given up, and at each `announce`."""
        with self._changed:
            self._changed.wait_for(condition, seconds)

    def announce(self) -> None:
        """Have those who wait test their conditions again."""
        with self._changed:
            self._changed.notify_all()
