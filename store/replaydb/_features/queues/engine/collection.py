"""A buffer with groups, which are evicted, deleted, judged and sampled whole."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import Empty, InvalidInput
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import missing_key
from replaydb._features.embeddings.engine.field import Embedded
from replaydb._features.queues.engine.members import (
    KEY,
    Members,
    Singles,
    by_group,
    keys_of,
    starts_of,
    whole_groups,
)
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.edits import Editor
from replaydb._kernel.protocol import MAX_DRAWS, Drawn, Select
from replaydb._kernel.rows.rowset import Derived
from replaydb._kernel.select.candidates import Candidates, Matches, Test
from replaydb._kernel.select.priorities import Weights
from replaydb._kernel.selectors import Picked
from replaydb._kernel.storage.cursor import Cursor


class Grouped(Embedded):
    def _derived(self) -> list[Derived]:
        return super()._derived() + self._key_columns()

    def _key_columns(self) -> list[Derived]:
        return [] if self.settings.group_by is None else [Derived(KEY, [(self.settings.group_by,)], self._keys)]

    def _keys(self, rows: Rows) -> Array:
        return keys_of(self.settings.group_by or "", rows)

    def _load_own(self, cursor: Cursor) -> None:
        self.members = Members(self.rows, self.settings.group_size)

    # Writing

    def conformed(self, rows: Rows) -> Rows:
        rows, key = super().conformed(rows), self.settings.group_by
        if key is not None and len(rows) and ((key,) not in rows.layout.number or rows.absent((key,)).any()):
            raise missing_key(self.settings)
        return rows

    def append(self, rows: Rows, calls: Sequence[int] = ()) -> None:
        """Whether a row finds its group still there must not depend on how calls travel."""
        if (size := self.settings.group_size) is None:
            return super().append(rows, calls)
        apart = len(calls) > 1 and self.limits.passed(len(rows), rows.nbytes)
        for start, stop in pairwise(accumulate(calls if apart else [len(rows)], initial=0)):
            if len(some := rows.between(start, stop)):
                keys = self._keys(some)
                whole = whole_groups(keys, some.ids, calls if calls and not apart else [len(some)], size)
                self._insert(self.encoded(some), self.members.placed(keys, some.ids, whole))

    def append_groups(self, rows: Rows, sizes: Array, are_complete: Array | bool = True) -> None:
        """The rows come one group after another. With `group_by`, unfinished ones go on waiting for their key."""
        starts = starts_of(sizes)
        groups = -rows.ids[starts].repeat(sizes)
        if self.settings.group_by is not None:
            if ((keys := self._keys(rows)) != keys[starts].repeat(sizes)).any():
                raise InvalidInput(
                    f"Field {self.settings.group_by!r} names each row's group in {self.entry.name!r}, so the rows of "
                    "one group need the same value for it."
                )
            groups = self.members.placed(
                keys, rows.ids, groups * np.broadcast_to(are_complete, len(sizes)).repeat(sizes)
            )
        rows = self.encoded(rows)
        if self.limits.blindness:
            self.limits.check_room(len(rows), rows.nbytes)
        self._insert(rows, groups)

    def evict(self, positions: Array) -> None:
        """The groups of these victims, in turn, until the limits hold."""
        excess_rows = len(self) - (self.settings.capacity or np.inf)
        excess_bytes = self.nbytes - (self.settings.budget or np.inf)
        heads = self.members.heads_of(positions)
        doomed, sizes = self.members.listed(heads[np.sort(np.unique(heads, return_index=True)[1])])
        ends = sizes.cumsum()
        is_short = (ends < excess_rows) | (self.rows.sizes(doomed).cumsum()[ends - 1] < excess_bytes)
        super().evict(doomed[: ends[min(int(is_short.sum()), len(ends) - 1)]])

    def editor(self) -> Editor["Grouped"]:
        return _GroupEditor(self)

    # Reading

    def matches(self, fields: set[Path] | None, *, by_group: bool) -> Matches:
        return (_GroupMatches if by_group else Matches)(self, fields)

    async def get(self, ids: Array, skip_missing: bool, use: bool) -> Drawn:
        groups = self.members.groups_of(positions := self.positions_of(ids, skip_missing))
        return Drawn((await self.deliver(positions, use)).pack(), groups=groups.tobytes())

    def check_shape(self, request: Select) -> None:
        if request.shape is not None and request.selector.repeats and not self.settings.grouped:
            _check_count(request.count * (self.settings.group_size or 1))

    def narrowed(self, request: Select, among: Candidates) -> Candidates:
        if request.shape is None:
            return among
        members = self.members
        if among is self.all_rows:
            return _Heads(self, np.flatnonzero(members.is_head[: self.index.end]))
        return _Heads(self, members.wholly_among(among.listed()))

    def shaped(self, request: Select, picked: Picked, drawn: Drawn) -> Picked:
        """Each row of a group reports the group's probability."""
        if request.shape is None:
            return picked
        _check_count(int((sizes := self.members.sizes(picked.positions)).sum()))
        rows = picked.take(np.arange(len(sizes)).repeat(sizes))
        rows.positions = self.members.of(picked.positions)
        drawn.groups = self.members.groups_of(rows.positions).tobytes()
        return rows

    def nothing_to_draw(self, request: Select) -> Empty:
        if request.shape is None:
            return super().nothing_to_draw(request)
        matching = " that passes the filter" * (request.filter is not None)
        return Empty(f"Cannot sample groups of {request.name!r}: it holds no complete group{matching}.")


def members_of(buffer: LiveCollection) -> Singles:
    return buffer.members if isinstance(buffer, Grouped) else Singles(buffer.index)


def _check_count(rows: int) -> None:
    if rows > MAX_DRAWS:
        raise InvalidInput(f"One call returns at most {MAX_DRAWS:,} rows. Ask for fewer groups.")


class _Heads(Candidates):
    """Groups, each standing for the sum of its rows' weights."""

    collection: Grouped

    def _weights_of(self, heads: Array) -> Weights:
        members = self.collection.members
        values, log_scale = self.collection.priorities.weights(members.of(heads))
        return Weights(by_group(np.add, values, members.sizes(heads)), log_scale)

    def weights(self) -> Weights:
        return self._weights_of(self.listed())

    def log_weights(self, positions: Array) -> Array:
        logs: Array = np.log(self._weights_of(positions).values)
        return logs


class _GroupMatches(Matches):
    """Under `having=`, a change to one row calls for a new test of its whole group, and only complete groups pass."""

    collection: Grouped

    def added(self, span: slice) -> None:
        super().added(span)
        members = self.collection.members
        if self.collection.settings.group_by is not None:
            heads = members.heads_of(span.start + self._index.alive[span].nonzero()[0])
            if len(completed := heads[(heads < span.start) & members.is_head[heads]]):
                self.retest(members.around(completed))

    def retest(self, positions: Array) -> None:
        super().retest(self.collection.members.around(positions))

    def answer(self, test: Test, seqs: Array, *, of_all: bool) -> None:
        members, positions = self.collection.members, self._index.find_seqs(seqs)
        positions = positions[positions >= 0]
        super().answer(test, self._index.seq[positions[members.is_head[members.heads_of(positions)]]], of_all=of_all)


class _GroupEditor(Editor[Grouped]):
    def _doomed(self, ids: Array) -> Array:
        """A row takes its group with it."""
        return self._collection.members.around(super()._doomed(ids))
