"""Totals counted afresh from the file: to check the live state, and to sum up collections without loading them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from replaydb._kernel.kinds import by_kind
from replaydb._kernel.protocol import Stats
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.columns import variable_size
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry


def recounted(cursor: Cursor, entries: Iterable[Entry]) -> dict[str, Stats]:
    recounts = (kind.recount(cursor, some, thorough=False) for kind, some in by_kind(entries).items())
    return {entry.name: recount.stats(entry) for recount in recounts for entry in recount.entries}


def problems(cursor: Cursor, entries: Iterable[Entry], live: Mapping[str, Stats], next_id: int) -> Iterator[str]:
    for kind, some in by_kind(entries).items():
        recount = kind.recount(cursor, some, thorough=True)
        for entry in some:
            found = [*recount.disagreements(entry, live.get(entry.name), next_id), *recount.problems(entry)]
            yield from (f"{entry.name!r}: {problem}" for problem in found)
        yield from (f"{name!r}: {problem}" for name, problem in recount.common_problems())


@dataclass
class Counted:
    """One set of rows."""

    count: int = 0
    nbytes: int = 0
    missized: int = 0
    repeated: int = 0
    highest_id: int = 0


class Recount:
    """Of collections of one kind, with few statements however many they are. A feature's subclass adds its own."""

    unique = "id"  # SQL for what no two rows of a part share

    def __init__(self, cursor: Cursor, entries: Sequence[Entry], *, thorough: bool) -> None:
        """`thorough` measures every variable value, where otherwise the stored sizes are trusted."""
        self.cursor, self.entries, self._thorough = cursor, entries, thorough
        self.parts: dict[int, dict[str | None, Counted]] = defaultdict(lambda: defaultdict(Counted))
        self.evicted: dict[int, dict[str | None, int]] = defaultdict(lambda: defaultdict(int))
        alike = defaultdict(list)
        for entry in entries:
            for source in self._sources(entry):
                alike[source].append(str(entry.id))
        repeated = f"2 * count(*) - count(DISTINCT seq) - count(DISTINCT {self.unique})" if thorough else "0"
        for (table, size, fixed), ids in alike.items():
            for collection, part, *totals in cursor.all(
                f"SELECT collection, part, count(*), sum({size} + {fixed}), count(*) FILTER ({size} != variable_bytes),"
                f" {repeated}, max(id) FROM {table} WHERE collection IN ({', '.join(ids)}) GROUP BY ALL"
            ):
                self.parts[collection][part] = Counted(*totals)
        evictions = f"SELECT collection, part, sum(row_count) FROM {name_of(schema.evictions)} GROUP BY ALL"
        for collection, part, count in cursor.all(evictions):
            self.evicted[collection][part] = count
        self._pinned = self.by_collection("count(*)", name_of(schema.pins))
        self._count_own()

    def _sources(self, entry: Entry) -> list[tuple[str, str, int]]:
        """Each table that has rows of the collection, with the SQL for a row's variable bytes, and its fixed ones."""
        size = variable_size(entry.stored_columns) if self._thorough else "variable_bytes"
        return [(entry.table_name, size, entry.stored_layout.fixed_bytes)]

    def _count_own(self) -> None: ...

    def by_collection(self, total: str, source: str) -> dict[int, int]:
        return defaultdict(int, self.cursor.all(f"SELECT collection, {total} FROM {source} GROUP BY ALL"))

    def stats(self, entry: Entry) -> Stats:
        main, limits = self.parts[entry.id][None], (entry.settings.budget, entry.settings.capacity)
        totals = main.count, main.nbytes, *limits, self.evicted[entry.id][None]
        return Stats(entry.name, entry.kind, *totals, pinned=self._pinned[entry.id])

    def may_exceed_limits(self, entry: Entry) -> bool:
        """One that never evicts keeps rows that were on their way when its limit was set or their room was lost."""
        return entry.settings.evict == "none"

    def disagreements(self, entry: Entry, live: Stats | None, next_id: int) -> Iterator[str]:
        stored = self.stats(entry)
        for total in Stats.__struct_fields__ if live else ():
            if getattr(live, total) != getattr(stored, total):
                yield f"{total} is {getattr(live, total)} in memory but {getattr(stored, total)} in the file."
        for total, limit in (("bytes", "budget"), ("rows", "capacity")):
            if getattr(stored, total) > (getattr(stored, limit) or float("inf")) and not self.may_exceed_limits(entry):
                yield f"{getattr(stored, total):,} {total} exceed the {limit} of {getattr(stored, limit):,}."
        for rows in self.parts[entry.id].values():
            if rows.missized:
                yield f"{rows.missized:,} rows are not of the size that is stored for them."
            if rows.repeated:
                yield f"{rows.repeated:,} ids or arrival numbers are used twice."
            if rows.highest_id >= next_id:
                yield f"id {rows.highest_id} was never reserved, so it could be given out again."

    def problems(self, entry: Entry) -> Iterable[str]:
        return ()

    def common_problems(self) -> Iterable[tuple[str, str]]:
        """Those that are looked for in all the collections at once, each with its collection's name."""
        return ()
