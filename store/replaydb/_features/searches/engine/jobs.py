"""Who may evaluate what in one search: its claims and its queue."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from replaydb._core import actions
from replaydb._core.actions import STEM_BYTES
from replaydb._core.errors import GaveUp, InvalidInput
from replaydb._features.searches.engine import tables
from replaydb._features.searches.engine.claims import Claims, Running
from replaydb._features.searches.engine.ledger import Ledger
from replaydb._features.searches.engine.tables import ActionDequeued, ActionQueued
from replaydb._features.searches.messages import Granted, Known
from replaydb._kernel.commit.changes import now
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.protocol import Held
from replaydb._kernel.rows.context import Context
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry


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
        queue = tables.queue.c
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


class Jobs:
    """Every method needs the engine's lock."""

    def __init__(self, context: Context, entry: Entry, ledger: Ledger, claims: Claims) -> None:
        self.queue = Queue(context.committer, entry.id)
        self._context, self._collection, self._settings = context, entry.id, entry.settings
        self._ledger, self._claims = ledger, claims

    @property
    def running(self) -> int:
        return self._claims.counts[self._collection]

    def known(self, ordinal: int) -> Known:
        results = self._ledger.results
        objectives = results["objectives"][ordinal].tolist() if self._settings.objectives else []
        return Known(results.get(ordinal).score, objectives)

    def claim(self, token: str, action: bytes, holder: Holder, repeats: int) -> Known | Granted | Held:
        """An action is known once it has so many draws, or has failed."""
        digest, results = actions.digest(action), self._ledger.results
        running, ordinal = self._claims.on(self._collection, digest), results.find(digest)
        drawn = 0 if ordinal is None else results.draws(ordinal).repeats
        if running and running.token == token:
            return Granted(b"", drawn=drawn)
        if ordinal is not None and (drawn >= repeats or math.isnan(results.get(ordinal).score)):
            return self.known(ordinal)
        if running:
            return Held(f"{running.holder.worker} to finish evaluating the same action")
        if (lost := self._ledger.setbacks[digest, "lost"]) >= self._settings.max_attempts:
            raise GaveUp(
                f"{lost} workers have died while evaluating {action[:200].decode(errors='replace')}. Record a "
                "score for it (NaN marks it failed), or raise the search's max_attempts to try again."
            )
        self._grant(token, digest, action, holder)
        return Granted(b"", drawn=drawn)

    def take(self, token: str, holder: Holder, untried: bool) -> Granted | Held | None:
        """With `untried`, actions that have failed before are left to others."""
        if running := self._claims.by_token.get(token):  # the answer was lost with the last owner
            if queued := self.queue.get(running.digest):
                return Granted(queued.action, queued.form)
            self._claims.take_back(token)
        setbacks, limit = self._ledger.setbacks, self._settings.max_attempts
        queued = self.queue.first_free(
            lambda digest: self._claims.on(self._collection, digest) or (untried and setbacks[digest, "failed"]),
            lambda digest: setbacks[digest, "lost"] + setbacks[digest, "failed"] >= limit,
        )
        if queued is None:
            return None if self.queue.exhausted else Held("the queued actions that other workers are evaluating")
        self._grant(token, queued.digest, queued.action, holder)
        return Granted(queued.action, queued.form)

    def _grant(self, token: str, digest: bytes, action: bytes, holder: Holder) -> None:
        if self._claims.has_ended(token) or token in self._claims.by_token:
            raise InvalidInput("The claim's token has been used before.")
        self._claims.grant(Running(token, self._collection, digest, self._ledger.kept_text(action), now(), holder))

    def abandon(self, claim: Running, status: str, error: str | None) -> None:
        self._claims.end(claim.token)
        self._ledger.abandon(claim.digest, claim.action, status, claim.attempt(error))

    def enqueue(self, encoded: Sequence[bytes], forms: Sequence[str], priority: float | None) -> int:
        """`forms` is empty, or has an entry for each action."""
        added = 0
        for n, action in enumerate(encoded):
            if self._ledger.results.find(digest := actions.digest(action)) is None:
                added += self.queue.add(digest, action, forms[n] if forms else "", priority)
        self._context.announce()
        return added

    def cancel(self, digests: Sequence[bytes]) -> int:
        self._context.announce()
        return sum([self.queue.discard(digest) for digest in digests])
