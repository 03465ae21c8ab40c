"""Who may evaluate what in one search: its claims and its queue."""

import heapq
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from replaydb._core.actions import STEM_BYTES
from replaydb._core.errors import GaveUp, InvalidInput
from replaydb._features.searches import messages as m
from replaydb._features.searches.engine import tables
from replaydb._features.searches.engine.claims import Claims, Running
from replaydb._features.searches.engine.ledger import Ledger
from replaydb._features.searches.engine.outages import Outages
from replaydb._features.searches.engine.results import COUNTS, INFEASIBLE
from replaydb._features.searches.engine.tables import ActionDequeued, ActionQueued
from replaydb._features.searches.versions import key_of, mixed
from replaydb._kernel.commit.changes import now
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.protocol import Held
from replaydb._kernel.rows.context import Context
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry

_PROBES = 16  # queued actions that are picked at random, to find a free one


class Queued(NamedTuple):
    """They sort in the order in which they are handed out."""

    urgency: float  # minus its priority
    number: int
    digest: bytes
    action: bytes
    form: str


class Queue:
    """One version's. An action stays until it has a result or is cancelled, so a worker's death cannot lose it."""

    def __init__(self, committer: Committer, collection: int, version: str, outages: Outages) -> None:
        self.outages = outages
        self._committer, self._collection, self._version = committer, collection, version
        self._waiting: dict[bytes, Queued] = {}
        self._given_up: dict[bytes, Queued] = {}
        self._order: list[Queued] = []  # a heap, which also has entries that have left
        self._any_spelling: dict[bytes, bytes] = {}  # by stem, the digests of those whose floats were not kept

    def restore(self, entry: Queued, *, any_spelling: bool) -> None:
        self._waiting[entry.digest] = entry
        heapq.heappush(self._order, entry)
        if any_spelling:
            self._any_spelling[entry.digest[:STEM_BYTES]] = entry.digest

    def revive(self, digests: list[bytes]) -> None:
        for digest in digests:
            if entry := self._given_up.pop(digest, None):
                self.restore(entry, any_spelling=False)

    def in_order(self) -> list[Queued]:
        return sorted([*self._waiting.values(), *self._given_up.values()])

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
        stored = self._collection, digest, action.decode(), now(), form or None, priority, self._version or None
        self._committer.record(ActionQueued(entry.number, *stored), len(action))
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

    def first_free(self, is_taken: Callable[[bytes], object], hopeless: Container[bytes]) -> Queued | None:
        passed, found = [], None
        while self._order and found is None:
            entry = heapq.heappop(self._order)
            if self._waiting.get(entry.digest) is not entry:
                continue
            if entry.digest in hopeless:
                self._given_up[entry.digest] = self._waiting.pop(entry.digest)
                continue
            passed.append(entry)
            found = None if is_taken(entry.digest) else entry
        for entry in passed:
            heapq.heappush(self._order, entry)
        return found

    def at_random(self, rng: np.random.Generator) -> Iterator[Queued]:
        for place in rng.integers(len(self._order), size=_PROBES).tolist() if self._order else ():
            entry = self._order[place]
            if self._waiting.get(entry.digest) == entry:
                yield entry


