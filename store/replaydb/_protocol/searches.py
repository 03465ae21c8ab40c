"""Results, claims and the queue."""

import math
from typing import Literal

from replaydb._core.rows.layout import Packed
from replaydb._protocol.base import (
    Change,
    Count,
    Digest,
    Held,
    Message,
    Request,
    Seconds,
    Token,
    Write,
)
from replaydb._protocol.rows import Drawn


class Known(Message):
    score: float


class Granted(Message):
    action: bytes


class EndClaim(Write):
    """End a claim with no result."""

    token: Token
    status: Literal["failed", "released"]
    error: str | None = None


class Revisit(Write):
    """Enter a known action in a search's on-policy window."""

    action: bytes


class Lookup(Request[Known | None]):
    name: str
    digest: Digest


class Contains(Request[bool]):
    name: str
    digest: Digest


class Recent(Request[Drawn]):
    name: str
    count: Count


class Claim(Change[Known | Granted | Held]):
    holds = True
    name: str
    token: Token
    action: bytes
    wait: Seconds = 0


class Take(Change[Granted | Held | None]):
    """Claim the next queued action. Held means that all are running, and None that the queue is empty."""

    holds = True
    name: str
    token: Token
    wait: Seconds = 0


class Enqueue(Change[int]):
    name: str
    actions: list[bytes]


class Record(Change[None]):
    """Results, as rows of the search. `token` names a claim to finish, or just this call."""

    name: str
    token: Token
    rows: Packed
    claimed: bool = False
    replay: bool = True
    lookup_only: bool = False
    error: str | None = None
    state: dict[str, bytes | None] = {}

    def patience(self) -> float:
        return math.inf  # these results have been paid for


SearchWrite = EndClaim | Revisit
SearchRequest = Lookup | Contains | Recent | Claim | Take | Enqueue | Record
SearchResult = Known | Granted
