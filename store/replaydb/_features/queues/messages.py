"""Groups, the leases under which a buffer's rows are consumed or its room is reserved, and moves between buffers."""

from typing import Annotated

from msgspec import Meta, Struct

from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Packed
from replaydb._kernel.protocol.base import (
    MAX_DRAWS,
    STALL_SECONDS,
    Command,
    Count,
    Filter,
    Held,
    Message,
    Request,
    Seconds,
    Token,
    Write,
)
from replaydb._kernel.protocol.rows import Drawn, Shape

REASON = ("reason",)  # the field in which a group that `take` drops is told why


class Groups(Shape, frozen=True):
    """Each pick is a complete group, all of whose rows pass the filter."""

    not_on_shards = "sample(groups=True)"

    @property
    def reads_others(self) -> bool:
        return True


class AddGroup(Command[None]):
    call = "add_group()"
    once = True
    name: str
    rows: Packed
    priorities: bytes | None
    room: Token | None  # the lease of room that it uses up


class ListGroups(Request[bytes]):
    """The ids of the rows of all complete groups, one group after another."""

    name: str


class AppendGroups(Message):
    """A part of a spool: complete groups, one after another, for a buffer that has groups of any size."""

    name: str
    rows: Packed
    sizes: list[Annotated[int, Meta(ge=1, le=2**30)]]


class Destination(Struct, array_like=True):
    """The buffer to which rows move, and how their fields change on the way."""

    name: str
    fields: Packed | None = None  # a row for each id that moves, unless it is one row `for_all`
    for_all: bool = False
    without: list[Path] = []  # the fields of the source that stay behind


class Dropping(Struct, array_like=True):
    into: Destination | None


class Dropped(Message):
    """No lease was granted yet. The request may be made again."""

    groups: int


class LeaseRows(Command[Drawn | Held | Dropped]):
    """Lease the oldest `count` free groups that qualify, or none. Repeating it gives the same rows."""

    call = "take()"
    holds = True
    name: str
    token: Token
    count: Annotated[int, Meta(ge=1, le=MAX_DRAWS)]
    require: list[str]
    filter: Filter | None
    wait: Seconds
    drop: Dropping | None = None  # first, the groups that fail the filter


class LeaseRoom(Command[Held | None]):
    """Wait until a buffer that never evicts has room for these rows, and keep it for them."""

    holds = True
    name: str
    token: Token
    count: Count
    variable_bytes: Count
    wait: Seconds


class EndLease(Write):
    token: Token


class Removal(Command[int | Held]):
    """It is held while its destination has no room."""

    once = True
    into: Destination | None
    state: dict[str, bytes | None]
    wait: Seconds

    def patience(self) -> float:
        return STALL_SECONDS  # giving up leaves it in doubt, so a short wait for room is no reason to


class FinishLease(Removal):
    """Remove the leased rows and set the state, and give 1. If the lease has ended, do neither and give 0."""

    token: Token


class MoveRows(Removal):
    """Move the groups of these rows and set the state, and give the number of rows."""

    call = "delete(into=)"
    name: str
    ids: bytes
    spares_leased: bool
