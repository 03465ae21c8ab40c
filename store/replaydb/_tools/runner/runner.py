"""Working through a search's queue with several copies of a command."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass

from replaydb._core.actions import canonical
from replaydb._core.errors import ClaimLost, GaveUp, InvalidInput, Timeout
from replaydb._features.searches import messages as m
from replaydb._features.searches.evaluation import with_token
from replaydb._features.searches.handle import Search
from replaydb._features.searches.job import Job
from replaydb._features.searches.result import Result
from replaydb._features.searches.worker import Backoff
from replaydb._store.handle import Store
from replaydb._tools.runner.answers import OUTPUT, Answer, Unreadable, read_answer
from replaydb._tools.runner.candidates import Candidates
from replaydb._tools.runner.process import Launcher
from replaydb._tools.runner.slots import Vacancies

MOST_LOSSES = 5  # a candidate may be what kills its runners
_TICK_SECONDS = 0.25

_SETBACKS = """
    SELECT DISTINCT count(*) FILTER (status = 'failed'), count(*) FILTER (status = 'lost')
    FROM (SELECT digest, status FROM meta.attempts SEMI JOIN meta.queue USING (collection, digest)
        WHERE collection = ? AND coalesce(version, '') = ? AND NOT excused
        QUALIFY finished
            > coalesce(max(finished) FILTER (status = 'withdrawn') OVER (PARTITION BY digest), '-infinity'))
    GROUP BY digest
