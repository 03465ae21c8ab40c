"""The one sampler: a policy draws positions, and the cache only ever changes where their rows come from."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.layout import Rows
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.filling import Filler
from replaydb._engine.rows.rowset import RowSet
from replaydb._engine.selectors.drawn_ahead import DrawnAhead
from replaydb._engine.selectors.priorities import Priorities
from replaydb._engine.selectors.prioritized import Prioritized
from replaydb._engine.selectors.sampling import Draw, SamplingPolicy
from replaydb._engine.selectors.uniform import Uniform
from replaydb._errors import Empty
from replaydb._protocol import Sample

_REJECTION_ROUNDS = 4  # each draws four times as many as the last
_FEW_ALLOWED = 4096  # rows that are all tested, and so counted exactly


class Sampler:
    def __init__(self, context: Context, rowset: RowSet, priorities: Priorities, *, lone_rows: bool) -> None:
        """`lone_rows` says that a draw is one row, and so can be fetched ahead."""
        self._context, self._rowset, self._index = context, rowset, rowset.index
        self._uniform, self._prioritized = Uniform(rowset.index), Prioritized(rowset.index, priorities)
        self.filler = Filler(context, rowset)
        self._lone_rows = lone_rows
        self._ahead = DrawnAhead(context, rowset)
        self._all_cached = True

    def prepare(self, request: Sample) -> None:
        """Fill the cache or the draws made ahead. It may release the lock, so it comes before any draw."""
        self._all_cached = self.filler.warm()
        if self._draws_ahead(request):
            self._ahead.refill(request.count)

    def _draws_ahead(self, request: Sample) -> bool:
        plain = request.replace and not request.prioritized and request.filter is None and request.min_rank is None
        return not self._all_cached and plain and request.seed is None and self._lone_rows

    def draw(self, request: Sample, allowed: Array | None, accept: Callable[[Array], Array] | None = None) -> Draw:
        """Draw among the `allowed` positions, or all live ones, for which `accept` holds."""
        rng = self._context.rng if request.seed is None else np.random.default_rng(request.seed)
        if accept is not None:
            many = allowed is None or (len(allowed) > _FEW_ALLOWED and not request.exact)
            if many and request.replace and (draw := self._by_rejection(request, allowed, accept, rng)):
                return draw
            allowed = self._index.live() if allowed is None else allowed
            allowed = allowed[accept(allowed)]
        population = self._index.count if allowed is None else len(allowed)
        if not population and request.replace and request.count:
            if request.whole and self._index.count and not request.filter:
                raise Empty(
                    f"{request.name!r} holds no run of {request.steps} steps. Ask for shorter ones, or pad=True."
                )
            if request.filter:
                raise Empty(f"Cannot sample {request.name!r}: no row matches the filter. Widen it, or add rows first.")
            raise Empty(
                f"Cannot sample {request.name!r}: it holds nothing that can be sampled. "
                "Add rows first, or set min_size to wait."
            )
        if not population or not request.count:
            return Draw(NO_POSITIONS, population)
        if allowed is not None:
            return self._policy(request).among(request, allowed, rng)
        draw = self._policy(request).from_all(request, request.count, rng)
        if self._draws_ahead(request):
            draw.ahead = self._ahead.substitute(draw.positions)
        return draw

    def read(self, request: Sample, draw: Draw) -> Rows:
        if draw.ahead is None:
            return self._rowset.read(draw.positions, admit=self._all_cached, sample=request.mapping is None)
        which, ready = draw.ahead
        if len(which) == len(draw.positions):
            return ready
        others = np.delete(np.arange(len(draw.positions)), which)
        order = np.concatenate([which, others]).argsort()
        return Rows.concatenate([ready, self._rowset.read(draw.positions[others])]).take(order)

    def _policy(self, request: Sample) -> SamplingPolicy:
        return self._prioritized if request.prioritized else self._uniform

    def _by_rejection(
        self, request: Sample, allowed: Array | None, accept: Callable[[Array], Array], rng: np.random.Generator
    ) -> Draw | None:
        """None if so few rows qualify that listing them is the better way."""
        for round_ in range(_REJECTION_ROUNDS if self._index.count else 0):
            policy, count = self._policy(request), (request.count + request.count // 4 + 8) * 4**round_
            if allowed is None:
                draw = policy.from_all(request, count, rng)
            else:
                draw = policy.among(replace(request, count=count), allowed, rng)
            if len(kept := np.flatnonzero(accept(draw.positions))[: request.count]) == request.count:
                draw.positions = draw.positions[kept]
                if draw.probabilities is not None and draw.weights is not None:
                    draw.probabilities, draw.weights = draw.probabilities[kept], draw.weights[kept]
                return draw
        return None
