"""What clients hold: claims, leases, open episodes and running trials.

A hold ends when its holder says so, leaves or dies, and the work then goes to the next who asks. Those that are stored
are logged before their holder hears of them, so they outlive the owner.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.storage.entry import Entry

if TYPE_CHECKING:
    from replaydb._kernel.collection import LiveCollection
    from replaydb._kernel.registry import Registry
    from replaydb._kernel.storage.cursor import Cursor

_REMEMBERED = 4096


class Holdings:
    """All the holds of one sort in a store. The registry makes one of each subclass that is in `SORTS`."""

    def __init__(self, registry: Registry, cursor: Cursor) -> None:
        """It reads what is held from the tables."""

    def holders(self) -> Iterable[Holder]:
        """It alone may be called without the lock."""
        raise NotImplementedError

    def release(self, holder: Holder, loss: str | None) -> bool:
        """The holder has left or, for this reason, is lost. Returns whether it held anything."""
        raise NotImplementedError

    def loaded(self, collection: LiveCollection) -> None: ...

    def unloaded(self, collection: LiveCollection) -> None: ...

    def dropped(self, entry: Entry) -> Callable[[Entry], None] | None:
        """The collection is going. What should pass to one that is restored in its place is given a way to."""


SORTS: list[type[Holdings]] = []
S = TypeVar("S", bound=type[Holdings])


def held_by_clients(sort: S) -> S:
    SORTS.append(sort)
    return sort


class TokenHold(Protocol):
    @property
    def token(self) -> str: ...
    @property
    def collection(self) -> int: ...
    @property
    def holder(self) -> Holder: ...


H = TypeVar("H", bound=TokenHold)


class HeldByToken(Holdings, Generic[H]):
    def __init__(self, registry: Registry, cursor: Cursor) -> None:
        self.by_token: dict[str, H] = {}
        self._registry, self._committer = registry, registry.context.committer
        self._ended: OrderedDict[str, None] = OrderedDict()

    def holders(self) -> list[Holder]:
        return [hold.holder for hold in list(self.by_token.values())]

    def release(self, holder: Holder, loss: str | None) -> bool:
        for hold in (held := [hold for hold in self.by_token.values() if hold.holder.client == holder.client]):
            self._abandon(hold, loss)
        return bool(held)

    def _abandon(self, hold: H, loss: str | None) -> None:
        self.end(hold.token)

    def dropped(self, entry: Entry) -> Callable[[Entry], None] | None:
        for hold in self.within(entry.id):
            self.end(hold.token)
        return None

    def within(self, collection: int) -> list[H]:
        return [hold for hold in self.by_token.values() if hold.collection == collection]

    def has_ended(self, token: str) -> bool:
        return token in self._ended

    def end(self, token: str) -> None:
        """The token is remembered even if it holds nothing: an interrupted request for it may yet arrive."""
        self._ended[token] = None
        if len(self._ended) > _REMEMBERED:
            self._ended.popitem(last=False)
        self.take_back(token)

    def take_back(self, token: str) -> None:
        """End a hold of which its holder never heard, so that the token may be used again."""
        if hold := self.by_token.pop(token, None):
            self._let_go(hold)

    def _let_go(self, hold: H) -> None:
        raise NotImplementedError