class Jobs:
    """Every method needs the engine's lock."""

    def __init__(self, context: Context, entry: Entry, ledger: Ledger, claims: Claims) -> None:
        self._context, self._collection, self._settings = context, entry.id, entry.settings
        self._ledger, self._claims = ledger, claims
        self._queues: dict[str, Queue] = {}

    def load(self, cursor: Cursor) -> None:
        queue = tables.queue.c
        columns = queue.priority, queue.number, queue.digest, queue.action, queue.form, queue.version
        stored = sa.select(*columns, queue.old_spelling).where(queue.collection == self._collection)
        for priority, number, digest, action, form, version, old in cursor.all(stored):
            entry = Queued(-(priority or 0.0), number, digest, action.encode(), form or "")
            self.queue(version or "").restore(entry, any_spelling=old == "lost")

    def queue(self, version: str) -> Queue:
        if (queue := self._queues.get(version)) is None:
            outages = Outages(self._ledger, self._settings.max_attempts)
            queue = self._queues[version] = Queue(self._context.committer, self._collection, version, outages)
        return queue

    @property
    def running(self) -> int:
        return self._claims.counts[self._collection]

    def given_up(self, version: str) -> int:
        return sum(1 for _ in filter(self.queue(version).get, self._ledger.hopeless))

    def known(self, ordinal: int) -> m.Known:
        results = self._ledger.results
        objectives = results["objectives"][ordinal].tolist() if self._settings.objectives else []
        score, _, _, flags = results.get(ordinal)
        return m.Known(score, objectives, None, not flags & INFEASIBLE)

    def answers(self, ordinals: list[int | None]) -> m.Answers:
        """Each action is known, or unknown if it has no ordinal."""
        results, count = self._ledger.results, len(ordinals)
        if ordinals.count(None) == count:
            return m.Answers(bytes(count), [0.0] * count)
        places = np.array([-1 if ordinal is None else ordinal for ordinal in ordinals])
        states = np.where(results["flags"][places] & INFEASIBLE, m.INFEASIBLE, m.KNOWN) * (places >= 0)
        objectives = results["objectives"][places].tolist() if self._settings.objectives else []
        return m.Answers(states.astype(np.uint8).tobytes(), results["score"][places].tolist(), objectives)

    def _drawn(self, ordinal: int | None, repeats: int) -> int | None:
        """How many draws the action has, or None if it is known: it has so many, or has failed."""
        if ordinal is None:
            return 0
        results = self._ledger.results
        is_known = (drawn := results.draws(ordinal).repeats) >= repeats or math.isnan(results.get(ordinal).score)
        return None if is_known else drawn

    def claim(self, request: m.Claim, holder: Holder) -> m.Known | m.Granted | Held:
        key = key_of(request.action, request.version)
        running, ordinal = self._claims.on(self._collection, key), self._ledger.results.find(key)
        drawn = self._drawn(ordinal, request.repeats)
        if running and running.token == request.token:
            return m.Granted(b"", drawn=request.repeats if drawn is None else drawn)
        if drawn is None:
            assert ordinal is not None
            return self.known(ordinal)
        if running:
            return Held(f"{running.holder.worker} to finish evaluating the same action")
        self._check_hope(key, request.action)
        self._check_unused(request.token)
        self._grant(request.token, key, request.action, holder, request.version)
        return m.Granted(b"", "", drawn)

    def claim_many(self, request: m.ClaimMany, holder: Holder) -> tuple[m.Answers | Held, list[bytes]]:
        """Also returns those of the known actions that may be only to be looked up."""
        results, version, token = self._ledger.results, request.version, request.token
        keys = [key_of(action, version) for action in request.actions]
        ordinals, drawn = results.find_all(keys), dict[int, int]()
        for n, ordinal in enumerate(ordinals):
            if (ordinal is None or request.repeats > 1) and (
                so_far := self._drawn(ordinal, request.repeats)
            ) is not None:
                ordinals[n], drawn[n] = None, so_far
        answers = self.answers(ordinals)
        for n in drawn if self._ledger.hopeless else ():
            self._check_hope(keys[n], request.actions[n])
        if drawn:
            self._check_unused(token)
        states, other = bytearray(answers.states), None
        for n, so_far in drawn.items():
            mine = m.claim_token(token, keys[n])
            if (running := self._claims.on(self._collection, keys[n])) is None:
                self._grant(mine, keys[n], request.actions[n], holder, version)
            elif running.token != mine:
                other = running
                continue
            states[n], answers.scores[n] = m.GRANTED, so_far
        if other and m.GRANTED not in states:
            return Held(f"{other.holder.worker} to finish evaluating some of the same actions"), []
        answers.states = bytes(states)
        if (tally := self._ledger.tally(version)).counted == tally.evaluated:
            return answers, []
        known = zip(request.actions, ordinals, strict=True)
        return answers, [text for text, at in known if at is not None and not results.get(at).flags & COUNTS]

    def _check_hope(self, key: bytes, action: bytes) -> None:
        if key in self._ledger.hopeless and (lost := self._ledger.setbacks[key, "lost"]) >= self._settings.max_attempts:
            raise GaveUp(
                f"{lost} workers have died while evaluating {action[:200].decode(errors='replace')}. Record a "
                "score for it (NaN marks it failed), or raise the search's max_attempts to try again."
            )

    def take(self, request: m.Take, holder: Holder) -> m.Granted | Held | m.Rest | None:
        queue, token = self.queue(request.version), request.token
        if running := self._claims.by_token.get(token):  # the answer was lost with the last owner
            if queued := queue.get(running.digest):
                return m.Granted(queued.action, queued.form)
            self._claims.take_back(token)
        outages, rests = queue.outages, list[float]()
        if request.pacing:
            outages.hear(request.pacing, is_idle=not self.running)
        queued = self._next(queue, request, rests)
        if queued is None and self._inherit(request.version):
            queued = self._next(queue, request, rests)
        if queued is None and queue.exhausted:
            outages.forget()
            return None
        if queued is None:
            return m.Rest(min(rests)) if rests else Held("the queued actions that other workers are evaluating")
        self._check_unused(token)
        self._grant(token, queued.digest, queued.action, holder, request.version)
        return m.Granted(queued.action, queued.form, 0, outages.is_suspect(queued.digest), outages.is_on)

    def _next(self, queue: Queue, request: m.Take, rests: list[float]) -> Queued | None:
        """`rests` gets the time that is left to each action that was passed over because it has just failed."""
        setbacks, hopeless, pacing = self._ledger.setbacks, self._ledger.hopeless, request.pacing

        def is_taken(key: bytes) -> bool:
            if self._claims.on(self._collection, key) or (request.untried and setbacks[key, "failed"]):
                return True
            if rest := pacing and queue.outages.rest(key):
                rests.append(rest)
            return bool(rest)

        def is_tried(key: bytes) -> int:
            return setbacks[key, "failed"] + setbacks[key, "excused"]

        if pacing and queue.outages.is_on:  # neighbours in the queue are often alike, and may all be bad
            probes = (e for e in queue.at_random(self._context.rng) if e.digest not in hopeless)
            free = [entry for entry in probes if not is_taken(entry.digest)]
            if probe := min(free, key=lambda entry: is_tried(entry.digest), default=None):
                return probe
        elif pacing and pacing.is_failing:  # another action tells more about what is wrong
            fresh = queue.first_free(lambda key: is_tried(key) or is_taken(key), hopeless)
            return fresh or queue.first_free(is_taken, hopeless)
        return queue.first_free(is_taken, hopeless)

    def _inherit(self, version: str) -> bool:
        """Take over what is still queued under earlier versions, if this one needs it. Returns whether any was."""
        order, queue, moved = self._settings.versions, self.queue(version), False
        for earlier in reversed(order[: order.index(version)]) if version in order else ():
            for entry in self.queue(earlier).in_order():
                key = mixed(mixed(entry.digest, earlier), version)
                is_needed = self._ledger.results.find(key) is None and not queue.get(key)
                if is_needed and not self._claims.on(self._collection, entry.digest):
                    self.queue(earlier).discard(entry.digest)
                    moved |= queue.add(key, entry.action, entry.form, -entry.urgency or None)
        return moved

    def _check_unused(self, token: str) -> None:
        if self._claims.has_ended(token) or token in self._claims.by_token:
            raise InvalidInput("The claim's token has been used before.")

    def _grant(self, token: str, key: bytes, action: bytes, holder: Holder, version: str) -> None:
        self._claims.grant(
            Running(token, self._collection, key, self._ledger.kept_text(action), now(), holder, version)
        )

    def abandon(self, claim: Running, status: str, error: str | None, pacing: m.Pacing | None = None) -> None:
        """Only the failures of a worker that backs off can be excused, or a plain loop would never end."""
        self._claims.end(claim.token)
        queue, key = self.queue(claim.version), claim.digest
        if pacing and status == "failed":
            queue.revive(queue.outages.failing(key, error or "", pacing))
            status = "excused" if queue.outages.is_on else status
        number = self._ledger.abandon(key, claim.action, status, claim.attempt(error), claim.version)
        if pacing and status == "failed":
            queue.outages.charged(key, number)

    def enqueue(self, encoded: Sequence[bytes], forms: Sequence[str], priority: float | None, version: str) -> int:
        """`forms` is empty, or has an entry for each action."""
        added, queue = 0, self.queue(version)
        for n, action in enumerate(encoded):
            if self._ledger.results.find(key := key_of(action, version)) is None:
                added += queue.add(key, action, forms[n] if forms else "", priority)
        self._context.announce()
        return added

    def finished(self, keys: Sequence[bytes]) -> None:
        """These actions have got results."""
        for queue in filter(None, self._queues.values()):
            for key in filter(queue.discard, keys):
                queue.revive(queue.outages.worked(key))

    def cancel(self, keys: Sequence[bytes]) -> int:
        self._context.announce()
        return sum([queue.discard(key) for queue in self._queues.values() if queue for key in keys])
