"""The evaluations that are running now, in every search."""

from collections import Counter
from dataclasses import dataclass

import sqlalchemy as sa

from replaydb._engine.commit.changes import ClaimEnded, ClaimGranted, now
from replaydb._engine.commit.clients import Holder
from replaydb._engine.commit.committer import Committer
from replaydb._engine.kinds.holds import Holds
from replaydb._engine.kinds.search.ledger import Attempt
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor


@dataclass(frozen=True, slots=True)
class Running:
    token: str
    collection: int
    digest: bytes
    action: str | None
    started: int
    holder: Holder

    def attempt(self, error: str | None = None, program: str | None = None) -> Attempt:
        return Attempt(self.holder.worker, self.token, "claim", self.started, error, program)


class Claims(Holds[Running]):
    """Every method needs the engine's lock. A claim that ends before the tables catch up never reaches them."""

    def __init__(self, committer: Committer, cursor: Cursor) -> None:
        super().__init__()
        self.counts: Counter[int] = Counter()
        self._committer = committer
        self._by_action: dict[tuple[int, bytes], Running] = {}
        for token, collection, digest, action, started, *holder, _ in cursor.all(sa.select(schema.claims)):
            self._hold(Running(token, collection, digest, action, started, Holder(*holder)))

    def on(self, collection: int, digest: bytes) -> Running | None:
        return self._by_action.get((collection, digest))

    def grant(self, token: str, collection: int, digest: bytes, action: str | None, holder: Holder) -> None:
        self._hold(claim := Running(token, collection, digest, action, now(), holder))
        self._committer.record(ClaimGranted(token, collection, digest, claim.action, claim.started, *holder))

    def _hold(self, claim: Running) -> None:
        self.by_token[claim.token] = self._by_action[claim.collection, claim.digest] = claim
        self.counts[claim.collection] += 1

    def _let_go(self, hold: Running) -> None:
        del self._by_action[hold.collection, hold.digest]
        self.counts[hold.collection] -= 1
        self._committer.record(ClaimEnded(hold.token))
