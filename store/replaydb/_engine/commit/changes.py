"""Every change to the file's data, as plain records.

A change holds an outcome, such as which rows were evicted, and never a decision to make again. So replaying it
needs no policy, no clock and no live state. These are written to the log as they are, which makes their tags and
the order of their fields part of the file's format. Arrays are raw little-endian bytes.
"""

import time
from typing import ClassVar, Literal

import sqlalchemy as sa
from msgspec import Struct

from replaydb._core.rows.layout import Packed
from replaydb._engine.storage import schema
from replaydb._engine.storage.columns import Form
from replaydb._protocol import TrialState

Mark = Literal["tick", "priority"]  # the columns of a row that change without its values


def now() -> int:
    return time.time_ns() // 1000


class Place(Struct, frozen=True, array_like=True):
    """Where one set of rows is stored."""

    table: str
    collection: int
    part: str | None


class Change(Struct, tag=True, array_like=True, gc=False):
    pass


# Rows


class RowsWritten(Change):
    place: Place
    columns: tuple[tuple[str, Form], ...]  # the name and form of each field's column
    seqs: bytes  # int64
    rows: Packed
    tick: int
    time: int
    priority: float
    groups: bytes = b""  # int64, in a buffer with groups


class RowsAppended(RowsWritten):
    """Their arrival numbers are new, and higher than all before them."""


class RowsReplaced(RowsWritten):
    pass


class RowsUpdated(Change):
    """New values for some fields of distinct rows. All else about the rows stays."""

    place: Place
    columns: tuple[tuple[str, Form], ...]  # of these fields only, as is `rows`
    seqs: bytes  # int64
    rows: Packed
    variable_bytes: bytes  # int64, for the whole of each row; empty if no field of variable size is among them


class RowsRemoved(Change):
    place: Place
    seqs: bytes  # int64


class MarksWrittenBack(Change):
    """The rows' own column catches up with its packed log."""

    place: Place
    mark: Mark
    seqs: bytes  # int64
    values: bytes  # int64 ticks or float64 priorities


class MarksCleared(Change):
    place: Place
    mark: Mark


class EvictionsMerged(Change):
    place: Place
    spans: int  # of equal time, each of which becomes one entry


# The catalog's tables


class Insert(Change):
    """A row of `table`, with a field for each column. The first is its key."""

    table: ClassVar[sa.Table]
    replaces: ClassVar[bool] = False  # a row with this key may be there already


class Delete(Change):
    """Its one field is the key of a row of `table`."""

    table: ClassVar[sa.Table]


class AttemptEnded(Insert):
    table = schema.attempts
    number: int
    collection: int
    digest: bytes
    action: str | None
    status: str
    source: str
    final: bool
    score: float | None
    row_id: int | None
    worker: str
    token: str
    started: int | None
    finished: int
    error: str | None
    form: str | None = None
    parents: bytes | None = None  # their digests, one after another
    repeats: int | None = None  # how many draws the result has with this one, if it was given as one of several
    mean: float | None = None  # of those draws, whereas `score` is this draw's own
    spread: float | None = None
    objectives: str | None = None  # this draw's own, as a JSON object
    program: str | None = None
    replay: bool | None = None  # whether the result belongs in the pool
    kept_bytes: int | None = None  # what its form, parents and fields take
    withdrawal: str | None = None
    on_policy: bool | None = None
    old_spelling: str | None = None  # "kept" or "lost", for an action from before 1 and 1.0 differed


class AttemptsWithdrawn(Change):
    """The results of these actions, up to the attempt `last`, no longer count."""

    collection: int
    digests: list[bytes]
    last: int
    token: str


class LookupAdmitted(Change):
    """A result that was recorded only to be looked up becomes an ordinary one."""

    number: int


class ActionTypesLearned(Insert):
    """The search's history view is written again with it."""

    table = schema.action_types
    replaces = True
    collection: int
    types: str


class ClaimGranted(Insert):
    table = schema.claims
    token: str
    collection: int
    digest: bytes
    action: str | None
    started: int
    client: str
    worker: str
    process: str
    doubts: bytes | None = None  # the calls of invalidate since it began, as MessagePack


class ClaimEnded(Delete):
    table = schema.claims
    token: str


class LeaseGranted(Insert):
    table = schema.leases
    token: str
    collection: int
    ids: bytes  # int64; empty for a lease of room
    room_rows: int
    room_bytes: int
    started: int
    client: str
    worker: str
    process: str


