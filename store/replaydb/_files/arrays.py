"""Lines up the arrays of an npz or HDF5 file as the columns of one table, whatever their lengths."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Literal

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, FieldPath, joined, listed
from replaydb._files.steps.names import ENDING_ROLES, role_of

Reader = Callable[[int], Chunk]  # gives so many more rows
Fit = Literal["row", "file", "episode", "observation"]  # what an array has one value for

_LONGEST_SINGLE = 1024  # bytes; a larger value is not copied to every row


class StoredArray(ABC):
    """`rows` is None for a single value, which reads as one row. With a `flaw`, it cannot be read."""

    columns: list[Spec]
    rows: int | None
    row_bytes: int
    flaw: str | None = None

    @abstractmethod
    def open(self, resources: ExitStack) -> Reader: ...


def cannot_hold(name: str, reason: str) -> InvalidInput:
    return InvalidInput(f"{name!r} cannot be imported: {reason}. To go on without it, pass --skip {name!r}")


class ArrayTable:
    """An array has a value for each row, for each episode, or for the whole file, and each row gets its own.

    An array of observations may have a final one too, for the file or for each episode. It gives two columns.
    """

    def __init__(self, arrays: Mapping[str, StoredArray], prefix: str = "") -> None:
        """`prefix` goes before the arrays' names in messages."""
        for name, array in arrays.items():
            if array.flaw:
                raise cannot_hold(prefix + name, array.flaw)
        self._arrays, self._prefix = arrays, prefix
        self.rows = self._count_rows()
        odd = [array for array in arrays.values() if array.rows not in (None, self.rows)]
        ends = self._ends() if odd else np.zeros(0, np.int64)
        self._starts = np.concatenate([[0], ends[ends < self.rows - 1] + 1])
        self._has_final = {array.rows for array in odd if _role(array) == "obs"} & {
            self.rows + 1,
            self.rows + len(self._starts),
        }
        self._fits = {name: self._fit(name, array, len(ends) > 0) for name, array in arrays.items()}
        # With one more for the whole file, the observation below an episode's end is the next episode's first.
        self._ends_unknown = self._has_final == {self.rows + 1} and len(self._starts) > 1
        self.may_hide_ends = self._ends_unknown or (bool(self._has_final) and not len(ends))
        self.columns = [column for name in arrays for column in self._columns_of(name)]
        for path, count in Counter(column.path for column in self.columns).items():
            if count > 1:
                raise InvalidInput(f"two arrays would both be {'.'.join(path)!r}; leave one out with --skip")

    def _count_rows(self) -> int:
        sized = [array for array in self._arrays.values() if array.rows is not None]
        for role in "reward", "action":
            if of_steps := [array.rows for array in sized if _role(array) == role]:
                return of_steps[0] or 0
        lengths = Counter(array.rows or 0 for array in sized)
        for array in sized:
            if _role(array) == "obs" and (rows := (array.rows or 0) - 1) in lengths:
                return rows
        return max(lengths, key=lambda rows: (lengths[rows], rows), default=int(bool(self._arrays)))

    def _ends(self) -> Array:
        """The rows that end an episode, by any of the file's marks."""
        ends = np.zeros(self.rows, bool)
        for array in self._arrays.values():
            if (role := _role(array)) not in ENDING_ROLES or array.rows != self.rows or not self.rows:
                continue
            if len(array.columns) == 1 and array.columns[0].numeric and array.columns[0].elements == 1:
                with ExitStack() as resources:
                    marks = array.open(resources)(self.rows).columns[array.columns[0].path].reshape(-1)
                if role == "episode":
                    ends |= np.append(marks[1:] != marks[:-1], True)
                else:
                    ends |= np.append(marks[1:] != 0, True) if role == "start" else marks != 0
        return np.flatnonzero(ends)

    def _fit(self, name: str, array: StoredArray, has_marks: bool) -> Fit:
        if array.rows == self.rows:
            return "row"
        if array.rows is None:
            if array.row_bytes > _LONGEST_SINGLE:
                raise cannot_hold(self._prefix + name, "it is a single value, and too large to give to every row")
            return "file"
        if array.rows in self._has_final:
            return "observation"
        if has_marks and array.rows == len(self._starts):
            return "episode"
        odd = [other for other, stored in self._arrays.items() if stored.rows not in (None, self.rows)]
        others = f" (nor is that of {listed(set(odd) - {name}, 5)})" * (len(odd) > 1)
        raise cannot_hold(self._prefix + name, f"its length is {array.rows:,}, not {self.rows:,}{others}")

    def _columns_of(self, name: str) -> list[Spec]:
        columns = self._arrays[name].columns
        following = [replace(column, path=_next(column.path)) for column in columns]
        return columns + following * (self._fits[name] == "observation")

    def notes(self) -> Iterator[str]:
        meanings = {
            "file": "every row gets the single value of {}",
            "episode": "each row gets its episode's value of {}",
            "observation": "each row also gets, under next_NAME, the following value of {}",
        }
        for fit, meaning in meanings.items():
            if names := [name for name in self._arrays if self._fits[name] == fit]:
                yield meaning.format(listed(names, 5))

    def chunks(self, counts: Iterable[int]) -> Iterator[Chunk]:
        """The rows, in runs of these lengths."""
        with ExitStack() as resources:
            readers = {name: array.open(resources) for name, array in self._arrays.items()}
            windows = {name: _Window(read) for name, read in readers.items()}
            start = 0
            for count in counts:
                chunk, rows = Chunk({}), np.arange(start, start := start + count)
                for name, fit in self._fits.items():
                    for part in [readers[name](count)] if fit == "row" else self._fitted(name, windows[name], rows):
                        chunk.columns |= part.columns
                        chunk.present |= part.present
                yield chunk

    def _fitted(self, name: str, window: "_Window", rows: Array) -> Iterator[Chunk]:
        fit, episodes = self._fits[name], self._starts.searchsorted(rows, "right") - 1
        if fit != "observation":
            yield window.take(episodes * (fit == "episode"))
            return
        places = rows if self._ends_unknown else rows + episodes
        both = window.take(np.concatenate([places, places + 1]))
        yield both.take(slice(len(rows)))
        following, known = Chunk({}), ~(self._ends_unknown & np.isin(rows + 1, self._starts))
        for path, values in both.columns.items():
            following.put(_next(path), values[len(rows) :], known)
        yield following


class _Window:
    """Rows by their numbers, from an array that is read once. No call goes back before the last one's highest."""

    def __init__(self, read: Reader) -> None:
        self._read, self._stop = read, 0
        self._last: list[Chunk] = []

    def take(self, rows: Array) -> Chunk:
        first, stop = self._stop - len(self._last), int(rows.max()) + 1
        held = joined(self._last + ([self._read(stop - self._stop)] if stop > self._stop else []))
        self._last, self._stop = [held.take(np.array([-1]))], stop
        return held.take(rows - first)


def _role(array: StoredArray) -> str | None:
    return role_of(array.columns[0].path[0].partition("/")[0])


def _next(path: FieldPath) -> FieldPath:
    return f"next_{path[0]}", *path[1:]


def run_lengths(rows: int, step: int) -> Iterator[int]:
    return (min(step, rows - start) for start in range(0, rows, step))
