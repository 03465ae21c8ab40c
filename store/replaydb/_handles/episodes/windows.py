"""Transitions and sequences from the windows of rows that the engine sends for episodes."""

import numpy as np

from replaydb._core.arrays import Array, from_bytes
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._handles.batch import Batch
from replaydb._handles.episodes.frames import Stacking
from replaydb._protocol import Drawn

_OF_LAST_STEP = (("terminated",), ("truncated",))
_REWARD, _DISCOUNT = ("reward",), ("discount",)

Place = int | Array  # a step of each window: the same for all, one for each, or a row of them for each


class Windows:
    """For each draw: the rows with the frames of its first observation, then the rows of its steps."""

    def __init__(self, drawn: Drawn, stacking: Stacking, steps: int) -> None:
        self._drawn, self._stacking, self._steps = drawn, stacking, steps
        self._rows = rows = Rows.unpack(drawn.rows)
        self._shape = shape = (len(rows) // (stacking.depth + steps), stacking.depth + steps)
        self._columns = {path: values.reshape(shape + values.shape[1:]) for path, values in rows.columns().items()}
        self._lengths = from_bytes(drawn.lengths, "int64")

    def transitions(self, gamma: float | None) -> Batch:
        """One from each window's first step to its last. It has a discount if `gamma` is given."""
        steps, lengths = self._steps, self._lengths
        columns, sources = self._select(0, 0 if steps == 1 else lengths - 1)
        if gamma is not None and (rewards := self._columns.get(_REWARD)) is not None:
            if steps > 1:
                counted = np.where(np.arange(steps) < lengths[:, None], rewards[:, -steps:], 0)
                columns[_REWARD] = (counted @ gamma ** np.arange(steps)).astype(rewards.dtype)
            columns[_DISCOUNT], sources[_DISCOUNT] = (gamma**lengths).astype(rewards.dtype), sources[_REWARD]
        return Batch(columns, self._ids(), lambda path: self._absent(*sources[path]), self._drawn)

    def sequences(self) -> Batch:
        steps = np.arange(self._steps)[None, :]
        columns, sources = self._select(steps, steps)
        if (padding := steps >= self._lengths[:, None]).any():
            for values in columns.values():
                _blank(values, padding)
        return Batch(columns, self._ids(), lambda path: self._absent(*sources[path]) | padding, self._drawn)

    def _select(self, first: Place, last: Place) -> tuple[dict[Path, Array], dict[Path, tuple[Path, Place]]]:
        """The columns of the transitions from step `first` to step `last`, and the row that each came from."""
        depth = self._stacking.depth
        columns: dict[Path, Array] = {}
        sources: dict[Path, tuple[Path, Place]] = {}
        for path, values in self._columns.items():
            if path[0] == "obs":
                for name, start in ((path, first), (("next_obs", *path[1:]), last + 1)):
                    columns[name], sources[name] = self._observations(values, start), (path, start + depth - 1)
            else:
                place = (last if path in _OF_LAST_STEP else first) + depth
                columns[path], sources[path] = _at(values, place), (path, place)
        return columns, sources

    def _observations(self, frames: Array, start: Place) -> Array:
        if (depth := self._stacking.depth) == 1:
            return _at(frames, start)
        if isinstance(start, int):
            return self._stacking.join(frames[:, start : start + depth], 1)
        return self._stacking.join(_at(frames, start[..., None] + np.arange(depth)), start.ndim)

    def _absent(self, path: Path, place: Place) -> Array:
        return _at(self._rows.absent(path).reshape(self._shape), place)

    def _ids(self) -> Array:
        return _at(self._rows.ids.reshape(self._shape), self._stacking.depth)


def _at(windows: Array, place: Place) -> Array:
    if isinstance(place, int):
        return windows[:, place].copy()
    picked: Array = windows[np.arange(len(windows)).reshape(-1, *[1] * (place.ndim - 1)), place]
    return picked


def _blank(values: Array, where: Array) -> None:
    if values.dtype != object:
        values[where] = 0
    else:
        for place in zip(*np.nonzero(where), strict=True):
            values[place] = values[place][:0]  # empty text, bytes or array, as for any absent value
