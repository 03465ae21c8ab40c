"""Opening, changing and summing up collections."""

from typing import Any

from replaydb._core.html_tables import html_table
from replaydb._core.rows.fields import Spec
from replaydb._core.settings import KindName, Settings
from replaydb._kernel.protocol.base import Command, Message, Request, Texts


class Description(Message):
    kind: KindName
    settings: Settings
    layout: bytes
    sql_name: str


class Stats(Message):
    """A collection's totals, from its `stats()`.

    Attributes:
        name, kind: The collection: a "buffer", a "search", "episodes" or a "study".
        rows, bytes: The rows or steps held now, and the bytes that the budget counts.
        budget, capacity: Its limits in bytes and in rows, or None.
        evicted: The rows evicted over its whole life.
        compressed, codes_dropped: The evicted rows whose embedding's code is still held, and those whose is not.
        staged, staged_dropped: The rows that wait for `refresh`, and those that `pool_capacity` pushed out.
        evaluated: The actions of a search that have a result.
        ledger_bytes: The size of the record of every result, or of every episode, which is outside the budget.
        best: The best score among the results that stand, evicted or not.
        running, queued: The evaluations under way, and the actions in the queue.
        failures, given_up: The attempts that raised or were lost, and the queued actions that have used up theirs.
        pinned: The rows that are never evicted.
        episodes: The episodes ever begun, less those deleted.
        fits, fit_bytes: How often the embedding's codes were fitted to the data, and what that takes, which is
            outside the budget.
        checkpoint_bytes: What is kept of it for checkpoints alone, which is outside the budget.
    """

    name: str
    kind: str
    rows: int
    bytes: int
    budget: int | None
    capacity: int | None
    evicted: int
    compressed: int = 0
    codes_dropped: int = 0
    staged: int = 0
    staged_dropped: int = 0
    evaluated: int = 0
    ledger_bytes: int = 0
    best: float | None = None
    running: int = 0
    queued: int = 0
    episodes: int = 0
    fits: int = 0
    fit_bytes: int = 0
    checkpoint_bytes: int = 0
    failures: int = 0
    given_up: int = 0
    pinned: int = 0

    def _repr_html_(self) -> str:
        values = {name: getattr(self, name) for name in self.__struct_fields__[2:]}
        shown = {name: value for name, value in values.items() if value or (name in ("rows", "best") and value == 0)}
        rows = [{"total": name, "value": f"{n:,}" if isinstance(n, int) else n} for name, n in shown.items()]
        return html_table(f"{self.name} ({self.kind})", rows)


class Summary(Message):
    collections: list[Stats]


class Open(Request[Description]):
    once = True
    slow = True
    name: str
    kind: KindName | None = None  # None opens whatever has the name, and creates nothing
    settings: dict[str, Any] = {}
    fields: tuple[Spec, ...] | None = None
    shrink: bool = False  # a limit may be below what is held


class Define(Command[Description]):
    name: str
    fields: tuple[Spec, ...]
    kind: KindName | None = None  # what its sender takes it for: a drop or a restore may have given the name to another


class Drop(Command[None]):
    once = True
    name: str


class Clear(Command[None]):
    once = True
    name: str


class GetStats(Request[Stats]):
    name: str


class Summarize(Request[Summary]):
    slow = True


class ListNames(Request[Texts]):
    kind: KindName | None = None

    def patience(self) -> float:
        return 5  # it is the first request of every `open`
