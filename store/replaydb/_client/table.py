"""What Buffer and Search have in common."""

from __future__ import annotations

from typing import Any

from replaydb._client.batch import Batch
from replaydb._client.collection import Collection
from replaydb._client.params import Params, expression, filter_of, plain_params
from replaydb._client.waiting import DEFAULT_TIMEOUT
from replaydb._core import arguments
from replaydb._core.arguments import Rng
from replaydb._core.errors import InvalidInput
from replaydb._kernel import protocol as p
from replaydb._kernel.selectors import Best, Elites, Weighted


class Table(Collection):
    """A collection whose rows stand alone: a buffer or a search."""

    def sample(
        self, n: int, rng: Rng = None, prioritized: bool = False, beta: float = 0.4, *, replace: bool = True,
        where: str | None = None, params: Params = None, timeout: float | None = DEFAULT_TIMEOUT,
        weight: str | None = None,
    ) -> Batch:  # fmt: skip
        """Draw `n` rows at random, and return them with the chance of each draw.

        >>> search = db.search("tuning")
        >>> search.record_many(["a", "b"], [0.0, 2.0])
        >>> search.sample(3, weight="score")["action"].tolist()
        ['b', 'b', 'b']

        Args:
            rng: A seed or a numpy Generator.
            prioritized: Whether to draw in proportion to priority ** alpha. Otherwise draws are uniform.
            beta: The exponent of `batch.weights`, which correct the bias of a prioritized draw.
            replace: Whether a row may be drawn twice. If not, the batch has fewer rows when there are not enough.
            where: A SQL condition that the rows must meet.
            weight: A SQL expression in proportion to which rows are drawn. Where it is 0, NULL or NaN, none is.
            params: The values of the `?` in `weight` and then in `where`.
            timeout: The seconds to wait for the setting `min_size` and for a rate limit.

        Raises:
            Empty: If there is no row to draw.
            Timeout: If the wait takes too long.
        """
        if weight is not None:
            if prioritized:
                raise InvalidInput("Give weight= or prioritized=True, not both. The expression may use _priority.")
            count, weight = arguments.whole("n", n, 0, p.MAX_DRAWS), expression("weight", weight)
            filter = _filter_beside_expression(where, params)
            request = p.Select(
                self.name, count, Weighted(bool(replace), weight), filter, None, arguments.seed_from(rng)
            )
            return self._batch(self._draw(request, timeout))
        return self._batch(self._draw(self._sample_request(n, rng, prioritized, beta, replace, where, params), timeout))

    def top_k(self, k: int, where: str | None = None, params: Params = None, *, by: str | None = None) -> Batch:
        """The best `k` rows held, best first. Ties go to the earlier row, and a NaN or absent score is left out.

        >>> search = db.search("tuning")
        >>> search.record_many(["fast", "slow"], [0.8, 0.9], {"cost": [1, 50]})
        >>> search.top_k(1)["action"][0], search.top_k(1, by="score - 0.01 * cost")["action"][0]
        ('slow', 'fast')

        Args:
            where: A SQL condition that the rows must meet.
            by: A SQL expression that stands in for the score, in the goal's direction.
            params: The values of the `?` in `by` and then in `where`.

        Raises:
            InvalidInput: If `by` is not given, and a buffer has no setting `score` or its rows never had that field.
        """
        if by is not None:
            count, filter = arguments.whole("k", k), _filter_beside_expression(where, params)
            return self._batch(self._ranked(p.Select(self.name, count, Best(expression("by", by)), filter)))
        batch = self._batch(
            self._ranked(p.Select(self.name, arguments.whole("k", k), Best(), filter_of(where, params)))
        )
        return self._checked_for(batch, "score")

    def elites(self, k: int = 1) -> Batch:
        """The best `k` rows held of each niche, best first, with the niches in the order of their best rows.

        >>> cells = db.search("cells", niche="cell", keep_best=1)
        >>> cells.record_many(["a", "b", "c"], [1, 2, 3], {"cell": [0, 1, 1]})
        >>> cells.elites()["action"].tolist()
        ['c', 'a']

        Raises:
            InvalidInput: If the collection has no setting `niche`, or its rows never had those fields.
        """
        batch = self._batch(self._ranked(self._elites(arguments.whole("k", k))))
        return self._checked_for(batch, "score", "niche")

    def to_dict(self) -> dict[str, Any]:
        """All rows as a dict of columns, in order of arrival, with gaps as in a `Batch`. It does not count as use.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": [1, 2]})
        >>> steps.to_dict()
        {'x': array([1, 2])}
        """
        return self._batch(self._connection.call(p.Get(self.name, self.ids().tobytes(), True, False)))._as_dict()

    def _elites(self, count: int) -> p.Request[Any]:
        return p.Select(self.name, count, Elites())

    def _ranked(self, request: p.Request[Any]) -> p.Drawn:
        """Only a draw is ever held back."""
        drawn: p.Drawn = self._connection.call(request)
        return drawn


def _filter_beside_expression(where: str | None, params: Params) -> p.Filter:
    return p.Filter("true" if where is None else expression("where", where), plain_params(params))
