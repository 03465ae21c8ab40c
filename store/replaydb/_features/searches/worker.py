"""Working through a search's queue, with plain or asynchronous evaluations, and backing off while they all fail."""

import inspect
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from replaydb._client.waiting import off_loop, wait_for, wait_for_async
from replaydb._core import arguments
from replaydb._core.errors import ClaimLost, GaveUp, InvalidInput, InvalidType
from replaydb._features.searches import messages as m
from replaydb._features.searches.evaluation import check_result, with_token
from replaydb._features.searches.job import Job, give_back
from replaydb._features.searches.recorder import Recorder
from replaydb._kernel.protocol import Held
from replaydb._kernel.protocol.base import new_token

PATIENCE = 120.0

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_FEWEST_TRIES = 10  # before it gives up, for a few slow failures alone may outlast its patience
_LONGEST_REST = 0.5  # before it asks again, since other work may come

_log = logging.getLogger("replaydb")


class Backoff:
    """One worker's run of failures. The store decides which failures count, and this how soon to try again."""

    def __init__(self, name: str, patience: float | None) -> None:
        self._name, self._patience = name, arguments.seconds("patience", patience)
        self._success: tuple[float, float] | None = None
        self._random = random.Random()
        self._reset()

    def _reset(self) -> None:
        self._failures, self._unexplained = 0, set[bytes]()
        self._error: BaseException | None = None
        self._since: float | None = None  # when the outage began
        self._next_try = 0.0

    def pacing(self) -> m.Pacing:
        now, success = time.monotonic(), self._success
        ago = success and (now - success[0], now - success[1])
        return m.Pacing(self._failures > 0, len(self._unexplained) >= m.OUTAGE_ACTIONS, ago)

    def worked(self, began: float) -> None:
        self._success = began, time.monotonic()
        self._reset()

    def failed(self, granted: m.Granted, error: BaseException) -> None:
        self._failures, self._error = self._failures + 1, error
        if not granted.is_suspect and len(self._unexplained) < m.OUTAGE_ACTIONS:
            self._unexplained.add(granted.action)
        if granted.in_outage or len(self._unexplained) >= m.OUTAGE_ACTIONS:
            self._since = self._since or time.monotonic()
        self.tried()

    def tried(self) -> None:
        """The pauses grow with the outage, so that its end is noticed a quarter of its length later at most."""
        if since := self._since:
            pause = min(max((time.monotonic() - since) / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._next_try = time.monotonic() + pause * self._random.uniform(0.75, 1)

    def pause(self) -> float:
        return max(0.0, self._next_try - time.monotonic())

    def refusal(self) -> GaveUp | None:
        """Once its patience is used up."""
        since = self._since
        if not since or self._failures < _FEWEST_TRIES or (lasted := time.monotonic() - since) < self._patience:
            return None
        error = GaveUp(
            f"Every evaluation of {self._name!r} has failed for {lasted:.0f} s, {self._failures:,} in a row. The last "
            f"error was {self._error!r:.500}. The queue is intact, and these failures do not count against "
            "max_attempts. Mend the cause and start again, or give more patience. If the actions that are left can "
            "never work, give NaN for them."
        )
        error.__cause__ = self._error
        return error


class Worker:
    def __init__(
        self, recorder: Recorder, fn: Callable[[Any], Any], timeout: float | None, patience: float | None
    ) -> None:
        if not callable(fn):
            raise InvalidType(f"fn must be a function; got {arguments.brief(fn)}.")
        self._fn = fn
        self._recorder, self._connection, self._name = recorder, recorder.connection, recorder.name
        self._timeout, self._backoff = timeout, Backoff(recorder.name, patience)
        self.finished = 0
        arguments.seconds("timeout", timeout)

    def run(self) -> None:
        def work_once(token: str) -> bool:
            granted = wait_for(self._name, self._timeout, partial(self._take, token))
            if isinstance(granted, m.Rest):
                time.sleep(min(granted.seconds, _LONGEST_REST))
            elif granted:
                with self._job(token, granted) as job:
                    began = time.monotonic()
                    try:
                        self._recorder.check_room(job._action, {})
                        result = self._fn(job.action)
                    except Exception as error:
                        self._fail(job, granted, error)
                    else:
                        self.finished += self._finish(job, granted, began, check_result(job, result, "work"))
            return granted is not None

        while with_token(self._recorder, work_once):
            if refusal := self._backoff.refusal():
                raise refusal
            if pause := self._backoff.pause():
                time.sleep(pause)
        self._tell_of_leftovers()

    async def run_async(self, concurrency: int) -> None:
        """One loop takes the jobs, and gives each to a task."""
        import asyncio

        running: set[asyncio.Task[None]] = set()

        async def settle(seconds: float | None) -> None:
            """Until a task ends, or for so long."""
            if not running:
                return await asyncio.sleep(seconds or 0)
            ended, _ = await asyncio.wait(running, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                running.remove(task)
                task.result()

        try:
            while True:
                if (refusal := self._backoff.refusal()) and not running:
                    raise refusal
                if refusal or len(running) >= concurrency or any(task.done() for task in running):
                    await settle(None)
                elif pause := self._backoff.pause():
                    await settle(pause)
                elif isinstance(taken := await self._take_async(may_wait=not running), tuple):
                    self._backoff.tried()
                    running.add(asyncio.create_task(self._attempt_async(*taken)))
                    await asyncio.sleep(0)  # so that it starts, and a cancellation reaches the code that ends its job
                elif taken is None and not running:
                    break
                else:
                    await settle(min(taken.seconds, _LONGEST_REST) if isinstance(taken, m.Rest) else _LONGEST_REST)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        await off_loop(self._connection, self._tell_of_leftovers)

    async def _take_async(self, *, may_wait: bool) -> tuple[Job, m.Granted] | m.Rest | Held | None:
        take = partial(self._take, token := new_token())
        try:
            granted: m.Granted | m.Rest | Held | None
            if may_wait:
                granted = await wait_for_async(
                    self._connection, self._name, self._timeout, take, self._recorder.version
                )
            else:
                granted = await off_loop(self._connection, take, 0.0)
        except BaseException:
            give_back(self._recorder, token)
            raise
        return (self._job(token, granted), granted) if isinstance(granted, m.Granted) else granted

    async def _attempt_async(self, job: Job, granted: m.Granted) -> None:
        def finish() -> bool:
            with job:
                return self._finish(job, granted, began, result)

        try:
            await off_loop(self._connection, self._recorder.check_room, job._action, {})
            began, result = time.monotonic(), self._fn(job.action)
            result = await result if inspect.isawaitable(result) else result
        except Exception as error:
            return await off_loop(self._connection, self._fail, job, granted, error)
        except BaseException:
            job._drop()
            raise
        is_finished = await off_loop(self._connection, finish)
        self.finished += is_finished

    def _take(self, token: str, seconds: float) -> m.Granted | m.Rest | Held | None:
        request = m.Take(self._name, token, seconds, False, self._recorder.version, self._backoff.pacing())
        return self._connection.call(request)

    def _job(self, token: str, granted: m.Granted) -> Job:
        return Job(self._recorder, token, (granted.action, granted.form))

    def _finish(self, job: Job, granted: m.Granted, began: float, result: Any) -> bool:
        """Whether a score was recorded. What goes wrong with this action alone is logged, so that the queue goes on."""
        try:
            job._done_for_good(result)
        except ClaimLost:
            return False
        except InvalidInput as error:
            if not job._ended:
                self._fail(job, granted, error)
                return False
            _log.warning("%r: %s", job, error)
        self._backoff.worked(began)
        return True

    def _fail(self, job: Job, granted: m.Granted, error: Exception) -> None:
        _log.warning("%r failed", job, exc_info=error)
        self._backoff.failed(granted, error)
        with suppress(ClaimLost):
            job._retry(error, self._backoff.pacing())

    def _tell_of_leftovers(self) -> None:
        if given_up := self._connection.call(m.GetVersionStats(self._name, self._recorder.version)).given_up:
            _log.warning(
                "The queue of %r still has %d unfinished. meta.attempts says why, and a higher max_attempts "
                "tries again those that have used theirs.", self._name, given_up,
            )  # fmt: skip
