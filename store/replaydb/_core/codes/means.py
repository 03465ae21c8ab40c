"""The running mean direction of a stream of unit vectors."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.codes.arrays import (
    Doubles,
    Positions,
    StoredArrays,
    checked_integer,
    split_size,
    stored_array,
    stored_integer,
)

SETTLED_COUNT = 1024
LAST_MEAN = SETTLED_COUNT.bit_length() - 1


class RunningMeans:
    """Mean number j is the direction of the sum of the first 2**j rows, or zero if they cancel.

    A mean never changes once made, so a code that names it decodes the same for ever.
    """

    def __init__(self, dim: int) -> None:
        self.directions: Doubles = np.empty((0, dim))
        self.count = 0
        self._count_array = np.array(0, np.int64)
        self._sum: Doubles = np.zeros(dim)

    @classmethod
    def from_arrays(cls, arrays: StoredArrays, dim: int) -> Self:
        means = cls(dim)
        means.count = checked_integer("count", stored_integer(arrays, "count"), 0, SETTLED_COUNT)
        means.directions = stored_array(arrays, "means", (means.count.bit_length(), dim)).astype(np.float64)
        means._sum = stored_array(arrays, "sum", (dim,)).astype(np.float64)
        return means

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        """The arrays are shared and never written to: one that changes is replaced."""
        if self._count_array != self.count:
            self._count_array = np.array(self.count, np.int64)
        return {"means": self.directions, "sum": self._sum, "count": self._count_array}

    def observe(self, units: Doubles) -> Positions:
        """Count these rows in, and return for each the newest mean there was once it had arrived."""
        numbers = np.full(len(units), LAST_MEAN, np.int64)
        # Row by row, so that rounding does not depend on how the rows were batched.
        for row, unit in enumerate(units[: SETTLED_COUNT - self.count]):
            self._sum = self._sum + unit
            self.count += 1
            if self.count.bit_count() == 1:
                self.directions = np.vstack([self.directions, split_size(self._sum[None])[0]])
            numbers[row] = len(self.directions) - 1
        return numbers
