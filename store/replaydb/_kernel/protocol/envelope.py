"""What travels on a connection: a greeting each way, then envelopes and their replies."""

from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta, Struct

from replaydb._core import errors
from replaydb._core.families import any_of
from replaydb._kernel.protocol.base import Count, Message, Request, Ticket, Token, Write

if TYPE_CHECKING:
    AnyWrite = Write
    AnyRequest = Request[Any]
    AnyResult = Any
else:
    AnyWrite, AnyRequest, AnyResult = any_of(Write), any_of(Request), any_of(Message, bytes, int)


class Failure(Struct):
    kind: str
    message: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, errors.Error):
            public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            return Failure(public.__name__, str(error))
        return Failure("Error", f"The store met an unexpected {type(error).__name__}: {error}")

    def error(self) -> errors.Error:
        kind = getattr(errors, self.kind, None)
        known = isinstance(kind, type) and issubclass(kind, errors.Error)
        error: errors.Error = (kind if known and kind else errors.Error)(self.message)
        return error


class Envelope(Struct, array_like=True):
    committed: Count  # the last write that the client knows to be committed
    first: Count  # the number of writes[0], or of the client's next write
    writes: list[AnyWrite]
    request: AnyRequest | None
    again: bool = False  # an earlier owner may have carried out the request
    unanswered: bool = False  # it holds only writes, and its sender will not read a reply
    ticket: Ticket | None = None  # the same in every try of a request that is carried out `once`


class Reply(Struct, array_like=True):
    applied: int  # below `first - 1`, nothing was done and the client must send from here
    committed: int
    result: AnyResult | None = None  # with no request, that of the last write
    failure: Failure | None = None
    settings_version: int = 0  # changes when any collection's settings do
    fault: str | None = None  # why commits are failing
    refused: list[Failure] = []
    last: bool = False  # after a goodbye: the file is closed and the owner is ending
    id_floor: int = 0  # after a restore: ids below it that were reserved and not yet used must be given up


class Hello(Struct):
    """The first message on a connection. It is a map, so that any two versions can read each other's."""

    version: str
    client: Token = "?"
    worker: Annotated[str, Meta(max_length=300)] = ""  # host:pid, as the ledger shows it
    process: Annotated[str, Meta(max_length=300)] = ""  # proves that a local client is alive; empty if remote
    readonly: bool = False
    guest: bool = False  # the owner does not stay for it


class Welcome(Struct):
    version: str
    process: str = ""  # the identity of the process that holds the file
    failure: Failure | None = None
    silence_limit: float | None = None  # seconds of silence after which the client's claims are lost
