"""Job: the right to evaluate one action."""

import math
import sys
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

from replaydb._core.errors import ClaimLost, Error, InvalidInput, InvalidType
from replaydb._core.forms import as_given
from replaydb._core.rows import packing
from replaydb._core.rows.fields import nest
from replaydb._core.rows.packing import Values
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.searches import messages as m
from replaydb._features.searches.recorder import Recorder, Spelled, parent_digests
from replaydb._features.searches.result import Result, Score, is_feasible


class Job:
    """The right to evaluate one action, held until it is finished or dropped, or its process ends.

    Get one from `Search.claim` or `Search.take`. As a context manager it releases an unfinished job on the way out,
    and logs an exception as a failed attempt that may be tried again.

    >>> with db.search("tuning").claim({"x": 3}) as job:
    ...     job.done(job.action["x"] ** 2)
    9.0
    """

    def __init__(
        self, recorder: Recorder, token: str, action: Spelled, is_draw: bool = False, parents: bytes = b""
    ) -> None:
        self._recorder, self._connection, self._name = recorder, recorder.connection, recorder.name
        self._token, self._action, self._is_draw, self._parents = token, action, is_draw, parents
        self._client = self._connection.client
        # Python drops a Ctrl-C that comes during __del__, so a finished job must have nothing to run.
        self._if_dropped = weakref.finalize(self, give_back, recorder, token, self._client)
        self._if_dropped.atexit = False

    @property
    def _ended(self) -> bool:
        return not self._if_dropped.alive

    @property
    def action(self) -> Any:
        """The action as it was given, with lists for its tuples and arrays."""
        return as_given(*self._action)

    def done(
        self, score: Score | Result, fields: Fields = None, on_policy: bool = False, replay: bool = True, *,
        state: Fields = None, parents: Iterable[Any] | None = None,
    ) -> Any:  # fmt: skip
        """Commit the result and return its score.

        `score`, `fields`, `on_policy`, `replay`, `state` and `parents` are as in `Search.record`.

        >>> db.search("tuning").claim("a").done(0.9, {"epochs": 12})
        0.9

        Raises:
            ClaimLost: If the job had ended, or an `invalidate` since it began covers this result. It does not stand.
            InvalidInput: If some of the result cannot be stored. The score and the rest are recorded all the same.
                Only if there is no usable score is the job still held.
        """
        result, lost = score if isinstance(score, Result) else Result(score), ["its parents"]
        try:
            if parents is not None:
                self._parents = parent_digests(parents, self._action[0])
            lost = []
            return self._finish(score, fields, on_policy, replay, state, None)
        except InvalidInput as error:
            refusal = error
        whole = replace(result, fields=_both(fields, result.fields), state=_both(state, result.state))
        return self._salvage(refusal, whole, None, on_policy, replay, None, lost)

    def _done_for_good(
        self, result: Score | Result, fields: Fields = None, on_policy: bool = False, replay: bool = True,
        state: Fields = None,
    ) -> Score:  # fmt: skip
        """Like `done`, for `fields` and `state` that were checked before the evaluation."""
        try:
            return self._finish(result, fields, on_policy, replay, state, None)
        except InvalidInput as error:
            if not isinstance(result, Result | Mapping):
                raise
            refusal = error
        whole = result if isinstance(result, Result) else Result(result)
        return self._salvage(refusal, whole, fields, on_policy, replay, state, [])

    def _salvage(
        self, refusal: InvalidInput, result: Result, fields: Fields, on_policy: bool, replay: bool, state: Fields,
        left_out: list[str],
    ) -> Score:  # fmt: skip
        """A score that has been paid for outlives the refusal of the rest.

        Raises InvalidInput if anything was left out. The job has ended if the score was recorded.
        """
        for remainder, more in remainders(result, self._recorder):
            lost = left_out + more
            message = f"{refusal} The score, {remainder.score}, was recorded without {' and '.join(lost)}."
            try:
                score = self._finish(remainder, fields, on_policy, replay, state, message if lost else None)
            except InvalidInput:
                continue
            if lost:
                raise type(refusal)(message)
            return score
        raise refusal

    def fail(self, error: str | BaseException | None = None, *, retry: bool = False) -> None:
        """Give the action the final status "failed", as a NaN score does.

        >>> search = db.search("tuning")
        >>> search.claim("a").fail("out of memory")
        >>> search.lookup("a").status
        'failed'

        Args:
            error: Text or an exception, which is kept in `meta.attempts`.
            retry: Whether to log only a failed attempt, so that the action may be tried again.

        Raises:
            ClaimLost: If the job had ended.
        """
        if retry:
            self._retry(error, None)
        else:
            self._finish(math.nan, None, False, True, None, _text_of(error))

    def _retry(self, error: str | BaseException | None, pacing: m.Pacing | None) -> None:
        self._check_held()
        self._end("failed", _text_of(error), pacing)

    def release(self) -> None:
        """Give the action back, with no result and no blame. It does nothing if the job has ended."""
        if not self._ended:
            self._end("released", None)

    def _check_held(self) -> None:
        if self._ended:
            raise ClaimLost("This job has already been finished or released. To change a score, use search.record().")

    def _finish(
        self, score: Score | Result, fields: Fields, on_policy: bool, replay: bool, state: Fields, error: str | None
    ) -> Score:
        self._check_held()
        request, value = self._recorder.one(self._token, self._action, score, fields, on_policy, state)
        request.claimed, request.replay, request.error = True, bool(replay), error
        request.repeat, request.parents = self._is_draw, [self._parents] if self._parents else []
        answer = self._recorder.insist(request)
        self._if_dropped.detach()
        self._recorder.note(answer)
        return value

    def _end(self, status: Literal["failed", "released"], error: str | None, pacing: m.Pacing | None = None) -> None:
        self._connection.submit(m.EndClaim(self._name, self._token, status, error, pacing))
        self._if_dropped.detach()
        self._connection.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.release()
        elif not self._ended:
            with suppress(Error):  # the caller's own exception matters more
                self.fail(error, retry=True) if _is_failure(error) else self.release()

    def _drop(self) -> None:
        if not self._ended:
            give_back(self._recorder, self._token, self._client)
            self._if_dropped.detach()

    def __reduce__(self) -> Any:
        raise InvalidType("A job belongs to the process that claimed it. Send job.action, and finish the job here.")

    def __repr__(self) -> str:
        return f"<Job {self._action[0][:60].decode(errors='ignore')} of {self._name!r}>"


