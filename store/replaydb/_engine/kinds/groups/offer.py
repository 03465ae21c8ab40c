"""Which groups of one buffer can be leased, oldest first. A buffer has none of this until its first `take`."""

from collections.abc import Iterator, Sequence

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.fields import Path
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.groups.collection import LiveGroups
from replaydb._engine.kinds.groups.members import Singles
from replaydb._engine.rows.index import MERIT, Index, IndexColumn
from replaydb._engine.rows.rowset import Watcher
from replaydb._engine.selectors.eviction import EvictionPolicy

_LEASED = IndexColumn(np.bool_)
# These two are kept on a group's first row.
_LACKS = IndexColumn(np.int16)  # the code of a required field that one of its rows was found to lack, or 0
_UPDATED = IndexColumn(np.int64)  # the row set's `rewrites` when one of its rows last changed

_FIRST_BLOCK = 2**10


class Offer(Watcher):
    """Every method needs the engine's lock.

    A group is read to see whether it has the required fields only when its turn comes, and again only once it has
    been updated. So a backlog of groups that wait for their scores costs a scan of a few bytes a row.
    """

    def __init__(self, collection: LiveBuffer) -> None:
        self.collection, self._rows, self._index = collection, collection.rows, collection.index
        self.members = collection.members if isinstance(collection, LiveGroups) else Singles(collection.index)
        self._codes: dict[tuple[Path, ...], int] = {}
        for column in (_LEASED, _LACKS, _UPDATED):
            self._index.add_column(column)
        collection.victims = _LeasedLast(collection.victims, self._index)
        self._rows.watchers.append(self)

    def replaced(self, positions: Array) -> None:
        heads = self.members.heads_of(positions)
        self._index[_LACKS][heads] = 0
        self._index[_UPDATED][heads] = self._rows.rewrites

    def held(self, ids: Array) -> Array:
        positions = self._index.find_ids(ids)
        return positions[positions >= 0]

    def withhold(self, positions: Array) -> None:
        self._index[_LEASED][positions] = True

    def give_back(self, positions: Array) -> None:
        self._index[_LEASED][positions] = False
        self.collection.victims.give_back(positions)

    def oldest(self, count: int, required: Sequence[tuple[Path, ...]], allowed: Array | None, as_of: int) -> Array:
        """Up to `count` free and complete groups, as positions shaped (groups, size).

        Every row must have, for each entry of `required`, one of its fields. Every row must also be among `allowed`,
        which was worked out when the row set's `rewrites` was `as_of`, and so says nothing of rows updated since.
        """
        codes = [self._codes.setdefault(paths, len(self._codes) + 1) for paths in required]
        step = max(1, self._rows.chunk_rows() // self.members.size)
        found = NO_POSITIONS
        for heads in self._free_heads(codes) if allowed is None else self._free_among(allowed, codes, as_of):
            turn = 0
            while len(heads) and len(found) < count:
                some, heads = np.split(heads, [min(step, (count - len(found)) << turn)])
                found = np.concatenate([found, self._having(some, required, codes)])
                turn += 1
            if len(found) >= count:
                break
        return self.members.of(found[:count])

    def _free_heads(self, codes: list[int]) -> Iterator[Array]:
        """In blocks that grow, since the oldest are usually the ones."""
        index = self._index
        start, size = int(index.alive[: index.end].argmax()) if index.end else 0, _FIRST_BLOCK
        while start < index.end:
            block = slice(start, min(start + size, index.end))
            yield start + np.flatnonzero(self._are_free(block, codes))
            start, size = block.stop, 8 * size

    def _free_among(self, allowed: Array, codes: list[int], as_of: int) -> Iterator[Array]:
        heads = self.members.wholly_among(allowed)
        yield heads[self._are_free(heads, codes) & (self._index[_UPDATED][heads] <= as_of)]

    def _are_free(self, where: slice | Array, codes: list[int]) -> Array:
        free: Array = self.members.is_head[where] & ~self._index[_LEASED][where]
        for code in codes:
            free &= self._index[_LACKS][where] != code
        return free

    def _having(self, heads: Array, required: Sequence[tuple[Path, ...]], codes: list[int]) -> Array:
        if not required:
            return heads
        rows = self._rows.read(self.members.of(heads).reshape(-1), unlock=False)
        complete = np.ones(len(heads), bool)
        for paths, code in zip(required, codes, strict=True):
            absent = np.logical_and.reduce([rows.absent(path) for path in paths])
            lacking = absent.reshape(len(heads), -1).any(axis=1)
            self._index[_LACKS][heads[lacking]] = code
            complete &= ~lacking
        having: Array = heads[complete]
        return having

    def census(self) -> tuple[int, int]:
        """How many complete groups there are, and how many of them are leased."""
        heads = self.members.is_head[: self._index.end]
        return int(np.count_nonzero(heads)), int(np.count_nonzero(heads & self._index[_LEASED][: self._index.end]))


class _LeasedLast:
    """An eviction policy that passes over leased rows while there are others."""

    def __init__(self, policy: EvictionPolicy, index: Index) -> None:
        self._policy, self._index = policy, index

    def pop(self, count: int) -> Array:
        index, leased = self._index, self._index[_LEASED]
        positions = self._policy.pop(count)
        if len(free := positions[~leased[positions]]):
            return free
        live = index.live()
        others, passed = live[~leased[live]], 0
        if not len(others):
            return live[:count]
        # The policy offers leased rows again once its queue runs out, so it has no other if they come round twice.
        while passed <= 2 * (len(live) - len(others)):
            positions = self._policy.pop(count + len(live) - len(others))
            if len(free := positions[~leased[positions]]):
                self._policy.give_back(free[count:])
                return free[:count]
            passed += len(positions)
        worst_first: Array = others[np.argsort(index[MERIT][others], kind="stable")[::-1]]  # only keep_best's are left
        return worst_first[:count]

    def give_back(self, positions: Array) -> None:
        self._policy.give_back(positions)
