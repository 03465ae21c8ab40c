"""Which groups of one buffer can be leased, oldest first. A buffer has none of this until its first `take`."""

from collections.abc import Iterator, Sequence

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._features.queues.engine.collection import members_of
from replaydb._features.queues.engine.members import by_group
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.index import UNCACHED, IndexColumn
from replaydb._kernel.lock import in_one_hold
from replaydb._kernel.rows.rowset import Watcher

_FREE = IndexColumn(np.bool_)  # live, and not leased
_LACKS = IndexColumn(np.int16)  # on a group's first row: the code of a required field that the group lacks, or 0

_FIRST_BLOCK = 2**8


class Leasable(Watcher):
    """A group is read to see whether it has the required fields only when its turn comes, and again once it is updated.

    So a backlog of groups that wait for their scores costs a scan of a few bytes a row.
    """

    def __init__(self, collection: LiveCollection) -> None:
        self.collection, self._rows, self._index = collection, collection.rows, collection.index
        self.members = members_of(collection)
        self.passed_over = 0  # the free groups that failed the filter of the last take, if it found too few
        self._codes: dict[tuple[Path, ...], int] = {}
        for column in (_FREE, _LACKS):
            self._index.add_column(column)
        self._index[_FREE][:] = self._index.alive
        collection.victims.column = lambda: self._index[_FREE]  # leased rows are evicted last
        self._rows.watchers.append(self)

    def added(self, span: slice) -> None:
        self._index[_FREE][span] = True

    def removing(self, positions: Array) -> None:
        self._index[_FREE][positions] = False

    def replaced(self, positions: Array) -> None:
        self._index[_LACKS][self.members.heads_of(positions)] = 0

    def held(self, ids: Array) -> Array:
        positions = self._index.find_ids(ids)
        return positions[positions >= 0]

    def withhold(self, positions: Array) -> None:
        self._index[_FREE][positions] = False

    def give_back(self, positions: Array) -> None:
        if len(positions):
            self._index[_FREE][positions] = True
            self.collection.victims.offer(positions)

    def unleased(self, positions: Array) -> Array:
        free: Array = positions[self._index[_FREE][positions]]
        return free

    async def fetch(self, positions: Array) -> Rows:
        """If the file must be read, the rows that are likely to be taken next come too, for little more."""
        index, rows, ahead = self._index, self._rows, NO_POSITIONS
        if (index.slot[positions] == UNCACHED).any():
            fitting = self.collection.context.memory.limit // 8 * len(rows) // rows.nbytes
            start = int(positions.max()) + 1
            stop = min(start + max(min(rows.chunk_rows(), fitting) - len(positions), 0), index.end)
            ahead = start + np.flatnonzero(index[_FREE][start:stop] & (index.slot[start:stop] == UNCACHED))
        return (await rows.fetch(np.concatenate([positions, ahead]))).between(0, len(positions))

    def oldest(self, count: int, required: Sequence[tuple[Path, ...]], allowed: Array | None) -> Array:
        """The heads of up to `count` free and complete groups.

        Every row must be among the sorted positions `allowed`, and have one field of each entry of `required`.
        """
        codes = self._codes_of(required)
        found = NO_POSITIONS
        for heads in self._free_heads(codes) if allowed is None else self._free_among(allowed, codes):
            turn = 0
            while len(heads) and len(found) < count:
                cut = (count - len(found)) << turn
                found = np.concatenate([found, self._with_fields(heads[:cut], required)])
                heads, turn = heads[cut:], turn + 1
            if len(found) >= count:
                break
        return found[:count]

    def free_among(self, allowed: Array) -> Array:
        """The heads of the free and complete groups that have every row among these sorted positions."""
        return np.concatenate([NO_POSITIONS, *self._free_among(allowed, [])])

    def free_around(self, positions: Array, required: Sequence[tuple[Path, ...]]) -> Array:
        """The heads of the free and complete groups that have one of these rows, and the required fields."""
        heads = np.unique(self.members.heads_of(positions))
        return self._with_fields(heads[self._are_free(heads, self._codes_of(required))], required)

    def _codes_of(self, required: Sequence[tuple[Path, ...]]) -> list[int]:
        return [self._codes.setdefault(paths, len(self._codes) + 1) for paths in required]

    def _free_heads(self, codes: list[int]) -> Iterator[Array]:
        index = self._index
        for block in _blocks(int(index.alive[: index.end].argmax()) if index.end else 0, index.end):
            yield block.start + np.flatnonzero(self._are_free(block, codes))

    def _free_among(self, allowed: Array, codes: list[int]) -> Iterator[Array]:
        for block in _blocks(0, len(allowed)):
            heads = allowed[block][self._are_free(allowed[block], codes)]
            members = self.members.of(heads)
            are_allowed = allowed.take(allowed.searchsorted(members), mode="clip") == members
            yield heads[by_group(np.logical_and, are_allowed, self.members.sizes(heads))]

    def _are_free(self, where: slice | Array, codes: list[int]) -> Array:
        free: Array = self.members.is_head[where] & self._index[_FREE][where]
        for code in codes:
            free &= self._index[_LACKS][where] != code
        return free

    def _with_fields(self, heads: Array, required: Sequence[tuple[Path, ...]]) -> Array:
        if not required or not len(heads):
            return heads
        positions, sizes, step = self.members.of(heads), self.members.sizes(heads), self._rows.chunk_rows()
        absent = np.zeros((len(required), len(positions)), bool)
        for start in range(0, len(positions), step):
            rows = in_one_hold(self.fetch(positions[start : start + step]))
            for gaps, paths in zip(absent, required, strict=True):
                gaps[start : start + step] = np.logical_and.reduce([rows.lacks(path) for path in paths])
        complete = np.ones(len(heads), bool)
        for gaps, code in zip(absent, self._codes_of(required), strict=True):
            lacking = by_group(np.logical_or, gaps, sizes)
            self._index[_LACKS][heads[lacking]] = code
            complete &= ~lacking
        found: Array = heads[complete]
        return found

    def mean_group(self) -> tuple[int, int]:
        """The rows and the bytes that one more is likely to need."""
        groups = max(self.census()[0], 1)
        return max(len(self._rows) // groups, 1), self._rows.nbytes // groups

    def census(self) -> tuple[int, int]:
        """How many complete groups there are, and how many of them are leased."""
        heads = self.members.is_head[: self._index.end]
        return int(np.count_nonzero(heads)), int(np.count_nonzero(heads & ~self._index[_FREE][: self._index.end]))


def _blocks(start: int, stop: int) -> Iterator[slice]:
    """They grow, since the oldest groups are usually the ones."""
    size = _FIRST_BLOCK
    while start < stop:
        yield slice(start, min(start + size, stop))
        start, size = start + size, 16 * size
