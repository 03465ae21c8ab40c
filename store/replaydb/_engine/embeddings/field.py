"""A collection's embedding field: encoding on arrival, decoding on the way out, and compressing on eviction."""

from collections.abc import Callable

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.codes.codec import Codec
from replaydb._core.embedding import CODE, check_vectors
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.layout import Rows
from replaydb._engine.embeddings.evicted_codes import LAST_SCORE, EvictedCodes
from replaydb._engine.embeddings.scan_columns import HAS_CODE, PACKED_CODE, ScanColumns
from replaydb._engine.embeddings.stored_codec import StoredCodec
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.index import MERIT
from replaydb._engine.rows.rowset import RowSet
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry


class EmbeddingField:
    """It exists once the field's length is known. Every method needs the engine's lock."""

    def __init__(
        self, context: Context, entry: Entry, vector: Spec, rowset: RowSet, scores: Callable[[Array], Array]
    ) -> None:
        """`scores` turns the index's merits back into scores."""
        self.vector, self.layout = vector, entry.layout
        self.stored_codec = StoredCodec(context, entry)
        self.whole = ScanColumns(context.memory, rowset)
        self.compressed = EvictedCodes(context, entry)
        self._entry, self._rowset, self._scores = entry, rowset, scores

    @property
    def codec(self) -> Codec | None:
        """It is made with the first code."""
        return self.stored_codec.codec

    def load(self, cursor: Cursor) -> None:
        self.compressed.load(cursor)
        self.stored_codec.load(cursor)

    def close(self) -> None:
        self.whole.close()
        self.compressed.close()
        self.stored_codec.close()

    def encoded(self, rows: Rows) -> Rows:
        """Users' rows as they are stored. Rows that are in that form already are returned as they are."""
        if CODE in rows.layout.number:
            return rows
        path = self.vector.path
        check_vectors(path[0], rows)
        stored, absent = rows.conformed(self._rowset.layout), rows.absent(path)
        if not absent.all():
            present = np.flatnonzero(~absent) if absent.any() else slice(None)
            codes = stored.stored(CODE)
            codes[present] = self.stored_codec.encode(rows.stored(path)[present])
            stored.assign(CODE, codes, absent)
        return stored

    def decoded(self, stored: Rows) -> Rows:
        """Stored rows as users see them."""
        rows = stored.conformed(self.layout)
        if not self._entry.settings.keep_exact:
            absent = stored.absent(CODE)
            vectors = rows.stored(self.vector.path)
            if not absent.all():
                vectors[~absent] = self._vectors(stored.stored(CODE)[~absent])
            rows.assign(self.vector.path, vectors, absent)
        return rows

    def remains(self, positions: Array) -> Rows:
        """Compressed rows as users see them: the score, the decoded vector, and every other field absent."""
        index, score = self.compressed.rows.index, (self._entry.settings.score or "",)
        rows = Rows.blank(self.layout, index.id[positions].astype(np.int64))
        rows.assign(self.vector.path, self._vectors(index[PACKED_CODE][positions]))
        if score in self.layout.number:
            scores = index[LAST_SCORE][positions]
            absent = np.isnan(scores)
            rows.assign(score, _nearest_values(np.where(absent, 0, scores), rows.stored(score).dtype), absent)
        return rows

    def _vectors(self, codes: Array) -> Array:
        assert self.codec is not None
        vectors, dtype = self.codec.decode(codes), np.dtype(self.vector.dtype)
        return _nearest_values(vectors.clip(-65504, 65504) if dtype == np.float16 else vectors, dtype)

    def compress(self, positions: Array) -> None:
        """These rows are about to be evicted."""
        index = self._rowset.index
        if len(positions := positions[index[HAS_CODE][positions]]):
            ranked = MERIT in index
            scores = self._scores(index[MERIT][positions]) if ranked else np.full(len(positions), np.nan)
            self.compressed.add(index.id[positions].astype(np.int64), scores, index[PACKED_CODE][positions])


def _nearest_values(values: Array, dtype: np.dtype[np.generic]) -> Array:
    if dtype.kind == "f":
        return values.astype(dtype, copy=False)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)
    top = float(high) if high < 2**53 else np.nextafter(float(high), 0)  # as a float, `high` would round up
    nearest: Array = np.rint(values.astype(np.float64)).clip(float(low), top).astype(dtype)
    return nearest
