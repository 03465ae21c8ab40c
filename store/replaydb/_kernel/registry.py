"""The collections by name: loading them on first use, and creating, changing and dropping them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import sqlalchemy as sa
from msgspec.structs import replace

from replaydb._core import settings as settings_rules
from replaydb._core.arguments import first_few, label
from replaydb._core.errors import InvalidInput, NotFound
from replaydb._core.rows.fields import Spec, check_specs, merge, stretched
from replaydb._core.settings import OWN_FIELDS, KindName, Settings, objective_fields, shown_fields
from replaydb._kernel.checkpoints import Checkpoints, Rewinder
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.commit.changes import Mark
from replaydb._kernel.holds import SORTS, Holdings
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.protocol import Define, Description, Open, Stats
from replaydb._kernel.rows.context import Context
from replaydb._kernel.storage import catalog, schema
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.kept import Keeper, kept_bytes, records_of, rows_of

H = TypeVar("H", bound=Holdings)

_DDL_BYTES = 2**16  # about what a view and its comments add to the write-ahead log
_LARGEST_INSIDE = 256  # bytes; a record has room for a late field of up to this even where it is absent

Plan = tuple[KindName, Settings, tuple[Spec, ...]]


class Registry:
    """Every method needs the lock, and those that take a cursor need the committer's exclusive section.

    A change of settings or fields is made in the file, and the collection is then loaded again. That is
    rare, and leaves one way to arrive at a live state.
    """

    def __init__(self, context: Context, entries: dict[str, Entry]) -> None:
        """It fills `entries` from the catalog, and keeps it up to date for those who share it."""
        self.settings_version = 0
        self.loaded: dict[str, LiveCollection] = {}
        self.context, self.entries = context, entries
        self.reset()

    def reset(self) -> None:
        """Forget the live state and start again from the file."""
        for name in list(self.loaded):
            self._unload(name)
        committer = self.context.committer
        stored = committer.read(catalog.load)
        self.entries.clear()
        self.entries.update(stored)
        self.holdings = committer.read(lambda cursor: {sort: sort(self, cursor) for sort in SORTS})
        self.checkpoints = committer.read(lambda cursor: Checkpoints(committer, cursor))

    def held(self, sort: type[H]) -> H:
        return cast("H", self.holdings[sort])

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise NotFound(
                f"The store has nothing named {name!r}. It holds {first_few(self.entries) or 'nothing yet'}."
            )
        return self.entries[name]

    def get(self, name: str) -> LiveCollection:
        if (collection := self.loaded.get(name)) is None:
            if not KINDS[(entry := self.entry(name)).kind].has_rows:
                raise other_kind(entry, "a collection of rows")
            collection = self.loaded[name] = self.context.committer.read(lambda cursor: self._load(cursor, entry))
            for holdings in self.holdings.values():
                holdings.loaded(collection)
        return collection

    def get_of_kind(self, name: str, kind: str) -> Any:
        """The caller knows the class of that kind's collections."""
        if (collection := self.get(name)).entry.kind != kind:
            raise other_kind(collection.entry, KINDS[kind].article)
        return collection

    def stats(self, *, load: bool, name: str | None = None) -> dict[str, Stats]:
        """Of one collection or all. Without `load`, only of those that are loaded."""
        entries = list(self.entries.values()) if name is None else [self.entry(name)]
        return {e.name: stats for e in entries if (stats := KINDS[e.kind].stats(self, e, load=load))}

    def load_logged(self, entries: list[Entry], mark: Mark) -> None:
        """Load those of the collections that have a packed log, which after a kill is ahead of the rows."""
        if unloaded := [entry for entry in entries if entry.name not in self.loaded]:
            logged = sa.select(schema.usage.c.collection).where(schema.usage.c.kind == mark).distinct()
            numbers = {number for (number,) in self.context.committer.read(lambda cursor: cursor.all(logged))}
            for entry in unloaded:
                if entry.id in numbers:
                    self.get(entry.name)

    def name_of(self, collection: int) -> str:
        return next(entry.name for entry in self.entries.values() if entry.id == collection)

    def _load(self, cursor: Cursor, entry: Entry) -> LiveCollection:
        collection = KINDS[entry.kind].live(self, entry)
        try:
            collection.load(cursor)
        except BaseException:
            collection.close()
            raise
        return collection

    def _unload(self, name: str) -> None:
        if (collection := self.loaded.pop(name, None)) is not None:
            for holdings in self.holdings.values():
                holdings.unloaded(collection)
            collection.close()
        self.context.announce()

    def describe(self, name: str) -> Description:
        return self.entry(name).description

    def plan(self, request: Open | Define) -> Plan | None:
        """What the collection would become, or None if it is so already. It raises if the change is refused."""
        if isinstance(request, Define):
            entry = self.entry(request.name)
            if request.kind and request.kind != entry.kind:
                raise other_kind(entry, KINDS[request.kind].article)
            plan = entry.kind, entry.settings, _with_learned(entry, request.fields)
        elif request.kind is None:
            self.entry(request.name)
            return None
        else:
            plan = _opened(self.entries.get(label("A collection's name", request.name)), request, request.kind)
        if not (kind := KINDS[plan[0]]).has_rows:
            raise InvalidInput(f"{kind.article.capitalize()} is made and changed only by {kind.opener(request.name)}.")
        stored = self.entries.get(request.name)
        if stored and plan == (stored.kind, stored.settings, stored.specs):
            return None
        check_specs(plan[2])
        settings_rules.check_fields(*plan)
        return plan

    def change(self, cursor: Cursor, request: Open | Define) -> None:
        if (plan := self.plan(request)) is None:
            return
        kind, settings, specs = plan
        self.context.committer.spill(always=True)
        old = self.entries.get(request.name)
        if old:
            keeper = Keeper(cursor)
            keeper.keep(records_of(schema.collections), "copied", f"id = {old.id}")
            if any(before.dtype != after.dtype for before, after in zip(old.specs, specs, strict=False)):
                keeper.keep(rows_of(old.table_name), "copied", f"collection = {old.id}")  # their values will move
            with keeper.rewriting(records_of(schema.fields), f"collection = {old.id}"):
                self.entries[request.name] = catalog.save(cursor, old, settings, specs)
            self.context.committer.pending.nbytes += _DDL_BYTES
        else:
            self.create(cursor, request.name, kind, settings, specs)
        self._unload(request.name)
        if old:
            self.settings_version += old.settings != settings
            if isinstance(request, Open) and old.settings != settings:
                self.get(request.name).limits.apply(request.shrink)
            elif settings.budget:
                self.get(request.name).limits.check_room()
                self.get(request.name).limits.enforce()

    def create(
        self, cursor: Cursor, name: str, kind: KindName, settings: Settings, specs: tuple[Spec, ...] = ()
    ) -> Entry:
        blank = catalog.create(cursor, self.entries, name, kind, settings)
        self.entries[name] = catalog.save(cursor, blank, settings, specs)
        Keeper(cursor).created(blank.id)
        self.context.committer.pending.nbytes += _DDL_BYTES
        return self.entries[name]

    def adopt(self, cursor: Cursor, entry: Entry) -> None:
        """A collection has been put in the file whole."""
        Keeper(cursor).created(entry.id)
        self.entries[entry.name] = entry
        for later in [other for other in self.entries.values() if other.id > entry.id]:  # keep them oldest first
            self.entries[later.name] = self.entries.pop(later.name)
        self.context.committer.pending.nbytes += _DDL_BYTES
        self.settings_version += 1

    def clear(self, cursor: Cursor, name: str) -> None:
        self.context.committer.pending.freed_bytes += self.get(name).nbytes
        entry = self.entry(name)
        Keeper(cursor).keep_all(entry.id, entry.table_name, catalog.CLEARED)
        catalog.clear(cursor, entry)
        self._unload(name)

    def drop(self, cursor: Cursor, name: str) -> list[Callable[[Entry], None]]:
        """Returns the ways to pass what was held in it to a collection that is restored in its place."""
        entry = self.entry(name)
        heirs = self._end_holds(entry)
        if KINDS[entry.kind].has_rows:
            self.context.committer.pending.freed_bytes += self.get(name).nbytes
        Keeper(cursor).keep_all(entry.id, entry.table_name, schema.tables())
        catalog.drop(cursor, entry)
        self._unload(name)
        del self.entries[name]
        self.settings_version += 1
        return heirs

    def _end_holds(self, entry: Entry) -> list[Callable[[Entry], None]]:
        return [heir for holdings in self.holdings.values() if (heir := holdings.dropped(entry))]

    def rewind(self, cursor: Cursor, rewinder: Rewinder) -> None:
        committer = self.context.committer
        for entry in rewinder.affected:
            self._end_holds(entry)
            self._unload(entry.name)
        committer.spill(always=True)
        committer.pending.freed_bytes += sum(kept_bytes(cursor).values())  # as a guess at what took their place
        rewinder.run()
        rewound = catalog.load(cursor)
        self.entries.clear()
        self.entries.update(rewound)
        self.checkpoints = Checkpoints(committer, cursor)
        self.settings_version += 1


