"""Writing and reading the rows of any collection."""

import math
from typing import Annotated

from msgspec import Meta

from replaydb._core.rows.layout import Packed
from replaydb._protocol.base import (
    STALL_SECONDS,
    Change,
    Count,
    Draws,
    Filter,
    Held,
    Message,
    Request,
    Seconds,
    Seed,
    Write,
)
from replaydb._protocol.episodes import GoalStrategy
from replaydb._protocol.mapping import Mapping, Places


class Drawn(Message):
    rows: Packed
    population: int = 0
    probabilities: bytes = b""  # empty when the draw was uniform
    weights: bytes = b""
    lengths: bytes = b""  # for windows of episodes, how many steps each really has
    widths: bytes = b""  # how many rows each window takes, if that differs between them
    places: Places | None = None  # if given, `rows` has only ids, and the client gathers the rest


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


class Refresh(Change[int]):
    once = True
    name: str


class ReserveIds(Change[int]):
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


class Sample(Request[Drawn | Held]):
    name: str
    count: Draws
    seed: Seed = None
    prioritized: bool = False
    beta: Annotated[float, Meta(ge=0, le=1)] = 0.4
    replace: bool = True
    filter: Filter | None = None
    min_rank: float | None = None
    steps: Annotated[int, Meta(ge=1, le=2**20)] = 1  # episodes: each draw is a window of this many steps
    whole: bool = False  # episodes: only windows that have all their steps
    across: bool = False  # episodes: a window goes on into the next episode of its stream
    every_step: bool = False  # episodes: the filter must hold for all of a window's steps
    goals: GoalStrategy | None = None  # episodes: finished ones only, and each window ends with its goal's frames
    exact: bool = False  # episodes: probabilities count only the steps at which a window can start
    timeout: Seconds = STALL_SECONDS
    mapping: Mapping | None = None

    def patience(self) -> float:
        return self.timeout

    @property
    def repeats(self) -> bool:
        """Whether it stands in for a sample that the rate limit has already let through and counted."""
        return self.mapping is not None and self.mapping.repeats

    @property
    def draws_from_all(self) -> bool:
        """Whether its draws are independent and from all the rows, so that any of them may stand in for another."""
        narrowed = self.filter is not None or self.min_rank is not None or self.narrows_starts
        return self.seed is None and self.replace and not narrowed

    @property
    def narrows_starts(self) -> bool:
        """Whether a step that passes the filter may still be unable to start a window."""
        return self.whole or self.every_step or self.goals is not None


class Weigh(Request[Weight]):
    """What a sample would be drawn from, so that it can be split among shards."""

    slow = True
    sample: Sample


class Offered(Message):
    weight: Weight
    drawn: Drawn | None  # None if there is nothing to draw from, or no draws were wanted
    stamp: int  # changes whenever the collection's rows do


class Offer(Request[Offered]):
    """A shard's weight together with draws, of which the caller takes what it needs.

    With `promised`, no change to the rows is acknowledged for the next PROMISE_SECONDS.
    """

    sample: Sample
    promised: bool = False


class TopK(Request[Drawn]):
    name: str
    count: Count
    filter: Filter | None = None
    min_rank: float | None = None
    use: bool = True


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


RowWrite = Append | SetPriorities
RowRequest = Refresh | ReserveIds | Get | Prefetch | ListIds | Sample | Weigh | Offer | TopK | AwaitRows | Admit
RowResult = Drawn | Weight | Offered
