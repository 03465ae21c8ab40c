"""Letting clients on this host read a collection's cache by themselves."""

import os

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.layout import Layout, Packed
from replaydb._kernel.protocol import Places, SharedFiles
from replaydb._kernel.rows.context import Context
from replaydb._kernel.rows.rowset import RowSet

_SAMPLES_FIRST = 16  # a cache in private memory is moved only for those who keep coming back
_FEWEST_ROWS = 4096
_FEWEST_BYTES = 2**20


class Sharing:
    def __init__(self, context: Context, rowset: RowSet, shown: Layout) -> None:
        """Rows are shared only if they are stored in the layout in which they are `shown`."""
        self._context, self._rowset, self._is_plain = context, rowset, shown.key == rowset.layout.key
        self._samples = 0

    def locate(self, positions: Array) -> tuple[Packed, Places] | None:
        """The ids of these rows and where the client finds them, or None if they must be sent."""
        rowset, index, files = self._rowset, self._rowset.index, self._context.files
        if not (self._is_plain and self._context.committer.write_ahead()):
            return None
        self._samples += 1
        is_large = len(rowset) >= _FEWEST_ROWS or rowset.nbytes >= _FEWEST_BYTES
        if (shelf := rowset.cache.share(may_move=is_large and self._samples > _SAMPLES_FIRST)) is None:
            return None
        rowset.check_size(positions)
        files.publish()
        control, records, heap = (file.fileno() for file in shelf.files)
        shared = SharedFiles(shelf.token, os.getpid(), files.lifeline, control, records, heap)
        ids = index.id.take(positions).astype(np.int64, copy=False).tobytes()
        places = Places(shared, index.slot.take(positions).tobytes(), shelf.version, shelf.rewrites)
        return Packed(rowset.layout.key, ids, b"", []), places
