"""SQL parameters and filters, in the form that messages carry."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from replaydb._core.arguments import brief, text
from replaydb._errors import InvalidInput, InvalidType
from replaydb._protocol import Filter

Params = Sequence[Any] | Mapping[str, Any] | None


def plain_params(params: Params) -> list[Any] | dict[str, Any] | None:
    if params is None:
        return None
    if not isinstance(params, list | tuple | dict | np.ndarray):
        raise InvalidType(f"params must be a list for ? or a dict for $name; got {brief(params)}.")
    try:
        encoded = msgspec.msgpack.encode(params, enc_hook=_from_numpy)
        plain: list[Any] | dict[str, Any] = msgspec.msgpack.decode(encoded, type=list[Any] | dict[str, Any])
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidType(f"params hold numbers of up to 64 bits, text, bytes, times and lists: {error}.") from None
    return plain


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"{brief(value)} is none of these")


def filter_of(where: str | None, params: Params) -> Filter | None:
    if where is None and params is not None:
        raise InvalidInput("params were given without where=.")
    return None if where is None else Filter(text("where", where), plain_params(params))
