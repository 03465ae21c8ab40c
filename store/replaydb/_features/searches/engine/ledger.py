"""A search's record of every attempt, which outlives eviction."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa

from replaydb._core.arrays import Array
from replaydb._core.sql_text import literal
from replaydb._features.searches import parameters
from replaydb._features.searches.engine import history_view, tables
from replaydb._features.searches.engine.leaders import Leaders
from replaydb._features.searches.engine.results import (
    ANY_SPELLING,
    COUNTS,
    HAS_FIELDS,
    HAS_FORM,
    INFEASIBLE,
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
    AttemptsExcused,
    AttemptsWithdrawn,
    LookupAdmitted,
    ResultAnnotated,
)
from replaydb._kernel.commit.changes import now
from replaydb._kernel.rows.context import Context
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry

LONGEST_ERROR = 16_384
ATTEMPT_BYTES = 128  # counted for each attempt, beside its action string, error, form, parents and fields
SIZE_SQL = f"{ATTEMPT_BYTES} + coalesce(strlen(action), 0) + coalesce(strlen(error), 0) + coalesce(kept_bytes, 0)"
OWN_BYTES_SQL = "coalesce(strlen(form), 0) + coalesce(octet_length(parents), 0)"
HAS_FIELDS_SQL = f"coalesce(kept_bytes, 0) > {OWN_BYTES_SQL}"
IS_SETBACK_SQL = "row_id IS NULL AND status IN ('failed', 'lost')"

_TABLE = name_of(tables.attempts)
_SETBACKS = ("failed", "lost", "excused")


@dataclass(slots=True)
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
    version: str
    feasible: bool


@dataclass(slots=True)
class Tally:
    """The totals of one version."""

    number: int  # by which the results name it
    evaluated: int = 0
    counted: int = 0
    failures: int = 0  # attempts that failed or were lost, and gave no result
    best: float | None = None
    best_is_known: bool = True


class Ledger:
    """Every method needs the engine's lock."""

    def __init__(self, context: Context, entry: Entry) -> None:
        self.last_commit = 0  # the one that holds the latest result or withdrawal
        self.longest_action = history_view.LONGEST_ACTION[entry.settings.history]
        self._context, self._collection, self._settings = context, entry.id, entry.settings
        self._sign = 1 if entry.settings.goal == "max" else -1
        self.versions = [""]  # by their numbers
        self._tallies = {"": Tally(0)}
        self.setbacks: Counter[tuple[bytes, str]] = Counter()  # by key and kind, the attempts since its last result
        self.hopeless: set[bytes] = set()  # the keys that have used up their attempts

    def load(self, cursor: Cursor) -> None:
        mine = f"FROM {_TABLE} WHERE collection = {self._collection}"
        totals = cursor.all(
            f"""SELECT coalesce(version, ''), sum({SIZE_SQL}), count(*) FILTER ({IS_SETBACK_SQL}),
                bool_or(repeats > 1 OR parents IS NOT NULL) {mine} GROUP BY ALL"""
        )
        self.nbytes = sum(nbytes for _, nbytes, _, _ in totals)
        for version, _, failures, _ in totals:
            self.tally(version).failures = failures
        self._load_results(cursor, mine)
        if any(has_extras for *_, has_extras in totals):
            self._load_extras(cursor, mine)
        for tally in self._tallies.values():
            tally.evaluated, tally.counted = (
                int(np.count_nonzero(self.results.having(flag, tally.number))) for flag in (STANDS, COUNTS)
            )
            tally.best_is_known = False
        self.last_number = int(self.results["number"].max(initial=0))
        self.results.has_old = bool((self.results["flags"] & IS_OLD).any())
        self.leaders = Leaders(self.results, self._settings.goal, self._context.sql_order)
        self.types = history_view.action_types(cursor, self._collection) if self.nbytes else None
        if any(tally.failures for tally in self._tallies.values()):
            setbacks = f"{schema.CATALOG_SCHEMA}.setbacks WHERE collection = {self._collection}"
            for key, status, count in cursor.all(f"SELECT digest, status, attempts FROM {setbacks}"):
                self._add_setbacks(key, status, count)
        self.account()

    def _load_results(self, cursor: Cursor, mine: str) -> None:
        score = "if(final, if(repeats > 1, mean, score), NULL)"
        flags = f"""final::INT * {STANDS} + (feasible IS false)::INT * {INFEASIBLE}
            + ({score} IS NOT NULL AND source != 'lookup' AND feasible IS NOT false)::INT * {COUNTS}
            + coalesce(replay, source != 'lookup')::INT * {REPLAYS} + (form IS NOT NULL)::INT * {HAS_FORM}
            + ({HAS_FIELDS_SQL})::INT * {HAS_FIELDS} + (old_spelling IS NOT NULL)::INT * {IS_OLD}
            + (old_spelling IS NOT DISTINCT FROM 'lost')::INT * {ANY_SPELLING}"""
        version = f"coalesce(list_position([{', '.join(map(literal, self.versions))}], version) - 1, 0)"
        query = f"""SELECT digest, coalesce({score}, 'nan'), row_id, number, {flags}, {version}
            {mine} AND row_id IS NOT NULL"""
        digests: list[bytes] = []
        columns: dict[str, list[Array]] = {
            name: [np.zeros(0, np.int8)] for name in ("score", "id", "number", "flags", "version")
        }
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
        if len(self.versions) > 1:
            self.results.keep_versions()
        else:
            del columns["version"]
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

    def tally(self, version: str) -> Tally:
        if (tally := self._tallies.get(version)) is None:
            tally = self._tallies[version] = Tally(len(self.versions))
            self.versions.append(version)
        return tally

    def version_of(self, ordinal: int) -> str:
        return self.versions[self.results.version(ordinal)]

    @property
    def is_empty(self) -> bool:
        return not any(tally.evaluated for tally in self._tallies.values())

    def best(self, version: str) -> float | None:
        """The best score among its results that count."""
        if not (tally := self.tally(version)).best_is_known:
            scores = self.results["score"][self.results.having(COUNTS, tally.number)]
            tally.best = self._sign * float((self._sign * scores).max()) if len(scores) else None
            tally.best_is_known = True
        return tally.best

    def _count(self, tally: Tally, score: float) -> None:
        tally.counted += 1
        if tally.best is None or self._sign * score > self._sign * tally.best:
            tally.best = score

    def kept_text(self, action: bytes) -> str | None:
        return action.decode() if len(action) <= self.longest_action else None

    def finish(self, number: int, outcome: Outcome, attempt: Attempt) -> int:
        """Returns the action's ordinal."""
        results, ordinal, score, draws = self.results, outcome.ordinal, outcome.score, outcome.draws
        tally, is_new = self.tally(outcome.version), ordinal is None
        if ordinal is None:
            ordinal = results.add(outcome.digest)
            tally.evaluated += 1
            if tally.number:
                results.set_version(ordinal, tally.number)
        else:
            before = results.get(ordinal)
            tally.evaluated += not before.flags & STANDS
            tally.counted -= bool(before.flags & COUNTS)
            tally.best_is_known &= before.score != tally.best
            self.leaders.changed([ordinal])
            outcome.replay |= attempt.source != "lookup" and before.flags & (COUNTS | REPLAYS) == COUNTS | REPLAYS
            outcome.any_spelling |= bool(draws and draws.repeats > 1 and before.flags & ANY_SPELLING)
        text = outcome.action.decode() if outcome.is_whole or len(outcome.action) <= self.longest_action else None
        failed = math.isnan(score)
        form = outcome.form.decode() if outcome.form and text else None
        if counts := outcome.feasible and not failed and attempt.source != "lookup":
            self._count(tally, score)
        flags = STANDS | COUNTS * counts | REPLAYS * outcome.replay | INFEASIBLE * (not outcome.feasible)
        flags |= HAS_FIELDS * bool(outcome.field_bytes) | HAS_FORM * bool(form)
        self.last_number = number
        if outcome.any_spelling:
            flags |= ANY_SPELLING | IS_OLD
            results.note_stand_in(outcome.digest)
        results.set(ordinal, score, outcome.row_id, number, flags)
        if draws or not is_new:
            results.set_draws(ordinal, draws or ONE_DRAW)
        if outcome.parents or not is_new:
            results.set_parents(ordinal, outcome.parents)
        if self.setbacks:
            self.hopeless.discard(outcome.digest)
            for status in _SETBACKS:
                self.setbacks.pop((outcome.digest, status), None)
        ended = self._ended(number, outcome.digest, text, "failed" if failed else "done", attempt, outcome.version)
        ended.final, ended.score, ended.row_id = True, _or_null(outcome.drawn), outcome.row_id
        ended.form, ended.parents, ended.objectives = form, outcome.parents or None, outcome.objectives
        ended.replay, ended.kept_bytes = outcome.replay, len(form or "") + len(outcome.parents) + outcome.field_bytes
        ended.on_policy, ended.old_spelling = outcome.on_policy, "lost" if outcome.any_spelling else None
        ended.finished, ended.feasible = outcome.finished or ended.finished, None if outcome.feasible else False
        if draws:
            ended.repeats, ended.mean = draws.repeats, _or_null(score)
            ended.spread = _or_null(draws.spread) if draws.repeats > 1 else None
        self._log(ended, len(outcome.action) if text else 0)
        return ordinal

    def finished(self, actions: list[bytes]) -> None:
        """After some calls of `finish`, of which these actions were new."""
        self._learn_types(actions)
        self.last_commit = self._context.committer.latest
        self.account()
        self._context.announce()

    def _learn_types(self, actions: list[bytes]) -> None:
        if (types := parameters.learned_from_all(self.types, actions)) != self.types:
            self.types = types
            self._context.committer.record(ActionTypesLearned(self._collection, msgspec.json.encode(types).decode()))

    def admit(self, ordinal: int) -> None:
        """Make an ordinary result of one that was only to be looked up."""
        score, row_id, number, flags = self.results.get(ordinal)
        self.results.set(ordinal, score, row_id, number, flags | COUNTS | REPLAYS)
        self._count(self.tally(self.version_of(ordinal)), score)
        self.leaders.changed([ordinal])
        self._context.committer.record(LookupAdmitted(number))
        self.last_commit = self._context.committer.latest

    def annotate(self, ordinal: int, old_bytes: int, field_bytes: int) -> None:
        """The result's fields in the history have been written again."""
        score, row_id, number, flags = self.results.get(ordinal)
        self.results.set(ordinal, score, row_id, number, flags & ~HAS_FIELDS | HAS_FIELDS * bool(field_bytes))
        self.nbytes += field_bytes - old_bytes
        self._context.committer.record(ResultAnnotated(number, field_bytes, now()))
        self.last_commit = self._context.committer.latest

    def withdraw(self, digests: list[bytes], ordinals: Array, token: str) -> None:
        """The results must stand. Their actions keep their ids and parents."""
        results, committer = self.results, self._context.committer
        for tally in self._tallies.values():
            tally.counted -= int(np.count_nonzero(results.having(COUNTS, tally.number, ordinals)))
            tally.evaluated -= int(np.count_nonzero(results.having(STANDS, tally.number, ordinals)))
            tally.best_is_known = False
        self.leaders.changed(ordinals.tolist())
        results["flags"][ordinals] &= 0xFF ^ (STANDS | COUNTS)
        results["score"][ordinals] = np.nan
        last = int(results["number"][ordinals].max())
        committer.record(AttemptsWithdrawn(self._collection, digests, last, token), 50 * len(digests))
        self.last_commit = committer.latest

    def abandon(self, key: bytes, action: str | None, status: str, attempt: Attempt, version: str) -> int:
        """An attempt that ended with no result, so the action may be tried again. Returns its number."""
        if status != "released":
            self._add_setbacks(key, status, 1)
            self.tally(version).failures += 1
        ended = self._ended(self._context.committer.next_number(), key, action, status, attempt, version)
        if status == "excused":
            ended.status, ended.excused = "failed", True
        self._log(ended, len(action.encode()) if action else 0)
        self._context.announce()
        return ended.number

    def excuse(self, failures: Mapping[bytes, list[int]]) -> None:
        """These attempts at these actions no longer count against them."""
        for key, numbers in failures.items():
            if count := min(len(numbers), self.setbacks[key, "failed"]):  # it may have had a result since
                self._add_setbacks(key, "failed", -count)
                self._add_setbacks(key, "excused", count)
        if failures:
            self._context.committer.record(AttemptsExcused([n for numbers in failures.values() for n in numbers]))

    def _add_setbacks(self, key: bytes, status: str, count: int) -> None:
        self.setbacks[key, status] += count
        if self.setbacks[key, "lost"] + self.setbacks[key, "failed"] >= self._settings.max_attempts:
            self.hopeless.add(key)
        else:
            self.hopeless.discard(key)

    def void(self, key: bytes, action: bytes, score: float, attempt: Attempt, version: str, withdrawal: str) -> None:
        """An attempt whose result was withdrawn before it arrived."""
        number, text = self._context.committer.next_number(), self.kept_text(action)
        ended = self._ended(number, key, text, "withdrawn", attempt, version)
        ended.score, ended.withdrawal = _or_null(score), withdrawal
        self._log(ended, len(action) if text else 0)
        self._context.announce()

    def _ended(
        self, number: int, key: bytes, action: str | None, status: str, attempt: Attempt, version: str
    ) -> AttemptEnded:
        error = attempt.error and attempt.error[-LONGEST_ERROR:]
        return AttemptEnded(
            number, self._collection, key, action, status, attempt.source, False, None, None, attempt.worker,
            attempt.token, attempt.started, now(), error, program=attempt.program, version=version or None,
        )  # fmt: skip

    def _log(self, ended: AttemptEnded, action_bytes: int) -> None:
        text_bytes = action_bytes + len(ended.error.encode()) if ended.error else action_bytes
        self._context.committer.record(ended, text_bytes)
        self.nbytes += ATTEMPT_BYTES + text_bytes + (ended.kept_bytes or 0)


def _or_null(value: float) -> float | None:
    return None if math.isnan(value) else value


def has_result(cursor: Cursor, token: str) -> bool:
    """Whether a result was recorded under the token, even if it has been withdrawn since."""
    return cursor.one(f"SELECT 1 FROM {_TABLE} WHERE token = ? AND row_id IS NOT NULL LIMIT 1", [token]) is not None
