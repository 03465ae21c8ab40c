"""A client's writes, kept from when they are made until they are committed."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from replaydb._core.locks import ClientLock
from replaydb._core.rows.layout import Packed
from replaydb._kernel.protocol import Append, Envelope, Reply, Request, Write


class Staged(NamedTuple):
    """The rows of one add, extend, step or add_episode."""

    name: str
    layout: bytes
    ids: bytes
    records: bytes
    blobs: Sequence[list[bytes]]
    stream: str | None
    priorities: bytes | None


class Numbered(NamedTuple):
    committed: int  # the last write known to be durable
    applied: int  # the last that the engine is known to have
    writes: list[Write]  # from number `committed + 1` on; never changed in place


class Outbox:
    """Any thread may use it, and so may a signal handler that has interrupted any of its methods.

    A handler can run wherever a function is called. So each change is worked out on the side, and then put in place
    with no call between the test that nothing else has changed and the assignment.
    """

    def __init__(self) -> None:
        self.staged: list[Staged | Write] = []  # callers append to it
        self.staged_bytes = 0
        self.numbered = Numbered(0, 0, [])
        self._swapping = ClientLock()

    @property
    def unsent(self) -> bool:
        if self.staged:
            return True
        committed, applied, writes = self.numbered
        return applied < committed + len(writes)

    @property
    def uncommitted(self) -> bool:
        return bool(self.staged or self.numbered.writes)

    def envelope(self, request: Request[Any] | None, again: bool, *, seal: bool) -> Envelope:
        while seal and self.staged:
            seal = not self._try_seal()
        committed, applied, writes = self.numbered
        return Envelope(committed, applied + 1, writes[applied - committed :], request, again)

    def _try_seal(self) -> bool:
        """Give the staged writes their numbers."""
        old = self.numbered
        taken = self.staged[:]
        new, count = Numbered(old.committed, old.applied, old.writes + _joined(taken)), len(taken)
        with self._swapping:
            if self.numbered is old:
                self.numbered, self.staged[:count], self.staged_bytes = new, (), 0
                return True
        return False

    def acknowledge(self, reply: Reply) -> None:
        old = self.numbered
        while reply.applied != old.applied or reply.committed > old.committed:
            committed = max(old.committed, reply.committed)
            new = Numbered(committed, max(committed, reply.applied), old.writes[committed - old.committed :])
            with self._swapping:
                if self.numbered is old:
                    self.numbered = new
                    return
            old = self.numbered


def _joined(staged: list[Staged | Write]) -> list[Write]:
    """One write for each collection's run of rows. Writes to different collections may pass each other."""
    ordered: list[list[Staged] | Write] = []
    runs: dict[str, list[Staged]] = {}
    for item in staged:
        if not isinstance(item, Staged):
            runs.pop(item.name, None)
            ordered.append(item)
        elif (
            (run := runs.get(item.name))
            and run[0].layout == item.layout
            and run[0].stream == item.stream
            and (run[0].priorities is None) == (item.priorities is None)
        ):
            run.append(item)
        else:
            runs[item.name] = [item]
            ordered.append(runs[item.name])
    return [_append(item) if isinstance(item, list) else item for item in ordered]


def _append(run: list[Staged]) -> Append:
    names, layouts, ids, records, blobs, streams, priorities = zip(*run, strict=True)
    columns = [list(chain.from_iterable(column)) for column in zip(*blobs, strict=True)] if blobs[0] else []
    rows = Packed(layouts[0], b"".join(ids), b"".join(records), columns)
    return Append(
        names[0], rows, [len(i) >> 3 for i in ids], stream=streams[0], priorities=priorities[0] and b"".join(priorities)
    )
