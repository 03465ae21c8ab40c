"""A search's record of every attempt, which outlives eviction."""

import math
from collections import Counter
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from replaydb._core.arrays import Array
from replaydb._features.searches import parameters
from replaydb._features.searches.engine import history_view, tables
from replaydb._features.searches.engine.leaders import Leaders
from replaydb._features.searches.engine.results import (
    ANY_SPELLING,
    COUNTS,
    HAS_FIELDS,
    HAS_FORM,
    IS_OLD,
    ONE_DRAW,
    REPLAYS,
    STANDS,
    Draws,
    ResultIndex,
)
from replaydb._features.searches.engine.tables import (
    ActionTypesLearned,
    AttemptEnded,
    AttemptsWithdrawn,
    LookupAdmitted,
)
from replaydb._kernel.commit.changes import now
from replaydb._kernel.rows.context import Context
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry

LONGEST_ERROR = 16_384
ATTEMPT_BYTES = 128  # counted for each attempt, beside its action string, error, form, parents and fields
SIZE_SQL = f"{ATTEMPT_BYTES} + coalesce(strlen(action), 0) + coalesce(strlen(error), 0) + coalesce(kept_bytes, 0)"
HAS_FIELDS_SQL = "coalesce(kept_bytes, 0) > coalesce(strlen(form), 0) + coalesce(octet_length(parents), 0)"

_TABLE = name_of(tables.attempts)


@dataclass(frozen=True, slots=True)
class Attempt:
    """Who tried an action, and under which token."""

    worker: str
    token: str
    source: str  # "claim", "record" or "lookup"
    started: int | None = None
    error: str | None = None
    program: str | None = None


@dataclass(slots=True)
class Outcome:
    """One action's new result."""

    digest: bytes
    ordinal: int | None  # None if the action is new
    action: bytes
    form: bytes
    row_id: int
    drawn: float  # what this attempt gave
    score: float  # the mean, if there are several draws
    draws: Draws | None  # None unless it was given as one of several
    objectives: str | None
    parents: bytes
    replay: bool
    field_bytes: int
    is_whole: bool  # the history keeps all of it
    on_policy: bool
    any_spelling: bool
    finished: int | None


