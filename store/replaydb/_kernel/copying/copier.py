"""Copying one collection's rows and records, with new ids, from every source that has it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import sqlalchemy as sa

from replaydb._core.arrays import NO_POSITIONS, from_npy, last_of_each, to_npy
from replaydb._kernel.copying.plan import SourcePart
from replaydb._kernel.copying.sources import InputStore
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.columns import Column, variable_size
from replaydb._kernel.storage.cursor import GIVEN, Cursor, name_of
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.row_table import GROUP_COLUMN

_PRIORITIES = "temp.main.merged_priorities"  # source, seq, priority: the log may be ahead of the rows
_OLDEST = 8  # writes of each side are looked for in the other, since what two copies share is their oldest part


@dataclass
class Target:
    """The file that is being filled."""

    cursor: Cursor
    conflicts: str | None
    number: int = 0  # the last that was given out; the tables of records share one sequence


class Copier:
    """A feature's subclass adds its own records, and says how they bear on the rows."""

    order: ClassVar[str] = "store, place, t.seq"  # of the rows `t` within each part
    kept_scopes: ClassVar[tuple[str, ...]] = ()  # of state that is kept from every source

    def __init__(self, target: Target, entry: Entry, parts: Sequence[SourcePart]) -> None:
        self.target, self.cursor, self.entry, self.parts = target, target.cursor, entry, parts

    @staticmethod
    def overlap(cursor: Cursor, one: SourcePart, other: SourcePart) -> bool:
        """Whether some of what they hold would count twice. A copy may bear no mark, so their rows are compared.

        Rows are the same if they arrived in the same microsecond, with the same id or the same values.
        """
        types = [{c.spec.path: c.sql_type for c in part.entry.stored_columns} for part in (one, other)]
        paths = [path for path, kind in types[0].items() if types[1].get(path) == kind and path != ("episode",)]
        oldest = f"(SELECT DISTINCT time FROM {one.rows} ORDER BY 1 LIMIT {_OLDEST})"
        oldest += f" INTERSECT SELECT time FROM {other.rows} UNION ((SELECT DISTINCT time FROM {other.rows} ORDER BY 1 "
        oldest += f"LIMIT {_OLDEST}) INTERSECT SELECT time FROM {one.rows})"
        if not (times := ", ".join(str(time) for (time,) in cursor.all(oldest))):
            return False

        def marks(part: SourcePart, of_values: bool) -> str:
            names = {column.spec.path: column.name for column in part.entry.stored_columns}
            mark = f"hash({', '.join(['0', *(names[path] for path in paths)])})" if of_values else "id"
            return f"SELECT time, {mark} FROM {part.rows} WHERE time IN ({times})"

        return any(cursor.all(f"{marks(one, way)} INTERSECT {marks(other, way)} LIMIT 1") for way in (False, True))

    @staticmethod
    def is_mere_copy(cursor: Cursor, one: InputStore, other: InputStore) -> bool:
        """Whether the records of this kind show that one store is the other as it was earlier."""
        return False

    @staticmethod
    def state_copied(cursor: Cursor, sources: Sequence[InputStore]) -> None: ...

    def copy(self) -> Entry:
        """It runs in a transaction. Returns the entry as it then is."""
        self._priorities()
        self.numbered(schema.evictions, self.records(schema.evictions), "time, source, number")
        self._own_records()
        self._rows()
        pinned = f"SELECT id AS row_id, min(time) AS time FROM ({self._pinned(self.records(schema.pins))})"
        held = f"SELECT id FROM {self.entry.table_name} WHERE {self.entry.table().scope}"
        self.numbered(schema.pins, f"{pinned} WHERE id IN ({held}) GROUP BY id", "row_id")
        return self.entry

    def _pinned(self, pins: str) -> str:
        """The new `id` and the `time` of each of the sources' pins."""
        return f"SELECT row_id + id_offset AS id, time FROM ({pins})"

    def _own_records(self) -> None: ...

    def union(self, select: Callable[[SourcePart], str]) -> str:
        return " UNION ALL BY NAME ".join(
            f"SELECT {part.source.number} AS source, {part.source.store} AS store, "
            f"{part.source.id_offset}::BIGINT AS id_offset, {select(part)}"
            for part in self.parts
        )

    def records(self, table: sa.Table, columns: str = "*") -> str:
        return self.union(lambda part: f"{columns} {part.of(table)}")

    def insert(self, table: sa.Table, rows: str, /, **values: str) -> int:
        values["collection"] = str(self.entry.id)
        selected = ", ".join(values.get(name, f'"{name}"') for name in table.columns.keys())  # noqa: SIM118
        count: int = self.cursor.one(f"INSERT INTO {name_of(table)} SELECT {selected} FROM {rows}")
        return count

    def numbered(self, table: sa.Table, query: str, order: str, **values: str) -> None:
        number = f"{self.target.number} + row_number() OVER (ORDER BY {order})"
        self.target.number += self.insert(table, f"({query})", number=number, **values)

    def _priorities(self) -> None:
        cursor, peaks = self.cursor, list[float]()
        cursor.execute(f"CREATE OR REPLACE TEMP TABLE {_PRIORITIES} (source BIGINT, seq BIGINT, priority DOUBLE)")
        for source, entry in self.parts:
            scope = f"{entry.table().scope} AND kind = 'priority' ORDER BY number"
            if log := cursor.all(f"SELECT seqs, marks, peak FROM {source.table(schema.usage)} WHERE {scope}"):
                seqs, marks = (np.concatenate([from_npy(row[column]) for row in log]) for column in (0, 1))
                peaks += [row[2] for row in log]
                latest = last_of_each(seqs) if len(seqs) else NO_POSITIONS
                with cursor.given(seq=seqs[latest], priority=marks[latest]):
                    cursor.execute(f"INSERT INTO {_PRIORITIES} SELECT {source.number}, * FROM {GIVEN}")
        if peaks:  # an entry in the log, even an empty one, makes the engine read the rows' priorities
            self.target.number += 1
            nothing = to_npy(NO_POSITIONS), to_npy(np.zeros(0))
            row = (self.target.number, self.entry.id, None, "priority", *nothing, None, max(peaks))
            cursor.execute(sa.insert(schema.usage).values(row))

    def _values(self, part: SourcePart) -> dict[str, str]:
        """A source's row in the merged columns, with its `place` in the order of arrival."""
        theirs = {column.spec.path: column.name for column in part.entry.stored_columns}
        values = {c.name: f"{theirs.get(c.spec.path, 'NULL')}::{c.sql_type}" for c in self.entry.stored_columns}
        if self.entry.has_groups:
            shifted = f"{GROUP_COLUMN} + sign({GROUP_COLUMN})::BIGINT * {part.source.id_offset}"
            values[GROUP_COLUMN] = shifted if part.entry.has_groups else "0::BIGINT"
        return values | {"place": "id" if part.source.stamp else "seq"}  # as a sharded store orders them

    def _stored(self, part: SourcePart) -> str:
        values = self._values(part)
        size = variable_size(Column(c.spec, values[c.name], c.form) for c in self.entry.stored_columns)
        fields = ", ".join(f"{value} AS {name}" for name, value in values.items())
        return f"part, seq, id, time, priority, {size} AS variable_bytes, {fields} FROM {part.rows}"

    def _chosen(self, rows: str, values: dict[str, str]) -> str:
        """What follows FROM, given all the sources' rows as `t`. It may change the SQL for the stored columns."""
        return rows

    def _rows(self) -> None:
        entry = self.entry
        values = {
            "collection": str(entry.id),
            "part": "t.part",
            "seq": f"row_number() OVER (PARTITION BY t.part ORDER BY {self.order}) - 1",
            "id": "t.id + id_offset",
            "tick": "0",  # the sources' ticks cannot be compared, so recency starts again from arrival
            "time": "t.time",
            "priority": "coalesce(p.priority, t.priority)",
            "variable_bytes": "variable_bytes",
        } | {column.name: f"t.{column.name}" for column in entry.stored_columns}
        if entry.has_groups:
            values[GROUP_COLUMN] = f"t.{GROUP_COLUMN}"
        rows = self._chosen(f"({self.union(self._stored)}) t", values)
        rows += f" LEFT JOIN {_PRIORITIES} p ON p.source = t.source AND p.seq = t.seq AND t.part IS NULL"
        self.cursor.execute(
            f"INSERT INTO {entry.table_name} ({', '.join(values)}) "
            f"SELECT {', '.join(values.values())} FROM {rows} ORDER BY 2, 3"
        )
