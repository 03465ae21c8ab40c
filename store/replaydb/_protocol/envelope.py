"""What travels on a connection: a greeting each way, then envelopes and their replies."""

from typing import Annotated

from msgspec import Meta, Struct

from replaydb import _errors
from replaydb._protocol.base import (
    Count,
    Held,
    Texts,
    Ticket,
    Token,
)
from replaydb._protocol.collections import CollectionRequest, CollectionResult
from replaydb._protocol.edits import EditRequest
from replaydb._protocol.embeddings import EmbeddingRequest, EmbeddingResult
from replaydb._protocol.episodes import EpisodeWrite
from replaydb._protocol.leases import LeaseRequest, LeaseWrite
from replaydb._protocol.rows import RowRequest, RowResult, RowWrite
from replaydb._protocol.searches import SearchRequest, SearchResult, SearchWrite
from replaydb._protocol.selections import SelectionRequest
from replaydb._protocol.store import StoreRequest, StoreResult
from replaydb._protocol.studies import StudyRequest, StudyResult, StudyWrite

AnyWrite = RowWrite | LeaseWrite | EpisodeWrite | SearchWrite | StudyWrite
AnyRequest = (
    CollectionRequest
    | RowRequest
    | EditRequest
    | LeaseRequest
    | EmbeddingRequest
    | SearchRequest
    | SelectionRequest
    | StoreRequest
    | StudyRequest
)
AnyResult = (
    CollectionResult | RowResult | EmbeddingResult | SearchResult | StoreResult | StudyResult
    | Held | Texts | bytes | bool | int
)  # fmt: skip


class Failure(Struct):
    kind: str
    message: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, _errors.Error):
            return Failure(type(error).__name__, str(error))
        return Failure("Error", f"The store met an unexpected {type(error).__name__}: {error}")

    def error(self) -> _errors.Error:
        kind = getattr(_errors, self.kind, None)
        known = isinstance(kind, type) and issubclass(kind, _errors.Error)
        error: _errors.Error = (kind if known and kind else _errors.Error)(self.message)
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


class Welcome(Struct):
    version: str
    process: str = ""  # the identity of the process that holds the file
    failure: Failure | None = None
    lease: float | None = None  # seconds of silence after which the client's claims are lost
