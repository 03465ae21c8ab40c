"""What search needs from each code, worked out once, kept in memory and never stored."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._features.embeddings.codes.arrays import Bytes, Doubles, Positions, Singles, row_chunks
from replaydb._features.embeddings.codes.codec import Codec
from replaydb._features.embeddings.codes.fits.rounding import estimates

_TERMS = np.dtype(
    [
        ("along", np.float64),  # the unit vector's component along its mean
        ("weight", np.float32),  # turns a product with the residual's values into its part of the cosine
        ("lean", np.float32),  # those values' inner product with the mean, which is all rounding error
        ("mean_number", np.uint8),
    ]
)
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


class Sketch:
    """Room for `capacity` rows, by position. It is out of date once the codec has more than `mean_count` means.

    Attributes:
        norms, terms: What scoring needs beside a row's code.
        sag, across, signs: What a shortlist needs. They describe every row about the newest mean, whichever its
            code names: one less the unit vector's component along it, the length of the rest, and the rest's signs.
    """

    def __init__(self, codec: Codec, capacity: int) -> None:
        self.capacity, self.mean_count = capacity, len(codec.means)
        self.norms: Doubles = np.zeros(capacity)
        self.terms = np.zeros(capacity, _TERMS)
        self.sag: Singles = np.zeros(capacity, np.float32)  # float32 could not tell components near 1 apart
        self.across: Singles = np.zeros(capacity, np.float32)
        self.signs = Signs(codec.dim, capacity)
        self._codec = codec

    @property
    def nbytes(self) -> int:
        return self.norms.nbytes + self.terms.nbytes + self.sag.nbytes + self.across.nbytes + self.signs.nbytes

    def put(self, positions: Positions, codes: Bytes) -> None:
        """Describe `codes[positions]`, at those positions."""
        for chunk in row_chunks(len(positions), self._codec.dim):
            self._put(positions[chunk], codes[positions[chunk]])

    def take(self, positions: Positions, capacity: int) -> "Sketch":
        """Return a sketch that starts with these rows."""
        taken = Sketch(self._codec, capacity)
        for name in ("norms", "terms", "sag", "across"):
            getattr(taken, name)[: len(positions)] = getattr(self, name).take(positions)
        taken.signs, taken.mean_count = self.signs.take(positions, capacity), self.mean_count
        return taken

    def cosines(self, rows: Positions, products: Singles, query_along: Doubles) -> Doubles:
        """Estimate [q, rows] from the queries' products with the rows' values, and their components along each mean."""
        return _cosines(self.terms.take(rows), products, query_along)

    def _put(self, positions: Positions, codes: Bytes) -> None:
        codec, means = self._codec, self._codec.projected_means
        parts = codec.read(codes)
        values, scales = estimates(parts.residuals, codec.directions, codec.fits)
        along, across = np.cos(parts.angles), np.sin(parts.angles)
        terms = np.empty(len(codes), _TERMS)
        terms["along"], terms["mean_number"] = along, parts.mean_numbers
        terms["weight"] = across * scales
        terms["lean"] = np.vecdot(values, means[parts.mean_numbers])

        if len(early := np.flatnonzero(parts.mean_numbers != len(means) - 1)):
            own, newest = terms[early], codec.means[-1:]
            along[early] = _cosines(own, means[-1:] @ values[early].T, newest @ codec.means.T)[0]
            across[early] = np.sqrt(1 - along[early] ** 2)
            on_own_mean = (own["along"] - own["weight"] * own["lean"])[:, None] * means[own["mean_number"]]
            values[early] = on_own_mean + own["weight"][:, None] * values[early] - along[early, None] * means[-1]

        self.norms[positions], self.terms[positions] = parts.rms * np.sqrt(codec.dim), terms
        self.sag[positions], self.across[positions] = 1 - along, across
        self.signs.put(positions, values[:, codec.directions.sign_columns] > 0)


def _cosines(terms: NDArray[np.void], products: Singles | Doubles, query_along: Doubles) -> Doubles:
    along = query_along.take(terms["mean_number"], axis=1)
    # The true residual is at right angles to the mean, so the part of its code that is not is dropped.
    cosines: Doubles = (products - along * terms["lean"]) * terms["weight"] + along * terms["along"]
    return cosines.clip(-1, 1)
