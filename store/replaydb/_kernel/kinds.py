"""Kinds of collection. Each feature registers one, and the kernel asks it wherever kinds differ."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from replaydb._core import features

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from pathlib import Path

    from replaydb._core.rows.fields import Spec
    from replaydb._kernel.check import Recount
    from replaydb._kernel.collection import LiveCollection
    from replaydb._kernel.copying.copier import Copier
    from replaydb._kernel.protocol import Stats
    from replaydb._kernel.query.mentions import Mentions
    from replaydb._kernel.registry import Registry
    from replaydb._kernel.storage.cursor import Cursor
    from replaydb._kernel.storage.entry import Entry


class _Kinds(dict[str, "Kind"]):
    def __missing__(self, name: str) -> Kind:
        return {kind.name: kind for kind in self.every()}[name]

    def every(self) -> list[Kind]:
        features.load("engine")
        return list(self.values())


KINDS = _Kinds()


class Kind:
    """Defining a subclass registers it. The defaults suit a collection of plain rows."""

    name: ClassVar[str]
    article: ClassVar[str]  # as in "'x' is a buffer"
    recount: ClassVar[type[Recount]]
    copier: ClassVar[type[Copier]]
    has_rows: ClassVar[bool] = True  # and so a live collection
    outlasts_clearing: ClassVar[bool] = False  # what was put in it is still known once its rows have been cleared
    rewinds: ClassVar[bool] = False  # checkpoints cover it, so its rows may be updated but never replaced
    state_scopes: ClassVar[tuple[str, ...]] = ()  # of state on all its collections' rows, which goes back with them
    stretches: ClassVar[bool] = False  # an array that comes with another length makes its field a list
    reuses_ids: ClassVar[bool] = True  # of dropped collections; if not, a restored one gets a new id too
    shared_table: ClassVar[str | None] = None  # it has the rows of all collections of the kind
    records_table: ClassVar[str | None] = None  # it has fields' columns too, and each `seq` is a record's number
    comments: ClassVar[dict[str, str]] = {}  # on the columns that it adds to its view

    def __init_subclass__(cls) -> None:
        KINDS[cls.name] = cls()

    def opener(self, name: str) -> str:
        """The call that opens such a collection."""
        return f"db.{self.name}({name!r})"

    # Live state

    def live(self, registry: Registry, entry: Entry) -> LiveCollection:
        """It is loaded next."""
        raise NotImplementedError

    def stats(self, registry: Registry, entry: Entry, *, load: bool) -> Stats | None:
        """None if it would have to be loaded, and may not be."""
        return registry.get(entry.name).stats() if load or entry.name in registry.loaded else None

    def has_had_rows(self, entry: Entry) -> bool:
        """Judged by its fields alone, so that all shards agree."""
        return bool(entry.specs)

    def keeps_apart(self, spec: Spec) -> bool:
        """Whether a large field that earlier rows lack may be held outside their records."""
        return True

    # In SQL

    def shown(self, entry: Entry, fields: dict[str, Any]) -> dict[str, Any]:
        """The columns of its view, given those that follow from its fields. A dict is a struct of expressions."""
        return fields

    def view_source(self, entry: Entry) -> str:
        """What follows FROM in its view. It has the stored rows as `r`."""
        return f"{entry.table_name} r WHERE r.collection = {entry.id} AND r.part IS NULL"

    def create_views(self, cursor: Cursor, entry: Entry) -> None:
        """Any beside the one that `views.create` makes for a collection with rows."""

    def drop_views(self, cursor: Cursor, entry: Entry) -> None: ...

    def check_on_shard(self, entry: Entry, mentions: Callable[[str], Mentions], where: str) -> None:
        """Refuse a condition that one shard cannot answer by itself."""

    # In the file

    def settings_changed(self, cursor: Cursor, old: Entry, entry: Entry) -> None: ...

    def row_sizes(self, entries: Sequence[Entry]) -> dict[str, str]:
        """For its other tables whose rows may be as large as users' own, the SQL for a row's size."""
        return {}

    def migrated(self, cursor: Cursor, entries: Sequence[Entry], path: Path) -> None:
        """The revisions have run on a file of an older format, whose commit log is still to be recovered."""

    def finish_upgrade(self, cursor: Cursor, entries: Sequence[Entry]) -> None:
        """Rewrite the data of an older format, now that the tables have all of it."""


def by_kind(entries: Iterable[Entry]) -> dict[Kind, list[Entry]]:
    found: dict[Kind, list[Entry]] = {}
    for entry in entries:
        found.setdefault(KINDS[entry.kind], []).append(entry)
    return found