class LeaseEnded(Delete):
    table = schema.leases
    token: str


class ActionQueued(Insert):
    table = schema.queue
    number: int
    collection: int
    digest: bytes
    action: str
    time: int
    form: str | None = None
    priority: float | None = None
    old_spelling: str | None = None


class ActionDequeued(Delete):
    table = schema.queue
    number: int


class EpisodeSaved(Insert):
    table = schema.episodes
    replaces = True
    episode: int
    collection: int
    stream: str
    status: str
    length: int
    total_reward: float
    started: int
    ended: int | None
    client: str
    worker: str
    process: str


class EpisodeDeleted(Delete):
    table = schema.episodes
    episode: int


class MarksLogged(Insert):
    table = schema.usage
    number: int
    collection: int
    part: str | None
    kind: Mark
    seqs: bytes  # this and the next two are .npy
    marks: bytes
    repeats: bytes | None
    peak: float


class EvictionsLogged(Insert):
    table = schema.evictions
    number: int
    collection: int
    part: str | None
    time: int
    row_count: int
    nbytes: int
    scored: int
    score_min: float | None
    score_sum: float | None
    score_max: float | None


class ArraySaved(Insert):
    table = schema.arrays
    replaces = True
    key: str
    collection: int
    name: str
    value: bytes


class ArrayDropped(Delete):
    table = schema.arrays
    key: str


class StateSet(Insert):
    table = schema.state
    replaces = True
    key: str
    value: bytes
    readable: str | None = None


class StateDeleted(Delete):
    table = schema.state
    key: str


class ReceiptSet(Insert):
    table = schema.receipts
    replaces = True
    client: str
    last_write: int
    time: int
    answer: int | None = None


class ReceiptDropped(Delete):
    table = schema.receipts
    client: str


class CounterSet(Insert):
    table = schema.counters
    replaces = True
    name: str
    value: int


class CounterDropped(Delete):
    table = schema.counters
    name: str


# Studies


class StudyCreated(Insert):
    table = schema.studies
    collection: int
    directions: str  # "min" or "max" for each objective, with spaces between
    token: int


class StudyAttrSet(Insert):
    table = schema.study_attrs
    replaces = True
    key: str
    collection: int
    position: int
    scope: str
    name: str
    value: str


class ParameterSaved(Insert):
    table = schema.parameters
    replaces = True
    key: str
    collection: int
    position: int
    name: str
    sql_type: str
    distribution: str | None  # the first that a trial drew it from


class TrialSaved(Insert):
    table = schema.trials
    replaces = True
    id: int
    collection: int
    number: int
    version: int
    state: TrialState
    value: float | None
    objectives: str | None  # all its values. This and the four texts below are JSON
    feasible: bool
    started: int | None
    finished: int | None
    params: str
    distributions: str
    user_attrs: str
    system_attrs: str
    nbytes: int
    worker: str | None
    client: str | None  # set while it would fail if this client went away
    process: str | None
    retries: int
    created_by: int | None
    changed_by: int | None


class StepReported(Insert):
    table = schema.trial_steps
    key: str
    collection: int
    number: int
    step: int
    value: float | None  # None for NaN


class StepReplaced(StepReported):
    replaces = True


AnyChange = (
    RowsAppended | RowsReplaced | RowsRemoved | MarksWrittenBack | MarksCleared | EvictionsMerged
    | AttemptEnded | ClaimGranted | ClaimEnded | ActionQueued | ActionDequeued | EpisodeSaved | MarksLogged
    | EvictionsLogged | ArraySaved | StateSet | StateDeleted | ReceiptSet | ReceiptDropped | CounterSet | CounterDropped
    | StudyCreated | StudyAttrSet | ParameterSaved | TrialSaved | StepReported | StepReplaced
    | RowsUpdated | EpisodeDeleted | LeaseGranted | LeaseEnded
    | AttemptsWithdrawn | LookupAdmitted | ActionTypesLearned | ArrayDropped
)  # fmt: skip


class Commit(Struct):
    """Changes that are durable together or not at all. Commits are numbered without gaps over a store's life."""

    number: int
    changes: list[AnyChange]
    nbytes: int = 0  # about what they take in memory
    freed_bytes: int = 0  # what the file no longer needs once it has them
