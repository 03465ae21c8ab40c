"""The memory limit that all collections share."""

from typing import Protocol

_SMALLEST_SHARE = 8 * 2**20  # caches get this much even when the indexes alone fill the limit


class Shrinkable(Protocol):
    nbytes: int

    def shrink(self, nbytes: int) -> None: ...


class Memory:
    """Indexes and ledgers take what they need of the limit. Caches share the rest, the largest giving way."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.cached = 0
        self.caches: set[Shrinkable] = set()
        self._needs: dict[object, int] = {}
        self._needed = 0

    @property
    def free(self) -> int:
        return max(self.limit - self._needed, _SMALLEST_SHARE) - self.cached

    def need(self, holder: object, nbytes: int) -> None:
        self._needed += nbytes - self._needs.pop(holder, 0)
        if nbytes:
            self._needs[holder] = nbytes

    def grant(self, cache: Shrinkable, wanted: int) -> int:
        """How much of `wanted` the cache may add, after taking from a larger one."""
        if self.free < wanted:
            largest = max(self.caches, key=lambda other: other.nbytes)
            if largest.nbytes > 2 * (cache.nbytes + wanted):
                largest.shrink(wanted - self.free)
        return max(0, min(wanted, self.free))

    def settle(self) -> None:
        while self.free < 0:
            max(self.caches, key=lambda cache: cache.nbytes).shrink(-self.free)
