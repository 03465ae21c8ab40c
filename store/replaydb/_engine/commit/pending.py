"""What one commit will write."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

import sqlalchemy as sa

from replaydb._engine.storage.cursor import Cursor, name_of


def now() -> int:
    return time.time_ns() // 1000


class Deferred(Protocol):
    """Holds changes back, so that many small ones become one statement."""

    def drain(self, changes: "Changes") -> None: ...


class Changes:
    """Filled under the engine's lock, and written outside it."""

    def __init__(self, generation: int) -> None:
        self.generation = generation
        self.since: float | None = None  # when the first change came
        self.nbytes = 0
        self.freed_bytes = 0  # what the file no longer needs once this is committed
        self.deferred: dict[Deferred, None] = {}
        self.steps: list[Callable[[Cursor], object]] = []
        self.last_steps: list[Callable[[Cursor], object]] = []  # these need the commit's new rows
        self.on_commit: list[Callable[[], None]] = []
        self.uncertain = False  # an earlier try failed in a way that may have left it committed
        self._added: dict[sa.Table, dict[Any, tuple[Any, ...]]] = defaultdict(dict)
        self._removed: dict[sa.Table, set[Any]] = defaultdict(set)

    def add(self, table: sa.Table, *row: Any) -> None:
        """Insert a row whose key, the first value, is new."""
        self._added[table][row[0]] = row
        self.nbytes += 64 + sum(len(value) for value in row if isinstance(value, str | bytes))

    def put(self, table: sa.Table, *row: Any) -> None:
        before = self.nbytes
        self._removed[table].add(row[0])
        self.add(table, *row)
        self.freed_bytes += self.nbytes - before

    def remove(self, table: sa.Table, key: Any) -> None:
        self._added[table].pop(key, None)
        self._removed[table].add(key)

    def seal(self) -> None:
        while self.deferred:
            deferred, self.deferred = self.deferred, {}
            for source in deferred:
                source.drain(self)

    def write(self, cursor: Cursor) -> None:
        for step in self.steps + self.last_steps:
            step(cursor)
        for table in self._added.keys() | self._removed.keys():
            rows = self._added[table]
            if keys := self._removed[table] | (rows.keys() if self.uncertain else set()):
                cursor.delete(name_of(table), table.columns.keys()[0], list(keys))
            if rows:
                columns = map(list, zip(*rows.values(), strict=True))
                cursor.insert(name_of(table), dict(zip(table.columns.keys(), columns, strict=True)))
