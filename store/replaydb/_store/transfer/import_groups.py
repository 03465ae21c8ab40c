"""Importing the export of a queue, whose column `_group` says which rows belong together."""

import re
from collections.abc import Iterator

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.layout import Layout
from replaydb._features.queues.messages import AppendGroups
from replaydb._files.chunk import Chunk, joined
from replaydb._files.source import Source
from replaydb._kernel import protocol as p
from replaydb._store.transfer.imported import Progress
from replaydb._store.transfer.importing import PART_ROWS, Import, Receipt, SpooledPart


def group_column(source: Source, stored: p.Description | None) -> Spec | None:
    """Where a field has that name, an export numbers its own column, which comes last."""
    fields = {spec.name for spec in Layout.named(stored.layout).specs} if stored else set()
    for column in reversed(source.columns):
        is_named = column.name == source.origin.groups if source.origin else re.fullmatch(r"_group(_\d+)?", column.name)
        if is_named and column.dtype in ("int64", "float64") and not column.shape and column.name not in fields:
            return column
    return None


class GroupImport(Import):
    def _prepare(self, score: str | None, action: str | None) -> None:
        column, held = group_column(self._source, self._stored), self._stored and self._stored.settings
        assert column is not None
        self._column = column
        self._source.columns = [other for other in self._source.columns if other != column]
        self._changes["grouped"] = True
        if not held or (held.evict == "lru" and not (held.lru_chosen or held.grouped)):
            self._changes.setdefault("evict", "none")  # as with add_group, since nobody has asked to lose groups
        self._notes.append(f"the rows make groups, as column {column.name!r} says")
        super()._prepare(score, action)

    def _writes(self, receipt: Receipt, progress: Progress) -> Iterator[SpooledPart]:
        seen = [np.zeros(0, np.int64)]
        for chunk in filter(len, self._pieces()):
            rows = self._numbered(chunk, receipt).pack()
            if self._column.path in chunk.present:  # as with `extend`, they wait for their key or stand alone
                yield p.Append(self._name, rows, [len(rows)])
            else:
                seen.append(chunk.columns[self._column.path][starts := self._starts(chunk)])
                yield AppendGroups(self._name, rows, np.diff(starts, append=len(chunk)).tolist())
            progress(self._sent, self._source.rows)
        labels, counts = np.unique(np.concatenate(seen), return_counts=True)
        if (counts > 1).any():
            name = self._column.name
            raise InvalidInput(
                f"{self._source.label}: the rows whose {name!r} is {labels[counts.argmax()]} do not lie together. "
                f"Sort the file by that column, or pass --skip {name} for rows that are in no group."
            )

    def _pieces(self) -> Iterator[Chunk]:
        """Each has either whole groups, or rows that are in none."""
        last: list[Chunk] = []  # a group that may go on
        for whole in self._source.chunks():
            for start in range(0, len(whole), PART_ROWS):
                part = whole.take(slice(start, start + PART_ROWS))
                if (has_group := part.has(self._column.path)).any():
                    chunk = joined([*last, part.take(has_group)])
                    yield chunk.take(slice(cut := self._starts(chunk)[-1]))
                    last = [chunk.take(slice(cut, None))]
                yield part.take(~has_group)
        yield from last

    def _starts(self, chunk: Chunk) -> Array:
        labels = chunk.columns[self._column.path]
        return np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
