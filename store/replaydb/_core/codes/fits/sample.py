"""The rows from which the next fit will be learnt."""

import zlib
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.codes.arrays import (
    Bytes,
    Doubles,
    Positions,
    StoredArrays,
    checked_integer,
    stored_array,
    stored_integer,
)
from replaydb._errors import InvalidInput

SAMPLE_ROWS = 1024
_BLOCK_ROWS = 8  # a new row changes one block, so a commit of one row writes little
_MOST_HALVINGS = 6
_SERVED_PERIOD = 8


class Sample:
    """Takes every row in its first round, and half as many in each later one, down to 1 in 64.

    Of the rows that a fit serves it takes an eighth of that. A new distribution thus soon fills the sample, while
    the stray rows of an old one are outnumbered, and use up no fit.

    Rows are chosen by a checksum of their code. That needs no counter, so a row that is passed over changes
    nothing that must be stored, and neither batching nor a restart affects the choice.
    """

    def __init__(self) -> None:
        self._round = np.array(0, np.int64)
        self._blocks: list[NDArray[np.float16]] = []
        self._count = 0

    @classmethod
    def from_arrays(cls, arrays: StoredArrays, dim: int) -> Self:
        sample = cls()
        if "round" in arrays:
            sample._round = np.array(checked_integer("round", stored_integer(arrays, "round"), 0, 2**62), np.int64)
        while (name := f"sample_{len(sample._blocks)}") in arrays:
            block = stored_array(arrays, name).astype(np.float16)
            sample._blocks.append(block)
            sample._count += block.size // dim
            if block.shape[1:] != (dim,) or sample._count >= SAMPLE_ROWS:
                raise InvalidInput(f"a stored sample must be fewer than {SAMPLE_ROWS} rows of {dim} numbers")
        return sample

    def to_arrays(self) -> dict[str, NDArray[Any]]:
        blocks: dict[str, NDArray[Any]] = {f"sample_{number}": block for number, block in enumerate(self._blocks)}
        return blocks | ({"round": self._round} if self._round else {})

    @property
    def room(self) -> int:
        return SAMPLE_ROWS - self._count

    @property
    def nbytes(self) -> int:
        return self._count * self._blocks[0][0].nbytes if self._blocks else 0

    def choose(self, packed: Bytes, is_served: NDArray[np.bool_]) -> Positions:
        """Return the positions of the rows that it would take if it had room."""
        periods = np.where(is_served, _SERVED_PERIOD, 1) << min(int(self._round), _MOST_HALVINGS)
        checksums = np.array([zlib.crc32(code.tobytes()) for code in packed])
        return np.flatnonzero(checksums % periods == 0)

    def add(self, rows: Doubles) -> None:
        halves = rows.astype(np.float16)
        if self._blocks and len(self._blocks[-1]) < _BLOCK_ROWS:
            halves = np.vstack([self._blocks.pop(), halves])
        self._blocks += [halves[start : start + _BLOCK_ROWS] for start in range(0, len(halves), _BLOCK_ROWS)]
        self._count += len(rows)

    def end_round(self) -> Doubles:
        """Hand over the rows, in order of arrival, and start again."""
        rows = np.vstack(self._blocks).astype(np.float64)
        self._round, self._blocks, self._count = np.array(self._round + 1), [], 0
        return rows
