"""The one request interface between handles and an engine, wherever the engine runs.

A Write changes the live state at once and commits within a second. Writes are numbered per client, so
sending one again does nothing. Every other Request is safe to repeat as it is. Arrays travel as raw
little-endian bytes: ids as int64, and scores, weights and priorities as float64.
"""

from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from replaydb import _errors
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.layout import Packed
from replaydb._core.settings import Kind, Settings

VERSION = "0.1.0"
MAX_BATCH_BYTES = 2**30  # the rows of one call
MAX_MESSAGE_BYTES = MAX_BATCH_BYTES + 2**29  # with the uncommitted writes that may be sent again beside them
MAX_DRAWS = 2**26
DEFAULT_MEMORY_LIMIT = "1GiB"
READ_ONLY = "This store was opened read-only. To change it, open it without readonly=True or a read-only token."
USER_STATE = "user"
LONGEST_WAIT = 0.5  # seconds that an engine waits in one request; clients ask again until their own deadline

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=2**62)]
Draws = Annotated[int, Meta(ge=0, le=MAX_DRAWS)]
Seed = Annotated[int, Meta(ge=0)] | None
Seconds = Annotated[float, Meta(ge=0)]
Digest = Annotated[bytes, Meta(min_length=16, max_length=16)]
Token = Annotated[str, Meta(min_length=1, max_length=64)]


class Message(Struct, tag=True, array_like=True):
    pass


class Description(Message):
    kind: Kind
    settings: Settings
    layout: bytes
    sql_name: str


class Stats(Message):
    """A collection's totals."""

    name: str
    kind: str
    rows: int  # held now; for episodes, the steps
    bytes: int  # what the budget counts
    budget: int | None
    capacity: int | None
    evicted: int  # over the collection's whole life
    compressed: int = 0  # evicted rows whose embedding code is still held
    codes_dropped: int = 0
    staged: int = 0
    staged_dropped: int = 0
    evaluated: int = 0  # distinct actions in the ledger
    ledger_bytes: int = 0
    best: float | None = None  # a search's best score ever
    running: int = 0
    queued: int = 0
    episodes: int = 0


class Summary(Message):
    collections: list[Stats]


class Drawn(Message):
    rows: Packed
    population: int = 0
    probabilities: bytes = b""  # empty when the draw was uniform
    weights: bytes = b""
    lengths: bytes = b""  # for windows of episodes, how many steps each really has


class Held(Message):
    """The request must wait, and may be made again."""

    reason: str


class Known(Message):
    score: float


class Granted(Message):
    action: bytes


class Texts(Message):
    items: list[str]


class Page(Message):
    """Part of a query's result, as an Arrow IPC stream."""

    arrow: bytes
    more: bool


class Filter(Struct, array_like=True):
    where: str
    params: list[Any] | dict[str, Any] | None = None


class Request(Message, Generic[T]):
    changes: ClassVar[bool] = False  # refused on a read-only connection
    slow: ClassVar[bool] = False  # may wait, so it never holds up the client's stream of writes


class Change(Request[T]):
    """Returns after its commit, or for a local claim once it is noted."""

    changes = True
    slow = True


class Write(Message):
    name: str


class Append(Write):
    rows: Packed
    calls: list[Count]  # how many of the rows each add or extend gave
    pool: str | None = None


class SetPriorities(Write):
    ids: bytes
    priorities: bytes


class MarkEpisode(Write):
    episode: Count
    stream: str
    status: Literal["open", "interrupted"]


class EndClaim(Write):
    """End a claim with no result."""

    token: Token
    status: Literal["failed", "released"]
    error: str | None = None


class Revisit(Write):
    """Enter a known action in a search's on-policy window."""

    action: bytes


class Open(Request[Description]):
    slow = True
    name: str
    kind: Kind | None = None  # None opens whatever has the name, and creates nothing
    settings: dict[str, Any] = {}
    fields: tuple[Spec, ...] | None = None


class Define(Change[Description]):
    name: str
    fields: tuple[Spec, ...]


class Drop(Change[None]):
    name: str


class Clear(Change[None]):
    name: str


class Refresh(Change[int]):
    name: str


class ReserveIds(Change[int]):
    count: Annotated[int, Meta(ge=1, le=2**30)]


class Flush(Request[None]):
    slow = True


class Goodbye(Request[None]):
    slow = True


class GetStats(Request[Stats]):
    name: str


class Summarize(Request[Summary]):
    slow = True


class ListNames(Request[Texts]):
    kind: Kind | None = None


class Check(Request[Texts]):
    slow = True


class Backup(Request[None]):
    slow = True
    destination: str


class Compact(Change[None]):
    pass


