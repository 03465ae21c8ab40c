"""Sampling in proportion to priority ** alpha."""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.structures.sumtree import SumTree
from replaydb._engine.rows.index import Index
from replaydb._engine.selectors.priorities import Priorities
from replaydb._engine.selectors.sampling import Draw
from replaydb._engine.selectors.uniform import Uniform
from replaydb._protocol import Sample


class Prioritized:
    """When every priority is 0, the draw is uniform."""

    def __init__(self, index: Index, priorities: Priorities) -> None:
        self._index, self._priorities = index, priorities
        self._uniform = Uniform(index)

    def from_all(self, request: Sample, count: int, rng: np.random.Generator) -> Draw:
        if not request.replace:
            return self.among(request, self._index.live(), rng)
        tree = self._priorities.tree()
        if (total := tree.total()) == 0:
            return self._uniform.from_all(request, count, rng)
        return _from_tree(tree, total, count, self._index.count, request.beta, rng)

    def among(self, request: Sample, allowed: Array, rng: np.random.Generator) -> Draw:
        tree = self._priorities.tree_over(allowed) if request.replace else None
        if tree is not None and (total := tree.total()):
            return _from_tree(tree, total, request.count, len(allowed), request.beta, rng)
        if not (weights := self._priorities.weights(allowed).values).any():
            return self._uniform.among(request, allowed, rng)
        candidates, weights = allowed[weights > 0], weights[weights > 0]
        if request.replace:
            chosen = rng.choice(len(candidates), request.count, p=weights / weights.sum())
        else:  # the first to finish an exponential race are a weighted sample without replacement
            log_times = np.log(rng.exponential(size=len(candidates))) - self._priorities.log_weights(candidates)
            chosen = log_times.argsort()[: request.count]
        return _weighted(candidates[chosen], len(allowed), weights[chosen], weights.sum(), weights.min(), request.beta)


def _from_tree(tree: SumTree, total: float, count: int, population: int, beta: float, rng: np.random.Generator) -> Draw:
    positions = tree.draw(count, rng)
    return _weighted(positions, population, tree.weights.take(positions), total, tree.least(), beta)


def _weighted(positions: Array, population: int, weights: Array, total: float, least: float, beta: float) -> Draw:
    """Importance weights are (N P(i))^-beta over their largest possible value, which the least likely row has."""
    return Draw(positions, population, weights / total, (least / weights) ** beta)
