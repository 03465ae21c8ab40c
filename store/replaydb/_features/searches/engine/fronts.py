"""The Pareto front of each version's results, kept up to date."""

import numpy as np

from replaydb._core import fronts
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._features.searches.engine.results import COUNTS, ResultIndex


class Front:
    """A new result is compared with the front alone. Only the correction of a member looks at all the results."""

    def __init__(self, results: ResultIndex, goals: list[str], version: int, among: Array | None = None) -> None:
        """It is of one version's results. One that is `among` some ordinals cannot be updated."""
        self.ordinals = NO_POSITIONS  # best first by the first objective, then by the second, and so on
        self._results, self._goals, self._version = results, goals, version
        self._points: Array = np.zeros((0, len(goals)))
        self._offer(self._counted(np.arange(results.ordinals.end) if among is None else among))

    def update(self, ordinals: Array, *, all_new: bool) -> Array:
        """These results have changed. Returns the ordinals of any others that have come onto the front by it."""
        counted = self._counted(ordinals)
        if all_new or not len(uncovered := self._remove(ordinals)):
            self._offer(counted)
            return NO_POSITIONS
        self._offer(np.union1d(counted, uncovered))
        return np.intersect1d(np.setdiff1d(uncovered, ordinals), self.ordinals)

    def _counted(self, ordinals: Array) -> Array:
        counted: Array = ordinals[self._results.having(COUNTS, self._version, ordinals)]
        return counted

    def _costs(self, ordinals: Array | slice) -> Array:
        return fronts.costs(self._results["objectives"][ordinals], self._goals)

    def _remove(self, ordinals: Array) -> Array:
        """Returns the results that only those which left may have been hiding."""
        if not (gone := np.isin(self.ordinals, ordinals)).any():
            return NO_POSITIONS
        corner = self._points[gone].min(axis=0)
        self.ordinals, self._points = self.ordinals[~gone], self._points[~gone]
        behind = (self._costs(slice(None)) >= corner).all(axis=1) & self._results.having(COUNTS, self._version)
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


class Fronts:
    def __init__(self, results: ResultIndex, goals: list[str]) -> None:
        self._results, self._goals = results, goals
        self._by_version: dict[int, Front] = {}
        self.update(np.arange(results.ordinals.end))

    def of(self, version: int, among: Array | None = None) -> Array:
        """The ordinals on a version's front, or on the front of those of its results that are `among` some."""
        front = self._by_version.get(version) if among is None else Front(self._results, self._goals, version, among)
        return front.ordinals if front else NO_POSITIONS

    def ids(self) -> Array:
        ordinals = np.concatenate([NO_POSITIONS, *(front.ordinals for front in self._by_version.values())])
        ids: Array = self._results["id"][ordinals]
        return ids

    def update(self, ordinals: Array, *, all_new: bool = False) -> Array:
        """As `Front.update`."""
        uncovered = [NO_POSITIONS]
        for version in self._results.versions_among(ordinals):
            if front := self._by_version.get(version):
                uncovered.append(front.update(ordinals, all_new=all_new))
            else:
                self._by_version[version] = Front(self._results, self._goals, version)
        return np.concatenate(uncovered)
