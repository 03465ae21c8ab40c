"""Choosing among rows by a value that SQL has computed for each. NaN stands for NULL."""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._engine.selectors.sampling import Draw
from replaydb._errors import Empty, InvalidInput
from replaydb._protocol import WeightedSample


def best_by(positions: Array, values: Array, count: int, goal: str) -> Array:
    """Ties go to the earlier row, and a row with no value is left out. The positions are in order of arrival."""
    positions, costs = positions[~np.isnan(values)], values[~np.isnan(values)] * (1 if goal == "min" else -1)
    if 0 < count < len(costs):
        contenders = costs <= np.partition(costs, count - 1)[count - 1]
        positions, costs = positions[contenders], costs[contenders]
    best: Array = positions[costs.argsort(kind="stable")[:count]]
    return best


def draw_weighted(request: WeightedSample, positions: Array, weights: Array, rng: np.random.Generator) -> Draw:
    """A row whose weight is 0 or missing is never drawn."""
    if len(wrong := weights[(weights < 0) | np.isinf(weights)]):
        raise InvalidInput(f"weight= must be finite and at least 0 for every row, but one row has {wrong[0]}.")
    positions, weights = positions[weights > 0], weights[weights > 0]
    if not len(positions):
        if request.replace and request.count:
            raise Empty(f"Cannot sample {request.name!r}: no row that it may draw has a weight above 0.")
        return Draw(positions, 0)
    shares = weights / weights.max()  # whose sum cannot overflow
    shares /= shares.sum()
    if request.replace:
        chosen = rng.choice(len(positions), request.count, p=shares)
    else:  # the highest of these noisy keys are a weighted sample without replacement
        chosen = (-np.log(weights) - rng.gumbel(size=len(weights))).argsort()[: request.count]
    return Draw(positions[chosen], len(positions), shares[chosen], np.ones(len(chosen)))
