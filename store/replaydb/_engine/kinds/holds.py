"""What clients hold by token: a search's claims and a buffer's leases.

Both are logged before their holder hears of them, so they outlive the owner. Both end when their holder says so, leaves
or dies, and then the work goes to the next who asks.
"""

from collections import OrderedDict
from typing import Generic, Protocol, TypeVar

from replaydb._engine.commit.clients import Holder

_REMEMBERED = 4096


class Hold(Protocol):
    @property
    def token(self) -> str: ...
    @property
    def collection(self) -> int: ...
    @property
    def holder(self) -> Holder: ...


H = TypeVar("H", bound=Hold)


class Holds(Generic[H]):
    """Every method but `holders` needs the engine's lock."""

    def __init__(self) -> None:
        self.by_token: dict[str, H] = {}
        self._ended: OrderedDict[str, None] = OrderedDict()

    def holders(self) -> list[Holder]:
        return [hold.holder for hold in list(self.by_token.values())]

    def held_by(self, client: str) -> list[H]:
        return [hold for hold in self.by_token.values() if hold.holder.client == client]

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
