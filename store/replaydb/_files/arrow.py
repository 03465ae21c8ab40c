"""Converts between chunks and Arrow arrays."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, blank, distinct


def flatten(column: Spec, values: Array, present: Array) -> tuple[Array, Array]:
    """Text, bytes or ragged values laid end to end, and the length of each. Absent ones have none."""
    nothing = blank(column)
    items = [value if has else nothing for value, has in zip(values, present, strict=True)]
    if column.dtype == "text":
        items = [item.encode() for item in items]
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    if column.ragged:
        return np.concatenate([nothing, *items], dtype=column.dtype, casting="safe"), lengths
    return np.frombuffer(b"".join(items), np.uint8), lengths


def unflatten(column: Spec, flat: Array, lengths: Array) -> Array:
    ends = np.cumsum(lengths).tolist()
    whole = flat if column.ragged else flat.tobytes()
    items: list[Any] = [whole[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return objects([item.decode() for item in items] if column.dtype == "text" else items)


# Arrays are built from buffers because `pa.array` imports pandas where it is installed, at 40 MB.
def _bits(flags: Array | None) -> Any:
    return None if flags is None else pa.py_buffer(np.packbits(flags, bitorder="little"))


def _offsets(lengths: Array) -> Any:
    return pa.py_buffer(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32))


def _lists(items: Any, lengths: Array, present: Array | None = None) -> Any:
    buffers = [_bits(present), _offsets(lengths)]
    return pa.Array.from_buffers(pa.list_(items.type), len(lengths), buffers, children=[items])


def _block(values: Array, present: Array | None = None) -> Any:
    """An array (n, *shape) as n nested lists. Older Parquet readers fail on a null fixed-size list."""
    flat = np.ascontiguousarray(values).reshape(-1)
    data = _bits(flat) if flat.dtype == bool else pa.py_buffer(flat)
    array = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [_bits(present), data])
    for axis in range(values.ndim - 1, 0, -1):
        array = _lists(array, np.full(math.prod(values.shape[:axis]), values.shape[axis]))
    return array


def _to_arrow(column: Spec, chunk: Chunk) -> Any:
    values, present = chunk.columns[column.path], chunk.present.get(column.path)
    if column.holds_objects:
        flat, lengths = flatten(column, values, chunk.has(column.path))
        if column.ragged:
            return _lists(_block(flat), lengths, present)
        kind = pa.string() if column.dtype == "text" else pa.binary()
        return pa.Array.from_buffers(kind, len(values), [_bits(present), _offsets(lengths), pa.py_buffer(flat)])
    if present is None or not column.shape:
        return _block(values, present)
    held = values[present]
    items = _block(held.reshape(held.shape[0] * held.shape[1], *held.shape[2:]))
    return _lists(items, present * held.shape[1], present)


def flat_names(columns: Sequence[Spec], joint: str) -> list[str]:
    return distinct(joint.join(column.path) for column in columns)


def flat_batch(columns: Sequence[Spec], chunk: Chunk) -> Any:
    """A record batch with one column for each path."""
    return pa.RecordBatch.from_arrays([_to_arrow(column, chunk) for column in columns], flat_names(columns, "."))


def nested_batch(columns: Sequence[Spec], chunk: Chunk) -> Any:
    """A record batch in which nested paths are structs."""
    return pa.RecordBatch.from_arrays(*_level(columns, chunk, 0))


def _level(columns: Sequence[Spec], chunk: Chunk, depth: int) -> tuple[list[Any], list[str]]:
    groups: dict[str, list[Spec]] = {}
    for column in columns:
        groups.setdefault(column.path[depth], []).append(column)
    arrays = []
    for group in groups.values():
        if all(len(column.path) > depth + 1 for column in group):
            arrays.append(pa.StructArray.from_arrays(*_level(group, chunk, depth + 1)))
        elif len(group) == 1:
            arrays.append(_to_arrow(group[0], chunk))
        else:
            raise InvalidInput(f"columns {group[0].name!r} and {group[1].name!r} overlap")
    return arrays, list(groups)


def no_rows(columns: Sequence[Spec]) -> Chunk:
    return Chunk(
        {c.path: np.empty(0, object) if c.holds_objects else np.empty((0, *c.fixed_shape), c.dtype) for c in columns}
    )


def from_arrow(column: Spec, array: Any) -> tuple[Array, Array]:
    """The values and presence flags of an array whose type and list lengths fit the column."""
    present = array.is_valid().to_numpy(zero_copy_only=False, writable=True)
    if column.dtype in ("text", "bytes"):
        nothing = blank(column)
        return objects([nothing if value is None else value for value in array.to_pylist()]), present
    items = held = array.drop_null()
    while pa.types.is_nested(items.type):
        items = items.flatten()
    flat = np.array(items.to_numpy(zero_copy_only=False), column.dtype)
    if column.ragged:
        lengths = np.zeros(len(array), np.int64)
        lengths[present] = held.value_lengths().to_numpy()
        return unflatten(column, flat.reshape(lengths.sum(), *column.fixed_shape), lengths), present
    flat = flat.reshape(len(held), *column.fixed_shape)
    if len(held) == len(array):
        return flat, present
    values = np.zeros((len(array), *column.fixed_shape), column.dtype)
    values[present] = flat
    return values, present