"""


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    jobs: int
    timeout: float | None
    retries: int
    score_key: str
    patience: float


class Runner:
    """`tell` is given a line for each failed attempt, and for anything else that the user should know."""

    def __init__(
        self, db: Store, search: Search, candidates: Candidates, plan: Plan, program: str, tell: Callable[[str], None]
    ) -> None:
        self.evaluated = self.no_score = self.failed_attempts = 0
        self.stop = threading.Event()
        self._db, self._search, self._candidates, self._plan, self._tell = db, search, candidates, plan, tell
        self._counting = threading.Lock()
        self._told_of_misfit = False
        self.slots = Vacancies(plan.jobs)
        self.outage: GaveUp | None = None  # why the last slot left, if it was for that
        # Until the program has given a score, failures are more likely its own fault than an outage.
        self._has_worked = search.stats().evaluated > 0
        self._backoffs = [Backoff(search.name, plan.patience) for _ in range(plan.jobs)]
        search._recorder.program = program
        search._recorder.tell = lambda note: tell(f"Note: {note.replace('history=' + repr('full'), '--history full')}")

    def enqueue(self) -> None:
        self._search.enqueue(map(json.loads, self._candidates.values()))

    def run(self, tick: Callable[[], None]) -> None:
        """Return when the queue is finished or `stop` is set, with no command running and no claim held."""
        limit = 0
        with closing(Launcher(self._plan.command, self._plan.timeout, self.stop)) as launcher:
            while not (self.stop.is_set() or self.outage) and (needed := self._attempts_needed()) > limit:
                limit = needed
                self._db.search(self._search.name, max_attempts=limit)
                self._drain(launcher, tick)

    def _attempts_needed(self) -> int:
        """The store counts lost attempts against max_attempts too, but a kill should not use up the retries."""
        retries = self._plan.retries
        owed = [failed + lost for failed, lost in self._setbacks() if failed <= retries and lost < MOST_LOSSES]
        return max([retries, *owed]) + 1

    def retries_to_go_on(self) -> int:
        """The value of --retries that would give every queued candidate another attempt."""
        return max([self._plan.retries + 1, *map(sum, self._setbacks())])

    def _setbacks(self) -> list[tuple[int, int]]:
        counts = self._db.sql(_SETBACKS, [self._search.name, self._search._version], timeout=None)
        return list(zip(*(column.to_pylist() for column in counts.columns), strict=True))

    def _drain(self, launcher: Launcher, tick: Callable[[], None]) -> None:
        with ThreadPoolExecutor(self._plan.jobs) as pool:
            try:
                running = {pool.submit(self._work, launcher, slot) for slot in range(self._plan.jobs)}
                while running:
                    finished, running = wait(running, _TICK_SECONDS, FIRST_EXCEPTION)
                    for worker in finished:
                        worker.result()
                    tick()
            except BaseException:
                self.stop.set()
                raise

    def _work(self, launcher: Launcher, slot: int) -> None:
        self.slots.set_present(slot, True)
        backoff = self._backoffs[slot]
        while not (outage := backoff.refusal()) and not self.stop.wait(backoff.pause()):
            try:
                taken = self._next_job(slot)
            except Timeout:
                continue  # the rest are running elsewhere, and may come back
            if taken is None:
                break
            job, granted = taken
            try:
                self.slots.set_busy(slot, True)
                with suppress(ClaimLost):
                    self._attempt(job, granted, launcher, slot)
            finally:
                self.slots.set_busy(slot, False)
                job.release()  # whatever stopped it was not the candidate's fault
        self.slots.set_present(slot, False)
        self.outage = outage

    def _next_job(self, slot: int) -> tuple[Job, m.Granted] | None:
        slots, search = self.slots, self._search
        if slots.is_pausing(slot):
            self.stop.wait(_TICK_SECONDS / 2)
            raise Timeout
        # If this whole run is what is broken, another that shares the queue makes better use of the retries.
        untried = not slots.may_retry(slot) or (slots.is_in_doubt(slot) and search.stats().running > slots.busy)
        if not untried and slots.is_unproven(slot):  # it proves itself on a fresh candidate if there is one
            with suppress(Timeout):
                if taken := self._take(slot, 0, untried=True):
                    return taken
            untried = not slots.may_retry(slot)
        return self._take(slot, _TICK_SECONDS / (4 if untried else 1), untried)

    def _pacing(self, slot: int) -> m.Pacing | None:
        return self._backoffs[slot].pacing() if self._has_worked else None

    def _take(self, slot: int, seconds: float, untried: bool) -> tuple[Job, m.Granted] | None:
        recorder = self._search._recorder

        def attempt(token: str) -> tuple[Job, m.Granted] | None:
            request = m.Take(recorder.name, token, seconds, untried, recorder.version, self._pacing(slot))
            if isinstance(answer := recorder.connection.call(request), m.Granted):
                return Job(recorder, token, (answer.action, answer.form)), answer
            if isinstance(answer, m.Rest):
                self.stop.wait(min(answer.seconds, _TICK_SECONDS))
            if answer:
                raise Timeout
            return None

        return with_token(recorder, attempt)

    def _attempt(self, job: Job, granted: m.Granted, launcher: Launcher, slot: int) -> None:
        action, began = canonical(job.action), time.monotonic()
        as_given = json.dumps(job.action, separators=(",", ":"), ensure_ascii=False).encode()
        outcome = launcher.run(self._candidates.get(action, as_given), slot)
        problem = outcome.problem
        if problem is None:
            try:
                answer = read_answer(outcome.last_line, self._plan.score_key, self._search._recorder.objectives)
            except Unreadable as error:
                problem = str(error)
            else:
                self.slots.succeeded(slot, action)
                self._backoffs[slot].worked(began)
                self._has_worked = True
                return self._record(job, answer, outcome.stderr)
        if self.stop.is_set():
            return
        self.slots.failed(slot, action)  # before the candidate can be taken again
        if self._has_worked:
            self._backoffs[slot].failed(granted, RuntimeError(problem))
        job._retry(f"{problem}\n{outcome.stderr}".rstrip(), self._pacing(slot))
        with self._counting:
            self.failed_attempts += 1
        last_words = "".join(f": {line[:200]}" for line in outcome.stderr.strip().splitlines()[-1:])
        self._tell(f"{action[:80].decode(errors='ignore')} failed: {problem}{last_words}")

    def _record(self, job: Job, answer: Answer, stderr: str) -> None:
        no_score = answer.has_no_score
        error = f"the command gave no score: {answer.line[:1000]}\n{stderr}".rstrip() if no_score else None
        self._record_score(job, answer, stderr, error)
        with self._counting:
            self.evaluated += 1
            self.no_score += no_score

    def _record_score(self, job: Job, answer: Answer, stderr: str, failure: str | None) -> None:
        """The score has been paid for, so fields that do not fit must not lose it."""
        *richer, plainest = answer.storable_forms(stderr)
        result = Result(answer.score, feasible=answer.feasible)
        for fields in richer:
            try:
                job._finish(result, fields, False, True, None, failure)
                return
            except InvalidInput as error:
                if not self._told_of_misfit:
                    self._told_of_misfit = True
                    self._tell(
                        f"Note: {error} Such results keep their score and, if it fits, their line in {OUTPUT!r}."
                    )
        job._finish(result, plainest, False, True, None, failure)
