"""Search: scored actions, each paid for once."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from replaydb._client.params import Params
from replaydb._client.waiting import wait_for
from replaydb._core import arguments
from replaydb._core.actions import spelled
from replaydb._core.errors import InvalidInput, InvalidType, NotFound
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.searches import messages as m
from replaydb._features.searches.evaluation import MOST_REPEATS, Evaluation, Population, refuse_asynchronous, with_token
from replaydb._features.searches.job import Job
from replaydb._features.searches.reading import SearchReading
from replaydb._features.searches.recorder import Recorder, many_of, one_each, parent_digests
from replaydb._features.searches.result import Result, Score, is_feasible
from replaydb._features.searches.worker import PATIENCE, Worker
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token
from replaydb._transport.interface import Connection

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

A = TypeVar("A")
Actions = Iterable[Any]

_ENQUEUE_BATCH = 4096
_MOST_CONCURRENCY = 100_000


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

    def __init__(
        self, connection: Connection, name: str, description: p.Description | None, version: str | None = None
    ) -> None:
        super().__init__(connection, name, description, version)
        self._recorder = Recorder(connection, self._encoder, name, self._version)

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
            InvalidType: If `fn` is a coroutine function, which is for `evaluate_async`.
            Timeout: If the wait takes too long.
        """
        refuse_asynchronous(fn, "evaluate")
        return Evaluation(self._recorder, action, fields, on_policy, replay, state, repeats, parents).run(fn, timeout)

    async def evaluate_async(
        self, action: A, fn: Callable[[A], Awaitable[Score | Result]], *, fields: Fields = None,
        on_policy: bool = False, replay: bool = True, state: Fields = None, timeout: float | None = None,
        repeats: int = 1, parents: Actions | None = None,
    ) -> Any:  # fmt: skip
        """Like `evaluate`, for a coroutine function. It never blocks the loop, and a task that waits needs no thread.

        If the task is cancelled its claim is given back, and a result that `fn` has returned is still recorded.
        `action`, `fields`, `on_policy`, `replay`, `state`, `timeout`, `repeats`, `parents` and the errors are as in
        `evaluate`.

        >>> import asyncio
        >>> async def judge(action):
        ...     return len(action)
        >>> asyncio.run(db.search("prompts").evaluate_async("Be brief.", judge))
        9.0
        """
        evaluation = Evaluation(self._recorder, action, fields, on_policy, replay, state, repeats, parents)
        return await evaluation.run_async(fn, timeout)

    def evaluate_many(
        self, actions: Iterable[A], fn: Callable[[list[A]], Any], *, on_policy: bool = False, replay: bool = True,
        state: Fields = None, timeout: float | None = None, repeats: int = 1,
        parents: Iterable[Actions | None] | None = None,
    ) -> list[Any]:  # fmt: skip
        """Return the scores of `actions` in order, calling `fn` with a list of those that nobody has paid for.

        They are claimed together, and their results are committed together. Those that another process is evaluating
        are waited for afterwards, and `fn` is called again only if that process drops some, or for further `repeats`.

        >>> search = db.search("tuning")
        >>> search.record(2, 4.0)
        >>> search.evaluate_many([3, 2, 3], lambda unknown: [x**2 for x in unknown], state={"generation": 1})
        [9.0, 4.0, 9.0]

        Args:
            fn: Returns a number or a `Result` for each action that it is given, or an exception in its place.
            state: Entries of `db.state` to commit with the last results, or alone if all are known.
            parents: A list of parents, or None, for each action.
            on_policy, replay, timeout, repeats: As in `evaluate`.

        Raises:
            InvalidInput: If `fn` returns too few or too many results, or one that cannot be stored. In the second case
                the others are recorded first, as they are before an exception among them is raised.
            ClaimLost, GaveUp, InvalidType, Timeout: As in `evaluate`.
        """
        refuse_asynchronous(fn, "evaluate_many")
        return Population(self._recorder, actions, on_policy, replay, state, repeats, parents).run(fn, timeout)

    def claim(self, action: Any, *, repeats: int = 1) -> Job | None:
        """Take the `Job` of evaluating `action`, or return None if it has a result or someone else has the job.

        With `repeats`, the job is one draw, and there is one to be had until the result has so many.

        >>> search = db.search("tuning")
        >>> search.claim({"lr": 0.01}).done(0.9)
        0.9
        >>> print(search.claim({"lr": 0.01}))
        None
        """
        given, repeats = spelled(action), arguments.whole("repeats", repeats, 1, MOST_REPEATS)

        def attempt(token: str) -> Job | None:
            answer = self._connection.call(m.Claim(self.name, token, given[0], repeats=repeats, version=self._version))
            return Job(self._recorder, token, given, repeats > 1) if isinstance(answer, m.Granted) else None

        return with_token(self._recorder, attempt)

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
        request, _ = self._recorder.one(new_token(), given, score, fields, None if lookup_only else on_policy, state)
        request.replay, request.lookup_only, request.repeat = bool(replay), bool(lookup_only), repeat
        request.parents = [ancestors] if ancestors else []
        self._recorder.note(self._connection.call(request))

    def record_many(
        self, actions: Sequence[Any], scores: "ArrayLike | Sequence[Score] | Mapping[str, ArrayLike]",
        fields: Fields = None, on_policy: bool = False, replay: bool = True, *, state: Fields = None,
        parents: Iterable[Actions | None] | None = None, repeat: bool = False, feasible: "ArrayLike | None" = None,
    ) -> None:  # fmt: skip
        """Commit the results of many `actions` in one transaction. A repeated action ends with its last score.

        >>> search = db.search("tuning")
        >>> search.record_many([{"lr": 0.1}, {"lr": 0.01}], [0.7, 0.9], {"epochs": [5, 12]})

        Args:
            scores: A number for each action. Objectives are a list of dicts, or a dict of columns.
            fields: A dict of columns, with a value for each action.
            parents: A list of parents, or None, for each action.
            feasible: A bool for each action, as in `Result`.
            on_policy, replay, state, repeat: As in `record`.
        """
        entries, repeat = encoded_state(state), arguments.flag("repeat", repeat)
        request = self._recorder.many(actions, scores, fields, on_policy, parents)
        request.replay, request.state, request.repeat = bool(replay), entries, repeat
        if feasible is not None:
            request.infeasible = [not is_feasible(value) for value in one_each("feasible", feasible)]
            if len(request.infeasible) != len(request.rows):
                raise InvalidInput(f"feasible must have a bool for each action; got {len(request.infeasible)}.")
        self._recorder.note(self._connection.call(request))

    def annotate(self, action: Any, fields: Mapping[str, Any]) -> None:
        """Add `fields` to the result of `action`, evicted or not, and commit that. Nothing else about it changes.

        >>> search = db.search("tuning")
        >>> search.record("a", 0.8, {"epochs": 12})
        >>> search.annotate("a", {"test_acc": 0.9})
        >>> search.history()["test_acc"]
        array([0.9])

        Raises:
            NotFound: If the action has no result.
            InvalidInput: If a value does not fit its field or the budget. Nothing is changed.
        """
        key = self._key(action)
        if self._connection.call(m.Lookup(self.name, key)) is None:  # first, so that a mistake makes no field
            raise NotFound(f"{self.name!r} has no result for {arguments.brief(action)}. Evaluate or record it first.")
        self._recorder.note(self._connection.call(m.Annotate(self.name, key, self._recorder.patch(fields))))

    def pin(self, actions: Actions) -> int:
        """Keep the samples of `actions` from eviction until `unpin`, and return how many were not pinned before.

        An evicted one returns to the pool if the history has all of it. A result that is not for the pool is skipped.

        >>> search = db.search("tuning", capacity=2, keep_best=1)
        >>> search.record("promoted", 0.1)
        >>> search.pin(["promoted"])
        1
        >>> search.record_many(["b", "c"], [0.5, 0.7])
        >>> "promoted" in search
        True

        Raises:
            NotFound: If an action has no result.
            InvalidInput: If the pins would not fit the limits, or an evicted sample has lost a field. None is pinned.
        """
        return self._connection.call(m.PinResults(self.name, self._keys(actions)))

    def unpin(self, actions: Actions) -> int:
        """Let the samples of `actions` be evicted again, and return how many were pinned.

        >>> db.search("tuning").unpin(["never pinned"])
        0
        """
        return self._connection.call(m.PinResults(self.name, self._keys(actions), pinned=False))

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
            where, params: Instead of `actions`, a SQL condition on the view `history.NAME`, which has every version.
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
        return self._connection.call(m.Withdraw(self.name, new_token(), texts, forms, filter, requeue, self._version))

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
            request = m.Enqueue(self.name, [text for text, _ in some], [form for _, form in some], level, self._version)
            added += self._connection.call(p.WithState.around(request, state))
        return added

    def cancel(self, actions: Actions) -> int:
        """Take `actions` out of the queue, and return how many were in it. One that is running may still finish.

        >>> search = db.search("tuning")
        >>> search.enqueue(["a", "b"]), search.cancel(["b", "c"])
        (2, 1)
        """
        return self._connection.call(m.Dequeue(self.name, self._keys(actions)))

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

        def attempt(token: str) -> Job | None:
            call, version = self._connection.call, self._version
            granted = wait_for(self.name, timeout, lambda left: call(m.Take(self.name, token, left, version=version)))
            return (
                Job(self._recorder, token, (granted.action, granted.form)) if isinstance(granted, m.Granted) else None
            )

        return with_token(self._recorder, attempt)

    def work(
        self, fn: Callable[[Any], Score | Result], *, timeout: float | None = None, patience: float | None = PATIENCE
    ) -> int:
        """Evaluate queued actions with `fn` until the queue is finished, and return how many this call finished.

        If `fn` raises or returns no score, that is logged and the action is tried again after a while, up to
        `max_attempts` times in all. While everything fails it backs off, and no action is charged. Fields or state that
        cannot be stored are logged and left out. `timeout` is as in `take`.

        >>> search = db.search("tuning")
        >>> queued = search.enqueue([2, 3])
        >>> search.work(lambda action: action**2)
        2

        Raises:
            GaveUp: If everything has failed for `patience` seconds. The queue is intact.
            InvalidType: If `fn` is a coroutine function, which is for `work_async`.
        """
        refuse_asynchronous(fn, "work")
        (worker := Worker(self._recorder, fn, timeout, patience)).run()
        return worker.finished

    async def work_async(
        self, fn: Callable[[Any], Awaitable[Score | Result]], *, concurrency: int = 32, timeout: float | None = None,
        patience: float | None = PATIENCE,
    ) -> int:  # fmt: skip
        """Like `work`, for a coroutine function `fn`, with up to `concurrency` evaluations at once.

        If it is cancelled, so are they, and their actions go back to the queue. `timeout`, `patience` and the errors
        are as in `work`.

        >>> import asyncio
        >>> async def judge(action):
        ...     return len(action)
        >>> search = db.search("prompts")
        >>> queued = search.enqueue(["Be brief.", "Think first."])
        >>> asyncio.run(search.work_async(judge, concurrency=2))
        2
        """
        concurrency = arguments.whole("concurrency", concurrency, 1, _MOST_CONCURRENCY)
        await (worker := Worker(self._recorder, fn, timeout, patience)).run_async(concurrency)
        return worker.finished
