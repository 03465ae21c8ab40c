"""Bringing a whole set of rows into its cache, in the background if it is large."""

import logging
import threading
import time
from contextlib import suppress

import numpy as np

from replaydb._core.errors import Error
from replaydb._kernel.index import UNCACHED
from replaydb._kernel.rows.context import Context
from replaydb._kernel.rows.rowset import RowSet
from replaydb._kernel.storage.row_groups import is_large
from replaydb._kernel.storage.row_table import CHUNK_BYTES

_PATIENCE = 0.25  # seconds that a reader waits for the cache before it reads the tables instead
# Readers of small rows stop waiting once the filling has taken this long. Those of large rows wait this long each
# time, since a scattered fetch of those takes nearly as much time as the filling, and more memory.
_LONG_SECONDS = 4.0


class Filler:
    def __init__(self, context: Context, rowset: RowSet) -> None:
        lock = context.committer.lock
        self._piece_bytes = min(CHUNK_BYTES, context.memory.limit // 16)  # a piece is in memory several times over
        self._lock, self._rowset, self._index, self._cache = lock, rowset, rowset.index, rowset.cache
        self.all_fit = True  # as of the last look
        self._running = False
        self._started = 0.0

    async def warm(self) -> bool:
        """Have every row brought into the cache if they all fit, and say whether they do.

        It does not wait long, so the last rows of a large set arrive later.
        """
        self.all_fit = self._fits()
        if not self.all_fit:
            return False
        if self._cache.count < self._index.count:
            if self._rowset.nbytes > CHUNK_BYTES:
                await self._fill_in_background()
            else:
                await self._fill(slice(0, self._index.end))
            self._rowset.still_current()
        return True

    def _fits(self) -> bool:
        rowset, count = self._rowset, self._index.count
        return self._cache.reserve(count, rowset.nbytes - count * rowset.layout.fixed_bytes)

    async def _fill_in_background(self) -> None:
        if not self._running:
            with suppress(RuntimeError):  # no thread can start while the interpreter exits
                threading.Thread(target=self._run, name="replaydb-filler", daemon=True).start()
                self._running, self._started = True, time.monotonic()
        if is_large(self._rowset.nbytes // self._index.count):
            await self._lock.progress(_LONG_SECONDS, until=lambda: not self._running)
        elif time.monotonic() - self._started < _LONG_SECONDS:
            await self._lock.progress(_PATIENCE, until=lambda: not self._running)

    def _run(self) -> None:
        with self._lock:
            try:
                seq: int | None = 0
                while seq is not None:
                    seq = self._lock.run(self._fill_from(seq))
            except (Error, MemoryError):
                pass  # a reader that fetches for itself meets the same error, and can report it
            except Exception:
                logging.getLogger("replaydb").exception("Could not fill a cache")
            finally:
                self._running = False
                self._lock.announce()

    async def _fill_from(self, seq: int) -> int | None:
        """Fill one piece, from an arrival number on. Returns where to go on, if anywhere."""
        index = self._index
        if self._rowset.closed or self._cache.count == index.count or not self._fits():
            return None
        start = index.first_from(seq)
        count = max(1, self._piece_bytes * index.count // max(self._rowset.nbytes, 1))
        span = slice(start, min(start + count, index.end))
        following = index.seq.item(span.stop) if span.stop < index.end else None
        await self._fill(span)
        return following

    async def _fill(self, span: slice) -> None:
        index = self._index
        if len(missing := span.start + np.flatnonzero(index.alive[span] & (index.slot[span] == UNCACHED))):
            await self._rowset.fetch_uncached(index.seq[missing].astype(np.int64), index.id[missing], admit=True)
