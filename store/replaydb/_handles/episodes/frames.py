"""Frame stacks: taking one apart so that each frame is stored once, and putting it together again."""

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows import cells
from replaydb._core.rows.packing import Values
from replaydb._errors import InvalidInput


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
            if not stack.ndim or stack.shape[self._axis] % self.depth:
                raise InvalidInput(
                    f"{'.'.join(path)!r} has shape {stack.shape}, which is not frame_stack={self.depth} frames "
                    f"along stack_axis={self._axis}."
                )
            size = stack.shape[self._axis] // self.depth
            for number, frame in enumerate(frames):
                span = slice(number * size, (number + 1) * size)
                frame[path] = stack[span] if self._axis == 0 else stack[..., span]
        return frames

    def check_follows(self, before: list[Values], after: list[Values]) -> None:
        for old, new in zip(before[1:], after, strict=False):
            if old.keys() != new.keys() or any(old[path].tobytes() != new[path].tobytes() for path in new):
                raise InvalidInput(
                    f"next_obs is not the previous observation moved on by one of frame_stack={self.depth} frames "
                    f"along stack_axis={self._axis}, so it could not be rebuilt. Check both settings."
                )

    def join(self, frames: Array, lead: int) -> Array:
        """Observations, in a new array, from their frames, which lie along axis `lead`."""
        outer, frame = frames.shape[:lead], frames.shape[lead + 1 :]
        if self._axis == 0:
            return frames.copy().reshape(*outer, self.depth * frame[0], *frame[1:])
        return np.concatenate(list(np.moveaxis(frames, lead, 0)), axis=-1)
