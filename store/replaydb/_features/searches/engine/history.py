"""The fields and actions of a search's results, which lie in the file and are read when they are asked for."""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial

import numpy as np

from replaydb._core.arrays import Array, objects
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.rows.layout import Layout, Rows
from replaydb._core.settings import FORM
from replaydb._features.searches.engine import history_view, tables
from replaydb._features.searches.engine.history_view import LONGEST_VALUE, MOST_NUMBERS
from replaydb._features.searches.engine.ledger import OWN_BYTES_SQL
from replaydb._features.searches.engine.recording import ACTION, ON_POLICY
from replaydb._features.searches.engine.tables import AttemptEnded, ResultAnnotated
from replaydb._kernel.commit.changes import Place, RowsAppended, RowsRemoved, RowsReplaced, RowsWritten
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.storage.columns import Column
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.row_table import RowTable

_Found = dict[int, tuple[str | None, str | None, bool | None]]  # by attempt: its action, form and on_policy


class _Part:
    """Rows of one layout. A standard history has two, since it keeps a few results whole."""

    def __init__(self, entry: Entry, name: str | None, columns: list[Column]) -> None:
        self.table = RowTable(history_view.TABLE, entry.id, name, columns)
        self.place = Place(history_view.TABLE, entry.id, name)
        self.columns = tuple((column.name, column.form) for column in columns)
        source, self.layout = entry.layout, self.table.layout
        numbers = [source.number[spec.path] for spec in self.layout.specs]
        self._blobs = [source.blob_number[number] for number in numbers if number in source.blob_number]
        fixed = [source.dtype.fields[f"f{number}"] for number in numbers if number not in source.blob_number]  # type: ignore[index]
        spans = [np.arange(start, start + dtype.itemsize) for dtype, start, *_ in fixed]
        self._bytes = np.concatenate([*spans, source.flags_at + np.array(numbers, np.int64)])

    def of(self, rows: Rows) -> Rows:
        """A copy of the part's fields. It is several times quicker than `Rows.conformed`."""
        return Rows(
            self.layout, rows.ids, rows.records.take(self._bytes, 1), [rows.blobs[n].copy() for n in self._blobs]
        )


