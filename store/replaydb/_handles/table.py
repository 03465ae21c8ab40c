"""What Buffer and Search have in common."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from replaydb import _protocol as p
from replaydb._core import arguments
from replaydb._core.arguments import Rng
from replaydb._errors import InvalidInput
from replaydb._handles.batch import Batch
from replaydb._handles.collection import Collection
from replaydb._handles.params import Params, expression, filter_of, plain_params
from replaydb._handles.waiting import DEFAULT_TIMEOUT

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from replaydb._core.codes.scan import Metric
    from replaydb._handles.nearest import Similarity


class Table(Collection):
    """A collection whose rows stand alone: a buffer or a search."""

    def sample(
        self, n: int, rng: Rng = None, prioritized: bool = False, beta: float = 0.4, *, replace: bool = True,
        where: str | None = None, params: Params = None, timeout: float | None = DEFAULT_TIMEOUT,
        weight: str | None = None,
    ) -> Batch:  # fmt: skip
        """Draw `n` rows, uniformly or in proportion to priority ** alpha.

        With `replace=False` the rows are distinct, and fewer if there are not enough. `where` is a SQL
        condition on the fields. It waits up to `timeout` seconds for `min_size` and for the rate limit.

        `weight` is a SQL expression, such as "1 / (1 + children)", in proportion to which rows are drawn. A row
        for which it is 0, NULL or NaN is never drawn. `params` fills the `?` of `weight` and then those of `where`.
        """
        if weight is not None:
            if prioritized:
                raise InvalidInput("Give weight= or prioritized=True, not both. The expression may use _priority.")
            count, weight = arguments.whole("n", n, 0, p.MAX_DRAWS), expression("weight", weight)
            filter = _filter_beside_expression(where, params)
            request = p.WeightedSample(self.name, count, weight, filter, arguments.seed_from(rng), bool(replace))
            return self._batch(self._draw(request, timeout))
        return self._batch(self._draw(self._sample_request(n, rng, prioritized, beta, replace, where, params), timeout))

    def top_k(self, k: int, where: str | None = None, params: Params = None, *, by: str | None = None) -> Batch:
        """The best `k` rows, best first. Ties go to the earlier row; a NaN or absent score is left out.

        `by` is a SQL expression, such as "score - 0.01 * cost", that stands in for the score, in the goal's
        direction. `params` fills the `?` of `by` and then those of `where`.
        """
        if by is not None:
            count, filter = arguments.whole("k", k), _filter_beside_expression(where, params)
            return self._batch(self._connection.call(p.TopBy(self.name, count, expression("by", by), filter)))
        batch = self._batch(self._connection.call(p.TopK(self.name, arguments.whole("k", k), filter_of(where, params))))
        self._warn_if_unseen("score", batch)
        return batch

    def elites(self, k: int = 1) -> Batch:
        """The best `k` rows held of each niche, best first, with the niches in the order of their best rows.

        Ties go to the earlier row. Raises InvalidInput without the setting `niche`.

            cells = db.search("cells", niche="cell", keep_best=1)
            parent = rng.choice(cells.elites()["action"])
        """
        batch = self._batch(self._connection.call(p.Elites(self.name, arguments.whole("k", k))))
        if k and not len(batch) and len(self):  # a misspelt field would otherwise give empty answers for ever
            niche = self._encoder.current().settings.niche
            warnings.warn(f"{self.name!r} has niche={niche!r}, but no scored row has these fields.", stacklevel=2)
        return batch

    def to_dict(self) -> dict[str, Any]:
        """All rows as columns, in order of arrival. It does not count as use."""
        return dict(self._batch(self._connection.call(p.Get(self.name, self.ids().tobytes(), True, False))).items())

    # These need the setting `embedding`.

    def nearest(
        self, vector: ArrayLike, k: int = 10, *, metric: Metric = "cosine", where: str | None = None,
        params: Params = None, compressed: bool = True,
    ) -> Any:  # fmt: skip
        """The `k` rows most like a vector as a Batch, best first. A matrix of queries gives a list of Batches.

        `batch.similarities` holds the cosine, the inner product ("ip") or minus the distance ("l2"). It is
        exact where the exact vector is kept, and estimated from the code elsewhere. `batch.compressed` marks
        evicted rows, of which only the id, score, decoded vector and a search's action are left. They are left
        out with `compressed=False`, and with `where`, since the fields that it would test are gone.
        """
        return self._similarity().nearest(vector, k, metric, where, params, compressed)

    def near_duplicate(
        self, vector: ArrayLike, threshold: float | None = None, *, metric: Metric = "cosine",
        where: str | None = None, params: Params = None, compressed: bool = True,
    ) -> Batch | None:  # fmt: skip
        """The nearest row as a Batch of one if its similarity is at least `threshold`, and otherwise None.

        `threshold` is 0.99 for the cosine unless given. The other options are those of `nearest`,
        so for "l2" a distance of at most 0.1 is a threshold of -0.1.
        """
        return self._similarity().near_duplicate(vector, threshold, metric, where, params, compressed)

    def diverse_top_k(
        self, k: int, diversity: float = 0.5, *, candidates: int | None = None, where: str | None = None,
        params: Params = None,
    ) -> Batch:  # fmt: skip
        """`k` good rows that are unlike each other, in the order picked, from the best `candidates` rows.

        The best row comes first. Each later one has the greatest `(1 - diversity) * merit - diversity *
        closeness`, where merit maps the candidates' scores onto [0, 1] and closeness is the highest cosine with
        an earlier pick. There are max(200, 20 * k) candidates unless given. One with no embedding is left out.
        """
        return self._similarity().diverse_top_k(k, diversity, candidates, where, params)

    def _similarity(self) -> Similarity:
        from replaydb._handles.nearest import Similarity  # those with no embedding never load it

        return Similarity(self)


def _filter_beside_expression(where: str | None, params: Params) -> p.Filter:
    return p.Filter("true" if where is None else expression("where", where), plain_params(params))
