"""A buffer with `group_by`, whose groups are evicted, deleted and sampled whole."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.errors import Empty, InvalidInput
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import missing_key
from replaydb._features.embeddings.engine.field import Embedded
from replaydb._features.queues.engine.members import KEY, Members, keys_of, whole_groups
from replaydb._features.queues.messages import Groups
from replaydb._kernel.edits import Editor
from replaydb._kernel.protocol import MAX_DRAWS, Drawn, Select
from replaydb._kernel.rows.rowset import Derived
from replaydb._kernel.select.candidates import Candidates
from replaydb._kernel.select.priorities import Weights
from replaydb._kernel.selectors import Picked
from replaydb._kernel.storage.cursor import Cursor


class Grouped(Embedded):
    def _derived(self) -> list[Derived]:
        return [*super()._derived(), self._key_column()]

    def _key_column(self) -> Derived:
        return Derived(KEY, [(self.settings.group_by or "",)], self._keys)

    def _keys(self, rows: Rows) -> Array:
        return keys_of(self.settings.group_by or "", rows)

    def _load_own(self, cursor: Cursor) -> None:
        self.members = Members(self.rows, self.settings.group_size or 1)

    # Writing

    def conformed(self, rows: Rows) -> Rows:
        rows, key = super().conformed(rows), (self.settings.group_by or "",)
        if len(rows) and (key not in rows.layout.number or rows.absent(key).any()):
            raise missing_key(self.settings)
        return rows

    def append(self, rows: Rows, calls: Sequence[int] = ()) -> None:
        """Whether a row finds its group still there must not depend on how calls travel."""
        apart = len(calls) > 1 and self.limits.passed(len(rows), rows.nbytes)
        for start, stop in pairwise(accumulate(calls if apart else [len(rows)], initial=0)):
            if len(some := rows.between(start, stop)):
                keys = self._keys(some)
                whole = whole_groups(keys, some.ids, calls if calls and not apart else [len(some)], self.members.size)
                self._insert(self.encoded(some), self.members.placed(keys, some.ids, whole))

    def evict(self, positions: Array) -> None:
        """The groups of these victims, in turn, until the limits hold."""
        excess_rows = len(self) - (self.settings.capacity or np.inf)
        excess_bytes = self.nbytes - (self.settings.budget or np.inf)
        groups = []
        for group in self.members.around(positions):
            groups.append(group)
            excess_rows -= len(group)
            excess_bytes -= self.rows.size_of(group)
            if excess_rows <= 0 and excess_bytes <= 0:
                break
        super().evict(np.concatenate(groups))

    def editor(self) -> Editor["Grouped"]:
        return _GroupEditor(self)

    # Sampling

    def check_shape(self, request: Select) -> None:
        if not isinstance(request.shape, Groups):
            super().check_shape(request)
        elif request.selector.repeats and request.count * self.members.size > MAX_DRAWS:
            raise InvalidInput(f"One call returns at most {MAX_DRAWS:,} rows. Ask for fewer groups.")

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
        rows = picked.take(np.arange(len(picked.positions)).repeat(self.members.size))
        rows.positions = self.members.of(picked.positions).reshape(-1)
        return rows

    def nothing_to_draw(self, request: Select) -> Empty:
        if request.shape is None:
            return super().nothing_to_draw(request)
        matching = " whose rows all match the filter" * (request.filter is not None)
        return Empty(f"Cannot sample groups of {request.name!r}: it holds no complete group{matching}.")


class _Heads(Candidates):
    """Groups, each standing for the sum of its rows' weights."""

    collection: Grouped

    def _weights_of(self, heads: Array) -> Weights:
        values, log_scale = self.collection.priorities.weights(self.collection.members.of(heads).reshape(-1))
        return Weights(values.reshape(len(heads), -1).sum(axis=1), log_scale)

    def weights(self) -> Weights:
        return self._weights_of(self.listed())

    def log_weights(self, positions: Array) -> Array:
        logs: Array = np.log(self._weights_of(positions).values)
        return logs


class _GroupEditor(Editor[Grouped]):
    def _doomed(self, ids: Array) -> Array:
        """A row takes its group with it."""
        return np.concatenate([NO_POSITIONS, *self._collection.members.around(super()._doomed(ids))])
