"""Which rows make each group.

A group is known by the id of its first row, which every row stores. The rows of a key that arrive in one call make
groups of their own if they fill them exactly. Any other row joins the oldest unfinished group of its key.
"""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows
from replaydb._kernel.index import GROUP, Index, IndexColumn
from replaydb._kernel.rows.rowset import RowSet, Watcher

KEY = IndexColumn(np.int64)
_FIRST = IndexColumn(np.int64)  # the arrival number of the first row of its group
_IS_HEAD = IndexColumn(np.bool_)  # it is the first row of a complete group


def keys_of(field: str, rows: Rows) -> Array:
    """A number's own bits, or 64 bits of any other value's digest."""
    values: Array = rows.stored((field,)) if len(rows) else np.zeros(0)
    if values.ndim == 1 and values.dtype != object:
        return values.view(f"i{values.itemsize}")
    given = values if values.dtype == object else (value.tobytes() for value in values)
    return np.frombuffer(b"".join(hashlib.blake2b(data, digest_size=8).digest() for data in given), np.int64)


def whole_groups(keys: Array, ids: Array, calls: Sequence[int], size: int) -> Array:
    """The group of each row whose call brought it whole, and 0 for the others."""
    groups = np.zeros(len(ids), np.int64)
    if max(calls) >= size:
        call = np.repeat(np.arange(len(calls)), calls)
        order = np.lexsort((keys, call))
        keys, call = keys[order], call[order]
        edges = np.flatnonzero(np.r_[True, (keys[1:] != keys[:-1]) | (call[1:] != call[:-1]), True])
        counts = np.diff(edges)
        whole = order[np.repeat(counts % size == 0, counts)].reshape(-1, size)
        groups[whole] = ids[whole[:, :1]]
    return groups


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
        self._unfinished: dict[int, dict[int, list[int]]] = {}  # arrival numbers, by key and then group, oldest first
        self._scattered: dict[int, Array] = {}  # arrival numbers, by the first of them
        for column in (_FIRST, _IS_HEAD):
            rows.index.add_column(column)
        self.added(slice(0, rows.index.end))
        rows.watchers.append(self)

    @property
    def is_head(self) -> Array:
        return self._index[_IS_HEAD]

    def placed(self, keys: Array, ids: Array, whole: Array) -> Array:
        """The groups of rows that are about to be added, of which some have theirs already."""
        groups, loose = whole.copy(), np.flatnonzero(whole == 0)
        vacancies: dict[int, list[int]] = {}  # by key, a group for each row that it lacks, the next one last
        for at, key, row_id in zip(loose.tolist(), keys[loose].tolist(), ids[loose].tolist(), strict=True):
            if key not in vacancies:
                waiting = reversed(self._unfinished.get(key, {}).items())
                vacancies[key] = [group for group, seqs in waiting for _ in range(self.size - len(seqs))]
            vacancies[key] = vacancies[key] or [row_id] * self.size
            groups[at] = vacancies[key].pop()
        return groups

    def added(self, span: slice) -> None:
        groups = self._index[GROUP][span]
        edges = (span.start + 1 + np.flatnonzero(groups[1:] != groups[:-1])).tolist()
        for start, stop in pairwise([span.start, *edges, span.stop] if len(groups) else []):
            self._join(start, stop)

    def _join(self, start: int, stop: int) -> None:
        """These rows are of one group."""
        index = self._index
        seqs = self._unfinished.setdefault(index[KEY].item(start), {}).setdefault(index[GROUP].item(start), [])
        seqs += index.seq[start:stop].tolist()
        index[_FIRST][start:stop] = seqs[0]
        if len(seqs) == self.size:
            self._forget_unfinished(start)
            head = start if stop - start == self.size else index.first_from(seqs[0])
            index[_IS_HEAD][head] = True
            if stop - head != self.size:
                self._scattered[seqs[0]] = np.array(seqs)

    def _forget_unfinished(self, position: int) -> None:
        groups = self._unfinished[key := self._index[KEY].item(position)]
        del groups[self._index[GROUP].item(position)]
        if not groups:
            del self._unfinished[key]

    def removing(self, positions: Array) -> None:
        index = self._index
        for head in positions[index[_FIRST][positions] == index.seq[positions]].tolist():
            if index[_IS_HEAD].item(head):
                index[_IS_HEAD][head] = False
                self._scattered.pop(index.seq.item(head), None)
            else:
                self._forget_unfinished(head)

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
        return sum(len(seqs) for groups in self._unfinished.values() for seqs in groups.values())

    def around(self, positions: Array) -> Iterator[Array]:
        """The whole group of each of these rows, complete or not, each once and in the order given."""
        index = self._index
        for head in dict.fromkeys(self.heads_of(positions).tolist()):
            if index[_IS_HEAD].item(head):
                yield self.of(np.array([head]))[0]
            else:
                yield index.find_seqs(np.array(self._unfinished[index[KEY].item(head)][index[GROUP].item(head)]))
