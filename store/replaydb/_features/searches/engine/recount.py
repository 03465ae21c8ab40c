"""A search's totals from the file, and whether its pool, ledger and history agree."""

from collections.abc import Iterator

from replaydb._features.embeddings.engine.recount import EmbeddedRecount
from replaydb._features.searches.engine import history_view, ledger, tables
from replaydb._kernel.protocol import Stats
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import name_of
from replaydb._kernel.storage.entry import Entry


class SearchRecount(EmbeddedRecount):
    unique = "if(part = 'recent', seq, id)"  # the window may have an action several times

    def _count_own(self) -> None:
        super()._count_own()
        self._queued = self.by_collection("count(*)", name_of(tables.queue))
        self._running = self.by_collection("count(*)", name_of(tables.claims))
        self._ledger_bytes = self.by_collection(f"sum({ledger.SIZE_SQL})", name_of(tables.attempts))
        standing = f"""SELECT collection, count(*), max(score) FILTER (source != 'lookup'),
            min(score) FILTER (source != 'lookup') FROM {history_view.RESULTS} GROUP BY ALL"""
        self._results = {collection: totals for collection, *totals in self.cursor.all(standing)}

    def stats(self, entry: Entry) -> Stats:
        stats = super().stats(entry)
        stats.evaluated, highest, lowest = self._results.get(entry.id, (0, None, None))
        stats.best = highest if entry.settings.goal == "max" else lowest
        stats.running, stats.queued = self._running[entry.id], self._queued[entry.id]
        stats.ledger_bytes = self._ledger_bytes[entry.id]
        return stats

    def may_exceed_limits(self, entry: Entry) -> bool:
        """An upgrade lengthens actions with whole floats and evicts nothing. The next result makes the pool fit."""
        query = f"SELECT bool_and(old_spelling IS NOT NULL) FROM {history_view.RESULTS} WHERE collection = {entry.id}"
        return bool(self.cursor.one(query))

    def _history_problems(self) -> Iterator[tuple[str, str]]:
        for name, count in self.cursor.all(
            f"""SELECT c.name, count(*) FROM (SELECT collection, number FROM {name_of(tables.attempts)}
                WHERE {ledger.HAS_FIELDS_SQL}) a
            FULL JOIN {history_view.TABLE} h ON (h.collection, h.seq) = (a.collection, a.number)
            JOIN {name_of(schema.collections)} c ON c.id = coalesce(a.collection, h.collection)
            WHERE a.number IS NULL OR h.seq IS NULL GROUP BY ALL"""
        ):
            yield name, f"the history and the ledger disagree about the fields of {count:,} results."

    def common_problems(self) -> Iterator[tuple[str, str]]:
        yield from self._history_problems()
        score, rank = (column.name for column in self.entries[0].columns[1:3])  # the same in every search
        reference = "(c.settings ->> 'reference')::DOUBLE"
        expected = f"""CASE WHEN {reference} IS NULL THEN NULL WHEN (c.settings ->> 'goal') = 'max'
            THEN r.{score} / {reference} WHEN r.{score} <= 0 THEN 'inf'::DOUBLE ELSE {reference} / r.{score} END"""
        for name, unledgered, misranked in self.cursor.all(
            f"""SELECT c.name, count(*) FILTER (r.{score} IS DISTINCT FROM l.score),
                count(*) FILTER (r.{rank} IS DISTINCT FROM {expected})
            FROM {self.entries[0].table_name} r JOIN {name_of(schema.collections)} c ON c.id = r.collection
            LEFT JOIN meta.ledger l ON l.collection = c.name AND l._id = r.id WHERE r.part IS NULL GROUP BY ALL"""
        ):
            if unledgered:
                yield name, f"{unledgered:,} samples disagree with the ledger about their score."
            if misranked:
                yield name, f"{misranked:,} samples have a rank that does not follow from their score."
