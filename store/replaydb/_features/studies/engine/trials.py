"""A study's trials: the unfinished and the lately finished in memory, and all of them in the tables."""

import heapq
import json
import math
import random
from collections import OrderedDict, deque
from itertools import takewhile

from replaydb._core.errors import InvalidInput
from replaydb._features.studies.engine.documents import assignments, parsed
from replaydb._features.studies.engine.parameters import Parameters
from replaydb._features.studies.engine.tables import StepReplaced, StepReported
from replaydb._features.studies.engine.totals import Totals
from replaydb._features.studies.engine.trial import TRIALS, LiveTrial, read_trials, size_of
from replaydb._features.studies.messages import AttrScope, SetTrialState, StartTrial, Trial, TrialState, Verdict
from replaydb._kernel.commit.changes import now
from replaydb._kernel.commit.clients import Holder
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.commit.pending import Pending
from replaydb._kernel.protocol import Stats
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry

DONE = Verdict("done")

_RECENT_BYTES = 2**19  # of finished trials stay in memory, so that workers keep up with no SQL
_PAGE_BYTES = 4 * 2**20


class Trials:
    """Every method needs the engine's lock.

    Each change gives a trial the next `version`, so a client can ask for what it lacks. A change that a kill undid
    would have its version given out again, so versions count only within one `epoch`, which is one loading.
    Finished trials of a version up to `stored_to` are in the tables alone.
    """

    def __init__(self, committer: Committer, cursor: Cursor, entry: Entry) -> None:
        self._committer, self._entry = committer, entry
        self._parameters = Parameters(committer, cursor, entry.id)
        self.totals = Totals.counted(cursor, entry)
        self.epoch = random.SystemRandom().getrandbits(62) + 1
        self.version = cursor.one(f"SELECT coalesce(max(version), 0) FROM {TRIALS} WHERE collection = ?", [entry.id])
        self.stored_to: int = self.version
        self.stored_in = 0  # the commit that holds the last of those
        self.in_memory: OrderedDict[int, LiveTrial] = OrderedDict()  # by number, in order of version
        self.held: dict[int, LiveTrial] = {}
        self.by_creator: dict[int | None, int] = {}  # the number of each trial in memory, by its token
        self._by_starter: dict[int | None, LiveTrial] = {}  # the running ones, by the token that started them
        self._waiting: list[int] = []  # a heap of numbers
        self._recent: deque[tuple[LiveTrial, int, int]] = deque()  # the finished ones, each with its size and commit
        self._recent_bytes = 0
        self._unsaved: dict[int, LiveTrial] = {}
        for row, stored in read_trials(cursor, entry.id, "state IN ('WAITING', 'RUNNING')"):
            self._admit(LiveTrial.of(row, stored))
        order = f"value {'DESC' if entry.settings.goal == 'max' else 'ASC'}, version"
        first = f"SELECT number FROM {TRIALS} WHERE collection = {entry.id} AND state = 'COMPLETE' ORDER BY {order}"
        best = read_trials(cursor, entry.id, f"number = ({first} LIMIT 1)")
        self.best: LiveTrial | None = LiveTrial.of(*best[0]) if best else None

    def __len__(self) -> int:
        return self.totals.states.total()

    def stats(self) -> Stats:
        return self.totals.stats(self._entry)

    def _admit(self, trial: LiveTrial) -> None:
        self.in_memory[trial.number] = trial
        self.by_creator[trial.created_by] = trial.number
        self._index(trial)

    def _index(self, trial: LiveTrial) -> None:
        if trial.state == "WAITING":
            heapq.heappush(self._waiting, trial.number)
        elif trial.state == "RUNNING" and trial.changed_by is not None:
            self._by_starter[trial.changed_by] = trial
        if trial.holder:
            self.held[trial.number] = trial

    # Changes

    def add(self, given: Trial, token: int | None) -> LiveTrial:
        trial = LiveTrial(given, token)
        if trial.params.members.keys() != trial.distributions.members.keys():
            raise InvalidInput("A trial needs one distribution for each of its parameters.")
        self._parameters.adopt(trial.distributions.members)
        trial.number, trial.steps = len(self), {}
        self.totals.states[trial.state] += 1
        self._admit(trial)
        for step, value in given.steps.items():
            self.report(trial, step, value)
        self._changed(trial)
        return trial

    def start(self, request: StartTrial, holder: Holder) -> LiveTrial:
        if (trial := self._by_starter.get(request.token)) is None:
            waiting = self._first_waiting()
            trial = waiting if waiting and request.take_waiting else self.add(Trial(0, "WAITING"), None)
            self._run(trial, request, holder)
        return trial

    def _first_waiting(self) -> LiveTrial | None:
        """It also clears the heap of those that wait no more."""
        while self._waiting:
            if (trial := self.in_memory.get(self._waiting[0])) and trial.state == "WAITING":
                return trial
            heapq.heappop(self._waiting)
        return None

    def set_state(self, trial: LiveTrial, request: SetTrialState, holder: Holder) -> Verdict:
        if request.state == "RUNNING" and trial.state != "WAITING":
            return Verdict("taken")
        if request.values is not None:
            trial.values = request.values
        if request.state == "RUNNING":
            self._run(trial, request, holder)
        else:
            self._move(trial, request.state, request.time, request.token)
        return DONE

    def _run(self, trial: LiveTrial, request: StartTrial | SetTrialState, holder: Holder) -> None:
        trial.started, trial.worker = request.time, holder.worker
        self._move(trial, "RUNNING", request.time, request.token)
        if request.hold:
            trial.holder, trial.retries = holder, request.hold.retries
        self._index(trial)

    def _move(self, trial: LiveTrial, state: TrialState, time: int, token: int | None) -> None:
        self.totals.states[trial.state] -= 1
        self.totals.states[state] += 1
        self.held.pop(trial.number, None)
        self._by_starter.pop(trial.changed_by, None)
        trial.state, trial.changed_by, trial.holder = state, token, None
        if trial.is_finished:
            trial.finished = time
        elif state == "WAITING":
            self._index(trial)
        self._changed(trial)

    def set_param(self, trial: LiveTrial, name: str, value: str, distribution: str) -> Verdict:
        parsed(value)
        if (other := self._parameters.suggest(name, distribution)) is not None:
            return Verdict("incompatible", other)
        trial.params.members[name], trial.distributions.members[name] = value, distribution
        self._changed(trial)
        return DONE

    def set_attr(self, trial: LiveTrial, scope: AttrScope, key: str, value: str, exact: str | None) -> Verdict:
        for where, name, text in assignments(trial.attrs["system"], scope, key, value, exact):
            trial.attrs[where].members[name] = text
        self._changed(trial)
        return DONE

    def report(self, trial: LiveTrial, step: int, value: float) -> Verdict:
        """A step is a row of its own, so a long curve does not write its trial again and again."""
        change, collection = StepReplaced if step in trial.steps else StepReported, self._entry.id
        key = f"{collection}:{trial.number}:{step}"
        self._committer.record(change(key, collection, trial.number, step, None if math.isnan(value) else value))
        trial.steps[step] = value
        self._advance(trial)
        return DONE

    def abandon(self, trial: LiveTrial, reason: str) -> None:
        """Fail a held trial, and enqueue its parameters again with the attributes that Optuna gives a retry."""
        retry, system = trial.message(), trial.attrs["system"]
        attrs = {"failed_trial": trial.number, **parsed(retry.system_attrs)}
        earlier = attrs.get("retry_history")
        attrs["retry_history"] = history = [*(earlier if isinstance(earlier, list) else ()), trial.number]
        system.members["fail_reason"] = json.dumps(reason)
        self._move(trial, "FAIL", now(), None)
        if len(history) <= trial.retries:
            retry.state, retry.values, retry.started, retry.steps = "WAITING", None, None, {}
            retry.system_attrs = json.dumps(attrs)
            self.add(retry, None)

    def _advance(self, trial: LiveTrial) -> None:
        trial.version = self.version = self.version + 1
        self.in_memory.move_to_end(trial.number)

    def _changed(self, trial: LiveTrial) -> None:
        self._advance(trial)
        if trial.is_finished:
            self._unsaved.pop(trial.number, None)
            self._retire(trial)
        else:
            self._unsaved[trial.number] = trial
            self._committer.expect(self)

    def drain(self, pending: Pending) -> None:
        """An unfinished trial's row is written once a commit, however often it has changed."""
        for trial in self._unsaved.values():
            message = trial.message()
            pending.add(trial.row(self._entry.id, message), size_of(message))
        self._unsaved = {}

    def _retire(self, trial: LiveTrial) -> None:
        row = trial.row(self._entry.id, trial.message())
        self._committer.record(row, row.nbytes)
        self.totals.nbytes += row.nbytes
        if trial.state == "COMPLETE":
            if self.best is None or self._is_better(trial.value, self.best.value):
                self.best = trial
            if self._entry.settings.score and row.feasible and self._is_better(trial.value, self.totals.best):
                self.totals.best = trial.value
        self._recent.append((trial, row.nbytes, self._committer.latest))
        self._recent_bytes += row.nbytes
        while self._recent_bytes > _RECENT_BYTES and len(self._recent) > 1:
            oldest, nbytes, self.stored_in = self._recent.popleft()
            self._recent_bytes -= nbytes
            self.stored_to = oldest.version
            del self.in_memory[oldest.number]
            self.by_creator.pop(oldest.created_by, None)

    def _is_better(self, value: float | None, other: float | None) -> bool:
        if value is None or other is None:
            return value is not None
        return value > other if self._entry.settings.goal == "max" else value < other

    def changed_since(self, version: int, finished_only: bool) -> list[Trial]:
        """Of those in memory."""
        newest_first = takewhile(lambda trial: trial.version > version, reversed(self.in_memory.values()))
        return [trial.message() for trial in newest_first if trial.is_finished or not finished_only]


def stored_page(cursor: Cursor, collection: int, after: int, last: int) -> tuple[list[Trial], int]:
    """Some megabytes of the finished trials whose versions lie between these two, and the version that they reach."""
    finished = f"state NOT IN ('WAITING', 'RUNNING') AND version > {after}"
    beyond = cursor.duck.execute(
        f"""SELECT min(version) FROM (SELECT version, sum(bytes) OVER (ORDER BY version) AS total FROM {TRIALS}
            WHERE collection = {collection} AND {finished} AND version <= {last}) WHERE total > {_PAGE_BYTES}"""
    ).fetchall()[0][0]
    end = last if beyond is None else beyond
    return [trial for _, trial in read_trials(cursor, collection, f"{finished} AND version <= {end}")], end
