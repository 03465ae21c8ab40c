"""One trial in the engine's memory, and its form in the tables."""

import json
import math
from collections import defaultdict

from replaydb._features.studies.engine import tables
from replaydb._features.studies.engine.documents import Document
from replaydb._features.studies.engine.tables import TrialSaved
from replaydb._features.studies.messages import FINISHED_STATES, Trial
from replaydb._features.studies.trial_references import TRIAL_IDS_PER_STUDY
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.storage.cursor import Cursor, name_of

TRIALS = name_of(tables.trials)

_TRIAL_BYTES = 128  # counted for each finished trial, beside its text and its steps
_STEP_BYTES = 16
_CONSTRAINTS = "constraints"  # Optuna's system attribute for a list of them, and its prefix for named ones


class LiveTrial:
    """`created_by` and `changed_by` are the tokens of the requests that made it and last changed its state."""

    def __init__(self, trial: Trial, created_by: int | None) -> None:
        self.number, self.state, self.values = trial.number, trial.state, trial.values
        self.started, self.finished = trial.started, trial.finished
        self.params, self.distributions = Document(trial.params), Document(trial.distributions)
        self.attrs = {"user": Document(trial.user_attrs), "system": Document(trial.system_attrs)}
        self.steps = trial.steps
        self.worker: str | None = None
        self.created_by = created_by
        self.changed_by: int | None = None
        self.holder: Holder | None = None  # it fails if this client goes away
        self.retries = 0
        self.version = 0  # the study's, at the trial's last change

    @staticmethod
    def of(row: TrialSaved, trial: Trial) -> "LiveTrial":
        live = LiveTrial(trial, row.created_by)
        live.worker = row.worker
        live.changed_by, live.retries, live.version = row.changed_by, row.retries, row.version
        if row.client is not None:
            live.holder = Holder(row.client, row.worker or "", row.process or "")
        return live

    @property
    def is_finished(self) -> bool:
        return self.state in FINISHED_STATES

    @property
    def value(self) -> float | None:
        """The first value. NaN counts as none, since it would sort as the best."""
        return self.values[0] if self.values and not math.isnan(self.values[0]) else None

    @property
    def is_feasible(self) -> bool:
        """Optuna takes a constraint above zero to be violated."""
        for key, text in self.attrs["system"].members.items():
            if key.partition(":")[0] == _CONSTRAINTS:
                given = json.loads(text)
                if any(isinstance(x, int | float) and x > 0 for x in (given if isinstance(given, list) else [given])):
                    return False
        return True

    def message(self) -> Trial:
        """A copy, which may be used without the lock."""
        return Trial(
            self.number, self.state, self.values, self.started, self.finished,
            self.params.text(), self.distributions.text(), self.attrs["user"].text(), self.attrs["system"].text(),
            dict(self.steps),
        )  # fmt: skip

    def row(self, collection: int, trial: Trial) -> TrialSaved:
        """`trial` is its message."""
        holder = self.holder
        return TrialSaved(
            collection * TRIAL_IDS_PER_STUDY + self.number, collection, self.number, self.version, self.state,
            self.value, None if self.values is None else json.dumps(self.values), self.is_feasible,
            self.started, self.finished, trial.params, trial.distributions, trial.user_attrs, trial.system_attrs,
            size_of(trial) if self.is_finished else 0, self.worker, holder.client if holder else None,
            holder.process if holder else None, self.retries, self.created_by, self.changed_by,
        )  # fmt: skip


def size_of(trial: Trial) -> int:
    texts = (trial.params, trial.distributions, trial.user_attrs, trial.system_attrs)
    return _TRIAL_BYTES + sum(map(len, texts)) + _STEP_BYTES * len(trial.steps)


def read_trials(cursor: Cursor, collection: int, condition: str) -> list[tuple[TrialSaved, Trial]]:
    """The stored trials that meet a condition, in the order of their last change."""
    chosen = f"FROM {TRIALS} WHERE collection = {collection} AND {condition}"
    rows = [TrialSaved(*row) for row in cursor.duck.execute(f"{chosen} ORDER BY version").fetchall()]
    steps: dict[int, dict[int, float]] = defaultdict(dict)
    if rows:
        for number, step, value in cursor.duck.execute(
            f"""SELECT number, step, coalesce(value, 'nan') FROM {name_of(tables.trial_steps)}
            WHERE collection = {collection} AND number IN (SELECT number {chosen}) ORDER BY number, step"""
        ).fetchall():
            steps[number][step] = value
    return [(row, _message_of(row, steps[row.number])) for row in rows]


def _message_of(row: TrialSaved, steps: dict[int, float]) -> Trial:
    values = None if row.objectives is None else json.loads(row.objectives)
    return Trial(
        row.number, row.state, values, row.started, row.finished,
        row.params, row.distributions, row.user_attrs, row.system_attrs, steps,
    )  # fmt: skip
