"""Reading rows that the cache lacks: from the tables, and from the changes that have not reached them."""

from collections.abc import Callable, Sequence
from itertools import dropwhile

import numpy as np

from replaydb._core.arrays import Array, from_bytes
from replaydb._core.rows.layout import Layout, Rows
from replaydb._engine.commit.changes import Place, RowsAppended, RowsUpdated, RowsWritten
from replaydb._engine.commit.committer import Committer

ReadTables = Callable[[Array], Rows]  # by arrival numbers. It may release the lock


def fetch(committer: Committer, place: Place, layout: Layout, seqs: Array, read_tables: ReadTables) -> Rows:
    """The rows with these sorted and distinct arrival numbers, as they are now. It needs the engine's lock."""
    changes = [c for c in committer.unwritten() if isinstance(c, RowsWritten | RowsUpdated) and c.place == place]
    rows = _as_written(layout, seqs, [c for c in changes if isinstance(c, RowsWritten)], read_tables)
    since_update = dropwhile(lambda change: isinstance(change, RowsWritten), changes)
    return _patched(rows, seqs, [c for c in since_update if not isinstance(c, RowsAppended)])


def _as_written(layout: Layout, seqs: Array, written: Sequence[RowsWritten], read_tables: ReadTables) -> Rows:
    unsaved = from_bytes(b"".join(change.seqs for change in written), "int64")
    in_tables = ~np.isin(seqs, unsaved)
    if in_tables.all():
        return read_tables(seqs)
    rows = Rows.blank(layout, np.zeros(len(seqs), np.int64))
    starts = np.cumsum([0] + [len(change.rows) for change in written])
    offsets = np.flatnonzero(np.isin(unsaved, seqs))
    changes, firsts = np.unique(starts.searchsorted(offsets, "right") - 1, return_index=True)
    for change, some in zip(changes, np.split(offsets, firsts[1:]), strict=True):  # later versions win
        rows.put(seqs.searchsorted(unsaved[some]), Rows.unpack(written[change].rows).take(some - starts[change]))
    if in_tables.any():
        rows.put(np.flatnonzero(in_tables), read_tables(seqs[in_tables]))
    return rows


def _patched(rows: Rows, seqs: Array, changes: Sequence[RowsUpdated | RowsWritten]) -> Rows:
    """The changes are oldest first."""
    for change in changes:
        changed = from_bytes(change.seqs, "int64")
        places = seqs.searchsorted(changed).clip(max=len(seqs) - 1)
        if len(wanted := np.flatnonzero(seqs[places] == changed)):
            rows.patch(places[wanted], Rows.unpack(change.rows).take(wanted))
    return rows
