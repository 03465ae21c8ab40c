"""The best rows of each niche, kept up to date by each write."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Sequence

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.niches import NO_NICHE, leaders, niche_keys, niche_paths
from replaydb._core.rows.fields import Spec
from replaydb._core.score_keys import UNRANKED
from replaydb._kernel.index import MERIT, IndexColumn
from replaydb._kernel.rows.rowset import Derived, RowSet, Watcher

NICHE = IndexColumn(np.int64)  # a hash of the row's values in the niche's fields

_FEW = 256  # more rows than this, arriving at once, are ranked by sorting

Leader = tuple[int, int]  # a merit and a position


def niche_column(names: Sequence[str], specs: Sequence[Spec]) -> Derived:
    return Derived(NICHE, niche_paths(names, specs), lambda rows: niche_keys(rows, names))


class Niches(Watcher):
    """Lists each niche's first rows, as deep as has been asked for. It is the `Kept` of a collection with niches.

    A list that loses a row while it is full may be missing the next one. It is then filled again by one pass over
    the index, at its next use.
    """

    def __init__(self, rowset: RowSet, keep_best: int) -> None:
        self._index, self._keep_best = rowset.index, keep_best
        self._depth = max(keep_best, 1)
        self.renumbered()
        rowset.watchers.append(self)

    def renumbered(self) -> None:
        self.positions: set[int] = set()
        self._released: set[int] = set()
        self._leaders: dict[int, list[Leader]] = {}
        self._short: set[int] | None = None  # the niches to fill again; None for all
        self._last: list[tuple[int, int, int, int]] | None = None  # a heap of each niche's last kept row, some stale

    def elites(self, count: int) -> Array:
        """The best `count` of each niche. Niches go in the order of their best rows."""
        if count > self._depth:
            self._depth, self._short = count, None
        self._fill()
        return np.array([at for niche in sorted(self._leaders.values()) for _, at in niche[:count]], np.int64)

    # Following the rows

    def added(self, span: slice) -> None:
        self.replaced(np.arange(span.start, span.stop))

    def replaced(self, positions: Array) -> None:
        if self._short is None:
            return
        for key, leader in self._entries(self._first(positions) if len(positions) > _FEW else positions):
            niche = self._leaders.get(key, [])
            if key not in self._short and (len(niche) < self._depth or leader < niche[-1]):
                insort(niche := niche.copy(), leader)
                self._set(key, niche[: self._depth])

    def removing(self, positions: Array) -> None:
        if self._short is None:
            return
        for key, leader in self._entries(positions):
            niche = self._leaders.get(key, [])
            if niche[(at := bisect_left(niche, leader)) : at + 1] == [leader]:
                if len(niche) == self._depth:
                    self._short.add(key)
                self._set(key, niche[:at] + niche[at + 1 :])

    replacing = removing

    def _entries(self, positions: Array) -> list[tuple[int, Leader]]:
        columns = self._index[NICHE][positions].tolist(), self._index[MERIT][positions].tolist(), positions.tolist()
        rows = zip(*columns, strict=True)
        return [(key, (merit, at)) for key, merit, at in rows if key != NO_NICHE and merit != UNRANKED]

    def _first(self, positions: Array) -> Array:
        first: Array = positions[leaders(self._index[NICHE][positions], self._index[MERIT][positions], self._depth)]
        return first

    def _fill(self) -> None:
        short, index = self._short, self._index
        if short == set():
            return
        wanted = index.alive[: index.end]
        if short is not None:
            wanted = wanted & np.isin(index[NICHE][: index.end], list(short), kind="sort")
        filled: dict[int, list[Leader]] = {key: [] for key in (self._leaders if short is None else short)}
        for key, leader in self._entries(self._first(np.flatnonzero(wanted))):
            filled.setdefault(key, []).append(leader)
        for key, niche in filled.items():
            self._set(key, niche)
        self._short = set()

    def _set(self, key: int, niche: list[Leader]) -> None:
        before = {at for _, at in self._leaders.pop(key, [])[: self._keep_best]}
        after = {at for _, at in niche[: self._keep_best]}
        self.positions -= before
        self.positions |= after
        if niche:
            self._leaders[key] = niche
        if self._last is not None and after:
            heapq.heappush(self._last, self._last_of(key))
            if len(self._last) > 4 * len(self._leaders) + 64:
                self._last = None
        if self._is_evicting:
            self._released |= before - after

    # As the rows that are kept

    _is_evicting = False  # until then, nobody would collect the released positions

    def refresh(self) -> Array:
        self._is_evicting = True
        self._fill()
        released, self._released = self._released - self.positions, set()
        return np.array(list(released), np.int64) if released else NO_POSITIONS

    def _last_of(self, key: int) -> tuple[int, int, int, int]:
        kept = self._leaders[key][: self._keep_best]
        return -len(kept), ~kept[-1][0], -kept[-1][1], key

    def last_resort(self, count: int) -> Array:
        """The last row of the fullest niche, so that every niche keeps its best for as long as it can."""
        if self._last is None:
            self._last = sorted(map(self._last_of, self._leaders))
        while (key := self._last[0][3]) not in self._leaders or self._last[0] != self._last_of(key):
            heapq.heappop(self._last)
        return np.array([-self._last[0][2]])

    def worst_first(self, positions: Array) -> Array:
        keys, merits = self._index[NICHE], self._index[MERIT]
        rows = np.union1d(np.fromiter(self.positions, np.int64), positions)
        rows = rows[np.lexsort((merits[rows], keys[rows]))]
        places = np.arange(len(rows)) - keys[rows].searchsorted(keys[rows])
        rows = rows[np.lexsort((rows, merits[rows], places))[::-1]]
        ordered: Array = rows[np.isin(rows, positions)]
        return ordered
