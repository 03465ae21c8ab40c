"""What a selector picks among: some listed rows, all of them, or those that meet a condition.

Each offers the same questions, and answers them in the quickest way that its form allows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.fields import Path
from replaydb._core.structures.sumtree import SumTree
from replaydb._kernel.index import IndexColumn
from replaydb._kernel.rows.rowset import Watcher
from replaydb._kernel.select.prefix import Prefix, keys_of
from replaydb._kernel.select.priorities import Weights
from replaydb._kernel.selectors import First

if TYPE_CHECKING:
    from replaydb._kernel.collection import LiveCollection


class Candidates:
    """These live positions, which are in order of arrival unless SQL has given them another, with `values`."""

    def __init__(
        self, collection: LiveCollection, positions: Array = NO_POSITIONS, values: Array = NO_POSITIONS
    ) -> None:
        self.collection, self.values = collection, values
        self._index, self._positions = collection.index, positions

    @property
    def size(self) -> int:
        return len(self.listed())

    def listed(self) -> Array:
        """The array is valid until the rows next change."""
        return self._positions

    def nth(self, ranks: Array) -> Array:
        found: Array = self.listed()[ranks]
        return found

    def at_random(self, count: int, rng: np.random.Generator) -> Array:
        """Uniform draws, which may depend on where evicted rows lay."""
        return self.listed().take((rng.random(count) * self.size).astype(np.int64))  # half the cost of `integers`

    def tree(self) -> SumTree | None:
        """The weights by position, if they are kept in a tree."""
        return None

    def weights(self) -> Weights:
        """Of those that are listed."""
        return self.collection.priorities.weights(self.listed())

    def log_weights(self, positions: Array) -> Array:
        return self.collection.priorities.log_weights(positions)

    def first(self, order: First, count: int) -> Array:
        positions, sql_order = self.listed(), self.collection.context.sql_order
        keys, every = keys_of(self._index, order, positions), np.ones(len(positions), bool)
        return positions.take(sql_order.first(keys, every, min(count, len(keys)), later_first=order.reversed))


class Narrowed(Candidates):
    """Those of some `wider` candidates that pass a test. A draw with replacement rejects the others, unlisted."""

    def __init__(self, wider: Candidates, accept: Callable[[Array], Array]) -> None:
        super().__init__(wider.collection)
        self.wider, self.accept = wider, accept

    @cached_property
    def _accepted(self) -> Array:
        positions = self.wider.listed()
        accepted: Array = positions[self.accept(positions)]
        return accepted

    def listed(self) -> Array:
        return self._accepted


class Marked(Candidates):
    """The rows that a column of the index marks. It lasts as long as its collection, and keeps its orders."""

    def __init__(self, collection: LiveCollection, column: Callable[[], Array]) -> None:
        super().__init__(collection)
        self.column = column
        self._prefixes: dict[First, Prefix] = {}

    def listed(self) -> Array:
        return np.flatnonzero(self.column()[: self._index.end])

    def prefix(self, order: First, *, consumed: bool = False) -> Prefix:
        if (prefix := self._prefixes.get(order)) is None:
            rows, sql_order = self.collection.rows, self.collection.context.sql_order
            prefix = self._prefixes[order] = Prefix(rows, sql_order, order, lambda: self.column(), consumed=consumed)
        return prefix

    def first(self, order: First, count: int) -> Array:
        return self.prefix(order).first(min(count, self._index.count))


class AllRows(Marked):
    def __init__(self, collection: LiveCollection) -> None:
        index = collection.index
        super().__init__(collection, lambda: index.alive)

    @property
    def size(self) -> int:
        return self._index.count

    def nth(self, ranks: Array) -> Array:
        return self._index.nth(ranks)

    def at_random(self, count: int, rng: np.random.Generator) -> Array:
        return self._index.any_live(count, rng)

    def tree(self) -> SumTree:
        return self.collection.priorities.tree()


@dataclass(eq=False)
class Test:
    """One that is under way. It answers for the rows that were there when it began, and have not changed since."""

    number: int
    next_seq: int
    changed: list[Array] = field(default_factory=list)  # arrival numbers


class Matches(Marked, Watcher):
    """The rows that meet a condition or are still to be tested, since they are new or have changed."""

    def __init__(self, collection: LiveCollection, fields: set[Path] | None) -> None:
        """`fields` are those whose updates call for a new test; None for all."""
        index = collection.index
        self._open, self._untested, self._in_list = columns = [IndexColumn(np.bool_) for _ in range(3)]
        super().__init__(collection, lambda: index[self._open])
        for column in columns:
            index.add_column(column)
        self._fields, self._size, self.untested = fields, 0, 0
        self._tests: set[Test] = set()
        self._begun = self._answered = 0
        self._weighing = collection.priorities.subset(self.column)
        self._list: Array | None = None
        self._length, self._is_sorted = 0, True
        self.added(slice(0, index.end))
        collection.rows.watchers.append(self)

    def close(self) -> None:
        for watcher in (self, *self._prefixes.values()):
            self.collection.rows.watchers.remove(watcher)
        for column in (self._open, self._untested, self._in_list):
            self._index.drop_column(column)
        self.collection.priorities.drop_subset(self._weighing)

    @property
    def nbytes(self) -> int:
        return self.list_bytes + 3 * self._index.capacity + self._weighing.nbytes

    @property
    def list_bytes(self) -> int:
        """The part of `nbytes` that neither the index nor the tree counts against the memory limit."""
        return 0 if self._list is None else self._list.nbytes

    @property
    def size(self) -> int:
        return self._size

    def tree(self) -> SumTree:
        return self.collection.priorities.tree(self._weighing)

    # The list has each of them once, among some that have left, and is in order unless an older row has come back.

    def listed(self) -> Array:
        if self._list is None or self._length > self._size or not self._is_sorted:
            self._list_anew()
        assert self._list is not None
        return self._list[: self._length]

    def at_random(self, count: int, rng: np.random.Generator) -> Array:
        if self._list is None or 4 * self._length > 5 * self._size:
            self._list_anew()
        assert self._list is not None
        drawn = self._list.take((rng.random(count * self._length // self._size + 16) * self._length).astype(np.int64))
        drawn = drawn[self.column().take(drawn)][:count]
        return drawn if len(drawn) == count else np.concatenate([drawn, self.at_random(count - len(drawn), rng)])

    def _list_anew(self) -> None:
        index = self._index
        if self._list is None or not self._is_sorted:
            found = super().listed()
            index[self._in_list][:] = self.column()
        else:
            stays = self.column().take(before := self._list[: self._length])
            found = before[stays]
            index[self._in_list][before[~stays]] = False
        self._list = np.empty(len(found) + len(found) // 4 + 1024, np.int64)
        self._list[: len(found)], self._length, self._is_sorted = found, len(found), True

    def _add_to_list(self, positions: Array) -> None:
        if self._list is not None and self._length + len(positions) > len(self._list):
            self._list = None
        if self._list is not None:
            self._list[self._length : self._length + len(positions)] = positions
            self._index[self._in_list][positions] = True
            self._length += len(positions)

    # Following the rows

    def renumbered(self) -> None:
        self._list = None

    def added(self, span: slice) -> None:
        self.column()[span] = self._index[self._untested][span] = drawable = self.collection.drawable()[span]
        positions = span.start + drawable.nonzero()[0]
        self._size += len(positions)
        self.untested += len(positions)
        self._add_to_list(positions)

    def removing(self, positions: Array) -> None:
        index = self._index
        self._size -= int(np.count_nonzero(self.column().take(positions)))
        self.untested -= int(np.count_nonzero(index[self._untested].take(positions)))
        self.column()[positions] = index[self._untested][positions] = False

    withdrawn = removing

    def replaced(self, positions: Array) -> None:
        written = self.collection.rows.last_written
        if self._fields is None or written is None or not self._fields.isdisjoint(written):
            self.retest(positions)

    def retest(self, positions: Array) -> None:
        index = self._index
        for test in self._tests:
            test.changed.append(index.seq[positions])
        positions = positions[self.collection.drawable().take(positions)]
        self._size += len(positions) - int(np.count_nonzero(self.column().take(positions)))
        self.untested += len(positions) - int(np.count_nonzero(index[self._untested].take(positions)))
        self.column()[positions] = index[self._untested][positions] = True
        if len(unlisted := positions[~index[self._in_list].take(positions)]):
            self._add_to_list(unlisted)
            self._is_sorted = False
        self._weighing.reweigh(positions)

    # Testing

    def untested_positions(self) -> Array:
        return np.flatnonzero(self._index[self._untested][: self._index.end]) if self.untested else NO_POSITIONS

    def are_untested(self, positions: Array) -> Array:
        return self._index[self._untested].take(positions)

    def tested(self) -> Candidates:
        """Only those that are known to match."""
        if not self.untested:
            return self
        positions = self.listed()
        return Candidates(self.collection, positions[~self.are_untested(positions)])

    @contextmanager
    def testing(self) -> Iterator[Test]:
        self._begun += 1
        self._tests.add(test := Test(self._begun, self.collection.rows.next_seq))
        try:
            yield test
        finally:
            self._tests.remove(test)

    def answer(self, test: Test, seqs: Array, *, of_all: bool) -> None:
        """The test has selected these arrival numbers, of the untested rows or `of_all`."""
        index = self._index
        if of_all and test.number < self._answered:  # a later test has covered the same rows
            return
        self._answered = max(self._answered, test.number)
        stop = index.first_from(test.next_seq)
        start = 0 if of_all or not stop else int(index[self._untested][:stop].argmax())
        covered = (self.collection.drawable() if of_all else index[self._untested])[start:stop].copy()
        met = np.zeros(stop - start, bool)
        for mask, value, some in ((covered, False, np.concatenate([NO_POSITIONS, *test.changed])), (met, True, seqs)):
            if len(some):
                positions = index.find_seqs(some)
                mask[positions[(positions >= start) & (positions < stop)] - start] = value
        is_open, untested = self.column()[start:stop], index[self._untested][start:stop]
        changes = covered & (is_open != met)
        self._size += 2 * int(np.count_nonzero(changes & met)) - int(np.count_nonzero(changes))
        self.untested -= int(np.count_nonzero(covered & untested))
        is_open ^= changes
        untested &= ~covered
        if of_all:
            for follower in (self, *self._prefixes.values()):
                follower.renumbered()
            self._weighing.reset()
        else:
            self._weighing.reweigh(start + np.flatnonzero(changes))
