"""Who may use the database's writer, and who waits for which commit."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_STRAGGLER_SECONDS = 0.002


class WriterLock:
    """One thread at a time leads. Commits are numbered by generation."""

    def __init__(self) -> None:
        self.committed = 0
        self._led = False
        self._changed = threading.Condition(lock := threading.Lock())
        self._arrival = threading.Condition(lock)
        self._waiting: Counter[int] = Counter()
        self._crowd = 0  # how many were waiting when the last commit ended

    @contextmanager
    def leading(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._led)
            self._led = True
        try:
            yield
        finally:
            self.step_down()

    def follow_or_lead(self, generation: int) -> bool:
        """Wait until another has committed the generation, or else become the leader and return True."""
        with self._changed:
            if self.committed < generation:
                self._waiting[generation] += 1
                self._arrival.notify()
            self._changed.wait_for(lambda: self.committed >= generation or not self._led)
            if self.committed >= generation:
                return False
            self._led = True
            # Those whom the last commit served are often about to ask again, and one commit costs less than two.
            while self._waiting[generation] < self._crowd and self._arrival.wait(_STRAGGLER_SECONDS):
                pass
            return True

    def step_down(self) -> None:
        with self._changed:
            self._led = False
            self._changed.notify_all()

    def finish(self, generation: int) -> None:
        with self._changed:
            self.committed, self._crowd = generation, self._waiting.total()
            self._waiting = Counter({later: count for later, count in self._waiting.items() if later > generation})
            self._changed.notify_all()