class Get(Request[Drawn]):
    name: str
    ids: bytes
    skip_missing: bool = False
    use: bool = True


class Prefetch(Request[None]):
    slow = True
    name: str
    ids: bytes


class ListIds(Request[bytes]):
    """The live rows' ids, in order of arrival."""

    name: str
    filter: Filter | None = None


class Sample(Request[Drawn | Held]):
    name: str
    count: Draws
    seed: Seed = None
    prioritized: bool = False
    beta: Annotated[float, Meta(ge=0, le=1)] = 0.4
    replace: bool = True
    filter: Filter | None = None
    min_rank: float | None = None
    steps: Annotated[int, Meta(ge=1, le=2**20)] = 1  # episodes: each draw is a window of this many steps
    whole: bool = False  # episodes: only windows that have all their steps


class Weight(Message):
    population: int
    mass: float  # the sum of priority ** alpha, if the sample is prioritized
    least: float  # the smallest positive priority ** alpha


class Weigh(Request[Weight]):
    """What a sample would be drawn from, so that it can be split among shards."""

    slow = True
    sample: Sample


class TopK(Request[Drawn]):
    name: str
    count: Count
    filter: Filter | None = None
    min_rank: float | None = None
    use: bool = True


class Neighbours(Message):
    """Each query's results in turn, best first."""

    rows: Packed
    lengths: bytes  # int64: how many rows each query has
    similarities: bytes  # float32, higher is nearer
    compressed: bytes  # bool


class Nearest(Request[Neighbours]):
    name: str
    queries: bytes  # float64, `dim` to a query
    dim: Annotated[int, Meta(ge=1)]
    count: Count
    metric: Literal["cosine", "ip", "l2"] = "cosine"
    filter: Filter | None = None  # it leaves compressed rows out
    compressed: bool = True
    min_similarity: float | None = None
    use: bool = True


class AwaitRows(Request[Held | None]):
    """Wait until sampling may go ahead or, if `size` is given, until there are that many rows."""

    slow = True
    name: str
    wait: Seconds
    size: Count | None = None


class Admit(Request[Held | None]):
    """Wait until the rate limit lets `count` rows in, and count them."""

    changes = True
    slow = True
    name: str
    count: Count
    wait: Seconds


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
    name: str
    token: Token
    action: bytes
    wait: Seconds = 0


class Take(Change[Granted | Held | None]):
    """Claim the next queued action. Held means that all are running, and None that the queue is empty."""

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


class GetState(Request[bytes | None]):
    slow = True
    scope: str
    key: str


class ListState(Request[Texts]):
    slow = True
    scope: str


class SetState(Change[None]):
    scope: str
    values: dict[str, bytes | None]  # None deletes


class Query(Request[Page]):
    slow = True
    token: Token
    sql: str
    params: list[Any] | dict[str, Any] | None
    tables: dict[str, bytes]
    timeout: Seconds


class NextPage(Request[Page]):
    slow = True
    token: Token


class Cancel(Request[None]):
    """Stop a query, or forget a result or a spool. With no token, stop the client's filters."""

    slow = True
    token: Token | None = None


class Spool(Change[None]):
    """Set a change aside, unapplied, as part `number` of one transaction."""

    token: Token
    number: Count
    change: Open | Define | Append | Record | SetState


class ApplySpool(Change[None]):
    token: Token
    count: Count


AnyWrite = Append | SetPriorities | MarkEpisode | EndClaim | Revisit
AnyRequest = (
    Open | Define | Drop | Clear | Refresh | ReserveIds | Flush | Goodbye | GetStats | Summarize | ListNames
    | Check | Backup | Compact | Get | Prefetch | ListIds | Sample | Weigh | TopK | AwaitRows | Admit | Lookup
    | Contains | Recent | Claim | Take | Enqueue | Record | GetState | ListState | SetState | Query
    | NextPage | Cancel | Spool | ApplySpool | Nearest
)  # fmt: skip
AnyResult = (
    Description | Weight | Stats | Summary | Drawn | Neighbours | Held | Known | Granted | Texts | Page
    | bytes | bool | int
)  # fmt: skip


def is_slow(request: Request[Any]) -> bool:
    return request.slow or getattr(request, "filter", None) is not None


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


class Reply(Struct, array_like=True):
    applied: int  # below `first - 1`, nothing was done and the client must send from here
    committed: int
    result: AnyResult | None = None  # with no request, that of the last write
    failure: Failure | None = None
    settings_version: int = 0  # changes when any collection's settings do
    fault: str | None = None  # why commits are failing
    refused: list[Failure] = []
    last: bool = False  # after a goodbye: the file is closed and the owner is ending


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
