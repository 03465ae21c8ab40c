"""Recency and priorities as logs of packed arrays.

A learner reads or reprioritizes millions of rows a second, and UPDATE manages about one million. So each commit
appends what was touched, and the log is replaced by a snapshot when it has grown to twice the rows it describes.
The rows' own column catches up only when SQL asks for it, and at a clean close.
"""

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array, from_npy, to_npy
from replaydb._kernel.commit.changes import Mark, MarksCleared, MarksLogged, MarksWrittenBack, Place
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.commit.pending import Pending
from replaydb._kernel.index import PRIORITY, Index, IndexColumn
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.row_table import scope_of

_SLACK_ENTRIES = 2**16
_ENTRIES_PER_ROW = 128  # what a row of the log costs by itself
_PIECE = 2**19
_WRITE_BACK_ROWS = 2**18  # in one transaction, since DuckDB holds an UPDATE in memory


class PackedLog:
    """Every method needs the engine's lock."""

    def __init__(self, committer: Committer, place: Place, index: Index, mark: Mark) -> None:
        self.peak = 0.0  # the highest value ever, which outlives the row that had it
        self.highest_seq = -1
        self.is_ahead = False  # of the rows' own column
        self._committer, self._place, self._index, self._mark = committer, place, index, mark
        self._unwritten = IndexColumn(np.bool_)
        self._seqs: list[Array] = []
        self._marks: list[Array | int] = []
        self._repeats: list[int] = []  # how many rows each tick is for
        self._entries = 0  # since the last snapshot
        self._stored_bytes = 0

    def _values(self) -> Array:
        return self._index.tick if self._mark == "tick" else self._index[PRIORITY]

    def note(self, positions: Array, marks: Array | int) -> None:
        """These rows have these values now: one each, or a tick for all."""
        self._mark_unwritten(positions)
        self._entries += len(positions) + 2
        if not self._overgrown():
            self._seqs.append(self._index.seq.take(positions))
            self._marks.append(marks)
            if isinstance(marks, int):
                self._repeats.append(len(positions))
        self._committer.expect(self, shows=self._mark != "tick")  # recency shows only in SQL, which reads the tables

    def _mark_unwritten(self, positions: Array) -> None:
        if not self.is_ahead and self._unwritten not in self._index:
            self._index.add_column(self._unwritten)
        self._index[self._unwritten][positions] = self.is_ahead = True

    def _overgrown(self) -> bool:
        if self._entries > 2 * self._index.count + _SLACK_ENTRIES:
            self._entries = 2**62  # notes are being skipped, so it must stay so until the snapshot
        return self._entries >= 2**62

    def drain(self, pending: Pending) -> None:
        seqs, marks, repeats = self._seqs, self._marks, self._repeats
        self._seqs, self._marks, self._repeats = [], [], []
        if self._overgrown():
            self._snapshot(pending)
        elif repeats:
            self._write(pending, np.concatenate(seqs), np.array(marks), np.array(repeats, np.int32))
        elif seqs:
            self._write(pending, np.concatenate(seqs), np.concatenate(marks))

    def _snapshot(self, pending: Pending) -> None:
        """Replace the log by the values that the rows' own column lacks."""
        pending.add(MarksCleared(self._place, self._mark))
        pending.freed_bytes += self._stored_bytes
        self._stored_bytes, self._seqs, self._marks, self._repeats = 0, [], [], []
        index = self._index
        for start in range(0, index.end if self.is_ahead else 0, _PIECE):
            span = slice(start, min(start + _PIECE, index.end))
            ahead = index.alive[span] & index[self._unwritten][span]
            self._write(pending, index.seq[span][ahead], self._values()[span][ahead])
        if self.peak and not self._stored_bytes:  # an entry, even an empty one, says that there are priorities
            self._write(pending, NO_POSITIONS, np.zeros(0))
        self._entries = 0

    def _write(self, pending: Pending, seqs: Array, marks: Array, repeats: Array | None = None) -> None:
        place, nbytes = self._place, seqs.nbytes + marks.nbytes + 256
        arrays = (to_npy(seqs), to_npy(marks), None if repeats is None else to_npy(repeats))
        number = self._committer.next_number()
        pending.add(MarksLogged(number, place.collection, place.part, self._mark, *arrays, self.peak), nbytes)
        self._stored_bytes += nbytes
        self._entries += _ENTRIES_PER_ROW

    def write_back(self, first_seq: int) -> int | None:
        """Bring some of the rows' own column up to date, from this row on. Returns where to go on, if anywhere."""
        if not self.is_ahead:
            return None
        index = self._index
        ahead = np.flatnonzero(index[self._unwritten][: index.end] & index.alive[: index.end])
        due = ahead[index.seq[ahead] >= first_seq]
        if len(positions := due[:_WRITE_BACK_ROWS]):
            index[self._unwritten][positions] = False
            seqs, values = index.seq[positions].astype(np.int64), self._values()[positions]
            values = values.astype(np.int64) if self._mark == "tick" else values
            change = MarksWrittenBack(self._place, self._mark, seqs.tobytes(), values.tobytes())
            self._committer.record(change, 2 * seqs.nbytes)
        if len(positions) == len(ahead):
            self.is_ahead = False
            self._snapshot(self._committer.pending)
        return int(index.seq[due[len(positions)]]) if len(due) > len(positions) else None

    def replay(self, cursor: Cursor) -> None:
        """Apply the stored log to the index, oldest entry first."""
        scope = scope_of(self._place.collection, self._place.part)
        source = f"FROM {name_of(schema.usage)} WHERE {scope} AND kind = '{self._mark}'"
        numbers = cursor.all(f"SELECT number, octet_length(seqs) {source} ORDER BY number")
        while numbers:
            count = max(1, int(np.searchsorted(np.cumsum([size for _, size in numbers]), 4 * _PIECE)))
            span, numbers = (numbers[0][0], numbers[count - 1][0]), numbers[count:]
            query = f"SELECT seqs, marks, repeats, peak {source}"
            for row in cursor.all(f"{query} AND number BETWEEN ? AND ? ORDER BY number", span):
                self._replay_entry(*row)

    def _replay_entry(self, seqs_npy: bytes, marks_npy: bytes, repeats: bytes | None, peak: float) -> None:
        seqs, marks, index = from_npy(seqs_npy), from_npy(marks_npy), self._index
        if repeats is not None:
            marks = marks.repeat(from_npy(repeats))
        self.peak = max(self.peak, peak)
        self.highest_seq = max(self.highest_seq, int(seqs.max(initial=-1)))
        self._entries += len(seqs) + _ENTRIES_PER_ROW
        self._stored_bytes += len(seqs_npy) + len(marks_npy)
        positions = index.find_seqs(seqs)
        positions, marks = positions[positions >= 0], marks[positions >= 0]
        if len(seqs):
            self._mark_unwritten(positions)
        if self._mark == "tick":  # a row that was replaced since has a later one
            index.allow("tick", int(marks.max(initial=0)))
            np.maximum.at(index.tick, positions, marks.astype(index.tick.dtype))
        else:
            self._values()[positions] = marks
