"""One whole episode, given as columns, in the rows that the store holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaydb._client.encoder import Encoder
from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import cells, packing
from replaydb._core.rows.fields import Path
from replaydb._core.rows.layout import Rows
from replaydb._core.rows.packing import Values
from replaydb._features.episodes.frames import Stacking
from replaydb._features.episodes.step_fields import by_path, check_entries, extra_fields, learn_columns, reward_column

_FLAGS = (("terminated",), ("truncated",))


def pack_episode(
    encoder: Encoder, obs: Any, actions: Any, rewards: Any, terminated: Any, truncated: Any,
    fields: Mapping[str, Any] | None,
) -> tuple[Rows, int]:  # fmt: skip
    """Its rows, with ids that count from 0 and no episode id yet, and how many of them are steps."""
    rewards = _rewards(rewards)
    steps, depth = len(rewards), encoder.settings.frame_stack
    is_cut = truncated is not None and _end_flag("truncated", truncated, steps)
    is_terminal = not is_cut if terminated is None else _end_flag("terminated", terminated, steps)
    is_cut = not is_terminal if truncated is None else is_cut
    columns = _columns("obs", "obs", obs, steps, steps + 1)
    if depth > 1:
        stacking = Stacking(depth, encoder.settings.stack_axis)
        columns = {path: _frames(stacking, path, stacks) for path, stacks in columns.items()}
    of_steps = _columns("actions", "action", actions, steps, steps)
    of_steps["reward",] = rewards
    if fields is not None:
        of_steps |= _of_length("fields", extra_fields(fields, encoder.json_paths), steps, steps)
    for path, values in of_steps.items():
        columns[path] = _after_gap(values, depth)
    rows = encoder.columns(columns, depth + steps, learn_columns)
    rows.ids = np.arange(depth + steps)
    _fill_in(rows, depth, list(of_steps), is_terminal, is_cut)
    return rows, steps


def _fill_in(rows: Rows, depth: int, of_steps: list[Path], is_terminal: bool, is_cut: bool) -> None:
    """Set the store's own fields, and leave the first rows with nothing but their frames."""
    layout = rows.layout
    absent = rows.records[:, layout.flags_at :]
    absent[:, :2] = absent[depth:, 2:4] = False  # episode and step, then the flags: see OWN_FIELDS
    rows.stored(("step",))[:] = rows.ids - depth
    for path, is_set in zip(_FLAGS, (is_terminal, is_cut), strict=True):
        if is_set:
            rows.stored(path)[-1] = True
    for number in map(layout.number.get, of_steps):
        if number is not None:  # a column that is all None has made no field
            absent[:depth, number] = True
            if number in layout.blob_number:
                rows.blobs[layout.blob_number[number]][:depth] = b""


def _after_gap(values: Any, gap: int) -> Any:
    if not isinstance(values, np.ndarray):
        return [*[None] * gap, *values]
    join = np.concatenate if type(values) is np.ndarray else np.ma.concatenate
    return join([np.zeros((gap, *values.shape[1:]), values.dtype), values])


def _rewards(rewards: Any) -> Array:
    column = cells.as_numbers("reward", rewards)
    if not column.ndim or column.size != len(column) or not column.size:
        raise InvalidInput(
            f"rewards must be one number for each of at least one step; got shape {column.shape}. "
            "Put the parts of a reward in fields=."
        )
    return reward_column(column)


def _end_flag(name: str, given: Any, steps: int) -> bool:
    """One flag, or one for each step as an environment gave them."""
    if type(given) is bool:
        return given
    flags = np.asarray(given)
    if flags.shape not in ((), (steps,), (steps, 1)) or flags.dtype.kind not in "biuf" or (flags != (flags > 0)).any():
        raise InvalidType(f"{name} must be True, False or one flag for each step; got {arguments.brief(given)}.")
    if (flags := flags.reshape(-1))[:-1].any():
        raise InvalidInput(f"{name} is set at step {flags.argmax()}, before the last. Add each episode by itself.")
    return bool(flags[-1])


def _columns(argument: str, field: str, given: Any, steps: int, length: int) -> Values:
    if type(given) is np.ndarray and given.dtype.kind in "biuf" and given.shape[:1] == (length,):
        return {(field,): given}
    columns = _of_length(argument, by_path(argument, field, given), steps, length)
    check_entries(argument, columns)
    return columns


def _of_length(argument: str, given: Values, steps: int, length: int) -> Values:
    columns, found = packing.columns_of(given)
    if columns and found != length:
        advice = " The last is the final observation." * (length > steps)
        raise InvalidInput(f"With {steps:,} rewards, {argument} must have {length:,} entries; got {found:,}.{advice}")
    return columns


def _frames(stacking: Stacking, path: Path, stacks: Any) -> Array:
    """All the frames of the first observation, and the newest of each that follows."""
    frames = stacking.frames(path, cells.as_numbers(".".join(path), stacks))
    stacking.check_all_follow(frames[:-1], frames[1:])
    return np.concatenate([frames[0], frames[1:, -1]])
