"""Making one file from several. The sources are only read, and the result appears whole or not at all."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import duckdb
from msgspec.structs import replace

from replaydb import _platform
from replaydb._core import state_codec
from replaydb._engine.maintenance.check import Recount
from replaydb._engine.merge import copies, plan, sources
from replaydb._engine.merge.copying import Copier
from replaydb._engine.storage import catalog, schema, store_file, upgrade
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.entry import Entry
from replaydb._errors import BadFile, InvalidInput, StorageFailed
from replaydb._protocol import USER_STATE, Stats


def merge(
    out: Path, paths: Sequence[Path], memory_limit: int, *, partial: bool, first_state: bool, conflicts: str | None
) -> list[Stats]:
    """The caller holds every file's lock."""
    if out.exists():
        raise InvalidInput(f"{out} exists already. Remove it, or give another path.")
    store_file.check_before_opening(out, readonly=False, create=True)
    try:
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.merging-") as scratch:
            upgrade.upgrade(draft := Path(scratch) / "merged.duckdb")
            files = {path: sources.readable(path, Path(scratch) / str(n), memory_limit) for n, path in enumerate(paths)}
            with closing(
                store_file.connect(draft, memory_limit=f"{memory_limit}B", temp_directory=f"{scratch}/s")
            ) as duck:
                totals = _fill(Cursor(duck), files, partial, first_state, conflicts)
                duck.execute(f"CHECKPOINT {store_file.ALIAS}")
            _platform.share_like(min(paths, key=lambda path: (path.stat().st_mode & 0o077).bit_count()), draft)
            _platform.sync(draft)
            store_file.replace(draft, out)
    except duckdb.Error as error:
        raise StorageFailed(f"Nothing was merged. Check the disk's room and memory_limit: {error}") from error
    return totals


def _fill(
    cursor: Cursor, files: dict[Path, Path], partial: bool, first_state: bool, conflicts: str | None
) -> list[Stats]:
    attached, next_id = sources.attach(cursor, files, partial)
    plans = plan.collections(cursor, attached)
    copies.refuse_copies(cursor, attached, plans)
    _copy_state(cursor, attached, first_state)
    entries: dict[str, Entry] = {}
    copier = Copier(cursor, conflicts)
    cursor.execute("BEGIN")
    for merged in plans:
        blank = catalog.create(cursor, entries, merged.name, merged.kind, merged.settings)
        entries[merged.name] = catalog.save(cursor, blank, merged.settings, merged.specs)
    cursor.execute("COMMIT")
    for merged in plans:
        copier.copy(entries[merged.name], merged.parts)
    cursor.execute(
        f"INSERT INTO {name_of(schema.counters)} VALUES ('next_id', ?), ('{schema.IS_MERGED}', 1)", [next_id]
    )
    _make_room(cursor, entries)
    recount = Recount(cursor, entries.values(), thorough=True)
    if problem := next(recount.problems({}, next_id), None):
        raise BadFile(f"Nothing was merged, since the result would be unsound: {problem} Check each of the stores.")
    return [recount.stats(entry) for entry in entries.values()]


def _make_room(cursor: Cursor, entries: dict[str, Entry]) -> None:
    """A search that has just been upgraded may be a little over its budget, and a merge keeps every row."""
    searches = [entry for entry in entries.values() if entry.kind == "search" and entry.settings.budget]
    recount = Recount(cursor, searches, thorough=False)
    for entry in searches:
        if (held := recount.stats(entry).bytes) > (entry.settings.budget or held):
            entries[entry.name] = catalog.save(cursor, entry, replace(entry.settings, budget=held), entry.specs)


def _copy_state(cursor: Cursor, attached: Sequence[sources.InputStore], first_state: bool) -> None:
    """The package's own keys may name ids, so they are kept only from the store whose ids stay as they are.

    Every store's record of its imports is kept, so that a script which runs again does not import its files twice.
    So is that of the episodes whose actions it has converted.
    """
    every = " UNION ALL ".join(
        f"SELECT *, {source.number} AS source FROM {source.table(schema.state)} "
        f"WHERE regexp_matches(key, '^({USER_STATE}|imports|sb3-converted):') OR {not source.id_offset}"
        for source in attached
    )
    clashes = cursor.all(
        f"SELECT key FROM ({every}) WHERE starts_with(key, '{USER_STATE}:') GROUP BY key "
        "HAVING count(DISTINCT value) > 1 ORDER BY key LIMIT 9"
    )
    if clashes and not first_state:
        keys = ", ".join(repr(key.partition(":")[2]) for (key,) in clashes)
        raise InvalidInput(
            f"The stores have different values in db.state for {keys}. "
            "To keep those of the store listed first, pass first_state=True (--first-state)."
        )
    cursor.execute(f"DELETE FROM {name_of(schema.state)} WHERE key IN (SELECT key FROM ({every}))")
    cursor.execute(
        f"INSERT INTO {name_of(schema.state)} SELECT key, arg_min(value, source), arg_min_null(readable, source) "
        f"FROM ({every}) GROUP BY key"
    )
    _note_end_of_older_episodes(cursor, attached)


def _note_end_of_older_episodes(cursor: Cursor, attached: Sequence[sources.InputStore]) -> None:
    """A source may have been upgraded just now, which must not make the others' later episodes pass for older."""
    key, ends = "format:0003", []
    for source in attached:
        until = cursor.one(f"SELECT value FROM {source.table(schema.state)} WHERE key = '{key}'")
        older = f"started < {int(state_codec.decode_value(until)) if until else 0}"
        ends.append(cursor.one(f"SELECT max(started) + 1 FROM {source.table(schema.episodes)} WHERE {older}") or 0)
    if any(ends):
        value = state_codec.encode_value(max(ends)).hex()
        cursor.execute(f"UPDATE {name_of(schema.state)} SET value = unhex('{value}') WHERE key = '{key}'")
