"""Merging, repairing and upgrading stores that nobody has open."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from replaydb._core import arguments
from replaydb._core.errors import FileMissing, InvalidInput, InvalidType
from replaydb._core.shard_limits import FILE_NAME
from replaydb._core.sizes import Size
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT, Flush, Stats
from replaydb._transport.address import memory_bytes, resolved
from replaydb._transport.election import Seat
from replaydb._transport.local.launch import LocalAddress

_HANDOVER_SECONDS = 3.0  # that the owner of a store which was just closed may take to end


@contextmanager
def kept_closed(path: Path, role: str) -> Iterator[None]:
    """Whoever tries to open the store meanwhile is told the `role`."""
    (seat := Seat(path)).take(role, _HANDOVER_SECONDS)
    try:
        yield
    finally:
        seat.leave()


def merge(
    out: str | os.PathLike[str], stores: Iterable[str | os.PathLike[str]], *, partial: bool = False,
    first_state: bool = False, conflicts: Literal["latest", "first", "mean"] | None = None,
    memory_limit: Size = DEFAULT_MEMORY_LIMIT,
) -> list[Stats]:  # fmt: skip
    """Write a new store that holds all of several closed ones, and return the totals of its collections.

    Collections of one name become one, and their limits add up.

    >>> db.buffer("steps").add({"reward": 1.0}) > 0
    True
    >>> db.backup("a.duckdb")
    >>> [stats.rows for stats in replaydb.merge("all.duckdb", ["a.duckdb"])]
    [1]

    Args:
        out: The path of the new store.
        stores: The paths of the stores to merge. A folder stands for the shards in it.
        partial: Whether a sharded store may lack some of its shards.
        first_state: Whether a key of `db.state` that has several values keeps that of the store listed first.
        conflicts: What stands where the stores give an action different scores: the "latest", that of the store
            listed "first", or their "mean". By default such stores are refused.
        memory_limit: The memory that the merge may use.

    Raises:
        InvalidInput: If the stores conflict, or one is a backup or copy of another. Nothing is written.
        Busy: If one of them is open.
    """
    if isinstance(stores, str | bytes) or not isinstance(stores, Iterable):
        raise InvalidType(f"stores must be a list of paths, even for one; got {arguments.brief(stores)}.")
    target, memory = resolved(out), memory_bytes(memory_limit)
    partial, first_state = arguments.flag("partial", partial), arguments.flag("first_state", first_state)
    if conflicts is not None:
        arguments.one_of("conflicts", conflicts, ("latest", "first", "mean"))
    paths = [path for store in stores for path in _files_of(resolved(store))]
    if not paths:
        raise InvalidInput("There is nothing to merge. Give at least one store.")
    if repeated := next((path for path in paths if [target, *paths].count(path) > 1), None):
        raise InvalidInput(f"{repeated} is given twice. List each store once, and write to a new path.")
    from replaydb._kernel.copying import merge as merging

    with ExitStack() as held:
        for path in (*paths, target):
            held.enter_context(kept_closed(path, "merging it"))
        return merging.merge(target, paths, memory, partial=partial, first_state=first_state, conflicts=conflicts)


def _files_of(store: Path) -> list[Path]:
    if not store.is_dir():
        return [store]
    if not (shards := sorted(resolved(file) for file in store.glob("shard-*") if FILE_NAME.fullmatch(file.name))):
        raise FileMissing(f"The folder {store} holds no shards. Name the stores' files one by one.")
    return shards


@dataclass(frozen=True)
class Repair:
    """What `repair` did.

    Attributes:
        copy: The folder that holds the files as they were, or None if nothing was damaged.
        kept_bytes: The size of the logged commits before the damage.
        dropped_bytes: The size of the damaged commit and all later ones, which are lost. A missing log is not counted.
    """

    copy: Path | None
    kept_bytes: int = 0
    dropped_bytes: int = 0


def repair(path: str | os.PathLike[str]) -> Repair:
    """Make the store at `path` open again when a log is damaged or missing, by doing without what is lost.

    The file and its logs are first copied to a folder beside them. A sound store is left as it is.

    >>> db.backup("sound.duckdb")
    >>> replaydb.repair("sound.duckdb")
    Repair(copy=None, kept_bytes=0, dropped_bytes=0)

    Raises:
        Busy: If the store is open.
        BadFile: If the damage is in the file itself. Nothing is changed.
    """
    from replaydb._kernel import repair as repairing

    with kept_closed(file := resolved(path), "repairing it"):
        return Repair(*repairing.repair(file))


def upgrade(path: str | os.PathLike[str]) -> None:
    """Bring the store at `path` to this release's format. Opening it for writing does the same.

    >>> db.backup("old.duckdb")
    >>> replaydb.upgrade("old.duckdb")

    Raises:
        FileMissing: If there is no such file.
        BadFile: If it is not a store, or comes from a newer release.
    """
    address = LocalAddress(False, resolved(path), memory_bytes(DEFAULT_MEMORY_LIMIT))
    connection = address.connect(create=False)
    try:
        connection.call(Flush())
        connection.close()
    finally:
        connection.abort()
