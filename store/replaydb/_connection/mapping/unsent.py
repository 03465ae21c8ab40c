"""What a client has written to one collection that the engine does not have yet."""

from typing import NamedTuple

from replaydb._connection.outbox import Outbox, Staged

_MOST_ADDED = 1024


class Added(NamedTuple):
    ids: list[int]
    records: list[bytes]  # of each add or extend


class _Scan(NamedTuple):
    numbered: object  # the outbox's, which is replaced whenever staged writes leave it
    seen: int  # how many staged writes
    added: Added | None


class Unsent:
    """It remembers how far it has read the outbox, in one value, so threads and signal handlers may share it."""

    def __init__(self, outbox: Outbox, name: str, layout: bytes) -> None:
        self._outbox, self._name, self._layout = outbox, name, layout
        self._scan = _Scan(None, 0, None)

    def added(self) -> Added | None:
        """The rows that wait to be sent. None if anything else is on its way that a sample must see."""
        outbox, name = self._outbox, self._name
        numbered, seen, added = self._scan
        if numbered is not (current := outbox.numbered):
            under_way = current.writes[current.applied - current.committed :]
            seen, added = 0, None if any(write.name == name for write in under_way) else Added([], [])
        fresh = outbox.staged[seen:]
        for item in fresh:
            if item.name != name or added is None:
                continue
            if (
                type(item) is Staged
                and item.layout == self._layout
                and len(added.ids) + len(item.ids) // 8 <= _MOST_ADDED
            ):
                added = Added(added.ids + memoryview(item.ids).cast("q").tolist(), [*added.records, item.records])
            else:
                added = None
        if outbox.numbered is not current:
            return None
        self._scan = _Scan(current, seen + len(fresh), added)
        return added
