"""The commit that is still being filled."""

from typing import Protocol

from replaydb._kernel.commit.changes import Change, Commit, Insert

_CHANGE_BYTES = 300  # what a change takes in memory beside its text and arrays


class Deferred(Protocol):
    """Holds changes back, so that many small ones become one."""

    def drain(self, pending: "Pending") -> None:
        """Add them now. It is called under the engine's lock."""


class Pending:
    """It needs the engine's lock."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.used = False
        self.changes: list[Change] = []
        self.deferred: dict[Deferred, None] = {}
        self.nbytes = 0
        self.freed_bytes = 0

    def add(self, change: Change, nbytes: int = 0) -> None:
        """`nbytes` is the size of its text and arrays, where that may be large."""
        self.changes.append(change)
        self.nbytes += _CHANGE_BYTES + nbytes
        if isinstance(change, Insert) and change.replaces:
            self.freed_bytes += nbytes  # as a guess at the size of the value before it

    def drain(self) -> None:
        for holder in self.deferred:
            holder.drain(self)
        self.deferred = {}

    def seal(self) -> Commit:
        self.drain()
        return Commit(self.number, self.changes, self.nbytes, self.freed_bytes)
