"""Opening, changing and summing up collections."""

from typing import Any

from replaydb._core.rows.fields import Spec
from replaydb._core.settings import Kind, Settings
from replaydb._protocol.base import (
    Change,
    Message,
    Request,
    Texts,
)


class Description(Message):
    kind: Kind
    settings: Settings
    layout: bytes
    sql_name: str


class Stats(Message):
    """A collection's totals."""

    name: str
    kind: str
    rows: int  # held now; for episodes, the steps
    bytes: int  # what the budget counts
    budget: int | None
    capacity: int | None
    evicted: int  # over the collection's whole life
    compressed: int = 0  # evicted rows whose embedding code is still held
    codes_dropped: int = 0
    staged: int = 0
    staged_dropped: int = 0
    evaluated: int = 0  # distinct actions in the ledger
    ledger_bytes: int = 0
    best: float | None = None  # a search's best score ever
    running: int = 0
    queued: int = 0
    episodes: int = 0
    fits: int = 0  # how many the embedding codes have learnt
    fit_bytes: int = 0  # those, and the sample for the next; outside the budget


class Summary(Message):
    collections: list[Stats]


class Open(Request[Description]):
    slow = True
    name: str
    kind: Kind | None = None  # None opens whatever has the name, and creates nothing
    settings: dict[str, Any] = {}
    fields: tuple[Spec, ...] | None = None


class Define(Change[Description]):
    name: str
    fields: tuple[Spec, ...]


class Drop(Change[None]):
    name: str


class Clear(Change[None]):
    name: str


class GetStats(Request[Stats]):
    name: str


class Summarize(Request[Summary]):
    slow = True


class ListNames(Request[Texts]):
    kind: Kind | None = None

    def patience(self) -> float:
        return 5  # it is the first request of every `open`


CollectionRequest = Open | Define | Drop | Clear | GetStats | Summarize | ListNames
CollectionResult = Description | Stats | Summary
