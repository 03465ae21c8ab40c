"""Questions about embeddings, which buffers and searches both answer."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from replaydb import _protocol as p
from replaydb._core import arguments
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.codes import diverse
from replaydb._core.codes.scan import METRICS, Metric
from replaydb._core.rows.layout import Rows
from replaydb._errors import InvalidInput, InvalidType
from replaydb._handles.batch import Batch
from replaydb._handles.collection import Collection
from replaydb._handles.params import Params, filter_of

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_QUERIES_PER_REQUEST = 64  # other clients get their turn between requests
_FEWEST_CANDIDATES = 200
_CANDIDATES_PER_PICK = 20
_DUPLICATE_COSINE = 0.99


class Similarity:
    """Carries out the methods of the same names on buffers and searches, which document them."""

    def __init__(self, table: Collection) -> None:
        self._name, self._connection, self._encoder = table.name, table._connection, table._encoder
        self._batch, self._checked_for = table._batch, table._checked_for

    def nearest(
        self,
        vector: ArrayLike,
        k: int,
        metric: Metric,
        where: str | None,
        params: Params,
        compressed: bool,
    ) -> Any:
        queries = _checked_queries(vector, metric)
        count, filter = arguments.whole("k", k), filter_of(where, params)
        batches = self._neighbours(queries, count, metric, filter, compressed, None)
        return batches if queries.ndim == 2 else batches[0]

    def near_duplicate(
        self,
        vector: ArrayLike,
        threshold: float | None,
        metric: Metric,
        where: str | None,
        params: Params,
        compressed: bool,
    ) -> Batch | None:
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
        self,
        k: int,
        diversity: float,
        candidates: int | None,
        where: str | None,
        params: Params,
    ) -> Batch:
        k, diversity = arguments.whole("k", k, most=2**56), arguments.number("diversity", diversity, 0, 1)
        usual = max(_FEWEST_CANDIDATES, _CANDIDATES_PER_PICK * k)
        count = arguments.whole("candidates", usual if candidates is None else candidates, k)
        settings = self._encoder.current().settings
        if settings.embedding is None or settings.score is None:
            raise InvalidInput(f"diverse_top_k needs the settings embedding and score, and {self._name!r} lacks one.")
        rows = Rows.unpack(self._connection.call(p.TopK(self._name, count, filter_of(where, params), use=False)).rows)
        vector, picks = (settings.embedding,), NO_POSITIONS
        if len(rows) and vector in rows.layout.number:
            rows = rows.take(np.flatnonzero(~rows.absent(vector)))
            scores = rows.stored((settings.score,)).astype(np.float64) * (1 if settings.goal == "max" else -1)
            picks = diverse.diverse_top_k(scores, rows.stored(vector), k, diversity)
        picked = rows.take(picks).pack()
        self._connection.call(p.Get(self._name, picked.ids, skip_missing=True))  # only the picks count as used
        return self._checked_for(self._batch(p.Drawn(picked)), "score", "embedding")

    def _neighbours(
        self, vectors: Array, count: int, metric: Metric, filter: p.Filter | None, compressed: bool, least: float | None
    ) -> list[Batch]:
        queries, compressed, batches = np.atleast_2d(vectors), arguments.flag("compressed", compressed), []
        for first in range(0, len(queries), _QUERIES_PER_REQUEST):
            some = queries[first : first + _QUERIES_PER_REQUEST].tobytes()
            request = p.Nearest(self._name, some, queries.shape[1], count, metric, filter, compressed, least)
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
        queries = np.asarray(vector)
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
