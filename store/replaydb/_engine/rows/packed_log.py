"""Recency and priorities as logs of packed arrays.

A sampler touches millions of rows a second, and UPDATE manages about one million. So each commit appends
what was touched, and the log is replaced by a snapshot when it has grown to twice the rows it describes.
"""

from collections.abc import Callable, Iterator

import numpy as np

from replaydb._core.arrays import Array, from_npy, to_npy
from replaydb._engine.commit.committer import Committer
from replaydb._engine.commit.pending import Changes
from replaydb._engine.rows.index import Index
from replaydb._engine.storage import schema
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.row_table import RowTable

_SLACK_ENTRIES = 2**16
_ENTRIES_PER_ROW = 128  # what a row of the log costs by itself
_PIECE = 2**19


class PackedLog:
    def __init__(
        self, committer: Committer, table: RowTable, index: Index, kind: str, column: Callable[[], Array]
    ) -> None:
        self.peak = 0.0  # the highest value ever, which outlives the row that had it
        self.highest_seq = -1
        self._committer, self._table, self._index, self._kind, self._column = committer, table, index, kind, column
        self._seqs: list[Array] = []
        self._marks: list[Array | int] = []
        self._entries = 0  # since the last snapshot
        self._stored_bytes = 0
        self._scope = f"{table.scope} AND kind = '{kind}'"

    def note(self, positions: Array, marks: Array | int) -> None:
        """These rows have these values now: one each, or a tick for all."""
        self._entries += len(positions) + 2
        if not self._overgrown():
            self._seqs.append(self._index.seq.take(positions))
            self._marks.append(marks)
        self._committer.expect(self)

    def _overgrown(self) -> bool:
        if self._entries > 2 * self._index.count + _SLACK_ENTRIES:
            self._entries = 2**62  # notes are being skipped, so it must stay so until the snapshot
        return self._entries >= 2**62

    def drain(self, changes: Changes) -> None:
        seqs, marks, self._seqs, self._marks = self._seqs, self._marks, [], []
        if self._overgrown():
            self._snapshot(changes)
        elif seqs and isinstance(marks[0], int):
            repeats = np.array([len(some) for some in seqs], np.int32)
            self._write(changes, np.concatenate(seqs), np.array(marks), repeats)
        elif seqs:
            self._write(changes, np.concatenate(seqs), np.concatenate(marks))

    def _snapshot(self, changes: Changes) -> None:
        changes.steps.append(lambda cursor: cursor.execute(f"DELETE FROM {name_of(schema.usage)} WHERE {self._scope}"))
        changes.freed_bytes += self._stored_bytes
        self._stored_bytes = 0
        index = self._index
        for start in range(0, max(index.end, 1), _PIECE):
            span = slice(start, min(start + _PIECE, index.end))
            alive = index.alive[span]
            self._write(changes, index.seq[span][alive], self._column()[span][alive])
        self._entries = 0

    def _write(self, changes: Changes, seqs: Array, marks: Array, repeats: Array | None = None) -> None:
        before, table = changes.nbytes, self._table
        arrays = (to_npy(seqs), to_npy(marks), None if repeats is None else to_npy(repeats))
        number = self._committer.next_number()
        changes.add(schema.usage, number, table.collection, table.part, self._kind, *arrays, self.peak)
        self._stored_bytes += changes.nbytes - before
        self._entries += _ENTRIES_PER_ROW

    def replay(self, cursor: Cursor) -> Iterator[tuple[Array, Array]]:
        """The logged positions and values of the rows that are still live, oldest first."""
        source = f"FROM {name_of(schema.usage)} WHERE {self._scope}"
        numbers = cursor.all(f"SELECT number, octet_length(seqs) {source} ORDER BY number")
        while numbers:
            count = max(1, int(np.searchsorted(np.cumsum([size for _, size in numbers]), 4 * _PIECE)))
            span, numbers = (numbers[0][0], numbers[count - 1][0]), numbers[count:]
            query = f"SELECT seqs, marks, repeats, peak {source}"
            for row in cursor.all(f"{query} AND number BETWEEN ? AND ? ORDER BY number", span):
                yield self._entry(*row)

    def _entry(self, seqs_npy: bytes, marks_npy: bytes, repeats: bytes | None, peak: float) -> tuple[Array, Array]:
        seqs, marks = from_npy(seqs_npy), from_npy(marks_npy)
        if repeats is not None:
            marks = marks.repeat(from_npy(repeats))
        self.peak = max(self.peak, peak)
        self.highest_seq = max(self.highest_seq, int(seqs.max(initial=-1)))
        self._entries += len(seqs) + _ENTRIES_PER_ROW
        self._stored_bytes += len(seqs_npy) + len(marks_npy)
        positions = self._index.find_seqs(seqs)
        return positions[positions >= 0], marks[positions >= 0]
