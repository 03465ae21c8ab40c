"""Nearest-neighbour search over codes. The caller owns every array, and none is changed or kept."""

import sys
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._core.errors import InvalidInput
from replaydb._features.embeddings.codes.arrays import (
    FLOAT32_MAX,
    Bytes,
    Doubles,
    Positions,
    Singles,
    checked_integer,
    checked_vectors,
    row_chunks,
    split_size,
    to_singles,
)
from replaydb._features.embeddings.codes.codec import Codec
from replaydb._features.embeddings.codes.ranking import best_first, largest
from replaydb._features.embeddings.codes.shortlist import Metric as Metric
from replaydb._features.embeddings.codes.shortlist import Probe, shortlist
from replaydb._features.embeddings.codes.sketch import Sketch

METRICS: tuple[Metric, ...] = get_args(Metric)

# Rows and queries are taken in blocks, which bounds temporary memory.
_SEGMENT_ROWS = 1 << 18  # whole words of signs
_QUERY_BLOCK = 64
_BLOCK_SIMILARITIES = 1 << 19

_SHORTLIST_SHARE = 0.01
_SHORTLIST_SHARE_DIM = 384  # below this, signs say less and the share grows
_MIN_SHORTLIST = 1000
_SHORTLIST_PER_RESULT = 30
_MAX_USEFUL_SHARE = 0.3


class _Queries(NamedTuple):
    norms: Doubles
    along: Doubles  # [q, means]: the unit query's component along each mean
    projected: Doubles

    def block(self, rows: slice) -> "_Queries":
        return _Queries(self.norms[rows], self.along[rows], self.projected[rows])


def nearest(
    codec: Codec,
    codes: Bytes,
    sketch: Sketch,
    allowed: NDArray[np.bool_] | None,
    queries: ArrayLike,
    k: int,
    metric: Metric,
    *,
    shortlist_share: float | None = None,
) -> tuple[Positions, Singles]:
    """Return the positions and similarities of each query's best rows, both shaped (q, min(k, allowed rows)).

    Best comes first, and ties go to the lower position. `sketch` describes the codes, position by position.
    Similarities come from an estimate of the cosine, clipped to [-1, 1], and the stored norms; for
    "l2" they are minus the distance. A zero query has cosine 0 with everything.

    Among many rows, only a shortlist chosen by sign bits is scored. `shortlist_share` overrides its share of
    the rows, and 1 scores them all.
    """
    _check_metric(metric)
    k = checked_integer("k", k, 0, sys.maxsize)
    query_rows = np.atleast_2d(checked_vectors("queries", queries, codec.dim))
    if shortlist_share is None:
        shortlist_share = _SHORTLIST_SHARE * max(1.0, _SHORTLIST_SHARE_DIM / codec.dim) ** 2
    elif not 0 < shortlist_share <= 1:
        raise InvalidInput(f"shortlist_share must be above 0 and at most 1, got {shortlist_share}")
    _check_aligned(codec, codes, sketch, allowed)

    k = min(k, len(codes) if allowed is None else int(np.count_nonzero(allowed)))
    positions = np.empty((len(query_rows), k), np.int64)
    similarities = np.empty((len(query_rows), k), np.float32)
    if k == 0:
        return positions, similarities
    for block in row_chunks(len(query_rows), 1, _QUERY_BLOCK):
        prepared = _prepare(codec, query_rows[block])
        by_segment = []
        for segment in row_chunks(len(codes), 1, _SEGMENT_ROWS):
            scan = _Scan(codec, codes, sketch, segment, None if allowed is None else allowed[segment], metric)
            by_segment.append(scan.best(prepared, k, shortlist_share))
        for query, leaders in enumerate(zip(*by_segment, strict=True), block.start):
            found, scores = map(np.concatenate, zip(*leaders, strict=True))  # in order of position, which settles ties
            order = best_first(scores, k)
            positions[query], similarities[query] = found[order], to_singles(scores[order])
    return positions, similarities


def exact_similarities(queries: ArrayLike, vectors: ArrayLike, metric: Metric) -> Singles:
    """Return float32[q, n] as `nearest` defines similarity, worked out in float64 from whole vectors."""
    _check_metric(metric)
    vector_rows = np.atleast_2d(vectors)
    dim = vector_rows.shape[-1]
    query_rows = _comparable(np.atleast_2d(checked_vectors("queries", queries, dim)), metric)
    similarities = np.empty((len(query_rows), len(vector_rows)), np.float32)
    for chunk in row_chunks(len(checked_vectors("vectors", vector_rows, dim)), dim):
        rows = _comparable(vector_rows[chunk], metric)
        for query, found in zip(query_rows, similarities, strict=True):
            if metric == "l2":
                gaps = rows - query  # expanding the square would lose small distances
                found[chunk] = to_singles(0 - np.sqrt(np.vecdot(gaps, gaps)))
            else:
                found[chunk] = to_singles(np.vecdot(rows, query))
    return similarities


