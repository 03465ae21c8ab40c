"""Who may evaluate what in one search: its claims and its queue."""

import math
from collections.abc import Sequence

from replaydb._core import actions
from replaydb._engine.commit.changes import now
from replaydb._engine.commit.clients import Holder
from replaydb._engine.kinds.search.claims import Claims, Running
from replaydb._engine.kinds.search.ledger import Ledger
from replaydb._engine.kinds.search.queue import Queue
from replaydb._engine.rows.context import Context
from replaydb._engine.storage.entry import Entry
from replaydb._errors import GaveUp, InvalidInput
from replaydb._protocol import Granted, Held, Known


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
