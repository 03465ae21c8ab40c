"""Search: scored actions, each paid for once."""

import logging
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from replaydb._client.params import Params
from replaydb._client.waiting import wait_for
from replaydb._core import arguments
from replaydb._core.actions import canonical, digest, spelled
from replaydb._core.errors import ClaimLost, Error, InvalidInput, InvalidType
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.searches import messages as m
from replaydb._features.searches.job import Job
from replaydb._features.searches.reading import SearchReading
from replaydb._features.searches.recorder import Recorder, many_of, parent_digests
from replaydb._features.searches.result import Result, Score
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token
from replaydb._transport.interface import Connection

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

A = TypeVar("A")
T = TypeVar("T")
Actions = Iterable[Any]

_ENQUEUE_BATCH = 4096
_MOST_REPEATS = 2**31
_evaluating: set[tuple[int, str, str, bytes]] = set()


class Search(SearchReading):
    """Scored actions, each paid for once across processes and restarts. Get one from `Store.search`.

    An action is a JSON-like value or an array. The order of its keys does not matter, but 1 and 1.0 differ. The history
    has every result, and `top_k` ranks them all. The pool has those that fit the limits, for `len`, `in` and `sample`.

    >>> search = db.search("tuning", goal="min")
    >>> for x in (3, 1, 2):
    ...     loss = search.evaluate({"x": x}, lambda action: action["x"] ** 2)
    >>> search.top_k(1)["action"][0]
    {'x': 1}
    """

    def __init__(self, connection: Connection, name: str, description: p.Description | None) -> None:
        super().__init__(connection, name, description)
        self._recorder = Recorder(connection, self._encoder, name)

    def evaluate(
        self, action: A, fn: Callable[[A], Score | Result], fields: Fields = None, on_policy: bool = False,
        replay: bool = True, *, state: Fields = None, timeout: float | None = None, repeats: int = 1,
        parents: Actions | None = None,
    ) -> Any:  # fmt: skip
        """Return the score of `action`, calling `fn(action)` only if no process has evaluated it or is doing so.

        A new result is committed before this returns. If `fn` raises, the attempt is logged, the error reaches the
        caller, and the action may be tried again. A NaN score is final.

        >>> search, draws = db.search("tuning"), iter([1.0, 2.0, 6.0])
        >>> search.evaluate({"lr": 0.01}, lambda action: next(draws))
        1.0
        >>> search.evaluate({"lr": 0.01}, lambda action: next(draws), repeats=3)
        3.0

        Args:
            fn: Returns a number or a `Result`. In a search with objectives, the score is a dict of them.
            timeout: The seconds to wait for another's evaluation of the same action. By default there is no limit.
            repeats: How many draws the action should have. Only the missing ones are made, and the score is the mean.
            fields, on_policy, replay, state, parents: As in `record`.

        Raises:
            ClaimLost: If an `invalidate` that came while `fn` ran covers its result, which then does not stand.
            GaveUp: If `max_attempts` workers have died while evaluating this action.
            InvalidInput: If a Result's fields or state cannot be stored. Its score is recorded all the same.
            Timeout: If the wait takes too long.
        """
        encoded, form = given = spelled(action)
        values = self._recorder.fields(fields)  # a mistake in the options should not cost an evaluation
        encoded_state(state)
        repeats, ancestors = arguments.whole("repeats", repeats, 1, _MOST_REPEATS), parent_digests(parents, encoded)
        if (mine := (threading.get_ident(), self._connection.client, self.name, encoded)) in _evaluating:
            raise InvalidInput("fn evaluates the action that it was called for, so it would wait for itself.")
        finished_here = False

        def attempt(token: str) -> Score | None:
            nonlocal finished_here
            answer = wait_for(
                self.name, timeout,
                lambda left: self._connection.call(m.Claim(self.name, token, encoded, left, repeats, bool(replay))),
            )  # fmt: skip
            if isinstance(answer, m.Known):
                if on_policy and not finished_here:
                    self._connection.submit(m.Revisit(self.name, encoded, form))
                    self._connection.flush()
                return self._score_of(answer)
            job = Job(self._recorder, token, given, repeats > 1, ancestors)
            job._check_room(values)
            with job:
                _evaluating.add(mine)
                result = fn(action)
                finished_here = answer.drawn + 1 >= repeats or self._is_failure(result)
                at_the_end = (on_policy, replay, state) if finished_here else (False, replay, None)
                score = job._done_for_good(result, fields, *at_the_end)
            return score if repeats == 1 else None  # the next claim learns the mean

        try:
            while (score := self._with_token(attempt)) is None:
                pass
            return score
        finally:
            _evaluating.discard(mine)

    def _score_of(self, known: m.Known) -> Score:
        return dict(zip(self._recorder.objectives, known.objectives, strict=True)) if known.objectives else known.score

    def _is_failure(self, result: Score | Result) -> bool:
        with suppress(InvalidInput):
            score = self._recorder.score(result.score if isinstance(result, Result) else result)
            return any(map(math.isnan, score.values() if isinstance(score, Mapping) else [score]))
        return False

    def claim(self, action: Any, *, repeats: int = 1) -> Job | None:
        """Take the `Job` of evaluating `action`, or return None if it has a result or someone else has the job.

        With `repeats`, the job is one draw, and there is one to be had until the result has so many.

        >>> search = db.search("tuning")
        >>> search.claim({"lr": 0.01}).done(0.9)
        0.9
        >>> print(search.claim({"lr": 0.01}))
        None
        """
        given, repeats = spelled(action), arguments.whole("repeats", repeats, 1, _MOST_REPEATS)

        def attempt(token: str) -> Job | None:
            answer = self._connection.call(m.Claim(self.name, token, given[0], repeats=repeats))
            return Job(self._recorder, token, given, repeats > 1) if isinstance(answer, m.Granted) else None

        return self._with_token(attempt)

    def _with_token(self, attempt: Callable[[str], T]) -> T:
        """Wherever Ctrl-C strikes, a claim that was granted must end, for nobody else would ever end it."""
        token = new_token()
        try:
            return attempt(token)
        except BaseException:
            with suppress(Error):
                self._connection.submit(m.EndClaim(self.name, token, "released"))
            raise

    def record(
        self, action: Any, score: Score | Result, fields: Fields = None, on_policy: bool = False,
        replay: bool = True, *, state: Fields = None, lookup_only: bool = False, parents: Actions | None = None,
        repeat: bool = False,
    ) -> None:  # fmt: skip
        """Commit a result for `action`. Recording it again replaces its score and the fields given, and keeps its id.

        >>> search = db.search("tuning")
        >>> search.record({"lr": 0.01}, 0.9, {"epochs": 12})
        >>> search.lookup({"lr": 0.01}).score
        0.9

        Args:
            score: A number, a dict of objectives, or a `Result`. NaN marks the action as failed.
            fields: A dict of values to store with it.
            on_policy: Whether it also enters the window of `recent` and `baseline`.
            replay: Whether a new action enters the pool.
            state: A dict of entries of `db.state` to commit in the same transaction.
            lookup_only: Whether it stays out of both the pool and the best score until `evaluate` asks for it.
            parents: A list of the actions that it was made from, for `lineage`.
            repeat: Whether the score is one more draw, to average with those that the action has.
        """
        given, repeat = spelled(action), arguments.flag("repeat", repeat)
        ancestors = parent_digests(parents, given[0])
        request = self._recorder.one(given, score, fields, None if lookup_only else on_policy, state)
        request.replay, request.lookup_only, request.repeat = bool(replay), bool(lookup_only), repeat
        request.parents = [ancestors] if ancestors else []
        self._recorder.note(self._connection.call(request))

    def record_many(
        self, actions: Sequence[Any], scores: "ArrayLike | Sequence[Score] | Mapping[str, ArrayLike]",
        fields: Fields = None, on_policy: bool = False, replay: bool = True, *, state: Fields = None,
        parents: Iterable[Actions | None] | None = None, repeat: bool = False,
    ) -> None:  # fmt: skip
        """Commit the results of many `actions` in one transaction. A repeated action ends with its last score.

        >>> search = db.search("tuning")
        >>> search.record_many([{"lr": 0.1}, {"lr": 0.01}], [0.7, 0.9], {"epochs": [5, 12]})

        Args:
            scores: A number for each action. Objectives are a list of dicts, or a dict of columns.
            fields: A dict of columns, with a value for each action.
            parents: A list of parents, or None, for each action.
            on_policy, replay, state, repeat: As in `record`.
        """
        entries, repeat = encoded_state(state), arguments.flag("repeat", repeat)
        request = self._recorder.many(actions, scores, fields, on_policy, parents)
        request.replay, request.state, request.repeat = bool(replay), entries, repeat
        self._recorder.note(self._connection.call(request))

    def invalidate(
        self, actions: Actions | None = None, *, requeue: bool = False, where: str | None = None, params: Params = None
    ) -> int:
        """Withdraw results, so that their actions can be evaluated again, and return how many there were.

        They leave the pool, the history and the best score. Their attempts stay in `meta.attempts` as withdrawn. A job
        that is running now has its result withdrawn when it arrives, if this call would have withdrawn it.

        >>> search = db.search("tuning")
        >>> search.record_many([{"depth": 2}, {"depth": 9}], [0.6, 1.0])
        >>> search.invalidate(where="params.depth > ?", params=[5]), search.stats().best
        (1, 0.6)

        Args:
            actions: A list of the actions to withdraw.
            where, params: Instead of `actions`, a SQL condition on the view `history.NAME`.
            requeue: Whether to queue the actions in the same commit.

        Raises:
            InvalidInput: Unless exactly one of `actions` and `where` is given, or if the history no longer has the
                text of an action to requeue. Nothing is withdrawn.
        """
        if isinstance(actions, str):
            raise InvalidType(f"invalidate takes a list of actions, or a condition as where=; got {actions!r:.80}.")
        filter, requeue = self._history_filter(where, params), arguments.flag("requeue", requeue)
        if (actions is None) == (filter is None):
            raise InvalidInput(
                "invalidate needs either a list of actions or where=. To withdraw all, give where='true'."
            )
        given = [] if actions is None else [spelled(action) for action in many_of("actions", actions)]
        texts, forms = [text for text, _ in given], [form for _, form in given]
        return self._connection.call(m.Withdraw(self.name, new_token(), texts, forms, filter, requeue))

    # The queue

    def enqueue(self, actions: Actions, *, priority: float | None = None, state: Fields = None) -> int:
        """Durably queue those of the `actions` that have no result and are not queued, and return how many.

        A higher `priority` goes first, and equal ones go in order of arrival. It is 0 unless given. If it is given,
        actions that are queued already move to it. `state` has entries of `db.state` to set in the same commit.

        >>> search = db.search("tuning")
        >>> search.enqueue(["a", "b"]), search.enqueue(["b", "c"], priority=1)
        (2, 1)
        """
        level = None if priority is None else arguments.number("priority", priority, -1e300, 1e300)
        given, added = [spelled(action) for action in many_of("actions", actions)], 0
        step = _ENQUEUE_BATCH if state is None else len(given) + 1
        for start in range(0, len(given) + (state is not None), step):
            some = given[start : start + step]
            request = m.Enqueue(self.name, [text for text, _ in some], [form for _, form in some], level)
            added += self._connection.call(p.WithState.around(request, state))
        return added

    def cancel(self, actions: Actions) -> int:
        """Take `actions` out of the queue, and return how many were in it. One that is running may still finish.

        >>> search = db.search("tuning")
        >>> search.enqueue(["a", "b"]), search.cancel(["b", "c"])
        (2, 1)
        """
        digests = [digest(canonical(action)) for action in many_of("actions", actions)]
        return self._connection.call(m.Dequeue(self.name, digests))

    def take(self, *, timeout: float | None = None) -> Job | None:
        """Take the `Job` of the next queued action, or return None when the queue is finished.

        While all that remain are running elsewhere it waits, since they may come back.

        >>> search = db.search("tuning")
        >>> queued = search.enqueue([2, 3])
        >>> while job := search.take():
        ...     job.done(job.action**2)
        4.0
        9.0

        Raises:
            Timeout: If it has waited for `timeout` seconds. By default there is no limit.
        """
        return self._with_token(lambda token: self._take(token, timeout))

    def _take(self, token: str, timeout: float | None, untried: bool = False) -> Job | None:
        call = self._connection.call
        granted = wait_for(self.name, timeout, lambda left: call(m.Take(self.name, token, left, untried)))
        return None if granted is None else Job(self._recorder, token, (granted.action, granted.form))

    def work(self, fn: Callable[[Any], Score | Result], *, timeout: float | None = None) -> int:
        """Evaluate queued actions with `fn` until the queue is finished, and return how many this call finished.

        If `fn` raises or returns no score, that is logged and the action is tried again, up to `max_attempts` times
        in all. Fields or state that cannot be stored are logged and left out. `timeout` is as in `take`.

        >>> search = db.search("tuning")
        >>> queued = search.enqueue([2, 3])
        >>> search.work(lambda action: action**2)
        2
        """

        def work_once(token: str) -> bool | None:
            if (job := self._take(token, timeout)) is None:
                return None
            with job, suppress(ClaimLost):
                return _attempt(job, fn)
            return False

        finished = sum(iter(lambda: self._with_token(work_once), None))
        if (stats := self.stats()).queued > stats.running:
            logging.getLogger("replaydb").warning(
                "The queue of %r still has %d unfinished. meta.attempts says why, and a higher max_attempts "
                "tries again those that have used theirs.", self.name, stats.queued - stats.running,
            )  # fmt: skip
        return finished


def _attempt(job: Job, fn: Callable[[Any], Score | Result]) -> bool:
    """Whether a score was recorded. What goes wrong with this action alone is logged, so that the queue goes on."""
    try:
        job._check_room({})
        result = fn(job.action)
    except Exception as error:
        return _failed(job, error)
    try:
        job._done_for_good(result)
    except InvalidInput as error:
        if not job._ended:
            return _failed(job, error)
        logging.getLogger("replaydb").warning("%r: %s", job, error)
    return True


def _failed(job: Job, error: Exception) -> bool:
    logging.getLogger("replaydb").warning("%r failed", job, exc_info=error)
    job.fail(error, retry=True)
    return False