def give_back(recorder: Recorder, token: str, client: str | None = None) -> None:
    """End whatever the token holds, unless that is of another `client`, from before a fork.

    The collector may run in any thread and under any lock, so this only leaves a write for the sender.
    """
    if client in (None, recorder.connection.client):
        with suppress(Error):
            recorder.connection.submit(m.EndClaim(recorder.name, token, "released"))


def _text_of(error: str | BaseException | None) -> str | None:
    if isinstance(error, BaseException):
        error = "".join(traceback.format_exception(error))
    return None if error is None else str(error).encode(errors="replace").decode()


def _both(given: Fields, own: Fields) -> Fields:
    """An option of `done` with the same part of its Result. One that is no dict is passed on to be refused."""
    if isinstance(given, Mapping) and isinstance(own, Mapping):
        return {**given, **own}
    return own if given is None or (own is not None and isinstance(given, Mapping)) else given


def _is_failure(error: BaseException) -> bool:
    """Optuna's TrialPruned is a decision to stop, as Ctrl-C is."""
    pruned = getattr(sys.modules.get("optuna.exceptions"), "TrialPruned", ())
    return isinstance(error, Exception) and not isinstance(error, pruned)


class Remainder(NamedTuple):
    result: Result
    lost: list[str]  # what was left out, in words for the user


def remainders(result: Result, recorder: Recorder) -> Iterator[Remainder]:
    """Ever smaller parts of the result, to be tried in turn. Raises InvalidType if it has no score.

    Fields are kept one by one. State is kept whole or not at all, since its entries may depend on each other.
    """
    score, lost = result.score, []
    if recorder.objectives and isinstance(score, Mapping) and score.keys() > set(recorder.objectives):
        lost = [f"the key {key!r}" for key in score if key not in recorder.objectives]
        score = {name: score[name] for name in recorder.objectives}
    score, state = recorder.score(score), result.state
    try:
        feasible = is_feasible(result.feasible)
    except InvalidInput:  # in doubt it must not be best
        feasible, lost = False, [*lost, "its value of feasible, so it counts as infeasible"]
    try:
        encoded_state(state)
    except InvalidInput:
        state, lost = None, [*lost, "its state, which was not saved"]
    with suppress(InvalidInput):  # the fields may not even be a dict
        fields, refused = _fields_that_fit(result.fields, recorder)
        yield Remainder(Result(score, fields, state, feasible=feasible), refused + lost)
    yield Remainder(Result(score, None, state, feasible=feasible), ["its fields", *lost])


def _fields_that_fit(fields: Fields, recorder: Recorder) -> tuple[Fields, list[str]]:
    kept: Values = {}
    refused = []
    recorder.encoder.refresh()
    values = packing.values_of("fields", fields if fields is not None else {}, recorder.encoder.json_paths)
    for path, given in values.items():
        # A program's output, decoded with surrogateescape, holds lone surrogates.
        value = given.encode(errors="backslashreplace").decode() if isinstance(given, str) else given
        try:
            recorder.encoder.check_row(recorder.fields(nest([(path, value)])))
        except InvalidInput:
            refused.append(f"the field {'.'.join(map(str, path))!r}")
        else:
            kept[path] = value
    return nest(kept.items()), refused
