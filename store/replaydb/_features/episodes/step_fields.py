"""Rules for the fields of a step, however it is written."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows import packing
from replaydb._core.rows.fields import Path, Spec, flatten
from replaydb._core.rows.packing import Values
from replaydb._core.settings import OWN_FIELDS, reserved_name

_TAKEN_NAMES = {"obs", "action", "reward"} | {spec.path[0] for spec in OWN_FIELDS["episodes"]}
_SMALLEST_IMAGE = 1024  # bytes; below it, a zstd frame saves too little


def extra_fields(fields: Mapping[str, Any], json_paths: Container[Path]) -> Values:
    extras = packing.values_of("fields", fields, json_paths)
    if clash := _TAKEN_NAMES.intersection(path[0] for path in extras):
        raise reserved_name(min(clash))
    return extras


def by_path(argument: str, field: str, given: Any) -> Values:
    """The columns of observations or actions that come as an array, a list, a dict of these or a list of dicts."""
    if isinstance(given, np.ndarray) and given.dtype == object:
        given = given.tolist()
    if not (isinstance(given, list | tuple) and any(isinstance(value, Mapping) for value in given)):
        return packing.values_of(argument, {field: given})
    return transposed([dict(flatten({field: value})) for value in given])


def transposed(rows: list[Values]) -> Values:
    return {path: [row.get(path) for row in rows] for path in dict.fromkeys(path for row in rows for path in row)}


def check_entries(argument: str, columns: Values) -> None:
    """Refuse an observation or action that has no value at all."""
    lists = [values for values in columns.values() if not isinstance(values, np.ndarray)]
    all_none = (all(value is None for value in row) for row in zip(*lists, strict=True))
    if not columns or (len(lists) == len(columns) and any(all_none)):
        raise InvalidInput(f"Each entry of {argument} must be an array, a number, text, bytes or a dict of these.")


def reward_column(numbers: Array) -> Array:
    return numbers.reshape(-1) if numbers.dtype == np.float32 else numbers.reshape(-1).astype(np.float64, copy=False)


def learn_columns(columns: Values) -> Iterator[Spec]:
    return map(compressed_if_image, packing.learn_columns(columns))


def compressed_if_image(spec: Spec) -> Spec:
    is_image = spec.dtype == "uint8" and len(spec.shape) >= 2 and spec.nbytes >= _SMALLEST_IMAGE
    return msgspec.structs.replace(spec, compress=is_image)
