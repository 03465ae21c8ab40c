"""The calls that read a search: its results, their history, and what to replay."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from msgspec.structs import replace

from replaydb._client.batch import Batch
from replaydb._client.params import Params, expression, filter_of, plain_params
from replaydb._core import arguments
from replaydb._core.actions import DIGEST_BYTES, canonical, digest, ranks, split_digests
from replaydb._core.arguments import Rng
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.errors import InvalidInput, NotFound
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Packed, Rows
from replaydb._core.settings import OWN_FIELDS
from replaydb._core.sql_text import quote
from replaydb._features.embeddings.handle import Similar
from replaydb._features.searches import batches, versions
from replaydb._features.searches import messages as m
from replaydb._features.searches.columns import added_names
from replaydb._features.searches.recorder import many_of, warn
from replaydb._features.searches.result import Result
from replaydb._kernel import protocol as p
from replaydb._kernel.selectors import Uniform
from replaydb._transport import process_hooks
from replaydb._transport.interface import Address, Connection

T = TypeVar("T")

_SOLVED_RANK = 0.99
_FIRST_PIECE = 256  # results, before their size is known
_NOT_FIELDS = {"action", *(spec.name for spec in OWN_FIELDS["search"])}


class SearchReading(Similar):
    def __init__(
        self, connection: Connection, name: str, description: p.Description | None, version: str | None = None
    ) -> None:
        """Without a `version` it takes the latest, and keeps to that when others are made."""
        super().__init__(connection, name, description)
        self._version = versions.latest(self._encoder.current().settings) if version is None else version

    def __reduce__(self) -> tuple[Any, ...]:
        restore, place = super().__reduce__()
        return restore, (*place, self._version)

    @classmethod
    def _restore(cls, address: Address, name: str, version: str = "") -> Self:
        return cls(process_hooks.connection_for(address), name, None, version)

    @property
    def version(self) -> str | None:
        """The version of the evaluator whose results this handle records and finds, or None if it has none."""
        return self._version or None

    def stats(self) -> p.Stats:
        """The search's totals, as of now. Those of results and of the queue are of this handle's version.

        >>> db.search("tuning").stats().evaluated
        0
        """
        return self._connection.call(m.GetVersionStats(self.name, self._version))

    def _key(self, action: Any) -> bytes:
        return versions.key_of(canonical(action), self._version)

    def _keys(self, actions: Iterable[Any]) -> list[bytes]:
        return list(map(self._key, many_of("actions", actions)))

    def lookup(self, action: Any) -> Result | None:
        """The `Result` of `action`, even if it was evicted, or None if it has none.

        The fields of an evicted result are those that the history keeps. In a search with objectives, the score is
        the first of them, and all of them are among the fields.

        >>> search = db.search("tuning")
        >>> search.record("a", 0.9, {"note": "fine"})
        >>> search.lookup("a"), search.lookup("b")
        (Result(score=0.9, fields={'note': 'fine'}, state=None, feasible=True), None)
        """
        if (known := self._connection.call(m.Lookup(self.name, self._key(action), True))) is None:
            return None
        return Result(known.score, next(_fields_of(known.row)) if known.row else None, feasible=known.feasible)

    def lookup_many(self, actions: Iterable[Any]) -> list[Result | None]:
        """What `lookup` gives for each of the `actions`, in one round trip.

        >>> search = db.search("tuning")
        >>> search.record("a", 0.9)
        >>> [result and result.score for result in search.lookup_many(["a", "b"])]
        [0.9, None]
        """
        answers = self._connection.call(m.LookupMany(self.name, self._keys(actions)))
        fields = _fields_of(answers.rows) if answers.rows else iter(())
        return [
            None if state == m.UNKNOWN else Result(score, next(fields, None), feasible=state == m.KNOWN)
            for state, score in zip(answers.states, answers.scores, strict=True)
        ]

    def __contains__(self, action: object) -> bool:
        """Whether the action is in the replay pool now."""
        return self._connection.call(m.Contains(self.name, self._key(action)))

    # The pool has the samples of every version, and a handle sees those of its own.

    @property
    def _is_only_version(self) -> bool:
        return (self._encoder.current().settings.versions or ("",)) == (self._version,)

    def _in_version(self, filter: p.Filter | None, ask: Callable[[p.Filter | None], T]) -> T:
        if self._is_only_version:
            answer = ask(filter)
            if self._is_only_version:  # the answer tells of any version that was made before it
                return answer
        self._encoder.refresh()  # a new field may have taken the column's name
        column = quote(added_names(self._encoder.packer.layout.specs)["version"])
        return ask(_both(filter, versions.condition(column, self._version)))

    def __len__(self) -> int:
        rows = self.stats().rows
        return rows if self._is_only_version else len(self.ids())

    def ids(self, where: str | None = None, params: Params = None) -> Array:
        """The ids of this version's samples in order of arrival, or of those that meet the SQL condition `where`.

        `params` fills the condition's `?` or `$name`.

        >>> search = db.search("tuning")
        >>> search.record_many(["a", "b"], [1, 2])
        >>> len(search.ids("score > ?", [1]))
        1
        """
        call, filter = self._connection.call, filter_of(where, params)
        return self._in_version(filter, lambda its: from_bytes(call(p.ListIds(self.name, its)), "int64")).copy()

    def _draw(self, request: p.Select, timeout: float | None) -> p.Drawn:
        draw = super()._draw
        return self._in_version(request.filter, lambda filter: draw(replace(request, filter=filter), timeout))

    def _ranked(self, request: p.Request[Any]) -> p.Drawn:
        ranked = super()._ranked
        if not isinstance(request, p.Select):
            return ranked(request)
        return self._in_version(request.filter, lambda filter: ranked(replace(request, filter=filter)))

    def _neighbours(self, vectors: Array, count: int, metric: Any, filter: p.Filter | None, *more: Any) -> list[Batch]:
        neighbours = super()._neighbours
        return self._in_version(filter, lambda filter: neighbours(vectors, count, metric, filter, *more))

    # The history

    def history(
        self, where: str | None = None, params: Params = None, *, columns: Sequence[str] | None = None
    ) -> Batch:
        """Every result that stands, evicted and failed ones included, in the order in which they were recorded.

        It has every version's. Beside the pool's columns it has `status`, `repeats`, `spread`, `version`, `feasible`
        and, for actions that are dicts, `params`. It does not count as use.

        >>> search = db.search("tuning", capacity=1)
        >>> search.record_many([{"depth": 2}, {"depth": 6}, {"depth": 9}], [0.9, 0.7, 0.5])
        >>> deep = search.history("params.depth > ?", [5])
        >>> deep["params"]["depth"], deep["score"]
        (array([6, 9]), array([0.7, 0.5]))

        Args:
            where, params: A SQL condition on the view `history.NAME`.
            columns: The names of the only columns to read. A nested one is named with dots, as in "params.depth".

        Raises:
            NotFound: If the search has results, and one of the `columns` is none of theirs.
        """
        names = None if columns is None else [arguments.text("A column", name) for name in many_of("columns", columns)]
        keys = self._listed(where, params)
        if names is None:
            return batches.results(list(self._pieces(keys)))
        self._encoder.refresh()
        layout = self._encoder.packer.layout
        pieces = list(self._pieces(keys, batches.paths_for(names, layout)))
        return batches.chosen(pieces, names, layout)

    def top_k(self, k: int, where: str | None = None, params: Params = None, *, by: str | None = None) -> Batch:
        """The best `k` of all the results that stand, evicted or not, best first. Ties go to the earlier action.

        Failures, infeasible results, those that are only to be looked up and those of other versions are left out. An
        evicted one has the fields that the history keeps.

        >>> search = db.search("tuning", capacity=1)
        >>> search.record_many(["fast", "slow"], [0.8, 0.9], {"cost": [1, 50]})
        >>> search.top_k(2)["action"].tolist(), search.top_k(1, by="score - 0.01 * cost")["action"][0]
        (['slow', 'fast'], 'fast')

        Args:
            where: A SQL condition on the view `history.NAME`.
            by: A SQL expression that stands in for the score, in the goal's direction.
            params: The values of the `?` in `by` and then in `where`.
        """
        request = m.BestResults(self.name, arguments.whole("k", k), version=self._version)
        if by is None:
            request.filter = filter_of(where, params)
        else:
            request.by = expression("by", by)
            request.filter = p.Filter("true" if where is None else expression("where", where), plain_params(params))
        return self._batch(self._connection.call(request))

    def _elites(self, count: int) -> p.Request[Any]:
        return m.BestResults(self.name, count, by_niche=True, version=self._version)

    def _count_results(self, where: str, params: Params) -> int:
        return len(self._listed(where, params)) // DIGEST_BYTES

    def _listed(self, where: str | None, params: Params) -> bytes:
        return self._connection.call(m.ListResults(self.name, self._history_filter(where, params))).digests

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

    def _pieces(self, digests: bytes, paths: list[Path] | None = None) -> Iterator[m.Results]:
        """At least one, so that no results still have their columns."""
        start, count = 0, max(1, min(_FIRST_PIECE, 2**24 // self._encoder.current().packer.layout.width))
        while not start or start < len(digests):
            stop = start + count * DIGEST_BYTES
            yield (piece := self._connection.call(m.GetResults(self.name, digests[start:stop], paths)))
            start, count = stop, piece.at_once

    def pareto(self, *, where: str | None = None, params: Params = None) -> Batch:
        """The results that no other matches in every objective and beats in one, best first by the first objective.

        Equal points are all on it, and evicted results count. It has the columns of `history`, among them one for
        each objective.

        >>> models = db.search("models", goal={"loss": "min", "ms": "min"})
        >>> models.record_many(["big", "small", "bad"], {"loss": [0.1, 0.3, 0.4], "ms": [90, 7, 50]})
        >>> models.pareto()["action"].tolist()
        ['big', 'small']

        Args:
            where, params: A SQL condition on the view `history.NAME`. The front is that of the results which meet it.

        Raises:
            InvalidInput: Unless the search's goal is a dict of objectives.
        """
        request = m.Pareto(self.name, self._history_filter(where, params), self._version)
        return batches.results([self._connection.call(request)])

    def lineage(self, action: Any) -> Batch:
        """The result of `action` and then those of its ancestors, nearest first and each once, evicted or not.

        It has the columns of `history`, and `parents` holds each one's parents by their `ids`. A parent that never
        had a result is left out, and one that has none under this version is found under another.

        >>> search = db.search("evolution")
        >>> search.record("seed", 1)
        >>> search.record("child", 2, parents=["seed"])
        >>> search.lineage("child")["action"].tolist()
        ['child', 'seed']

        Raises:
            NotFound: If the action itself never had a result.
        """
        first = digest(text := canonical(action))
        found = self._connection.call(m.Ancestry(self.name, [first], self._version))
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
        keys = dict(zip(found.digests, found.keys, strict=True))
        return batches.results(list(self._pieces(b"".join(keys[child] for child in order))), links)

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
        best = m.BestResults(self.name, n, filter, to_replay=True, min_rank=min_rank, version=self._version)
        if greedy:
            drawn = self._connection.call(best)
        else:
            seed = arguments.seed_from(random)
            shape = None if min_rank is None else m.RankedAtLeast(min_rank)
            drawn = self._draw(p.Select(self.name, n, Uniform(replace=False), filter, shape, seed), None)
            self._connection.call(p.Get(self.name, drawn.rows.ids, skip_missing=True))  # which counts as use
        if n and not len(drawn.rows):
            drawn = self._connection.call(replace(best, count=1, min_rank=None))
        rows = Rows.unpack(drawn.rows)
        return batches.samples(rows.take(random.permutation(len(rows))), drawn)

    def recent(self, n: int) -> Batch:
        """The last `n` on-policy records, oldest first and repeats included, from the durable window.

        >>> search = db.search("tuning")
        >>> search.record_many(["a", "b", "a"], [1, 2, 1], on_policy=True)
        >>> search.recent(2)["action"].tolist()
        ['b', 'a']
        """
        return self._batch(self._connection.call(m.Recent(self.name, arguments.whole("n", n), self._version)))

    def baseline(self, epoch: int, n: int) -> float:
        """The mean rank that a policy gradient should beat, or the mean score if there is no reference.

        It is 0.0 with no on-policy record. When `epoch` is 0, or nothing can be replayed, it is taken over the
        on-policy window. Later it is taken over the max(2, 2 * n - 1) results that a greedy `replay` takes first.

        >>> search = db.search("tuning")
        >>> search.record_many(["a", "b", "c"], [1, 2, 6], on_policy=True)
        >>> search.baseline(0, 1), search.baseline(1, 1)
        (3.0, 4.0)
        """
        epoch, n = arguments.whole("epoch", epoch), arguments.whole("n", n, most=2**60)
        rows = Rows.unpack(self._connection.call(m.Recent(self.name, 2**62, self._version)).rows)
        if len(rows) and epoch:
            request = m.BestResults(self.name, max(2, 2 * n - 1), to_replay=True, use=False, version=self._version)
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


def _both(filter: p.Filter | None, condition: str) -> p.Filter:
    return p.Filter(f"(\n{filter.where}\n) AND {condition}", filter.params) if filter else p.Filter(condition)


def _fields_of(rows: Packed) -> Iterator[dict[str, Any] | None]:
    for row in batches.samples(Rows.unpack(rows)).rows():
        yield {name: value for name, value in row.items() if name not in _NOT_FIELDS} or None
