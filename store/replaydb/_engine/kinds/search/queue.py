"""A search's durable queue of actions to evaluate."""

from collections import OrderedDict
from collections.abc import Callable

import sqlalchemy as sa

from replaydb._engine.commit.changes import ActionDequeued, ActionQueued, now
from replaydb._engine.commit.committer import Committer
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor


class Queue:
    """An action stays until it has a result, so a worker's death cannot lose it."""

    def __init__(self, committer: Committer, collection: int) -> None:
        self._committer, self._collection = committer, collection
        self._waiting: OrderedDict[bytes, tuple[int, bytes]] = OrderedDict()
        self._given_up: dict[bytes, tuple[int, bytes]] = {}

    def load(self, cursor: Cursor) -> None:
        queue = schema.queue.c
        stored = sa.select(queue.number, queue.digest, queue.action).where(queue.collection == self._collection)
        for number, digest, action in cursor.all(stored.order_by(queue.number)):
            self._waiting[digest] = number, action.encode()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._given_up)

    @property
    def exhausted(self) -> bool:
        return not self._waiting

    def action(self, digest: bytes) -> bytes:
        return self._waiting[digest][1]

    def add(self, digest: bytes, action: bytes) -> bool:
        if digest in self._waiting or digest in self._given_up:
            return False
        self._waiting[digest] = (number := self._committer.next_number()), action
        self._committer.record(ActionQueued(number, self._collection, digest, action.decode(), now()), len(action))
        return True

    def discard(self, digest: bytes) -> None:
        if entry := self._waiting.pop(digest, None) or self._given_up.pop(digest, None):
            self._committer.record(ActionDequeued(entry[0]))
            self._committer.pending.freed_bytes += len(entry[1])

    def first_free(self, is_running: Callable[[bytes], object], is_hopeless: Callable[[bytes], bool]) -> bytes | None:
        hopeless, found = [], None
        for digest in self._waiting:
            if is_running(digest):
                continue
            if not is_hopeless(digest):
                found = digest
                break
            hopeless.append(digest)
        for digest in hopeless:
            self._given_up[digest] = self._waiting.pop(digest)
        return found
