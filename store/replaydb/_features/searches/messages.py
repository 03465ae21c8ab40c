"""Results, their history, claims and the queue."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from replaydb._core.rows.layout import Packed
from replaydb._kernel.protocol.base import (
    Command,
    Count,
    Digest,
    Filter,
    Held,
    Message,
    Request,
    Seconds,
    Texts,
    Token,
    Write,
)
from replaydb._kernel.protocol.rows import Drawn, Shape

MAX_PARENTS = 4096

Parents = Annotated[bytes, Meta(max_length=16 * MAX_PARENTS)]  # their digests, one after another
Priority = Annotated[float, Meta(ge=-1e300, le=1e300)]


class Known(Message):
    score: float
    objectives: list[float] = []
    row: Packed | None = None  # its fields, if they were asked for and the search has any


class Granted(Message):
    action: bytes
    form: str = ""
    drawn: int = 0  # how many draws its result has so far


class Listed(Message):
    digests: bytes
    times: bytes  # int64, which orders the results of several shards


class Results(Message):
    """Results with all that is kept of them. The arrays have an entry for each row."""

    rows: Packed
    stands: bytes  # bool
    repeats: bytes  # int64
    spreads: bytes  # float64
    any_spelling: bytes  # bool: it is not known which of its whole numbers were floats
    types: str  # of the actions' parameters, as JSON
    at_once: int  # how many it is wise to ask for


class Ancestors(Message):
    digests: list[bytes]
    parents: list[bytes]


class EndClaim(Write):
    """End a claim with no result."""

    token: Token
    status: Literal["failed", "released"]
    error: str | None = None


class Revisit(Write):
    """Enter a known action in a search's on-policy window."""

    action: bytes
    form: str = ""


class Lookup(Request[Known | None]):
    name: str
    digest: Digest
    fields: bool = False


class Contains(Request[bool]):
    name: str
    digest: Digest


class Recent(Request[Drawn]):
    name: str
    count: Count


class ListResults(Request[Listed]):
    """The results that stand, in the order in which they were recorded. The filter is on the history's view."""

    slow = True
    name: str
    filter: Filter | None = None


class RankedAtLeast(Shape, frozen=True):
    rank: float


class BestResults(Request[Drawn]):
    """The best of the results that count, evicted or not. The filter and `by` are on the history's view."""

    slow = True
    name: str
    count: Count
    filter: Filter | None = None
    by: str | None = None
    to_replay: bool = False  # leave out those that were recorded with replay=False
    min_rank: float | None = None
    use: bool = True
    by_niche: bool = False  # `count` of each, with no filter


class GetResults(Request[Results]):
    """A row for each of these distinct actions, all of which have had a result."""

    slow = True
    name: str
    digests: bytes


class Pareto(Request[Results]):
    slow = True
    name: str


class Ancestry(Request[Ancestors]):
    """These actions and all their ancestors, as far as they have had a result, each with its parents."""

    name: str
    digests: list[Digest]


class Claim(Command[Known | Granted | Held]):
    holds = True
    name: str
    token: Token
    action: bytes
    wait: Seconds = 0
    repeats: Count = 1
    admit: bool = False  # a result that was only to be looked up enters the pool


class Take(Command[Granted | Held | None]):
    """Claim the next queued action. Held means that all are running, and None that the queue is empty."""

    holds = True
    name: str
    token: Token
    wait: Seconds = 0
    untried: bool = False  # pass over those that have failed before


class Enqueue(Command[int]):
    once = True
    name: str
    actions: list[bytes]
    forms: list[str] = []
    priority: Priority | None = None


class Dequeue(Command[int]):
    once = True
    name: str
    digests: list[Digest]


class Record(Command[Texts | None]):
    """Results, as rows of the search. `token` names a claim to finish, or just this call.

    The answer says what the history had to leave out.
    """

    name: str
    token: Token
    rows: Packed
    claimed: bool = False
    replay: bool = True
    lookup_only: bool = False
    error: str | None = None
    state: dict[str, bytes | None] = {}
    repeat: bool = False  # each is one more draw of its action's result
    parents: list[Parents] = []  # of each row, if any has some
    program: Token | None = None
    # These serve imports. Each list is empty, or has an entry for each row.
    draws: list[tuple[Annotated[int, Meta(ge=1, le=2**31)], float]] = []  # how many its score is the mean of; spread
    any_spelling: list[bool] = []  # its action, written without floats, answers for either spelling
    finished: list[Annotated[int, Meta(ge=0, le=2**57)]] = []  # microseconds since 1970; 0 is now
    fresh: bool = False  # Busy, if one of the actions has a score

    def patience(self) -> float:
        return math.inf  # these results have been paid for


class Withdraw(Command[int]):
    """Withdraw the results of these actions, or those that a filter on the history's view selects."""

    once = True
    name: str
    token: Token
    actions: list[bytes]
    forms: list[str]
    filter: Filter | None = None
    requeue: bool = False
