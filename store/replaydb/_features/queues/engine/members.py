"""Which rows make each group.

A group is known by the id of its first row, which every row stores. It is stored negated if the group was given as
one, which makes it complete at any size. With `group_by`, the rows of a key that arrive in one call make groups of
their own if they fill them exactly, and any other row joins the oldest unfinished group of its key. Without, such a
row stores 0 and is a group by itself.
"""

import hashlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows
from replaydb._kernel.index import GROUP, Index, IndexColumn
from replaydb._kernel.rows.rowset import RowSet, Watcher

KEY = IndexColumn(np.int64)
_FIRST = IndexColumn(np.int64)  # the arrival number of the first row of its group
_IS_HEAD = IndexColumn(np.bool_)  # it is the first row of a complete group
_SIZE = IndexColumn(np.int32)  # on such a row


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


def starts_of(sizes: Array) -> Array:
    """Where each group begins, when their rows are listed one group after another."""
    starts: Array = sizes.cumsum() - sizes
    return starts


def by_group(fold: np.ufunc, values: Array, sizes: Array) -> Array:
    return fold.reduceat(values, starts_of(sizes)) if len(sizes) else values


class Singles:
    """In a buffer that has no groups, each row is one."""

    def __init__(self, index: Index) -> None:
        self._index = index

    @property
    def is_head(self) -> Array:
        """An index column: which rows are the first of a complete group."""
        return self._index.alive

    def sizes(self, heads: Array) -> Array:
        return np.ones(len(heads), np.int64)

    def of(self, heads: Array) -> Array:
        """The positions of these complete groups' rows, one group after another."""
        return heads

    def heads_of(self, positions: Array) -> Array:
        """The first row of each of these live rows' groups, complete or not."""
        return positions

    def wholly_among(self, allowed: Array) -> Array:
        """The heads, in order, of the groups of which these distinct positions have every row."""
        return allowed

    def around(self, positions: Array) -> Array:
        """The whole groups of these rows, complete or not, oldest first and one after another."""
        return np.unique(positions)

    def unfinished_rows(self) -> int:
        return 0


class Members(Singles, Watcher):
    """A group that arrived in one piece lies at neighbouring positions. Only the others need a list of rows."""

    def __init__(self, rows: RowSet, size: int | None) -> None:
        """`size` is that of the groups that are made by key."""
        super().__init__(rows.index)
        self._size = size or 1
        self._unfinished: dict[int, dict[int, list[int]]] = {}  # arrival numbers, by key and then group, oldest first
        self._scattered: dict[int, Array] = {}  # arrival numbers, by the first of them
        for column in (_FIRST, _IS_HEAD, _SIZE):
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
                vacancies[key] = [group for group, seqs in waiting for _ in range(self._size - len(seqs))]
            vacancies[key] = vacancies[key] or [row_id] * self._size
            groups[at] = vacancies[key].pop()
        return groups

    def added(self, span: slice) -> None:
        index = self._index
        groups = index[GROUP][span]
        begins = np.ones(len(groups) + 1, bool)
        begins[1:-1] = (groups[1:] != groups[:-1]) | (groups[1:] == 0)
        edges = span.start + begins.nonzero()[0]
        starts, sizes = edges[:-1], edges[1:] - edges[:-1]
        index[_FIRST][span] = index.seq[starts].repeat(sizes)
        index[_IS_HEAD][starts] = is_whole = index[GROUP][starts] <= 0
        index[_SIZE][starts] = sizes
        for (start, stop), whole in (
            zip(pairwise(edges.tolist()), is_whole.tolist(), strict=True) if KEY in index else ()
        ):
            if not whole:
                self._join(start, stop)

    def _join(self, start: int, stop: int) -> None:
        """These rows are of one group, which is made by key."""
        index = self._index
        seqs = self._unfinished.setdefault(index[KEY].item(start), {}).setdefault(index[GROUP].item(start), [])
        seqs += index.seq[start:stop].tolist()
        index[_FIRST][start:stop] = seqs[0]
        if len(seqs) == self._size:
            self._forget_unfinished(start)
            head = start if stop - start == self._size else index.first_from(seqs[0])
            index[_IS_HEAD][head], index[_SIZE][head] = True, self._size
            if stop - head != self._size:
                self._scattered[seqs[0]] = np.array(seqs)

    def _forget_unfinished(self, position: int) -> None:
        groups = self._unfinished[key := self._index[KEY].item(position)]
        del groups[self._index[GROUP].item(position)]
        if not groups:
            del self._unfinished[key]

    def removing(self, positions: Array) -> None:
        index = self._index
        heads = positions[index[_FIRST][positions] == index.seq[positions]]
        for head in heads[~index[_IS_HEAD][heads]].tolist():
            self._forget_unfinished(head)
        for first in index.seq[heads].tolist() if self._scattered else ():
            self._scattered.pop(first, None)
        index[_IS_HEAD][heads] = False

    def sizes(self, heads: Array) -> Array:
        return self._index[_SIZE][heads].astype(np.int64)

    def of(self, heads: Array) -> Array:
        starts = starts_of(sizes := self.sizes(heads))
        members: Array = (heads - starts).repeat(sizes)
        members += np.arange(len(members))
        for number, first in enumerate(self._index.seq[heads].tolist() if self._scattered else ()):
            if (seqs := self._scattered.get(first)) is not None:
                members[starts[number] : starts[number] + len(seqs)] = self._index.find_seqs(seqs)
        return members

    def heads_of(self, positions: Array) -> Array:
        return self._index.find_seqs(self._index[_FIRST][positions])

    def wholly_among(self, allowed: Array) -> Array:
        heads, counts = np.unique(self.heads_of(allowed), return_counts=True)
        whole: Array = heads[self.is_head[heads] & (counts == self.sizes(heads))]
        return whole

    def around(self, positions: Array) -> Array:
        return self.listed(np.unique(self.heads_of(positions)))[0]

    def listed(self, heads: Array) -> tuple[Array, Array]:
        """Like `of`, for groups that may be unfinished, and with their sizes."""
        index = self._index
        if index[_IS_HEAD][heads].all():
            return self.of(heads), self.sizes(heads)
        groups = [
            self.of(np.array([head]))
            if index[_IS_HEAD].item(head)
            else index.find_seqs(np.array(self._unfinished[index[KEY].item(head)][index[GROUP].item(head)]))
            for head in heads.tolist()
        ]
        return np.concatenate(groups), np.array([len(group) for group in groups])

    def unfinished_rows(self) -> int:
        return sum(len(seqs) for groups in self._unfinished.values() for seqs in groups.values())

    def groups_of(self, positions: Array) -> Array:
        """What SQL shows as `_group`."""
        stored = self._index[GROUP][positions]
        return np.where(stored == 0, self._index.id[positions], np.abs(stored))
