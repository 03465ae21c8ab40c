"""The rows that users have pinned, which are never evicted. A pin ends when its row goes in any other way."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import sqlalchemy as sa

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, NotFound
from replaydb._kernel.commit.changes import RowPinned, RowUnpinned, now
from replaydb._kernel.rows.rowset import Watcher
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor

if TYPE_CHECKING:
    from replaydb._kernel.collection import LiveCollection


class Pins(Watcher):
    """It watches the rows only from the first pin on."""

    def __init__(self, collection: LiveCollection) -> None:
        self.positions: set[int] = set()
        self._collection, self._rows, self._index = collection, collection.rows, collection.index
        self._numbers: dict[int, int] = {}  # the key of each pin in the table, by its row's id

    def __len__(self) -> int:
        return len(self._numbers)

    def load(self, cursor: Cursor) -> None:
        pins = schema.pins.c
        stored = sa.select(pins.row_id, pins.number).where(pins.collection == self._collection.entry.id)
        self._numbers = dict(cursor.all(stored))
        if self._numbers:
            self._watch()
            self.renumbered()

    def _watch(self) -> None:
        if self not in self._rows.watchers:
            self._rows.watchers.append(self)

    def renumbered(self) -> None:
        self.positions = set(self._index.find_ids(np.fromiter(self._numbers, np.int64)).tolist())

    def removing(self, positions: Array) -> None:
        for position in self.positions.intersection(positions.tolist()):
            self.positions.remove(position)
            self._collection.context.committer.record(RowUnpinned(self._numbers.pop(self._index.id.item(position))))

    def among(self, positions: Array) -> Array:
        """Which of these are pinned."""
        return np.fromiter(map(self.positions.__contains__, positions.tolist()), bool, len(positions))

    def check_room(self, rows: int = 0, nbytes: int = 0) -> None:
        """Refuse a change after which the pinned rows, with so much more, could not all stay."""
        collection, settings = self._collection, self._collection.settings
        rows += len(self)
        nbytes += self._rows.size_of(np.fromiter(self.positions, np.int64))
        staged = sum(rowset.nbytes for part in collection.parts for rowset in part.editable())
        if rows > (settings.capacity or rows):
            excess = f"{rows:,} pinned rows would not fit capacity={settings.capacity:,}"
        elif nbytes + staged > (settings.budget or nbytes + staged):
            which = "pinned and staged" if staged else "pinned"
            excess = f"{nbytes + staged:,} bytes of {which} rows would not fit the budget, {settings.budget:,} bytes,"
        else:
            return
        raise InvalidInput(
            f"Nothing was changed: {excess} of {collection.entry.name!r}. Unpin some, or raise the limit."
        )

    def check_settings(self) -> None:
        if (entry := self._collection.entry).has_groups:
            raise InvalidInput(f"{entry.name!r} has pinned rows, so it cannot take groups. Unpin them first.")
        self.check_room()

    def pin(self, ids: Array) -> int:
        """Returns how many were not pinned before."""
        name, positions = self._collection.entry.name, self._index.find_ids(ids := np.unique(ids))
        if self._collection.entry.has_groups:
            raise InvalidInput(f"{name!r} evicts whole groups, so its rows cannot be pinned. Give it evict='none'.")
        if len(missing := ids[positions < 0]):
            fresh = np.count_nonzero(~self.among(positions))
            self.check_room(int(fresh), int(fresh) * self._rows.nbytes // max(len(self._rows), 1))  # a likely cause
            raise NotFound(
                f"Nothing was pinned: {name!r} holds no row with id {missing[0]} ({len(missing):,} of {len(ids):,} ids "
                "are missing). It was evicted, is staged, or was never added."
            )
        return self.add(positions)

    def add(self, positions: Array) -> int:
        """They are distinct and live."""
        committer, fresh = self._collection.context.committer, positions[~self.among(positions)]
        self._watch()
        for row_id in self._index.id[fresh].tolist():
            self._numbers[row_id] = number = committer.next_number()
            committer.record(RowPinned(number, self._collection.entry.id, row_id, now()))
        self.positions.update(fresh.tolist())
        return len(fresh)

    def unpin(self, ids: Array) -> int:
        positions = self._index.find_ids(np.unique(ids))
        self.removing(positions := positions[self.among(positions)])
        self._collection.victims.offer(positions)
        return len(positions)
