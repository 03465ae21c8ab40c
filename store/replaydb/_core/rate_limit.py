"""Whether a sampler or a writer may go ahead: predicates over counters, with no waiting."""

from replaydb._core.settings import Settings


class RateLimit:
    """Holds samples near `samples_per_insert` for each row inserted beyond `min_size`.

    A side waits only while it is already more than `tolerance` samples ahead. So a call of any size can
    start, and the two sides are never both waiting.
    """

    def __init__(self, settings: Settings, size: int) -> None:
        self._ratio = settings.samples_per_insert
        self._min_size = settings.min_size
        self._tolerance = settings.tolerance
        self._free_inserts = max(0, settings.min_size - size)
        self._owed = 0.0  # samples that the inserts so far have earned, less those taken

    def holds_sampler(self, size: int) -> str | None:
        """What a sampler must wait for, if anything."""
        if size < self._min_size or (self._ratio and not size):
            return f"{max(self._min_size, 1):,} rows (min_size); there are {size:,}"
        if self._ratio and self._owed < -self._tolerance:
            return f"more inserts: sampling is {-self._owed:,.0f} samples ahead of samples_per_insert"
        return None

    def holds_writer(self, size: int) -> str | None:
        if self._ratio and size >= max(self._min_size, 1) and self._owed > self._tolerance:
            return f"more sampling: it is {self._owed:,.0f} samples behind samples_per_insert"
        return None

    def inserted(self, count: int) -> None:
        free = min(count, self._free_inserts)
        self._free_inserts -= free
        self._owed += (count - free) * (self._ratio or 0)

    def sampled(self, count: int) -> None:
        self._owed -= count if self._ratio else 0
