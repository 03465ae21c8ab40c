"""A search's history across shards. An action's results are all on one shard, but its parents may be on any."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from replaydb import _protocol as p
from replaydb._connection.shards.catalog import Catalog
from replaydb._connection.shards.group import Group
from replaydb._connection.shards.placing import Placer
from replaydb._connection.shards.reading import joined, joined_values, no_expressions
from replaydb._core import score_keys
from replaydb._core.actions import split_digests
from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Rows
from replaydb._core.search import fronts, parameters
from replaydb._core.search.niches import elites, niche_keys
from replaydb._core.settings import Settings
from replaydb._errors import InvalidInput


def joined_results(parts: Sequence[p.Results], order: Array | None = None) -> p.Results:
    """The parts one after another, or those of their rows that `order` lists."""
    if len(parts) == 1 and order is None:
        return parts[0]
    rows = joined([part.rows for part in parts])
    order = np.arange(len(rows)) if order is None else order
    stands, repeats, spreads, any_spelling = (
        joined_values([getattr(part, name) for part in parts], dtype)[order].tobytes()
        for name, dtype in (("stands", "bool"), ("repeats", "int64"), ("spreads", "float64"), ("any_spelling", "bool"))
    )
    types = json.dumps(functools.reduce(parameters.combined, (json.loads(part.types) for part in parts)))
    at_once = min(part.at_once for part in parts)
    return p.Results(rows.take(order).pack(), stands, repeats, spreads, any_spelling, types, at_once)


class ShardHistory:
    def __init__(self, group: Group, catalog: Catalog, placer: Placer) -> None:
        self._group, self._catalog, self._placer = group, catalog, placer

    def _by_shard(self, digests: Sequence[bytes]) -> dict[int, list[int]]:
        offsets = defaultdict(list)
        for offset, digest in enumerate(digests):
            offsets[self._placer.of_digest(digest)].append(offset)
        return offsets or {0: []}

    def list_results(self, request: p.ListResults) -> p.Listed:
        parts = self._group.all(request)
        times = joined_values([part.times for part in parts], "int64")
        order = times.argsort(kind="stable")
        return p.Listed(joined_values([part.digests for part in parts], "V16")[order].tobytes(), times[order].tobytes())

    def get_results(self, request: p.GetResults) -> p.Results:
        offsets = self._by_shard(digests := split_digests(request.digests))
        asked = {shard: replace(request, digests=b"".join(digests[n] for n in some)) for shard, some in offsets.items()}
        return joined_results(self._group.some(asked), np.concatenate(list(offsets.values())).argsort())

    def pareto(self, request: p.Pareto) -> p.Results:
        parts, objectives = self._group.all(request), self._catalog.settings(request.name).objectives or ()
        rows = joined([part.rows for part in parts])
        by_id, values = rows.ids.argsort(), np.stack([rows.stored((name,)) for name, _ in objectives], axis=1)
        points = fronts.costs(values[by_id], [goal for _, goal in objectives])
        return joined_results(parts, by_id[fronts.front_of(points)])

    def ancestry(self, request: p.Ancestry) -> p.Ancestors:
        found: dict[bytes, bytes] = {}
        asked, pending = set[bytes](), request.digests
        while pending:
            asked.update(pending)
            parts = {
                s: replace(request, digests=[pending[n] for n in some]) for s, some in self._by_shard(pending).items()
            }
            answers = self._group.some(parts)
            new = {d: parents for answer in answers for d, parents in zip(answer.digests, answer.parents, strict=True)}
            found |= new
            pending = [d for d in set(split_digests(b"".join(new.values()))) if d not in asked and d not in found]
        return p.Ancestors(list(found), list(found.values()))

    def withdraw(self, request: p.Withdraw) -> int:
        if request.filter:
            return sum(self._group.all(request))
        return sum(self._group.some(self._placer.by_action(request)))

    def enqueue(self, request: p.Enqueue) -> int:
        if request.priority:
            raise InvalidInput(
                "enqueue(priority=) does not work on shards, since each has a queue of its own. Omit it."
            )
        return sum(self._group.some(self._placer.by_action(request)))

    def refuse_expression(self, request: p.TopBy | p.WeightedSample) -> None:
        raise no_expressions("top_k(by=)" if isinstance(request, p.TopBy) else "sample(weight=)")

    def elites(self, request: p.Elites) -> p.Drawn:
        rows = joined([drawn.rows for drawn in self._group.all(request)])
        if not len(rows):
            return p.Drawn(rows.pack())
        settings, rows = self._catalog.settings(request.name), rows.take(rows.ids.argsort())
        return p.Drawn(rows.take(_elites(rows, settings, request.count)).pack())


def _elites(rows: Rows, settings: Settings, count: int) -> Array:
    """As on one store, niches go in the order of their best rows."""
    score, keys = (settings.score or "",), niche_keys(rows, settings.niche or ())
    merits = score_keys.merits(rows.stored(score), rows.absent(score), settings.goal)
    return elites(keys, merits, count)
