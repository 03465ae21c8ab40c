"""Saves of other libraries' buffers that copy no rows: each is a checkpoint, of which the saved file has the name."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replaydb._core import arguments
from replaydb._core.errors import AccessDenied, InvalidInput, NotFound
from replaydb._kernel import protocol as p
from replaydb._store import opening
from replaydb._store.handle import Store


def checked(snapshot: bool, keep_saves: int | None) -> tuple[bool, int | None]:
    if arguments.flag("snapshot", snapshot) and keep_saves is not None:
        raise InvalidInput("keep_saves counts the saves that are checkpoints. Pass snapshot=False with it.")
    return bool(snapshot), None if keep_saves is None else arguments.whole("keep_saves", keep_saves, 1)


def mark(store: Store, name: str, keep: int | None) -> str | None:
    """A checkpoint for a save of the collection. Only its latest `keep` saves stay. None if the store takes none."""
    prefix = f"save of {name[:100]!r} "
    try:
        store.checkpoint(checkpoint := prefix + secrets.token_hex(6))
    except (AccessDenied, InvalidInput):
        return None
    for old in [each.name for each in store.checkpoints() if each.name.startswith(prefix)][:-keep] if keep else ():
        store.drop_checkpoint(old)
    return checkpoint


def is_marked(store: Store, checkpoint: str) -> bool:
    try:
        return any(each.name == checkpoint for each in store.checkpoints())
    except InvalidInput:  # shards have none
        return False


def _require(store: Store, checkpoint: str) -> None:
    if not is_marked(store, checkpoint):
        raise NotFound(
            f"That save holds no rows, and {store._connection.address.location} no longer has its checkpoint, "
            f"{checkpoint!r}. Load a later save. One that is made with snapshot=True needs no checkpoint."
        )


def go_back(store: Store, name: str, checkpoint: str) -> None:
    """Later saves can still be loaded."""
    _require(store, checkpoint)
    store._connection.call(p.Rewind(checkpoint, [name], keeps_later=True))


@contextmanager
def branch(store: Store, checkpoint: str) -> Iterator[Store]:
    """The store as it was, to read a save from without changing anything."""
    _require(store, checkpoint)
    with tempfile.TemporaryDirectory() as folder:
        store.backup(path := Path(folder, "saved.duckdb"), at=checkpoint)
        with opening.open(path, in_process=True) as copy:
            yield copy
