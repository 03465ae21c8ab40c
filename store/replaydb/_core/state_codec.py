"""The values of `db.state` as MessagePack, with extensions in place of pickle."""

import json
import sys
from collections import OrderedDict
from collections.abc import Mapping
from importlib import import_module
from itertools import chain
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Ext

from replaydb._core.arguments import brief, label, text
from replaydb._core.arrays import from_npy, to_npy
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.extras import needs_extra

MAX_VALUE_BYTES = 256 * 2**20
MAX_VALUE_DEPTH = 64
LARGEST_READABLE = 4096

_ARRAY, _SCALAR, _GENERATOR, _BIG_INT, _TUPLE, _TENSOR, _STATE_DICT = range(1, 8)
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
Fields = Mapping[str, Any] | None


def encode_value(value: Any) -> bytes:
    _check_size(_least_bytes(value, 0))  # first, since encoding makes several copies
    _check_size(len(data := msgspec.msgpack.encode(_portable(value))))
    return data


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_VALUE_BYTES:
        raise InvalidInput(f"A state value may take {MAX_VALUE_BYTES >> 20} MiB. Split it over several keys.")


def _least_bytes(value: Any, depth: int) -> int:
    if depth > MAX_VALUE_DEPTH:
        raise InvalidInput(f"The value nests more than {MAX_VALUE_DEPTH} deep, or contains itself.")
    if not isinstance(value, list | tuple | Mapping):
        return len(value) if isinstance(value, str | bytes) else value.nbytes if _is_dense(value) else 1
    nbytes = 1
    for item in chain(value, value.values()) if isinstance(value, Mapping) else value:
        _check_size(nbytes := nbytes + _least_bytes(item, depth + 1))
    return nbytes


def _is_dense(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (_is_tensor(value) and str(value.layout) == "torch.strided")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _tensor_parts(tensor: Any) -> tuple[str, list[int], bytes]:
    """Its raw bytes, since numpy lacks some of PyTorch's dtypes."""
    if not _is_dense(tensor) or tensor.is_quantized or tensor.is_meta:
        raise InvalidType("State holds only dense tensors with values. Call to_dense() or dequantize() first.")
    torch = sys.modules["torch"]
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach()).reshape(-1)
    raw = flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), raw


def _tensor(dtype: str, shape: list[int], raw: bytes) -> Any:
    with needs_extra("torch", "torch", user="Reading a tensor from db.state"):
        torch = import_module("torch")
    if not isinstance(kind := getattr(torch, dtype, None), torch.dtype):
        raise InvalidInput(f"The stored tensor is of dtype {dtype}, which this PyTorch lacks. Install a newer one.")
    return torch.frombuffer(bytearray(raw), dtype=kind).reshape(shape) if raw else torch.empty(shape, dtype=kind)


def decode_value(data: bytes | memoryview) -> Any:
    return msgspec.msgpack.decode(data, ext_hook=_from_extension)


def readable(data: bytes) -> str | None:
    """A small value as JSON, for SQL to show. None if it is large, or holds what JSON cannot, such as bytes."""
    if len(data) > LARGEST_READABLE:
        return None
    try:
        value = msgspec.msgpack.decode(data, ext_hook=_plain_extension)
        return json.dumps(value, default=_as_json, separators=(",", ":"), ensure_ascii=False)
    except Exception:  # the bytes are a client's, and are stored whatever they are
        return None


def _plain_extension(code: int, data: memoryview) -> Any:
    """The owner must not import PyTorch."""
    if code in (_TENSOR, _STATE_DICT):
        raise TypeError
    return msgspec.msgpack.decode(data, ext_hook=_plain_extension) if code == _TUPLE else _from_extension(code, data)


def _as_json(value: Any) -> Any:
    return value.bit_generator.state if isinstance(value, np.random.Generator) else value.tolist()


def _portable(value: Any) -> Any:
    if isinstance(value, str):
        return text("The value", value)
    if hasattr(value, "_mask") and np.ma.is_masked(value):  # np.asarray would show what it hides
        raise InvalidType("State cannot hold an array's masked entries. Fill them, or store the mask beside it.")
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return Ext(_ARRAY if isinstance(value, np.ndarray) else _SCALAR, to_npy(np.asarray(value)))
    if value is None or type(value) in (bool, float, bytes):
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else Ext(_BIG_INT, hex(value).encode())
    if isinstance(value, list | tuple):
        items = [_portable(item) for item in value]
        return items if isinstance(value, list) else Ext(_TUPLE, msgspec.msgpack.encode(items))
    if isinstance(value, Mapping):
        entries = {_portable(key): _portable(item) for key, item in value.items()}
        if isinstance(value, OrderedDict) and (versions := getattr(value, "_metadata", None)) is not None:
            return Ext(_STATE_DICT, msgspec.msgpack.encode([entries, _portable(versions)]))  # modules load by these
        return entries
    if _is_tensor(value):
        return Ext(_TENSOR, msgspec.msgpack.encode(_tensor_parts(value)))
    if isinstance(value, np.random.Generator) and type(value.bit_generator).__name__ in _BIT_GENERATORS:
        return Ext(_GENERATOR, encode_value(value.bit_generator.state))
    raise InvalidType(
        "State holds None, bools, numbers, text, bytes, numpy arrays and Generators, PyTorch's tensors, and lists, "
        f"tuples and dicts of these; got {brief(value)}. Convert it first, as with state_dict()."
    )


def _from_extension(code: int, data: memoryview) -> Any:
    if code in (_ARRAY, _SCALAR):
        array = from_npy(bytes(data))
        return array if code == _ARRAY else array[()]
    if code == _BIG_INT:
        return int(bytes(data), 16)
    if code == _TUPLE:
        return tuple(decode_value(data))
    if code == _TENSOR:
        return _tensor(*msgspec.msgpack.decode(data))
    if code == _STATE_DICT:
        entries, versions = decode_value(data)
        (state_dict := OrderedDict(entries)).__dict__["_metadata"] = versions
        return state_dict
    if code == _GENERATOR and (state := decode_value(data))["bit_generator"] in _BIT_GENERATORS:
        bits = getattr(np.random, state["bit_generator"])()
        bits.state = state
        return np.random.Generator(bits)
    raise InvalidInput(f"The stored value is of an unknown kind ({code}).")


def encoded_state(state: Fields) -> dict[str, bytes | None]:
    if state is not None and not isinstance(state, Mapping):
        raise InvalidType(f"state must be a dict of keys of db.state; got {brief(state)}.")
    return {label("A state key", key): encode_value(value) for key, value in (state or {}).items()}
