"""Exporting a collection. Rows are fetched by id and not through SQL, which would change their types."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb import _protocol as p
from replaydb._core.actions import DIGEST_BYTES
from replaydb._core.arrays import NO_POSITIONS, Array, objects
from replaydb._core.rows import json_values
from replaydb._core.rows.fields import Spec, flatten
from replaydb._core.settings import FORM
from replaydb._core.sql_text import view_name
from replaydb._errors import InvalidInput
from replaydb._files import Chunk, Origin, write_chunks
from replaydb._files.chunk import least_bytes, spans
from replaydb._handles.batch import Batch
from replaydb._handles.collection import Collection
from replaydb._handles.imported import Progress
from replaydb._handles.params import Params, filter_of
from replaydb._handles.search import Search, batches
from replaydb._handles.sql import run_query

_FETCH_BYTES = 4 * 2**20


def export(
    collection: Collection, path: str, where: str | None, params: Params, format: str | None, progress: Progress | None
) -> int:
    ids = collection.ids(where, params)
    collection._encoder.refresh()
    description = collection._encoder.description
    columns = list(columns_of(collection, description.kind))
    if not columns:
        raise InvalidInput(f"{collection.name!r} has no fields yet, so there is nothing to export.")
    pieces = (
        (_fetch(collection, ids[span]), span.stop) for span in spans(_sizes(collection, ids, columns), _FETCH_BYTES)
    )
    return _write(collection, path, columns, pieces, len(ids), format, progress)


def export_history(
    search: Collection, path: str, where: str | None, params: Params, format: str | None, progress: Progress | None
) -> int:
    if not isinstance(search, Search):
        raise InvalidInput(f"{search.name!r} is not a search, so it has no history. Export it without that option.")
    digests = search._connection.call(p.ListResults(search.name, filter_of(where, params))).digests
    search._encoder.refresh()
    none = search._connection.call(p.GetResults(search.name, b""))
    columns = [*columns_of(search, "search"), *batches.added_specs(none)]

    def pieces() -> Iterator[tuple[Batch, int]]:
        done = 0
        for piece in search._pieces(digests):
            yield batches.results([replace(piece, types=none.types)]), (done := done + len(piece.rows))

    return _write(search, path, columns, pieces(), len(digests) // DIGEST_BYTES, format, progress)


def _write(
    collection: Collection, path: str, columns: list[Spec], pieces: Iterator[tuple[Batch, int]], total: int,
    format: str | None, progress: Progress | None,
) -> int:  # fmt: skip
    """Each piece comes with the number of rows that are done after it."""
    description = collection._encoder.description
    settings = description.settings
    json_paths = tuple(column.path for column in columns if column.dtype == "json")
    columns = [replace(column, dtype="text") if column.path in json_paths else column for column in columns]
    as_given = description.kind == "search" and FORM in collection._encoder.packer.layout.number
    columns += [Spec(("action",), "text")] * as_given  # where action_str does not say how they were given
    compressed = tuple(column.path for column in columns if column.compress)
    goal: Any = settings.goal
    stacking = settings.frame_stack, settings.stack_axis
    origin = Origin(description.kind, settings.score, goal, settings.reference, compressed, json_paths, *stacking)

    def chunks() -> Iterator[Chunk]:
        for batch, done in pieces:
            chunk, values = Chunk({}), dict(flatten(dict(batch.items())))
            values |= {path: json_values.texts(values[path]) for path in json_paths}
            if as_given:
                values["action",] = objects([json.dumps(a, ensure_ascii=False) for a in values["action",]])
            for column in columns:
                chunk.put(column.path, values[column.path], ~batch._absent(column.path))
            if len(batch):
                yield chunk
            if progress:
                progress(done, total)

    return write_chunks(path, columns, chunks(), format=format, origin=origin)


def _fetch(collection: Collection, ids: Array) -> Batch:
    request = p.Get(collection.name, ids.tobytes(), skip_missing=True, use=False)
    return collection._batch(collection._connection.call(request))


def columns_of(collection: Collection, kind: str) -> Iterator[Spec]:
    """An empty batch shows the columns that reads give, with next_obs added and frames stacked."""
    specs = {spec.path: spec for spec in collection._encoder.packer.layout.specs}
    for path, values in flatten(dict(_fetch(collection, NO_POSITIONS).items())):
        if spec := specs.get(("obs", *path[1:]) if (kind, path[0]) == ("episodes", "next_obs") else path):
            yield Spec(path, spec.dtype, spec.shape if values.dtype == object else values.shape[1:], spec.compress)


def _sizes(collection: Collection, ids: Array, columns: list[Spec]) -> Array:
    """About what each row takes in memory. The few that are far above the average are looked up."""
    stats = collection.stats()
    usual = max(stats.bytes // max(stats.rows, 1), least_bytes(columns), 64)
    sizes = np.full(len(ids), usual, np.int64)
    if any(column.holds_objects for column in columns) and stats.bytes > _FETCH_BYTES:
        query = f"SELECT _id, _bytes FROM {view_name(collection.sql_name)} WHERE _bytes > ? ORDER BY _id"
        large = run_query(collection._connection, query, [4 * usual], None, None).read_all()
        large_ids, large_sizes = (column.to_numpy() for column in large.columns)
        found = np.isin(ids, large_ids)
        sizes[found] = large_sizes[large_ids.searchsorted(ids[found])]
    return sizes
