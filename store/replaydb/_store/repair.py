"""Work on a file that nobody has open."""

import os
from dataclasses import dataclass
from pathlib import Path

from replaydb._core.sizes import parse_size
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT, Flush
from replaydb._transport.address import resolved
from replaydb._transport.election import Seat
from replaydb._transport.local.launch import LocalAddress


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

    seat = Seat(resolved(path))
    seat.take("repairing it", 3.0)
    try:
        return Repair(*repairing.repair(seat.path))
    finally:
        seat.leave()


def upgrade(path: str | os.PathLike[str]) -> None:
    """Bring the store at `path` to this release's format. Opening it for writing does the same.

    >>> db.backup("old.duckdb")
    >>> replaydb.upgrade("old.duckdb")

    Raises:
        FileMissing: If there is no such file.
        BadFile: If it is not a store, or comes from a newer release.
    """
    address = LocalAddress(False, resolved(path), parse_size("memory_limit", DEFAULT_MEMORY_LIMIT))
    connection = address.connect(create=False)
    try:
        connection.call(Flush())
        connection.close()
    finally:
        connection.abort()
