"""Drawing positions in proportion to their weights."""

import numpy as np

from replaydb._core.arrays import Array, lowest

_BITS = 4
_FANOUT = 1 << _BITS  # a wide tree needs few numpy calls, and calls cost more than arithmetic here
_BLOCK = 1024  # weights whose least is remembered together
_WIDEST_TOP = 512
_ONES = np.ones(_FANOUT)
_SUM_BEFORE = np.tril(np.ones((_FANOUT, _FANOUT)), -1)


class SumTree:
    """Each sum is recomputed from its children, never adjusted, so rounding cannot build up."""

    def __init__(self, weights: Array, capacity: int) -> None:
        self._levels: list[Array] = [np.zeros(-(-max(capacity, 1) // _BLOCK) * _BLOCK)]
        self.weights = self._levels[0]
        self.weights[: len(weights)] = weights
        while len(self._levels[-1]) > _WIDEST_TOP:
            sums = self._levels[-1].reshape(-1, _FANOUT) @ _ONES
            self._levels.append(np.pad(sums, (0, -len(sums) % _FANOUT)))
        self._families = [level.reshape(-1, _FANOUT) for level in self._levels[:-1]]
        self._block_least = np.zeros(len(self.weights) // _BLOCK)
        self._stale_blocks = np.ones(len(self._block_least), bool)
        self._least: float | None = None
        self._least_at = 0

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in self._levels)

    def total(self) -> float:
        return float(np.add.reduce(self._levels[-1]))

    def update(self, positions: Array, weights: Array) -> None:
        """Where a position is repeated, its last weight holds."""
        self.weights[positions] = weights
        self._stale_blocks[positions // _BLOCK] = True
        if self._least is not None:
            if self.weights[self._least_at] != self._least:
                self._least = None
            elif lowest(weights) < self._least:
                self._find_least(positions, self.weights[positions])
        for families, sums in zip(self._families, self._levels[1:], strict=True):
            positions = positions >> _BITS
            sums[positions] = families.take(positions, 0).dot(_ONES)

    def least(self) -> float:
        """The smallest positive weight, or infinity if there is none."""
        if self._least is None:
            blocks = self.weights.reshape(-1, _BLOCK)
            stale = np.flatnonzero(self._stale_blocks)
            for some in np.array_split(stale, len(stale) // 1024 + 1):
                weights = blocks[some]
                self._block_least[some] = np.where(weights > 0, weights, np.inf).min(axis=1)
            self._stale_blocks[:] = False
            block = int(self._block_least.argmin())
            self._find_least(block * _BLOCK + np.arange(_BLOCK), blocks[block])
        return self._least or np.inf

    def _find_least(self, positions: Array, weights: Array) -> None:
        # Of equal weights take the last, which FIFO evicts last.
        last = len(weights) - 1 - int(np.where(weights > 0, weights, np.inf)[::-1].argmin())
        if 0 < weights[last] < (self._least or np.inf):
            self._least, self._least_at = float(weights[last]), int(positions[last])

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Positions drawn with replacement. The total must be positive."""
        top = self._levels[-1]
        before = np.zeros(len(top) + 1)
        top.cumsum(out=before[1:])
        mass = rng.random(count) * before.item(-1)
        order = mass.argsort()  # a binary search is four times as quick for values in order
        mass = mass.take(order)
        nodes: Array = before[1:-1].searchsorted(mass, "right")
        mass -= before.take(nodes)
        draws = np.arange(count)
        for families in reversed(self._families):
            before = _SUM_BEFORE.dot(families.take(nodes, 0, mode="clip").T)  # a row for each child
            child = np.add.reduce((before[1:] <= mass).view(np.uint8), 0, np.uint8).astype(np.int64)
            if families is not self._families[0]:
                mass -= before.take(child * count + draws)
            nodes <<= _BITS
            nodes += child
        nodes[order] = nodes.copy()
        drawn = self.weights.take(nodes, mode="clip")
        if np.count_nonzero(drawn) < count:  # rounding led past the last weighted child
            missed = np.flatnonzero(drawn == 0)
            nodes[missed] = self.draw(len(missed), rng)
        return nodes
