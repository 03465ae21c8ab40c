"""The evaluations that are running now, in every search."""

from collections import Counter, OrderedDict
from collections.abc import Container
from dataclasses import dataclass

from replaydb._engine.commit.clients import Holder
from replaydb._engine.commit.committer import Committer
from replaydb._engine.commit.pending import now
from replaydb._engine.kinds.search.claim_notes import ClaimNotes
from replaydb._engine.kinds.search.ledger import Attempt, short
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of

_SWEEP_EVERY = 512
_REMEMBERED = 4096


@dataclass(frozen=True, slots=True)
class Running:
    token: str
    collection: int
    digest: bytes
    action: str | None
    started: int
    holder: Holder

    def attempt(self, error: str | None = None) -> Attempt:
        return Attempt(self.holder.worker, self.token, "claim", self.started, error)


class Claims:
    """A stored claim has ended if the ledger has its token. Deleting it too would slow every result's commit."""

    def __init__(self, committer: Committer, cursor: Cursor, notes: ClaimNotes, searches: Container[int]) -> None:
        self.by_token: dict[str, Running] = {}
        self.only_noted: dict[str, Running] = {}
        self.counts: Counter[int] = Counter()
        self._committer, self._notes = committer, notes
        self._by_action: dict[tuple[int, bytes], Running] = {}
        self._last_setback = 0  # the commit that holds the latest end with no result
        self._unswept: list[str] = []
        self._ended: OrderedDict[str, None] = OrderedDict()
        stored = f"SELECT *, token IN (SELECT token FROM {name_of(schema.attempts)}) FROM {name_of(schema.claims)}"
        for token, collection, digest, action, started, client, worker, process, ended in cursor.all(stored):
            if ended:
                self._unswept.append(token)
            else:
                self._hold(Running(token, collection, digest, action, started, Holder(client, worker, process)))
        if noted := [claim for claim in notes.read(Running) if claim.collection in searches]:
            self._resume(cursor, noted)

    def _resume(self, cursor: Cursor, noted: list[Running]) -> None:
        with cursor.among("token", [claim.token for claim in noted]) as (among, params):
            logged = set(cursor.all(f"SELECT token FROM {name_of(schema.attempts)} WHERE {among}", params))
        for claim in reversed(noted):  # two meet on one action only if the file was repaired or restored
            if (claim.token,) not in logged and not self.on(claim.collection, claim.digest):
                self._begin(claim)

    def on(self, collection: int, digest: bytes) -> Running | None:
        return self._by_action.get((collection, digest))

    def has_ended(self, token: str) -> bool:
        return token in self._ended

    def grant(self, token: str, collection: int, digest: bytes, action: bytes, holder: Holder) -> None:
        self._begin(Running(token, collection, digest, short(action), now(), holder))

    def _begin(self, claim: Running) -> None:
        committer = self._committer
        self._hold(claim)
        self.only_noted[claim.token] = claim
        # An earlier attempt at the action must be seen to have ended, and only a commit says so.
        may_note = claim.holder.process and not committer.fault and self._last_setback <= committer.committed
        if not (may_note and self._notes.add(claim.token, claim, committer.committed)):
            self._store(claim)

    def store_noted(self, older_than: float = 0) -> None:
        """Put into the next commit the claims that have run for so many seconds. Quicker ones never need a row."""
        for claim in list(self.only_noted.values()):
            if not older_than or now() - claim.started > older_than * 1e6:
                self._store(claim)

    def _store(self, claim: Running) -> None:
        changes = self._committer.changes
        changes.add(
            schema.claims, claim.token, claim.collection, claim.digest, claim.action, claim.started, *claim.holder
        )
        self._notes.expire(claim.token, changes.generation)
        del self.only_noted[claim.token]

    def _hold(self, claim: Running) -> None:
        self.by_token[claim.token] = self._by_action[claim.collection, claim.digest] = claim
        self.counts[claim.collection] += 1

    def abandon(self, token: str) -> None:
        self._last_setback = self._committer.changes.generation
        self.end(token)

    def end(self, token: str) -> None:
        """The token is remembered even if it holds nothing: an interrupted request for it may yet arrive."""
        self._ended[token] = None
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)
        if claim := self.by_token.pop(token, None):
            del self._by_action[claim.collection, claim.digest]
            self.counts[claim.collection] -= 1
            if self.only_noted.pop(token, None):
                self._notes.expire(token, self._committer.changes.generation)
            else:
                self._unswept.append(token)
            if len(self._unswept) >= _SWEEP_EVERY:
                self.sweep()

    def sweep(self) -> None:
        while self._unswept:
            self._committer.changes.remove(schema.claims, self._unswept.pop())