def other_kind(entry: Entry, wanted: str) -> InvalidInput:
    kind = KINDS[entry.kind]
    return InvalidInput(
        f"{entry.name!r} is {kind.article}, not {wanted}. Open it with {kind.opener(entry.name)}, or use another name."
    )


def _with_learned(entry: Entry, offered: tuple[Spec, ...]) -> tuple[Spec, ...]:
    check_specs(offered)
    specs = merge(entry.specs, offered)
    if KINDS[entry.kind].stretches and not entry.settings.declared:
        specs = stretched(specs, [spec for spec in offered if spec.ragged])
    if entry.settings.declared and (new := shown_fields(entry.kind, specs[len(entry.specs) :])):
        raise InvalidInput(
            f"Field {new[0].name!r} is not one of the fields declared for {entry.name!r}: "
            f"{', '.join(spec.name for spec in shown_fields(entry.kind, entry.specs))}."
        )
    return _with_late(entry, entry.settings, specs)


def _with_late(entry: Entry, settings: Settings, specs: tuple[Spec, ...]) -> tuple[Spec, ...]:
    """Mark the new fields that earlier rows may lack. The rows are not counted, so that all shards agree."""
    if not KINDS[entry.kind].has_had_rows(entry):
        return specs

    def marked(spec: Spec) -> Spec:
        if spec.variable:
            return spec
        if spec.nbytes > _LARGEST_INSIDE and spec.path != (settings.embedding,) and KINDS[entry.kind].keeps_apart(spec):
            return replace(spec, late="apart")
        return spec if settings.evict == "none" else replace(spec, late="inside")  # a queue keeps room for updates

    return specs[: len(entry.specs)] + tuple(map(marked, specs[len(entry.specs) :]))


