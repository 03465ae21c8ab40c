"""Nearest neighbours across shards."""

import numpy as np
from msgspec.structs import replace

from replaydb._features.embeddings import messages as m
from replaydb._transport.shards.reading import joined, joined_values
from replaydb._transport.shards.router import Router, routes


@routes(m.Nearest)
def nearest(router: Router, request: m.Nearest) -> m.Neighbours:
    parts = router.group.all(replace(request, use=False))
    rows, queries = joined([part.rows for part in parts]), len(parts[0].lengths) // 8
    similarities = joined_values([part.similarities for part in parts], "float32")
    compressed = joined_values([part.compressed for part in parts], "bool")
    query = np.tile(np.arange(queries), len(parts)).repeat(joined_values([part.lengths for part in parts], "int64"))
    order = np.lexsort((rows.ids, compressed, -similarities, query))
    best = order[np.arange(len(order)) - query[order].searchsorted(query[order]) < request.count]
    router.reader.count_use(request, rows := rows.take(best))
    lengths = np.bincount(query[best], minlength=queries).astype(np.int64)
    return m.Neighbours(rows.pack(), lengths.tobytes(), similarities[best].tobytes(), compressed[best].tobytes())
