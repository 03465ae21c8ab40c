"""Groups, and the leases under which a buffer's rows are consumed or its room is reserved."""

from typing import Annotated

from msgspec import Meta

from replaydb._protocol.base import (
    MAX_DRAWS,
    STALL_SECONDS,
    Change,
    Count,
    Filter,
    Held,
    Request,
    Seconds,
    Token,
    Write,
)
from replaydb._protocol.rows import Drawn, Sample


class SampleGroups(Request[Drawn | Held]):
    slow = True
    sample: Sample  # its count is of groups
    timeout: Seconds = STALL_SECONDS

    def patience(self) -> float:
        return self.timeout


class LeaseRows(Change[Drawn | Held]):
    """Lease the oldest `count` free groups that qualify, or none. Repeating it gives the same rows."""

    holds = True
    name: str
    token: Token
    count: Annotated[int, Meta(ge=1, le=MAX_DRAWS)]
    require: list[str]
    filter: Filter | None
    wait: Seconds


class LeaseRoom(Change[Held | None]):
    """Wait until a buffer that never evicts has room for these rows, and keep it for them."""

    holds = True
    name: str
    token: Token
    count: Count
    variable_bytes: Count
    wait: Seconds


class EndLease(Write):
    token: Token


class FinishLease(Change[int]):
    """Remove the leased rows and set the state, and give 1. If the lease has ended, do neither and give 0."""

    once = True
    token: Token
    state: dict[str, bytes | None]


LeaseWrite = EndLease
LeaseRequest = SampleGroups | LeaseRows | LeaseRoom | FinishLease
