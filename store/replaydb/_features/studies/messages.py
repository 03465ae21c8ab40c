"""Optuna's studies and trials.

Parameters, distributions and attributes travel as JSON text, in which NaN and Infinity are numbers. A `token` is
random, and lets the engine recognise a request that is made again. Times are microseconds since 1970, UTC.
"""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from replaydb._kernel.protocol.base import Command, Count, Message, Request, Write

Direction = Literal["min", "max"]
TrialState = Literal["WAITING", "RUNNING", "COMPLETE", "PRUNED", "FAIL"]
AttrScope = Literal["user", "system"]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Moment = Annotated[int, Meta(ge=-(2**56), le=2**57)]  # within what a TIMESTAMP holds

FINISHED_STATES = ("COMPLETE", "PRUNED", "FAIL")

# SQL reads a value as plain JSON. Where that loses its type, the system attribute named EXACT + "scope:key" has the
# exact form, and a null there means that it has none any more.
EXACT = "$exact:"


class Trial(Message):
    """Each of the four texts is a JSON object."""

    number: Count
    state: TrialState
    values: list[float] | None = None
    started: Moment | None = None
    finished: Moment | None = None
    params: str = "{}"
    distributions: str = "{}"
    user_attrs: str = "{}"
    system_attrs: str = "{}"
    steps: dict[Int64, float] = {}  # the intermediate values


class Study(Message):
    id: int
    name: str
    sql_name: str
    directions: list[Direction]
    user_attrs: str
    system_attrs: str


class StudyIds(Message):
    by_name: dict[str, int]


class TrialChanges(Message):
    """If `epoch` is not the one that was asked about, the client forgets the trials that it has."""

    epoch: int
    version: int  # the next `after` if there are `more`, and otherwise the next `since`
    more: bool
    trials: list[Trial]


class Verdict(Message):
    """What became of a change to a trial."""

    outcome: Literal["done", "missing", "finished", "taken", "incompatible"]
    distribution: str = ""  # the one that an incompatible parameter has


class Hold(Struct, array_like=True):
    """Makes a running trial fail if its client goes away."""

    retries: Count  # how often the same parameters may be enqueued again for that


class ListStudies(Request[StudyIds]):
    pass


class GetStudy(Request[Study]):
    study: Count


class CreateStudy(Command[int | None]):
    """Returns its id, or None if a study has that name."""

    name: str
    token: Int64
    directions: Annotated[list[Direction], Meta(min_length=1)]
    user_attrs: str = "{}"
    system_attrs: str = "{}"


class DeleteStudy(Command[None]):
    once = True
    study: Count


class SetStudyAttr(Command[None]):
    once = True
    study: Count
    scope: AttrScope
    key: str
    value: str
    exact: str | None = None


class CreateTrial(Command[int]):
    """Add a trial as it is given, but with the next number, which it returns."""

    study: Count
    token: Int64
    trial: Trial


class StartTrial(Command[Trial]):
    """Run a new trial or, with `take_waiting`, the first that waits if there is one."""

    holds = True
    study: Count
    token: Int64
    time: Moment
    take_waiting: bool
    hold: Hold | None = None


class AddTrials(Message):
    """A part of a spool, which follows the CreateStudy of that name."""

    name: str
    trials: list[Trial]


class SetTrialState(Command[Verdict]):
    holds = True
    trial: Count
    token: Int64
    state: TrialState
    values: list[float] | None
    time: Moment
    hold: Hold | None = None

    def patience(self) -> float:
        return math.inf if self.state in FINISHED_STATES else super().patience()  # its result has been paid for


class GetTrial(Request[Trial]):
    trial: Count


class GetBestTrial(Request[Trial | None]):
    """The first to complete with the best first value, whatever its constraints."""

    study: Count


class CountTrials(Request[int]):
    study: Count
    states: list[TrialState]


class GetTrialChanges(Request[TrialChanges]):
    """The trials that have changed since a version."""

    study: Count
    epoch: Int64
    since: Count
    after: Count  # the finished ones up to this version need not be read from the tables again
    finished_only: bool


class TrialWrite(Write):
    """Its result is a Verdict. `name` is empty, since the trial's id says where it belongs."""

    trial: Count


class SetTrialParam(TrialWrite):
    key: str
    value: str
    distribution: str


class SetTrialAttr(TrialWrite):
    scope: AttrScope
    key: str
    value: str
    exact: str | None = None


class ReportStep(TrialWrite):
    step: Int64
    value: float
