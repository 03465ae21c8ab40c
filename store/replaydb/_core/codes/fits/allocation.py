"""Sharing a code's bits among coordinates, so that no index straddles two bytes."""

import heapq

import numpy as np

from replaydb._core.codes.arrays import Doubles, Positions
from replaydb._core.codes.fits.normal import SQUARED_ERRORS

_GAINS = -np.diff(SQUARED_ERRORS)

# The power 1 would make decoded vectors closest, and 2 the products with queries that are like the rows.
# Between them is the best recall, since a query is most like the very rows that it should find.
_VARIANCE_POWER = 1.5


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
