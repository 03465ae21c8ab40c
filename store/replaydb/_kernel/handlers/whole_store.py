"""Requests about the store as a whole: its collections, SQL, checks and care of the file."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import duckdb
import sqlalchemy as sa

from replaydb._core.errors import AccessDenied, InvalidInput, StorageFailed
from replaydb._kernel import protocol as p
from replaydb._kernel.check import problems, recounted
from replaydb._kernel.checkpoints import number_of
from replaydb._kernel.copying import intake, restore
from replaydb._kernel.copying.backup import compact_file
from replaydb._kernel.dispatch import SPOOLED, Call, handles, handles_spooled
from replaydb._kernel.handlers.state import write_state
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.lock import unlocked
from replaydb._kernel.open_store import OpenStore
from replaydb._kernel.storage import kept, schema
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.database import TRIES, is_out_of_memory


@handles(p.Open, p.Define)
async def open_collection(call: Call, request: p.Open | p.Define) -> p.Description:
    registry = call.store.registry

    def change(cursor: Cursor) -> p.Description:
        call.once(lambda: registry.change(cursor, request))
        return registry.describe(request.name)

    if call.client.readonly:
        registry.entry(request.name)
    if call.is_repeat or registry.plan(request) is None:
        return registry.describe(request.name)
    if call.client.readonly:
        raise AccessDenied(f"A read-only store cannot change the settings of {request.name!r}. Omit them.")
    return await call.exclusively(change)


@handles_spooled(p.Open, p.Define)
def open_spooled(call: Call, cursor: Cursor, request: p.Open | p.Define) -> None:
    call.store.registry.change(cursor, request)


@handles(p.Drop, p.Clear)
async def remove(call: Call, request: p.Drop | p.Clear) -> None:
    registry = call.store.registry

    def change(cursor: Cursor) -> None:
        if isinstance(request, p.Drop) or not KINDS[registry.entry(request.name).kind].outlasts_clearing:
            restore.forget_imports(cursor, request.name)
        (registry.drop if isinstance(request, p.Drop) else registry.clear)(cursor, request.name)

    if not call.is_repeat:
        registry.entry(request.name)
        await call.exclusively(lambda cursor: call.once(lambda: change(cursor)))


@handles(p.ListNames)
def list_names(call: Call, request: p.ListNames) -> p.Texts:
    return p.Texts([name for name, entry in call.store.registry.entries.items() if request.kind in (None, entry.kind)])


@handles(p.ReserveIds)
def reserve_ids(call: Call, request: p.ReserveIds) -> int:
    first, call.awaited_commit = call.store.ids.reserve(request.count)
    return first


@handles(p.Flush)
async def flush(call: Call, request: p.Flush) -> None:
    committer = call.store.committer
    await unlocked(committer.commit)
    committer.verify_place()


@handles(p.Goodbye)
async def goodbye(call: Call, request: p.Goodbye) -> None:
    store, client = call.store, call.client
    # If this fails, the client stays and can try again.
    await unlocked(store.committer.commit, None if client.applied > client.committed else client.answered_in)
    if store.release(client.holder):
        await unlocked(store.committer.commit)  # its process may live on, so the next owner could not tell
    store.clients.leave(client)
    if not client.readonly:
        store.committer.verify_place()


@handles(p.Query)
async def query(call: Call, request: p.Query) -> p.Page:
    store = call.store

    def run() -> p.Page:
        store.write_back(store.queries.mentions(request.sql))
        with store.committer.acknowledged(store.committer.latest) as missing:
            return store.queries.run(call.client.holder.client, request, store.widest_row(), missing)

    return await unlocked(run)


@handles(p.NextPage)
async def next_page(call: Call, request: p.NextPage) -> p.Page:
    if call.again:  # the page may have been sent already, and the next must not pass for it
        call.store.queries.cancel(request.token)
    return await unlocked(call.store.queries.next_page, request.token)


@handles(p.Cancel)
def cancel(call: Call, request: p.Cancel) -> None:
    token = request.token or call.client.holder.client  # a filter runs under its client's name
    call.store.queries.cancel(token)
    call.store.spools.cancel(token)


@handles(p.Spool)
async def spool(call: Call, request: p.Spool) -> None:
    if type(request.change) not in SPOOLED:
        raise InvalidInput(f"{type(request.change).__name__} cannot be a part of a bulk transaction.")
    await unlocked(call.store.spools.add, call.client.holder.client, request)


@handles(p.ApplySpool)
async def apply_spool(call: Call, request: p.ApplySpool) -> None:
    store = call.store

    def apply(parts: Iterable[p.Spool], cursor: Cursor) -> None:
        for part in parts:
            SPOOLED[type(part.change)](call, cursor, part.change)
            store.committer.spill()

    if not call.is_repeat:
        with store.spools.taken(request.token, request.count) as parts:
            await call.exclusively(lambda cursor: call.once(lambda: apply(parts, cursor)))


@handles(p.Summarize)
async def summarize(call: Call, request: p.Summarize) -> p.Summary:
    registry = call.store.registry
    entries, live = list(registry.entries.values()), registry.stats(load=False)
    if unloaded := [entry for entry in entries if entry.name not in live]:
        live |= await unlocked(call.store.database.read, lambda cursor: recounted(cursor, unloaded))
    if registry.checkpoints.numbers:
        committer = call.store.committer
        held = await unlocked(committer.read_acknowledged, kept.kept_bytes, committer.latest)
        for entry in entries:
            live[entry.name].checkpoint_bytes = held.get(entry.id, 0)
    return p.Summary([live[entry.name] for entry in entries])


@handles(p.Check)
async def check(call: Call, request: p.Check) -> p.Texts:
    for attempt in range(TRIES):
        try:
            return p.Texts(await unlocked(_problems, call.store))
        except duckdb.Error as error:
            if not is_out_of_memory(error):
                return p.Texts([f"The file could not be read through: {error}"])
            if not await unlocked(call.store.database.relieve, error, attempt):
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
            live = registry.stats(load=False)
        return [*problems(cursor, entries, live if store.database.writable else {}, next_id), *kept.problems(cursor)]


@handles(p.Backup)
async def backup(call: Call, request: p.Backup) -> None:
    if not call.client.holder.process:
        raise AccessDenied("A backup is written on the server's disk, so run `replaydb backup` on that host.")
    if request.checkpoint is not None:
        number_of(call.store.registry.checkpoints.numbers, request.checkpoint)
    await unlocked(call.store.back_up, Path(request.destination), request.checkpoint)


@handles(p.Restore)
async def restore_backup(call: Call, request: p.Restore) -> None:
    if not call.client.holder.process:
        raise AccessDenied("A backup is read from the server's disk, so run `replaydb restore` on that host.")
    if not call.is_repeat:
        await unlocked(restore_from, call, Path(request.source), request.names)


def restore_from(call: Call, path: Path, names: list[str] | None) -> None:
    store = call.store
    with restore.opened(path, store.database) as (source,):
        chosen, next_id = restore.chosen_from(source, names), source.counters.get(schema.NEXT_ID, 1)
        with store.lock:
            _, stored_in = store.ids.reserve(max(1, next_id - store.ids.next))
        store.committer.commit(stored_in)
        with restore.tables_copied(source, chosen, store.database, store.committer), store.exclusive() as cursor:
            call.once(lambda: restore.Restorer(cursor, store.committer, store.registry, source).restore(names))
            store.ids.raise_floor(next_id)


@handles(p.TakeIn)
async def take_in(call: Call, request: p.TakeIn) -> int:
    store = call.store

    def run() -> int:
        with intake.attached(request, store.database) as sources:
            with store.lock:
                first_id, stored_in = store.ids.reserve(intake.ids_needed(sources))
            store.committer.commit(stored_in)
            with store.exclusive() as cursor:
                intake.Intake(cursor, store.registry, request).run(store.database.path, sources, first_id)
                write_state(call, p.SetState(p.IMPORT_STATE, dict(request.receipts)))
                return call.once(lambda: first_id)

    if not call.client.holder.process:
        raise AccessDenied("A store is read from the server's disk, so run `replaydb import` on that host.")
    return call.once(lambda: 0) if call.is_repeat else await unlocked(run)


@handles(p.Compact)
async def compact(call: Call, request: p.Compact) -> None:
    await unlocked(compact_file, call.store.database, call.store.committer, call.store.row_groups)
