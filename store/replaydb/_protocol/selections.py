"""Choosing rows by their niche, or by a SQL expression."""

from replaydb._protocol.base import STALL_SECONDS, Count, Draws, Filter, Held, Request, Seconds, Seed
from replaydb._protocol.rows import Drawn


class Elites(Request[Drawn]):
    name: str
    count: Count  # of each niche


class TopBy(Request[Drawn]):
    """The rows with the best values of an expression. The filter's parameters fill the expression's first."""

    name: str
    count: Count
    expression: str
    filter: Filter


class WeightedSample(Request[Drawn | Held]):
    """Draws in proportion to an expression."""

    name: str
    count: Draws
    expression: str
    filter: Filter
    seed: Seed = None
    replace: bool = True
    timeout: Seconds = STALL_SECONDS

    def patience(self) -> float:
        return self.timeout


SelectionRequest = Elites | TopBy | WeightedSample
