"""The Pareto front of a search's results, evicted or not, kept up to date by each write."""

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.search import fronts
from replaydb._engine.kinds.search.results import COUNTS, Results


class Front:
    """A new result is compared with the front alone. Only the correction of a member looks at all the results."""

    def __init__(self, results: Results, goals: list[str]) -> None:
        self.ordinals = NO_POSITIONS  # best first by the first objective, then by the second, and so on
        self._results, self._goals = results, goals
        self._points: Array = np.zeros((0, len(goals)))
        self._offer(np.flatnonzero(results["flags"] & COUNTS))

    def ids(self) -> Array:
        ids: Array = self._results["id"][self.ordinals]
        return ids

    def update(self, ordinals: Array, *, all_new: bool = False) -> Array:
        """These results have changed. Returns the ordinals of any others that have come onto the front by it."""
        counted = ordinals[self._results["flags"][ordinals] & COUNTS != 0]
        if all_new or not len(uncovered := self._remove(ordinals)):
            self._offer(counted)
            return NO_POSITIONS
        self._offer(np.union1d(counted, uncovered))
        return np.intersect1d(np.setdiff1d(uncovered, ordinals), self.ordinals)

    def _costs(self, ordinals: Array | slice) -> Array:
        return fronts.costs(self._results["objectives"][ordinals], self._goals)

    def _remove(self, ordinals: Array) -> Array:
        """Returns the results that only those which left may have been hiding."""
        if not (gone := np.isin(self.ordinals, ordinals)).any():
            return NO_POSITIONS
        corner = self._points[gone].min(axis=0)
        self.ordinals, self._points = self.ordinals[~gone], self._points[~gone]
        behind = (self._costs(slice(None)) >= corner).all(axis=1) & (self._results["flags"] & COUNTS != 0)
        behind[self.ordinals] = False
        return np.flatnonzero(behind)

    def _offer(self, ordinals: Array) -> None:
        points = self._costs(ordinals)
        if not len(ordinals) or (len(ordinals) == 1 and fronts.is_dominated(points[0], self._points)):
            return
        if len(ordinals) == 1:
            stay = ~fronts.dominated_by(points[0], self._points)
            ordinals, points = np.append(self.ordinals[stay], ordinals), np.concatenate([self._points[stay], points])
        else:
            ordinals, points = np.append(self.ordinals, ordinals), np.concatenate([self._points, points])
            front = fronts.front_of(points)
            ordinals, points = ordinals[front], points[front]
        order = np.lexsort((self._results["id"][ordinals], *points.T[::-1]))
        self.ordinals, self._points = ordinals[order], points[order]
