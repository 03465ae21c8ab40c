"""Unseeded samples from all the rows, in one round of requests or, while no row changes, in none."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from replaydb._kernel import protocol as p
from replaydb._kernel.selectors import Prioritized, Uniform
from replaydb._transport.shards.group import Group
from replaydb._transport.shards.reading import Pooled
from replaydb._transport.shards.sampling import ShardSampler, on_one_scale

_QUIET_SAMPLES = 16  # in a row that find nothing changed, before writers are made to wait for a promise
_MOST_BATCHES = 128
_MOST_BYTES = 2**23
_MOST_KINDS = 16


@dataclass
class _Kind:
    """What the last round showed, for one kind of sample of one collection. A new one replaces it."""

    shares: list[float]  # of the draws, by shard
    stamps: tuple[int, ...]  # the shards', and last the count of this client's own writes
    quiet: int = 0
    batch_bytes: int = 0
    trusted_until: float = 0.0
    population: int = 0
    ahead: Pooled | None = None
    starts: list[int] = field(default_factory=list)  # of the batches in `ahead` that have not been served


class SamplesAhead:
    """Each shard offers a few more draws than its share was last time, and the split is drawn from the new weights.

    Once the rows have been still for a while, uniform draws are fetched many batches at a time. They are served only
    under the shards' promise that no change has been acknowledged to anyone, so they are as good as fresh ones.
    """

    def __init__(self, group: Group, sampler: ShardSampler) -> None:
        self.writes = Counter[str]()  # the router counts those that it has accepted, by collection
        self._group, self._sampler = group, sampler
        self._kinds: dict[tuple[object, ...], _Kind] = {}

    def forget(self) -> None:
        self._kinds = {}

    def sample(self, request: p.Select) -> p.Drawn | p.Held:
        if not (request.draws_from_all and request.count):
            return self._sampler.sample(request)
        key = request.name, request.count, request.selector, request.shape
        kind = self._kinds.get(key)
        return (kind and self._served_ahead(request, kind)) or self._fetched(request, key, kind)

    def _served_ahead(self, request: p.Select, kind: _Kind) -> p.Drawn | None:
        if not (kind.ahead and kind.starts and kind.stamps[-1] == self.writes[request.name]):
            return None
        if (asked := time.monotonic()) >= kind.trusted_until:
            offers = self._group.all(p.Offer(replace(request, count=0), promised=True))
            if tuple(offer.stamp for offer in offers) != kind.stamps[:-1]:
                kind.starts, kind.quiet = [], 0
            kind.trusted_until = asked + p.PROMISE_SECONDS
        try:
            start = kind.starts.pop()
        except IndexError:
            return None
        return replace(kind.ahead.pick(np.arange(start, start + request.count)), population=kind.population)

    def _fetched(self, request: p.Select, key: tuple[object, ...], last: _Kind | None) -> p.Drawn | p.Held:
        writes, batches = self.writes[request.name], 1
        if (
            last
            and last.quiet >= _QUIET_SAMPLES
            and last.stamps[-1] == writes
            and isinstance(request.selector, Uniform)
        ):
            most = min(_MOST_BATCHES, _MOST_BYTES // last.batch_bytes)
            batches = max(1, min(4 * 2 ** min(last.quiet - _QUIET_SAMPLES, 8), most))
        whole, asked = replace(request, count=request.count * batches), time.monotonic()
        shares = last.shares if last else [0.0] * self._group.count
        offers = self._group.some(
            {
                n: p.Offer(replace(whole, count=_enough(whole.count, share)), batches > 1)
                for n, share in enumerate(shares)
            }
        )
        drawn = self._sampler.sample(whole, offers)
        if isinstance(drawn, p.Held):
            return drawn
        kind = _Kind(_shares(request, offers), (*(offer.stamp for offer in offers), writes))
        kind.quiet = last.quiet + 1 if last and last.stamps == kind.stamps else 0
        kind.batch_bytes = (
            len(drawn.rows.records) + sum(sum(map(len, blob)) for blob in drawn.rows.blobs)
        ) // batches + 1
        if batches > 1:
            kind.ahead, kind.population = Pooled([drawn]), drawn.population
            kind.starts = list(range(request.count, whole.count, request.count))
            kind.trusted_until = asked + p.PROMISE_SECONDS
            drawn = replace(kind.ahead.pick(np.arange(request.count)), population=drawn.population)
        if len(self._kinds) >= _MOST_KINDS and key not in self._kinds:
            self.forget()
        self._kinds[key] = kind
        return drawn


def _enough(count: int, share: float) -> int:
    """So many draws that a shard is short about once in 30,000 times."""
    return min(count, math.ceil(count * share + 4 * math.sqrt(count * share * (1 - share))))


def _shares(request: p.Select, offers: Sequence[p.Offered]) -> list[float]:
    weights = [offer.weight for offer in offers]
    by_mass = isinstance(request.selector, Prioritized) and any(weight.mass > 0 for weight in weights)
    sizes = [w.mass for w in on_one_scale(weights)] if by_mass else [float(w.population) for w in weights]
    return [size / (sum(sizes) or 1) for size in sizes]
