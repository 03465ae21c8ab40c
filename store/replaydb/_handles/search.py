"""Search: scored actions, each paid for once."""

import json
import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from replaydb import _protocol as p
from replaydb._core import arguments
from replaydb._core.actions import canonical, digest, ranks
from replaydb._core.arguments import Rng
from replaydb._core.arrays import Array, objects
from replaydb._core.rows import packing
from replaydb._core.rows.layout import Rows
from replaydb._errors import ClaimLost, Error, InvalidInput, InvalidType
from replaydb._handles.batch import Batch
from replaydb._handles.job import Job
from replaydb._handles.results import Fields, Result, encoded_state, new_token, record_of, score_of, search_fields
from replaydb._handles.table import Table
from replaydb._handles.waiting import wait_for

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

A = TypeVar("A")
T = TypeVar("T")

_ENQUEUE_BATCH = 4096
_SOLVED_RANK = 0.99
_evaluating: set[tuple[int, str, str, bytes]] = set()


class Search(Table):
    """Get one from `Store.search`. An action is a JSON-like value or an array."""

    def evaluate(
        self, action: A, fn: Callable[[A], float | Result], fields: Fields = None, on_policy: bool = False,
        replay: bool = True, *, state: Fields = None, timeout: float | None = None,
    ) -> float:  # fmt: skip
        """The action's score. `fn(action)` is called only if no process has evaluated it or is doing so.

        `timeout` bounds the wait for another's evaluation. If `fn` raises, the attempt is logged and the
        action may be tried again. A NaN score is final. The other options are those of `record`.
        """
        encoded = canonical(action)
        values = search_fields(fields, self._encoder)  # a mistake in the options should not cost an evaluation
        encoded_state(state)
        if (mine := (threading.get_ident(), self._connection.client, self.name, encoded)) in _evaluating:
            raise InvalidInput("fn evaluates the action that it was called for, so it would wait for itself.")

        def attempt(token: str) -> float:
            call = self._connection.call
            answer = wait_for(self.name, timeout, lambda left: call(p.Claim(self.name, token, encoded, left)))
            if isinstance(answer, p.Known):
                if on_policy:
                    self._connection.submit(p.Revisit(self.name, encoded))
                    self._connection.flush()
                return answer.score
            job = self._job(token, encoded)
            job._check_room(values)
            with job:
                _evaluating.add(mine)
                return job._done_for_good(fn(action), fields, on_policy, replay, state)

        try:
            return self._with_token(attempt)
        finally:
            _evaluating.discard(mine)

    def claim(self, action: Any) -> Job | None:
        """The job of evaluating the action, or None if it has a result or someone else has the job."""
        encoded = canonical(action)

        def attempt(token: str) -> Job | None:
            answer = self._connection.call(p.Claim(self.name, token, encoded))
            return self._job(token, encoded) if isinstance(answer, p.Granted) else None

        return self._with_token(attempt)

    def _with_token(self, attempt: Callable[[str], T]) -> T:
        """Wherever Ctrl-C strikes, a claim that was granted must end, for nobody else would ever end it."""
        token = new_token()
        try:
            return attempt(token)
        except BaseException:
            with suppress(Error):
                self._connection.submit(p.EndClaim(self.name, token, "released"))
            raise

    def _job(self, token: str, action: bytes) -> Job:
        return Job(self._connection, self._encoder, self.name, token, action)

    def record(
        self, action: Any, score: float | Result, fields: Fields = None, on_policy: bool = False,
        replay: bool = True, *, state: Fields = None, lookup_only: bool = False,
    ) -> None:  # fmt: skip
        """Commit a result. Recording an action again replaces its score and the fields given, and keeps its id.

        `on_policy` also enters it in the window of `recent`. `replay=False` keeps a new action out of the
        pool, and `lookup_only` out of everything but `lookup` and `evaluate`. `state` holds entries of
        `db.state` to commit in the same transaction.
        """
        request = record_of(
            self._connection, self._encoder, self.name, canonical(action), score, fields,
            None if lookup_only else on_policy, state,
        )  # fmt: skip
        request.replay, request.lookup_only = bool(replay), bool(lookup_only)
        self._connection.call(request)

    def record_many(
        self, actions: Sequence[Any], scores: "ArrayLike", fields: Fields = None, on_policy: bool = False,
        replay: bool = True, *, state: Fields = None,
    ) -> None:  # fmt: skip
        """Commit many results at once, with `fields` as columns. A repeated action ends with its last score."""
        entries = encoded_state(state)
        rows = self._result_rows(actions, scores, fields, on_policy)
        self._connection.call(p.Record(self.name, new_token(), rows.pack(), replay=bool(replay), state=entries))

    def _result_rows(self, many: Sequence[Any], scores: Any, fields: Fields, on_policy: bool) -> Rows:
        values = search_fields(fields, self._encoder)
        values["action_str",] = [canonical(action).decode() for action in _many("actions", many)]
        values["score",] = np.array([score_of(score) for score in _many("scores", scores)])
        values["on_policy",] = np.full(len(values["score",]), bool(on_policy))
        rows = self._encoder.current().columns(*packing.columns_of(values))
        rows.ids = self._connection.take_ids(len(rows)) + np.arange(len(rows))
        return rows

    def lookup(self, action: Any) -> Result | None:
        """The action's score and status, even if its sample was evicted; None if it has no result."""
        known = self._connection.call(p.Lookup(self.name, digest(canonical(action))))
        return None if known is None else Result(known.score)

    def __contains__(self, action: object) -> bool:
        """Whether the action is in the replay pool now."""
        return self._connection.call(p.Contains(self.name, digest(canonical(action))))

    def enqueue(self, actions: Iterable[Any]) -> int:
        """Durably queue those of the actions that have no result and are not queued. Returns how many."""
        encoded = [canonical(action) for action in _many("actions", actions)]
        batches = (encoded[start : start + _ENQUEUE_BATCH] for start in range(0, len(encoded), _ENQUEUE_BATCH))
        return sum(self._connection.call(p.Enqueue(self.name, batch)) for batch in batches)

    def take(self, *, timeout: float | None = None) -> Job | None:
        """The job of the next queued action, or None when the queue is finished.

        While all that remain are running elsewhere it waits, up to `timeout`, since they may come back.
        """
        return self._with_token(lambda token: self._take(token, timeout))

    def _take(self, token: str, timeout: float | None) -> Job | None:
        granted = wait_for(self.name, timeout, lambda left: self._connection.call(p.Take(self.name, token, left)))
        return None if granted is None else self._job(token, granted.action)

    def work(self, fn: Callable[[Any], float | Result], *, timeout: float | None = None) -> int:
        """Evaluate queued actions until the queue is finished. Returns how many this call finished.

        If `fn` raises, the error is logged and the action is tried again, up to `max_attempts` times in all.
        So it is if `fn` returns no score. Fields or state that cannot be stored are logged and left out.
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
                "%d queued actions of %r are unfinished. meta.attempts says why, and a higher max_attempts "
                "tries again those that have used theirs.", stats.queued - stats.running, self.name,
            )  # fmt: skip
        return finished

    def replay(self, n: int, greedy: bool = True, threshold: float | None = 0.8, rng: Rng = None) -> Batch:
        """The best `n` samples in random order or, if not `greedy`, `n` distinct ones at random.

        Only samples ranked at least `threshold` qualify, and if none does the single best is returned.
        Without a reference every sample qualifies.
        """
        n, random = arguments.whole("n", n, 0, p.MAX_DRAWS), arguments.generator(rng)
        min_rank = None if threshold is None else arguments.any_number("threshold", threshold)
        if greedy:
            drawn = self._connection.call(p.TopK(self.name, n, min_rank=min_rank))
        else:
            seed = arguments.seed_from(random)
            drawn = self._draw(p.Sample(self.name, n, seed, replace=False, min_rank=min_rank), None)
        if n and not len(drawn.rows):
            drawn = self._connection.call(p.TopK(self.name, 1))
        rows = Rows.unpack(drawn.rows)
        return _with_actions(rows.take(random.permutation(len(rows))), drawn)

    def recent(self, n: int) -> Batch:
        """The last `n` on-policy records, oldest first and repeats included, from the durable window."""
        return self._batch(self._connection.call(p.Recent(self.name, arguments.whole("n", n))))

    def baseline(self, epoch: int, n: int) -> float:
        """The mean rank that a policy gradient should beat, or the mean score if there is no reference.

        It is 0.0 with no on-policy record. In epoch 0, or while the pool is empty, it is taken over the
        on-policy window, and later over the best max(2, 2n - 1) samples.
        """
        epoch, n = arguments.whole("epoch", epoch), arguments.whole("n", n, most=2**60)
        rows = Rows.unpack(self._connection.call(p.Recent(self.name, 2**62)).rows)
        if len(rows) and epoch:
            best = Rows.unpack(self._connection.call(p.TopK(self.name, max(2, 2 * n - 1), use=False)).rows)
            rows = best if len(best) else rows
        settings = self._encoder.current().settings
        values = rows.stored(("score",))[~np.isnan(rows.stored(("score",)))]
        if settings.reference is not None:
            values = ranks(values, settings.goal, settings.reference)
        return float(values.mean()) if len(values) else 0.0

    def is_hard(self) -> bool:
        """Whether the best rank ever recorded is below 0.99. It is true of an empty search."""
        best, settings = self.stats().best, self._encoder.current().settings
        if settings.reference is None:
            raise InvalidInput(f"is_hard needs the best achievable score: db.search({self.name!r}, reference=...).")
        return best is None or bool(ranks(np.array([best]), settings.goal, settings.reference)[0] < _SOLVED_RANK)

    def _batch(self, drawn: p.Drawn) -> Batch:
        return _with_actions(Rows.unpack(drawn.rows), drawn)


def _attempt(job: Job, fn: Callable[[Any], float | Result]) -> bool:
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


def _with_actions(rows: Rows, drawn: p.Drawn) -> Batch:
    columns = rows.columns()
    columns["rank",][rows.absent(("rank",))] = np.nan
    decoded = objects([json.loads(text) if text else None for text in columns["action_str",]])

    def absent(path: tuple[str, ...]) -> Array:
        return rows.absent(("action_str",) if path == ("action",) else path)

    return Batch({("action",): decoded} | columns, rows.ids.copy(), absent, drawn)


def _many(name: str, values: Any) -> Iterable[Any]:
    if hasattr(values, "columns"):
        raise InvalidType(f"{name} is a table. Give its rows, as with .to_dict('records'), or one of its columns.")
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise InvalidType(f"{name} must be a list of them, even for one; got {arguments.brief(values)}.")
    return values
