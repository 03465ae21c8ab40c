"""Indices of 1 to 8 bits, packed lowest bit first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._core.codes.arrays import Bytes, Singles

# How many indices one table lookup resolves, by bits: a divisor of 8 that keeps the table in a core's cache.
_GROUP_SIZES = {1: 8, 2: 4, 3: 4, 4: 2, 5: 2, 6: 2, 7: 2, 8: 1}


def pack(indices: Bytes, bits: int) -> Bytes:
    rows, dim = indices.shape
    stream = np.empty((rows, dim, bits), np.uint8)
    for bit in range(bits):
        stream[:, :, bit] = (indices >> bit) & 1
    return np.packbits(stream.reshape(rows, dim * bits), axis=1, bitorder="little")


class Unpacker:
    """Turns packed indices straight into the values they stand for, several to a lookup."""

    def __init__(self, values: Singles, dim: int, bits: int) -> None:
        self._dim = dim
        self._bits = bits
        group_size = _GROUP_SIZES[bits]
        self._group_bits = group_size * bits
        groups = np.arange(1 << self._group_bits)[:, None]
        self._table = values[(groups >> (np.arange(group_size) * bits)) & ((1 << bits) - 1)]

    def __call__(self, packed: Bytes) -> Singles:
        # No group is out of range; "wrap" only skips numpy's slower check.
        values: Singles = self._table.take(self._groups(packed), axis=0, mode="wrap")
        return values.reshape(len(packed), -1)[:, : self._dim]

    def _groups(self, packed: Bytes) -> NDArray[Any]:
        if self._group_bits == 8:
            return packed
        # Eight indices fill exactly `bits` bytes, so the same offsets and shifts serve every eight.
        rows, octets = len(packed), -(-self._dim // 8)
        padded = np.zeros((rows, octets * self._bits + 3), np.uint8)
        padded[:, : packed.shape[1]] = packed
        first_bits = range(0, 8 * self._bits, self._group_bits)
        groups = np.empty((rows, octets, len(first_bits)), np.uint32)
        for column, first_bit in enumerate(first_bits):
            windows = np.ndarray((rows, octets), "<u4", padded, first_bit // 8, (padded.shape[1], self._bits))
            np.right_shift(windows, first_bit % 8, out=groups[:, :, column])
        groups &= (1 << self._group_bits) - 1
        return groups
