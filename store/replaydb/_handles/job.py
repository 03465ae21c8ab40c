"""Job: the right to evaluate one action."""

import json
import math
import sys
import traceback
from contextlib import suppress
from types import TracebackType
from typing import Any, Literal, Self

from replaydb import _protocol as p
from replaydb._connection.interface import Connection
from replaydb._core.rows.packing import Values
from replaydb._errors import ClaimLost, Error, InvalidInput, InvalidType
from replaydb._handles.encoder import Encoder
from replaydb._handles.results import Fields, Result, record_of, score_of
from replaydb._handles.salvage import remainders


class Job:
    """A claim on an action, held until it is finished or its process ends.

    As a context manager it releases an unfinished claim on the way out, and logs an exception as a failed
    attempt that may be tried again.
    """

    def __init__(self, connection: Connection, encoder: Encoder, name: str, token: str, action: bytes) -> None:
        self._connection, self._encoder, self._name, self._token, self._action = (
            connection,
            encoder,
            name,
            token,
            action,
        )
        self._ended = False

    @property
    def action(self) -> Any:
        """The action, as decoded from its canonical JSON."""
        return json.loads(self._action)

    def done(
        self, score: float | Result, fields: Fields = None, on_policy: bool = False, replay: bool = True, *,
        state: Fields = None,
    ) -> float:  # fmt: skip
        """Commit the result, with the options of `Search.record`, and return the score."""
        return self._finish(score, fields, on_policy, replay, state, None)

    def _check_room(self, values: Values) -> None:
        """Refuse, before it is paid for, an evaluation whose action or fields could not be stored."""
        self._encoder.current().row(values | {("action_str",): self._action.decode()})

    def _done_for_good(
        self, result: float | Result, fields: Fields = None, on_policy: bool = False, replay: bool = True,
        state: Fields = None,
    ) -> float:  # fmt: skip
        """For a caller that cannot try again: a score that has been paid for outlives the refusal of the rest.

        Raises InvalidInput if anything was left out. The job has ended if the score was recorded.
        """
        try:
            return self.done(result, fields, on_policy, replay, state=state)
        except InvalidInput as error:
            if not isinstance(result, Result):
                raise
            refusal = error
        for remainder, lost in remainders(result, self._encoder):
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
        """Give the action the final status "failed", as a NaN score does. With `retry`, it may be tried again."""
        if isinstance(error, BaseException):
            error = "".join(traceback.format_exception(error))
        text = None if error is None else str(error).encode(errors="replace").decode()
        if retry:
            self._check_held()
            self._end("failed", text)
        else:
            self._finish(math.nan, None, False, True, None, text)

    def release(self) -> None:
        """Give the action back, with no result and no blame. It does nothing if the job has ended."""
        if not self._ended:
            self._end("released", None)

    def _check_held(self) -> None:
        if self._ended:
            raise ClaimLost("This job has already been finished or released. To change a score, use search.record().")

    def _finish(
        self, score: float | Result, fields: Fields, on_policy: bool, replay: bool, state: Fields, error: str | None
    ) -> float:
        self._check_held()
        request = record_of(self._connection, self._encoder, self._name, self._action, score, fields, on_policy, state)
        request.token, request.claimed, request.replay, request.error = self._token, True, bool(replay), error
        try:
            self._connection.call(request)
        except (KeyboardInterrupt, SystemExit):
            with suppress(Error):
                self._connection.call(request)  # the evaluation has been paid for
            raise
        self._ended = True
        return score_of(score.score if isinstance(score, Result) else score)

    def _end(self, status: Literal["failed", "released"], error: str | None) -> None:
        self._connection.submit(p.EndClaim(self._name, self._token, status, error))
        self._ended = True
        self._connection.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is None:
            self.release()
        elif not self._ended:
            with suppress(Error):  # the caller's own exception matters more
                self.fail(error, retry=True) if _is_failure(error) else self.release()

    def __reduce__(self) -> Any:
        raise InvalidType("A job belongs to the process that claimed it. Send job.action, and finish the job here.")

    def __repr__(self) -> str:
        return f"<Job {self._action[:60].decode(errors='ignore')} of {self._name!r}>"


def _is_failure(error: BaseException) -> bool:
    """Optuna's TrialPruned is a decision to stop, as Ctrl-C is."""
    pruned = getattr(sys.modules.get("optuna.exceptions"), "TrialPruned", ())
    return isinstance(error, Exception) and not isinstance(error, pruned)
