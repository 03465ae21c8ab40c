"""Taking a collection from other stores into an open one, in one transaction.

A collection of the name that is there already is one more source, whose ids stay as they are.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

from replaydb._core.errors import Busy, InvalidInput, StorageFailed
from replaydb._core.settings import shown_fields
from replaydb._core.shard_limits import DIVIDED
from replaydb._kernel import protocol as p
from replaydb._kernel.copying import plan, sources
from replaydb._kernel.copying.copier import Target
from replaydb._kernel.copying.plan import SourcePart
from replaydb._kernel.copying.sources import InputStore
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.registry import Registry, other_kind
from replaydb._kernel.storage import catalog, schema, store_file, views
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.database import Database
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.kept import Keeper, records_of

_LIMITS = (*DIVIDED, "keep_codes", "names")  # which a merge loosens, and an import must not


def attached(request: p.TakeIn, database: Database) -> AbstractContextManager[list[InputStore]]:
    """The files stay, for another try of the request."""
    copies = {Path(path): Path(copy) for path, copy in request.files.items()}

    def bring(path: Path, folder: Path) -> Path:
        if not (file := copies[path]).exists():
            raise StorageFailed("The store's owner was replaced during the import, and nothing was changed. Repeat it.")
        return file if file.is_relative_to(database.scratch) else store_file.copy_with_logs(file, folder)

    return sources.attached_to(database, list(copies), bring, "imported")


def ids_needed(stores: Sequence[InputStore]) -> int:
    return sum(store.highest_id + 1 for store in stores)


class Intake:
    """It runs in the committer's exclusive section."""

    def __init__(self, cursor: Cursor, registry: Registry, request: p.TakeIn) -> None:
        self._cursor, self._registry, self._request = cursor, registry, request
        self._committer = registry.context.committer

    def run(self, path: Path, stores: Sequence[InputStore], first_id: int) -> None:
        request, parts = self._request, []
        for store in stores:
            store.store, store.id_offset = store.number, first_id
            first_id += store.highest_id + 1
            parts.append(SourcePart(store, store.entries[request.source]))
        kind = parts[0].entry.kind
        if (old := self._registry.entries.get(request.name)) and old.kind != kind:
            raise other_kind(old, KINDS[kind].article)
        if old:
            self._refuse_if_in_use(old)
            self._change(request.settings, request.shrink)
            old = self._registry.entry(request.name)
        self._committer.spill(always=True)
        number = len(stores) + 1 if request.conflicts == "replace" else 0  # the lowest is the "first"
        here = InputStore(number, store_file.ALIAS, path, dict(self._registry.entries), None, 0, {})
        parts = [SourcePart(here, old), *parts] if old else parts
        self._copy_state(kind, [here, *stores])
        self._copy(self._planned(parts, old), old)
        limits = {name: getattr(old.settings, name) for name in _LIMITS} if old else request.settings
        settings = self._registry.entry(request.name).settings
        changes = {name: value for name, value in limits.items() if value != getattr(settings, name)}
        self._change(changes, request.shrink or changes.get("evict", settings.evict) != "none")

    def _change(self, settings: dict[str, object], shrink: bool) -> None:
        if settings:
            entry = self._registry.entry(self._request.name)
            self._registry.change(self._cursor, p.Open(entry.name, entry.kind, settings, None, shrink))

    def _refuse_if_in_use(self, old: Entry) -> None:
        for table, care in schema.tables().items():
            held = (care.disowned or "").partition(" WHERE ")[2]
            if held and self._cursor.all(f"FROM {name_of(table)} WHERE collection = {old.id} AND {held} LIMIT 1"):
                raise Busy(
                    f"{old.name!r} has {table.name} under way, so nothing was imported. Import before its workers "
                    "start or after they have stopped, or into another name."
                )

    def _planned(self, parts: list[SourcePart], old: Entry | None) -> plan.Merged:
        name = self._request.name
        (merged,) = plan.collections(self._cursor, [replace(part.source, entries={name: part.entry}) for part in parts])
        if old and old.settings.declared:
            known = {spec.path for spec in old.specs}
            if new := [spec for spec in shown_fields(old.kind, merged.specs) if spec.path not in known]:
                raise InvalidInput(f"Field {new[0].name!r} is not one of the fields declared for {old.name!r}.")
        for one, other in () if self._request.again else combinations(parts, 2):
            if KINDS[merged.kind].copier.overlap(self._cursor, one, other):
                raise InvalidInput(
                    f"{one.source.path} and {other.source.path} hold some of the same rows, as a backup or a copy "
                    "does, so nothing was imported. To count those twice, pass again=True (--again)."
                )
        return merged

    def _copy(self, merged: plan.Merged, old: Entry | None) -> None:
        cursor, registry = self._cursor, self._registry
        blank = catalog.create(cursor, registry.entries, merged.name, merged.kind, merged.settings)
        blank = replace(blank, sql_name=old.sql_name) if old else blank
        conflicts = "first" if self._request.conflicts in ("keep", "replace") else self._request.conflicts
        target = Target(cursor, conflicts, self._committer.next_number())
        entry = catalog.save(cursor, blank, merged.settings, merged.specs)
        entry = KINDS[merged.kind].copier(target, entry, merged.parts).copy()
        self._committer.number_after(target.number)
        for (table,) in cursor.all(
            "SELECT table_name FROM duckdb_tables() WHERE temporary AND table_name ^@ 'merged_'"
        ):
            cursor.duck.execute(f"DROP TABLE temp.main.{table}")
        if old:
            registry.drop(cursor, old.name)
            views.create(cursor, entry)
        registry.adopt(cursor, entry)

    def _copy_state(self, kind: str, stores: Sequence[InputStore]) -> None:
        """What the package itself keeps in the state about collections of this kind."""
        copier, state = KINDS[kind].copier, name_of(schema.state)
        scopes = " OR ".join(f"key ^@ '{scope}:'" for scope in KINDS[kind].state_scopes) or "false"
        with Keeper(self._cursor).rewriting(records_of(schema.state), f"({scopes})"):
            copier.state_copied(self._cursor, stores)
            for scope, store in product(copier.kept_scopes, stores[1:]):
                self._cursor.execute(
                    f"""INSERT INTO {state} SELECT '{scope}:' || md5(value), value, readable
                    FROM {store.table(schema.state)} WHERE key ^@ '{scope}:'
                    AND value NOT IN (SELECT value FROM {state} WHERE key ^@ '{scope}:')"""
                )
