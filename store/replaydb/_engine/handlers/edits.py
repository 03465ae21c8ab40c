"""Changing and deleting the rows of buffers and episode sets."""

from replaydb import _protocol as p
from replaydb._core.arrays import from_bytes
from replaydb._core.rows.layout import Rows
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._errors import InvalidInput


def _editable(call: Call, name: str) -> LiveBuffer:
    collection = call.store.registry.get(name)
    if collection.entry.kind not in ("buffer", "episodes"):
        raise InvalidInput(f"{name!r} is a {collection.entry.kind}, whose rows change only with its results.")
    return collection


@handles(p.Update)
def update(call: Call, write: p.Update) -> int:
    count = _editable(call, write.name).update(Rows.unpack(write.rows, trusted=False))
    call.store.context.promises.edited(write.name)
    return count


@handles(p.Delete)
def delete(call: Call, write: p.Delete) -> int:
    count = _editable(call, write.name).delete(from_bytes(write.ids, "int64"))
    call.store.context.promises.edited(write.name)
    return count


@handles(p.CountDoomed)
def count_doomed(call: Call, request: p.CountDoomed) -> int:
    return _editable(call, request.name).count_doomed(from_bytes(request.ids, "int64"))


@handles(p.Promise)
def promise(call: Call, request: p.Promise) -> int:
    return call.store.context.promises.give(call.store.registry.entry(request.name).name)
