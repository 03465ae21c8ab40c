"""What every message is made of, and the limits on them."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, TypeVar

from msgspec import Meta, Struct

from replaydb._core.families import any_of

VERSION = "0.3.0"
MAX_BATCH_BYTES = 2**30  # the rows of one call
MAX_MESSAGE_BYTES = MAX_BATCH_BYTES + 2**29  # with the uncommitted writes that may be sent again beside them
MAX_DRAWS = 2**26
DEFAULT_MEMORY_LIMIT = "1GiB"
READ_ONLY = "This store was opened read-only. To change it, open it without readonly=True or a read-only token."
USER_STATE = "user"
STALL_SECONDS = 30.0  # how long a call with no timeout of its own waits for an owner that has been stopped
LONGEST_WAIT = 0.5  # seconds that an engine waits in one request; clients ask again until their own deadline

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Count = Annotated[int, Meta(ge=0, le=2**62)]
Draws = Annotated[int, Meta(ge=0, le=MAX_DRAWS)]
Seed = Annotated[int, Meta(ge=0)] | None
Seconds = Annotated[float, Meta(ge=0)]
Digest = Annotated[bytes, Meta(min_length=16, max_length=16)]
Token = Annotated[str, Meta(min_length=1, max_length=64)]
Ticket = tuple[Annotated[int, Meta(ge=0, lt=2**16)], Count]  # a lane, which has one request at a time, and a number


class Message(Struct, tag=True, array_like=True):
    pass


if TYPE_CHECKING:
    AnyMessage = Message
else:
    AnyMessage = any_of(Message)


class Held(Message):
    """The request must wait, and may be made again."""

    reason: str


class Texts(Message):
    items: list[str]


class Filter(Struct, array_like=True):
    where: str
    params: list[Any] | dict[str, Any] | None = None
    having: str | None = None  # on aggregates of the row's group; the parameters fill it after `where`


class Request(Message, Generic[T]):
    changes: ClassVar[bool] = False  # refused on a read-only connection
    once: ClassVar[bool] = False  # a repeat would undo what others have done since, so it travels with a ticket
    slow: ClassVar[bool] = False  # may wait, so it never holds up the client's stream of writes
    call: ClassVar[str | None] = None  # as users know it, for a store that cannot answer it
    holds: ClassVar[bool] = False  # it may leave its client holding something, such as a claim

    def patience(self) -> float:
        """How long its caller waits for an owner that has been stopped."""
        return getattr(self, "wait", STALL_SECONDS)


class Command(Request[T]):
    """Returns after its commit, or for a local claim once it is in the log."""

    changes = True
    slow = True


class Write(Message):
    holds: ClassVar[bool] = False  # as for a request
    name: str


def is_slow(request: Request[Any]) -> bool:
    return request.slow or getattr(request, "filter", None) is not None


def new_token() -> str:
    return os.urandom(10).hex()


class Registered(dict[type[Message], Callable[..., Any]]):
    """Functions by the kind of message that each is for."""

    def decorator(self, *kinds: type[Message]) -> Callable[[F], F]:
        def register(function: F) -> F:
            self.update(dict.fromkeys(kinds, function))
            return function

        return register
