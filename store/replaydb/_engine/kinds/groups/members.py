"""Which rows make each group.

A row joins the unfinished group of its key, and the group is complete at `group_size` rows. Groups only ever leave
whole, so the rows that are held, taken in order, give the same groups again. Nothing else is stored.
"""

import hashlib
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows
from replaydb._engine.rows.index import Index, IndexColumn
from replaydb._engine.rows.rowset import Derived, RowSet, Watcher

_KEY = IndexColumn(np.int64)
_FIRST = IndexColumn(np.int64)  # the arrival number of the first row of its group
_IS_HEAD = IndexColumn(np.bool_)  # it is the first row of a complete group


def key_column(field: str) -> Derived:
    """A number's own bits, or 64 bits of any other value's digest."""

    def keys(rows: Rows) -> Array:
        values: Array = rows.stored((field,)) if len(rows) else np.zeros(0)
        if values.ndim == 1 and values.dtype != object:
            return values.view(f"i{values.itemsize}")
        given = values if values.dtype == object else (value.tobytes() for value in values)
        return np.frombuffer(b"".join(hashlib.blake2b(data, digest_size=8).digest() for data in given), np.int64)

    return Derived(_KEY, [(field,)], keys)


class Singles:
    """In a buffer with no `group_by`, each row is a group."""

    size = 1

    def __init__(self, index: Index) -> None:
        self._index = index

    @property
    def is_head(self) -> Array:
        """An index column: which rows are the first of a complete group."""
        return self._index.alive

    def of(self, heads: Array) -> Array:
        """The positions of each complete group's rows, shaped (groups, size)."""
        return heads[:, None]

    def heads_of(self, positions: Array) -> Array:
        """The first row of each of these live rows' groups, complete or not."""
        return positions

    def wholly_among(self, allowed: Array) -> Array:
        """The heads, in order, of the groups of which these distinct positions have every row."""
        return allowed

    def unfinished_rows(self) -> int:
        return 0


class Members(Singles, Watcher):
    """A group that arrived in one piece lies at neighbouring positions. Only the others need a list of rows."""

    def __init__(self, rows: RowSet, size: int) -> None:
        super().__init__(rows.index)
        self.size = size
        self._unfinished: dict[int, list[int]] = {}  # arrival numbers, by key
        self._scattered: dict[int, Array] = {}  # arrival numbers, by the first of them
        for column in (_FIRST, _IS_HEAD):
            rows.index.add_column(column)
        self.added(slice(0, rows.index.end))
        rows.watchers.append(self)

    @property
    def is_head(self) -> Array:
        return self._index[_IS_HEAD]

    def added(self, span: slice) -> None:
        keys = self._index[_KEY][span]
        edges = (span.start + 1 + np.flatnonzero(keys[1:] != keys[:-1])).tolist()
        for start, stop in pairwise([span.start, *edges, span.stop]):
            while start < stop:
                start += self._join(start, stop)

    def _join(self, start: int, stop: int) -> int:
        """Put as many of these rows, which share a key, in its unfinished group as fit. Returns how many."""
        index, key = self._index, self._index[_KEY].item(start)
        seqs = self._unfinished.setdefault(key, [])
        count = min(self.size - len(seqs), stop - start)
        seqs += index.seq[start : start + count].tolist()
        index[_FIRST][start : start + count] = seqs[0]
        if len(seqs) == self.size:
            del self._unfinished[key]
            head = start if count == self.size else index.first_from(seqs[0])
            index[_IS_HEAD][head] = True
            if start + count - head != self.size:
                self._scattered[seqs[0]] = np.array(seqs)
        return count

    def removing(self, positions: Array) -> None:
        index = self._index
        for head in positions[index[_FIRST][positions] == index.seq[positions]].tolist():
            if index[_IS_HEAD].item(head):
                index[_IS_HEAD][head] = False
                self._scattered.pop(index.seq.item(head), None)
            else:
                del self._unfinished[index[_KEY].item(head)]

    def of(self, heads: Array) -> Array:
        members = heads[:, None] + np.arange(self.size)
        for number, first in enumerate(self._index.seq[heads].tolist() if self._scattered else ()):
            if (seqs := self._scattered.get(first)) is not None:
                members[number] = self._index.find_seqs(seqs)
        return members

    def heads_of(self, positions: Array) -> Array:
        return self._index.find_seqs(self._index[_FIRST][positions])

    def wholly_among(self, allowed: Array) -> Array:
        return np.flatnonzero(np.bincount(self.heads_of(allowed)) == self.size)

    def unfinished_rows(self) -> int:
        return sum(map(len, self._unfinished.values()))

    def around(self, positions: Array) -> Iterator[Array]:
        """The whole group of each of these rows, complete or not, each once and in the order given."""
        index = self._index
        for head in dict.fromkeys(self.heads_of(positions).tolist()):
            if index[_IS_HEAD].item(head):
                yield self.of(np.array([head]))[0]
            else:
                yield index.find_seqs(np.array(self._unfinished[index[_KEY].item(head)]))
