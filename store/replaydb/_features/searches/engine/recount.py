"""A search's totals from the file, and whether its pool, ledger and history agree."""

from collections.abc import Iterator
from typing import Any

from replaydb._features.embeddings.engine.recount import EmbeddedRecount
from replaydb._features.searches import versions
from replaydb._features.searches.engine import history_view, ledger, tables
from replaydb._kernel.protocol import Stats
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import name_of
from replaydb._kernel.storage.entry import Entry


class SearchRecount(EmbeddedRecount):
    unique = "if(part = 'recent', seq, id)"  # the window may have an action several times

    def _count_own(self) -> None:
        super()._count_own()
        self._running = self.by_collection("count(*)", name_of(tables.claims))
        self._ledger_bytes = self.by_collection(f"sum({ledger.SIZE_SQL})", name_of(tables.attempts))
        counted = "FILTER (source != 'lookup' AND feasible IS NOT false)"
        self._results = self._by_version(f"count(*), max(score) {counted}, min(score) {counted}", history_view.RESULTS)
        self._failures = self._by_version(f"count(*) FILTER ({ledger.IS_SETBACK_SQL})", name_of(tables.attempts))
        queue = f"""(SELECT id AS collection, version, given_up
            FROM meta.queue q JOIN {name_of(schema.collections)} c ON c.name = q.collection)"""
        self._queued = self._by_version("count(*), count(*) FILTER (given_up)", queue)

    def _by_version(self, totals: str, source: str) -> dict[tuple[int, str], list[Any]]:
        found = self.cursor.all(f"SELECT collection, coalesce(version, ''), {totals} FROM {source} GROUP BY ALL")
        return {(collection, version): values for collection, version, *values in found}

    def stats(self, entry: Entry) -> Stats:
        stats, latest = super().stats(entry), (entry.id, versions.latest(entry.settings))
        stats.evaluated, highest, lowest = self._results.get(latest, (0, None, None))
        stats.best = highest if entry.settings.goal == "max" else lowest
        stats.queued, stats.given_up = self._queued.get(latest, (0, 0))
        (stats.failures,) = self._failures.get(latest, (0,))
        stats.running, stats.ledger_bytes = self._running[entry.id], self._ledger_bytes[entry.id]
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
