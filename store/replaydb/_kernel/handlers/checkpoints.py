"""Making, listing and dropping checkpoints, and going back to one."""

import shutil

from replaydb._kernel import protocol as p
from replaydb._kernel.checkpoints import Rewinder, number_of
from replaydb._kernel.dispatch import Call, handles
from replaydb._kernel.handlers.whole_store import restore_from
from replaydb._kernel.lock import unlocked
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor


@handles(p.MakeCheckpoint)
def make(call: Call, request: p.MakeCheckpoint) -> None:
    call.once(lambda: call.store.registry.checkpoints.make(request.checkpoint, request.keep))
    call.reply_when_durable()


@handles(p.DropCheckpoint)
def drop(call: Call, request: p.DropCheckpoint) -> None:
    call.once(lambda: call.store.registry.checkpoints.drop([request.checkpoint]))
    call.reply_when_durable()


@handles(p.ListCheckpoints)
async def listed(call: Call, request: p.ListCheckpoints) -> p.CheckpointList:
    def read(cursor: Cursor) -> list[tuple[str, int, int]]:
        return cursor.all(f"SELECT name, epoch_us(time), bytes FROM {schema.VIEWS_SCHEMA}.checkpoints")

    committer = call.store.committer
    if not call.store.registry.checkpoints.numbers:
        return p.CheckpointList([])
    return p.CheckpointList(await unlocked(committer.read_acknowledged, read, committer.latest))


@handles(p.Rewind)
async def rewind(call: Call, request: p.Rewind) -> None:
    store = call.store

    def change(cursor: Cursor) -> None:
        store.registry.rewind(cursor, Rewinder(cursor, request.checkpoint, request.names))

    def from_a_copy() -> None:
        (folder := store.database.scratch / p.new_token()).mkdir()
        try:
            store.back_up(folder / "branch.duckdb", request.checkpoint)
            restore_from(call, folder / "branch.duckdb", request.names)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    if call.is_repeat:
        return
    numbers = store.registry.checkpoints.numbers
    if number_of(numbers, request.checkpoint) < max(numbers.values()) and request.keeps_later:
        await unlocked(from_a_copy)
    else:
        await call.exclusively(lambda cursor: call.once(lambda: change(cursor)))
