"""A client's writes, kept from when they are made until they are committed."""

import threading
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from replaydb._core.rows.layout import Packed
from replaydb._protocol import AnyRequest, AnyWrite, Append, Envelope, Reply


class Staged(NamedTuple):
    """The rows of one add, extend, step or add_episode."""

    name: str
    layout: bytes
    ids: bytes
    records: bytes
    blobs: Sequence[list[bytes]]
    stream: str | None


class Outbox:
    """Ctrl-C may strike at any call, so each change of state is made by plain assignments with none between."""

    def __init__(self) -> None:
        self.staged: list[Staged | AnyWrite] = []
        self.staged_bytes = 0
        self.lock = threading.Lock()
        self._numbered: list[AnyWrite] = []  # from write number `_committed + 1` on
        self._committed = 0
        self._applied = 0

    @property
    def unsent(self) -> bool:
        return bool(self.staged) or self._applied < self._committed + len(self._numbered)

    @property
    def uncommitted(self) -> bool:
        return bool(self.staged or self._numbered)

    def envelope(self, request: AnyRequest | None, again: bool, *, seal: bool) -> Envelope:
        with self.lock:
            if seal and self.staged:
                writes = _joined(self.staged)
                self._numbered += writes
                self.staged, self.staged_bytes = [], 0
            committed, applied = self._committed, self._applied
            return Envelope(committed, applied + 1, self._numbered[applied - committed :], request, again)

    def acknowledge(self, reply: Reply) -> None:
        if reply.applied != self._applied or reply.committed > self._committed:
            with self.lock:
                committed = max(self._committed, reply.committed)
                applied, kept = max(committed, reply.applied), self._numbered[committed - self._committed :]
                self._committed, self._applied, self._numbered = committed, applied, kept


def _joined(staged: list[Staged | AnyWrite]) -> list[AnyWrite]:
    """One write for each collection's run of rows. Writes to different collections may pass each other."""
    ordered: list[list[Staged] | AnyWrite] = []
    runs: dict[str, list[Staged]] = {}
    for item in staged:
        if not isinstance(item, Staged):
            runs.pop(item.name, None)
            ordered.append(item)
        elif (run := runs.get(item.name)) and run[0].layout == item.layout and run[0].stream == item.stream:
            run.append(item)
        else:
            runs[item.name] = [item]
            ordered.append(runs[item.name])
    return [_append(item) if isinstance(item, list) else item for item in ordered]


def _append(run: list[Staged]) -> Append:
    names, layouts, ids, records, blobs, streams = zip(*run, strict=True)
    columns = [list(chain.from_iterable(column)) for column in zip(*blobs, strict=True)] if blobs[0] else []
    rows = Packed(layouts[0], b"".join(ids), b"".join(records), columns)
    return Append(names[0], rows, [len(i) >> 3 for i in ids], stream=streams[0])
