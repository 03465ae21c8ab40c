"""SQL parameters and filters, in the form that messages carry."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import numpy as np

from replaydb._core import sql_times
from replaydb._core.arguments import brief, text
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, InvalidType, QueryFailed
from replaydb._kernel.protocol import Filter

Params = Sequence[Any] | Mapping[str, Any] | None


def plain_params(params: Params) -> list[Any] | dict[str, Any] | None:
    if params is None:
        return None
    if type(params) is list and all(type(v) is float or (type(v) is int and abs(v) < 2**63) for v in params):
        return params.copy()
    if not isinstance(params, list | tuple | dict | np.ndarray):
        raise InvalidType(f"params must be a list for ? or a dict for $name; got {brief(params)}.")
    try:
        encoded = msgspec.msgpack.encode(_plain(params))
        plain: list[Any] | dict[str, Any] = msgspec.msgpack.decode(encoded, type=list[Any] | dict[str, Any])
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError) as error:
        raise InvalidType(f"params hold numbers of up to 64 bits, text, bytes, times and lists: {error}.") from None
    return plain


def _plain(value: Any) -> Any:
    """The value without the types of numpy, pandas and Arrow."""
    if isinstance(value, list | tuple | set | frozenset):
        return value if set(map(type, value)) <= {int, float, str} else list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) is datetime:
        return value  # with no zone it travels as text, which compares with a column of times or of text
    if isinstance(value, datetime | timedelta):
        return _time(value)
    if hasattr(value, "as_py"):
        return _plain(value.as_py())
    if hasattr(value, "__array__"):
        array = np.asanyarray(value)
        if array.dtype.kind in "Mm":
            return _times(array)
        return _plain(array.tolist()) if array.dtype == object else array.tolist()
    return value


def _time(value: datetime | timedelta) -> Any:
    if value != value:  # pandas' NaT
        return None
    if isinstance(value, datetime) and value.tzinfo:
        return datetime.combine((utc := value.astimezone(UTC)).date(), utc.timetz())
    return sql_times.encode(value)


def _times(array: Array) -> Any:
    if array.ndim:
        return [_times(np.asarray(item)) for item in array]
    unit = np.datetime_data(array.dtype)[0]
    if (array.dtype.kind, unit) == ("M", "D"):
        return array.item()
    if array.dtype.kind == "m" and unit in ("Y", "M"):
        raise ValueError(f"{array} is of no fixed length; write it in the query as an INTERVAL")
    value = array.astype(f"{array.dtype.kind}8[us]").item()
    if isinstance(value, int):  # which is what numpy gives for a time that Python cannot hold
        raise ValueError(f"{array} is outside the years 1 to 9999")
    return None if value is None else sql_times.encode(value)


def filter_of(where: str | None, params: Params, having: str | None = None) -> Filter | None:
    if having is not None:
        where = "true" if where is None else expression("where", where)
        return Filter(where, plain_params(params), expression("having", having))
    if where is None and params is not None:
        raise InvalidInput("params were given without where=.")
    return None if where is None else Filter(expression("where", where), plain_params(params))


def expression(option: str, sql: str) -> str:
    if not (sql := text(option, sql)).strip():
        raise QueryFailed(f"{option}= is blank. Give a SQL expression, or leave the option out.")
    return sql
