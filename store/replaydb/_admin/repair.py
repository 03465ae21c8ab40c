"""Work on a file that nobody has open."""

import os
from dataclasses import dataclass
from pathlib import Path

from replaydb._connection.address import resolved
from replaydb._connection.election import Seat
from replaydb._connection.local.launch import LocalAddress
from replaydb._core.sizes import parse_size
from replaydb._protocol import DEFAULT_MEMORY_LIMIT, Flush


@dataclass(frozen=True)
class Repair:
    """What `repair` did."""

    copy: Path | None  # the folder that holds the files as they were; None if nothing was damaged
    kept_bytes: int = 0  # of the write-ahead log: the commits before the damage
    dropped_bytes: int = 0  # the damaged commit and all later ones


def repair(path: str | os.PathLike[str]) -> Repair:
    """Make a store with a damaged write-ahead log open again, by dropping the log from the damage on.

    The file and its log are first copied to a folder beside them.
    """
    from replaydb._engine.maintenance import repair as repairing

    seat = Seat(resolved(path))
    seat.take("repairing it", 3.0)
    try:
        return Repair(*repairing.repair(seat.path))
    finally:
        seat.leave()


def upgrade(path: str | os.PathLike[str]) -> None:
    """Bring an existing store to this release's format. Opening it for writing does the same."""
    address = LocalAddress(False, resolved(path), parse_size("memory_limit", DEFAULT_MEMORY_LIMIT))
    connection = address.connect(create=False)
    try:
        connection.call(Flush())
        connection.close()
    finally:
        connection.abort()
