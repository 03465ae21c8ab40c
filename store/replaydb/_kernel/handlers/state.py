"""Durable values by key. A scope keeps users' keys apart from the package's own."""

from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar

import sqlalchemy as sa

from replaydb._core import state_codec
from replaydb._core.errors import InvalidInput
from replaydb._kernel import protocol as p
from replaydb._kernel.commit.changes import StateDeleted, StateSet
from replaydb._kernel.dispatch import HANDLERS, Call, handles, handles_spooled
from replaydb._kernel.lock import unlocked
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor

T = TypeVar("T")


def write_state(call: Call, request: p.SetState) -> None:
    for key, value in request.values.items():
        if value is None:
            call.store.committer.record(StateDeleted(f"{request.scope}:{key}"))
        else:
            readable = state_codec.readable(value) if request.scope == p.USER_STATE else None
            call.store.committer.record(StateSet(f"{request.scope}:{key}", value, readable), len(value))
    if request.values:
        call.store.state_set_in = call.store.committer.latest


@handles_spooled(p.SetState)
def set_state_spooled(call: Call, cursor: Cursor, request: p.SetState) -> None:
    write_state(call, request)


@handles(p.SetState)
async def set_state(call: Call, request: p.SetState) -> None:
    await call.keep_pace()
    call.once(lambda: write_state(call, request))
    call.reply_when_durable()


@handles(p.WithState)
async def with_state(call: Call, request: p.WithState) -> Any:
    change = request.change
    if type(change) not in HANDLERS or not (isinstance(change, p.Write) or getattr(change, "once", False)):
        raise InvalidInput(f"{type(change).__name__} cannot commit together with state.")
    await call.keep_pace()
    call.along = partial(write_state, call, p.SetState(p.USER_STATE, request.state))
    handle = partial(HANDLERS[type(change)], call, change)
    answer = call.once(handle) if isinstance(change, p.Write) else handle()
    answer = await answer if isinstance(answer, CoroutineType) else answer
    call.reply_when_durable()
    return answer


@handles(p.GetState)
async def get_state(call: Call, request: p.GetState) -> bytes | None:
    query = sa.select(schema.state.c.value).where(schema.state.c.key == f"{request.scope}:{request.key}")
    value: bytes | None = await _read(call, lambda cursor: cursor.one(query))
    return value


@handles(p.ListState)
async def list_state(call: Call, request: p.ListState) -> p.Texts:
    prefix, key = f"{request.scope}:", schema.state.c.key
    query = sa.select(key).where(sa.func.starts_with(key, prefix)).order_by(key)
    keys = await _read(call, lambda cursor: cursor.all(query))
    return p.Texts([name.removeprefix(prefix) for (name,) in keys])


async def _read(call: Call, work: Callable[[Cursor], T]) -> T:
    """It also sees state whose writer died before the commit, since that state will stand."""
    committer = call.store.committer
    return await unlocked(committer.read_acknowledged, work, max(committer.durable, call.store.state_set_in))