def _opened(entry: Entry | None, request: Open, kind: KindName) -> Plan:
    if entry and entry.kind != kind:
        raise other_kind(entry, KINDS[kind].article)
    changes = request.settings | ({} if request.fields is None else {"declared": True})
    settings = settings_rules.changed(kind, entry.settings if entry else None, changes, entry.specs if entry else ())
    own = OWN_FIELDS[kind] + objective_fields(settings)
    specs = entry.specs if entry else own
    if request.fields is None:
        return kind, settings, specs
    declared = {spec.path: spec for spec in request.fields}
    if clash := {spec.path[0] for spec in own} & {path[0] for path in declared}:
        raise settings_rules.reserved_name(min(clash))
    for spec in shown_fields(kind, specs[len(own) :]):
        wanted = declared.get(spec.path)
        if wanted is None or wanted.describe() != spec.describe():
            raise InvalidInput(
                f"Field {spec.name!r} is stored as {spec.describe()}, but fields= "
                f"{'leaves it out' if wanted is None else 'says ' + wanted.describe()}. "
                "Omit fields=, or use another name."
            )
        declared[spec.path] = replace(wanted, late=spec.late)
    specs = own + tuple(({spec.path: spec for spec in specs[len(own) :]} | declared).values())
    return kind, settings, _with_late(entry, settings, specs) if entry else specs
