"""A study's totals: kept as it changes, or counted from the tables."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from replaydb._features.studies.engine import tables
from replaydb._features.studies.engine.trial import TRIALS
from replaydb._features.studies.messages import FINISHED_STATES
from replaydb._kernel.check import Recount
from replaydb._kernel.protocol import Stats
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry


@dataclass
class Totals:
    states: Counter[str] = field(default_factory=Counter)
    nbytes: int = 0  # of the finished trials
    best: float | None = None  # of the complete and feasible trials, if the study has one objective

    @staticmethod
    def counted(cursor: Cursor, entry: Entry) -> "Totals":
        totals = Totals()
        for state, count, nbytes, best in cursor.all(
            f"SELECT state, count(*), sum(bytes), {entry.settings.goal}(value) FILTER (feasible) "
            f"FROM {TRIALS} WHERE collection = ? GROUP BY state",
            [entry.id],
        ):
            totals.states[state] = count
            totals.nbytes += nbytes
            if state == "COMPLETE" and entry.settings.score:
                totals.best = best
        return totals

    def stats(self, entry: Entry) -> Stats:
        states = self.states
        return Stats(
            entry.name, entry.kind, states.total(), self.nbytes, budget=None, capacity=None, evicted=0,
            evaluated=sum(states[state] for state in FINISHED_STATES), best=self.best,
            running=states["RUNNING"], queued=states["WAITING"],
        )  # fmt: skip


class StudyRecount(Recount):
    def stats(self, entry: Entry) -> Stats:
        return Totals.counted(self.cursor, entry).stats(entry)

    def problems(self, entry: Entry) -> Iterator[str]:
        ((described, count, distinct, end, stray_steps, stray_params),) = self.cursor.all(
            f"""WITH t AS (FROM {TRIALS} WHERE collection = $1)
            SELECT (SELECT count(*) FROM {name_of(tables.studies)} WHERE collection = $1),
                count(*), count(DISTINCT number), coalesce(max(number) + 1, 0),
                (SELECT count(*) FROM {name_of(tables.trial_steps)}
                    WHERE collection = $1 AND number NOT IN (SELECT number FROM t)),
                (SELECT count(DISTINCT name) FROM (SELECT unnest(json_keys(params)) AS name FROM t)
                    WHERE name NOT IN (SELECT name FROM {name_of(tables.parameters)} WHERE collection = $1))
            FROM t""",
            [entry.id],
        )
        if described != 1:
            yield "the record of its directions is missing."
        if distinct < count:
            yield f"{count - distinct:,} trial numbers are used twice."
        if distinct < end:
            yield f"{end - distinct:,} trials are missing from its numbers."
        if stray_steps:
            yield f"{stray_steps:,} intermediate values belong to no trial."
        if stray_params:
            yield f"{stray_params:,} parameters are not in its list of them."
