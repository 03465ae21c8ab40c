"""Paying once: for one action, in a thread or an asyncio task, and for a whole population."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from operator import is_
from types import FunctionType
from typing import Any, TypeVar

from replaydb._client.waiting import off_loop, wait_for, wait_for_async
from replaydb._core import arguments
from replaydb._core.actions import spelled
from replaydb._core.errors import ClaimLost, InvalidInput, InvalidType
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.searches import messages as m
from replaydb._features.searches.job import Job, give_back
from replaydb._features.searches.recorder import Recorder, by_labels, many_of, one_each, parent_digests, parents_of_each
from replaydb._features.searches.result import Result, Score
from replaydb._features.searches.versions import key_of
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token

T = TypeVar("T")

MOST_REPEATS = 2**31
MOST_ACTIONS = 2**20  # of one population

# The evaluations inside whose `fn` this code runs.
_inside: ContextVar[tuple["_Paying", ...]] = ContextVar("inside", default=())


def with_token(recorder: Recorder, attempt: Callable[[str], T]) -> T:
    """Wherever Ctrl-C strikes, a claim that was granted must end, for nobody else would ever end it."""
    token = new_token()
    try:
        return attempt(token)
    except BaseException:
        give_back(recorder, token)
        raise


class Unawaited(InvalidType):
    """A mistake in the call, for which no action is to blame."""

    def __init__(self, call: str) -> None:
        instead = "await evaluate_async for each action" if call == "evaluate_many" else f"use `await {call}_async`"
        super().__init__(f"{call} cannot await fn, which is asynchronous; {instead}. No attempt was spent.")


def refuse_asynchronous(fn: object, call: str) -> None:
    is_plain = isinstance(fn, FunctionType) and not fn.__code__.co_flags & inspect.CO_COROUTINE  # and quick to tell
    if not is_plain and inspect.iscoroutinefunction(fn):
        raise Unawaited(call)


def check_result(job: Job, result: T, call: str) -> T:
    """A lambda or an object may hide a coroutine function."""
    if hasattr(result, "__await__") or hasattr(result, "__anext__"):
        if inspect.iscoroutine(result):
            result.close()
        job.release()
        raise Unawaited(call)
    return result


async def attempt_async(job: Job, fn: Callable[[Any], Any], action: Any, finish: Callable[[Any], T]) -> T:
    """Await `fn`, and let `finish` end the job with its result, in a thread that no cancellation can stop."""
    try:
        result = fn(action)
        result = await result if inspect.isawaitable(result) else result
    except GeneratorExit:  # nothing may be awaited
        job._drop()
        raise
    except BaseException as error:
        await off_loop(job._connection, job.__exit__, type(error), error, None)
        raise
    return await off_loop(job._connection, finish, result)


class _Paying:
    """Its options are checked first, since a mistake in them should not cost an evaluation."""

    def __init__(self, recorder: Recorder, on_policy: bool, replay: bool, state: Fields, repeats: int) -> None:
        self._recorder, self._connection, self._name = recorder, recorder.connection, recorder.name
        self._on_policy, self._replay, self._state = bool(on_policy), bool(replay), state
        self._entries = {} if state is None else encoded_state(state)
        self._repeats = arguments.whole("repeats", repeats, 1, MOST_REPEATS)
        self._held: Sequence[bytes] = ()  # the actions, while `fn` runs

    @property
    def _place(self) -> tuple[str, str, str]:
        return self._connection.client, self._name, self._recorder.version

    def _refuse_own(self, texts: Iterable[bytes]) -> None:
        for outer in _inside.get():
            if outer._place == self._place and not set(outer._held).isdisjoint(texts):
                raise InvalidInput("fn evaluates an action that it was called for, so it would wait for itself.")

    def _call(self, fn: Callable[[Any], T], given: Any, texts: Sequence[bytes]) -> T:
        self._held, outside = texts, _inside.set((*_inside.get(), self))
        try:
            return fn(given)
        finally:
            self._held = ()
            _inside.reset(outside)

    def _revisit(self, action: tuple[bytes, str]) -> None:
        self._connection.submit(m.Revisit(self._name, *action, self._recorder.version))


class Evaluation(_Paying):
    def __init__(
        self, recorder: Recorder, action: Any, fields: Fields, on_policy: bool, replay: bool, state: Fields,
        repeats: int, parents: Iterable[Any] | None,
    ) -> None:  # fmt: skip
        super().__init__(recorder, on_policy, replay, state, repeats)
        self._action, self._given, self._fields = action, spelled(action), fields
        self._parents = parent_digests(parents, self._given[0])
        self._drawn, self._finished_here = 0, False
        self._refuse_own(self._given[:1])

    def run(self, fn: Callable[[Any], Any], timeout: float | None) -> Score:
        def attempt(token: str) -> Score | None:
            job = wait_for(self._name, timeout, partial(self._claim, token))
            if not isinstance(job, Job):
                return job
            with job:
                return self._finish(job, check_result(job, self._call(fn, self._action, self._given[:1]), "evaluate"))

        while (score := with_token(self._recorder, attempt)) is None:
            pass
        return score

    async def run_async(self, fn: Callable[[Any], Awaitable[Any]], timeout: float | None) -> Score:
        def finish(job: Job, result: Any) -> Score | None:
            with job:
                return self._finish(job, result)

        while True:
            token, line = new_token(), (self._recorder.version, self._given[0], self._repeats)
            try:
                job = await wait_for_async(self._connection, self._name, timeout, partial(self._claim, token), line)
            except BaseException:
                give_back(self._recorder, token)
                raise
            if not isinstance(job, Job):
                return job
            self._held, outside = self._given[:1], _inside.get()
            _inside.set((*outside, self))
            try:
                if (score := await attempt_async(job, fn, self._action, partial(finish, job))) is not None:
                    return score
            finally:
                self._held = ()
                _inside.set(outside)

    def _claim(self, token: str, seconds: float) -> Job | Score | p.Held:
        recorder = self._recorder
        values = recorder.fields(self._fields)
        request = m.Claim(self._name, token, self._given[0], seconds, self._repeats, self._replay, recorder.version)
        if isinstance(answer := self._connection.call(request), p.Held):
            return answer
        if isinstance(answer, m.Known):
            if self._on_policy and not self._finished_here:
                self._revisit(self._given)
                self._connection.flush()
            return dict(zip(recorder.objectives, answer.objectives, strict=True)) if answer.objectives else answer.score
        recorder.check_room(self._given, values)
        self._drawn = answer.drawn
        return Job(recorder, token, self._given, self._repeats > 1, self._parents)

    def _finish(self, job: Job, result: Any) -> Score | None:
        """None if it was one of several draws, whose mean the next claim learns."""
        self._finished_here = self._drawn + 1 >= self._repeats or self._is_failure(result)
        on_policy, state = (self._on_policy, self._state) if self._finished_here else (False, None)
        score = job._done_for_good(result, self._fields, on_policy, self._replay, state)
        return score if self._repeats == 1 else None

    def _is_failure(self, result: Score | Result) -> bool:
        with suppress(InvalidInput):
            score = self._recorder.score(result.score if isinstance(result, Result) else result)
            return Result(score).status == "failed"
        return False


def _is_reordered(now: list[Any], before: list[Any]) -> bool:
    return not all(map(is_, now, before)) and sorted(map(id, now)) == sorted(map(id, before))


class Population(_Paying):
    """It never waits for others while it holds a claim, so two that overlap cannot deadlock."""

    def __init__(
        self, recorder: Recorder, actions: Iterable[Any], on_policy: bool, replay: bool, state: Fields, repeats: int,
        parents: Iterable[Iterable[Any] | None] | None,
    ) -> None:  # fmt: skip
        super().__init__(recorder, on_policy, replay, state, repeats)
        self._actions = list(many_of("actions", actions))
        if len(self._actions) > MOST_ACTIONS:
            raise InvalidInput(f"One call evaluates at most {MOST_ACTIONS:,} actions. Split them, or use enqueue.")
        self._given = list(map(spelled, self._actions))
        self._texts = [text for text, _ in self._given]
        self._parents = parents_of_each(parents, self._texts)
        self._scores: dict[bytes, Score] = {}
        self._in_window: set[int] = set()
        self._refuse_own(self._texts)

    def run(self, fn: Callable[[list[Any]], Any], timeout: float | None) -> list[Any]:
        """Actions are named by their first places in the population."""
        pending = sorted(dict(zip(self._texts[::-1], range(len(self._texts))[::-1], strict=True)).values())
        while pending:
            pending = with_token(self._recorder, partial(self._round, fn, timeout, pending))
        if self._on_policy:
            for place in sorted(set(range(len(self._given))) - self._in_window):
                self._revisit(self._given[place])
            self._connection.flush()
        if self._entries:
            self._connection.call(p.SetState(p.USER_STATE, self._entries))
        scores = [self._scores[text] for text in self._texts]
        return [dict(score) if isinstance(score, dict) else score for score in scores]

    def _round(
        self, fn: Callable[[list[Any]], Any], timeout: float | None, pending: list[int], token: str
    ) -> list[int]:
        """Evaluate those that are free, and return those whose scores are still to be learned."""
        recorder, texts = self._recorder, [self._texts[place] for place in pending]

        def claim(seconds: float) -> m.Answers | p.Held:
            options = seconds, self._repeats, self._replay, recorder.version
            return self._connection.call(m.ClaimMany(self._name, token, texts, *options))

        answers = wait_for(self._name, timeout, claim)
        scores: Sequence[Any] = answers.scores
        if answers.objectives:
            scores = [dict(zip(recorder.objectives, values, strict=False)) for values in answers.objectives]
        self._scores.update(zip(texts, scores, strict=True))  # those that are not known yet are set again
        if m.GRANTED not in answers.states:
            return []
        mine = [place for place, state in zip(pending, answers.states, strict=True) if state == m.GRANTED]
        others = [place for place, state in zip(pending, answers.states, strict=True) if state == m.UNKNOWN]
        drawn = (count for count, state in zip(answers.scores, answers.states, strict=True) if state == m.GRANTED)
        is_last = self._repeats == 1 or min(drawn) + 1 >= self._repeats
        recorder.check_room(max([self._given[place] for place in mine], key=lambda given: len(given[0])), {})
        with Job(recorder, token, self._given[mine[0]]) as every:  # it ends whatever claims are left
            results, error = self._results(fn, every, mine)
            try:
                self._record(token, mine[: len(results)], results, is_last, is_last and not (others or error))
            finally:
                if error:
                    raise error
            every._if_dropped.detach()
        return others if self._repeats == 1 else sorted(others + mine)

    def _results(self, fn: Callable[[list[Any]], Any], job: Job, mine: list[int]) -> tuple[list[Any], Any]:
        """A generator may give the first few and then raise, so its error is returned beside them."""
        results: list[Any] = []

        def collect(actions: list[Any]) -> None:
            given = by_labels(check_result(job, fn(actions), "evaluate_many"), actions)
            if (isinstance(given, Mapping) or hasattr(given, "columns")) and self._recorder.objectives:
                given = self._recorder.of_columns(dict(given.items()))
            if getattr(given, "ndim", 0) == 1 and hasattr(given, "tolist"):
                given = given.tolist()
            for result in one_each("What fn returns", given):
                results.append(result)
                if isinstance(given, Iterator) and len(results) > len(mine):
                    break

        asked = [self._actions[place] for place in mine]
        try:
            self._call(collect, lent := asked.copy(), [self._texts[place] for place in mine])
        except BaseException as error:
            return [] if _is_reordered(lent, asked) else results[: len(mine)], error
        if _is_reordered(lent, asked):
            raise InvalidInput(
                "fn reordered the list that it was given, so its results cannot be matched, and none was recorded. "
                f"Sort or shuffle a copy, and return the results in the first order. They were {results!r:.12000}"
            )
        if len(results) != len(mine):
            raise InvalidInput(
                f"fn was given the {len(mine):,} actions that were unknown, and must return a result for each; "
                f"got {len(results):,}. They cannot be matched, so none was recorded. They were {results!r:.12000}"
            )
        return results, None

    def _record(self, token: str, places: list[int], results: list[Any], is_last: bool, is_whole: bool) -> None:
        """All in one commit or, if anything is amiss, each by itself. The state waits for the whole population."""
        if not places:
            return
        recorder, on_policy = self._recorder, self._on_policy and is_last
        self._in_window.update(places if on_policy else ())
        with suppress(InvalidInput, ClaimLost):
            request, scores = recorder.of_results(token, [self._given[place] for place in places], results, on_policy)
            request.claimed = request.of_many = True
            request.replay, request.repeat = self._replay, self._repeats > 1
            request.parents = [self._parents[place] for place in places] if self._parents else []
            request.state = (self._entries if is_whole else {}) | request.state
            answer = recorder.insist(request)
            self._scores.update(zip([self._texts[place] for place in places], scores, strict=True))
            self._entries = {} if is_whole else self._entries
            return recorder.note(answer)
        errors: list[BaseException] = []
        for place, result in zip(places, results, strict=True):
            own = m.claim_token(token, key_of(self._texts[place], recorder.version))
            job = Job(recorder, own, self._given[place], self._repeats > 1, b"".join(self._parents[place : place + 1]))
            try:
                with job:
                    if isinstance(result, BaseException):
                        raise result
                    self._scores[self._texts[place]] = job._done_for_good(result, None, on_policy, self._replay)
            except BaseException as error:  # after Ctrl-C too, the others have been paid for
                errors.append(error)
        if errors:
            first = next((error for error in errors if not isinstance(error, Exception)), errors[0])
            first.add_note(
                f"That went for {len(errors):,} of the {len(places):,} actions that fn was given. The others' results "
                "were recorded" + ", and state= was not saved." * bool(self._entries)
            )
            raise first
