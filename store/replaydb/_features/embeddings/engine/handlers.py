"""Nearest-neighbour search over a collection's whole rows and its compressed ones."""

from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array, from_bytes
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._features.embeddings import messages as m
from replaydb._features.embeddings.codes.scan import Metric, exact_similarities
from replaydb._features.embeddings.engine.field import Embedded, EmbeddingField
from replaydb._kernel import protocol as p
from replaydb._kernel.dispatch import Call, handles
from replaydb._kernel.handlers.selection import matching
from replaydb._kernel.rows.rowset import RowSet

# With exact vectors at hand, the codes choose this many candidates for each result. Coarse codes need more.
_CANDIDATES_PER_RESULT = {1: 12, 2: 6, 3: 4}
_FEWEST_CANDIDATES = 32


class _Hits(NamedTuple):
    """Every query's results in turn."""

    positions: Array
    similarities: Array
    compressed: Array
    lengths: Array


@handles(m.Nearest)
async def nearest(call: Call, request: m.Nearest) -> m.Neighbours:
    values = from_bytes(request.queries, "float64")
    if len(values) % request.dim:
        raise InvalidInput(f"{len(values)} numbers are not a whole number of vectors of {request.dim}.")
    collection, queries = call.store.registry.get(request.name), values.reshape(-1, request.dim)
    if (entry := collection.entry).settings.embedding is None or not isinstance(collection, Embedded):
        raise InvalidInput(
            f"{entry.name!r} has no embedding. Name its field in a new one: db.{entry.kind}(..., embedding=...)."
        )
    if embeddings := collection.embeddings:
        if request.dim != embeddings.vector.elements:
            raise InvalidInput(
                f"Field {embeddings.vector.name!r} has {embeddings.vector.elements} numbers, "
                f"but the query has {request.dim}."
            )
        await collection.filler.warm()
    among = await matching(call, collection, request.filter)
    if embeddings is None or embeddings.codec is None:
        return m.Neighbours(Rows.blank(entry.layout, NO_POSITIONS).pack(), bytes(8 * len(queries)), b"", b"")
    hits = _search(collection, embeddings, request, queries, among.listed() if request.filter else None)
    rows = await _deliver(collection, embeddings, hits, request.use and not call.client.readonly)
    if hits.compressed.any():
        await collection.complete_remains(rows, np.flatnonzero(hits.compressed))
    return m.Neighbours(rows.pack(), hits.lengths.tobytes(), hits.similarities.tobytes(), hits.compressed.tobytes())


def _search(
    collection: Embedded, embeddings: EmbeddingField, request: m.Nearest, queries: Array, allowed: Array | None
) -> _Hits:
    codec, settings, count, metric = embeddings.codec, collection.settings, request.count, request.metric
    assert codec is not None
    wanted = count
    if settings.keep_exact and count:
        wanted = min(max(_FEWEST_CANDIDATES, count * _CANDIDATES_PER_RESULT.get(settings.bits, 3)), len(collection))
    positions, similarities = embeddings.whole.nearest(codec, queries, wanted, metric, allowed)
    if settings.keep_exact:
        positions.sort(axis=1)  # so that ties go to the earlier row
        similarities = _exact(collection.rows, embeddings.vector.path, queries, positions, metric)
    whole_count = positions.shape[1]
    if request.compressed and allowed is None and len(embeddings.compressed.rows):
        others, estimates = embeddings.compressed.coded.nearest(codec, queries, count, metric, None)
        positions, similarities = np.hstack([positions, others]), np.hstack([similarities, estimates])
    order = (-similarities).argsort(axis=1, kind="stable")[:, :count]
    each = np.arange(len(queries))[:, None]
    positions, similarities = positions[each, order], similarities[each, order]
    kept = similarities >= np.float64(-np.inf if request.min_similarity is None else request.min_similarity)
    return _Hits(positions[kept], similarities[kept], order[kept] >= whole_count, kept.sum(axis=1))


def _exact(rowset: RowSet, path: Path, queries: Array, positions: Array, metric: Metric) -> Array:
    """Read a piece at a time, since the candidates' other fields may be large."""
    flat, width, step = positions.reshape(-1), positions.shape[1], rowset.chunk_rows()
    similarities = np.empty(len(flat), np.float32)
    for start in range(0, len(flat), step):
        vectors = rowset.read(flat[start : start + step]).stored(path)
        stop = start + len(vectors)
        for query in range(start // width, -(-stop // width)):
            first, last = max(start, query * width), min(stop, (query + 1) * width)
            similarities[first:last] = exact_similarities(queries[query], vectors[first - start : last - start], metric)
    return similarities.reshape(positions.shape)


async def _deliver(collection: Embedded, embeddings: EmbeddingField, hits: _Hits, use: bool) -> Rows:
    if not hits.compressed.any():
        return await collection.deliver(hits.positions, use)
    if len(hits.positions) * embeddings.layout.width > p.MAX_BATCH_BYTES:
        raise InvalidInput(f"One call returns at most {p.MAX_BATCH_BYTES >> 30} GiB of rows. Ask for fewer.")
    if use:
        embeddings.compressed.rows.touch(hits.positions[hits.compressed])
    remains = embeddings.remains(hits.positions[hits.compressed])
    whole = await collection.deliver(hits.positions[~hits.compressed], use)
    return Rows.concatenate([whole, remains]).take(hits.compressed.argsort(kind="stable").argsort())
