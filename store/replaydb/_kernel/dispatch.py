"""What a handler is given, and the tables from each kind of message to its handler."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

from replaydb._kernel.lock import unlocked
from replaydb._kernel.protocol import LONGEST_WAIT, Held, Registered, Ticket

if TYPE_CHECKING:
    from replaydb._kernel.commit.clients import Client
    from replaydb._kernel.open_store import OpenStore
    from replaydb._kernel.storage.cursor import Cursor

T = TypeVar("T")
Answer = TypeVar("Answer", bound=int | None)


@dataclass(slots=True)
class Call:
    store: OpenStore
    client: Client
    again: bool = False  # an earlier owner may have carried the request out
    ticket: Ticket | None = None
    awaited_commit: int = 0  # the reply is held back until this one is durable, so that requests can share a sync
    needs_sync: bool = True  # without it, the commit need only outlive this process
    shown: int = 0  # the last commit that the reply may tell of
    along: Callable[[], None] | None = None  # what commits together with the change that is made `once`

    def reply_when_durable(self) -> None:
        self.awaited_commit, self.needs_sync = self.store.committer.latest, True

    def reply_when_kept(self) -> None:
        """The next owner must know of the changes so far. A power cut ends a local client too, so it needs no sync."""
        self.awaited_commit, self.needs_sync = self.store.committer.latest, not self.client.holder.process

    @property
    def is_repeat(self) -> bool:
        """Whether this very request has been carried out before."""
        return self.ticket is not None and self.store.clients.answer_to(self.client, self.ticket) is not None

    def once(self, change: Callable[[], Answer]) -> Answer:
        """Make the request's change, or give the answer that it had before."""
        clients = self.store.clients
        if self.ticket and (receipt := clients.answer_to(self.client, self.ticket)):
            return cast("Answer", receipt.answer)
        answer = change()
        if self.along:
            self.along()
        if self.ticket:
            clients.note_answer(self.client, self.ticket, answer)
        return answer

    async def keep_pace(self) -> None:
        """Before a change that may be large: slow its client down to the speed of the disk."""
        if self.store.committer.is_behind:
            await unlocked(self.store.committer.keep_pace)

    async def exclusively(self, change: Callable[[Cursor], T]) -> T:
        """Change the tables and the live state in one transaction. If it fails, both are as they were."""

        def run() -> T:
            with self.store.exclusive() as cursor:
                return change(cursor)

        return await unlocked(run)

    async def query(self, sql: str, params: Any, tables: dict[str, bytes] | None = None) -> Any:
        """Run a query that holds a user's condition or expression on every write so far. Gives an Arrow table."""
        return await unlocked(self.store.select, self.client.holder.client, sql, params, tables)

    async def until_free(self, seconds: float, attempt: Callable[[], T]) -> T:
        """Repeat the attempt while it is Held, for at most one request's wait."""
        deadline = time.monotonic() + min(seconds, LONGEST_WAIT)
        while isinstance(result := attempt(), Held) and (left := deadline - time.monotonic()) > 0:
            await self.store.lock.progress(left)
        return result


HANDLERS, SPOOLED, ON_SHARDS = Registered(), Registered(), Registered()

# A handler takes the call and the message, and runs with the engine's lock. That of a request may be `async`.
handles = HANDLERS.decorator
# What a message does as a part of a bulk transaction, in the exclusive section. It also takes the cursor.
handles_spooled = SPOOLED.decorator
# A shard answers some requests in the way that the router needs to combine them.
handles_on_shard = ON_SHARDS.decorator
