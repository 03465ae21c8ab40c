"""Frame stacks: taking one apart so that each frame is stored once, and putting it together again."""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows import cells
from replaydb._core.rows.fields import Path
from replaydb._core.rows.packing import Values


class Stacking:
    """An observation is `depth` equal frames joined along its first (0) or last (-1) axis, oldest first."""

    def __init__(self, depth: int, axis: int) -> None:
        self.depth, self._axis = depth, axis

    def split(self, observation: Values) -> list[Values]:
        if self.depth == 1:
            return [observation]
        frames: list[Values] = [{} for _ in range(self.depth)]
        for path, value in observation.items():
            stack = cells.as_numbers(".".join(path), value).copy()
            size = self._frame_size(path, stack.shape)
            for number, frame in enumerate(frames):
                span = slice(number * size, (number + 1) * size)
                frame[path] = stack[span] if self._axis == 0 else stack[..., span]
        return frames

    def _frame_size(self, path: Path, shape: tuple[int, ...]) -> int:
        if not shape or shape[self._axis] % self.depth:
            raise InvalidInput(
                f"{'.'.join(path)!r} has shape {shape}, which is not frame_stack={self.depth} frames "
                f"along stack_axis={self._axis}."
            )
        return shape[self._axis] // self.depth

    def frames(self, path: Path, stacks: Array) -> Array:
        """A column of observations as (observations, depth, ...): the reverse of `join`."""
        count, shape = len(stacks), stacks.shape[1:]
        size = self._frame_size(path, shape)
        if self._axis == 0:
            return stacks.reshape(count, self.depth, size, *shape[1:])
        return np.moveaxis(stacks.reshape(count, *shape[:-1], self.depth, size), -2, 1)

    def check_all_follow(self, before: Array, after: Array) -> None:
        """`check_follows` for two results of `frames`."""
        if not same_rows(before[:, 1:], after[:, :-1]).all():
            raise self._not_moved_on()

    def check_all_moved_on(self, before: dict[Path, Array], after: dict[Path, Array]) -> None:
        """The same for every part of the observations. Those `before` are in the dtypes that are stored."""
        if {path: held.shape for path, held in before.items()} != {path: new.shape for path, new in after.items()}:
            raise self._not_moved_on()
        for path, held in before.items():
            with np.errstate(all="ignore"):
                self.check_all_follow(held, after[path].astype(held.dtype, copy=False))

    def check_follows(self, before: list[Values], after: list[Values]) -> None:
        for old, new in zip(before[1:], after, strict=False):
            if old.keys() != new.keys() or any(old[path].tobytes() != new[path].tobytes() for path in new):
                raise self._not_moved_on()

    def _not_moved_on(self) -> InvalidInput:
        return InvalidInput(
            f"next_obs is not the previous observation moved on by one of frame_stack={self.depth} frames "
            f"along stack_axis={self._axis}, so it could not be rebuilt. Check both settings."
        )

    def join(self, frames: Array, lead: int) -> Array:
        """Observations, in a new array, from their frames, which lie along axis `lead`."""
        outer, frame = frames.shape[:lead], frames.shape[lead + 1 :]
        if self._axis == 0:
            return frames.copy().reshape(*outer, self.depth * frame[0], *frame[1:])
        return np.concatenate(list(np.moveaxis(frames, lead, 0)), axis=-1)


def same_rows(left: Array, right: Array) -> Array:
    """Which rows of two numeric columns of one dtype have the same bits, so that NaN equals NaN."""
    bits = f"u{left.dtype.itemsize}"
    same: Array = (left.view(bits) == right.view(bits)).all(axis=tuple(range(1, left.ndim)))
    return same
