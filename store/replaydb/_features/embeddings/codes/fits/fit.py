"""One fit: a centre, principal axes, and a number of bits for each axis."""

import heapq
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._core.embedding import MAX_DIM
from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.arrays import (
    Bytes,
    Doubles,
    Positions,
    Singles,
    StoredArrays,
    row_chunks,
    row_products,
    stored_array,
)
from replaydb._features.embeddings.codes.codebook import lloyd_max_codebook
from replaydb._features.embeddings.codes.fits.axes import PrincipalAxes
from replaydb._features.embeddings.codes.rotation import Rotation

CODEBOOK_SIZE = 511  # the codebooks for 0 to 8 bits, end to end
SQUARED_ERRORS = np.array([1, 0.3634, 0.1175, 0.03455, 0.009501, 0.002505, 0.000644, 0.000164, 0.000041])  # by bits

_GRID_POINTS = 4096
_GRID_REACH = 5.0  # beyond the last centroid
_GRID_STEP = 2 * _GRID_REACH / _GRID_POINTS

# Stored stretches were worked out with these, which makes them part of the format.
_CENTRE_GIVE = 0.002
_GIVE_BY_BITS = _CENTRE_GIVE + np.append(0, SQUARED_ERRORS[1:] / (1 - SQUARED_ERRORS[1:]))
_LEAST_OVERLAP = 1e-6
_FEW_QUERIES = 4  # for more, stretching the rows costs less than a second product for each
_GAINS = -np.diff(SQUARED_ERRORS)

# The power 1 would make decoded vectors closest, and 2 the products with queries that are like the rows.
# Between them is the best recall, since a query is most like the very rows that it should find.
_VARIANCE_POWER = 1.5


@cache
def normal_codebook() -> Singles:
    """A coordinate of a very long unit vector is as good as normal."""
    centroids: Doubles = np.concatenate([lloyd_max_codebook(MAX_DIM, bits) for bits in range(9)]) * np.sqrt(MAX_DIM)
    return centroids.astype(np.float32)


class Grid:
    """Finds nearest centroids in a table over a fine grid, which is many times faster than a binary search."""

    def __init__(self, codebook: Singles, bits: Positions) -> None:
        """`bits` is for each column of the rows to be rounded."""
        middles = (np.arange(_GRID_POINTS) + 0.5) * _GRID_STEP - _GRID_REACH
        books = [codebook[2**width - 1 : 2 ** (width + 1) - 1] for width in range(9)]
        nearest = [((book[:-1] + book[1:]) / 2).searchsorted(middles) for book in books]
        self._indices: Bytes = np.concatenate(nearest).astype(np.uint8)
        self._starts = bits * _GRID_POINTS

    def round(self, rows: Singles) -> Bytes:
        points = (rows / _GRID_STEP + _GRID_POINTS / 2).clip(0, _GRID_POINTS - 1)
        return self._indices.take(points.astype(np.intp) + self._starts)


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


class Encoded(NamedTuple):
    packed: Bytes
    misses: Doubles  # each row's distance from its decoded vector
    stretches: Doubles
    strangeness: Singles  # the mean squared coordinate in deviations, which is about 1 for rows like the sample


