"""The collections by name: loading them on first use, and creating, changing and dropping them."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from replaydb._core import settings as settings_rules
from replaydb._core.arguments import label
from replaydb._core.rows.fields import Spec, check_specs, merge
from replaydb._core.search.columns import stretched
from replaydb._core.settings import OWN_FIELDS, Kind, Settings, objective_fields, shown_fields
from replaydb._engine.commit.changes import Mark
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.episode_log import EpisodeLog
from replaydb._engine.kinds.episodes import LiveEpisodes
from replaydb._engine.kinds.groups.collection import LiveGroups
from replaydb._engine.kinds.groups.leases import Leases
from replaydb._engine.kinds.search.claims import Claims
from replaydb._engine.kinds.search.collection import LiveSearch
from replaydb._engine.kinds.study.studies import Studies
from replaydb._engine.rows.context import Context
from replaydb._engine.storage import catalog, schema
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry
from replaydb._errors import InvalidInput, NotFound
from replaydb._protocol import CreateStudy, Define, Description, Open

_ARTICLES = {"buffer": "a buffer", "search": "a search", "episodes": "an episode set", "study": "an Optuna study"}

_DDL_BYTES = 2**16  # about what a view and its comments add to the write-ahead log
_LARGEST_INSIDE = 256  # bytes; a record has room for a late field of up to this even where it is absent

Plan = tuple[Kind, Settings, tuple[Spec, ...]]


class Registry:
    """Every method needs the lock, and those that take a cursor need the committer's exclusive section.

    A change of settings or fields is made in the file, and the collection is then loaded again. That is
    rare, and leaves one way to arrive at a live state.
    """

    def __init__(self, context: Context, entries: dict[str, Entry]) -> None:
        """It fills `entries` from the catalog, and keeps it up to date for those who share it."""
        self.settings_version = 0
        self.loaded: dict[str, LiveBuffer] = {}
        self._context, self.entries = context, entries
        self.reset()

    def reset(self) -> None:
        """Forget the live state and start again from the file."""
        for name in list(self.loaded):
            self._unload(name)
        committer = self._context.committer
        stored = committer.read(catalog.load)
        self.entries.clear()
        self.entries.update(stored)
        self.claims = committer.read(lambda cursor: Claims(committer, cursor))
        self.leases = committer.read(lambda cursor: Leases(self._context, cursor))
        self.episode_log = committer.read(lambda cursor: EpisodeLog(committer, cursor))
        self.studies = Studies(committer, self.entries)

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            names = ", ".join(map(repr, list(self.entries)[:10])) + ", ..." * (len(self.entries) > 10)
            raise NotFound(f"The store has nothing named {name!r}. It holds {names or 'nothing yet'}.")
        return self.entries[name]

    def get(self, name: str) -> LiveBuffer:
        if (collection := self.loaded.get(name)) is None:
            if (entry := self.entry(name)).kind == "study":
                raise _other_kind(entry, "buffer")
            collection = self.loaded[name] = self._context.committer.read(lambda cursor: self._load(cursor, entry))
            self.leases.loaded(collection)
        return collection

    def search(self, name: str) -> LiveSearch:
        if not isinstance(collection := self.get(name), LiveSearch):
            raise _other_kind(collection.entry, "search")
        return collection

    def episodes(self, name: str) -> LiveEpisodes:
        if not isinstance(collection := self.get(name), LiveEpisodes):
            raise _other_kind(collection.entry, "episodes")
        return collection

    def load_logged(self, entries: list[Entry], mark: Mark) -> None:
        """Load those of the collections that have a packed log, which after a kill is ahead of the rows."""
        if unloaded := [entry for entry in entries if entry.name not in self.loaded]:
            logged = sa.select(schema.usage.c.collection).where(schema.usage.c.kind == mark).distinct()
            numbers = {number for (number,) in self._context.committer.read(lambda cursor: cursor.all(logged))}
            for entry in unloaded:
                if entry.id in numbers:
                    self.get(entry.name)

    def name_of(self, collection: int) -> str:
        return next(entry.name for entry in self.entries.values() if entry.id == collection)

    def _load(self, cursor: Cursor, entry: Entry) -> LiveBuffer:
        collection: LiveBuffer
        if entry.kind == "search":
            collection = LiveSearch(self._context, entry, self.claims)
        elif entry.kind == "episodes":
            collection = LiveEpisodes(self._context, entry, self.episode_log)
        elif entry.settings.group_by is not None:
            collection = LiveGroups(self._context, entry)
        else:
            collection = LiveBuffer(self._context, entry)
        try:
            collection.load(cursor)
        except BaseException:
            collection.close()
            raise
        return collection

    def _unload(self, name: str) -> None:
        if (collection := self.loaded.pop(name, None)) is not None:
            self.leases.unloaded(collection)
            self._context.promises.changed(name)
            collection.close()
        self._context.announce()

    def describe(self, name: str) -> Description:
        entry = self.entry(name)
        return Description(entry.kind, entry.settings, entry.layout.key, entry.sql_name)

    def plan(self, request: Open | Define) -> Plan | None:
        """What the collection would become, or None if it is so already. It raises if the change is refused."""
        if isinstance(request, Define):
            entry = self.entry(request.name)
            if request.kind and request.kind != entry.kind:
                raise _other_kind(entry, request.kind)
            plan = entry.kind, entry.settings, _with_learned(entry, request.fields)
        elif request.kind is None:
            self.entry(request.name)
            return None
        else:
            plan = _opened(self.entries.get(label("A collection's name", request.name)), request, request.kind)
        if plan[0] == "study":
            raise InvalidInput("A study is made and changed by Optuna, through replaydb.optuna.Storage.")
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
        self._context.committer.spill(always=True)
        old = self.entries.get(request.name)
        entry = old or catalog.create(cursor, self.entries, request.name, kind, settings)
        self.entries[request.name] = catalog.save(cursor, entry, settings, specs)
        self._context.committer.pending.nbytes += _DDL_BYTES
        self._unload(request.name)
        if old:
            self.settings_version += old.settings != settings
            if isinstance(request, Open) and old.settings != settings:
                self.get(request.name).apply_limits(request.shrink)
            elif settings.budget:
                self.get(request.name).check_room()
                self.get(request.name).enforce_limits()

    def check_study_name(self, name: str) -> None:
        if name:  # Optuna allows the empty one
            label("A study's name", name)
        if (entry := self.entries.get(name)) and entry.kind != "study":
            raise _other_kind(entry, "study")

    def create_study(self, cursor: Cursor, request: CreateStudy) -> None:
        score = "value" if len(request.directions) == 1 else None
        settings = replace(settings_rules.DEFAULTS["study"], score=score, goal=request.directions[0])
        blank = catalog.create(cursor, self.entries, request.name, "study", settings)
        entry = self.entries[request.name] = catalog.save(cursor, blank, settings, ())
        self.studies.create(entry, request)
        self._context.committer.pending.nbytes += _DDL_BYTES

    def adopt(self, entry: Entry) -> None:
        """A collection has been put in the file whole."""
        self.entries[entry.name] = entry
        for later in [other for other in self.entries.values() if other.id > entry.id]:  # keep them oldest first
            self.entries[later.name] = self.entries.pop(later.name)
        self._context.committer.pending.nbytes += _DDL_BYTES
        self.settings_version += 1

    def clear(self, cursor: Cursor, name: str) -> None:
        self._delete(cursor, name, catalog.clear)

    def drop(self, cursor: Cursor, name: str) -> None:
        number = self.entry(name).id
        for claim in self.claims.within(number):
            self.claims.end(claim.token)
        for lease in self.leases.within(number):
            self.leases.end(lease.token)
        for episode in [episode for episode in self.episode_log.open.values() if episode.collection == number]:
            del self.episode_log.open[episode.episode]
        if self.entry(name).kind == "study":
            self._context.committer.pending.freed_bytes += self.studies.trials(number).totals.nbytes
            catalog.drop(cursor, self.entry(name))
            self.studies.forget(number)
        else:
            self._delete(cursor, name, catalog.drop)
        del self.entries[name]
        self.settings_version += 1

    def _delete(self, cursor: Cursor, name: str, delete: Callable[[Cursor, Entry], Any]) -> None:
        self._context.committer.pending.freed_bytes += self.get(name).nbytes
        delete(cursor, self.entry(name))
        self._context.promises.edited(name)
        self._unload(name)


def _other_kind(entry: Entry, wanted: str) -> InvalidInput:
    opener = "replaydb.optuna.Storage" if entry.kind == "study" else f"db.{entry.kind}({entry.name!r})"
    return InvalidInput(
        f"{entry.name!r} is {_ARTICLES[entry.kind]}, not {_ARTICLES[wanted]}. "
        f"Open it with {opener}, or use another name."
    )


def _with_learned(entry: Entry, offered: tuple[Spec, ...]) -> tuple[Spec, ...]:
    check_specs(offered)
    specs = merge(entry.specs, offered)
    if entry.kind == "search" and not entry.settings.declared:
        specs = stretched(specs, [spec for spec in offered if spec.ragged])
    if entry.settings.declared and (new := shown_fields(entry.kind, specs[len(entry.specs) :])):
        raise InvalidInput(
            f"Field {new[0].name!r} is not one of the fields declared for {entry.name!r}: "
            f"{', '.join(spec.name for spec in shown_fields(entry.kind, entry.specs))}."
        )
    return _with_late(entry, entry.settings, specs)


def _with_late(entry: Entry, settings: Settings, specs: tuple[Spec, ...]) -> tuple[Spec, ...]:
    """Mark the new fields that earlier rows may lack. The rows are not counted, so that all shards agree."""
    if not (entry.specs and (entry.kind != "episodes" or ("reward",) in entry.layout.number)):
        return specs

    def marked(spec: Spec) -> Spec:
        if spec.variable:
            return spec
        if spec.nbytes > _LARGEST_INSIDE and spec.path != (settings.embedding,) and entry.kind != "search":
            return replace(spec, late="apart")
        return spec if settings.evict == "none" else replace(spec, late="inside")  # a queue keeps room for updates

    return specs[: len(entry.specs)] + tuple(map(marked, specs[len(entry.specs) :]))


def _opened(entry: Entry | None, request: Open, kind: Kind) -> Plan:
    if entry and entry.kind != kind:
        raise _other_kind(entry, kind)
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
