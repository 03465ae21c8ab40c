"""An engine whose file is one of a set, and the stamp that says which."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sa
from msgspec.structs import replace

from replaydb import _protocol as p
from replaydb._core.arrays import Array
from replaydb._engine.dispatch import Call
from replaydb._engine.engine import Engine
from replaydb._engine.handlers.rows import filtered
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.maintenance.backup import write_backup
from replaydb._engine.query import joins
from replaydb._engine.rows.context import Stale
from replaydb._engine.storage import schema, store_file, upgrade
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._errors import QueryFailed, StorageFailed

# Shard 0 gives out every id, so the others' counters start above any that it will reach.
_BEYOND_ALL_IDS = 2**62
_COUNTERS = (schema.SHARD_NUMBER, "shard_count", "shard_set")


class Stamp(NamedTuple):
    number: int
    of: int
    store: int  # random, and the same in all the shards of a store


def create(path: Path, stamp: Stamp) -> None:
    counters = [*zip(_COUNTERS, stamp, strict=True), (schema.NEXT_ID, _BEYOND_ALL_IDS if stamp.number else 1)]
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        upgrade.upgrade(draft := Path(scratch) / "new.duckdb")
        with store_file.attached(draft) as duck:
            Cursor(duck).execute(sa.insert(schema.counters).values(counters))
            duck.execute(f"CHECKPOINT {store_file.ALIAS}")
        store_file.replace(draft, path)


def stamp_in(cursor: Cursor) -> Stamp | None:
    counters = dict(cursor.all(f"FROM {name_of(schema.counters)}"))
    return Stamp(*(counters[name] for name in _COUNTERS)) if _COUNTERS[0] in counters else None


class _Rehearsed(Exception):
    pass


class ShardEngine(Engine):
    """It answers three requests in the way that the router needs to combine them."""

    def stamp(self) -> Stamp | None:
        return self._store.database.read(stamp_in)

    def rehearse(self, request: p.Open | p.Define) -> None:
        """Raise if the change would be refused, and change nothing."""
        with suppress(_Rehearsed), self._store.exclusive() as cursor:
            self._store.registry.change(cursor, request)
            raise _Rehearsed

    def _handle(self, call: Call, request: p.Request[Any]) -> Any:
        if filter := getattr(request, "filter", None):
            _check_filter(call, request.name, filter)  # type: ignore[attr-defined]
        while True:
            with suppress(Stale):
                match request:
                    case p.Sample():
                        return _sample(call, request)
                    case p.Recent():
                        return _recent(call, request)
                    case p.Backup():
                        return _backup(call, Path(request.destination))
                return super()._handle(call, request)


def _check_filter(call: Call, name: str, filter: p.Filter) -> None:
    """A shard knows only its own actions' parameters and children."""
    with call.store.lock:
        entry = call.store.registry.entry(name)
    if named := joins.history_columns(entry, call.store.queries.mentions, filter.where).keys() & {"params", "children"}:
        raise QueryFailed(
            f"On shards, where= cannot use {min(named)}. Test the action itself, as in (action ->> 'depth')::INT > 5, "
            "or merge the shards."
        )


def _sample(call: Call, request: p.Sample) -> p.Drawn:
    """`min_size` is for the whole, so it holds nobody here. Probabilities are over just what Weigh counts."""

    def draw(collection: LiveBuffer, allowed: Callable[[], Array | None]) -> p.Drawn:
        collection.sampler.prepare(request)
        exact = replace(request, exact=True) if request.narrows_starts and request.prioritized else request
        return collection.sample(exact, allowed())

    return filtered(call, request.name, request.filter, draw)


def _recent(call: Call, request: p.Recent) -> p.Drawn:
    """With each record's time of arrival in `lengths`."""
    store = call.store
    with store.committer.quiet():
        search = store.registry.search(request.name)
        window = search.entry.table("recent")
        times = store.database.writer.all(f"SELECT time FROM {window.name} WHERE {window.scope} ORDER BY seq")
        drawn = search.recent(request.count)
    drawn.lengths = np.maximum.accumulate(np.array(times, np.int64).ravel())[len(times) - len(drawn.rows) :].tobytes()
    return drawn


def _backup(call: Call, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageFailed(
            f"Shards are backed up to a folder, and {folder} cannot be one: {error.strerror}."
        ) from None
    store = call.store
    store.write_back()
    write_backup(store.database, store.committer, store.row_groups, folder / store.database.path.name)
