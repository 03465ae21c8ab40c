"""The codes of one set of rows, held in memory in the form that a search reads."""

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.codes import scan
from replaydb._core.codes.codec import Codec
from replaydb._core.embedding import CODE
from replaydb._core.rows.layout import Layout
from replaydb._engine.rows.cache import Memory
from replaydb._engine.rows.index import IndexColumn
from replaydb._engine.rows.rowset import Derived, RowSet, Watcher

PACKED_CODE = IndexColumn(np.uint8)  # the bytes of each row's code
HAS_CODE = IndexColumn(np.bool_)  # false where the row has no embedding


def code_columns(layout: Layout) -> list[Derived]:
    """What a RowSet of this layout must keep in its index for `ScanColumns`."""
    if CODE not in layout.number:
        return []
    width = layout.specs[layout.number[CODE]].elements
    return [
        Derived(PACKED_CODE, [CODE], lambda rows: rows.stored(CODE), (width,)),
        Derived(HAS_CODE, [CODE], lambda rows: ~rows.absent(CODE)),
    ]


class ScanColumns(Watcher):
    """Sketches are made when a search needs them, so that they are made in bulk and writers never pay."""

    def __init__(self, memory: Memory, rowset: RowSet) -> None:
        self._memory, self._index = memory, rowset.index
        self._sketch: Array = np.zeros((0, 0), np.uint64)
        self._seqs = NO_POSITIONS  # whose sketch each column is; a replaced row's is made again
        self._outdated: Array = np.zeros(0, bool)
        self._done = 0
        rowset.watchers.append(self)

    def close(self) -> None:
        self._memory.need(self, 0)

    def replaced(self, positions: Array) -> None:
        self._outdated[positions[positions < self._done]] = True

    def renumbered(self) -> None:
        if self._done:
            old, new = self._seqs[: self._done], self._index.seq[: self._index.end]
            self._keep(old.searchsorted(new[new <= old[-1]]), len(self._sketch))

    def nearest(
        self, codec: Codec, queries: Array, count: int, metric: scan.Metric, allowed: Array | None
    ) -> tuple[Array, Array]:
        """Each query's best positions among the live or the `allowed` ones, and their estimated similarities."""
        index = self._index
        mask = index[HAS_CODE][: index.end]
        if allowed is not None:
            mask = mask & (np.bincount(allowed, minlength=index.end) > 0)
        elif index.count < index.end:
            mask = mask & index.alive[: index.end]
        codes, sketch = index[PACKED_CODE][: index.end], self._current(codec)
        return scan.nearest(codec, codes, sketch, None if mask.all() else mask, queries, count, metric)

    def _current(self, codec: Codec) -> Array:
        index, codes = self._index, self._index[PACKED_CODE]
        if self._sketch.shape[1] < index.end or not len(self._sketch):
            self._keep(np.arange(self._done), codec.sketch_words)
        if self._done < index.end:
            fresh = slice(self._done, index.end)
            self._sketch[:, fresh], self._seqs[fresh] = codec.sketch(codes[fresh]), index.seq[fresh]
            self._done = index.end
        if self._outdated.any():
            self._sketch[:, self._outdated] = codec.sketch(codes[np.flatnonzero(self._outdated)])
            self._outdated[:] = False
        return self._sketch[:, : index.end]

    def _keep(self, columns: Array, words: int) -> None:
        capacity, done = self._index.capacity, len(columns)
        sketch = np.zeros((words, capacity), np.uint64)
        seqs, outdated = np.zeros(capacity, np.int64), np.zeros(capacity, bool)
        if done:
            sketch[:, :done], seqs[:done] = self._sketch[:, columns], self._seqs[columns]
            outdated[:done] = self._outdated[columns]
        self._sketch, self._seqs, self._outdated, self._done = sketch, seqs, outdated, done
        self._memory.need(self, sketch.nbytes + seqs.nbytes + outdated.nbytes)
