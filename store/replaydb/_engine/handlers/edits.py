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


@handles(p.Update)
def update(call: Call, write: p.Update) -> int:
    count = _editor(call, write.name).update(Rows.unpack(write.rows, trusted=False))
    if not call.client.holder.process:  # it would outlive a power cut, and send this again after others' later ones
        call.awaited_commit = call.store.committer.latest
    call.store.context.promises.edited(write.name)
    return count


@handles(p.Delete)
def delete(call: Call, write: p.Delete) -> int:
    count = _editor(call, write.name).delete(from_bytes(write.ids, "int64"))
    call.store.context.promises.edited(write.name)
    return count


@handles(p.CountDoomed)
def count_doomed(call: Call, request: p.CountDoomed) -> int:
    return _editor(call, request.name).count_doomed(from_bytes(request.ids, "int64"))


@handles(p.Promise)
def promise(call: Call, request: p.Promise) -> int:
    return call.store.context.promises.give(call.store.registry.entry(request.name).name)
