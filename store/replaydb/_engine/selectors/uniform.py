"""Uniform sampling."""

import numpy as np

from replaydb._core.arrays import Array, from_bytes
from replaydb._engine.rows.index import Index
from replaydb._engine.selectors.sampling import Draw
from replaydb._protocol import Sample


class Uniform:
    """A seeded draw goes by the rows' places among the live ones, so it ignores the history of evictions."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def from_all(self, request: Sample, count: int, rng: np.random.Generator) -> Draw:
        population = self._index.count
        if request.seed is None and request.replace:
            return Draw(self._with_proposals(request, self._index.any_live(count, rng), None), population)
        return Draw(self._index.nth(_places(rng, population, count, request.replace)), population)

    def among(self, request: Sample, allowed: Array, rng: np.random.Generator) -> Draw:
        if request.seed is None and request.replace:  # half the cost of `integers`
            positions = allowed.take((rng.random(request.count) * len(allowed)).astype(np.int64))
            return Draw(self._with_proposals(request, positions, allowed), len(allowed))
        return Draw(allowed[_places(rng, len(allowed), request.count, request.replace)], len(allowed))

    def _with_proposals(self, request: Sample, positions: Array, allowed: Array | None) -> Array:
        """Each draw that the client has made by itself stands in for one of ours, if its row can still be drawn."""
        if request.mapping and request.mapping.proposed:
            found = self._index.find_ids(from_bytes(request.mapping.proposed, "int64")[: len(positions)])
            stands = found >= 0 if allowed is None else allowed.take(allowed.searchsorted(found), mode="clip") == found
            np.copyto(positions[: len(found)], found, where=stands)
        return positions


def _places(rng: np.random.Generator, population: int, count: int, replace: bool) -> Array:
    if replace:
        return rng.integers(population, size=count)
    return rng.choice(population, min(count, population), replace=False)
