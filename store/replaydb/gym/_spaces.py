"""Values of Gymnasium's spaces, and entries of its infos, in the form that the store takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import cells
from replaydb._core.rows.fields import Path, Spec, flatten, nest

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
    spec, shape = _spec_of(name, space), space.shape or ()

    def copy_array(value: Any) -> Any:
        array = cells.fit(spec, cells.as_numbers(name, value))
        return array.reshape(shape).copy() if array.size == spec.elements == 1 else array.copy()

    return copy_array


def _spec_of(name: str, space: spaces.Space[Any]) -> Spec:
    if not isinstance(space, _ARRAY_SPACES):
        raise InvalidType(
            f"{name} is a {type(space).__name__} space, whose values have no fixed shape. "
            "Transform it to Box, Discrete, MultiBinary, MultiDiscrete or Text, or a Dict or Tuple of these."
        )
    return Spec((name,), np.dtype(space.dtype).name, space.shape or ())


def batch_copier(name: str, space: spaces.Space[Any]) -> Callable[[Any], Any]:
    """The same for a vector environment's values of that space, which become columns."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        members = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        parts = [(key, batch_copier(f"{name}.{key}", member)) for key, member in members]
        by_part = Mapping if isinstance(space, spaces.Dict) else tuple | list

        def copy_parts(batch: Any) -> dict[str, Any]:
            batch = batch if isinstance(batch, by_part) else _joined(space, batch)
            return {str(key): copy(batch[key]) for key, copy in parts}

        return copy_parts
    if isinstance(space, spaces.Text):
        return lambda batch: objects(list(map(str, batch)))
    spec = _spec_of(name, space)

    def copy_column(batch: Any) -> Array:
        column = cells.fit(spec, cells.as_numbers(name, batch)).copy()
        return column.reshape(-1, *spec.fixed_shape) if spec.elements == 1 and column.size == len(column) else column

    return copy_column


def with_final_observations(columns: Any, infos: Infos, replaced: Array, space: spaces.Space[Any]) -> Any:
    """The columns of `batch_copier`, changed to hold the last observations of episodes that were replaced at once."""
    envs = np.flatnonzero(replaced)
    if "final_obs" not in (infos if isinstance(infos, Mapping) else infos[envs[0]]):
        raise InvalidInput(
            "The environment resets in the same step but gives no info['final_obs'], so the last transition is "
            "unknown. Put this wrapper inside those that rewrite info."
        )
    given = infos["final_obs"] if isinstance(infos, Mapping) else objects([info.get("final_obs") for info in infos])
    copy = batch_copier("obs", space)
    if getattr(given, "dtype", None) == "O":
        finals = dict(_flat(copy(_joined(space, given[envs]))))
    else:
        finals = {path: column[envs] for path, column in _flat(copy(given))}
    for path, column in _flat(columns):
        column[envs] = finals[path]
    return columns


def _joined(space: spaces.Space[Any], values: Iterable[Any]) -> Any:
    """Single values as a batch."""
    if isinstance(space, spaces.Dict):
        return {key: _joined(member, [value[key] for value in values]) for key, member in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return [_joined(member, [value[key] for value in values]) for key, member in enumerate(space.spaces)]
    return list(values)


def same_in(envs: Array, left: Any, right: Any) -> bool:
    """Whether two results of `batch_copier` have the same values for these environments."""
    pairs = zip(_flat(left), _flat(right), strict=True)
    return all(np.array_equal(a[envs], b[envs], equal_nan=a.dtype.kind == "f") for (_, a), (_, b) in pairs)


def _flat(columns: Any) -> Iterator[tuple[Path, Array]]:
    return flatten({"obs": columns})


def info_fields(infos: Infos, keys: Sequence[str], replaced: Array) -> Any:
    """These entries as a vector writer's fields.

    An episode that was `replaced` at once has only those of `final_info`, since the others describe the next one.
    """
    if not isinstance(infos, Mapping):
        own = (info.get("final_info", {}) if ended else info for info, ended in zip(infos, replaced, strict=True))
        return [{key: info.get(key) for key in keys} for info in own]
    columns: dict[Path, Any] = {}
    for source, envs in ((infos, ~replaced), (infos.get("final_info", {}), replaced)):
        for path, values, given in _entries(source, keys, envs):
            if given.all():
                columns[path] = values
            elif given.any():
                held = columns.get(path, np.ma.array(values, mask=True))
                columns[path] = held.astype(np.result_type(held, values))
                columns[path][given] = values[given]
    return nest(columns.items())


def _entries(infos: Mapping[str, Any], keys: Iterable[str], envs: Array) -> Iterator[tuple[Path, Array, Array]]:
    """Each column, and which of the environments gave it. Beside each key, `_key` says that."""
    for key in filter(infos.__contains__, keys):
        entry, given = infos[key], envs & np.asarray(infos.get(f"_{key}", True), bool)
        if isinstance(entry, Mapping):
            masks = {f"_{inner}" for inner in entry}
            inner = _entries(entry, [inner for inner in entry if inner not in masks], given)
            yield from (((key, *path), values, where) for path, values, where in inner)
        else:
            yield (key,), objects(entry) if isinstance(entry, list | tuple) else np.asarray(entry), given
