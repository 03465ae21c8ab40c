"""Studies and their trials in the file, and the changes to them."""

from replaydb._features.studies.messages import TrialState
from replaydb._features.studies.trial_references import TRIAL_IDS_PER_STUDY
from replaydb._kernel.commit.changes import Insert
from replaydb._kernel.storage.schema import BOOL, HOLDS, INT, REAL, TEXT, Care, declare

# The columns of a trial that is copied from a file. One that a worker held then has failed.
_REASON = '"fail_reason":"The store was copied while the trial ran."'
COPIED = {
    "state": "if(client IS NULL, state, 'FAIL')",
    "finished": "if(client IS NULL, finished, started)",
    "system_attrs": (
        f"if(client IS NULL, system_attrs, system_attrs[:-2] || if(system_attrs = '{{}}', '', ',') || '{_REASON}}}')"
    ),
    "client": "NULL",
    "process": "NULL",
}

_TRIALS_CARE = Care(
    row_size="strlen(params) + strlen(distributions) + strlen(user_attrs) + strlen(system_attrs)",
    disowned=HOLDS.disowned,
    restored=lambda study: COPIED | {"id": f"{study * TRIAL_IDS_PER_STUDY} + number"},
)

studies = declare("studies", collection=INT, directions=TEXT, token=INT)
study_attrs = declare("study_attrs", key=TEXT, collection=INT, position=INT, scope=TEXT, name=TEXT, value=TEXT)
parameters = declare(
    "parameters", key=TEXT, collection=INT, position=INT, name=TEXT, sql_type=TEXT, distribution=TEXT
)  # fmt: skip
trials = declare(
    "trials", _TRIALS_CARE,
    id=INT, collection=INT, number=INT, version=INT, state=TEXT, value=REAL, objectives=TEXT,
    feasible=BOOL, started=INT, finished=INT, params=TEXT, distributions=TEXT, user_attrs=TEXT,
    system_attrs=TEXT, bytes=INT, worker=TEXT, client=TEXT, process=TEXT, retries=INT, created_by=INT,
    changed_by=INT,
)  # fmt: skip
trial_steps = declare("trial_steps", key=TEXT, collection=INT, number=INT, step=INT, value=REAL)


class StudyCreated(Insert):
    table = studies
    collection: int
    directions: str  # "min" or "max" for each objective, with spaces between
    token: int


class StudyAttrSet(Insert):
    table = study_attrs
    replaces = True
    key: str
    collection: int
    position: int
    scope: str
    name: str
    value: str


class ParameterSaved(Insert):
    table = parameters
    replaces = True
    key: str
    collection: int
    position: int
    name: str
    sql_type: str
    distribution: str | None  # the first that a trial drew it from


class TrialSaved(Insert):
    table = trials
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
    table = trial_steps
    key: str
    collection: int
    number: int
    step: int
    value: float | None  # None for NaN


class StepReplaced(StepReported):
    replaces = True
