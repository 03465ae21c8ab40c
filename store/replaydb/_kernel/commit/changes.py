"""Every change to the file's data, as plain records.

A change holds an outcome, such as which rows were evicted, and never a decision to make again. So replaying it
needs no policy, no clock and no live state. These are written to the log as they are, which makes their tags and
the order of their fields part of the file's format. Arrays are raw little-endian bytes.
"""

import time
from typing import ClassVar, Literal

import sqlalchemy as sa
from msgspec import Struct

from replaydb._core.rows.layout import Packed
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.columns import Form

Mark = Literal["tick", "priority"]  # the columns of a row that change without its values


def now() -> int:
    return time.time_ns() // 1000


class Place(Struct, frozen=True, array_like=True):
    """Where one set of rows is stored."""

    table: str
    collection: int
    part: str | None


class Change(Struct, tag=True, array_like=True, gc=False):
    pass


# Rows


class RowsWritten(Change):
    place: Place
    columns: tuple[tuple[str, Form], ...]  # the name and form of each field's column
    seqs: bytes  # int64
    rows: Packed
    tick: int
    time: int
    priority: float
    groups: bytes = b""  # int64, in a buffer with groups


class RowsAppended(RowsWritten):
    """Their arrival numbers are new, and higher than all before them."""


class RowsReplaced(RowsWritten):
    pass


class RowsUpdated(Change):
    """New values for some fields of distinct rows. All else about the rows stays."""

    place: Place
    columns: tuple[tuple[str, Form], ...]  # of these fields only, as is `rows`
    seqs: bytes  # int64
    rows: Packed
    variable_bytes: bytes  # int64, for the whole of each row; empty if no field of variable size is among them


class RowsRemoved(Change):
    place: Place
    seqs: bytes  # int64


class MarksWrittenBack(Change):
    """The rows' own column catches up with its packed log."""

    place: Place
    mark: Mark
    seqs: bytes  # int64
    values: bytes  # int64 ticks or float64 priorities


class MarksCleared(Change):
    place: Place
    mark: Mark


class EvictionsMerged(Change):
    place: Place
    spans: int  # of equal time, each of which becomes one entry


# The catalog's tables


class Insert(Change):
    """A row of `table`, with a field for each column. The first is its key."""

    table: ClassVar[sa.Table]
    replaces: ClassVar[bool] = False  # a row with this key may be there already


class KeyDeleted(Change):
    """Its one field is the key of a row of `table`."""

    table: ClassVar[sa.Table]


class MarksLogged(Insert):
    table = schema.usage
    number: int
    collection: int
    part: str | None
    kind: Mark
    seqs: bytes  # this and the next two are .npy
    marks: bytes
    repeats: bytes | None
    peak: float


class EvictionsLogged(Insert):
    table = schema.evictions
    number: int
    collection: int
    part: str | None
    time: int
    row_count: int
    nbytes: int
    scored: int
    score_min: float | None
    score_sum: float | None
    score_max: float | None


class RowPinned(Insert):
    table = schema.pins
    number: int
    collection: int
    row_id: int
    time: int


class RowUnpinned(KeyDeleted):
    table = schema.pins
    number: int


class StateSet(Insert):
    table = schema.state
    replaces = True
    key: str
    value: bytes
    readable: str | None = None


class StateDeleted(KeyDeleted):
    table = schema.state
    key: str


class ReceiptSet(Insert):
    table = schema.receipts
    replaces = True
    client: str
    last_write: int
    time: int
    answer: int | None = None


class ReceiptDropped(KeyDeleted):
    table = schema.receipts
    client: str


class CounterSet(Insert):
    table = schema.counters
    replaces = True
    name: str
    value: int


class CounterDropped(KeyDeleted):
    table = schema.counters
    name: str


# Checkpoints


class CheckpointMade(Change):
    number: int
    name: str
    time: int


class CheckpointsDropped(Change):
    first: int  # with all between them
    last: int


class Commit(Struct):
    """Changes that are durable together or not at all. Commits are numbered without gaps over a store's life."""

    number: int
    changes: list[Change]
    nbytes: int = 0  # about what they take in memory
    freed_bytes: int = 0  # what the file no longer needs once it has them
