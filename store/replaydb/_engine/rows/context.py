"""The services that every part of one engine shares."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from replaydb._engine.commit.committer import Committer
from replaydb._engine.rows.cache import CacheFiles, Memory
from replaydb._engine.rows.promises import Promises
from replaydb._engine.rows.sql_order import SqlOrder


@dataclass
class Context:
    committer: Committer
    memory: Memory
    files: CacheFiles
    sql_order: SqlOrder = field(default_factory=SqlOrder)
    rng: np.random.Generator = field(default_factory=np.random.default_rng)
    promises: Promises = field(default_factory=Promises)
    waiters: int = 0
    chores: dict[object, Callable[[], None]] = field(default_factory=dict)  # optional work, for when a reply has gone

    def __post_init__(self) -> None:
        self._progress = threading.Condition(self.committer.lock)

    def wait(self, seconds: float) -> None:
        """Give up the lock until something that might end a wait has happened."""
        self.waiters += 1
        try:
            self._progress.wait(seconds)
        finally:
            self.waiters -= 1

    def announce(self) -> None:
        if self.waiters:
            self._progress.notify_all()


class Stale(Exception):
    """The collection was reloaded while the lock was released, so the request must start again."""
