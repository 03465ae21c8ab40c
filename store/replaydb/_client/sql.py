"""Sending a query and reading its result page by page."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from replaydb._client.params import Params, plain_params
from replaydb._core import arguments
from replaydb._core.errors import Error, InvalidType
from replaydb._core.sizes import Size, parse_size
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token

T = TypeVar("T")


class Caller(Protocol):
    def call(self, request: p.Request[T]) -> T: ...


def run_query(
    connection: Caller, query: str, params: Params, tables: Mapping[str, Any] | None, timeout: float | None,
    spill_limit: Size | None = None,
) -> Any:  # fmt: skip
    """A pyarrow.RecordBatchReader. The query has run to its end by the time this returns."""
    return batches_of(pages_of(connection, query_of(query, params, tables, timeout, spill_limit)))


def query_of(
    query: str, params: Params, tables: Mapping[str, Any] | None, timeout: float | None, spill_limit: Size | None
) -> p.Query:
    sent = {arguments.label("A table's name", name): _as_ipc(name, table) for name, table in (tables or {}).items()}
    limit = arguments.seconds("timeout", timeout)
    spill = None if spill_limit is None else parse_size("spill_limit", spill_limit)
    return p.Query(new_token(), arguments.text("query", query), plain_params(params), sent, limit, spill)


def batches_of(pages: Iterator[bytes]) -> Any:
    import pyarrow as pa

    first = pa.ipc.open_stream(next(pages))

    def batches() -> Iterator[Any]:
        yield from first
        for page in pages:
            yield from pa.ipc.open_stream(page)

    return pa.RecordBatchReader.from_batches(first.schema, batches())


def pages_of(connection: Caller, query: p.Query) -> Iterator[bytes]:
    request: p.Request[p.Page] = query
    more = True
    try:
        while more:
            page = connection.call(request)
            more, request = page.more, p.NextPage(query.token)
            yield page.arrow
    finally:
        if more:  # Ctrl-C, or a reader that was dropped
            with suppress(Error):
                connection.call(p.Cancel(query.token))


def _as_ipc(name: str, table: Any) -> bytes:
    import pyarrow as pa

    try:
        arrow = pa.table(table)
        widened = pa.schema([field.with_type(_without_float16(field.type)) for field in arrow.schema])
        arrow = arrow if widened == arrow.schema else arrow.cast(widened)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InvalidType(f"Table {name!r} must be a DataFrame, an Arrow table or a dict of columns: {error}") from None
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, arrow.schema) as writer:
        writer.write_table(arrow)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def _without_float16(kind: Any) -> Any:
    """DuckDB has no such type. A collection's view shows it as FLOAT too."""
    import pyarrow as pa

    if pa.types.is_float16(kind):
        return pa.float32()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_float16(field.type)) for field in kind])
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(kind.value_field.with_type(_without_float16(kind.value_type)), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        lists = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return lists(kind.value_field.with_type(_without_float16(kind.value_type)))
    if isinstance(kind, pa.FixedShapeTensorType):
        return _without_float16(kind.storage_type)
    return kind
