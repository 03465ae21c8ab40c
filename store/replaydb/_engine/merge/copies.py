"""Refusing to merge a store with its own backup or copy.

A copy made with `cp`, or by an earlier release, bears no mark, so what the two hold is compared as well.
"""

from collections.abc import Sequence
from itertools import combinations

from replaydb._engine.merge.plan import Merged, Part
from replaydb._engine.merge.sources import InputStore
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor
from replaydb._errors import InvalidInput

_OLDEST = 8  # writes of each side are looked for in the other, since what two copies share is their oldest part


def refuse_copies(cursor: Cursor, sources: Sequence[InputStore], plans: Sequence[Merged]) -> None:
    """Copies may be merged only if they share no rows or trials, and each has gone on with a search of its own."""
    for merged in plans:
        for one, other in combinations(merged.parts, 2):
            if merged.kind != "search" and one.source.store != other.source.store and _share(cursor, one, other):
                raise _refusal(one.source, other.source, f"what both hold of {merged.name!r} would count twice")
    for first, second in combinations(sources, 2):
        if first.store != second.store and _is_mere_copy(cursor, first, second):
            raise _refusal(first, second, "merging would add nothing but what one of them has since let go")


def _refusal(one: InputStore, other: InputStore, harm: str) -> InvalidInput:
    return InvalidInput(
        f"Nothing was merged: {one.path} and {other.path} come from one store, as a backup or a copy does, and {harm}. "
        "Give only the newer one. To go back to a backup, use restore."
    )


def _share(cursor: Cursor, one: Part, other: Part) -> bool:
    """Rows are the same if they arrived in the same microsecond, with the same id or the same values."""
    if one.entry.kind == "study":
        mine, theirs = (
            f"SELECT started, worker, params FROM {part.source.table(schema.trials)} "
            f"WHERE collection = {part.entry.id} AND started IS NOT NULL"
            for part in (one, other)
        )
        return bool(cursor.all(f"{mine} INTERSECT {theirs} LIMIT 1"))
    types = [{c.spec.path: c.sql_type for c in part.entry.stored_columns} for part in (one, other)]
    paths = [path for path, kind in types[0].items() if types[1].get(path) == kind and path != ("episode",)]
    oldest = f"(SELECT DISTINCT time FROM {one.rows} ORDER BY 1 LIMIT {_OLDEST})"
    oldest += f" INTERSECT SELECT time FROM {other.rows} UNION ((SELECT DISTINCT time FROM {other.rows} ORDER BY 1 "
    oldest += f"LIMIT {_OLDEST}) INTERSECT SELECT time FROM {one.rows})"
    if not (times := ", ".join(str(time) for (time,) in cursor.all(oldest))):
        return False

    def marks(part: Part, of_values: bool) -> str:
        names = {column.spec.path: column.name for column in part.entry.stored_columns}
        mark = f"hash({', '.join(['0', *(names[path] for path in paths)])})" if of_values else "id"
        return f"SELECT time, {mark} FROM {part.rows} WHERE time IN ({times})"

    return any(cursor.all(f"{marks(one, way)} INTERSECT {marks(other, way)} LIMIT 1") for way in (False, True))


def _is_mere_copy(cursor: Cursor, one: InputStore, other: InputStore) -> bool:
    same_id = one.counters.get(schema.STORE_ID) == other.counters.get(schema.STORE_ID)
    if not same_id and (schema.IS_MERGED in one.counters or schema.IS_MERGED in other.counters):
        return False  # a store may be merged again into what was made from it
    mine, theirs = (f"SELECT token, withdrawal FROM {source.table(schema.attempts)}" for source in (one, other))
    is_marked = same_id and (schema.IS_BACKUP in one.counters or schema.IS_BACKUP in other.counters)
    if not is_marked and not cursor.all(f"SELECT token FROM ({mine}) INTERSECT SELECT token FROM ({theirs}) LIMIT 1"):
        return False
    news = "FROM ({}) a ANTI JOIN ({}) b ON a.token = b.token AND (a.withdrawal IS NULL OR a.withdrawal = b.withdrawal)"
    return not all(cursor.all(news.format(*pair) + " LIMIT 1") for pair in ((mine, theirs), (theirs, mine)))
