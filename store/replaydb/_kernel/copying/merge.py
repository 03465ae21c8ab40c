"""Making one file from several. The sources are only read, and the result appears whole or not at all."""

import tempfile
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import duckdb

from replaydb._core import platform
from replaydb._core.errors import BadFile, InvalidInput, StorageFailed
from replaydb._kernel.check import problems, recounted
from replaydb._kernel.commit import recovery
from replaydb._kernel.copying import plan, sources
from replaydb._kernel.copying.copier import Target
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.protocol import IMPORT_STATE, USER_STATE, Stats
from replaydb._kernel.storage import catalog, schema, store_file, upgrade
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry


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
            files = {path: _readable(path, Path(scratch) / str(n), memory_limit) for n, path in enumerate(paths)}
            with store_file.attached(draft, memory_limit=f"{memory_limit}B", temp_directory=f"{scratch}/s") as duck:
                totals = _fill(Cursor(duck), files, partial, first_state, conflicts)
                duck.execute(f"CHECKPOINT {store_file.ALIAS}")
            platform.share_like(min(paths, key=lambda path: (path.stat().st_mode & 0o077).bit_count()), draft)
            platform.sync(draft)
            store_file.replace(draft, out)
    except duckdb.Error as error:
        raise StorageFailed(f"Nothing was merged. Check the disk's room and memory_limit: {error}") from error
    return totals


def _readable(path: Path, folder: Path, memory: int) -> Path:
    """The store's own file or, if it was killed or is of an older format, an up-to-date copy in the folder."""
    return recovery.current_copy(path, folder, memory) if recovery.needs_copy(path) else path


def _fill(
    cursor: Cursor, files: dict[Path, Path], partial: bool, first_state: bool, conflicts: str | None
) -> list[Stats]:
    attached, next_id = sources.attach(cursor, files, partial)
    plans = plan.collections(cursor, attached)
    _refuse_copies(cursor, attached, plans)
    _copy_state(cursor, attached, first_state)
    entries: dict[str, Entry] = {}
    target = Target(cursor, conflicts)
    cursor.execute("BEGIN")
    for merged in plans:
        blank = catalog.create(cursor, entries, merged.name, merged.kind, merged.settings)
        entries[merged.name] = catalog.save(cursor, blank, merged.settings, merged.specs)
    cursor.execute("COMMIT")
    for merged in plans:
        cursor.execute("BEGIN")
        entries[merged.name] = KINDS[merged.kind].copier(target, entries[merged.name], merged.parts).copy()
        cursor.execute("COMMIT")
    cursor.execute(
        f"INSERT INTO {name_of(schema.counters)} VALUES (?, ?), (?, 1)", [schema.NEXT_ID, next_id, schema.IS_MERGED]
    )
    if problem := next(problems(cursor, entries.values(), {}, next_id), None):
        raise BadFile(f"Nothing was merged, since the result would be unsound: {problem} Check each of the stores.")
    totals = recounted(cursor, entries.values())
    return [totals[name] for name in entries]


def _refuse_copies(cursor: Cursor, attached: Sequence[sources.InputStore], plans: Sequence[plan.Merged]) -> None:
    """A store and its backup or copy may be merged only if nothing counts twice, and each has gone its own way."""

    def refusal(one: sources.InputStore, other: sources.InputStore, harm: str) -> InvalidInput:
        return InvalidInput(
            f"Nothing was merged: {one.path} and {other.path} come from one store, as a backup or a copy does, and "
            f"{harm}. Give only the newer one. To go back to a backup, use restore."
        )

    for merged in plans:
        for one, other in combinations(merged.parts, 2):
            if one.source.store != other.source.store and KINDS[merged.kind].copier.overlap(cursor, one, other):
                raise refusal(one.source, other.source, f"what both hold of {merged.name!r} would count twice")
    for first, second in combinations(attached, 2):
        if first.store != second.store and any(k.copier.is_mere_copy(cursor, first, second) for k in KINDS.every()):
            raise refusal(first, second, "merging would add nothing but what one of them has since let go")


def _copy_state(cursor: Cursor, attached: Sequence[sources.InputStore], first_state: bool) -> None:
    """The package's own keys may name ids, so they are kept only from the store whose ids stay as they are.

    Every store's record of its imports is kept, so that a script which runs again does not import its files twice.
    """
    scopes = "|".join([USER_STATE, IMPORT_STATE, *(s for kind in KINDS.every() for s in kind.copier.kept_scopes)])
    every = " UNION ALL ".join(
        f"SELECT *, {source.number} AS source FROM {source.table(schema.state)} "
        f"WHERE regexp_matches(key, '^({scopes}):') OR {not source.id_offset}"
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
    for kind in KINDS.every():
        kind.copier.state_copied(cursor, attached)
