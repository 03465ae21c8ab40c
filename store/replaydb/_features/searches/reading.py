"""The calls that read a search: its results, their history, and what to replay."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaydb._client.batch import Batch
from replaydb._client.params import Params, expression, filter_of, plain_params
from replaydb._core import arguments
from replaydb._core.actions import DIGEST_BYTES, canonical, digest, ranks, split_digests
from replaydb._core.arguments import Rng
from replaydb._core.errors import InvalidInput, NotFound
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import OWN_FIELDS
from replaydb._features.embeddings.handle import Similar
from replaydb._features.searches import batches
from replaydb._features.searches import messages as m
from replaydb._features.searches.columns import added_names
from replaydb._features.searches.recorder import warn
from replaydb._features.searches.result import Result
from replaydb._kernel import protocol as p
from replaydb._kernel.selectors import Uniform

_SOLVED_RANK = 0.99
_FIRST_PIECE = 256  # results, before their size is known
_NOT_FIELDS = {"action", *(spec.name for spec in OWN_FIELDS["search"])}


class SearchReading(Similar):
    def lookup(self, action: Any) -> Result | None:
        """The `Result` of `action`, even if it was evicted, or None if it has none.

        The fields of an evicted result are those that the history keeps. In a search with objectives, the score is
        the first of them, and all of them are among the fields.

        >>> search = db.search("tuning")
        >>> search.record("a", 0.9, {"note": "fine"})
        >>> search.lookup("a"), search.lookup("b")
        (Result(score=0.9, fields={'note': 'fine'}, state=None), None)
        """
        known = self._connection.call(m.Lookup(self.name, digest(canonical(action)), True))
        if known is None or known.row is None:
            return None if known is None else Result(known.score)
        (row,) = batches.samples(Rows.unpack(known.row)).rows()
        return Result(known.score, {name: value for name, value in row.items() if name not in _NOT_FIELDS} or None)

    def __contains__(self, action: object) -> bool:
        """Whether the action is in the replay pool now."""
        return self._connection.call(m.Contains(self.name, digest(canonical(action))))

    # The history

    def history(self, where: str | None = None, params: Params = None) -> Batch:
        """Every result that stands, evicted and failed ones included, in the order in which they were recorded.

        Beside the pool's columns it has `status`, `repeats`, `spread` and, for actions that are dicts, `params`.
        It does not count as use.

        >>> search = db.search("tuning", capacity=1)
        >>> search.record_many([{"depth": 2}, {"depth": 6}, {"depth": 9}], [0.9, 0.7, 0.5])
        >>> deep = search.history("params.depth > ?", [5])
        >>> deep["params"]["depth"], deep["score"]
        (array([6, 9]), array([0.7, 0.5]))

        Args:
            where, params: A SQL condition on the view `history.NAME`.
        """
        listed = self._connection.call(m.ListResults(self.name, self._history_filter(where, params)))
        return batches.results(list(self._pieces(listed.digests)))

    def top_k(self, k: int, where: str | None = None, params: Params = None, *, by: str | None = None) -> Batch:
        """The best `k` of all the results that stand, evicted or not, best first. Ties go to the earlier action.

        Failures and results that are only to be looked up are left out. An evicted one has the fields that the
        history keeps.

        >>> search = db.search("tuning", capacity=1)
        >>> search.record_many(["fast", "slow"], [0.8, 0.9], {"cost": [1, 50]})
        >>> search.top_k(2)["action"].tolist(), search.top_k(1, by="score - 0.01 * cost")["action"][0]
        (['slow', 'fast'], 'fast')

        Args:
            where: A SQL condition on the view `history.NAME`.
            by: A SQL expression that stands in for the score, in the goal's direction.
            params: The values of the `?` in `by` and then in `where`.
        """
        request = m.BestResults(self.name, arguments.whole("k", k))
        if by is None:
            request.filter = filter_of(where, params)
        else:
            request.by = expression("by", by)
            request.filter = p.Filter("true" if where is None else expression("where", where), plain_params(params))
        return self._batch(self._connection.call(request))

    def _elites(self, count: int) -> p.Request[Any]:
        return m.BestResults(self.name, count, by_niche=True)

    def _count_results(self, where: str, params: Params) -> int:
        return (
            len(self._connection.call(m.ListResults(self.name, self._history_filter(where, params))).digests)
            // DIGEST_BYTES
        )

    def _history_filter(self, where: str | None, params: Params) -> p.Filter | None:
        if (filter := filter_of(where, params)) is None:
            return None
        words = set(re.findall(r"\w+", filter.where.lower()))
        for column, name in added_names(self._encoder.current().packer.layout.specs).items():
            if column != name and column in words:
                warn(
                    f"{self.name!r} has a field of its own called {column}, so that is what the condition tests. "
                    f"The history's column is {name}."
                )
        return filter

    def _pieces(self, digests: bytes) -> Iterator[m.Results]:
        """At least one, so that no results still have their columns."""
        start, count = 0, max(1, min(_FIRST_PIECE, 2**24 // self._encoder.current().packer.layout.width))
        while not start or start < len(digests):
            stop = start + count * DIGEST_BYTES
            yield (piece := self._connection.call(m.GetResults(self.name, digests[start:stop])))
            start, count = stop, piece.at_once

    def pareto(self) -> Batch:
        """The results that no other matches in every objective and beats in one, best first by the first objective.

        Equal points are all on it, and evicted results count. It has the columns of `history`, among them one for
        each objective.

        >>> models = db.search("models", goal={"loss": "min", "ms": "min"})
        >>> models.record_many(["big", "small", "bad"], {"loss": [0.1, 0.3, 0.4], "ms": [90, 7, 50]})
        >>> models.pareto()["action"].tolist()
        ['big', 'small']

        Raises:
            InvalidInput: Unless the search's goal is a dict of objectives.
        """
        return batches.results([self._connection.call(m.Pareto(self.name))])

    def lineage(self, action: Any) -> Batch:
        """The result of `action` and then those of its ancestors, nearest first and each once, evicted or not.

        It has the columns of `history`, and `parents` holds each one's parents by their `ids`. A parent that never
        had a result is left out.

        >>> search = db.search("evolution")
        >>> search.record("seed", 1)
        >>> search.record("child", 2, parents=["seed"])
        >>> search.lineage("child")["action"].tolist()
        ['child', 'seed']

        Raises:
            NotFound: If the action itself never had a result.
        """
        first = digest(text := canonical(action))
        found = self._connection.call(m.Ancestry(self.name, [first]))
        parents = dict(zip(found.digests, map(split_digests, found.parents), strict=True))
        if first not in parents:
            raise NotFound(f"{self.name!r} has no result for {text[:200].decode(errors='ignore')}, so no lineage.")
        order, places = [first], {first: 0}
        for child in order:
            for parent in parents[child]:
                if parent in parents and parent not in places:
                    places[parent] = len(order)
                    order.append(parent)
        links = [[places[parent] for parent in parents[child] if parent in places] for child in order]
        return batches.results(list(self._pieces(b"".join(order))), links)

    # Replay

    def replay(
        self, n: int, greedy: bool = True, threshold: float | None = 0.8, rng: Rng = None, *,
        where: str | None = None, params: Params = None,
    ) -> Batch:  # fmt: skip
        """Choose up to `n` distinct good results to train on again, and return them in random order.

        >>> search = db.search("tuning", reference=10)
        >>> search.record_many(["a", "b", "c"], [9.5, 9.0, 2.0])
        >>> sorted(search.replay(3)["action"])
        ['a', 'b']

        Args:
            greedy: Whether to take the best that qualify, evicted or not. Otherwise they are drawn from the pool.
            threshold: The least rank that qualifies. If none does, the single best is returned. Without the setting
                `reference` there are no ranks, and every result qualifies.
            rng: A seed or a numpy Generator.
            where, params: A SQL condition that the results must meet.
        """
        n, random = arguments.whole("n", n, 0, p.MAX_DRAWS), arguments.generator(rng)
        min_rank = None if threshold is None else arguments.any_number("threshold", threshold)
        filter = filter_of(where, params)
        if greedy:
            drawn = self._connection.call(m.BestResults(self.name, n, filter, to_replay=True, min_rank=min_rank))
        else:
            seed = arguments.seed_from(random)
            shape = None if min_rank is None else m.RankedAtLeast(min_rank)
            drawn = self._draw(p.Select(self.name, n, Uniform(replace=False), filter, shape, seed), None)
            self._connection.call(p.Get(self.name, drawn.rows.ids, skip_missing=True))  # which counts as use
        if n and not len(drawn.rows):
            drawn = self._connection.call(m.BestResults(self.name, 1, filter, to_replay=True))
        rows = Rows.unpack(drawn.rows)
        return batches.samples(rows.take(random.permutation(len(rows))), drawn)

    def recent(self, n: int) -> Batch:
        """The last `n` on-policy records, oldest first and repeats included, from the durable window.

        >>> search = db.search("tuning")
        >>> search.record_many(["a", "b", "a"], [1, 2, 1], on_policy=True)
        >>> search.recent(2)["action"].tolist()
        ['b', 'a']
        """
        return self._batch(self._connection.call(m.Recent(self.name, arguments.whole("n", n))))

    def baseline(self, epoch: int, n: int) -> float:
        """The mean rank that a policy gradient should beat, or the mean score if there is no reference.

        It is 0.0 with no on-policy record. When `epoch` is 0, or nothing can be replayed, it is taken over the
        on-policy window. Later it is taken over the max(2, 2n - 1) results that a greedy `replay` would take first.

        >>> search = db.search("tuning")
        >>> search.record_many(["a", "b", "c"], [1, 2, 6], on_policy=True)
        >>> search.baseline(0, 1), search.baseline(1, 1)
        (3.0, 4.0)
        """
        epoch, n = arguments.whole("epoch", epoch), arguments.whole("n", n, most=2**60)
        rows = Rows.unpack(self._connection.call(m.Recent(self.name, 2**62)).rows)
        if len(rows) and epoch:
            request = m.BestResults(self.name, max(2, 2 * n - 1), to_replay=True, use=False)
            best = Rows.unpack(self._connection.call(request).rows)
            rows = best if len(best) else rows
        settings = self._encoder.current().settings
        values = rows.stored(("score",))[~np.isnan(rows.stored(("score",)))]
        if settings.reference is not None:
            values = ranks(values, settings.goal, settings.reference)
        return float(values.mean()) if len(values) else 0.0

    def is_hard(self) -> bool:
        """Whether the best rank among the results that stand is below 0.99. It is true of an empty search.

        >>> search = db.search("tuning", reference=100)
        >>> search.record("a", 90)
        >>> search.is_hard()
        True

        Raises:
            InvalidInput: If the search has no setting `reference`.
        """
        best, settings = self.stats().best, self._encoder.current().settings
        if settings.reference is None:
            raise InvalidInput(f"is_hard needs the best achievable score: db.search({self.name!r}, reference=...).")
        return best is None or bool(ranks(np.array([best]), settings.goal, settings.reference)[0] < _SOLVED_RANK)

    def _batch(self, drawn: p.Drawn) -> Batch:
        return batches.samples(Rows.unpack(drawn.rows), drawn)
