"""A batch's columns as an Arrow table or a pandas data frame."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from replaydb._core.arrays import Array, objects
from replaydb._core.extras import needs_extra
from replaydb._core.rows import json_values
from replaydb._core.rows.fields import Path, Spec, nest
from replaydb._files.arrow import flat_batch
from replaydb._files.chunk import Chunk, distinct


class FrameColumn(NamedTuple):
    path: Path
    values: Array
    absent: Array  # by row or, in a batch of sequences, by row and step
    stored: Spec | None  # None for a column that is worked out, as a search's action is


def arrow_table(columns: Iterable[FrameColumn]) -> Any:
    nested = nest((column.path, _arrow_array(column)) for column in columns)
    return pa.table({name: _struct(value) for name, value in nested.items()})


def _struct(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return pa.StructArray.from_arrays(list(map(_struct, value.values())), list(value))


def _arrow_array(column: FrameColumn) -> Any:
    absent, spec = column.absent, column.stored
    values = column.values.reshape(absent.size, *column.values.shape[absent.ndim :])
    if values.dtype != object:
        spec = Spec(column.path, values.dtype.name, values.shape[1:])
    elif (spec := spec or _spec_of(column.path, values[~absent.reshape(-1)])).dtype == "json":
        spec, values = Spec(column.path, "text"), json_values.texts(values)
    else:
        spec = Spec(spec.path, spec.read_dtype, spec.shape)
    chunk = Chunk({})
    chunk.put(spec.path, values, ~absent.reshape(-1))
    array = flat_batch([spec], chunk).column(0)
    return pa.FixedSizeListArray.from_arrays(array, absent.shape[1]) if absent.ndim > 1 else array


def _spec_of(path: Path, present: Array) -> Spec:
    """For a column of objects that is not a stored field's."""
    kinds = set(map(type, present))
    if path == ("action",) or not (kinds <= {str} or kinds == {bytes} or kinds == {np.ndarray}):
        return Spec(path, "json")
    if kinds == {np.ndarray}:
        return Spec(path, present[0].dtype.name, (None, *present[0].shape[1:]))
    return Spec(path, "bytes" if kinds == {bytes} else "text")


def data_frame(columns: list[FrameColumn]) -> Any:
    with needs_extra("pandas", "pandas", user="Batch.to_pandas"):
        import pandas

    names = distinct(".".join(column.path) for column in columns)
    return pandas.DataFrame({name: _series(pandas, column) for name, column in zip(names, columns, strict=True)})


def _series(pandas: Any, column: FrameColumn) -> Any:
    values, absent = column.values, column.absent
    if absent.ndim > 1:
        values = objects([_masked(steps, gaps) for steps, gaps in zip(values, absent, strict=True)])
        absent = np.asarray(absent.all(axis=1))
    elif values.ndim > 1:
        values = objects(list(values))
    if not absent.any():
        return values
    if values.dtype.kind in "fO":
        return np.where(absent, np.nan if values.dtype.kind == "f" else np.array(None), values)
    nullable = pandas.arrays.BooleanArray if values.dtype == bool else pandas.arrays.IntegerArray
    return nullable(values, absent, copy=True)


def _masked(steps: Array, gaps: Array) -> Array:
    if not gaps.any():
        return steps
    return np.ma.masked_array(steps, np.broadcast_to(gaps.reshape(-1, *[1] * (steps.ndim - 1)), steps.shape))
