"""Copying a search. An action that several stores have becomes one, with one id."""

import dataclasses
import math

from msgspec.structs import replace

from replaydb._core.embedding import CODE
from replaydb._core.rows.layout import ROW_OVERHEAD
from replaydb._core.settings import objective_fields
from replaydb._core.sql_text import literal
from replaydb._features.embeddings.engine.copying import EmbeddedCopier
from replaydb._features.searches.engine import history_view, ledger, reconciling, tables
from replaydb._kernel.check import recounted
from replaydb._kernel.copying.plan import SourcePart
from replaydb._kernel.copying.sources import InputStore
from replaydb._kernel.storage import catalog, schema
from replaydb._kernel.storage.columns import variable_size
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry

_ACTIONS = "temp.main.merged_actions"  # source, id, new_id, score and recency
_FIELDS = "temp.main.merged_fields"  # of annotated results, for the history (h_...) and for the pool (p_...)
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
        is_marked = same_id and (schema.IS_BACKUP in one.counters or schema.IS_BACKUP in other.counters)
        shared = " INTERSECT ".join(f"SELECT token FROM {store.table(tables.attempts)}" for store in (one, other))
        if not is_marked and not cursor.all(f"{shared} LIMIT 1"):
            return False
        return not (_has_news(cursor, one, other) and _has_news(cursor, other, one))

    def copy(self) -> Entry:
        cursor, entry = self.cursor, super().copy()
        if entry.settings.reference is not None:  # a score may have been replaced, so the rows are ranked again
            unranked = dataclasses.replace(entry, settings=replace(entry.settings, reference=None))
            catalog.save(cursor, unranked, entry.settings, entry.specs)
        reconciling.align_objectives(cursor, entry)
        if len(self.parts) > 1 and cursor.all(f"FROM {reconciling.ANNOTATED} LIMIT 1"):
            self._unite_annotations()
        if (versions := self._versions()) != entry.settings.versions:
            entry = catalog.save(cursor, entry, replace(entry.settings, versions=versions), entry.specs)
        # One that has just been upgraded may be a little over its budget, and a merge keeps every row.
        if entry.settings.budget and (held := recounted(cursor, [entry])[entry.name].bytes) > entry.settings.budget:
            return catalog.save(cursor, entry, replace(entry.settings, budget=held), entry.specs)
        return entry

    def _unite_annotations(self) -> None:
        """Each field of a result comes from the copy that was annotated last, of those that have a value for it."""
        cursor, entry, history = self.cursor, self.entry, history_view.TABLE
        fields = history_view.field_columns(entry)
        names = [column.name for column in fields if column.spec not in objective_fields(entry.settings)]
        either = {name: f"coalesce(h.{name}, p.{name})" for name in names}
        in_pool = dict(either)
        for column in entry.stored_columns:
            if column.spec.path in (CODE, (entry.settings.embedding,)):  # a vector stays with its code
                in_pool[column.name] = f"p.{column.name}"
        if not in_pool:
            return
        values = {name: f"t.{name}" for name in ("source", "id", *in_pool)}
        rows = super()._chosen(f"({self.union(self._stored)}) t", values)
        pools = f"SELECT {', '.join(f'{value} AS {name}' for name, value in values.items())} FROM {rows}"
        latest = [f"arg_max({value}, turn) AS p_{name}" for name, value in in_pool.items()]
        latest += [f"arg_max_null(h.{name}, turn) FILTER ({either[name]} IS NOT NULL) AS h_{name}" for name in names]
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE {_FIELDS} AS
            SELECT standing, new_id, max(annotated) AS moment, {", ".join(latest)} FROM {reconciling.ANNOTATED} a
            LEFT JOIN {history} h ON h.collection = {entry.id} AND h.seq = a.number
            LEFT JOIN ({pools} WHERE t.part IS NULL) p ON (p.source, p.id) = (a.source, a.id)
            GROUP BY standing, new_id"""
        )
        samples = f"FROM {_FIELDS} WHERE {entry.table().scope} AND id = new_id"
        results = f"FROM {_FIELDS} WHERE collection = {entry.id} AND seq = standing"
        whole = ", ".join(["part = 'whole'", *(f"{name} = h_{name}" for name in names)])
        size = " + ".join([str(ROW_OVERHEAD), *(column.stored_size() for column in fields)])
        for statement in (
            f"UPDATE {entry.table_name} SET {', '.join(f'{name} = p_{name}' for name in in_pool)} {samples}",
            f"UPDATE {entry.table_name} SET variable_bytes = {variable_size(entry.stored_columns)} {samples}",
            f"""INSERT INTO {history} (collection, seq, id, tick, time, priority)
                SELECT {entry.id}, standing, new_id, 0, 0, 1 FROM {_FIELDS}
                WHERE standing NOT IN (SELECT seq FROM {history} WHERE collection = {entry.id})""",
            f"UPDATE {history} SET {whole} {results}",
            f"UPDATE {history} SET variable_bytes = {variable_size(fields)} {results}",
            f"""UPDATE {name_of(tables.attempts)} SET annotated = moment, kept_bytes = size + {ledger.OWN_BYTES_SQL}
                FROM (SELECT standing, moment, {size} AS size FROM {_FIELDS} JOIN {history}
                    ON collection = {entry.id} AND seq = standing) WHERE number = standing""",
        ):
            cursor.execute(statement)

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


def _has_news(cursor: Cursor, store: InputStore, other: InputStore) -> bool:
    """Whether it has an attempt, a withdrawal or an annotation that the other lacks."""
    later = f"""SELECT 1 FROM {store.table(tables.attempts)} a ANTI JOIN {other.table(tables.attempts)} b
        ON a.token = b.token AND (a.withdrawal IS NULL OR a.withdrawal = b.withdrawal)
        AND (a.annotated IS NULL OR a.annotated <= b.annotated)"""
    fields = f"{_annotated_fields(store)} EXCEPT {_annotated_fields(other)}"
    return any(cursor.all(f"{news} LIMIT 1") for news in (later, fields))


def _annotated_fields(store: InputStore) -> str:
    """SQL for each result that has been annotated, with the name of each of its fields."""
    searches = [entry for entry in store.entries.values() if entry.kind == "search"]
    names = [
        f"if(a.collection = {entry.id} AND coalesce(h.{c.name}, p.{c.name}) IS NOT NULL, {literal(c.spec.name)}, NULL)"
        for entry in searches
        for c in history_view.field_columns(entry)
    ]
    if not names:
        return "SELECT NULL, NULL, NULL WHERE false"
    return f"""SELECT * FROM (SELECT digest, token, unnest([{", ".join(names)}]) AS field
        FROM {store.table(tables.attempts)} a
        LEFT JOIN {store.table(history_view.TABLE)} h ON (h.collection, h.seq) = (a.collection, a.number)
        LEFT JOIN {store.table(searches[0].table_name)} p
            ON (p.collection, p.id) = (a.collection, a.row_id) AND p.part IS NULL
        WHERE annotated IS NOT NULL) WHERE field IS NOT NULL"""
