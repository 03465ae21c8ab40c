"""The table from each kind of request to the function that handles it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from replaydb._engine.commit.clients import Client
from replaydb._engine.open_store import OpenStore
from replaydb._protocol import Message

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(slots=True)
class Call:
    """What a handler is given beside its request."""

    store: OpenStore
    client: Client
    again: bool = False  # an earlier owner may have carried the request out
    may_wait: bool = True  # for what another client holds
    awaited_commit: int = 0  # the reply is held back until this one is durable, so that requests can share a sync
    needs_sync: bool = True  # without it, the commit need only outlive this process


HANDLERS: dict[type[Message], tuple[Callable[[Call, Any], Any], bool]] = {}


def handles(*kinds: type[Message], locked: bool = True) -> Callable[[F], F]:
    """Register a handler. Unless it says otherwise, it runs with the engine's lock held."""

    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(kinds, (handler, locked)))
        return handler

    return register
