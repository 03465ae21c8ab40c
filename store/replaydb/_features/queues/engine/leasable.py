"""Which groups of one buffer can be leased, oldest first. A buffer has none of this until its first `take`."""

from collections.abc import Iterator, Sequence

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.fields import Path
from replaydb._features.queues.engine.collection import Grouped
from replaydb._features.queues.engine.members import Singles
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.index import IndexColumn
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
        self.members = collection.members if isinstance(collection, Grouped) else Singles(collection.index)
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
        self._index[_FREE][positions] = True
        self.collection.victims.offer(positions)

    def oldest(self, count: int, required: Sequence[tuple[Path, ...]], allowed: Array | None) -> Array:
        """Up to `count` free and complete groups, as positions shaped (groups, size).

        Every row must be among the sorted positions `allowed`, and have one field of each entry of `required`.
        """
        codes = [self._codes.setdefault(paths, len(self._codes) + 1) for paths in required]
        step = max(1, self._rows.chunk_rows() // self.members.size)
        found = NO_POSITIONS
        for heads in self._free_heads(codes) if allowed is None else self._free_among(allowed, codes):
            turn = 0
            while len(heads) and len(found) < count:
                cut = min(step, (count - len(found)) << turn)
                found = np.concatenate([found, self._having(heads[:cut], required, codes)])
                heads, turn = heads[cut:], turn + 1
            if len(found) >= count:
                break
        return self.members.of(found[:count])

    def _free_heads(self, codes: list[int]) -> Iterator[Array]:
        index = self._index
        for block in _blocks(int(index.alive[: index.end].argmax()) if index.end else 0, index.end):
            yield block.start + np.flatnonzero(self._are_free(block, codes))

    def _free_among(self, allowed: Array, codes: list[int]) -> Iterator[Array]:
        for block in _blocks(0, len(allowed)):
            heads = allowed[block][self._are_free(allowed[block], codes)]
            members = self.members.of(heads)
            yield heads[(allowed.take(allowed.searchsorted(members), mode="clip") == members).all(axis=1)]

    def _are_free(self, where: slice | Array, codes: list[int]) -> Array:
        free: Array = self.members.is_head[where] & self._index[_FREE][where]
        for code in codes:
            free &= self._index[_LACKS][where] != code
        return free

    def _having(self, heads: Array, required: Sequence[tuple[Path, ...]], codes: list[int]) -> Array:
        if not required:
            return heads
        rows = self._rows.read(self.members.of(heads).reshape(-1))
        complete = np.ones(len(heads), bool)
        for paths, code in zip(required, codes, strict=True):
            absent = np.logical_and.reduce([rows.lacks(path) for path in paths])
            lacking = absent.reshape(len(heads), -1).any(axis=1)
            self._index[_LACKS][heads[lacking]] = code
            complete &= ~lacking
        having: Array = heads[complete]
        return having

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
