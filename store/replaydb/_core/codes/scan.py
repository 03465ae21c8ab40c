"""Nearest-neighbour search over codes. The caller owns every array, and none is changed or kept."""

import sys
from functools import lru_cache
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._core.codes.arrays import (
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
from replaydb._core.codes.codec import Codec
from replaydb._core.codes.ranking import best_first, largest
from replaydb._core.codes.sketch import SketchView, Words, sign_words
from replaydb._errors import InvalidInput

Metric = Literal["cosine", "ip", "l2"]
METRICS: tuple[Metric, ...] = get_args(Metric)

# Rows and queries are taken in blocks, which bounds temporary memory.
_SEGMENT_ROWS = 1 << 18
_BLOCK_WORDS = 1 << 16  # so that a step's temporaries stay in a core's cache
_QUERY_BLOCK = 64
_BLOCK_SIMILARITIES = 1 << 19

_SHORTLIST_SHARE = 0.01
_SHORTLIST_SHARE_DIM = 384  # below this, signs say less and the share grows
_MIN_SHORTLIST = 1000
_SHORTLIST_PER_RESULT = 30
_MAX_USEFUL_SHARE = 0.3
_OPTIMISM_DEVIATIONS = 2.0


class _Queries(NamedTuple):
    norms: Doubles
    along: Doubles  # [q, means]: the unit query's component along each mean
    projected: Doubles

    def block(self, rows: slice) -> "_Queries":
        return _Queries(self.norms[rows], self.along[rows], self.projected[rows])


def nearest(
    codec: Codec,
    codes: Bytes,
    sketch: Words,
    allowed: NDArray[np.bool_] | None,
    queries: ArrayLike,
    k: int,
    metric: Metric,
    *,
    shortlist_share: float | None = None,
) -> tuple[Positions, Singles]:
    """Return the positions and similarities of each query's best rows, both shaped (q, min(k, allowed rows)).

    Best comes first, and ties go to the lower position. `sketch` is `codec.sketch(codes)`, one column a code.
    Similarities come from an unbiased estimate of the cosine, clipped to [-1, 1], and the stored norms; for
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
        leaders = [(np.empty(0, np.int64), np.empty(0))] * len(prepared.norms)
        for segment in row_chunks(len(codes), 1, _SEGMENT_ROWS):
            mask = None if allowed is None else allowed[segment]
            scan = _Scan(codec, codes[segment], sketch[:, segment], mask, metric)
            for query, (found, scores) in enumerate(scan.best(prepared, k, shortlist_share)):
                # Earlier segments go first, so ties still fall to the lower position.
                found = np.concatenate([leaders[query][0], found + segment.start])
                scores = np.concatenate([leaders[query][1], scores])
                order = best_first(scores, k)
                leaders[query] = found[order], scores[order]
        positions[block] = [found for found, _ in leaders]
        similarities[block] = to_singles(np.array([scores for _, scores in leaders]))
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
    """The search of one segment. `allowed` is None for all rows."""

    codec: Codec
    codes: Bytes
    sketch: Words
    allowed: NDArray[np.bool_] | None
    metric: Metric

    def best(self, queries: _Queries, k: int, share: float) -> list[tuple[Positions, Doubles]]:
        """Return each query's k best rows and their similarities, in order of position."""
        count = len(self.codes) if self.allowed is None else int(np.count_nonzero(self.allowed))
        shortlist_size = max(_MIN_SHORTLIST, _SHORTLIST_PER_RESULT * k, int(share * count))
        found = []
        if shortlist_size > _MAX_USEFUL_SHARE * count:
            rows = np.arange(count) if self.allowed is None else np.flatnonzero(self.allowed)
            for block in row_chunks(len(queries.norms), count, _BLOCK_SIMILARITIES):
                found += self._best_among(rows, queries.block(block), k)
        else:
            for single in row_chunks(len(queries.norms), 1, 1):
                query = queries.block(single)
                found += self._best_among(self._shortlist(query, shortlist_size), query, k)
        return found

    def _best_among(self, rows: Positions, queries: _Queries, k: int) -> list[tuple[Positions, Doubles]]:
        view = SketchView.of(self.sketch)
        products = self.codec.residual_products(queries.projected.astype(np.float32), self.codes, rows)
        along = queries.along.take(view.mean_numbers[rows], axis=1)
        # The true residual is at right angles to the mean, so the part of its code that is not is dropped.
        cosines = (products - along * view.leans[rows]) * (view.across[rows] * view.scales[rows])
        cosines = (cosines + along * view.along[rows]).clip(-1, 1)
        similarities = _from_cosines(cosines, queries.norms[:, None], view.norms[rows], self.metric)
        chosen = [largest(scores, k) for scores in similarities]
        return [(rows[best], scores[best]) for best, scores in zip(chosen, similarities, strict=True)]

    def _shortlist(self, query: _Queries, size: int) -> Positions:
        """Choose the rows whose signs, norm and angle to the mean promise one query the most."""
        view = SketchView.of(self.sketch)
        along = query.along[0]
        across = np.sqrt(np.maximum(1 - along**2, 0))
        residuals = query.projected - along[:, None] * self.codec.projected_means
        signs = sign_words(residuals[:, self.codec.directions.sign_columns])
        cosine_by_flips = _hopeful_cosines(self.codec.dim)

        # All but the first 1,023 rows ever encoded name the newest mean: assume it, then redo the others.
        promise = np.empty(len(self.codes))
        product_by_flips = cosine_by_flips * across[-1]
        for chunk in row_chunks(len(promise), len(signs), _BLOCK_WORDS):
            part = promise[chunk]
            product_by_flips.take(_count_flips(view.signs[:, chunk], signs[:, -1:]), mode="clip", out=part)
            part *= view.across[chunk]
            part += along[-1] * view.along[chunk]
        early = np.flatnonzero(view.mean_numbers != len(along) - 1)
        numbers = view.mean_numbers[early]
        flips = _count_flips(view.signs[:, early], signs.take(numbers, axis=1))
        promise[early] = (
            cosine_by_flips[flips] * across[numbers] * view.across[early] + along[numbers] * view.along[early]
        )

        if self.metric == "l2":  # minus the squared distance, less the query's constant share of it
            promise *= 2 * query.norms[0]
            promise -= view.norms
        if self.metric != "cosine":
            promise *= view.norms
        if query.norms[0] == 0 and self.metric != "l2":
            promise[:] = 0
        if self.allowed is not None:
            promise[~self.allowed] = -np.inf
        return largest(promise, size)


def _prepare(codec: Codec, queries: NDArray[np.generic]) -> _Queries:
    units, rms = split_size(queries)
    norms = np.minimum(rms, FLOAT32_MAX) * np.sqrt(codec.dim)
    return _Queries(norms, units @ codec.means.T, codec.directions.project(units))


def _count_flips(signs: Words, query_signs: Words) -> NDArray[np.uint16]:
    """Count the sign bits that differ in each column."""
    flips: NDArray[np.uint16] = np.bitwise_count(signs ^ query_signs).sum(axis=0, dtype=np.uint16)
    return flips


@lru_cache(maxsize=16)
def _hopeful_cosines(dim: int) -> Doubles:
    """For each number of flipped signs, a high estimate of the cosine.

    A sign flips with probability angle / pi. Erring high favours the rows whose similarity is least certain,
    those with a large norm or residual, over rows that are surely mediocre.
    """
    share = np.arange(dim + 1) / dim
    hopeful_share = share - _OPTIMISM_DEVIATIONS * np.sqrt(share * (1 - share) / dim)
    cosines: Doubles = np.cos(np.pi * np.maximum(hopeful_share, share / 2))
    return cosines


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


def _check_aligned(codec: Codec, codes: Bytes, sketch: Words, allowed: NDArray[np.bool_] | None) -> None:
    expected: list[tuple[str, NDArray[np.generic] | None, str, tuple[int, ...]]] = [
        ("codes", codes, "uint8", (len(codes), codec.code_bytes)),
        ("sketch", sketch, "uint64", (codec.sketch_words, len(codes))),
        ("allowed", allowed, "bool", (len(codes),)),
    ]
    for name, array, dtype, shape in expected:
        if array is not None and (array.dtype != dtype or array.shape != shape):
            raise InvalidInput(f"{name} must be {dtype} of shape {shape}, got {array.dtype} of {array.shape}")
