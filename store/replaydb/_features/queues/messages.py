"""Groups, and the leases under which a buffer's rows are consumed or its room is reserved."""

from typing import Annotated

from msgspec import Meta

from replaydb._kernel.protocol.base import MAX_DRAWS, Command, Count, Filter, Held, Seconds, Token, Write
from replaydb._kernel.protocol.rows import Drawn, Shape


class Groups(Shape, frozen=True):
    """Each pick is a complete group, all of whose rows pass the filter."""

    not_on_shards = "sample(groups=True)"

    @property
    def reads_others(self) -> bool:
        return True


class LeaseRows(Command[Drawn | Held]):
    """Lease the oldest `count` free groups that qualify, or none. Repeating it gives the same rows."""

    call = "take()"
    holds = True
    name: str
    token: Token
    count: Annotated[int, Meta(ge=1, le=MAX_DRAWS)]
    require: list[str]
    filter: Filter | None
    wait: Seconds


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


class FinishLease(Command[int]):
    """Remove the leased rows and set the state, and give 1. If the lease has ended, do neither and give 0."""

    once = True
    token: Token
    state: dict[str, bytes | None]
