"""Nearest neighbours."""

from typing import Annotated, Literal

from msgspec import Meta

from replaydb._core.rows.layout import Packed
from replaydb._kernel.protocol.base import Count, Filter, Message, Request


class Neighbours(Message):
    """Each query's results in turn, best first."""

    rows: Packed
    lengths: bytes  # int64: how many rows each query has
    similarities: bytes  # float32, higher is nearer
    compressed: bytes  # bool


class Nearest(Request[Neighbours]):
    name: str
    queries: bytes  # float64, `dim` to a query
    dim: Annotated[int, Meta(ge=1)]
    count: Count
    metric: Literal["cosine", "ip", "l2"] = "cosine"
    filter: Filter | None = None  # it leaves compressed rows out
    compressed: bool = True
    min_similarity: float | None = None
    use: bool = True
