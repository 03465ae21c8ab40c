"""Times and durations as SQL parameters. MessagePack has types for neither, apart from a time with a zone."""

from datetime import datetime, timedelta
from typing import Any

from msgspec import msgpack

from replaydb._core.errors import InvalidInput

_TIME, _DURATION = 1, 2
_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)


def encode(value: datetime | timedelta) -> msgpack.Ext:
    """A time with no zone, or a duration, to the microsecond."""
    code, span = (_TIME, value - _EPOCH) if isinstance(value, datetime) else (_DURATION, value)
    return msgpack.Ext(code, (span // _MICROSECOND).to_bytes(8, "little", signed=True))


def decode(params: Any) -> Any:
    """The parameters of a message, with their times and durations as DuckDB takes them."""
    try:
        return msgpack.decode(msgpack.encode(params), ext_hook=_from_extension)
    except (OverflowError, RecursionError):
        raise InvalidInput("A parameter nests too deeply, or is a time that Python cannot hold.") from None


def _from_extension(code: int, data: memoryview) -> object:
    span = int.from_bytes(data, "little", signed=True) * _MICROSECOND
    return _EPOCH + span if code == _TIME else span
