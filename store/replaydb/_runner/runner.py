"""Working through a search's queue with several copies of a command."""

import json
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass

from replaydb._core.actions import canonical
from replaydb._errors import ClaimLost, InvalidInput, Timeout
from replaydb._handles.job import Job
from replaydb._handles.search import Search
from replaydb._handles.store import Store
from replaydb._runner.answers import OUTPUT, Answer, Unreadable, read_answer
from replaydb._runner.candidates import Candidates
from replaydb._runner.process import Launcher

MOST_LOSSES = 5  # a candidate may be what kills its runners
_TICK_SECONDS = 0.25

_SETBACKS = """
    SELECT DISTINCT count(*) FILTER (status = 'failed'), count(*) FILTER (status = 'lost')
    FROM meta.attempts SEMI JOIN meta.queue USING (collection, digest) WHERE collection = ? GROUP BY digest
"""


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    jobs: int
    timeout: float | None
    retries: int
    score_key: str


class Runner:
    """`tell` is given a line for each failed attempt, and for anything else that the user should know."""

    def __init__(self, db: Store, search: Search, candidates: Candidates, plan: Plan, tell: Callable[[str], None]):
        self.evaluated = self.no_score = self.failed_attempts = 0
        self.stop = threading.Event()
        self._db, self._search, self._candidates, self._plan, self._tell = db, search, candidates, plan, tell
        self._counting = threading.Lock()
        self._told_of_misfit = False

    def enqueue(self) -> None:
        self._search.enqueue(map(json.loads, self._candidates))

    def run(self, tick: Callable[[], None]) -> None:
        """Return when the queue is finished or `stop` is set, with no command running and no claim held."""
        limit = 0
        with closing(Launcher(self._plan.command, self._plan.timeout, self.stop)) as launcher:
            while not self.stop.is_set() and (needed := self._attempts_needed()) > limit:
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
        counts = self._db.sql(_SETBACKS, [self._search.name], timeout=None)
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
        while not self.stop.is_set():
            try:
                job = self._search.take(timeout=2 * _TICK_SECONDS)
            except Timeout:
                continue  # the rest are running elsewhere, and may come back
            if job is None:
                return
            try:
                with suppress(ClaimLost):
                    self._attempt(job, launcher, slot)
            finally:
                job.release()  # whatever stopped it was not the candidate's fault

    def _attempt(self, job: Job, launcher: Launcher, slot: int) -> None:
        action = canonical(job.action)
        outcome = launcher.run(self._candidates.get(action, action), slot)
        problem = outcome.problem
        if problem is None:
            try:
                return self._record(job, read_answer(outcome.last_line, self._plan.score_key), outcome.stderr)
            except Unreadable as error:
                problem = str(error)
        if self.stop.is_set():
            return
        job.fail(f"{problem}\n{outcome.stderr}".rstrip(), retry=True)
        with self._counting:
            self.failed_attempts += 1
        last_words = "".join(f": {line[:200]}" for line in outcome.stderr.strip().splitlines()[-1:])
        self._tell(f"{action[:80].decode(errors='ignore')} failed: {problem}{last_words}")

    def _record(self, job: Job, answer: Answer, stderr: str) -> None:
        if no_score := math.isnan(answer.score):
            job.fail(f"the command gave no score: {answer.line[:1000]}\n{stderr}".rstrip())
        else:
            self._record_score(job, answer, stderr)
        with self._counting:
            self.evaluated += 1
            self.no_score += no_score

    def _record_score(self, job: Job, answer: Answer, stderr: str) -> None:
        """The score has been paid for, so fields that do not fit must not lose it."""
        *richer, plainest = answer.storable_forms(stderr)
        for fields in richer:
            try:
                job.done(answer.score, fields)
                return
            except InvalidInput as error:
                if not self._told_of_misfit:
                    self._told_of_misfit = True
                    self._tell(
                        f"Note: {error} Such results keep their score and, if it fits, their line in {OUTPUT!r}."
                    )
        job.done(answer.score, plainest)
