"""Selectors: the values that say which rows to sample, which are best, and which to evict.

A selector travels in a request, so this module is light enough for clients. A feature may declare more.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.errors import InvalidInput
from replaydb._core.score_keys import UNRANKED
from replaydb._kernel.index import MERIT

if TYPE_CHECKING:
    from replaydb._kernel.select.candidates import Candidates


@dataclass(slots=True)
class Picked:
    positions: Array
    population: int = 0
    probabilities: Array | None = None  # None when a draw was uniform
    weights: Array | None = None

    def take(self, which: Array) -> Picked:
        if self.probabilities is None or self.weights is None:
            return Picked(self.positions[which], self.population)
        return Picked(self.positions[which], self.population, self.probabilities[which], self.weights[which])

    def put(self, which: Array, others: Picked) -> None:
        """Let later draws stand in for some of these."""
        self.positions[which], self.population = others.positions, others.population
        if self.probabilities is not None and self.weights is not None:
            is_uniform = others.probabilities is None
            self.probabilities[which] = 1 / others.population if is_uniform else others.probabilities
            self.weights[which] = 1 if is_uniform else others.weights


class Selector(Struct, tag=True, array_like=True, frozen=True):
    """It picks positions, and knows nothing of the rows' values, the cache or transport."""

    draws: ClassVar[bool] = False  # a random draw waits for `min_size` and the rate limit, and is no use of a row

    @property
    def repeats(self) -> bool:
        """Whether each pick is independent of the others, so that one may stand in for another."""
        return False

    @property
    def sql(self) -> tuple[str, str] | None:
        """The option and the text of an expression that it needs for each row, as `among.values`."""
        return None

    def query(self, rows: str, count: int, goal: str) -> str:
        """The part that it needs of `rows`, a query that gives each row's `_seq` and `value`."""
        return f"SELECT _seq, value::DOUBLE FROM ({rows}) ORDER BY _seq"

    def pick(self, among: Candidates, count: int, rng: np.random.Generator, *, seeded: bool = False) -> Picked:
        """Up to `count` rows. All randomness comes from `rng`. If it is `seeded`, only the candidates may matter."""
        raise NotImplementedError


class Draw(Selector, frozen=True):
    draws = True
    replace: bool = True

    @property
    def repeats(self) -> bool:
        return self.replace


class Uniform(Draw, frozen=True):
    def pick(self, among: Candidates, count: int, rng: np.random.Generator, *, seeded: bool = False) -> Picked:
        if not (size := among.size):
            return Picked(NO_POSITIONS)
        if not self.replace:
            return Picked(among.nth(rng.choice(size, min(count, size), replace=False)), size)
        return Picked(among.nth(rng.integers(size, size=count)) if seeded else among.at_random(count, rng), size)


class Prioritized(Draw, frozen=True):
    """In proportion to priority ** alpha (Schaul et al. 2016), and uniform when every priority is 0."""

    beta: Annotated[float, Meta(ge=0, le=1)] = 0.4

    def pick(self, among: Candidates, count: int, rng: np.random.Generator, *, seeded: bool = False) -> Picked:
        if self.replace and among.size and (tree := among.tree()) and (total := tree.total()):
            positions = tree.draw(count, rng)
            return self._weighed(positions, among.size, tree.weights.take(positions), total, tree.least())
        if not among.size or not (weights := among.weights().values).any():
            return Uniform(self.replace).pick(among, count, rng, seeded=seeded)
        positions, weights = among.listed()[weights > 0], weights[weights > 0]
        if self.replace:
            chosen = rng.choice(len(positions), count, p=weights / weights.sum())
        else:
            chosen = _race(among.log_weights(positions), count, rng)
        return self._weighed(positions[chosen], among.size, weights[chosen], weights.sum(), weights.min())

    def _weighed(self, positions: Array, population: int, weights: Array, total: float, least: float) -> Picked:
        """Importance weights are (N P(i))^-beta over their largest possible value, which the least likely row has."""
        return Picked(positions, population, weights / total, (least / weights) ** self.beta)


class Weighted(Draw, frozen=True):
    """In proportion to an expression. A row whose weight is 0 or missing is never drawn."""

    expression: str = "1"

    @property
    def sql(self) -> tuple[str, str]:
        return "weight=", self.expression

    def pick(self, among: Candidates, count: int, rng: np.random.Generator, *, seeded: bool = False) -> Picked:
        weights = among.values
        if len(wrong := weights[(weights < 0) | np.isinf(weights)]):
            raise InvalidInput(f"weight= must be finite and at least 0 for every row, but one row has {wrong[0]}.")
        positions, weights = among.listed()[weights > 0], weights[weights > 0]
        if not len(positions):
            return Picked(positions)
        shares = weights / weights.max()  # whose sum cannot overflow
        shares /= shares.sum()
        chosen = rng.choice(len(positions), count, p=shares) if self.replace else _race(np.log(weights), count, rng)
        return Picked(positions[chosen], len(positions), shares[chosen], np.ones(len(chosen)))


def _race(log_weights: Array, count: int, rng: np.random.Generator) -> Array:
    """The first to finish an exponential race are a weighted sample without replacement."""
    first: Array = (np.log(rng.exponential(size=len(log_weights))) - log_weights).argsort()[:count]
    return first


class First(Selector, frozen=True):
    """In the order of a column of the index, lowest first, with ties to the earlier row."""

    column: Literal["seq", "tick", "merit"]
    reversed: bool = False  # highest first, with ties to the later row

    def pick(self, among: Candidates, count: int, rng: np.random.Generator, *, seeded: bool = False) -> Picked:
        return Picked(among.first(self, count))


BY_MERIT = First("merit")

# By the names that `evict=` takes. Under "none" writers wait for room, so only `shrink` asks for victims.
VICTIMS: dict[str, Selector] = {
    "lru": First("tick"),
    "fifo": First("seq"),
    "worst": First("merit", reversed=True),
    "none": First("seq"),
}


class Best(Selector, frozen=True):
    """By the score, or by an expression in the goal's direction. A row with no value is left out."""

    by: str | None = None

    @property
    def sql(self) -> tuple[str, str] | None:
        return None if self.by is None else ("by=", self.by)

    def query(self, rows: str, count: int, goal: str) -> str:
        """Integers beyond 2^53 may be equal as floats, which the second key tells apart."""
        way = "DESC" if goal == "max" else "ASC"
        order = f"value::DOUBLE {way}, if(abs(value::DOUBLE) >= {2**53}, TRY_CAST(value AS HUGEINT), 0) {way}, _seq"
        valued = f"({rows}) WHERE NOT isnan(value::DOUBLE)"
        return f"SELECT _seq, value::DOUBLE FROM {valued} ORDER BY {order} LIMIT {count}"

    def pick(self, among: Candidates, count: int, rng: np.random.Generator, *, seeded: bool = False) -> Picked:
        collection = among.collection
        if self.by is not None:
            return Picked(among.listed()[:count])
        if MERIT not in collection.index:
            name = collection.entry.name
            raise InvalidInput(f"top_k needs a score. Name its field: db.{collection.entry.kind}({name!r}, score=...).")
        best = among.first(BY_MERIT, count)
        return Picked(best[collection.index[MERIT].take(best) != UNRANKED])


class Elites(Selector, frozen=True):
    """The best `count` of each niche, among all the rows."""

    def pick(self, among: Candidates, count: int, rng: np.random.Generator, *, seeded: bool = False) -> Picked:
        return Picked(among.collection.require_niches().elites(min(count, among.size)))