class Fit:
    """Codes rotated residuals, in as many bytes as `DirectionQuantizer` does. It never changes once made.

    Along each axis, a row's distance from the centre is divided by that axis's standard deviation and rounded
    to a codebook for the normal distribution.

    Centroids run short, the more so the fewer bits they have. Search therefore uses an estimate in which each
    coordinate is multiplied by `1 + stretch * give`. The give is fixed by the axis's bits. The stretch is the row's
    own, and makes the row's product with its estimate 1. One scale for all axes would do that too, but would pass
    the noise of the coarse axes on to the fine ones, which carry most of a product.
    """

    def __init__(
        self,
        centre: Singles,
        axes: PrincipalAxes,
        deviations: Singles,
        bits: Positions,
        offsets: Positions,
        codebook: Singles,
    ) -> None:
        self._centre, self._axes, self._deviations, self._codebook = centre, axes, deviations, codebook
        self.arrays: dict[str, NDArray[Any]] = {
            "centre": centre,
            **axes.to_arrays(),
            "deviations": deviations,
            "bits": bits.astype(np.uint8),
            "offsets": offsets.astype(np.int32),
            "codebook": codebook,
        }
        self._turned_centre = axes.apply(centre[None])[0]
        self._unrotated: Singles | None = None
        self._layout, self._grid = ByteLayout(bits, offsets, codebook), Grid(codebook, bits)
        self._coded_deviations = deviations * (bits > 0)
        self._codebook_starts = 2**bits - 1
        self._gives = _GIVE_BY_BITS[bits].astype(np.float32)
        self._place_gives = self._gives[self._layout.coordinates]

    @classmethod
    def along(cls, centre: Doubles, axes: PrincipalAxes, variances: Doubles, packed_bytes: int) -> Self:
        bits, offsets = allocate(variances, packed_bytes)
        deviations = np.sqrt(variances).astype(np.float32)
        return cls(centre.astype(np.float32), axes, deviations, bits, offsets, normal_codebook())

    @classmethod
    def from_arrays(cls, arrays: StoredArrays, dim: int, packed_bytes: int) -> Self:
        centre, deviations = (stored_array(arrays, key, (dim,)).astype(np.float32) for key in ("centre", "deviations"))
        bits, offsets = (stored_array(arrays, key, (dim,)).astype(np.int64) for key in ("bits", "offsets"))
        codebook = stored_array(arrays, "codebook", (CODEBOOK_SIZE,)).astype(np.float32)
        if (deviations <= 0).any() or not fills_whole_bytes(bits, offsets, packed_bytes):
            raise InvalidInput(f"a stored fit must have positive deviations, and bits that fill {packed_bytes} bytes")
        return cls(centre, PrincipalAxes.from_arrays(arrays, dim), deviations, bits, offsets, codebook)

    @property
    def memory_bytes(self) -> int:
        return 3 * sum(array.nbytes for array in self.arrays.values())  # the axes are held in other forms too

    def encode(self, rotated: Doubles) -> Encoded:
        coordinates = self._axes.apply(rotated - self._centre)
        standardized = coordinates / self._deviations
        indices = self._grid.round(standardized)
        values = self._codebook.take(indices + self._codebook_starts) * self._deviations
        errors, rows = (coordinates - values).astype(np.float64), coordinates + self._turned_centre
        slack = values * self._gives + _CENTRE_GIVE * self._turned_centre
        stretches = np.vecdot(rows, errors) / np.maximum(np.vecdot(rows, slack), _LEAST_OVERLAP)
        packed, misses = self._layout.pack(indices), np.sqrt(np.vecdot(errors, errors))
        return Encoded(packed, misses, stretches, np.vecdot(standardized, standardized) / len(self._centre))

    def estimates(self, packed: Bytes, stretches: Doubles) -> Singles:
        """Return what stands for each row in products with rotated queries."""
        column = stretches.astype(np.float32)[:, None]
        stretched = self._coordinates(packed) * (1 + column * self._gives)
        estimates = self._axes.undo(stretched)
        estimates += (1 + column * _CENTRE_GIVE) * self._centre
        return estimates

    def decode(self, packed: Bytes, rotation: Rotation) -> Singles | Doubles:
        """Return the residuals of least squared error, with the collection's one rotation undone."""
        if self._axes.count < len(self._centre):
            return rotation.undo(np.add(self._axes.undo(self._coordinates(packed)), self._centre, dtype=np.float64))
        if self._unrotated is None:  # two dense matrices make one
            both = np.vstack([self._axes.undo(np.eye(len(self._centre), dtype=np.float32)), self._centre])
            self._unrotated = rotation.undo(both.astype(np.float64)).astype(np.float32)
        unrotated: Singles = row_products(self._coordinates(packed), self._unrotated[:-1]) + self._unrotated[-1]
        return unrotated

    def products(self, rotated_queries: Singles, packed: Bytes, stretches: Doubles) -> Singles:
        """Return `rotated_queries @ estimates(...).T`, without decoding. Equal codes get equal products."""
        weights = (self._axes.apply(rotated_queries) * self._deviations).take(self._layout.coordinates, axis=1)[:, None]
        row_stretches = stretches.astype(np.float32)
        products: Singles = np.vecdot(rotated_queries, self._centre)[:, None] * (1 + _CENTRE_GIVE * row_stretches)
        # A matrix product may round a row differently by its position, and so split ties.
        for chunk in row_chunks(len(packed), len(self._place_gives)):
            centroids, stretch = self._layout.unpack(packed[chunk]), row_stretches[chunk]
            if len(weights) > _FEW_QUERIES:
                centroids *= 1 + stretch[:, None] * self._place_gives
            else:
                products[:, chunk] += stretch * np.vecdot(weights * self._place_gives, centroids)
            products[:, chunk] += np.vecdot(weights, centroids)
        return products

    def _coordinates(self, packed: Bytes) -> Singles:
        coordinates = self._layout.unpack(packed).take(self._layout.places, axis=1)
        coordinates *= self._coded_deviations
        return coordinates


def allocate(variances: Doubles, code_bytes: int) -> tuple[Positions, Positions]:
    """Return each coordinate's number of bits, from 0 to 8, and the place of its first bit in the code.

    Variances are positive, and there are no fewer of them than bytes.
    """
    weights = variances**_VARIANCE_POWER
    bits, offsets = np.zeros((2, len(weights)), np.int64)
    for byte, members in enumerate(_balanced_groups(_share(weights, 8 * code_bytes), code_bytes)):
        shares = _share(weights[members], 8)  # a group may have wished for a little more or less than a byte
        bits[members] = shares
        offsets[members] = np.where(shares > 0, 8 * byte + shares.cumsum() - shares, 0)
    return bits, offsets


def _share(weights: Doubles, bits: int) -> Positions:
    """Give each bit in turn to the coordinate whose weighted error it cuts most."""
    steps = np.argsort(-np.outer(weights, _GAINS), axis=None, kind="stable")[:bits]
    return np.bincount(steps // len(_GAINS), minlength=len(weights))


def _balanced_groups(wishes: Positions, count: int) -> list[list[int]]:
    """Deal the coordinates that wish for bits, greediest first, each to the group that has the least so far."""
    groups: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, group) for group in range(count)]
    for coordinate in np.argsort(-wishes, kind="stable")[: np.count_nonzero(wishes)].tolist():
        load, group = loads[0]
        groups[group].append(coordinate)
        heapq.heapreplace(loads, (load + int(wishes[coordinate]), group))
    return groups
