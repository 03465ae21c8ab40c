"""Exporting an episode set as a Minari dataset."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from replaydb._client.collection import Collection
from replaydb._client.params import Params
from replaydb._client.sql import run_query
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.layout import Rows
from replaydb._core.sql_text import view_name
from replaydb._files.chunk import Chunk, joined, least_bytes
from replaydb._files.limits import CHUNK_BYTES
from replaydb._files.minari.about import About
from replaydb._files.minari.writer import SPECS, MinariWriter
from replaydb._kernel import protocol as p
from replaydb._store.transfer import provenance
from replaydb._store.transfer.exporting import columns_of
from replaydb._store.transfer.imported import Progress


class MinariExport:
    """A space that is None, and metadata that is not given, are those of the dataset that the set was imported from."""

    def __init__(
        self, episodes: Collection, target: str, observation_space: Any = None, action_space: Any = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:  # fmt: skip
        episodes._encoder.refresh()
        if (kind := episodes._encoder.description.kind) != "episodes":
            raise InvalidInput(f"Minari holds episodes, and {episodes.name!r} is a {kind}. Export it to Parquet.")
        self._episodes = episodes
        self._fields = [
            Spec(c.path, c.read_dtype, c.shape) for c in columns_of(episodes, kind) if c.path[0] != "next_obs"
        ]
        if not any(field.path[0] == "action" for field in self._fields):
            raise InvalidInput(f"{episodes.name!r} has no steps yet, so there is nothing to export.")
        about = About.decode(provenance.saved(episodes._connection, episodes.name))
        about.metadata |= metadata or {}
        self.writer = MinariWriter(target, self._fields, about, observation_space, action_space)
        location = json.dumps(episodes._connection.address.location)[1:-1]
        if any(location in (self.writer.metadata.get(key) or "") for key in SPECS):
            raise InvalidInput(
                "The environment's spec names this store, which the dataset would publish. In place of env=, pass "
                "observation_space= and action_space=."
            )

    def run(self, where: str | None, params: Params, progress: Progress | None) -> int:
        chosen = np.sort(self._episodes.ids(where, params))

        def chunks() -> Iterator[Chunk]:
            done = 0
            for ids in self._runs(chosen):
                if parts := self._fetch(ids):
                    yield joined(parts)
                done += len(ids)
                if progress:
                    progress(done, len(chosen))

        return self.writer.write(chunks())

    def _runs(self, chosen: Array) -> Iterator[Array]:
        """The ids of each run of consecutive steps of one episode, in the order in which the episodes began."""
        query = f"SELECT _id, episode, step FROM {view_name(self._episodes.sql_name)} ORDER BY episode, step"
        held = np.zeros((0, 3), np.int64)
        for batch in run_query(self._episodes._connection, query, None, None, None) if len(chosen) else ():
            rows = np.stack([column.to_numpy() for column in batch.columns], axis=1)
            is_chosen = chosen.take(chosen.searchsorted(rows[:, 0]), mode="clip") == rows[:, 0]
            rows = np.concatenate([held, rows[is_chosen]])
            breaks = np.flatnonzero((np.diff(rows[:, 1:], axis=0) != [0, 1]).any(axis=1)) + 1
            *complete, held = np.split(rows, breaks)
            yield from (run[:, 0] for run in complete)
        if len(held):
            yield held[:, 0]

    def _fetch(self, ids: Array) -> list[Chunk]:
        """The row before the run's first step, and then its steps. Those that are evicted meanwhile are its first."""
        parts: list[Chunk] = []
        size = max(1, CHUNK_BYTES // 4 // least_bytes(self._fields))
        for some in np.split(ids, range(size, len(ids), size)):
            request = p.Get(self._episodes.name, some.tobytes(), skip_missing=True, use=False)
            drawn = self._episodes._connection.call(request)
            batch = self._episodes._batch(drawn)
            if len(batch) < len(some):
                parts = []
            if len(batch):
                values, steps = batch._raw, Chunk({})
                for field in self._fields:
                    path = ("next_obs", *field.path[1:]) if field.path[0] == "obs" else field.path
                    steps.put(field.path, values[path], ~batch._absent(path))
                parts = [*(parts or [self._row_before(drawn, values)]), steps]
        return parts

    def _row_before(self, drawn: p.Drawn, values: dict[tuple[str, ...], Array]) -> Chunk:
        """It is the last of the first step's frames, and holds the infos that came with that observation."""
        depth = self._episodes._encoder.settings.frame_stack
        stored, first = Rows.unpack(drawn.rows).between(depth - 1, depth), Chunk({})
        columns = stored.columns()
        for path in (field.path for field in self._fields):
            is_obs = path[0] == "obs"
            first.put(path, (values if is_obs else columns)[path][:1], None if is_obs else ~stored.absent(path))
        return first
