"""Totals counted afresh from the file: to check the live state, and to sum up searches without loading them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from replaydb._core.codes.fits.learner import ARRAY_PREFIX
from replaydb._core.sql_text import quote
from replaydb._engine.embeddings.stored_codec import read_codec
from replaydb._engine.kinds.episode_log import RECORD_BYTES
from replaydb._engine.kinds.search import ledger
from replaydb._engine.kinds.study import totals as study_totals
from replaydb._engine.storage import schema
from replaydb._engine.storage.columns import variable_size
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.entry import CODES_PART, Entry
from replaydb._engine.storage.views import history
from replaydb._errors import InvalidInput
from replaydb._protocol import Stats


@dataclass
class _Rows:
    count: int = 0
    nbytes: int = 0
    missized: int = 0
    repeated: int = 0
    highest_id: int = 0


class Recount:
    def __init__(self, cursor: Cursor, entries: Iterable[Entry], *, thorough: bool) -> None:
        """`thorough` measures every variable value, where otherwise the stored sizes are trusted."""
        self._cursor, self._entries = cursor, list(entries)
        self._parts: dict[int, dict[str | None, _Rows]] = defaultdict(dict)
        alike = defaultdict(list)
        for entry in self._entries:
            size = variable_size(entry.stored_columns) if thorough else "variable_bytes"
            alike[entry.table_name, size, entry.stored_layout.fixed_bytes].append(entry.id)
            if entry.vector:
                codes = entry.codes_table()
                alike[codes.name, "variable_bytes", codes.layout.fixed_bytes].append(entry.id)
        for (table, size, fixed), ids in alike.items():
            repeated = "2 * count(*) - count(DISTINCT seq) - count(DISTINCT if(part = 'recent', seq, id))"
            for collection, part, *totals in cursor.all(
                f"SELECT collection, part, count(*), sum({size} + {fixed}), count(*) FILTER ({size} != variable_bytes),"
                f" {repeated if thorough else 0}, max(id) FROM {table} "
                f"WHERE collection IN ({', '.join(map(str, ids))}) GROUP BY ALL"
            ):
                self._parts[collection][part] = _Rows(*totals)
        self._evicted = self._by_collection("part", "sum(row_count)", name_of(schema.evictions))
        self._queued = self._by_collection("NULL", "count(*)", name_of(schema.queue))
        self._episodes = self._by_collection("NULL", "count(*)", name_of(schema.episodes))
        self._running = self._by_collection("NULL", "count(*)", name_of(schema.claims))
        standing = f"""SELECT collection, count(*), max(score) FILTER (source != 'lookup'),
            min(score) FILTER (source != 'lookup') FROM {history.RESULTS} GROUP BY ALL"""
        self._results = {collection: totals for collection, *totals in cursor.all(standing)}
        self._ledger_bytes = self._by_collection("NULL", f"sum({ledger.SIZE_SQL})", name_of(schema.attempts))
        fit_arrays = f"{name_of(schema.arrays)} WHERE starts_with(name, '{ARRAY_PREFIX}')"
        self._fits = self._by_collection("NULL", "count(*) FILTER (ends_with(name, '_centre'))", fit_arrays)
        self._fit_bytes = self._by_collection("NULL", "sum(octet_length(value))", fit_arrays)

    def _by_collection(self, part: str, total: str, source: str) -> dict[int, dict[str | None, int]]:
        found: dict[int, dict[str | None, int]] = defaultdict(lambda: defaultdict(int))
        for collection, name, value in self._cursor.all(
            f"SELECT collection, {part}, {total} FROM {source} GROUP BY ALL"
        ):
            found[collection][name] = value
        return found

    def stats(self, entry: Entry) -> Stats:
        if entry.kind == "study":
            return study_totals.Totals.counted(self._cursor, entry).stats(entry)
        parts, evicted, settings = self._parts[entry.id], self._evicted[entry.id], entry.settings
        main, compressed = parts.get(None, _Rows()), parts.get(CODES_PART, _Rows())
        pools = [rows for part, rows in parts.items() if part and part.startswith("pool:")]
        evaluated, highest, lowest = self._results.get(entry.id, (0, None, None))
        steps = entry.kind == "episodes" and self._cursor.one(f"SELECT count(*) FROM main.{quote(entry.sql_name)}")
        return Stats(
            entry.name,
            entry.kind,
            rows=steps if entry.kind == "episodes" else main.count,
            bytes=main.nbytes + compressed.nbytes + sum(pool.nbytes for pool in pools),
            budget=settings.budget,
            capacity=settings.capacity,
            evicted=evicted[None],
            compressed=compressed.count,
            codes_dropped=evicted[CODES_PART],
            staged=sum(pool.count for pool in pools),
            staged_dropped=sum(count for part, count in evicted.items() if part and part.startswith("pool:")),
            evaluated=evaluated,
            ledger_bytes=self._ledger_bytes[entry.id][None] + self._episodes[entry.id][None] * RECORD_BYTES,
            best=highest if settings.goal == "max" else lowest,
            running=self._running[entry.id][None],
            queued=self._queued[entry.id][None],
            episodes=self._episodes[entry.id][None],
            fits=self._fits[entry.id][None],
            fit_bytes=self._fit_bytes[entry.id][None],
        )

    def problems(self, live: dict[str, Stats], next_id: int) -> Iterator[str]:
        for entry in self._entries:
            for problem in self._problems_of(entry, live.get(entry.name), next_id):
                yield f"{entry.name!r}: {problem}"
        yield from self._search_problems()

    def _problems_of(self, entry: Entry, live: Stats | None, next_id: int) -> Iterator[str]:
        stored = self.stats(entry)
        for total in Stats.__struct_fields__ if live else ():
            if getattr(live, total) != getattr(stored, total):
                yield f"{total} is {getattr(live, total)} in memory but {getattr(stored, total)} in the file."
        # A buffer that never evicts keeps rows that were on their way when its limit was set or their room was lost.
        for total, limit in () if entry.settings.evict == "none" else (("bytes", "budget"), ("rows", "capacity")):
            if getattr(stored, total) > (getattr(stored, limit) or float("inf")) and not self._was_respelled(entry):
                yield f"{getattr(stored, total):,} {total} exceed the {limit} of {getattr(stored, limit):,}."
        if entry.kind == "study":
            yield from study_totals.problems(self._cursor, entry)
        if entry.vector:
            yield from self._code_problems(entry)
        for rows in self._parts[entry.id].values():
            if rows.missized:
                yield f"{rows.missized:,} rows are not of the size that is stored for them."
            if rows.repeated:
                yield f"{rows.repeated:,} ids or arrival numbers are used twice."
            if rows.highest_id >= next_id:
                yield f"id {rows.highest_id} was never reserved, so it could be given out again."

    def _was_respelled(self, entry: Entry) -> bool:
        """An upgrade lengthens actions with whole floats and evicts nothing. The next result makes the pool fit."""
        query = f"SELECT bool_and(old_spelling IS NOT NULL) FROM {history.RESULTS} WHERE collection = {entry.id}"
        return bool(self._cursor.one(query))

    def _code_problems(self, entry: Entry) -> Iterator[str]:
        mine, codes = f"WHERE collection = {entry.id}", name_of(schema.codes)
        ((coded, missized, twins, marks),) = self._cursor.all(
            f"""SELECT count(code), count(*) FILTER (octet_length(code) != {entry.stored_columns[-1].spec.nbytes}),
                (SELECT count(*) FROM {codes} {mine} AND id IN (SELECT id FROM {entry.table_name} {mine}
                    AND part IS NULL)), list(DISTINCT code[-2:-2]) FILTER (octet_length(code) > 1)
            FROM (SELECT code FROM {entry.table_name} {mine} UNION ALL SELECT code FROM {codes} {mine})"""
        )
        if missized:
            yield f"{missized:,} embedding codes have the wrong length."
        if twins:
            yield f"{twins:,} rows are both whole and compressed."
        try:
            if codec := read_codec(self._cursor, entry):
                codec.check_bases(np.frombuffer(b"".join(marks or []), np.uint8))
            elif coded:
                yield f"the arrays that decode its {coded:,} embedding codes are missing."
        except InvalidInput as error:
            yield f"not all of its embedding codes can be decoded: {error}."

    def _history_problems(self) -> Iterator[str]:
        for name, count in self._cursor.all(
            f"""SELECT c.name, count(*) FROM (SELECT collection, number FROM {name_of(schema.attempts)}
                WHERE {ledger.HAS_FIELDS_SQL}) a
            FULL JOIN {history.TABLE} h ON (h.collection, h.seq) = (a.collection, a.number)
            JOIN {name_of(schema.collections)} c ON c.id = coalesce(a.collection, h.collection)
            WHERE a.number IS NULL OR h.seq IS NULL GROUP BY ALL"""
        ):
            yield f"{name!r}: the history and the ledger disagree about the fields of {count:,} results."

    def _search_problems(self) -> Iterator[str]:
        searches = [entry for entry in self._entries if entry.kind == "search"]
        if not searches:
            return
        yield from self._history_problems()
        score, rank = (column.name for column in searches[0].columns[1:3])  # the same in every search
        reference = "(c.settings ->> 'reference')::DOUBLE"
        expected = f"""CASE WHEN {reference} IS NULL THEN NULL WHEN (c.settings ->> 'goal') = 'max'
            THEN r.{score} / {reference} WHEN r.{score} <= 0 THEN 'inf'::DOUBLE ELSE {reference} / r.{score} END"""
        for name, unledgered, misranked in self._cursor.all(
            f"""SELECT c.name, count(*) FILTER (r.{score} IS DISTINCT FROM l.score),
                count(*) FILTER (r.{rank} IS DISTINCT FROM {expected})
            FROM {searches[0].table_name} r JOIN {name_of(schema.collections)} c ON c.id = r.collection
            LEFT JOIN meta.ledger l ON l.collection = c.name AND l._id = r.id WHERE r.part IS NULL GROUP BY ALL"""
        ):
            if unledgered:
                yield f"{name!r}: {unledgered:,} samples disagree with the ledger about their score."
            if misranked:
                yield f"{name!r}: {misranked:,} samples have a rank that does not follow from their score."
