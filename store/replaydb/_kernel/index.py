"""What the engine knows of every live row without reading the file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.structures.idmap import IdMap
from replaydb._core.structures.live_order import LiveOrder

UNCACHED = -1
_NARROW_MAX = 2**31 - 1
_CORE = ("seq", "id", "tick", "slot", "alive")


@dataclass(frozen=True, eq=False)
class IndexColumn:
    """The key of an optional column: `index.add_column(key)` makes it, and `index[key]` is its array.

    The file that fills a column declares its key. A new row's value is zero until then. The array is replaced
    when the index grows or is compacted, so it must not be kept across an append or a release of the lock.
    """

    dtype: type[np.generic]


VARIABLE_BYTES = IndexColumn(np.int32)  # of a row's text and other values that only some rows are charged for
PRIORITY = IndexColumn(np.float64)  # there once any priority has been set
GROUP = IndexColumn(np.int64)  # the id of its group's first row, negated if the group was given as one; or 0 for none
MERIT = IndexColumn(np.int64)  # the score as a key that sorts best first: see score_keys.py


class Index:
    """Columns aligned by position, in order of arrival. Dead rows stay until `compact` renumbers.

    The counters are 32 bits wide until one outgrows that, so a row costs 17 bytes and its optional columns.
    """

    def __init__(self, on_resize: Callable[[], None]) -> None:
        self.seq: Array = np.zeros(0, np.int32)
        self.id: Array = np.zeros(0, np.int32)
        self.tick: Array = np.zeros(0, np.int32)
        self.slot: Array = np.zeros(0, np.int32)  # where the cache holds the row
        self.alive: Array = np.zeros(0, bool)
        self.end = 0
        self.count = 0
        self._optional: dict[IndexColumn, Array] = {}
        self._on_resize = on_resize
        self._order = LiveOrder()
        self._ids = IdMap()

    @property
    def capacity(self) -> int:
        return len(self.alive)

    @property
    def nbytes(self) -> int:
        return (
            sum(column.nbytes for column in (*(getattr(self, name) for name in _CORE), *self._optional.values()))
            + self._ids.nbytes
        )

    @property
    def sparse(self) -> bool:
        return self.end - self.count > max(1024, self.count // 8)

    def __getitem__(self, key: IndexColumn) -> Array:
        return self._optional[key]

    def __contains__(self, key: IndexColumn) -> bool:
        return key in self._optional

    def add_column(self, key: IndexColumn, shape: tuple[int, ...] = ()) -> Array:
        self._optional[key] = np.zeros((self.capacity, *shape), key.dtype)
        self._on_resize()
        return self._optional[key]

    def drop_column(self, key: IndexColumn) -> None:
        del self._optional[key]
        self._on_resize()

    def allow(self, name: str, value: int) -> None:
        """Make sure that the counter column can hold this value."""
        if value > _NARROW_MAX and getattr(self, name).dtype != np.int64:
            setattr(self, name, getattr(self, name).astype(np.int64))

    def append(self, seqs: Array, ids: Array, ticks: Array | int) -> slice:
        """The caller has allowed the values."""
        span = slice(self.end, self.end + len(ids))
        if span.stop > self.capacity:
            self._rebuild(slice(0, self.end), span.stop + span.stop // 4 + 16)
        self.seq[span] = seqs
        self.id[span] = ids
        self.tick[span] = ticks
        self.slot[span] = UNCACHED
        self.alive[span] = True
        self.end = span.stop
        self.count += len(ids)
        return span

    def remove(self, positions: Array) -> None:
        self.alive[positions] = False
        self.count -= len(positions)
        self._order.remove(positions)

    def compact(self) -> None:
        self._rebuild(self.alive[: self.end].copy(), self.count + self.count // 4 + 2048)
        self.end = self.count
        self._order, self._ids = LiveOrder(), IdMap()

    def sort(self) -> None:
        """After loading, which gives no promise of order."""
        seqs = self.seq[: self.end]
        if (seqs[1:] < seqs[:-1]).any():
            self._rebuild(seqs.argsort(kind="stable"), self.capacity)

    def _rebuild(self, keep: Any, capacity: int) -> None:
        def moved(column: Array) -> Array:
            kept = column[: self.end][keep]
            fresh = np.zeros((capacity, *column.shape[1:]), column.dtype)
            fresh[: len(kept)] = kept
            return fresh

        for name in _CORE:
            setattr(self, name, moved(getattr(self, name)))
        for key, column in self._optional.items():
            self._optional[key] = moved(column)
        self._on_resize()

    def live(self) -> Array:
        return np.flatnonzero(self.alive[: self.end])

    def nth(self, ranks: Array) -> Array:
        """The positions of the live rows with these places in the order of arrival."""
        return self._order.select(ranks)

    def any_live(self, count: int, rng: np.random.Generator) -> Array:
        """Uniform draws by rejection. That is quicker than `nth`, but depends on where the dead rows lie."""
        if 4 * self.count >= 3 * self.end:
            spare = 0 if self.count == self.end else count // 16 + 8
            positions = (rng.random(count * self.end // self.count + spare) * self.end).astype(np.int64)
            if len(positions := positions[self.alive.take(positions)][:count] if spare else positions) == count:
                return positions
        return self.nth(rng.integers(self.count, size=count))

    def find_ids(self, ids: Array) -> Array:
        """Each id's position, or -1."""
        before = self._ids.nbytes
        positions = self._ids.find(ids, self.id[: self.end], self.alive[: self.end])
        if self._ids.nbytes != before:
            self._on_resize()
        return positions

    def first_from(self, seq: int) -> int:
        """The first position, live or dead, whose arrival number is at least this. It may be `end`."""
        guess = self.end - 1 - (self.seq.item(self.end - 1) - seq) if self.end else -1  # the latest have no gaps
        if 0 <= guess < self.end and self.seq.item(guess) == seq:
            return guess
        if guess >= self.end:
            return self.end
        return int(self.seq[: self.end].searchsorted(self.seq.dtype.type(seq)))

    def find_seqs(self, seqs: Array) -> Array:
        """Each arrival number's position, or -1."""
        if not self.end:
            return np.full(len(seqs), -1)
        held = self.seq[: self.end]
        if held[-1] - held[0] + 1 == self.end:
            positions = seqs.astype(np.int64) - held[0]
        else:
            positions = held.searchsorted(seqs.astype(held.dtype))  # with unlike dtypes numpy would copy `held`
        positions = np.minimum(np.maximum(positions, 0), self.end - 1)
        return np.where((held[positions] == seqs) & self.alive[positions], positions, -1)