class Ledger:
    """Every method needs the engine's lock."""

    def __init__(self, context: Context, entry: Entry) -> None:
        self.last_commit = 0  # the one that holds the latest result or withdrawal
        self.longest_action = history_view.LONGEST_ACTION[entry.settings.history]
        self._context, self._collection, self._settings = context, entry.id, entry.settings
        self._sign = 1 if entry.settings.goal == "max" else -1
        self._best: float | None = None
        self._best_is_known = False

    def load(self, cursor: Cursor) -> None:
        mine = f"FROM {_TABLE} WHERE collection = {self._collection}"
        ((self.nbytes, setbacks, has_extras),) = cursor.all(
            f"""SELECT coalesce(sum({SIZE_SQL}), 0), count(*) FILTER (row_id IS NULL AND status != 'released'),
                bool_or(repeats > 1 OR parents IS NOT NULL) {mine}"""
        )
        self._load_results(cursor, mine)
        if has_extras:
            self._load_extras(cursor, mine)
        self.evaluated = int(np.count_nonzero(self.results["flags"] & STANDS))
        self.counted = int(np.count_nonzero(self.results["flags"] & COUNTS))
        self.last_number = int(self.results["number"].max(initial=0))
        self.results.has_old = bool((self.results["flags"] & IS_OLD).any())
        self.leaders = Leaders(self.results, self._settings.goal, self._context.sql_order)
        self.types = history_view.action_types(cursor, self._collection) if self.nbytes else None
        self.setbacks: Counter[tuple[bytes, str]] = Counter()  # lost and failed attempts since the last result
        unfinished = f"""SELECT digest, status, count(*) FROM (SELECT digest, status, number {mine}
                AND row_id IS NULL AND status != 'released')
            LEFT JOIN (SELECT digest, max(number) AS last {mine} AND row_id IS NOT NULL GROUP BY digest) USING (digest)
            WHERE number > coalesce(last, 0) GROUP BY ALL"""
        for digest, status, count in cursor.all(unfinished) if setbacks else ():
            self.setbacks[digest, status] = count
        self.account()

    def _load_results(self, cursor: Cursor, mine: str) -> None:
        score = "if(final, if(repeats > 1, mean, score), NULL)"
        flags = f"""final::INT * {STANDS} + ({score} IS NOT NULL AND source != 'lookup')::INT * {COUNTS}
            + coalesce(replay, source != 'lookup')::INT * {REPLAYS} + (form IS NOT NULL)::INT * {HAS_FORM}
            + ({HAS_FIELDS_SQL})::INT * {HAS_FIELDS} + (old_spelling IS NOT NULL)::INT * {IS_OLD}
            + (old_spelling IS NOT DISTINCT FROM 'lost')::INT * {ANY_SPELLING}"""
        query = f"SELECT digest, coalesce({score}, 'nan'), row_id, number, {flags} {mine} AND row_id IS NOT NULL"
        digests: list[bytes] = []
        columns: dict[str, list[Array]] = {name: [np.zeros(0, np.int8)] for name in ("score", "id", "number", "flags")}
        for batch in cursor.batches(query) if self.nbytes else ():
            digests.append(batch.column(0).cast(pa.binary(16)).buffers()[1].to_pybytes()[: 16 * len(batch)])
            for into, column in zip(columns.values(), batch.columns[1:], strict=True):
                into.append(column.to_numpy())
        every, stands = np.frombuffer(b"".join(digests), "S16"), np.concatenate(columns["flags"]) & STANDS
        numbers = np.concatenate(columns["number"])
        order = np.lexsort((numbers, stands, every))  # a merge may put a withdrawn one last
        starts = np.flatnonzero(np.append(len(order) > 0, every[order[1:]] != every[order[:-1]]))
        latest = order[np.append(starts, len(order))[1:] - 1]
        latest = latest[np.minimum.reduceat(numbers[order], starts).argsort()]
        self.results = ResultIndex(
            every[latest].tobytes(), len(self._settings.objectives or ()), bool(self._settings.niche)
        )
        for name, parts in columns.items():
            self.results[name][:] = np.concatenate(parts)[latest]

    def _load_extras(self, cursor: Cursor, mine: str) -> None:
        query = f"SELECT number, repeats, spread, parents {mine} AND (repeats > 1 OR parents IS NOT NULL)"
        order = self.results["number"].argsort()
        for batch in cursor.batches(query):
            found, ordinals = self.ordinals_of(batch.column(0).to_numpy(), order)
            extras = (column.to_pylist() for column in batch.take(found).columns[1:])
            for ordinal, repeats, spread, parents in zip(ordinals.tolist(), *extras, strict=True):
                draws = Draws(repeats, math.nan if spread is None else spread) if (repeats or 1) > 1 else ONE_DRAW
                self.results.set_draws(ordinal, draws)
                self.results.set_parents(ordinal, parents or b"")

    def ordinals_of(self, numbers: Array, order: Array) -> tuple[Array, Array]:
        """Which of these attempts are an action's latest, and their ordinals. `order` sorts the ordinals by number."""
        if not len(latest := self.results["number"][order]):
            return order, order
        places = latest.searchsorted(numbers).clip(0, len(latest) - 1)
        found = np.flatnonzero(latest[places] == numbers)
        return found, order[places[found]]

    def account(self) -> None:
        self._context.memory.need(self, self.results.nbytes)

    def close(self) -> None:
        self._context.memory.need(self, 0)

    @property
    def best(self) -> float | None:
        """The best score among the results that count."""
        if not self._best_is_known:
            scores = self.results["score"][self.results["flags"] & COUNTS != 0]
            self._best = self._sign * float((self._sign * scores).max()) if len(scores) else None
            self._best_is_known = True
        return self._best

    def _count(self, score: float) -> None:
        self.counted += 1
        if self._best is None or self._sign * score > self._sign * self._best:
            self._best = score

    def kept_text(self, action: bytes) -> str | None:
        return action.decode() if len(action) <= self.longest_action else None

    def finish(self, number: int, outcome: Outcome, attempt: Attempt) -> int:
        """Returns the action's ordinal."""
        results, ordinal, score, draws = self.results, outcome.ordinal, outcome.score, outcome.draws
        if ordinal is None:
            ordinal = results.add(outcome.digest)
            self.evaluated += 1
            self._learn_types(outcome.action)
        else:
            before = results.get(ordinal)
            self.evaluated += not before.flags & STANDS
            self.counted -= bool(before.flags & COUNTS)
            self._best_is_known &= before.score != self._best
            self.leaders.changed([ordinal])
            outcome.replay |= attempt.source != "lookup" and before.flags & (COUNTS | REPLAYS) == COUNTS | REPLAYS
            outcome.any_spelling |= bool(draws and draws.repeats > 1 and before.flags & ANY_SPELLING)
        text = outcome.action.decode() if outcome.is_whole else self.kept_text(outcome.action)
        failed = math.isnan(score)
        form = outcome.form.decode() if outcome.form and text else None
        if counts := not failed and attempt.source != "lookup":
            self._count(score)
        flags = STANDS | COUNTS * counts | REPLAYS * outcome.replay
        flags |= HAS_FIELDS * bool(outcome.field_bytes) | HAS_FORM * bool(form)
        self.last_number = number
        if outcome.any_spelling:
            flags |= ANY_SPELLING | IS_OLD
            results.note_stand_in(outcome.digest)
        results.set(ordinal, score, outcome.row_id, number, flags)
        results.set_draws(ordinal, draws or ONE_DRAW)
        results.set_parents(ordinal, outcome.parents)
        for status in ("lost", "failed") if self.setbacks else ():
            self.setbacks.pop((outcome.digest, status), None)
        ended = self._ended(number, outcome.digest, text, "failed" if failed else "done", attempt)
        ended.final, ended.score, ended.row_id = True, _or_null(outcome.drawn), outcome.row_id
        ended.form, ended.parents, ended.objectives = form, outcome.parents or None, outcome.objectives
        ended.replay, ended.kept_bytes = outcome.replay, len(form or "") + len(outcome.parents) + outcome.field_bytes
        ended.on_policy, ended.old_spelling = outcome.on_policy, "lost" if outcome.any_spelling else None
        ended.finished = outcome.finished or ended.finished
        if draws:
            ended.repeats, ended.mean = draws.repeats, _or_null(score)
            ended.spread = _or_null(draws.spread) if draws.repeats > 1 else None
        self._log(ended)
        self.last_commit = self._context.committer.latest
        return ordinal

    def _learn_types(self, action: bytes) -> None:
        if (types := parameters.learned(self.types, action)) != self.types:
            self.types = types
            self._context.committer.record(ActionTypesLearned(self._collection, msgspec.json.encode(types).decode()))

    def admit(self, ordinal: int) -> None:
        """Make an ordinary result of one that was only to be looked up."""
        score, row_id, number, flags = self.results.get(ordinal)
        self.results.set(ordinal, score, row_id, number, flags | COUNTS | REPLAYS)
        self._count(score)
        self.leaders.changed([ordinal])
        self._context.committer.record(LookupAdmitted(number))
        self.last_commit = self._context.committer.latest

    def withdraw(self, digests: list[bytes], ordinals: Array, token: str) -> None:
        """The results must stand. Their actions keep their ids and parents."""
        results, committer = self.results, self._context.committer
        self.counted -= int(np.count_nonzero(results["flags"][ordinals] & COUNTS))
        self.leaders.changed(ordinals.tolist())
        results["flags"][ordinals] &= 0xFF ^ (STANDS | COUNTS)
        results["score"][ordinals] = np.nan
        self.evaluated -= len(ordinals)
        self._best_is_known = False
        last = int(results["number"][ordinals].max())
        committer.record(AttemptsWithdrawn(self._collection, digests, last, token), 50 * len(digests))
        self.last_commit = committer.latest

    def abandon(self, digest: bytes, action: str | None, status: str, attempt: Attempt) -> None:
        """An attempt that ended with no result, so the action may be tried again."""
        if status != "released":
            self.setbacks[digest, status] += 1
        self._log(self._ended(self._context.committer.next_number(), digest, action, status, attempt))

    def void(self, digest: bytes, action: bytes, score: float, attempt: Attempt, withdrawal: str) -> None:
        """An attempt whose result was withdrawn before it arrived."""
        ended = self._ended(self._context.committer.next_number(), digest, self.kept_text(action), "withdrawn", attempt)
        ended.score, ended.withdrawal = _or_null(score), withdrawal
        self._log(ended)

    def _ended(self, number: int, digest: bytes, action: str | None, status: str, attempt: Attempt) -> AttemptEnded:
        error = attempt.error and attempt.error[-LONGEST_ERROR:]
        return AttemptEnded(
            number, self._collection, digest, action, status, attempt.source, False, None, None,
            attempt.worker, attempt.token, attempt.started, now(), error, program=attempt.program,
        )  # fmt: skip

    def _log(self, ended: AttemptEnded) -> None:
        text_bytes = sum([len(text.encode()) for text in (ended.action, ended.error) if text])
        self._context.committer.record(ended, text_bytes)
        self.nbytes += ATTEMPT_BYTES + text_bytes + (ended.kept_bytes or 0)
        self._context.announce()


def _or_null(value: float) -> float | None:
    return None if math.isnan(value) else value


def has_result(cursor: Cursor, token: str) -> bool:
    """Whether a result was recorded under the token, even if it has been withdrawn since."""
    return cursor.one(f"SELECT 1 FROM {_TABLE} WHERE token = ? AND row_id IS NOT NULL LIMIT 1", [token]) is not None
