"""TensorDicts as columns, and back. Each entry is a field, and rows carry whatever else it takes to rebuild them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._errors import InvalidInput, InvalidType
from replaydb._handles.batch import Batch

LINK = "_link"  # a row's place in its trajectory
_BATCH_DIMS = "_batch_dims"  # in a TensorDict with more batch dimensions than the rows', such as one for agents
_BFLOAT16 = "_bfloat16"  # the bits of a type that numpy lacks
_OWN_KEYS = (LINK, _BATCH_DIMS, _BFLOAT16)

_CPU = torch.device("cpu")


def columns_of(data: TensorDictBase) -> dict[str, Any]:
    """The entries of a TensorDict whose first dimension is the rows."""
    columns = {}
    for key in data.keys():  # noqa: SIM118  (iterating a TensorDict gives its rows)
        if key in _OWN_KEYS:
            raise InvalidInput(f"The buffer keeps the key {key!r} for itself. Rename that entry.")
        if (column := _column(key, data)) is not None:
            columns[key] = column
    if data.batch_dims > 1 and columns:
        columns[_BATCH_DIMS] = np.full(len(data), data.batch_dims, np.uint8)
    return columns


def _column(key: str, data: TensorDictBase) -> Any:
    try:
        value = data.get(key)
    except RuntimeError as error:
        raise InvalidInput(f"The entry {key!r} must have one shape in all rows. Pad it first.") from error
    if isinstance(value, torch.Tensor):
        if value.is_nested or value.layout != torch.strided:
            raise InvalidInput(f"The entry {key!r} must be a dense tensor with one shape in all rows. Pad it first.")
        if value.dtype == torch.bfloat16:
            return {_BFLOAT16: value.view(torch.int16).numpy(force=True)}
        return value.numpy(force=True)
    if is_non_tensor(value):
        values = value.tolist()
        if odd := [each for each in values if not isinstance(each, str | bytes)]:
            raise InvalidType(f"The entry {key!r} must be tensors, or one text a row; got {arguments.brief(odd[0])}.")
        return values
    return columns_of(value) or None


def tensordict_of(batch: Batch, device: torch.device) -> TensorDictBase:
    data = _node(dict(batch.items()), len(batch))
    return data if device == _CPU else data.to(device)


def _node(columns: Mapping[str, Any], rows: int) -> TensorDictBase:
    entries: dict[Any, Any] = {key: _entry(column, rows) for key, column in columns.items() if key not in _OWN_KEYS}
    shape = torch.Size([rows])
    if _BATCH_DIMS in columns and rows:
        shape = next(iter(entries.values())).shape[: columns[_BATCH_DIMS].max()]
    # The shapes are right by construction, and checking them would cost a quarter of a sample.
    return TensorDict._new_unsafe(entries, batch_size=shape, device=_CPU)


def _entry(column: Array | dict[str, Any], rows: int) -> Any:
    if isinstance(column, dict):
        return torch.from_numpy(column[_BFLOAT16]).view(torch.bfloat16) if _BFLOAT16 in column else _node(column, rows)
    if column.dtype == object:
        return NonTensorStack(*column) if rows else torch.empty(0)
    return torch.from_numpy(column)  # a batch belongs to its caller, so it needs no copy
