"""One bit for each coordinate of each row, laid out so that a query can read just the coordinates it chooses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._core.codes.arrays import Bytes, Positions, row_chunks

Words = NDArray[np.uint64]

WORD_ROWS = 64
_BLOCK_WORDS = 1 << 18  # 2 MiB of bitmaps are summed at a time


class Signs:
    """A bitmap of all rows for each coordinate, as `numpy.packbits` packs it."""

    def __init__(self, dim: int, capacity: int) -> None:
        self._bitmaps: Bytes = np.zeros((dim, 8 * -(-capacity // WORD_ROWS)), np.uint8)

    @property
    def nbytes(self) -> int:
        return self._bitmaps.nbytes

    def put(self, positions: Positions, is_positive: NDArray[np.bool_]) -> None:
        """Set these rows from bool[rows, dim]."""
        touched, places = np.unique(positions // 8, return_inverse=True)
        bits = np.unpackbits(self._bitmaps[:, touched], axis=1)
        bits[:, 8 * places + positions % 8] = is_positive.T
        self._bitmaps[:, touched] = np.packbits(bits, axis=1)

    def take(self, positions: Positions, capacity: int) -> "Signs":
        taken = Signs(len(self._bitmaps), capacity)
        for chunk in row_chunks(len(self._bitmaps), self._bitmaps.shape[1]):
            bitmaps = np.packbits(np.unpackbits(self._bitmaps[chunk], axis=1).take(positions, axis=1), axis=1)
            taken._bitmaps[chunk, : bitmaps.shape[1]] = bitmaps
        return taken

    def count_flips(self, query: NDArray[np.floating], coordinates: Positions, rows: slice) -> NDArray[Any]:
        """Count, for each row, the coordinates among these where its sign is not the query's.

        `rows` starts at a multiple of WORD_ROWS.
        """
        is_positive = query[coordinates] > 0
        ordered = np.concatenate([coordinates[is_positive], coordinates[~is_positive]])
        words = self._bitmaps.view(np.uint64)[:, rows.start // WORD_ROWS : -(-rows.stop // WORD_ROWS)]
        counts = []
        for block in row_chunks(words.shape[1], len(coordinates), _BLOCK_WORDS):
            flipped = words[ordered, block]
            positives = flipped[: np.count_nonzero(is_positive)]
            np.invert(positives, out=positives)
            counts.append(_numbers(_binary_sum(flipped)))
        return (counts[0] if len(counts) == 1 else np.concatenate(counts))[: rows.stop - rows.start]


def _binary_sum(bitmaps: Words) -> list[Words]:
    """Add bitmaps place by place, overwriting them, and return the sum's binary digits, lowest first.

    This is a tree of carry-save adders: three bitmaps of one weight become one of that weight and one of double.
    """
    digits = []
    while len(bitmaps):
        left, carries = bitmaps, 0  # the carries gather at the start, over bitmaps that are used up
        while third := len(left) // 3:
            a, b, c = left[:third], left[third : 2 * third], left[2 * third : 3 * third]
            b ^= a
            a ^= c
            c ^= b  # the sum's low digit
            a |= b  # whether the three differ, in which case the carry is the opposite of that digit
            np.bitwise_xor(a, c, out=bitmaps[carries : carries + third])
            left, carries = left[2 * third :], carries + third
        if len(left) == 2:
            carry = left[0] & left[1]
            left[1] ^= left[0]
            bitmaps[carries], carries = carry, carries + 1
        digits.append(left[-1])
        bitmaps = bitmaps[:carries]
    return digits


def _numbers(digits: list[Words]) -> NDArray[Any]:
    numbers: NDArray[Any] = np.unpackbits(digits[-1].view(np.uint8)).astype(
        np.uint8 if len(digits) <= 8 else np.uint16, copy=False
    )
    for digit in reversed(digits[:-1]):
        numbers += numbers
        numbers += np.unpackbits(digit.view(np.uint8))
    return numbers
