"""Bringing a large set of rows into its cache, in the background."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from replaydb._errors import Error

_PATIENCE = 0.25  # seconds that a reader waits for the cache before it reads the tables instead


class Filler:
    """`step` fills one piece, from an arrival number on, and returns where to go on or None. It needs the lock."""

    def __init__(self, lock: threading.Lock, step: Callable[[int], int | None]) -> None:
        self.running = False
        self._lock, self._step = lock, step
        self._ended = threading.Condition(lock)

    def fill(self) -> None:
        """It needs the lock, and releases it meanwhile. What is left when it returns follows by itself."""
        if not self.running:
            with suppress(RuntimeError):  # no thread can start while the interpreter exits
                threading.Thread(target=self._run, name="replaydb-filler", daemon=True).start()
                self.running = True
        self._ended.wait_for(lambda: not self.running, _PATIENCE)

    def _run(self) -> None:
        with self._lock:
            try:
                seq: int | None = 0
                while seq is not None:
                    seq = self._step(seq)
            except (Error, MemoryError):
                pass  # a reader that fetches for itself meets the same error, and can report it
            except Exception:
                logging.getLogger("replaydb").exception("Could not fill a cache")
            finally:
                self.running = False
                self._ended.notify_all()
