"""Durable values by key. A scope keeps users' keys apart from the package's own."""

import sqlalchemy as sa

from replaydb import _protocol as p
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.storage import schema


def write_state(call: Call, request: p.SetState) -> None:
    """It needs the lock."""
    for key, value in request.values.items():
        if value is None:
            call.store.committer.changes.remove(schema.state, f"{request.scope}:{key}")
        else:
            call.store.committer.changes.put(schema.state, f"{request.scope}:{key}", value)


@handles(p.SetState, locked=False)
def set_state(call: Call, request: p.SetState) -> None:
    call.store.committer.admit_writer()
    with call.store.lock:
        write_state(call, request)
    call.store.committer.commit()


@handles(p.GetState, locked=False)
def get_state(call: Call, request: p.GetState) -> bytes | None:
    query = sa.select(schema.state.c.value).where(schema.state.c.key == f"{request.scope}:{request.key}")
    value: bytes | None = call.store.database.read(lambda cursor: cursor.one(query))
    return value


@handles(p.ListState, locked=False)
def list_state(call: Call, request: p.ListState) -> p.Texts:
    prefix, key = f"{request.scope}:", schema.state.c.key
    query = sa.select(key).where(sa.func.starts_with(key, prefix)).order_by(key)
    return p.Texts([name.removeprefix(prefix) for (name,) in call.store.database.read(lambda c: c.all(query))])
