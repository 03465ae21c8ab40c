"""Copying one collection's rows and records from every source that has it."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import sqlalchemy as sa
from msgspec.structs import replace

from replaydb._core.arrays import NO_POSITIONS, from_npy, last_of_each, to_npy
from replaydb._engine.merge import results
from replaydb._engine.merge.plan import Part
from replaydb._engine.merge.recoding import RECODED, recode
from replaydb._engine.merge.studies import copy_study
from replaydb._engine.storage import catalog, schema
from replaydb._engine.storage.columns import Column, variable_size
from replaydb._engine.storage.cursor import GIVEN, Cursor, name_of
from replaydb._engine.storage.entry import CODES_PART, Entry
from replaydb._engine.storage.row_table import GROUP_COLUMN
from replaydb._engine.storage.views import history

_PRIORITIES = "temp.main.merged_priorities"  # source, seq, priority: the log may be ahead of the rows
_ACTIONS = "temp.main.merged_actions"  # source, id, new_id, score, recency: an action in several stores becomes one


class Copier:
    def __init__(self, cursor: Cursor, conflicts: str | None) -> None:
        self._cursor, self._conflicts = cursor, conflicts
        self._number = 0  # the tables of records share one sequence

    def copy(self, entry: Entry, parts: Sequence[Part]) -> None:
        self._entry, self._parts = entry, parts
        if entry.kind == "study":
            return copy_study(self._cursor, entry, parts)
        self._cursor.execute("BEGIN")
        self._priorities()
        self._numbered(schema.evictions, self._records(schema.evictions), "time, source, number")
        if entry.kind == "search":
            self._ledger()
        if entry.kind == "episodes":
            self._episodes()
        if entry.vector:
            recode(self._cursor, entry, parts)
        self._rows()
        if entry.settings.objectives:
            results.align_objectives(self._cursor, entry)
        if entry.vector:
            self._codes()
        self._cursor.execute("COMMIT")

    def _union(self, select: Callable[[Part], str]) -> str:
        return " UNION ALL BY NAME ".join(
            f"SELECT {part.source.number} AS source, {part.source.store} AS store, "
            f"{part.source.id_offset}::BIGINT AS id_offset, {select(part)}"
            for part in self._parts
        )

    def _records(self, table: sa.Table, columns: str = "*") -> str:
        return self._union(lambda part: f"{columns} FROM {part.source.table(table)} WHERE collection = {part.entry.id}")

    def _insert(self, table: sa.Table, rows: str, /, **values: str) -> int:
        values["collection"] = str(self._entry.id)
        selected = ", ".join(values.get(name, f'"{name}"') for name in table.columns.keys())  # noqa: SIM118
        count: int = self._cursor.one(f"INSERT INTO {name_of(table)} SELECT {selected} FROM {rows}")
        return count

    def _numbered(self, table: sa.Table, query: str, order: str, **values: str) -> None:
        number = f"{self._number} + row_number() OVER (ORDER BY {order})"
        self._number += self._insert(table, f"({query})", number=number, **values)

    def _priorities(self) -> None:
        cursor, peaks = self._cursor, list[float]()
        cursor.execute(f"CREATE OR REPLACE TEMP TABLE {_PRIORITIES} (source BIGINT, seq BIGINT, priority DOUBLE)")
        for source, entry in self._parts:
            scope = f"{entry.table().scope} AND kind = 'priority' ORDER BY number"
            if log := cursor.all(f"SELECT seqs, marks, peak FROM {source.table(schema.usage)} WHERE {scope}"):
                seqs, marks = (np.concatenate([from_npy(row[column]) for row in log]) for column in (0, 1))
                peaks += [row[2] for row in log]
                latest = last_of_each(seqs) if len(seqs) else NO_POSITIONS
                with cursor.given(seq=seqs[latest], priority=marks[latest]):
                    cursor.execute(f"INSERT INTO {_PRIORITIES} SELECT {source.number}, * FROM {GIVEN}")
        if peaks:  # an entry in the log, even an empty one, makes the engine read the rows' priorities
            self._number += 1
            nothing = to_npy(NO_POSITIONS), to_npy(np.zeros(0))
            row = (self._number, self._entry.id, None, "priority", *nothing, None, max(peaks))
            cursor.execute(sa.insert(schema.usage).values(row))

    def _ledger(self) -> None:
        """Attempts go in order of time, so the latest result for an action holds."""
        cursor = self._cursor
        # `source` is a column of the ledger too. The running maximum keeps each file's order if its clock was set back.
        timed = "* RENAME (source AS origin), max(finished) OVER (ORDER BY number) AS moment"
        lost = self._union(
            lambda part: (
                f"""digest, action, worker, token, started, started AS finished, started AS moment,
                'lost' AS status, 'claim' AS origin, false AS final, 'It was running when the store closed.' AS error
                FROM {part.source.table(schema.claims)} ANTI JOIN {part.source.table(schema.attempts)} USING (token)
                WHERE collection = {part.entry.id}"""
            )
        )
        attempts = f"{self._records(schema.attempts, timed)} UNION ALL BY NAME {lost}"
        order = "moment, source, number, token"
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE {results.ORIGINS} AS
            SELECT *, min(id + id_offset) OVER (PARTITION BY digest) AS new_id FROM (
                SELECT source, number, row_id AS id, id_offset, digest,
                    {self._number} + row_number() OVER (ORDER BY {order}) AS new_number FROM ({attempts}))
            WHERE id IS NOT NULL"""
        )
        renamed = f"SELECT t.*, o.new_id FROM ({attempts}) t LEFT JOIN {results.ORIGINS} o USING (source, number)"
        self._numbered(schema.attempts, renamed, order, row_id="new_id", source="origin")
        results.reconcile(cursor, self._entry, self._parts, self._conflicts)
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE {_ACTIONS} AS
            SELECT o.source, o.id, o.digest, o.new_id, max(o.new_number) AS recency, any_value(r.score) AS score
            FROM {results.ORIGINS} o JOIN {name_of(schema.attempts)} a ON a.number = o.new_number AND a.final
            JOIN {history.RESULTS} r ON r.collection = {self._entry.id} AND r.digest = o.digest GROUP BY ALL"""
        )
        waiting = f"""FROM ({self._records(schema.queue)}) ANTI JOIN {_ACTIONS} USING (digest)
            QUALIFY row_number() OVER (PARTITION BY digest ORDER BY time, source) = 1"""
        self._numbered(schema.queue, waiting, "time, source, number")

    def _episodes(self) -> None:
        status = "if(status = 'open', 'interrupted', status)"
        self._insert(
            schema.episodes, f"({self._records(schema.episodes)})", episode="episode + id_offset", status=status
        )

    def _stored(self, part: Part) -> str:
        """A source's rows, in the merged columns and with their place in the order of arrival."""
        target, theirs = self._entry, {column.spec.path: column.name for column in part.entry.stored_columns}
        values = {
            column.name: f"{theirs.get(column.spec.path, 'NULL')}::{column.sql_type}"
            for column in target.stored_columns
        }
        place = "id" if part.source.stamp else "seq"  # as a sharded store orders them
        if target.kind == "episodes":
            episode = part.entry.columns[0].name
            values[target.columns[0].name] = f"{episode} + {part.source.id_offset}"
            place = f"max({place}) OVER (PARTITION BY {episode} ORDER BY seq)"
        if target.has_groups:
            values[GROUP_COLUMN] = f"if({GROUP_COLUMN} = 0, 0, {GROUP_COLUMN} + {part.source.id_offset})"
        fields = "".join(f", {value} AS {name}" for name, value in values.items())
        size = variable_size(Column(c.spec, values[c.name], c.form) for c in target.stored_columns)
        return f"part, seq, id, time, priority, {size} AS variable_bytes, {place} AS place{fields} FROM {part.rows}"

    def _rows(self) -> None:
        entry, recent = self._entry, "t.part IS NOT DISTINCT FROM 'recent'"
        order = f"if({recent}, t.time, 0), store, place, t.seq"
        values = {
            "collection": str(entry.id),
            "part": "t.part",
            "seq": f"row_number() OVER (PARTITION BY t.part ORDER BY {order}) - 1",
            "id": "t.id + id_offset",
            "tick": "0",  # the sources' ticks cannot be compared, so recency starts again from arrival
            "time": "t.time",
            "priority": "coalesce(p.priority, t.priority)",
            "variable_bytes": "variable_bytes",
        } | {column.name: f"t.{column.name}" for column in entry.stored_columns}
        if entry.has_groups:
            values[GROUP_COLUMN] = f"t.{GROUP_COLUMN}"
        rows = f"({self._union(self._stored)}) t"
        if entry.kind == "search":
            score = entry.columns[1].name
            values |= {"id": "new_id", score: f"if({recent}, t.{score}, latest)"}
            rows = f"""(SELECT t.* REPLACE (if({recent}, t.seq, place) AS place), new_id, a.score AS latest
                FROM {rows} JOIN {_ACTIONS} a USING (source, id)
                QUALIFY if({recent},
                    row_number() OVER (PARTITION BY part ORDER BY time DESC, t.seq DESC) <= {entry.settings.window},
                    row_number() OVER (PARTITION BY part, new_id ORDER BY recency DESC) = 1 AND latest IS NOT NULL)
                ) t"""
        rows += f" LEFT JOIN {_PRIORITIES} p ON p.source = t.source AND p.seq = t.seq AND t.part IS NULL"
        if entry.vector:
            values["code"] = "coalesce(c.code, t.code)"
            rows += f" LEFT JOIN {RECODED} c ON c.source = t.source AND c.seq = t.seq AND c.part = coalesce(t.part, '')"
        self._cursor.execute(
            f"INSERT INTO {entry.table_name} ({', '.join(values)}) "
            f"SELECT {', '.join(values.values())} FROM {rows} ORDER BY 2, 3"
        )
        if entry.settings.reference is not None:  # a score may have been replaced, so the rows are ranked again
            unranked = dataclasses.replace(entry, settings=replace(entry.settings, reference=None))
            catalog.save(self._cursor, unranked, entry.settings, entry.specs)

    def _codes(self) -> None:
        entry, new_id, score = self._entry, "id + id_offset", "score"
        codes = f"""SELECT t.* REPLACE (coalesce(c.code, t.code) AS code) FROM ({self._records(schema.codes)}) t
            LEFT JOIN {RECODED} c ON c.source = t.source AND c.seq = t.seq AND c.part = '{CODES_PART}'"""
        if entry.kind == "search":
            new_id, score = "new_id", "latest"
            codes = f"""SELECT t.*, new_id, a.score AS latest FROM ({codes}) t JOIN {_ACTIONS} a USING (source, id)
                WHERE a.score IS NOT NULL
                    AND new_id NOT IN (SELECT id FROM {entry.table_name} WHERE {entry.table().scope})
                QUALIFY row_number() OVER (PARTITION BY new_id ORDER BY recency DESC) = 1"""
        seq = "row_number() OVER (ORDER BY time, source, seq) - 1"
        self._insert(schema.codes, f"({codes})", seq=seq, id=new_id, score=score, tick="0")
