"""Results, their history, claims and the queue. A digest is mixed with its version, as `versions` describes."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from replaydb._core.arguments import MAX_NAME_LENGTH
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
from replaydb._kernel.protocol.collections import Stats
from replaydb._kernel.protocol.rows import Drawn, Shape

MAX_PARENTS = 4096
OUTAGE_ACTIONS = 3  # when so many fail in a row that were not known to be bad, everything is taken to be failing

UNKNOWN, KNOWN, INFEASIBLE, GRANTED = range(4)  # what `Answers` says of an action

Parents = Annotated[bytes, Meta(max_length=16 * MAX_PARENTS)]  # their digests, one after another
Version = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Priority = Annotated[float, Meta(ge=-1e300, le=1e300)]


class Known(Message):
    score: float
    objectives: list[float] = []
    row: Packed | None = None  # its fields, if they were asked for and the search has any
    feasible: bool = True


class Granted(Message):
    action: bytes
    form: str = ""
    drawn: int = 0  # how many draws its result has so far
    is_suspect: bool = False  # it has failed while others worked
    in_outage: bool = False


class Answers(Message):
    """For each of many actions, what `Known` or `Granted` says of one."""

    states: bytes
    scores: list[float]  # of a granted one, how many draws it has
    objectives: list[list[float]] = []
    rows: Packed | None = None  # of the known ones, if their fields were asked for and the search has any


class Rest(Message):
    """The actions that are free have just failed. Ask again after a while."""

    seconds: float


class Pacing(Message):
    """How a worker that backs off is faring."""

    is_failing: bool = False  # its last attempt failed
    in_outage: bool = False
    success: tuple[Seconds, Seconds] | None = None  # how long ago its last good attempt began and ended


class Listed(Message):
    digests: bytes
    times: bytes  # int64, which orders the results of several shards


class Results(Message):
    """Results with all that is kept of them. The arrays have an entry for each row."""

    rows: Packed
    stands: bytes  # bool
    repeats: bytes  # int64
    spreads: bytes  # float64
    feasible: bytes  # bool
    any_spelling: bytes  # bool: it is not known which of its whole numbers were floats
    types: str  # of the actions' parameters, as JSON
    at_once: int  # how many it is wise to ask for


class Ancestors(Message):
    digests: list[bytes]
    keys: list[bytes]
    parents: list[bytes]


class EndClaim(Write):
    """End a claim with no result, or all that are left of a `ClaimMany`."""

    token: Token
    status: Literal["failed", "released"]
    error: str | None = None
    pacing: Pacing | None = None


class Revisit(Write):
    """Enter a known action in a search's on-policy window."""

    action: bytes
    form: str = ""
    version: Version = ""


class GetVersionStats(Request[Stats]):
    name: str
    version: Version


class LookupMany(Request[Answers]):
    slow = True
    name: str
    digests: list[Digest]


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
    version: Version = ""


class ListResults(Request[Listed]):
    """The results that stand, in the order in which they were recorded. The filter is on the history's view."""

    slow = True
    name: str
    filter: Filter | None = None


class Rarities(Message):
    """For each of a few columns of the history, the values by id of the results that have one."""

    columns: dict[str, dict[int, str | bool]]


class ListRarities(Request[Rarities]):
    """What an export needs beside `Results`. It is a request of its own since shards have no history view in common."""

    slow = True
    name: str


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
    version: Version = ""


class GetResults(Request[Results]):
    """A row for each of these distinct actions, all of which have had a result."""

    slow = True
    name: str
    digests: bytes
    paths: list[tuple[str, ...]] | None = None  # the only fields to read, beside the score and the rank


class Pareto(Request[Results]):
    """The front of the results that pass the filter, which is on the history's view."""

    slow = True
    name: str
    filter: Filter | None = None
    version: Version = ""


class Ancestry(Request[Ancestors]):
    """These actions and all their ancestors, as far as they have had a result, each with its parents."""

    name: str
    digests: list[Digest]  # the actions' own, as parents' are, and not keys
    version: Version = ""


class Claim(Command[Known | Granted | Held]):
    holds = True
    name: str
    token: Token
    action: bytes
    wait: Seconds = 0
    repeats: Count = 1
    admit: bool = False  # a result that was only to be looked up enters the pool
    version: Version = ""


class ClaimMany(Command[Answers | Held]):
    """Claim all that are free of these distinct actions. Held means that none is, and that some are still unknown."""

    holds = True
    name: str
    token: Annotated[str, Meta(min_length=1, max_length=40)]  # each claim's is made from it by `claim_token`
    actions: list[bytes]
    wait: Seconds = 0
    repeats: Count = 1
    admit: bool = False
    version: Version = ""


def claim_token(token: str, key: bytes) -> str:
    return f"{token}:{key[8:].hex()}"


class Take(Command[Granted | Held | Rest | None]):
    """Claim the next queued action. Held means that all are running, and None that the queue is empty."""

    holds = True
    name: str
    token: Token
    wait: Seconds = 0
    untried: bool = False  # pass over those that have failed before
    version: Version = ""
    pacing: Pacing | None = None


class Enqueue(Command[int]):
    once = True
    name: str
    actions: list[bytes]
    forms: list[str] = []
    priority: Priority | None = None
    version: Version = ""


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
    infeasible: list[bool] = []  # of each row, if any is
    of_many: bool = False  # they finish claims of the `ClaimMany` with this token, all or none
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
    version: Version = ""  # of the actions


class Annotate(Command[Texts | None]):
    """Add the fields of a row to a result. The answer is as for `Record`."""

    once = True
    name: str
    digest: Digest
    patch: Packed


class PinResults(Command[int]):
    once = True
    name: str
    digests: list[Digest]
    pinned: bool = True
    rehearsal: bool = False  # only raise what it would
