"""Requests about the store as a whole: its collections, SQL, checks and care of the file."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import duckdb
import msgspec
import sqlalchemy as sa

from replaydb import _protocol as p
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.handlers.rows import append
from replaydb._engine.handlers.searches import apply_record
from replaydb._engine.handlers.state import write_state
from replaydb._engine.handlers.studies import apply_spooled
from replaydb._engine.maintenance import restore
from replaydb._engine.maintenance.backup import compact_file, write_backup
from replaydb._engine.maintenance.check import Recount
from replaydb._engine.open_store import OpenStore
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.database import TRIES, is_out_of_memory
from replaydb._errors import AccessDenied, StorageFailed


@handles(p.Open, p.Define, locked=False)
def open_collection(call: Call, request: p.Open | p.Define) -> p.Description:
    store, registry = call.store, call.store.registry
    with store.lock:
        if call.client.readonly:
            registry.entry(request.name)
        if call.is_repeat or registry.plan(request) is None:
            return registry.describe(request.name)
    if call.client.readonly:
        raise AccessDenied(f"A read-only store cannot change the settings of {request.name!r}. Omit them.")
    with store.exclusive() as cursor:
        call.once(lambda: registry.change(cursor, request))
        return registry.describe(request.name)


@handles(p.Drop, p.Clear, locked=False)
def delete(call: Call, request: p.Drop | p.Clear) -> None:
    store, registry = call.store, call.store.registry
    with store.lock:
        if call.is_repeat:
            return
        registry.entry(request.name)

    def apply(cursor: Cursor) -> None:
        if (
            isinstance(request, p.Drop) or registry.entry(request.name).kind != "search"
        ):  # whose results outlast a clear
            _reset_imports(cursor, request.name)
        (registry.drop if isinstance(request, p.Drop) else registry.clear)(cursor, request.name)

    with store.exclusive() as cursor:
        call.once(lambda: apply(cursor))


def _reset_imports(cursor: Cursor, name: str, backup: str | None = None) -> None:
    """Forget which files the collection has had, or go back to what an attached backup says of that."""
    state, prefix = name_of(schema.state), f"{p.IMPORT_STATE}:[{msgspec.json.encode(name).decode()},"
    cursor.execute(f"DELETE FROM {state} WHERE starts_with(key, ?)", [prefix])
    if backup:
        cursor.execute(f"INSERT INTO {state} BY NAME FROM {backup}.{state} WHERE starts_with(key, ?)", [prefix])


@handles(p.ListNames)
def list_names(call: Call, request: p.ListNames) -> p.Texts:
    return p.Texts([name for name, entry in call.store.registry.entries.items() if request.kind in (None, entry.kind)])


@handles(p.ReserveIds, locked=False)
def reserve_ids(call: Call, request: p.ReserveIds) -> int:
    with call.store.lock:
        first, stored_in = call.store.ids.reserve(request.count)
    call.store.committer.commit(stored_in)
    return first


@handles(p.Flush, locked=False)
def flush(call: Call, request: p.Flush) -> None:
    call.store.committer.commit()
    call.store.committer.verify_place()


@handles(p.Goodbye, locked=False)
def goodbye(call: Call, request: p.Goodbye) -> None:
    store = call.store
    if call.client.applied > call.client.committed:
        store.committer.commit()  # if this fails, the client stays and can try again
    store.committer.commit(call.client.answered_in)
    with store.lock:
        held = store.release(call.client.holder, "released")
    if held:
        store.committer.commit()  # its process may live on, so the next owner could not tell that it has gone
    with store.lock:
        store.clients.leave(call.client)
    if not call.client.readonly:
        store.committer.verify_place()


@handles(p.Query, locked=False)
def query(call: Call, request: p.Query) -> p.Page:
    store = call.store
    store.write_back(store.queries.mentions(request.sql))
    with store.committer.acknowledged(store.committer.latest) as missing:
        return store.queries.run(call.client.holder.client, request, store.widest_row(), missing)


@handles(p.NextPage, locked=False)
def next_page(call: Call, request: p.NextPage) -> p.Page:
    if call.again:  # the page may have been sent already, and the next must not pass for it
        call.store.queries.cancel(request.token)
    return call.store.queries.next_page(request.token)


@handles(p.Cancel, locked=False)
def cancel(call: Call, request: p.Cancel) -> None:
    token = request.token or call.client.holder.client  # a filter runs under its client's name
    call.store.queries.cancel(token)
    call.store.spools.cancel(token)


@handles(p.Spool, locked=False)
def spool(call: Call, request: p.Spool) -> None:
    call.store.spools.add(call.client.holder.client, request)


@handles(p.ApplySpool, locked=False)
def apply_spool(call: Call, request: p.ApplySpool) -> None:
    store = call.store

    def apply(parts: Iterable[p.Spool], cursor: Cursor) -> None:
        for part in parts:
            match change := part.change:
                case p.Open() | p.Define():
                    store.registry.change(cursor, change)
                case p.Append():
                    append(call, change)
                    store.registry.get(change.name).check_room()
                case p.Record():
                    apply_record(call, change)
                case p.SetState():
                    write_state(call, change)
                case p.CreateStudy() | p.AddTrials():
                    apply_spooled(call, cursor, change)
            store.committer.spill()

    with store.lock:
        if call.is_repeat:
            return
    with store.spools.taken(request.token, request.count) as parts, store.exclusive() as cursor:
        call.once(lambda: apply(parts, cursor))


@handles(p.Summarize, locked=False)
def summarize(call: Call, request: p.Summarize) -> p.Summary:
    store, registry = call.store, call.store.registry
    with store.lock:
        entries = list(registry.entries.values())
        live = {name: collection.stats() for name, collection in registry.loaded.items()}
        live |= registry.studies.live_stats()
    if unloaded := [entry for entry in entries if entry.name not in live]:

        def count(cursor: Cursor) -> dict[str, p.Stats]:
            recount = Recount(cursor, unloaded, thorough=False)
            return {entry.name: recount.stats(entry) for entry in unloaded}

        live |= store.database.read(count)
    return p.Summary([live[entry.name] for entry in entries])


@handles(p.Check, locked=False)
def check(call: Call, request: p.Check) -> p.Texts:
    for attempt in range(TRIES):
        try:
            return p.Texts(_problems(call.store))
        except duckdb.Error as error:
            if not is_out_of_memory(error):
                return p.Texts([f"The file could not be read through: {error}"])
            if not call.store.database.relieve(error, attempt):
                break
    raise StorageFailed("The check ran out of memory, which says nothing of the file. Raise memory_limit.")


def _problems(store: OpenStore) -> list[str]:
    registry = store.registry
    with ExitStack() as stack:
        with store.committer.quiet():
            cursor = stack.enter_context(store.database.reading()).cursor
            cursor.execute("BEGIN TRANSACTION READ ONLY")
            cursor.all(sa.select(schema.counters))  # the snapshot starts with the first read
            entries, next_id = list(registry.entries.values()), store.ids.next
            live = {name: collection.stats() for name, collection in registry.loaded.items()}
            live |= registry.studies.live_stats()
        return list(Recount(cursor, entries, thorough=True).problems(live if store.database.writable else {}, next_id))


@handles(p.Backup, locked=False)
def backup(call: Call, request: p.Backup) -> None:
    if not call.client.holder.process:
        raise AccessDenied("A backup is written on the server's disk, so run `replaydb backup` on that host.")
    call.store.write_back()
    write_backup(call.store.database, call.store.committer, call.store.row_groups, Path(request.destination))


@handles(p.Restore, locked=False)
def restore_backup(call: Call, request: p.Restore) -> None:
    store = call.store
    if not call.client.holder.process:
        raise AccessDenied("A backup is read from the server's disk, so run `replaydb restore` on that host.")
    with store.lock:
        if call.is_repeat:
            return

    def apply(cursor: Cursor, source: restore.Backup) -> None:
        restore.Restorer(cursor, store.committer, store.registry, source).restore(request.names)
        for name in request.names or ():
            _reset_imports(cursor, name, source.alias)

    with restore.opened(Path(request.source), store.database) as source:
        source.chosen(request.names)
        with store.lock:
            _, stored_in = store.ids.reserve(max(1, source.next_id - store.ids.next))
        store.committer.commit(stored_in)
        with restore.tables_copied(source, request.names, store.database, store.committer), store.exclusive() as cursor:
            call.once(lambda: apply(cursor, source))
            store.ids.raise_floor(source.next_id)


@handles(p.Compact, locked=False)
def compact(call: Call, request: p.Compact) -> None:
    compact_file(call.store.database, call.store.committer, call.store.row_groups)
