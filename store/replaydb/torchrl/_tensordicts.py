"""TensorDicts as columns, and back. Each entry is a field, and rows carry whatever else it takes to rebuild them."""

import json
from typing import Any

import numpy as np
import tensordict.base
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor

from replaydb._client.batch import Batch
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import nest
from replaydb._features.studies import exact_json

LINK = "_link"  # a row's place in its trajectory
_BATCH_DIMS = "_batch_dims"  # in a TensorDict with more batch dimensions than the rows', such as one for agents
_NAMES = "_names:"  # followed by the names of those dimensions, so that a row need not spell them
_CLASS = "_class:"  # followed by the name of an entry's tensorclass
_BFLOAT16 = "_bfloat16"  # the bits of a type that numpy lacks
_OBJECTS = "_objects:"  # followed by a key: the exact JSON of non-tensor data that is not one text a row
_OWN_KEYS = (LINK, _BATCH_DIMS, _BFLOAT16)

_BFLOAT16_NAN = 0x7FC0
_CPU = torch.device("cpu")


def columns_of(data: TensorDictBase) -> dict[str, Any]:
    """The entries of a TensorDict whose first dimension is the rows."""
    columns: dict[str, Any] = {}
    for key in data.keys():  # noqa: SIM118  (iterating a TensorDict gives its rows)
        if key in _OWN_KEYS or key.startswith((_NAMES, _CLASS, _OBJECTS)):
            raise InvalidInput(f"The buffer keeps the key {key!r} for itself. Rename that entry.")
        columns |= _columns(key, data)
    if data.batch_dims > 1 and columns:
        columns[_BATCH_DIMS] = np.full(len(data), data.batch_dims, np.uint8)
        if any(names := data.names[1:]):
            columns[_NAMES + exact_json.encode(names)] = np.ones(len(data), bool)
    return columns


def _columns(key: str, data: TensorDictBase) -> dict[str, Any]:
    try:
        value = data.get(key)
    except RuntimeError as error:
        raise InvalidInput(f"The entry {key!r} must have one shape in all rows. Pad it first.") from error
    if isinstance(value, torch.Tensor):
        if value.is_nested or value.layout != torch.strided:
            raise InvalidInput(f"The entry {key!r} must be a dense tensor with one shape in all rows. Pad it first.")
        if value.dtype == torch.bfloat16:
            return {key: {_BFLOAT16: value.view(torch.int16).numpy(force=True)}}
        return {key: value.numpy(force=True)}
    if is_tensorclass(value) and not is_non_tensor(value):
        return {key: columns_of(value._tensordict) | {_CLASS + type(value).__qualname__: np.ones(len(data), bool)}}
    if not is_non_tensor(value):
        return {key: inner} if (inner := columns_of(value)) else {}
    values = value.tolist() if value.batch_dims else [value.data] * len(data)
    if {str} == (types := set(map(type, values))) or types == {bytes}:
        return {key: values}
    shape = list(value.batch_size[1:])
    return {_OBJECTS + key: [exact_json.text_of(f"The entry {key!r}", [shape, v], exact_json.exact) for v in values]}


def tensordict_of(batch: Batch, device: torch.device) -> TensorDictBase:
    columns = []
    for path, column in batch._raw.items():
        if path[-1] != LINK and (gaps := batch._absent(path)).any():
            if column.dtype.kind in "fO":
                column[gaps] = np.nan if column.dtype.kind == "f" else None
            elif gaps.all():
                continue
            elif path[-1] == _BFLOAT16:
                column[gaps] = _BFLOAT16_NAN
            elif path[-1] == _BATCH_DIMS or path[-1].startswith((_NAMES, _CLASS)):
                column = column[~gaps]
            else:
                raise InvalidInput(
                    f"Some rows lack the entry {path if path[1:] else path[0]!r}, and a tensor of {column.dtype} "
                    "cannot show a gap. Give it to them, or delete them, through buffer.store[buffer.name]."
                )
        columns.append((path, column))
    data = _node(nest(columns), len(batch))
    return data if device == _CPU else data.to(device)


def _node(columns: dict[str, Any], rows: int) -> TensorDictBase:
    entries: dict[Any, Any] = {}
    names: Any = None
    kind: Any = None
    for key, column in columns.items():
        if key.startswith(_NAMES):
            names = [None, *json.loads(key.removeprefix(_NAMES))]
        elif key.startswith(_CLASS):  # a reader that has not defined it gets a TensorDict
            defined = reversed(tensordict.base._ACCEPTED_CLASSES)
            kind = next((each for each in defined if each.__qualname__ == key.removeprefix(_CLASS)), None)
        elif key.startswith(_OBJECTS):
            name = key.removeprefix(_OBJECTS)
            entries[name] = _objects(column, columns.get(name, [None] * rows))
        elif key not in _OWN_KEYS and _OBJECTS + key not in columns:
            entries[key] = _entry(column, rows)
    shape = torch.Size([rows])
    if _BATCH_DIMS in columns and rows and entries:
        shape = max((entry.shape for entry in entries.values()), key=len)[: columns[_BATCH_DIMS].max()]
    # The shapes are right by construction, and checking them would cost a quarter of a sample.
    data = TensorDict._new_unsafe(entries, batch_size=shape, device=_CPU, names=names if len(shape) > 1 else None)
    return kind._from_tensordict(data) if kind else data


def _entry(column: Array | dict[str, Any], rows: int) -> Any:
    if isinstance(column, dict):
        return torch.from_numpy(column[_BFLOAT16]).view(torch.bfloat16) if _BFLOAT16 in column else _node(column, rows)
    if column.dtype == object:
        return _stack(list(column), 1)
    return torch.from_numpy(column)  # a batch belongs to its caller, so it needs no copy


def _objects(texts: Array, otherwise: Any) -> Any:
    """A row that came in a call where all had one text has that in the entry's own field."""
    found = [None if text is None else exact_json.restored(json.loads(text)) for text in texts]
    shape: list[int] = next((each[0] for each in found if each), [])
    values = [
        each[1] if each else np.full(shape, plain, object).tolist() if shape else plain
        for each, plain in zip(found, otherwise, strict=True)
    ]
    return _stack(values, 1 + len(shape))


def _stack(values: Any, dims: int) -> Any:
    if not dims:
        return NonTensorData(values, batch_size=[])
    return NonTensorStack(*(_stack(value, dims - 1) for value in values)) if len(values) else torch.empty(0)
