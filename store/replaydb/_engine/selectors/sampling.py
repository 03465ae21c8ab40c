"""The one sampler: it draws positions, and the cache only ever changes where their rows come from."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.layout import Rows
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.rowset import RowSet
from replaydb._engine.selectors.priorities import Priorities
from replaydb._errors import Empty
from replaydb._protocol import Drawn, Sample

_AHEAD_ROWS = 2**16
_REJECTION_ROUNDS = 4  # each draws four times as many as the last


@dataclass(slots=True)
class Draw:
    positions: Array
    population: int
    probabilities: Array | None = None
    weights: Array | None = None
    ahead: tuple[Array, Rows] | None = None  # which of the draws were made ahead, and their rows

    def with_rows(self, rows: Rows) -> Drawn:
        if self.probabilities is None or self.weights is None:
            return Drawn(rows.pack(), self.population)
        return Drawn(rows.pack(), self.population, self.probabilities.tobytes(), self.weights.tobytes())


class Sampler:
    def __init__(self, context: Context, rowset: RowSet, priorities: Priorities) -> None:
        self._context, self._rowset, self._index, self._priorities = context, rowset, rowset.index, priorities
        self._ahead = _DrawnAhead(context, rowset)
        self._all_cached = True

    def prepare(self, request: Sample) -> None:
        """Fill the cache or the draws made ahead. It may release the lock, so it comes before any draw."""
        self._all_cached = self._rowset.warm()
        if self._draws_ahead(request):
            self._ahead.refill(request.count)

    def _draws_ahead(self, request: Sample) -> bool:
        plain = request.replace and not request.prioritized and request.filter is None and request.min_rank is None
        return not self._all_cached and plain and request.seed is None and "is_step" not in self._index.extra

    def draw(self, request: Sample, allowed: Array | None, accept: Callable[[Array], Array] | None = None) -> Draw:
        """Draw among the `allowed` positions, or all live ones, for which `accept` holds."""
        rng = self._context.rng if request.seed is None else np.random.default_rng(request.seed)
        if accept is not None:
            if allowed is None and request.replace and (draw := self._by_rejection(request, accept, rng)):
                return draw
            allowed = self._index.live() if allowed is None else allowed
            allowed = allowed[accept(allowed)]
        if request.prioritized and not request.replace and allowed is None:
            allowed = self._index.live()
        population = self._index.count if allowed is None else len(allowed)
        if not population and request.replace and request.count:
            if request.whole and self._index.count and not request.filter:
                raise Empty(
                    f"{request.name!r} holds no run of {request.steps} steps. Ask for shorter ones, or pad=True."
                )
            matching = "no row matches the filter" if request.filter else "it holds nothing that can be sampled"
            raise Empty(f"Cannot sample {request.name!r}: {matching}. Add rows first, or set min_size to wait.")
        if not population or not request.count:
            return Draw(NO_POSITIONS, population)
        if allowed is not None:
            return self._among(request, allowed, rng)
        draw = self._from_all(request, request.count, rng)
        if self._draws_ahead(request):
            draw.ahead = self._ahead.substitute(draw.positions)
        return draw

    def read(self, draw: Draw) -> Rows:
        if draw.ahead is None:
            return self._rowset.read(draw.positions, admit=self._all_cached)
        which, ready = draw.ahead
        if len(which) == len(draw.positions):
            return ready
        others = np.delete(np.arange(len(draw.positions)), which)
        order = np.concatenate([which, others]).argsort()
        return Rows.concatenate([ready, self._rowset.read(draw.positions[others])]).take(order)

    def _from_all(self, request: Sample, count: int, rng: np.random.Generator) -> Draw:
        population = self._index.count
        if request.prioritized and (total := (tree := self._priorities.tree()).total()) > 0:
            positions = tree.draw(count, rng)
            return _weighted(positions, population, tree.weights.take(positions), total, tree.least(), request.beta)
        if request.seed is None and request.replace:
            return Draw(self._index.any_live(count, rng), population)
        return Draw(self._index.nth(_uniform(rng, population, count, request.replace)), population)

    def _among(self, request: Sample, allowed: Array, rng: np.random.Generator) -> Draw:
        if not request.prioritized or not (weights := self._priorities.weights(allowed)).any():
            return Draw(allowed[_uniform(rng, len(allowed), request.count, request.replace)], len(allowed))
        candidates, weights = allowed[weights > 0], weights[weights > 0]
        if request.replace:
            chosen = rng.choice(len(candidates), request.count, p=weights / weights.sum())
        else:  # the first to finish an exponential race are a weighted sample without replacement
            chosen = (rng.exponential(size=len(candidates)) / weights).argsort()[: request.count]
        return _weighted(candidates[chosen], len(allowed), weights[chosen], weights.sum(), weights.min(), request.beta)

    def _by_rejection(self, request: Sample, accept: Callable[[Array], Array], rng: np.random.Generator) -> Draw | None:
        """None if so few rows qualify that listing them is the better way."""
        for round_ in range(_REJECTION_ROUNDS if self._index.count else 0):
            draw = self._from_all(request, (request.count + request.count // 4 + 8) * 4**round_, rng)
            if len(kept := np.flatnonzero(accept(draw.positions))[: request.count]) == request.count:
                draw.positions = draw.positions[kept]
                if draw.probabilities is not None and draw.weights is not None:
                    draw.probabilities, draw.weights = draw.probabilities[kept], draw.weights[kept]
                return draw
        return None


def _uniform(rng: np.random.Generator, population: int, count: int, replace: bool) -> Array:
    if replace:
        return rng.integers(population, size=count)
    return rng.choice(population, min(count, population), replace=False)


def _weighted(positions: Array, population: int, weights: Array, total: float, least: float, beta: float) -> Draw:
    """Importance weights are (N P(i))^-beta over their largest possible value, which the least likely row has."""
    return Draw(positions, population, weights / total, (least / weights) ** beta)


class _DrawnAhead:
    """Uniform draws fetched many batches at a time, for data that is larger than the cache.

    Each batch is still drawn afresh. A draw that falls on a row older than the fetch is then swapped for the
    next fetched draw that is still live, which is just as uniform over those older rows.
    """

    def __init__(self, context: Context, rowset: RowSet) -> None:
        self._context, self._rowset, self._index = context, rowset, rowset.index
        self._seqs = NO_POSITIONS
        self._rows = Rows.blank(rowset.layout, NO_POSITIONS)
        self._used = self._older_than = self._rewrites = 0

    def refill(self, needed: int) -> None:
        rowset, index = self._rowset, self._index
        if len(self._seqs) - self._used >= needed and self._rewrites == rowset.rewrites:
            return
        self._seqs, self._used = NO_POSITIONS, 0
        count = min(_AHEAD_ROWS, 256 * needed, self._context.memory.limit // 6 * len(rowset) // rowset.nbytes)
        if count > 2 * needed:
            positions = index.any_live(count, self._context.rng)
            seqs, older_than, rewrites = index.seq[positions], rowset.next_seq, rowset.rewrites
            self._rows = rowset.read(positions, admit=False)
            self._seqs, self._used, self._older_than, self._rewrites = seqs, 0, older_than, rewrites
            rowset.still_current()

    def substitute(self, positions: Array) -> tuple[Array, Rows] | None:
        if self._rewrites != self._rowset.rewrites:
            return None
        older = np.flatnonzero(self._index.seq[positions] < self._older_than)
        taken: list[Array] = []
        filled = 0
        while filled < len(older) and self._used < len(self._seqs):
            found = self._index.find_seqs(self._seqs[self._used : self._used + len(older) - filled])
            live = np.flatnonzero(found >= 0)
            positions[older[filled : filled + len(live)]] = found[live]
            taken.append(self._used + live)
            self._used += len(found)
            filled += len(live)
        return (older[:filled], self._rows.take(np.concatenate(taken))) if filled else None