class _Scan(NamedTuple):
    """The search of one segment of the rows. `allowed` covers the segment, and is None for all of it."""

    codec: Codec
    codes: Bytes
    sketch: Sketch
    segment: slice
    allowed: NDArray[np.bool_] | None
    metric: Metric

    def best(self, queries: _Queries, k: int, share: float) -> list[tuple[Positions, Doubles]]:
        """Return each query's k best rows and their similarities, in order of position."""
        start = self.segment.start
        count = self.segment.stop - start if self.allowed is None else int(np.count_nonzero(self.allowed))
        size = max(_MIN_SHORTLIST, _SHORTLIST_PER_RESULT * k, int(share * count))
        found = []
        if size > _MAX_USEFUL_SHARE * count:
            rows = np.arange(count) if self.allowed is None else np.flatnonzero(self.allowed)
            for block in row_chunks(len(queries.norms), count, _BLOCK_SIMILARITIES):
                found += self._best_among(start + rows, queries.block(block), k)
        else:
            for single in row_chunks(len(queries.norms), 1, 1):
                query = queries.block(single)
                rows = shortlist(self.sketch, self.segment, self.allowed, self._probe(query), k, size)
                found += self._best_among(start + rows, query, k)
        return found

    def _best_among(self, rows: Positions, queries: _Queries, k: int) -> list[tuple[Positions, Doubles]]:
        products = self.codec.residual_products(queries.projected.astype(np.float32), self.codes, rows)
        cosines = self.sketch.cosines(rows, products, queries.along)
        similarities = _from_cosines(cosines, queries.norms[:, None], self.sketch.norms[rows], self.metric)
        chosen = [largest(scores, k) for scores in similarities]
        return [(rows[best], scores[best]) for best, scores in zip(chosen, similarities, strict=True)]

    def _probe(self, query: _Queries) -> Probe:
        along = query.along[0, -1]
        residual = query.projected[0] - along * self.codec.projected_means[-1]
        return Probe(float(query.norms[0]), float(along), residual[self.codec.directions.sign_columns], self.metric)


def _prepare(codec: Codec, queries: NDArray[np.generic]) -> _Queries:
    units, rms = split_size(queries)
    norms = np.minimum(rms, FLOAT32_MAX) * np.sqrt(codec.dim)
    return _Queries(norms, units @ codec.means.T, codec.directions.project(units, roughly=True))


def _from_cosines(cosines: Doubles, query_norms: Doubles, norms: Doubles, metric: Metric) -> Doubles:
    if metric == "cosine":
        return cosines
    if metric == "ip":
        return cosines * query_norms * norms
    return 0 - np.sqrt((norms - query_norms) ** 2 + 2 * query_norms * norms * (1 - cosines))


def _comparable(rows: NDArray[np.generic], metric: Metric) -> Doubles:
    if metric == "cosine":
        return split_size(rows)[0]
    return rows.astype(np.float64).clip(-1e150, 1e150)  # sums of products stay finite, and so never NaN


def _check_metric(metric: str) -> None:
    if metric not in METRICS:
        raise InvalidInput(f"metric must be one of {', '.join(map(repr, METRICS))}, got {metric!r}")


def _check_aligned(codec: Codec, codes: Bytes, sketch: Sketch, allowed: NDArray[np.bool_] | None) -> None:
    expected: list[tuple[str, NDArray[np.generic] | None, str, tuple[int, ...]]] = [
        ("codes", codes, "uint8", (len(codes), codec.code_bytes)),
        ("allowed", allowed, "bool", (len(codes),)),
    ]
    for name, array, dtype, shape in expected:
        if array is not None and (array.dtype != dtype or array.shape != shape):
            raise InvalidInput(f"{name} must be {dtype} of shape {shape}, got {array.dtype} of {array.shape}")
    if sketch.capacity < len(codes) or sketch.mean_count != len(codec.means):
        raise InvalidInput(f"sketch must describe all {len(codes)} codes, about the newest mean")
