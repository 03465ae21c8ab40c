"""Writing and reading the rows of any collection."""

import math
from typing import TYPE_CHECKING, Annotated, ClassVar

from msgspec import Meta, Struct

from replaydb._core.families import any_of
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
    Seed,
    Write,
)
from replaydb._kernel.selectors import Selector

NO_ROWS = Packed(b"", b"", b"", [])


class SharedFiles(Struct, array_like=True):
    """The owner's cache of one collection, which `_core/rows/mapped.py` describes."""

    token: int
    process: int
    lifeline: int  # this and the next three are descriptors in that process
    control: int
    records: int
    heap: int


class Places(Struct, array_like=True):
    files: SharedFiles
    slots: bytes  # int32
    version: int
    rewrites: int


class Drawn(Message):
    rows: Packed
    population: int = 0
    probabilities: bytes = b""  # empty when the draw was uniform
    weights: bytes = b""
    lengths: bytes = b""  # if each pick is a window of rows, how many steps each really has
    widths: bytes = b""  # how many rows each window takes, if that differs between them
    places: Places | None = None  # if given, `rows` has only ids, and the client gathers the rest
    groups: bytes = b""  # int64, of each row, where they are told


PROMISE_SECONDS = 0.05


class Weight(Message):
    population: int
    mass: float = 0  # the sum of priority ** alpha, if the sample is prioritized
    least: float = math.inf  # the smallest positive priority ** alpha
    log_scale: float = 0  # both are to be multiplied by e to this power


class Append(Write):
    rows: Packed
    calls: list[Count]  # how many of the rows each add or extend gave
    pool: str | None = None
    stream: str | None = None  # episodes: the rows begin episodes of this stream, and leave none open
    priorities: bytes | None = None


class SetPriorities(Write):
    ids: bytes
    priorities: bytes


class ReserveIds(Command[int]):
    count: Annotated[int, Meta(ge=1, le=2**30)]


class Get(Request[Drawn]):
    name: str
    ids: bytes
    skip_missing: bool = False
    use: bool = True


class Prefetch(Request[None]):
    slow = True
    name: str
    ids: bytes


class ListIds(Request[bytes]):
    """The live rows' ids, in order of arrival."""

    name: str
    filter: Filter | None = None


class Shape(Struct, tag=True, array_like=True, frozen=True):
    """What one pick is, where it is not just any one row. Its feature's collections know what to do with it."""

    not_on_shards: ClassVar[str | None] = None  # the call that asks for it, if shards cannot answer that

    @property
    def narrows(self) -> bool:
        """Whether a row that passes the filter may still be unable to be picked."""
        return True

    @property
    def reads_others(self) -> bool:
        """Whether the filter must hold for other rows than the one that is picked."""
        return False


if TYPE_CHECKING:
    AnySelector = Selector
    AnyShape = Shape
else:
    AnySelector, AnyShape = any_of(Selector), any_of(Shape)


class Select(Request[Drawn | Held]):
    """The parameters of the filter first fill those of the selector's expression."""

    name: str
    count: Count
    selector: AnySelector
    filter: Filter | None = None
    shape: AnyShape | None = None
    seed: Seed = None
    use: bool = True  # for LRU, unless it is a random draw
    timeout: Seconds = STALL_SECONDS
    maps: bool = False  # the rows may be sent as their places in the cache
    again: bool = False  # they had left those places, so the rate limit has let this through and counted it

    def __post_init__(self) -> None:
        if self.count > MAX_DRAWS and self.selector.draws:
            raise ValueError(f"One call draws at most {MAX_DRAWS:,} rows.")

    def patience(self) -> float:
        return self.timeout

    @property
    def draws_from_all(self) -> bool:
        """Whether its draws are independent and from all the rows, so that any of them may stand in for another."""
        is_narrowed = self.filter is not None or (self.shape is not None and self.shape.narrows)
        return self.seed is None and self.selector.repeats and not is_narrowed


class Weigh(Request[Weight]):
    """What a sample would be drawn from, so that it can be split among shards."""

    slow = True
    sample: Select


class Offered(Message):
    weight: Weight
    drawn: Drawn | None  # None if there is nothing to draw from, or no draws were wanted
    stamp: int  # changes whenever the collection's rows do


class Offer(Request[Offered]):
    """A shard's weight together with draws, of which the caller takes what it needs.

    With `promised`, no change to the rows is acknowledged for the next PROMISE_SECONDS.
    """

    sample: Select
    promised: bool = False


class AwaitRows(Request[Held | None]):
    """Wait until sampling may go ahead or, if `size` is given, until there are that many rows."""

    slow = True
    name: str
    wait: Seconds
    size: Count | None = None


class Admit(Request[Held | None]):
    """Wait until the rate limit lets `count` rows in, and count them."""

    changes = True
    slow = True
    name: str
    count: Count
    wait: Seconds


class Update(Command[int]):
    """Its answer is how many of the ids are held. A local one returns once it is in the log."""

    once = True
    slow = False
    name: str
    rows: Packed  # of just the fields that change


class Delete(Command[int]):
    once = True
    name: str
    ids: bytes


class CountDoomed(Request[int]):
    """How many rows a Delete would remove now."""

    name: str
    ids: bytes
