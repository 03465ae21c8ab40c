"""Durable values by key. A scope keeps users' keys apart from the package's own."""

from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from replaydb import _protocol as p
from replaydb._core import state_codec
from replaydb._engine.commit.changes import StateDeleted, StateSet
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor

T = TypeVar("T")


def write_state(call: Call, request: p.SetState) -> None:
    """It needs the lock."""
    for key, value in request.values.items():
        if value is None:
            call.store.committer.record(StateDeleted(f"{request.scope}:{key}"))
        else:
            readable = state_codec.readable(value) if request.scope == p.USER_STATE else None
            call.store.committer.record(StateSet(f"{request.scope}:{key}", value, readable), len(value))
    if request.values:
        call.store.state_set_in = call.store.committer.latest


@handles(p.SetState, locked=False)
def set_state(call: Call, request: p.SetState) -> None:
    call.store.committer.admit_writer()
    with call.store.lock:
        call.once(lambda: write_state(call, request))
    call.store.committer.commit()


@handles(p.GetState, locked=False)
def get_state(call: Call, request: p.GetState) -> bytes | None:
    query = sa.select(schema.state.c.value).where(schema.state.c.key == f"{request.scope}:{request.key}")
    value: bytes | None = _read(call, lambda cursor: cursor.one(query))
    return value


@handles(p.ListState, locked=False)
def list_state(call: Call, request: p.ListState) -> p.Texts:
    prefix, key = f"{request.scope}:", schema.state.c.key
    query = sa.select(key).where(sa.func.starts_with(key, prefix)).order_by(key)
    keys = _read(call, lambda cursor: cursor.all(query))
    return p.Texts([name.removeprefix(prefix) for (name,) in keys])


def _read(call: Call, work: Callable[[Cursor], T]) -> T:
    """It also sees state whose writer died before the commit, since that state will stand."""
    committer = call.store.committer
    return committer.read_acknowledged(work, max(committer.durable, call.store.state_set_in))
