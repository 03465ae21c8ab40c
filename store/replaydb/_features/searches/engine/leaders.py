"""The best of all a search's results, evicted or not, at a cost that does not grow with their number."""

from dataclasses import dataclass, field

import numpy as np

from replaydb._core import niches, score_keys
from replaydb._core.arrays import Array
from replaydb._features.searches.engine.results import ResultIndex
from replaydb._kernel.rows.sql_order import SqlOrder

_MOST_ANSWERS = 8
_FEW = 4096  # results that are sorted sooner than a statement is prepared


@dataclass(slots=True)
class _Answer:
    ordinals: Array
    end: int  # the ordinals from here on have come since
    changed: set[int] = field(default_factory=set)  # of the earlier ones


class Leaders:
    """A question that is asked again is answered from its last answer and what has come since.

    Only a change to a result in that answer makes it look at them all. Ties go to the lower ordinal.
    """

    def __init__(self, results: ResultIndex, goal: str, sql_order: SqlOrder) -> None:
        self._results, self._goal, self._sql_order = results, goal, sql_order
        self._answers: dict[tuple[int, int, int, bool], _Answer] = {}

    def changed(self, ordinals: list[int]) -> None:
        for question, answer in list(self._answers.items()):
            answer.changed.update(ordinal for ordinal in ordinals if ordinal < answer.end)
            if len(answer.changed) > _FEW:
                del self._answers[question]

    def best(self, count: int, flags: int, version: int, *, by_niche: bool = False) -> Array:
        """The ordinals of a version's best that have these flags, or of each niche's, with the best niche first."""
        question, end = (count, flags, version, by_niche), self._results.ordinals.end
        last = self._answers.pop(question, None)
        if last is None or (last.changed and not last.changed.isdisjoint(last.ordinals.tolist())):
            last = _Answer(self._choose(np.arange(end), *question), end)
        elif last.changed or last.end < end:
            candidates = np.concatenate([last.ordinals, np.arange(last.end, end), np.fromiter(last.changed, np.int64)])
            last = _Answer(self._choose(np.sort(candidates), *question), end)
        self._answers[question] = last
        if len(self._answers) > _MOST_ANSWERS:
            del self._answers[next(iter(self._answers))]
        return last.ordinals

    def _choose(self, ordinals: Array, count: int, flags: int, version: int, by_niche: bool) -> Array:
        results = self._results
        ordinals = ordinals[results.having(flags, version, ordinals)]
        count = min(count, len(ordinals))
        merits = score_keys.merits(results["score"][ordinals], np.zeros(len(ordinals), bool), self._goal)
        if by_niche:
            chosen = niches.elites(results["niche"][ordinals], merits, count)
        elif len(ordinals) > _FEW + 2 * count:
            chosen = self._sql_order.first(merits, np.ones(len(merits), bool), count)
        else:
            chosen = merits.argsort(kind="stable")[:count]
        best: Array = ordinals[chosen]
        return best
