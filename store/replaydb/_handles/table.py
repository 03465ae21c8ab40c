"""What Buffer and Search have in common."""

from __future__ import annotations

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
            request = p.WeightedSample(self.name, count, weight, filter, arguments.seed_from(rng), bool(replace))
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
            return self._batch(self._connection.call(p.TopBy(self.name, count, expression("by", by), filter)))
        batch = self._batch(self._connection.call(p.TopK(self.name, arguments.whole("k", k), filter_of(where, params))))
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
        batch = self._batch(self._connection.call(p.Elites(self.name, arguments.whole("k", k))))
        return self._checked_for(batch, "score", "niche")

    def to_dict(self) -> dict[str, Any]:
        """All rows as a dict of columns, in order of arrival, with gaps as in a `Batch`. It does not count as use.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": [1, 2]})
        >>> steps.to_dict()
        {'x': array([1, 2])}
        """
        return self._batch(self._connection.call(p.Get(self.name, self.ids().tobytes(), True, False)))._as_dict()

    # These need the setting `embedding`.

    def nearest(
        self, vector: ArrayLike, k: int = 10, *, metric: Metric = "cosine", where: str | None = None,
        params: Params = None, compressed: bool = True,
    ) -> Any:  # fmt: skip
        """The `k` rows whose embeddings are most like a vector, as a Batch with the most alike first.

        `batch.similarities` is exact where the exact vector is kept, and estimated from its code elsewhere.

        >>> notes = db.buffer("notes", embedding="vector")
        >>> ids = notes.extend({"text": ["east", "north"], "vector": np.eye(2)})
        >>> notes.nearest([0.1, 0.9], k=1)["text"][0]
        'north'

        Args:
            vector: One vector. A matrix with one in each row gives a list of Batches.
            metric: "cosine", "ip" for the inner product, or "l2" for minus the distance.
            where, params: A SQL condition that the rows must meet. Evicted rows are then left out.
            compressed: Whether to include evicted rows whose code is still held. `batch.compressed` marks them,
                and they have only their id, score, decoded vector and a search's action.

        Raises:
            InvalidInput: If the collection has no setting `embedding`, or the vector has another length.
        """
        return self._similarity().nearest(vector, k, metric, where, params, compressed)

    def near_duplicate(
        self, vector: ArrayLike, threshold: float | None = None, *, metric: Metric = "cosine",
        where: str | None = None, params: Params = None, compressed: bool = True,
    ) -> Batch | None:  # fmt: skip
        """The nearest row as a Batch of one if its similarity is at least `threshold`, and otherwise None.

        `threshold` is 0.99 for the cosine, and must be given for another metric. For "l2", a distance of at most
        0.1 is a threshold of -0.1. `vector`, `metric`, `where`, `params` and `compressed` are as in `nearest`.

        >>> notes = db.buffer("notes", embedding="vector")
        >>> ids = notes.extend({"text": ["east", "north"], "vector": np.eye(2)})
        >>> notes.near_duplicate([1, 0.01])["text"][0], notes.near_duplicate([1, 1])
        ('east', None)
        """
        return self._similarity().near_duplicate(vector, threshold, metric, where, params, compressed)

    def diverse_top_k(
        self, k: int, diversity: float = 0.5, *, candidates: int | None = None, where: str | None = None,
        params: Params = None,
    ) -> Batch:  # fmt: skip
        """Pick `k` good rows whose embeddings are unlike each other, and return them in the order picked.

        The best row comes first. Each later one has the greatest `(1 - diversity) * merit - diversity * closeness`,
        where merit maps the candidates' scores onto [0, 1] and closeness is the highest cosine with an earlier pick.

        >>> ideas = db.buffer("ideas", score="score", embedding="vector")
        >>> ids = ideas.extend({"score": [3, 2, 1], "vector": [[1.0, 0.0], [1.0, 0.1], [0.0, 1.0]]})
        >>> ideas.diverse_top_k(2)["score"]
        array([3, 1])

        Args:
            diversity: From 0, which gives the best rows, to 1.
            candidates: How many of the best rows to pick from, by default max(200, 20 * k). Those with no embedding
                are left out.
            where, params: A SQL condition that the rows must meet.

        Raises:
            InvalidInput: If the collection lacks the setting `embedding` or `score`.
        """
        return self._similarity().diverse_top_k(k, diversity, candidates, where, params)

    def _similarity(self) -> Similarity:
        from replaydb._handles.nearest import Similarity  # those with no embedding never load it

        return Similarity(self)


def _filter_beside_expression(where: str | None, params: Params) -> p.Filter:
    return p.Filter("true" if where is None else expression("where", where), plain_params(params))
