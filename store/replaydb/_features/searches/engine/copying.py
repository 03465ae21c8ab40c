"""Copying a search. An action that several stores have becomes one, with one id."""

import dataclasses
import math

from msgspec.structs import replace

from replaydb._features.embeddings.engine.copying import EmbeddedCopier
from replaydb._features.searches.engine import history_view, reconciling, tables
from replaydb._kernel.check import recounted
from replaydb._kernel.copying.plan import SourcePart
from replaydb._kernel.copying.sources import InputStore
from replaydb._kernel.storage import catalog, schema
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry

_ACTIONS = "temp.main.merged_actions"  # source, id, new_id, score and recency
_RECENT = "t.part IS NOT DISTINCT FROM 'recent'"


class SearchCopier(EmbeddedCopier):
    order = f"if({_RECENT}, t.time, 0), {EmbeddedCopier.order}"

    @staticmethod
    def overlap(cursor: Cursor, one: SourcePart, other: SourcePart) -> bool:
        """An attempt that both have counts once."""
        return False

    @staticmethod
    def is_mere_copy(cursor: Cursor, one: InputStore, other: InputStore) -> bool:
        same_id = one.counters.get(schema.STORE_ID) == other.counters.get(schema.STORE_ID)
        if not same_id and (schema.IS_MERGED in one.counters or schema.IS_MERGED in other.counters):
            return False  # a store may be merged again into what was made from it
        mine, theirs = (f"SELECT token, withdrawal, annotated FROM {s.table(tables.attempts)}" for s in (one, other))
        is_marked = same_id and (schema.IS_BACKUP in one.counters or schema.IS_BACKUP in other.counters)
        if not is_marked and not cursor.all(
            f"SELECT token FROM ({mine}) INTERSECT SELECT token FROM ({theirs}) LIMIT 1"
        ):
            return False
        news = "FROM ({}) a ANTI JOIN ({}) b ON a.token = b.token"
        news += " AND (a.withdrawal IS NULL OR a.withdrawal = b.withdrawal)"
        news += " AND (a.annotated IS NULL OR a.annotated <= b.annotated)"
        return not all(cursor.all(news.format(*pair) + " LIMIT 1") for pair in ((mine, theirs), (theirs, mine)))

    def copy(self) -> Entry:
        cursor, entry = self.cursor, super().copy()
        if entry.settings.reference is not None:  # a score may have been replaced, so the rows are ranked again
            unranked = dataclasses.replace(entry, settings=replace(entry.settings, reference=None))
            catalog.save(cursor, unranked, entry.settings, entry.specs)
        reconciling.align_objectives(cursor, entry)
        if (versions := self._versions()) != entry.settings.versions:
            entry = catalog.save(cursor, entry, replace(entry.settings, versions=versions), entry.specs)
        # One that has just been upgraded may be a little over its budget, and a merge keeps every row.
        if entry.settings.budget and (held := recounted(cursor, [entry])[entry.name].bytes) > entry.settings.budget:
            return catalog.save(cursor, entry, replace(entry.settings, budget=held), entry.specs)
        return entry

    def _versions(self) -> tuple[str, ...]:
        """In the order of a store that has them all, or else in that of their first attempts."""
        lists = [part.entry.settings.versions or ("",) for part in self.parts]
        every = dict.fromkeys(version for versions in lists for version in versions)
        if len(longest := max(lists, key=len)) == len(every):
            return () if longest == ("",) else longest
        began = dict(
            self.cursor.all(
                f"""SELECT version, min(finished) FROM {name_of(tables.attempts)} WHERE collection = {self.entry.id}
                GROUP BY version"""
            )
        )
        return tuple(sorted(every, key=lambda version: began.get(version, math.inf) if version else 0))

    def _pinned(self, pins: str) -> str:
        return f"SELECT new_id AS id, time FROM ({pins}) p JOIN {_ACTIONS} a ON (a.source, a.id) = (p.source, p.row_id)"

    def _own_records(self) -> None:
        """Attempts go in order of time, so the latest result for an action holds."""
        cursor = self.cursor
        # `source` is a column of the ledger too. The running maximum keeps each file's order if its clock was set back.
        timed = "* RENAME (source AS origin), max(finished) OVER (ORDER BY number) AS moment"
        lost = self.union(
            lambda part: (
                f"""digest, action, worker, token, version, started, started AS finished, started AS moment,
                'lost' AS status, 'claim' AS origin, false AS final, 'It was running when the store closed.' AS error
                FROM {part.source.table(tables.claims)} ANTI JOIN {part.source.table(tables.attempts)} USING (token)
                WHERE collection = {part.entry.id}"""
            )
        )
        attempts = f"{self.records(tables.attempts, timed)} UNION ALL BY NAME {lost}"
        order = "moment, source, number, token"
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE {reconciling.ORIGINS} AS
            SELECT *, min(id + id_offset) OVER (PARTITION BY digest) AS new_id FROM (
                SELECT source, number, row_id AS id, id_offset, digest,
                    {self.target.number} + row_number() OVER (ORDER BY {order}) AS new_number FROM ({attempts}))
            WHERE id IS NOT NULL"""
        )
        renamed = f"SELECT t.*, o.new_id FROM ({attempts}) t LEFT JOIN {reconciling.ORIGINS} o USING (source, number)"
        self.numbered(tables.attempts, renamed, order, row_id="new_id", source="origin")
        reconciling.reconcile(cursor, self.entry, self.parts, self.target.conflicts)
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE {_ACTIONS} AS
            SELECT o.source, o.id, o.digest, o.new_id, max(o.new_number) AS recency,
                any_value(if(r.feasible IS false, NULL, r.score)) AS score
            FROM {reconciling.ORIGINS} o JOIN {name_of(tables.attempts)} a ON a.number = o.new_number AND a.final
            JOIN {history_view.RESULTS} r ON r.collection = {self.entry.id} AND r.digest = o.digest GROUP BY ALL"""
        )
        waiting = f"""FROM ({self.records(tables.queue)}) ANTI JOIN {_ACTIONS} USING (digest)
            QUALIFY row_number() OVER (PARTITION BY digest ORDER BY time, source) = 1"""
        self.numbered(tables.queue, waiting, "time, source, number")

    def _chosen(self, rows: str, values: dict[str, str]) -> str:
        score, window = self.entry.columns[1].name, self.entry.settings.window
        values |= {"id": "new_id", score: f"if({_RECENT}, t.{score}, latest)"}
        rows = f"""(SELECT t.* REPLACE (if({_RECENT}, t.seq, place) AS place), new_id, a.score AS latest
            FROM {rows} JOIN {_ACTIONS} a USING (source, id)
            QUALIFY if({_RECENT},
                row_number() OVER (PARTITION BY part ORDER BY time DESC, t.seq DESC) <= {window},
                row_number() OVER (PARTITION BY part, new_id ORDER BY recency DESC) = 1 AND latest IS NOT NULL)
            ) t"""
        return super()._chosen(rows, values)

    def _chosen_codes(self, codes: str, values: dict[str, str]) -> str:
        values |= {"id": "new_id", "score": "latest"}
        return f"""(SELECT t.*, new_id, a.score AS latest FROM {codes} t JOIN {_ACTIONS} a USING (source, id)
            WHERE a.score IS NOT NULL
                AND new_id NOT IN (SELECT id FROM {self.entry.table_name} WHERE {self.entry.table().scope})
            QUALIFY row_number() OVER (PARTITION BY new_id ORDER BY recency DESC) = 1)"""
