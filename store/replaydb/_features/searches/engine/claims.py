"""The evaluations that are running now, in every search."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import sqlalchemy as sa

from replaydb._features.searches.engine import tables
from replaydb._features.searches.engine.ledger import Attempt
from replaydb._features.searches.engine.tables import ClaimEnded, ClaimGranted
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.holds import HeldByToken, held_by_clients
from replaydb._kernel.protocol import Filter
from replaydb._kernel.registry import Registry
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry


class Doubt(msgspec.Struct, array_like=True):
    """A call of `invalidate` that came while a job was running. It is part of the file format."""

    token: str
    time: int
    filter: Filter | None  # None if the job's result is withdrawn whatever it is
    requeue: bool


@dataclass(slots=True)
class Running:
    token: str
    collection: int
    digest: bytes
    action: str | None
    started: int
    holder: Holder
    version: str
    doubts: tuple[Doubt, ...] = ()

    def attempt(self, error: str | None = None, program: str | None = None) -> Attempt:
        return Attempt(self.holder.worker, self.token, "claim", self.started, error, program)


@held_by_clients
class Claims(HeldByToken[Running]):
    """A claim that ends before the tables catch up never reaches them."""

    def __init__(self, registry: Registry, cursor: Cursor) -> None:
        super().__init__(registry, cursor)
        self.counts: Counter[int] = Counter()
        self._by_action: dict[tuple[int, bytes], Running] = {}
        for token, collection, key, action, started, *holder, version, stored in cursor.all(sa.select(tables.claims)):
            doubts = msgspec.msgpack.decode(stored, type=tuple[Doubt, ...]) if stored else ()
            self._hold(Running(token, collection, key, action, started, Holder(*holder), version or "", doubts))

    def on(self, collection: int, digest: bytes) -> Running | None:
        return self._by_action.get((collection, digest))

    def grant(self, claim: Running) -> None:
        self._hold(claim)
        doubts = msgspec.msgpack.encode(claim.doubts) if claim.doubts else None
        held = claim.token, claim.collection, claim.digest, claim.action, claim.started
        self._committer.record(ClaimGranted(*held, *claim.holder, claim.version or None, doubts))

    def doubt(self, claim: Running, doubt: Doubt) -> None:
        self.take_back(claim.token)
        self.grant(replace(claim, doubts=(*claim.doubts, doubt)))

    def _abandon(self, hold: Running, loss: str | None) -> None:
        search: Any = self._registry.get(self._registry.name_of(hold.collection))
        search.jobs.abandon(hold, "lost" if loss else "released", loss)

    def dropped(self, entry: Entry) -> Callable[[Entry], None]:
        running = self.within(entry.id)
        super().dropped(entry)

        def carry_over(restored: Entry) -> None:  # so that no paid result is lost
            for claim in running if restored.kind == entry.kind else ():
                self.grant(replace(claim, collection=restored.id))

        return carry_over

    def _hold(self, claim: Running) -> None:
        self.by_token[claim.token] = self._by_action[claim.collection, claim.digest] = claim
        self.counts[claim.collection] += 1

    def _let_go(self, hold: Running) -> None:
        del self._by_action[hold.collection, hold.digest]
        self.counts[hold.collection] -= 1
        self._committer.record(ClaimEnded(hold.token))
