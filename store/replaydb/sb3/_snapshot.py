"""The transitions themselves, for a saved buffer that must not change as its run goes on."""

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from replaydb._core.rows.fields import flatten
from replaydb._handles.batch import Batch
from replaydb._handles.episodes.episode_set import Episodes
from replaydb.sb3._copying import batches_of

# One compressed part for each batch. They hold plain values, so that a saved buffer names no private class.
Snapshot = list[dict[str, Any]]


def take(episodes: Episodes) -> Snapshot:
    return [_part_of(batch) for batch in batches_of(episodes)]


def batches_in(snapshot: Snapshot) -> Iterator[Batch]:
    for part in snapshot:
        columns, ids, absent = pickle.loads(pa.decompress(part["data"], part["size"], "zstd"))
        yield Batch(columns, ids, absent.__getitem__)


def is_current(snapshot: Snapshot, episodes: Episodes) -> bool:
    """Whether the set holds what it held when the snapshot was taken."""
    batches = batches_of(episodes)
    for part in snapshot:
        if (batch := next(batches, None)) is None or _digest(batch) != part["digest"]:
            return False
    return next(batches, None) is None


def _part_of(batch: Batch) -> dict[str, Any]:
    columns = dict(flatten(dict(batch.items())))
    data = pickle.dumps((columns, batch.ids, {path: ~batch.present(*path) for path in columns}))
    return {"digest": _digest(batch), "size": len(data), "data": pa.compress(data, "zstd", asbytes=True)}


def _digest(batch: Batch) -> bytes:
    digest = hashlib.sha256(batch.ids.tobytes())
    for _, column in flatten(dict(batch.items())):
        digest.update(pickle.dumps(column.tolist()) if column.dtype == object else column.tobytes())
    return digest.digest()
