"""The codes of one set of rows, held in memory in the form that a search reads."""

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.embedding import CODE
from replaydb._core.rows.layout import Layout
from replaydb._features.embeddings.codes import scan
from replaydb._features.embeddings.codes.codec import Codec
from replaydb._features.embeddings.codes.sketch import Sketch
from replaydb._kernel.index import IndexColumn
from replaydb._kernel.rows.cache import Memory
from replaydb._kernel.rows.rowset import Derived, RowSet, Watcher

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
        self._sketch: Sketch | None = None
        # These cover the index's first rows, as far as the sketch has come.
        self._seqs = NO_POSITIONS
        self._outdated: Array = np.zeros(0, bool)  # replaced since
        self._moved_from: Array | None = None  # their places in the sketch, if the index has been compacted since
        self._done = 0
        rowset.watchers.append(self)

    def close(self) -> None:
        self._memory.need(self, 0)

    def replaced(self, positions: Array) -> None:
        self._outdated[positions[positions < self._done]] = True

    def renumbered(self) -> None:
        if self._done:
            old, new = self._seqs[: self._done], self._index.seq[: self._index.end]
            kept = old.searchsorted(new[new <= old[-1]])
            self._done = len(kept)
            self._seqs[: self._done], self._outdated[: self._done] = old[kept], self._outdated[kept]
            self._moved_from = kept if self._moved_from is None else self._moved_from[kept]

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

    def _current(self, codec: Codec) -> Sketch:
        index, sketch = self._index, self._sketch
        if sketch is None or sketch.mean_count != len(codec.means):
            self._done = 0
            sketch = self._adopt(Sketch(codec, index.capacity))
        elif self._moved_from is not None or sketch.capacity < index.end:
            places = np.arange(self._done) if self._moved_from is None else self._moved_from
            sketch = self._adopt(sketch.take(places, index.capacity))
        if self._done < index.end or self._outdated.any():
            self._outdated[self._done : index.end] = True
            positions = np.flatnonzero(self._outdated[: index.end])
            sketch.put(positions, index[PACKED_CODE])
            self._seqs[positions], self._outdated[:], self._done = index.seq[positions], False, index.end
        return sketch

    def _adopt(self, sketch: Sketch) -> Sketch:
        seqs, outdated = np.zeros(sketch.capacity, np.int64), np.zeros(sketch.capacity, bool)
        seqs[: self._done], outdated[: self._done] = self._seqs[: self._done], self._outdated[: self._done]
        self._sketch, self._seqs, self._outdated, self._moved_from = sketch, seqs, outdated, None
        self._memory.need(self, sketch.nbytes + seqs.nbytes + outdated.nbytes)
        return sketch
