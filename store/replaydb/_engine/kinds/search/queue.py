"""A search's durable queue of actions to evaluate."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from replaydb._core.actions import STEM_BYTES
from replaydb._engine.commit.changes import ActionDequeued, ActionQueued, now
from replaydb._engine.commit.committer import Committer
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor


class Queued(NamedTuple):
    """They sort in the order in which they are handed out."""

    urgency: float  # minus its priority
    number: int
    digest: bytes
    action: bytes
    form: str


class Queue:
    """An action stays until it has a result or is cancelled, so a worker's death cannot lose it."""

    def __init__(self, committer: Committer, collection: int) -> None:
        self._committer, self._collection = committer, collection
        self._waiting: dict[bytes, Queued] = {}
        self._given_up: dict[bytes, Queued] = {}
        self._order: list[Queued] = []  # a heap, which also has entries that have left
        self._any_spelling: dict[bytes, bytes] = {}  # by stem, the digests of those whose floats were not kept

    def load(self, cursor: Cursor) -> None:
        queue = schema.queue.c
        stored = sa.select(queue.priority, queue.number, queue.digest, queue.action, queue.form, queue.old_spelling)
        for priority, number, digest, action, form, old in cursor.all(
            stored.where(queue.collection == self._collection)
        ):
            self._waiting[digest] = Queued(-(priority or 0.0), number, digest, action.encode(), form or "")
            if old == "lost":
                self._any_spelling[digest[:STEM_BYTES]] = digest
        self._order = sorted(self._waiting.values())

    def __len__(self) -> int:
        return len(self._waiting) + len(self._given_up)

    @property
    def exhausted(self) -> bool:
        return not self._waiting

    def get(self, digest: bytes) -> Queued | None:
        return self._waiting.get(digest) or self._given_up.get(digest)

    def add(self, digest: bytes, action: bytes, form: str, priority: float | None) -> bool:
        """Returns whether it is new. One that is queued already moves to the priority, if one is given."""
        number = None
        if old := self.get(digest):
            if priority is None or priority == -old.urgency:
                self._any_spelling.pop(digest[:STEM_BYTES], None)
                return False
            self.discard(digest)
            form = old.form
        elif old := self._stand_in(digest):  # it learns its spelling, and keeps its place
            self.discard(digest)
            number = old.number
        number = number or self._committer.next_number()
        entry = self._waiting[digest] = Queued(-(priority or 0.0), number, digest, action, form)
        heapq.heappush(self._order, entry)
        queued = ActionQueued(entry.number, self._collection, digest, action.decode(), now(), form or None, priority)
        self._committer.record(queued, len(action))
        return old is None

    def _stand_in(self, digest: bytes) -> Queued | None:
        return self.get(self._any_spelling.get(digest[:STEM_BYTES], digest))

    def discard(self, digest: bytes) -> bool:
        if self._any_spelling and not self.get(digest):
            digest = self._any_spelling.get(digest[:STEM_BYTES], digest)
        if self._any_spelling.get(digest[:STEM_BYTES]) == digest:
            del self._any_spelling[digest[:STEM_BYTES]]
        entry = self._waiting.pop(digest, None) or self._given_up.pop(digest, None)
        if entry:
            self._committer.record(ActionDequeued(entry.number))
            self._committer.pending.freed_bytes += len(entry.action)
            if len(self._order) > 2 * len(self._waiting) + 64:
                self._order = sorted(self._waiting.values())
        return entry is not None

    def first_free(self, is_taken: Callable[[bytes], object], is_hopeless: Callable[[bytes], bool]) -> Queued | None:
        passed, found = [], None
        while self._order and found is None:
            entry = heapq.heappop(self._order)
            if self._waiting.get(entry.digest) is not entry:
                continue
            if is_hopeless(entry.digest):
                self._given_up[entry.digest] = self._waiting.pop(entry.digest)
                continue
            passed.append(entry)
            found = None if is_taken(entry.digest) else entry
        for entry in passed:
            heapq.heappush(self._order, entry)
        return found
