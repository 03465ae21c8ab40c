"""Nearest-neighbour search over a collection's whole rows and its compressed ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replaydb import _protocol as p
from replaydb._core.arrays import Array, from_bytes, objects
from replaydb._core.codes.scan import Metric, exact_similarities
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._core.settings import FORM
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.embeddings.field import EmbeddingField
from replaydb._engine.handlers.rows import filtered
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.search.recording import ACTION, rank
from replaydb._engine.rows.rowset import RowSet
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.entry import Entry
from replaydb._errors import InvalidInput

# With exact vectors at hand, the codes choose this many candidates for each result. Coarse codes need more.
_CANDIDATES_PER_RESULT = {1: 12, 2: 6, 3: 4}
_FEWEST_CANDIDATES = 32


class _Hits(NamedTuple):
    """Every query's results in turn."""

    positions: Array
    similarities: Array
    compressed: Array
    lengths: Array


def _warm(collection: LiveBuffer) -> None:
    if collection.embeddings:
        collection.sampler.filler.warm()


@handles(p.Nearest, locked=False)
def nearest(call: Call, request: p.Nearest) -> p.Neighbours:
    values = from_bytes(request.queries, "float64")
    if len(values) % request.dim:
        raise InvalidInput(f"{len(values)} numbers are not a whole number of vectors of {request.dim}.")
    queries, use = values.reshape(-1, request.dim), request.use and not call.client.readonly

    def search(collection: LiveBuffer, allowed: Callable[[], Array | None]) -> tuple[Entry, Rows, _Hits]:
        entry, embeddings = collection.entry, collection.embeddings
        if entry.settings.embedding is None:
            raise InvalidInput(
                f"{entry.name!r} has no embedding. Name its field in a new one: db.{entry.kind}(..., embedding=...)."
            )
        if embeddings and request.dim != embeddings.vector.elements:
            raise InvalidInput(
                f"Field {embeddings.vector.name!r} has {embeddings.vector.elements} numbers, "
                f"but the query has {request.dim}."
            )
        if embeddings is None or embeddings.codec is None:
            none = np.zeros(0, np.int64)
            return entry, Rows.blank(entry.layout, none), _Hits(none, none, none, np.zeros(len(queries), np.int64))
        hits = _search(collection, embeddings, request, queries, allowed())
        return entry, _deliver(collection, embeddings, hits, use), hits

    entry, rows, hits = filtered(call, request.name, request.filter, search, prepare=_warm)
    if entry.kind == "search" and hits.compressed.any():
        _restore_actions(call, entry, rows, np.flatnonzero(hits.compressed))
    return p.Neighbours(rows.pack(), hits.lengths.tobytes(), hits.similarities.tobytes(), hits.compressed.tobytes())


def _search(
    collection: LiveBuffer, embeddings: EmbeddingField, request: p.Nearest, queries: Array, allowed: Array | None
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
        vectors = rowset.read(flat[start : start + step], unlock=False).stored(path)
        stop = start + len(vectors)
        for query in range(start // width, -(-stop // width)):
            first, last = max(start, query * width), min(stop, (query + 1) * width)
            similarities[first:last] = exact_similarities(queries[query], vectors[first - start : last - start], metric)
    return similarities.reshape(positions.shape)


def _deliver(collection: LiveBuffer, embeddings: EmbeddingField, hits: _Hits, use: bool) -> Rows:
    if not hits.compressed.any():
        return collection.deliver(hits.positions, use)
    if len(hits.positions) * embeddings.layout.width > p.MAX_BATCH_BYTES:
        raise InvalidInput(f"One call returns at most {p.MAX_BATCH_BYTES >> 30} GiB of rows. Ask for fewer.")
    if use:
        embeddings.compressed.rows.touch(hits.positions[hits.compressed])
    remains = embeddings.remains(hits.positions[hits.compressed])
    whole = collection.deliver(hits.positions[~hits.compressed], use)
    return Rows.concatenate([whole, remains]).take(hits.compressed.argsort(kind="stable").argsort())


def _restore_actions(call: Call, entry: Entry, rows: Rows, compressed: Array) -> None:
    """Fill in the rank of a search's compressed rows, and the action where the ledger has it."""

    def read(cursor: Cursor) -> dict[int, tuple[str, str | None]]:
        with cursor.among("row_id", np.unique(rows.ids[compressed])) as (condition, _):
            source = f"{name_of(schema.attempts)} WHERE collection = {entry.id} AND action IS NOT NULL"
            found = cursor.all(f"SELECT row_id, action, form FROM {source} AND final AND {condition} ORDER BY number")
            return {row_id: (action, form) for row_id, action, form in found}

    store = call.store
    with store.lock:
        results_in = store.registry.search(entry.name).ledger.last_commit
    texts, remains = store.committer.read_acknowledged(read, results_in), rows.take(compressed)
    for column, path in enumerate([ACTION, FORM] if FORM in remains.layout.number else [ACTION]):
        found = objects([(texts.get(row_id, ("", ""))[column] or "").encode() for row_id in remains.ids.tolist()])
        remains.assign(path, found, found == b"")
    rank(remains, entry.settings)
    rows.put(compressed, remains)
