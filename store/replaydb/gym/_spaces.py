"""Values of Gymnasium's spaces, and entries of its infos, in the form that the store takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import cells
from replaydb._core.rows.fields import Spec

# A vector environment's: a dict of columns or, under DictInfoToList, a dict for each environment.
Infos = Mapping[str, Any] | Sequence[Mapping[str, Any]]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def copier(name: str, space: spaces.Space[Any]) -> Callable[[Any], Any]:
    """A function that copies one value in its space's dtype. A tuple becomes a dict with keys "0", "1"..."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        members = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        parts = [(key, copier(f"{name}.{key}", member)) for key, member in members]
        return lambda value: {str(key): copy(value[key]) for key, copy in parts}
    if isinstance(space, spaces.Text):
        return str
    if not isinstance(space, _ARRAY_SPACES):
        raise InvalidType(
            f"{name} is a {type(space).__name__} space, whose values have no fixed shape. "
            "Transform it to Box, Discrete, MultiBinary, MultiDiscrete or Text, or a Dict or Tuple of these."
        )
    shape = space.shape or ()
    spec = Spec((name,), np.dtype(space.dtype).name, shape)

    def copy_array(value: Any) -> Any:
        array = cells.fit(spec, cells.as_numbers(name, value))
        return array.reshape(shape).copy() if array.size == spec.elements == 1 else array.copy()

    return copy_array


def slot_of(space: spaces.Space[Any], batch: Any, index: int) -> Any:
    """One environment's part of a vector environment's observations or actions."""
    if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
        return {key: slot_of(member, batch[key], index) for key, member in space.spaces.items()}
    if isinstance(space, spaces.Tuple) and isinstance(batch, tuple | list):
        return tuple(slot_of(member, part, index) for member, part in zip(space.spaces, batch, strict=True))
    return batch[index]


def info_of(infos: Infos, key: str, index: int) -> Any:
    """One environment's entry, or None. Beside each key, `_key` says which environments gave it."""
    if not isinstance(infos, Mapping):
        return infos[index].get(key)
    if key not in infos or (f"_{key}" in infos and not infos[f"_{key}"][index]):
        return None
    if not isinstance(entry := infos[key], Mapping):
        return entry[index]
    masks = {f"_{inner}" for inner in entry}
    return {inner: info_of(entry, inner, index) for inner in entry if inner not in masks}


def final_of(space: spaces.Space[Any], infos: Infos, index: int) -> tuple[Any, Infos]:
    """The last observation and the infos of an episode that was replaced in the same step.

    Without `final_info` there are none, since the step's own infos describe the next episode.
    """
    if "final_obs" not in (infos if isinstance(infos, Mapping) else infos[index]):
        raise InvalidInput(
            "The environment resets in the same step but gives no info['final_obs'], so the last transition is "
            "unknown. Put this wrapper inside those that rewrite info."
        )
    if isinstance(infos, Mapping):
        return slot_of(space, infos["final_obs"], index), infos.get("final_info", {})
    return infos[index]["final_obs"], [info.get("final_info", {}) for info in infos]
