"""A search's ledger, claims and queue in the file, and the changes to them."""

from replaydb._kernel.commit.changes import Change, Insert, KeyDeleted
from replaydb._kernel.storage.schema import BLOB, BOOL, HOLDS, INT, REAL, TEXT, Care, declare

ATTEMPT_SIZE = "128 + coalesce(strlen(action), 0)"

attempts = declare(
    "attempts", Care(numbered=True, row_ids="row_id", row_size=ATTEMPT_SIZE),
    number=INT, collection=INT, digest=BLOB, action=TEXT, status=TEXT, source=TEXT, final=BOOL,
    score=REAL, row_id=INT, worker=TEXT, token=TEXT, started=INT, finished=INT, error=TEXT, form=TEXT,
    parents=BLOB, repeats=INT, mean=REAL, spread=REAL, objectives=TEXT, program=TEXT, replay=BOOL,
    kept_bytes=INT, withdrawal=TEXT, version=TEXT, feasible=BOOL, excused=BOOL, annotated=INT, on_policy=BOOL,
    old_spelling=TEXT,
)  # fmt: skip
claims = declare(
    "claims", HOLDS, token=TEXT, collection=INT, digest=BLOB, action=TEXT, started=INT, client=TEXT, worker=TEXT,
    process=TEXT, version=TEXT, doubts=BLOB,
)  # fmt: skip
queue = declare(
    "queue", Care(numbered=True, row_size="strlen(action)"),
    number=INT, collection=INT, digest=BLOB, action=TEXT, time=INT, form=TEXT, priority=REAL,
    version=TEXT, old_spelling=TEXT,
)  # fmt: skip
action_types = declare("action_types", collection=INT, types=TEXT)


class AttemptEnded(Insert):
    table = attempts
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
    version: str | None = None
    feasible: bool | None = None  # False if this draw or an earlier one of the result breaks a constraint
    excused: bool | None = None  # it failed in an outage
    annotated: int | None = None  # when its fields were last added to
    on_policy: bool | None = None
    old_spelling: str | None = None  # "kept" or "lost", for an action from before 1 and 1.0 differed


class AttemptsWithdrawn(Change):
    """The results of these actions, up to the attempt `last`, no longer count."""

    collection: int
    digests: list[bytes]
    last: int
    token: str


class AttemptsExcused(Change):
    """These failures have turned out to be the start of an outage."""

    numbers: list[int]


class ResultAnnotated(Change):
    number: int
    field_bytes: int  # what its fields now take in the history
    time: int


class LookupAdmitted(Change):
    """A result that was recorded only to be looked up becomes an ordinary one."""

    number: int


class ActionTypesLearned(Insert):
    """The search's history view is written again with it."""

    table = action_types
    replaces = True
    collection: int
    types: str


class ClaimGranted(Insert):
    table = claims
    token: str
    collection: int
    digest: bytes
    action: str | None
    started: int
    client: str
    worker: str
    process: str
    version: str | None = None
    doubts: bytes | None = None  # the calls of invalidate since it began, as MessagePack


class ClaimEnded(KeyDeleted):
    table = claims
    token: str


class ActionQueued(Insert):
    table = queue
    number: int
    collection: int
    digest: bytes
    action: str
    time: int
    form: str | None = None
    priority: float | None = None
    version: str | None = None
    old_spelling: str | None = None


class ActionDequeued(KeyDeleted):
    table = queue
    number: int
