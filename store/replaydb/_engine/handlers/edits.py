"""Changing and deleting the rows of buffers and episode sets."""

from typing import Any

from replaydb import _protocol as p
from replaydb._core.arrays import from_bytes
from replaydb._core.rows.layout import Rows
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.kinds.edits import Editor
from replaydb._engine.kinds.episodes import LiveEpisodes
from replaydb._engine.kinds.episodes.editor import EpisodeEditor
from replaydb._engine.kinds.groups.collection import LiveGroups
from replaydb._engine.kinds.groups.editor import GroupEditor
from replaydb._errors import InvalidInput


def _editor(call: Call, name: str) -> Editor[Any]:
    collection = call.store.registry.get(name)
    if isinstance(collection, LiveEpisodes):
        return EpisodeEditor(collection)
    if isinstance(collection, LiveGroups):
        return GroupEditor(collection)
    if collection.entry.kind != "buffer":
        raise InvalidInput(f"{name!r} is a {collection.entry.kind}, whose rows change only with its results.")
    return Editor(collection)


@handles(p.Update, locked=False)
def update(call: Call, request: p.Update) -> int:
    store, patch = call.store, Rows.unpack(request.rows, trusted=False)
    store.committer.admit_writer()
    with store.lock:
        if store.filters.retesting:
            store.filters.await_retests([request.name])
        count = call.once(lambda: _editor(call, request.name).update(patch))
        store.context.promises.edited(request.name)
        # A power cut ends a local client too. A remote one would go on, unaware that this was lost.
        call.awaited_commit, call.needs_sync = store.committer.latest, not call.client.holder.process
    return count


@handles(p.Delete)
def delete(call: Call, request: p.Delete) -> int:
    count = call.once(lambda: _editor(call, request.name).delete(from_bytes(request.ids, "int64")))
    call.store.context.promises.edited(request.name)
    call.awaited_commit = call.store.committer.latest
    return count


@handles(p.CountDoomed)
def count_doomed(call: Call, request: p.CountDoomed) -> int:
    return _editor(call, request.name).count_doomed(from_bytes(request.ids, "int64"))


@handles(p.Promise)
def promise(call: Call, request: p.Promise) -> int:
    return call.store.context.promises.give(call.store.registry.entry(request.name).name)
