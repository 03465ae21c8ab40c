"""What a pool with several versions evicts. Their scores cannot be compared, so each is ranked by itself.

No version is ever taken for outdated, since a misspelt name looks just like the next one.
"""

from functools import partial

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.niches import niche_keys, niche_paths
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import VERSION, unseen
from replaydb._features.searches.versions import own_niches, versions_of
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.index import Index, IndexColumn
from replaydb._kernel.rows.rowset import Derived, Watcher
from replaydb._kernel.select.niches import NICHE
from replaydb._kernel.select.victims import Kept, Victims
from replaydb._kernel.selectors import First
from replaydb._kernel.storage.entry import Entry

_VERSION_NUMBER = IndexColumn(np.int32)  # its place among the search's versions


def niche_column(entry: Entry) -> Derived:
    """`keep_best` holds within each niche of each version. Without niches, a version is one."""
    names = () if unseen(entry.settings, entry.specs, "niche") else entry.settings.niche or ()

    def keys(rows: Rows) -> Array:
        return own_niches(niche_keys(rows, names) if names else np.ones(len(rows), np.int64), versions_of(rows))

    return Derived(NICHE, [VERSION, *niche_paths(names, entry.specs)], keys)


def number_column(versions: tuple[str, ...]) -> Derived:
    numbers = {version: number for number, version in enumerate(versions)}
    return Derived(
        _VERSION_NUMBER, [VERSION], lambda rows: np.array([numbers.get(own, len(numbers)) for own in versions_of(rows)])
    )


def version_column(version: str) -> Derived:
    return Derived(
        IndexColumn(np.bool_), [VERSION], lambda rows: np.array([own == version for own in versions_of(rows)], bool)
    )


class EvenShares:
    """Keeps what `kept` does. If that cannot all stay, the version with the most gives way, or the earlier of two."""

    def __init__(self, index: Index, kept: Kept) -> None:
        self._index, self._kept, self.positions = index, kept, kept.positions

    def refresh(self) -> Array:
        released = self._kept.refresh()
        self.positions = self._kept.positions
        return released

    def last_resort(self, count: int) -> Array:
        return self.worst_first(self._index.live())[:count]

    def worst_first(self, positions: Array) -> Array:
        ordered = self._kept.worst_first(positions)
        ordered = ordered[self._index[_VERSION_NUMBER][ordered].argsort(kind="stable")]
        numbers = self._index[_VERSION_NUMBER][ordered]
        remaining = numbers.searchsorted(numbers, "right") - np.arange(len(numbers))
        return ordered.take((-remaining).argsort(kind="stable"))


class EarliestFirst(Victims, Watcher):
    """For evict="worst": the worst sample that is not kept, of the earliest version that has one."""

    def __init__(self, collection: LiveCollection, kept: Kept | None, marks: list[Derived]) -> None:
        """`marks` has a `version_column` for each version, in their order."""
        super().__init__(collection, kept)
        self._of_each = [Victims(collection, kept) for _ in marks]
        for victims, mark in zip(self._of_each, marks, strict=True):
            victims.column = partial(collection.index.__getitem__, mark.column)
        collection.rows.watchers.append(self)

    def removing(self, positions: Array) -> None:
        for victims in self._of_each:
            victims.column()[positions] = False

    def offer(self, positions: Array) -> None:
        for victims in self._of_each:
            victims.offer(positions)

    def first(self, order: First, count: int) -> Array:
        for victims in self._of_each:
            if len(found := victims.first(order, count)):
                break
        return found
