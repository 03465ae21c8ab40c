"""Indices of unequal widths, packed so that none straddles two bytes."""

import numpy as np

from replaydb._core.codes.arrays import Bytes, Positions, Singles


class ByteLayout:
    """Unpacking takes one lookup a byte, which gives the centroids of all the coordinates in it.

    The result has the same number of *places* for every byte. A byte with fewer coordinates has zeros in the rest.

    Attributes:
        coordinates: The coordinate of each place. A spare place repeats one of its byte's.
        places: The place of each coordinate. It is arbitrary for a coordinate with no bits.
    """

    def __init__(self, bits: Positions, offsets: Positions, codebook: Singles) -> None:
        """`offsets` gives each index's first bit. `codebook` holds the centroids for 0 to 8 bits, end to end."""
        groups = [np.flatnonzero((offsets // 8 == byte) & (bits > 0)) for byte in range(bits.sum() // 8)]
        width = 1 << (max(map(len, groups)) - 1).bit_length()  # numpy copies such pieces fastest
        self._members = np.array([np.resize(group, width) for group in groups])  # [byte, place]
        self._shifts = (offsets % 8).astype(np.uint8)
        is_used = np.arange(width) < np.array([len(group) for group in groups])[:, None]
        self.coordinates: Positions = self._members.reshape(-1)
        self.places: Positions = np.zeros(len(bits), np.int64)
        self.places[self._members[is_used]] = np.flatnonzero(is_used)

        # Bytes that are divided alike share a table, so all the tables fit in a core's cache.
        divisions = np.dstack([bits[self._members] * is_used, self._shifts[self._members] * is_used])
        distinct, numbers = np.unique(divisions, axis=0, return_inverse=True)
        masks, shifts = 2 ** distinct[:, None, :, 0] - 1, distinct[:, None, :, 1]
        indices = (np.arange(256)[:, None] >> shifts) & masks
        self._table = codebook.take(masks + indices).reshape(-1, width)  # a codebook starts at its own mask
        self._table_starts = (256 * numbers.reshape(-1)).astype(np.min_scalar_type(len(self._table)))

    def pack(self, indices: Bytes) -> Bytes:
        packed: Bytes = np.bitwise_or.reduce((indices << self._shifts).take(self._members.T, axis=1), axis=1)
        return packed

    def unpack(self, packed: Bytes) -> Singles:
        """Return the centroids as float32[rows, places]."""
        # No entry is out of range; "wrap" only skips numpy's slower check.
        centroids: Singles = self._table.take(packed + self._table_starts, axis=0, mode="wrap")
        return centroids.reshape(len(packed), -1)


def fills_whole_bytes(bits: Positions, offsets: Positions, packed_bytes: int) -> bool:
    if bits.min() < 0 or offsets.min() < 0 or offsets.max() >= 8 * packed_bytes or (offsets % 8 + bits).max() > 8:
        return False
    return bool((np.bincount(offsets // 8, bits, packed_bytes) == 8).all())
