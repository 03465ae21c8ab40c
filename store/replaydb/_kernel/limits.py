"""Holding a collection within its budget and its capacity, and the one path on which rows are evicted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._kernel.rows.rowset import RowSet
from replaydb._kernel.storage.cursor import Cursor

if TYPE_CHECKING:
    from replaydb._kernel.collection import LiveCollection


class Part:
    """What a feature keeps beside a collection's rows proper, such as staged rows or the codes of evicted ones."""

    yields_at = 0  # it gives up its bytes to the budget once the rows proper are down to so many

    @property
    def nbytes(self) -> int:
        return 0

    def load(self, cursor: Cursor) -> None: ...

    def close(self) -> None: ...

    def totals(self) -> dict[str, int]:
        """For the collection's stats."""
        return {}

    def excess(self) -> str | None:
        """In words, what it holds beyond a limit of its own."""

    def trim(self) -> None:
        """Let go of that."""

    def free(self, nbytes: int) -> None:
        """Let go of about so much, and at least of something."""

    def editable(self) -> Sequence[RowSet]:
        """Its rows that `update` and `delete` reach."""
        return ()

    def forget(self, ids: Array) -> None:
        """These rows are deleted, so whatever else it has of them goes."""


class Limits:
    def __init__(self, collection: LiveCollection) -> None:
        self._collection, self._settings = collection, collection.settings
        self.blindness: str | None = None  # why it cannot tell which rows to keep, as when the score is misspelt

    @property
    def may_evict(self) -> bool:
        return self._settings.evict != "none" and self.blindness is None

    def room(self) -> int:
        """How many more rows of a fixed size fit."""
        collection, settings = self._collection, self._settings
        rows = 2**31 if settings.capacity is None else settings.capacity - len(collection)
        if settings.budget is not None:
            rows = min(rows, (settings.budget - collection.nbytes) // collection.rows.layout.fixed_bytes)
        return max(rows, 0)

    def passed(self, rows: int, nbytes: int) -> str | None:
        """The limit, in words, that so many more rows and bytes would exceed."""
        collection, settings = self._collection, self._settings
        if len(collection) + rows > (settings.capacity or np.inf):
            return f"capacity={settings.capacity:,}"
        if collection.nbytes + nbytes > (settings.budget or np.inf):
            return f"a budget of {settings.budget:,} bytes"
        return None

    def check_room(self, rows: int = 0, nbytes: int = 0) -> None:
        """Where nothing may be evicted, refuse a change that cannot wait for room as `add` does."""
        if self.may_evict or not (limit := self.passed(rows, nbytes)):
            return
        exceeds = f"Nothing was changed: {self._collection.entry.name!r} would exceed {limit}"
        if self.blindness:
            raise InvalidInput(f"{exceeds}, and cannot tell which rows to keep. {self.blindness}")
        raise InvalidInput(f"{exceeds}, and it never evicts. Raise the limit, or take or delete some rows first.")

    def apply(self, shrink: bool) -> None:
        """After a change of settings. Only with `shrink` may that cost anything that is held."""
        if self._collection.pins:
            self._collection.pins.check_settings()
        if shrink:
            if self.blindness:
                self.check_room()
            self._evict_excess()
        elif excess := self._excess():
            raise InvalidInput(
                f"{self._collection.entry.name!r} holds {excess}, so nothing was changed. Give a higher limit or, to "
                "evict what does not fit, shrink=True (--shrink on the command line)."
            )

    def _excess(self) -> str | None:
        collection = self._collection
        if limit := self.passed(0, 0):
            return f"{len(collection):,} rows in {collection.nbytes:,} bytes, which is more than {limit} allows"
        return next(filter(None, (part.excess() for part in collection.parts)), None)

    def enforce(self) -> None:
        if self._settings.evict != "none":
            self._evict_excess()

    def _evict_excess(self) -> None:
        """It frees exactly as much as the limits require."""
        collection, budget, capacity = self._collection, self._settings.budget, self._settings.capacity
        rows, parts = collection.rows, collection.parts
        for part in parts:
            part.trim()
        while capacity is not None and len(collection) > capacity:
            collection.evict(collection.victims.next(len(collection) - capacity))
        while budget is not None and (excess := collection.nbytes - budget) > 0:
            unpinned = len(rows) - len(collection.pins)
            spare = unpinned - max([part.yields_at for part in parts], default=0)
            if spare <= 0 and (yielding := [part for part in parts if part.nbytes and unpinned <= part.yields_at]):
                yielding[0].free(excess)
                continue
            if not unpinned:  # only a change of fields can have made them larger
                return
            victims = collection.victims.next(min(max(spare, 1), -(-excess * len(rows) // rows.nbytes)))
            if len(victims) > 1 and rows.layout.sizes_vary:
                victims = victims[: int(rows.sizes(victims).cumsum().searchsorted(excess)) + 1]
            collection.evict(victims)
