"""A collection's embedding field: encoding on arrival, decoding on the way out, and compressing on eviction."""

import sys
from collections.abc import Callable

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.embedding import CODE, check_vectors
from replaydb._core.rows.fields import Spec
from replaydb._core.rows.layout import Rows
from replaydb._features.embeddings.codes.codec import Codec
from replaydb._features.embeddings.engine.scan_columns import HAS_CODE, PACKED_CODE, ScanColumns, code_columns
from replaydb._features.embeddings.engine.stored_codec import StoredCodec
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.index import MERIT, IndexColumn
from replaydb._kernel.limits import Part
from replaydb._kernel.rows.context import Context
from replaydb._kernel.rows.eviction_log import EvictionLog
from replaydb._kernel.rows.rowset import Derived, RowSet
from replaydb._kernel.select.prefix import Prefix
from replaydb._kernel.selectors import First
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import Entry

LAST_SCORE = IndexColumn(np.float64)  # what the row scored when it was evicted; NaN if nothing

_SCORE = ("score",)


class EvictedCodes(Part):
    def __init__(self, context: Context, entry: Entry) -> None:
        table = entry.codes_table()
        scores = Derived(LAST_SCORE, [_SCORE], lambda rows: np.where(rows.absent(_SCORE), np.nan, rows.stored(_SCORE)))
        self.rows = RowSet(context, table, [*code_columns(table.layout), scores])
        self.coded = ScanColumns(context.memory, self.rows)
        self.dropped = EvictionLog(context.committer, self.rows)
        self.limit = _most_codes(entry, table.layout.fixed_bytes)
        self.yields_at = max(entry.settings.keep_best, 1)  # codes go before the keep_best rows, and before the only row
        self._victims = Prefix(
            self.rows, context.sql_order, First("tick"), lambda: self.rows.index.alive, consumed=True
        )

    def load(self, cursor: Cursor) -> None:
        self.rows.load(cursor, recency=True)
        self.dropped.load(cursor)

    def close(self) -> None:
        self.rows.close()
        self.coded.close()

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def totals(self) -> dict[str, int]:
        return {"compressed": len(self.rows), "codes_dropped": self.dropped.total}

    def excess(self) -> str | None:
        held, limit = len(self.rows), self.limit
        return f"{held:,} codes of evicted rows, and these limits leave room for {limit:,}" if held > limit else None

    def add(self, ids: Array, scores: Array, codes: Array) -> None:
        if not self.limit:
            self.dropped.count(len(ids), len(ids) * self.rows.layout.fixed_bytes)
            return
        rows = Rows.blank(self.rows.layout, ids)
        rows.assign(_SCORE, scores, np.isnan(scores))
        rows.assign(CODE, codes)
        self.rows.append(rows)
        self.trim()

    def trim(self) -> None:
        self._drop_to(self.limit)

    def free(self, nbytes: int) -> None:
        self._drop_to(max(0, (self.rows.nbytes - nbytes) // self.rows.layout.fixed_bytes))

    def _drop_to(self, count: int) -> None:
        while len(self.rows) > count:
            self.dropped.evict(self._victims.first(len(self.rows) - count))

    def forget(self, ids: Array) -> None:
        """These rows have been deleted or recorded again, so what they left is out of date."""
        positions = self.rows.index.find_ids(ids)
        if len(positions := positions[positions >= 0]):
            self.rows.remove(np.unique(positions))


def _most_codes(entry: Entry, code_row_bytes: int) -> int:
    settings = entry.settings
    room = settings.budget
    if room is None and settings.max_codes is None and settings.capacity is not None:
        room = settings.capacity * entry.stored_layout.fixed_bytes  # so that a capacity alone still bounds memory
    by_share = sys.maxsize if room is None else int(settings.keep_codes * room) // code_row_bytes
    by_count = sys.maxsize if settings.max_codes is None else settings.max_codes
    return min(by_share, by_count) if settings.keep_codes else 0


class EmbeddingField(Part):
    """It exists once the field's length is known."""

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
        self.stored_codec.load(cursor)

    def close(self) -> None:
        self.whole.close()
        self.stored_codec.close()

    def totals(self) -> dict[str, int]:
        return {"fits": self.stored_codec.fit_count, "fit_bytes": self.stored_codec.fit_bytes}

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


class Embedded(LiveCollection):
    """A collection that may have an embedding."""

    def __init__(self, context: Context, entry: Entry) -> None:
        super().__init__(context, entry)
        self.embeddings = EmbeddingField(context, entry, entry.vector, self.rows, self.scores) if entry.vector else None
        self.parts += [self.embeddings.compressed, self.embeddings] if self.embeddings else []

    def _derived(self) -> list[Derived]:
        return super()._derived() + code_columns(self.entry.stored_layout)

    def encoded(self, rows: Rows) -> Rows:
        return self.embeddings.encoded(rows) if self.embeddings else rows

    def encoded_patch(self, patch: Rows) -> Rows:
        if self.embeddings and self.embeddings.vector.path in patch.layout.number:
            return self.embeddings.encoded(patch).conformed(self.rows.layout.only({*patch.layout.number, CODE}))
        return patch

    def decoded(self, rows: Rows) -> Rows:
        return self.embeddings.decoded(rows) if self.embeddings else rows

    async def complete_remains(self, rows: Rows, compressed: Array) -> None:
        """Fill in whatever else is known of those of the rows that were evicted to a code."""

    def _order_matters(self) -> bool:
        if self.embeddings and self.embeddings.compressed.limit:
            return self._is_ranked or self.rows.layout.sizes_vary
        return super()._order_matters()

    def evict(self, positions: Array) -> None:
        if self.embeddings:
            self.embeddings.compress(positions)
        super().evict(positions)


def _nearest_values(values: Array, dtype: np.dtype[np.generic]) -> Array:
    if dtype.kind == "f":
        return values.astype(dtype, copy=False)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)
    top = float(high) if high < 2**53 else np.nextafter(float(high), 0)  # as a float, `high` would round up
    nearest: Array = np.rint(values.astype(np.float64)).clip(float(low), top).astype(dtype)
    return nearest
