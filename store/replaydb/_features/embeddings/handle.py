"""Questions about embeddings, which buffers and searches both answer."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from replaydb._client.batch import Batch
from replaydb._client.params import Params, filter_of
from replaydb._client.table import Table
from replaydb._core import arguments
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import bfloat16
from replaydb._core.rows.layout import Rows
from replaydb._features.embeddings import messages as m
from replaydb._features.embeddings.codes import diverse
from replaydb._features.embeddings.codes.scan import METRICS, Metric
from replaydb._kernel import protocol as p
from replaydb._kernel.selectors import Best

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_QUERIES_PER_REQUEST = 64  # other clients get their turn between requests
_FEWEST_CANDIDATES = 200
_CANDIDATES_PER_PICK = 20
_DUPLICATE_COSINE = 0.99


class Similar(Table):
    """The calls that need the setting `embedding`."""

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
        queries = _checked_queries(vector, metric)
        count, filter = arguments.whole("k", k), filter_of(where, params)
        batches = self._neighbours(queries, count, metric, filter, compressed, None)
        return batches if queries.ndim == 2 else batches[0]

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
        queries = _checked_queries(vector, metric)
        if queries.ndim == 2 and len(queries) != 1:
            raise InvalidInput(f"near_duplicate takes one vector; got {len(queries)}. For many, use nearest with k=1.")
        if threshold is None and metric != "cosine":
            raise InvalidInput(f"metric={metric!r} needs a threshold, since its scale is that of the vectors.")
        least = arguments.number("threshold", _DUPLICATE_COSINE if threshold is None else threshold)
        if metric == "l2" and least > 0:
            raise InvalidInput(f"With metric='l2' similarity is minus the distance, so give threshold={-least!r}.")
        (batch,) = self._neighbours(queries, 1, metric, filter_of(where, params), compressed, least)
        return batch if len(batch) else None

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
        k, diversity = arguments.whole("k", k, most=2**56), arguments.number("diversity", diversity, 0, 1)
        usual = max(_FEWEST_CANDIDATES, _CANDIDATES_PER_PICK * k)
        count = arguments.whole("candidates", usual if candidates is None else candidates, k)
        settings = self._encoder.current().settings
        if settings.embedding is None or settings.score is None:
            raise InvalidInput(f"diverse_top_k needs the settings embedding and score, and {self.name!r} lacks one.")
        best = self._ranked(p.Select(self.name, count, Best(), filter_of(where, params), use=False))
        rows = Rows.unpack(best.rows)
        vector, picks = (settings.embedding,), NO_POSITIONS
        if len(rows) and vector in rows.layout.number:
            rows = rows.take(np.flatnonzero(~rows.absent(vector)))
            scores = rows.stored((settings.score,)).astype(np.float64) * (1 if settings.goal == "max" else -1)
            picks = diverse.diverse_top_k(scores, rows.stored(vector), k, diversity)
        picked = rows.take(picks).pack()
        self._connection.call(p.Get(self.name, picked.ids, skip_missing=True))  # only the picks count as used
        return self._checked_for(self._batch(p.Drawn(picked)), "score", "embedding")

    def _neighbours(
        self, vectors: Array, count: int, metric: Metric, filter: p.Filter | None, compressed: bool, least: float | None
    ) -> list[Batch]:
        queries, compressed, batches = np.atleast_2d(vectors), arguments.flag("compressed", compressed), []
        for first in range(0, len(queries), _QUERIES_PER_REQUEST):
            some = queries[first : first + _QUERIES_PER_REQUEST].tobytes()
            request = m.Nearest(self.name, some, queries.shape[1], count, metric, filter, compressed, least)
            found = self._connection.call(request)
            rows, similarities = Rows.unpack(found.rows), np.frombuffer(found.similarities, np.float32)
            for start, stop in pairwise([0, *np.frombuffer(found.lengths, np.int64).cumsum().tolist()]):
                batch = self._batch(p.Drawn(rows.between(start, stop).pack()))
                batch.similarities = similarities[start:stop].copy()
                batch.compressed = np.frombuffer(found.compressed, bool)[start:stop].copy()
                batches.append(batch)
        if batches:
            self._checked_for(batches[0], "embedding")
        return batches


def _checked_queries(vector: ArrayLike, metric: str) -> Array:
    arguments.one_of("metric", metric, METRICS)
    try:
        queries = np.asarray(bfloat16.widened(vector))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"vector is not a rectangular array of numbers: {error}") from None
    if queries.dtype.kind not in "biuf":
        raise InvalidType(f"vector must hold real numbers; got {arguments.brief(vector)}.")
    if queries.ndim not in (1, 2) or not queries.shape[-1]:
        raise InvalidInput(f"vector must be one vector, or a matrix with one a row; got shape {queries.shape}.")
    queries = queries.astype(np.float64)
    if not np.isfinite(queries).all():
        raise InvalidInput("vector holds NaN or infinity. Give finite numbers.")
    if metric == "cosine" and not queries.any(axis=-1).all():
        raise InvalidInput("vector is all zeros, which has no cosine with anything. Use another, or metric='l2'.")
    return queries
