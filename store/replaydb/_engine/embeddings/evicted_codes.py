"""What evicted rows leave behind: an id, a score and a code each, which age out by LRU."""

import sys

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.embedding import CODE
from replaydb._core.rows.layout import Rows
from replaydb._engine.embeddings.scan_columns import ScanColumns, code_columns
from replaydb._engine.rows.context import Context
from replaydb._engine.rows.eviction_log import EvictionLog
from replaydb._engine.rows.index import IndexColumn
from replaydb._engine.rows.rowset import Derived, RowSet
from replaydb._engine.selectors import eviction
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry

LAST_SCORE = IndexColumn(np.float64)  # what the row scored when it was evicted; NaN if nothing

_SCORE = ("score",)


class EvictedCodes:
    def __init__(self, context: Context, entry: Entry) -> None:
        table = entry.codes_table()
        scores = Derived(LAST_SCORE, [_SCORE], lambda rows: np.where(rows.absent(_SCORE), np.nan, rows.stored(_SCORE)))
        self.rows = RowSet(context, table, [*code_columns(table.layout), scores])
        self.coded = ScanColumns(context.memory, self.rows)
        self.dropped = EvictionLog(context.committer, self.rows)
        self.limit = _most_codes(entry, table.layout.fixed_bytes)
        self._victims = eviction.POLICIES["lru"](self.rows, context.sql_order, None)

    def load(self, cursor: Cursor) -> None:
        self.rows.load(cursor, recency=True)
        self.dropped.load(cursor)

    def close(self) -> None:
        self.rows.close()
        self.coded.close()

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
            self.dropped.evict(self._victims.pop(len(self.rows) - count))

    def forget(self, ids: Array) -> None:
        """These rows have been deleted or recorded again, so what they left is out of date."""
        positions = self.rows.index.find_ids(ids)
        if len(positions := positions[positions >= 0]):
            self.rows.remove(positions)


def _most_codes(entry: Entry, code_row_bytes: int) -> int:
    settings = entry.settings
    room = settings.budget
    if room is None and settings.max_codes is None and settings.capacity is not None:
        room = settings.capacity * entry.stored_layout.fixed_bytes  # so that a capacity alone still bounds memory
    by_share = sys.maxsize if room is None else int(settings.keep_codes * room) // code_row_bytes
    by_count = sys.maxsize if settings.max_codes is None else settings.max_codes
    return min(by_share, by_count) if settings.keep_codes else 0
