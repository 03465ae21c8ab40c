"""Who is using the store, whether they are alive, and how far their writes have come."""

import time
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from replaydb._core import platform
from replaydb._kernel.commit.changes import CounterSet, ReceiptDropped, ReceiptSet, now
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.commit.pending import Pending
from replaydb._kernel.commit.tables import counter
from replaydb._kernel.protocol import Hello, Ticket
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor

DEFAULT_SILENCE_LIMIT = 60.0
_LAST_WORDS_SECONDS = 0.2  # what a process sent before it died may still be coming out of its socket
_RECEIPT_MICROSECONDS = 30 * 86400 * 10**6  # how long a vanished client's receipt is kept
_ID_RESERVE = 2**22
_LANE = "/"  # between a client and a lane, in the key of a request's receipt


class Holder(NamedTuple):
    """Enough to tell, even after a restart, whether whoever holds a claim or an episode is still there."""

    client: str
    worker: str
    process: str  # empty for a remote client, which holds while it keeps speaking


@dataclass(eq=False)
class Client:
    """`applied` is the number of its last write that is in the live state."""

    holder: Holder
    readonly: bool
    committer: Committer
    applied: int = 0
    guest: bool = False
    answered_in: int = 0  # the commit that has the receipt of its last request
    last_seen: float = field(default_factory=time.monotonic)
    _receipts: list[tuple[int, int]] = field(default_factory=list)  # commits, each with the last write in it

    def __post_init__(self) -> None:
        self.skip_to(self.applied)

    def skip_to(self, write: int) -> None:
        """The writes up to this one are known to be durable."""
        self.applied, self._receipts = write, [(0, write)]

    @property
    def committed(self) -> int:
        """The number of its last durable write. It may be asked without the lock."""
        receipts = self._receipts
        return receipts[self._last_durable(receipts)][1]

    def _last_durable(self, receipts: list[tuple[int, int]]) -> int:
        return bisect(receipts, (self.committer.durable + 1,)) - 1

    def drain(self, pending: Pending) -> None:
        """The number of the last write commits with the data, so a resent write is recognised."""
        pending.add(ReceiptSet(self.holder.client, self.applied, now()))
        if last := self._last_durable(receipts := self._receipts):  # a new list, since `committed` may be reading this
            self._receipts = [(0, receipts[last][1]), *receipts[last + 1 :]]
        self._receipts.append((pending.number, self.applied))


class Clients:
    def __init__(self, committer: Committer, cursor: Cursor, silence_limit: float) -> None:
        self.silence_limit = silence_limit
        self.present: dict[str, Client] = {}
        self._committer = committer
        self._started = time.monotonic()
        self._absent: dict[str, Client] = {}  # remote clients who were silent for too long, and who may yet return
        stored = [ReceiptSet(*row) for row in cursor.all(sa.select(schema.receipts))]
        self._receipts = {receipt.client: (receipt.last_write, receipt.time) for receipt in stored}
        self.read_answers(cursor)

    def read_answers(self, cursor: Cursor) -> None:
        """Also after an exclusive section has failed, and taken its answer with it."""
        self._answers: dict[str, dict[int, ReceiptSet]] = defaultdict(dict)  # by client and lane
        for row in cursor.all(sa.select(schema.receipts)):
            client, _, lane = row[0].rpartition(_LANE)
            if client and lane.isdigit():
                self._answers[client][int(lane)] = ReceiptSet(*row)

    def answer_to(self, client: Client, ticket: Ticket) -> ReceiptSet | None:
        """The receipt of this request, or of a later one that has taken its lane."""
        receipt = self._answers.get(client.holder.client, {}).get(ticket[0])
        return receipt if receipt and receipt.last_write >= ticket[1] else None

    def note_answer(self, client: Client, ticket: Ticket, answer: int | None) -> None:
        """Under the same hold of the lock as the request's changes, so that they commit together."""
        receipt = ReceiptSet(f"{client.holder.client}{_LANE}{ticket[0]}", ticket[1], now(), answer)
        self._answers[client.holder.client][ticket[0]] = receipt
        self._committer.record(receipt)
        client.answered_in = self._committer.latest

    def join(self, hello: Hello) -> Client:
        if hello.client not in self.present:
            # A pid means nothing if the client lives in another container, so then it counts as remote.
            process = hello.process if platform.is_running(hello.process) else ""
            last, _ = self._receipts.pop(hello.client, (0, 0))
            holder = Holder(hello.client, hello.worker, process)
            fresh = Client(holder, hello.readonly, self._committer, last, hello.guest)
            self.present[hello.client] = self._absent.pop(hello.client, fresh)
        self.seen(client := self.present[hello.client])
        return client

    def seen(self, client: Client) -> None:
        client.last_seen = time.monotonic()
        if client.holder.client in self._absent:
            self.present[client.holder.client] = self._absent.pop(client.holder.client, client)

    def leave(self, client: Client) -> None:
        """For good: it will never send a write again."""
        self.present.pop(client.holder.client, None)
        for receipt in self._answers.pop(client.holder.client, {}).values():
            self._committer.record(ReceiptDropped(receipt.client))
        if client.applied:
            self._committer.pending.deferred.pop(client, None)
            self._committer.record(ReceiptDropped(client.holder.client))
            self._forget_old_receipts()

    def _forget_old_receipts(self) -> None:
        for name in [name for name, (_, when) in self._receipts.items() if now() - when > _RECEIPT_MICROSECONDS]:
            del self._receipts[name]
            self._committer.record(ReceiptDropped(name))

    def is_alive(self, holder: Holder) -> bool:
        """It may be asked without the lock."""
        client = self.present.get(holder.client) or self._absent.get(holder.client)
        silence = time.monotonic() - (client.last_seen if client else self._started)
        if holder.process:
            return platform.is_running(holder.process) or (client is not None and silence < _LAST_WORDS_SECONDS)
        return silence < self.silence_limit

    def lose(self, holder: Holder) -> None:
        if (client := self.present.get(holder.client)) and holder.process:
            self.leave(client)
        elif client:
            self._absent[holder.client] = self.present.pop(holder.client)


class Ids:
    """Hands out ranges of row ids. The stored counter runs ahead, so that few ranges wait for a commit."""

    def __init__(self, committer: Committer, cursor: Cursor) -> None:
        self._committer = committer
        self.next = counter(cursor, schema.NEXT_ID) or 1
        self.floor = counter(cursor, schema.ID_FLOOR) or 0  # restored rows may have any id below it
        self._bounds = [(self.next, 0)]  # stored values, each with the commit that holds it

    def reserve(self, count: int) -> tuple[int, int]:
        """The first id, and the commit to wait for before using any."""
        first, self.next = self.next, self.next + count
        if self.next + _ID_RESERVE // 2 > self._bounds[-1][0]:
            self._store(self.next + _ID_RESERVE)
        self._bounds = [bound for bound in self._bounds if bound[0] >= self.next]
        return first, self._bounds[0][1]

    def raise_floor(self, floor: int) -> None:
        """It is stored, since a client may keep a range from before the restore for longer than the owner lives."""
        self.floor = max(self.floor, floor)
        self._committer.record(CounterSet(schema.ID_FLOOR, self.floor))

    def settle(self) -> None:
        """At a clean close, give back what was never handed out."""
        if self._bounds[-1][0] > self.next:
            self._bounds = []
            self._store(self.next)

    def _store(self, value: int) -> None:
        self._committer.record(CounterSet(schema.NEXT_ID, value))
        self._bounds.append((value, self._committer.latest))
