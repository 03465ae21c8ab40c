"""Samples over shards, with the distribution and the weights that one store would give."""

import math
import time
from collections.abc import Sequence
from typing import cast

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import Array
from replaydb._core.errors import Empty
from replaydb._core.rate_limit import RateLimit
from replaydb._kernel import protocol as p
from replaydb._kernel.selectors import Prioritized, Uniform
from replaydb._transport.shards.catalog import Catalog
from replaydb._transport.shards.group import Group
from replaydb._transport.shards.reading import Pooled, joined_values

POLL_SECONDS = 0.1

_TRACE = 1e-280
_TRIES = 5  # a shard may lose its last matching row between being weighed and being asked

_Offers = Sequence[p.Offered] | None


class ShardSampler:
    def __init__(self, group: Group, catalog: Catalog) -> None:
        self._group, self._catalog = group, catalog

    def await_rows(self, request: p.AwaitRows) -> p.Held | None:
        size, wanted = self._catalog.stats(p.GetStats(request.name)).rows, request.size
        if wanted is None:
            reason = RateLimit(self._catalog.settings(request.name), size).holds_sampler(size)
        else:
            reason = f"{wanted:,} rows; there are {size:,}" if size < wanted else None
        if reason is None:
            return None
        time.sleep(min(request.wait, POLL_SECONDS))
        return p.Held(reason)

    def sample(self, request: p.Select, offers: _Offers = None) -> p.Drawn | p.Held:
        """With `offers`, it asks again only if they have too few draws."""
        rng, tries = np.random.default_rng(request.seed), 0
        while True:
            weights = [offer.weight for offer in offers] if offers else self._group.all(p.Weigh(request))
            population = sum(weight.population for weight in weights)
            too_few = population < self._catalog.settings(request.name).min_size
            if too_few and (held := self.await_rows(p.AwaitRows(request.name, 0))):
                return held
            try:
                if not population or not request.count:
                    drawn = self._ask(request, {self._fullest(request): request.count}, rng)[0]  # or says why not
                elif isinstance(request.selector, Prioritized) and any(weight.mass > 0 for weight in weights):
                    drawn = self._prioritized(request, on_one_scale(weights), rng, offers)
                else:
                    drawn = self._uniform(
                        replace(request, selector=Uniform(request.selector.repeats)), weights, rng, offers
                    )
            except Empty:
                if not population or (tries := tries + 1) == _TRIES:
                    raise
                offers = offers and self._group.all(p.Offer(request))
            else:
                return replace(drawn, population=population)

    def _fullest(self, request: p.Select) -> int:
        """The shard that can best explain why there is nothing to draw."""
        return int(np.argmax([stats.rows for stats in self._group.all(p.GetStats(request.name))]))

    def _ask(
        self, request: p.Select, counts: dict[int, int], rng: np.random.Generator, offers: _Offers = None
    ) -> list[p.Drawn]:
        if offers:
            return self._offered(request, counts, offers)

        def part(count: int) -> p.Select:
            return replace(request, count=count, seed=None if request.seed is None else int(rng.integers(2**63)))

        answers = self._group.some({shard: part(count) for shard, count in counts.items()})
        return [drawn for drawn in answers if isinstance(drawn, p.Drawn)]  # a shard holds no sampler back

    def _offered(self, request: p.Select, counts: dict[int, int], offers: Sequence[p.Offered]) -> list[p.Drawn]:
        """The split stands even if a shard offered too few, since drawing it anew would thin out its tails."""
        parts = {shard: offers[shard].drawn for shard in counts}
        short = {n: p.Offer(replace(request, count=count)) for n, count in counts.items() if _draws(parts[n]) < count}
        parts |= {shard: offer.drawn for shard, offer in zip(short, self._group.some(short), strict=True)}
        if None in parts.values():
            raise Empty(f"Cannot sample {request.name!r}: a shard keeps losing all its rows. Try again.")
        return [drawn for drawn in parts.values() if drawn]

    def _uniform(
        self, request: p.Select, weights: Sequence[p.Weight], rng: np.random.Generator, offers: _Offers
    ) -> p.Drawn:
        ends = np.cumsum([weight.population for weight in weights])
        count = request.count if request.selector.repeats else min(request.count, int(ends[-1]))
        shards = ends.searchsorted(rng.choice(int(ends[-1]), count, replace=request.selector.repeats), "right")
        pooled = Pooled(self._ask(request, _counts(shards), rng, offers))
        return pooled.pick(_dealt(shards, pooled.counts))

    def _prioritized(
        self, request: p.Select, weights: Sequence[p.Weight], rng: np.random.Generator, offers: _Offers
    ) -> p.Drawn:
        masses = np.array([weight.mass for weight in weights])
        if request.selector.repeats:
            counts = _counts(shards := rng.choice(len(masses), request.count, p=masses / masses.sum()))
        else:
            counts = dict.fromkeys(np.flatnonzero(masses > 0).tolist(), request.count)
        pooled = Pooled(parts := self._ask(request, counts, rng, offers))
        chances = joined_values([part.probabilities for part in parts], "float64")
        if len(chances) != pooled.counts.sum():
            raise Empty(f"Cannot sample {request.name!r}: its priorities keep changing to 0. Try again.")
        row_masses = chances * masses[list(counts)].repeat(pooled.counts)
        if request.selector.repeats:
            which = _dealt(shards, pooled.counts)
        else:
            each = zip(masses[list(counts)], np.split(row_masses, pooled.counts.cumsum()[:-1]), strict=True)
            which = np.concatenate([_finishes(mass, drawn, rng) for mass, drawn in each]).argsort()[: request.count]
        least = min(weight.least for weight in weights if weight.mass > 0)
        importance = np.minimum(least / row_masses[which], 1) ** cast("Prioritized", request.selector).beta
        probabilities = row_masses[which] / masses.sum()
        return replace(pooled.pick(which), probabilities=probabilities.tobytes(), weights=importance.tobytes())


def on_one_scale(weights: Sequence[p.Weight]) -> list[p.Weight]:
    """A shard whose mass underflows beside the others' keeps a trace of it, since its rows may still be drawn."""
    largest = max(weight.log_scale for weight in weights if weight.mass > 0)

    def scaled(weight: p.Weight) -> p.Weight:
        factor = math.exp(weight.log_scale - largest)
        return p.Weight(weight.population, max(weight.mass * factor, _TRACE), max(weight.least * factor, _TRACE))

    return [scaled(weight) if weight.mass > 0 else weight for weight in weights]


def _draws(drawn: p.Drawn | None) -> int:
    return len(drawn.lengths) // 8 or len(drawn.rows) if drawn else 0


def _counts(shards: Array) -> dict[int, int]:
    return {shard: count for shard, count in enumerate(np.bincount(shards).tolist()) if count}


def _dealt(shards: Array, given: Array) -> Array:
    """For each draw, the next of its shard's rows. A shard that has shrunk meanwhile may have given too few."""
    _, part, asked = np.unique(shards, return_inverse=True, return_counts=True)
    place = shards.argsort(kind="stable").argsort() - (asked.cumsum() - asked)[part]
    which: Array = ((given.cumsum() - given)[part] + place)[place < given[part]]
    return which


def _finishes(mass: float, drawn: Array, rng: np.random.Generator) -> Array:
    """A weighted sample without replacement is the order of an exponential race. These are one shard's times."""
    later = drawn[::-1].cumsum()[::-1]
    undrawn = mass - drawn.sum()
    times: Array = (rng.exponential(size=len(drawn)) / (later + (undrawn if undrawn > 1e-12 * mass else 0))).cumsum()
    return times
