"""What a sampling policy is. `sampler.py` chooses one for each request."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Packed, Rows
from replaydb._protocol import Drawn, Places, Sample


@dataclass(slots=True)
class Draw:
    positions: Array
    population: int
    probabilities: Array | None = None
    weights: Array | None = None
    ahead: tuple[Array, Rows] | None = None  # which of the draws were made ahead, and their rows

    def with_rows(self, rows: Packed, places: Places | None = None) -> Drawn:
        if self.probabilities is None or self.weights is None:
            return Drawn(rows, self.population, places=places)
        return Drawn(rows, self.population, self.probabilities.tobytes(), self.weights.tobytes(), places=places)


class SamplingPolicy(Protocol):
    """Picks positions in one set of rows. It knows nothing of their values, the cache, filters or transport.

    Both methods run under the engine's lock, and must not release it, wait or change the rows. All their
    randomness comes from `rng`. There is at least one row to draw from, and `count` is at least 1.
    """

    def from_all(self, request: Sample, count: int, rng: np.random.Generator) -> Draw:
        """Draw `count` times among all live rows. This is the hot path, so its cost should not grow with them."""

    def among(self, request: Sample, allowed: Array, rng: np.random.Generator) -> Draw:
        """Draw `request.count` times among these live positions, which are in order of arrival."""
