"""Exporting a collection. Rows are fetched by id and not through SQL, which would change their types."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb._client.batch import Batch
from replaydb._client.collection import Collection
from replaydb._client.params import Params, filter_of
from replaydb._client.sql import run_query
from replaydb._core.actions import DIGEST_BYTES, split_digests
from replaydb._core.arrays import NO_POSITIONS, Array, from_bytes, objects
from replaydb._core.errors import InvalidInput
from replaydb._core.rows import json_values
from replaydb._core.rows.fields import Spec
from replaydb._core.settings import FORM
from replaydb._core.sql_text import view_name
from replaydb._features.queues.messages import ListGroups
from replaydb._features.searches import batches
from replaydb._features.searches import messages as search_messages
from replaydb._features.searches.columns import added_names
from replaydb._features.searches.handle import Search
from replaydb._features.searches.versions import mixed
from replaydb._files.chunk import Chunk, distinct, least_bytes, spans
from replaydb._files.formats import write_chunks
from replaydb._files.origin import Origin
from replaydb._kernel import protocol as p
from replaydb._store.transfer.imported import Progress

_FETCH_BYTES = 4 * 2**20
# What a search's file has after the fields. The first four are always there, the next where any result has a use for
# them, and the last two on request.
RESULT_COLUMNS = (
    *("status", "repeats", "spread", "finished", "parents", "lookup_only", "program", "any_spelling"),
    *("version", "feasible", "digest", "params"),
)


def export(
    collection: Collection, path: str, where: str | None, params: Params, format: str | None, progress: Progress | None
) -> int:
    ids = collection.ids(where, params)
    collection._encoder.refresh()
    description = collection._encoder.description
    columns = list(columns_of(collection, description.kind))
    if not columns:
        raise InvalidInput(f"{collection.name!r} has no fields yet, so there is nothing to export.")
    groups, waiting = None, NO_POSITIONS
    if description.settings.grouped or description.settings.group_by is not None:
        # Its groups are written one after another, and then the unfinished ones' rows.
        (groups,) = distinct(["_group"], (column.path[0] for column in columns))
        complete = from_bytes(collection._connection.call(ListGroups(collection.name)), "int64")
        waiting = ids[~np.isin(ids, complete)]
        ids = np.concatenate([complete[np.isin(complete, ids)], waiting])

    def pieces() -> Iterator[tuple[Chunk, int]]:
        for span in spans(_sizes(collection, ids, columns), _FETCH_BYTES):
            chunk = _chunk(batch := _fetch(collection, ids[span]), columns)
            if groups and batch.groups is not None:
                chunk.put((groups,), batch.groups, ~np.isin(batch.ids, waiting))
            yield chunk, span.stop

    written = [*columns, Spec((groups,), "int64")] if groups else columns
    return _write(collection, path, written, pieces(), len(ids), format, progress, groups)


def export_results(
    search: Search, path: str, where: str | None, params: Params, format: str | None, progress: Progress | None,
    with_params: bool,
) -> int:  # fmt: skip
    """Every result that stands, with all that an import needs to make it again."""
    call = search._connection.call
    listed = call(search_messages.ListResults(search.name, filter_of(where, params)))
    search._encoder.refresh()
    none, layout = call(search_messages.GetResults(search.name, b"")), search._encoder.packer.layout
    status, repeats, spread, version, feasible, *parameters = batches.added_specs(none)
    of_batch = [*columns_of(search, "search"), status, repeats, spread]
    names = added_names(layout.specs)
    taken = [*names.values(), *(spec.path[0] for spec in layout.specs)]
    names |= zip(["finished", "any_spelling"], distinct(["finished", "any_spelling"], taken), strict=True)
    rare = call(search_messages.ListRarities(search.name)).columns
    kinds = {"finished": "text", "parents": "text", "lookup_only": "bool", "program": "text", "any_spelling": "bool"}
    wanted = {"finished", "any_spelling", *(column for column, values in rare.items() if values)}
    added = {column: Spec((names[column],), dtype) for column, dtype in kinds.items() if column in wanted}
    of_results = [version] * bool(search._encoder.settings.versions) + [feasible] * bool(rare.pop("feasible"))
    if with_params:
        added["digest"] = Spec((names["digest"],), "text")
    parameters *= with_params
    as_given = [Spec(("action",), "text")] * (FORM in layout.number)  # where action_str does not say it all

    def pieces() -> Iterator[tuple[Chunk, int]]:
        done = 0
        for piece in search._pieces(listed.digests):
            batch, span = batches.results([replace(piece, types=none.types)]), slice(done, done + len(piece.rows))
            chunk, done = _chunk(batch, [*of_batch, *of_results, *parameters]), span.stop
            if as_given:
                chunk.put(("action",), objects([json.dumps(a, ensure_ascii=False) for a in batch._raw["action",]]))
            keys = split_digests(listed.digests[span.start * DIGEST_BYTES : done * DIGEST_BYTES])
            digests = [digest.hex() for digest in map(mixed, keys, batch._raw[version.path])]
            times = from_bytes(listed.times, "int64")[span].astype("datetime64[us]")
            values: dict[str, list[Any]] = {column: list(map(rare[column].get, batch.ids.tolist())) for column in rare}
            values["digest"], values["finished"] = digests, np.datetime_as_string(times, timezone="UTC").tolist()
            values["any_spelling"] = from_bytes(piece.any_spelling, "bool").tolist()
            for column, spec in added.items():
                if spec.numeric:
                    chunk.put(spec.path, np.array(values[column], bool))
                else:
                    texts = objects([text or "" for text in values[column]])
                    chunk.put(spec.path, texts, texts != "")
            yield chunk, done

    columns = [*of_batch, *added.values(), *of_results, *parameters, *as_given]
    return _write(search, path, columns, pieces(), len(listed.digests) // DIGEST_BYTES, format, progress)


def _chunk(batch: Batch, columns: list[Spec]) -> Chunk:
    chunk = Chunk({})
    for column in columns:
        values = batch._raw[column.path]
        values = json_values.texts(values) if column.dtype == "json" else values
        chunk.put(column.path, values, ~batch._absent(column.path))
    return chunk


def _write(
    collection: Collection, path: str, columns: list[Spec], pieces: Iterator[tuple[Chunk, int]], total: int,
    format: str | None, progress: Progress | None, groups: str | None = None,
) -> int:  # fmt: skip
    """Each piece comes with the number of rows that are done after it."""
    description = collection._encoder.description
    settings = description.settings
    json_paths = tuple(column.path for column in columns if column.dtype == "json")
    widened = tuple(column.path for column in columns if column.dtype != column.read_dtype)
    columns = [replace(column, dtype="text" if column.path in json_paths else column.read_dtype) for column in columns]
    compressed = tuple(column.path for column in columns if column.compress)
    goal: Any = settings.goal
    origin = Origin(
        description.kind, settings.score, goal, settings.reference, compressed, json_paths, settings.frame_stack,
        settings.stack_axis, settings.objectives, widened, groups, settings.group_by, settings.group_size,
    )  # fmt: skip

    def chunks() -> Iterator[Chunk]:
        for chunk, done in pieces:
            if len(chunk):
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
    for path, values in _fetch(collection, NO_POSITIONS)._in_order():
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
