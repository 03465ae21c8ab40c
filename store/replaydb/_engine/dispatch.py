"""The table from each kind of request to the function that handles it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from replaydb._engine.commit.clients import Client
from replaydb._engine.open_store import OpenStore
from replaydb._protocol import Message, Ticket

F = TypeVar("F", bound=Callable[..., Any])
Answer = TypeVar("Answer", int, None)


@dataclass(slots=True)
class Call:
    """What a handler is given beside its request."""

    store: OpenStore
    client: Client
    again: bool = False  # an earlier owner may have carried the request out
    may_wait: bool = True  # for what another client holds
    awaited_commit: int = 0  # the reply is held back until this one is durable, so that requests can share a sync
    needs_sync: bool = True  # without it, the commit need only outlive this process
    ticket: Ticket | None = None
    shown: int = 0  # the last commit that the reply may tell of

    @property
    def is_repeat(self) -> bool:
        """Whether this very request has been carried out before. It needs the lock."""
        return self.ticket is not None and self.store.clients.answer_to(self.client, self.ticket) is not None

    def once(self, change: Callable[[], Answer]) -> Answer:
        """Make the request's change, or give the answer that it had before. It needs the lock."""
        clients = self.store.clients
        if self.ticket and (receipt := clients.answer_to(self.client, self.ticket)):
            return cast("Answer", receipt.answer)
        answer = change()
        if self.ticket:
            clients.note_answer(self.client, self.ticket, answer)
        return answer


HANDLERS: dict[type[Message], tuple[Callable[[Call, Any], Any], bool]] = {}


def handles(*kinds: type[Message], locked: bool = True) -> Callable[[F], F]:
    """Register a handler. Unless it says otherwise, it runs with the engine's lock held."""

    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(kinds, (handler, locked)))
        return handler

    return register