class History:
    """Every method needs the engine's lock. Rows are in the layout that users see."""

    def __init__(self, committer: Committer, entry: Entry) -> None:
        self._committer, self._entry, self._level = committer, entry, entry.settings.history
        fields = history_view.field_columns(entry)
        self.paths = [column.spec.path for column in fields]
        self._needed = history_view.needed_paths(entry)
        self._usual = _Part(entry, None, [column for column in fields if self._may_keep(column.spec)])
        self._dropped = [path for path in self.paths if path not in self._usual.layout.number]
        self._fields = fields

    @cached_property
    def _whole(self) -> _Part:
        return _Part(self._entry, "whole", self._fields)

    def _may_keep(self, spec: Spec) -> bool:
        if self._level == "full" or spec.path in self._needed:
            return True
        return self._level == "standard" and (spec.variable or spec.elements <= MOST_NUMBERS)

    def write(self, rows: Rows, numbers: Array, whole: Array | None) -> tuple[Array, list[Path]]:
        """Keep the results' fields. Returns the bytes that each result takes, and the fields that were left out."""
        if whole is None:
            return self._write_usual(rows, numbers)
        sizes, some, others = np.zeros(len(rows), np.int64), np.flatnonzero(whole), np.flatnonzero(~whole)
        sizes[some] = self._append(self._whole, self._whole.of(rows.take(some)), numbers[some])
        sizes[others], left_out = self._write_usual(rows.take(others), numbers[others])
        return sizes, left_out

    def _write_usual(self, rows: Rows, numbers: Array) -> tuple[Array, list[Path]]:
        kept, layout, left_out = self._usual.of(rows), self._usual.layout, []
        if self._level == "standard":
            left_out = [path for path in self._dropped if not rows.absent(path).all()]
            for number, values in zip(layout.variable, kept.blobs, strict=True):
                path = layout.specs[number].path
                if max(map(len, values), default=0) > LONGEST_VALUE and path not in self._needed:
                    long = np.fromiter(map(len, values), np.int64) > LONGEST_VALUE
                    kept.assign(path, np.where(long, objects([b""]), values), long | kept.absent(path))
                    left_out.append(path)
        return self._append(self._usual, kept, numbers), left_out

    def rewrite(self, row: Rows, number: int, trimmed: Iterable[Path]) -> tuple[int, list[Path]]:
        """Replace one result's fields. Of the `trimmed` ones it keeps what the level does. It returns as `write` does.

        The row always moves to the part of whole results, so that it need not be known where it was.
        """
        kept, left_out = self._whole.of(row), []
        for spec in kept.layout.only(set(trimmed)).specs:
            if not self._may_keep(spec) or (
                self._limits_length(spec) and len(kept.stored(spec.path)[0]) > LONGEST_VALUE
            ):
                kept.assign(spec.path, b"" if spec.variable else 0, True)
                left_out.append(spec.path)
        seqs = np.array([number]).tobytes()
        self._committer.record(RowsRemoved(self._usual.place, seqs))
        # It is written even if nothing is left, since a removal would undo a later row in the same transaction.
        gaps = [spec for spec in kept.layout.specs if not (spec.variable or spec.late) and kept.any_absent(spec.path)]
        size = kept.nbytes - sum(spec.nbytes for spec in gaps)
        self._committer.record(RowsReplaced(self._whole.place, self._whole.columns, seqs, kept.pack(), 0, 0, 1.0), size)
        return size, left_out if self._level == "standard" else []

    def _limits_length(self, spec: Spec) -> bool:
        return self._level == "standard" and spec.variable and spec.path not in self._needed

    def may_lack(self, spec: Spec) -> bool:
        """Whether a value of this field may have been left out at the present level."""
        return spec.path not in self.paths or not self._may_keep(spec) or self._limits_length(spec)

    async def size_of(self, number: int) -> int:
        """What the ledger counts for the result's fields."""
        for change in reversed(list(self._committer.unwritten())):
            if type(change) is ResultAnnotated and change.number == number:
                return change.field_bytes
            if type(change) is AttemptEnded and change.number == number:
                return (change.kept_bytes or 0) - len(change.form or "") - len(change.parents or b"")
        query = f"SELECT coalesce(kept_bytes - ({OWN_BYTES_SQL}), 0) FROM {name_of(tables.attempts)} WHERE number = ?"
        size: int = await self._committer.fetch(lambda cursor: cursor.one(query, [number]))
        return size

    def _append(self, part: _Part, rows: Rows, numbers: Array) -> Array:
        """A result with no fields gets no row."""
        if len(rows) == 1 and 0 in rows.records[0, rows.layout.flags_at :].tolist():  # numpy is slow for one row
            size = rows.layout.fixed_bytes + rows.variable_bytes().item()
            self._committer.record(
                RowsAppended(part.place, part.columns, numbers.tobytes(), rows.pack(), 0, 0, 1.0), size
            )
            return np.array([size])
        filled = ~rows.records[:, rows.layout.flags_at :].all(axis=1)
        sizes: Array = (rows.variable_bytes() + rows.layout.fixed_bytes) * filled
        if not filled.all():
            rows, numbers = rows.take(np.flatnonzero(filled)), numbers[filled]
        if len(rows):
            change = RowsAppended(part.place, part.columns, numbers.tobytes(), rows.pack(), 0, 0, 1.0)
            self._committer.record(change, int(sizes.sum()))
        return sizes

    async def read(self, numbers: Array, ids: Array, with_fields: Array, layout: Layout) -> Rows:
        """What the layout has of these distinct attempts. Only those that `with_fields` marks have fields."""
        rows = Rows.blank(layout, ids)
        places = {number: place for place, number in enumerate(numbers.tolist())}
        in_tables = np.ones(len(numbers), bool)
        found: _Found = {}
        newer: list[tuple[Array, Rows]] = []
        for change in self._committer.unwritten():
            if type(change) is AttemptEnded and change.number in places:
                found[change.number] = change.action, change.form, change.on_policy
                in_tables[places[change.number]] = False
            elif isinstance(change, RowsWritten) and change.place.table == history_view.TABLE:
                wanted = [(n, places[seq]) for n, seq in enumerate(memoryview(change.seqs).cast("q")) if seq in places]
                if wanted:
                    offsets, targets = np.array(wanted).T
                    newer.append((targets, Rows.unpack(change.rows).take(offsets).conformed(layout)))
        if in_tables.any():
            fetch = partial(self._fetch, rows, places, np.sort(numbers[in_tables]), numbers[in_tables & with_fields])
            found |= await self._committer.fetch(fetch)
        for targets, some in newer:
            rows.put(targets, some)
        if ACTION not in layout.number:
            return rows
        each = [found[number] for number in places]
        for path, values in ((ACTION, [action for action, _, _ in each]), (FORM, [form for _, form, _ in each])):
            if path in layout.number:
                texts = objects([(value or "").encode() for value in values])
                rows.assign(path, texts, texts == b"")
        flags = [flag for _, _, flag in each]
        rows.assign(ON_POLICY, list(map(bool, flags)), np.array([flag is None for flag in flags], bool))
        return rows

    def _fetch(self, rows: Rows, places: dict[int, int], numbers: Array, with_fields: Array, cursor: Cursor) -> _Found:
        if len(with_fields) and (paths := [path for path in self.paths if path in rows.layout.number]):
            with cursor.among("seq", np.sort(with_fields)) as (condition, _):
                for seqs, some in self.scan(cursor, paths, condition):
                    rows.put(np.array([places[seq] for seq in seqs.tolist()], np.int64), some.conformed(rows.layout))
        if ACTION not in rows.layout.number:
            return {}
        with cursor.among("number", numbers) as (condition, _):
            found = cursor.all(
                f"SELECT number, action, form, on_policy FROM {name_of(tables.attempts)} WHERE {condition}"
            )
        return {number: (action, form, on_policy) for number, action, form, on_policy in found}

    def scan(self, cursor: Cursor, paths: list[Path], condition: str = "true") -> Iterator[tuple[Array, Rows]]:
        """These fields of the rows that the tables hold, with their attempts' numbers."""
        table = RowTable(history_view.TABLE, self._entry.id, None, self._fields)
        table.scope = f"collection = {self._entry.id}"  # both parts
        for system, rows in table.scan(cursor, ["seq"], [c for c in self._fields if c.spec.path in paths], condition):
            yield system["seq"], rows
