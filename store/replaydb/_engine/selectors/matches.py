"""The rows that meet one condition, and the rows on which it has still to be tested."""

from typing import NamedTuple

import numpy as np

from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.rows.fields import Path
from replaydb._core.score_keys import UNRANKED
from replaydb._engine.rows.index import MERIT, IndexColumn
from replaydb._engine.rows.rowset import RowSet, Watcher
from replaydb._engine.selectors.priorities import Priorities
from replaydb._engine.selectors.top_k import BestRows

_FEW = 8  # rows that are put in or taken out one by one, and not by listing all the matches again
_MOST_CHANGES = 1024
_DEEPEST = 2048  # of the best rows that are kept in order


class Untested(NamedTuple):
    """The rows whose answers were unknown at one moment."""

    moment: int
    first_seq: int  # this row and all after it,
    changed: Array  # and the rows with these arrival numbers, which are sorted and distinct
    next_seq: int  # of the first row that came later


class Matches(Watcher):
    """It is told the answers, and keeps them in a form that is quick to draw from. Every method needs the lock.

    A row whose values have changed keeps its old answer until it has been tested again.
    """

    def __init__(self, rowset: RowSet, priorities: Priorities, fields: set[Path] | None) -> None:
        """`fields` are those whose updates call for a new test; None for all."""
        self._rowset, self._index, self._priorities, self._fields = rowset, rowset.index, priorities, fields
        self._meets = IndexColumn(np.bool_)
        self._index.add_column(self._meets)
        self._tested_below = 0
        self._changed: list[tuple[int, Array]] = []  # arrival numbers, each lot with its moment
        self._moment = self._answered = self._noted = 0
        self._tree = priorities.subset(lambda: self._index[self._meets])
        self.renumbered()
        rowset.watchers.append(self)

    def close(self) -> None:
        self._rowset.watchers.remove(self)
        self._index.drop_column(self._meets)
        self._priorities.drop_subset(self._tree)

    @property
    def nbytes(self) -> int:
        return self._list.nbytes + self._index.capacity + self._tree.nbytes

    @property
    def list_bytes(self) -> int:
        """The part of `nbytes` that neither the index nor the tree counts against the memory limit."""
        return self._list.nbytes

    # Following the rows

    def renumbered(self) -> None:
        self._forget_list()
        self._best: Array | None = None  # exactly the first matches in the order of merit
        self._cutoff, self._depth = (0, 0), 0  # every match up to this merit and position is among them

    def _forget_list(self) -> None:
        self._list = NO_POSITIONS  # the matches in order, from `_start` to `_stop`
        self._start = self._stop = 0
        self._is_listed = False
        self._gone: list[int] = []  # removed, but perhaps still in the list

    def removing(self, positions: Array) -> None:
        self._index[self._meets][positions] = False
        if self._is_listed:
            self._gone += positions[: _MOST_CHANGES + 1].tolist()
            if len(self._gone) > _MOST_CHANGES:
                self._forget_list()

    withdrawn = removing

    def replaced(self, positions: Array) -> None:
        written = self._rowset.last_written
        if self._fields is None or written is None or not self._fields.isdisjoint(written):
            self._moment += 1
            self._changed.append((self._moment, self._index.seq[positions].astype(np.int64)))
            self._noted += max(len(positions), self._index.count // _MOST_CHANGES)
            if self._noted > self._index.count + _MOST_CHANGES:  # so that notes never outgrow the rows
                self._changed, self._noted = [(self._moment, self._changed_seqs())], 0

    def _changed_seqs(self) -> Array:
        if not self._changed:
            return NO_POSITIONS
        seqs: Array = np.unique(np.concatenate([seqs for _, seqs in self._changed]))
        return seqs[self._index.find_seqs(seqs) >= 0]

    # Testing

    @property
    def is_current(self) -> bool:
        return self._tested_below == self._rowset.next_seq and not self._changed

    @property
    def is_in_doubt(self) -> bool:
        """Whether any row has an answer that is out of date, as opposed to none yet."""
        return bool(self._changed)

    def untested(self, *, everything: bool = False) -> Untested:
        self._moment += 1
        if everything or not self._tested_below:
            return Untested(self._moment, 0, NO_POSITIONS, self._rowset.next_seq)
        changed = self._changed_seqs()
        changed = changed[changed < self._tested_below] if len(changed) else changed
        return Untested(self._moment, self._tested_below, changed, self._rowset.next_seq)

    def positions_of(self, untested: Untested) -> Array:
        """In order. Some may be dead."""
        index = self._index
        new = np.arange(index.first_from(untested.first_seq), index.first_from(untested.next_seq))
        if not len(untested.changed):
            return new
        changed = index.find_seqs(untested.changed)
        return np.concatenate([changed[changed >= 0], new])

    def answer(self, untested: Untested, tested: Array | slice, matching: Array) -> None:
        """Of the `tested` positions, which are those of the untested rows, only these meet the condition."""
        if untested.moment < self._answered:  # a later test has covered the same rows
            return
        meets = self._index[self._meets]
        if isinstance(tested, slice):
            meets[tested] = False
            self.renumbered()
            self._tree.reset()
        else:
            earlier = tested[meets.take(tested)]
            meets[earlier] = False
            self._relist(earlier, matching, only_new=not len(untested.changed))
            self._rerank(earlier, matching)
            self._tree.reweigh(tested)
        meets[matching] = True
        self._answered, self._tested_below = untested.moment, untested.next_seq
        if self._changed:
            self._changed, self._noted = [lot for lot in self._changed if lot[0] > untested.moment], 0
        if self._changed:  # their merits may have changed too, which would spoil the order
            self._best = None

    # The list

    def _relist(self, earlier: Array, matching: Array, *, only_new: bool) -> None:
        if not self._is_listed or np.array_equal(earlier, matching):
            return
        if not only_new or len(earlier) or self._stop + len(matching) > len(self._list):
            self._forget_list()
            return
        self._list[self._stop : self._stop + len(matching)] = matching
        self._stop += len(matching)

    def positions(self) -> Array:
        """Those that are known to match, in order. The array is valid until the rows next change."""
        if self._changed:
            return np.setdiff1d(self.as_tested(), self._index.find_seqs(self._changed_seqs()), assume_unique=True)
        return self.as_tested()

    def as_tested(self) -> Array:
        """Like `positions`, with the rows that matched when they were tested and have been updated since."""
        if len(self._gone) > _FEW:
            self._unlist_oldest()
        if not self._is_listed:
            found = np.flatnonzero(self._index[self._meets][: self._index.end])
            self._list = np.empty(len(found) + len(found) // 8 + 1024, np.int64)
            self._list[: len(found)] = found
            self._start, self._stop, self._is_listed = 0, len(found), True
        while self._gone:
            self._unlist(self._gone.pop())
        self._tree.positions = positions = self._list[self._start : self._stop]
        return positions

    def positions_from(self, seq: int) -> Array:
        """Those that matched when they were tested, from an arrival number on."""
        start = self._index.first_from(seq)
        return start + np.flatnonzero(self._index[self._meets][start : self._index.end])

    def _unlist_oldest(self) -> None:
        """Many removals are quick only if they were all of the oldest rows."""
        stop = self._start + int(self._list[self._start : self._stop].searchsorted(max(self._gone), "right"))
        if stop - self._start > len(self._gone) or self._index[self._meets][self._list[self._start : stop]].any():
            self._forget_list()
        else:
            self._start, self._gone = stop, []

    def _unlist(self, position: int) -> None:
        listed = self._list[self._start : self._stop]
        at = int(listed.searchsorted(position))
        if at == len(listed) or listed.item(at) != position:
            return
        if 2 * at < len(listed):  # close the gap from the nearer end
            listed.data[1 : at + 1] = listed.data[:at]
            self._start += 1
        else:
            listed.data[at:-1] = listed.data[at + 1 :]
            self._stop -= 1

    # The best

    def _rerank(self, earlier: Array, matching: Array) -> None:
        if self._best is None:
            return
        merits, best = self._index[MERIT], self._best
        if len(earlier):
            best = best[~np.isin(best, earlier)]
        (merit, position), theirs = self._cutoff, merits.take(matching)
        if len(entering := matching[(theirs < merit) | (theirs == merit) & (matching <= position)]):
            best = np.concatenate([best, entering])
            best = best[self._index.alive.take(best)]
            best = best[np.lexsort((best, merits.take(best)))]
            if len(best) > self._depth:
                self._set_best(best[: self._depth])
                return
        self._best = best

    def _set_best(self, best: Array) -> None:
        is_all = len(best) < self._depth
        self._best = best
        self._cutoff = (UNRANKED, -1) if is_all else (self._index[MERIT].item(best[-1]), best.item(-1))

    def best(self, count: int, best_rows: BestRows) -> Array:
        """The positions of the best `count` matches. The score must be among the fields that call for a new test."""
        if self._changed or count > _DEEPEST:
            return best_rows.top(count, self.positions())
        if self._best is not None:
            self._best = self._best[self._index[self._meets].take(self._best)]
        if self._best is None or (len(self._best) < count and self._cutoff[0] != UNRANKED):
            self._depth = max(self._depth, 2 * count, 64)
            self._set_best(best_rows.top(self._depth, self.positions()))
        assert self._best is not None
        return self._best[:count]
