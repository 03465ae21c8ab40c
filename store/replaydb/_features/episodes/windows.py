"""Transitions and sequences from the windows of rows that the engine sends for episodes."""

import numpy as np

from replaydb._client.batch import Batch
from replaydb._core.arrays import Array, from_bytes
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._features.episodes.frames import Stacking
from replaydb._features.episodes.hindsight import ACHIEVED, DESIRED, Hindsight
from replaydb._kernel.protocol import Drawn

_OF_LAST_STEP = (("terminated",), ("truncated",))
_REWARD, _DISCOUNT, _STEP, _IS_FIRST = ("reward",), ("discount",), ("step",), ("is_first",)

Place = int | Array  # a step of each window: the same for all, one for each, or a row of them for each


class Windows:
    """For each draw: the rows with the frames of its first observation, then the rows of its steps.

    A window that crosses into another episode has that one's first frames in between. One that was drawn for
    hindsight ends with the frames of its goal.
    """

    def __init__(self, drawn: Drawn, stacking: Stacking, steps: int) -> None:
        self._drawn, self._stacking, self._steps = drawn, stacking, steps
        self._rows = rows = Rows.unpack(drawn.rows)
        self._lengths = from_bytes(drawn.lengths, "int64")
        count = len(self._lengths)
        if drawn.widths:  # they differ, so all the rows are treated as one window
            self._shape = shape = (1, len(rows))
        else:
            self._shape = shape = (count, len(rows) // count if count else 2 * stacking.depth + steps)
        self._columns = {path: values.reshape(shape + values.shape[1:]) for path, values in rows.columns().items()}

    def transitions(self, gamma: float | None, hindsight: Hindsight | None = None) -> Batch:
        """One from each window's first step to its last. It has a discount if `gamma` is given."""
        steps, lengths = self._steps, self._lengths
        columns, sources = self._select(0, 0 if steps == 1 else lengths - 1)
        if gamma is not None and (rewards := self._columns.get(_REWARD)) is not None:
            rewards = rewards[:, self._stacking.depth : self._stacking.depth + steps]
            if hindsight is not None:
                self._relabel(columns, rewards, hindsight)
                columns[_REWARD] = rewards[:, 0].copy()
            if steps > 1:
                counted = np.where(np.arange(steps) < lengths[:, None], rewards, 0)
                columns[_REWARD] = (counted @ gamma ** np.arange(steps)).astype(rewards.dtype)
            columns[_DISCOUNT], sources[_DISCOUNT] = (gamma**lengths).astype(rewards.dtype), sources[_REWARD]
        return Batch(columns, self._ids(), lambda path: self._absent(*sources[path]), self._drawn, self._has_gaps)

    def _has_gaps(self) -> bool:
        """In a transition. A row that is only a frame always has some, so of those only the observation counts."""
        layout, depth = self._rows.layout, self._stacking.depth
        flags = self._rows.records[:, layout.flags_at :].reshape(*self._shape, len(layout.specs))
        observed = [number for path, number in layout.number.items() if path[0] == "obs"]
        return bool(np.count_nonzero(flags[:, depth:]) or np.count_nonzero(flags[:, :depth].take(observed, 2)))

    def achieved_goals(self) -> dict[Path, Array]:
        """The goal that came with each window, by its path within `achieved_goal`."""
        if any(self._rows.any_absent(("obs", ACHIEVED, *path)) for path in self._under(ACHIEVED)):
            raise InvalidInput(f"Hindsight needs the {ACHIEVED!r} of every observation, and some of these lack it.")
        start = self._steps + self._stacking.depth
        return {path: self._observations(frames, start) for path, frames in self._under(ACHIEVED).items()}

    def _relabel(self, columns: dict[Path, Array], rewards: Array, hindsight: Hindsight) -> None:
        """Give the last of the transitions their windows' goals, and each of their steps its reward for that goal."""
        if not (count := hindsight._count(len(self._lengths))):
            return
        goals = self.achieved_goals()
        for path, values in goals.items():
            for name in ("obs", "next_obs"):
                columns[name, DESIRED, *path][-count:] = values[-count:]
        draws, steps = np.nonzero(np.arange(self._steps) < self._lengths[-count:, None])
        draws += len(self._lengths) - count
        after = np.arange(1, self._steps + 1)[None, :]
        achieved = {path: self._observations(frames, after) for path, frames in self._under(ACHIEVED).items()}
        rewards[draws, steps] = hindsight._rewards(
            {path: values[draws, steps] for path, values in achieved.items()},
            {path: values[draws] for path, values in goals.items()},
        )

    def _under(self, key: str) -> dict[Path, Array]:
        return {path[2:]: values for path, values in self._columns.items() if path[:2] == ("obs", key)}

    def sequences(self, across: bool) -> Batch:
        steps = np.arange(self._steps)[None, :]
        padding = steps >= self._lengths[:, None]
        places = self._places_across(padding) if self._drawn.widths else steps
        columns, sources = self._select(places, places)
        if across and _IS_FIRST not in columns:  # a user's own field keeps its name
            columns[_IS_FIRST], sources[_IS_FIRST] = columns[_STEP] == 0, sources[_STEP]
        step_ids = _at(self._rows.ids.reshape(self._shape), places + self._stacking.depth)
        if padding.any():
            step_ids[padding] = -1
            for path, values in columns.items():
                _blank(values, padding, sources[path][0] in self._rows.layout.json_paths)
        ids = step_ids[:, 0].copy()
        batch = Batch(columns, ids, lambda path: self._absent(*sources[path]) | padding, self._drawn)
        batch.step_ids = step_ids
        return batch

    def _places_across(self, padding: Array) -> Array:
        """Where each step's frames start. Beyond a window's first frames, the rows that are not steps count below 0."""
        depth, widths = self._stacking.depth, from_bytes(self._drawn.widths, "int64")
        is_step = self._rows.stored(_STEP) >= 0
        is_step[(widths.cumsum() - widths)[:, None] + np.arange(depth)] = False
        places = np.zeros(padding.shape, np.int64)
        places[~padding] = np.flatnonzero(is_step) - depth
        return places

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


def _blank(values: Array, where: Array, is_json: bool) -> None:
    if values.dtype != object or is_json:
        values[where] = None if is_json else 0
    else:
        for place in zip(*np.nonzero(where), strict=True):
            values[place] = values[place][:0]  # empty text, bytes or array
