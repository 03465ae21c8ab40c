"""Running users' SQL. Results are spooled, so a slow reader holds no snapshot."""

import errno
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

import duckdb
import numpy as np
import pyarrow as pa

from replaydb._core import sql_times
from replaydb._core.arrays import NO_POSITIONS, Array
from replaydb._core.errors import Error, InvalidInput, QueryFailed, StorageFailed, Timeout
from replaydb._core.sql_text import fold, view_name
from replaydb._kernel.commit.changes import Change
from replaydb._kernel.commit.tables import write_changes
from replaydb._kernel.protocol import Filter, Page, Query
from replaydb._kernel.query import guard
from replaydb._kernel.query.mentions import Mentions, mentions_of, remembering
from replaydb._kernel.query.parameters import as_meant
from replaydb._kernel.storage import schema, store_file
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.database import Reader

T = TypeVar("T")

PAGE_BYTES = 8 * 2**20
FILTER_SECONDS = 60.0
CANCELLED = "The query was cancelled."
_SPILL_BYTES = 256 * 2**20  # that a query may spill, beside twice the size of the file
_WRITERS_RESERVE = 256 * 2**20  # of the disk, which no result may take


@dataclass(eq=False)
class _Running:
    client: str
    token: str
    seconds: float
    reader: Reader
    spill_limit: int
    spilled_before: int  # by others
    started: float = field(default_factory=time.monotonic)
    unwanted: bool = False


@dataclass
class _Result:
    client: str
    file: IO[bytes]
    page_sizes: deque[int]


_ADVICE = {
    "Out of Memory": "Narrow the query, or raise memory_limit.",
    'Referenced table "params"': "params is a column of history.NAME. A study has a column for each parameter.",
    "Table with name": "meta.collections lists the views. To query a data frame, pass it as tables=.",
}


class Host(Protocol):
    """Where queries run: a store's own `Database`, or a `Workbench`."""

    path: Path
    scratch: Path
    spools: set[IO[bytes]]

    @property
    def query_memory(self) -> int: ...

    def reading(self, *, yields: bool = ..., reuse: bool = ...) -> AbstractContextManager[Reader]: ...

    def read(self, work: Callable[[Cursor], T]) -> T: ...

    def note(self, error: BaseException) -> None: ...

    def spilled_bytes(self) -> int: ...


class Queries:
    def __init__(self, database: Host, view_names: Callable[[], list[str]], *, live: bool = True) -> None:
        """Unless the store is `live`, the views show what was unfinished in it as ended."""
        self._database, self._view_names, self._live = database, view_names, live
        self.mentions = remembering(self._mentions)
        self.is_repeatable = remembering(self._is_repeatable)
        self._running: set[_Running] = set()
        self._results: dict[str, _Result] = {}
        self._cancelled: deque[str] = deque(maxlen=256)  # a cancel may overtake its query

    def _mentions(self, sql: str) -> Mentions:
        return self._database.read(lambda cursor: mentions_of(cursor, sql))

    def _is_repeatable(self, sql: str) -> bool:
        return self._database.read(self.mentions(sql).is_repeatable)

    def run(self, client: str, query: Query, widest_row: int = 1, missing: Sequence[Change] = ()) -> Page:
        """`missing` are acknowledged changes that the tables lack. The query sees them, and they are rolled back."""
        with self._guarded(client, query, missing) as running:
            pages = _pages(_batches(running.reader.cursor, query.sql, query.params, widest_row))
            first, rest = next(pages), self._spool(running, pages)
        if rest:
            self._results[query.token] = rest
            self._database.spools.add(rest.file)
        return Page(first, more=rest is not None)

    def _spool(self, running: _Running, pages: Iterator[bytes]) -> _Result | None:
        if (page := next(pages, None)) is None:
            return None
        running.reader.spooling, scratch, sizes = True, self._database.scratch, deque[int]()
        with ExitStack() as on_failure:
            with needing_room():
                file = on_failure.enter_context(tempfile.TemporaryFile(dir=scratch))
            while page is not None:
                with needing_room():
                    if shutil.disk_usage(scratch).free < _WRITERS_RESERVE:
                        raise OSError(errno.ENOSPC, "what is left of the disk is kept for writers")
                    sizes.append(file.write(page))
                    file.flush()
                page = next(pages, None)
            on_failure.pop_all()
        file.seek(0)
        return _Result(running.client, file, sizes)

    def next_page(self, token: str) -> Page:
        try:
            result = self._results[token]
            page = Page(result.file.read(result.page_sizes.popleft()), more=bool(result.page_sizes))
        except (KeyError, ValueError):  # a writer that needed the room has closed the file
            self._drop_result(token)
            raise QueryFailed(
                "The rest of the result was lost to a change of owner or a full disk. Run it again."
            ) from None
        if not page.more:
            self._drop_result(token)
        return page

    def _drop_result(self, token: str) -> None:
        if result := self._results.pop(token, None):
            self._database.spools.discard(result.file)
            result.file.close()

    def matching(self, client: str, sql: str, params: Any, first_seq: int, missing: Sequence[Change]) -> Array:
        """The arrival numbers, from one on, that a filter's query selects. Its token is the client's."""
        if first_seq:
            sql = f"FROM ({sql}) WHERE _seq >= {first_seq}"
        with self._guarded(client, Query(client, sql, params, {}, FILTER_SECONDS), missing) as running:
            found = [batch.column(0) for batch in _batches(running.reader.cursor, sql, params)]
        if any(column.type != pa.int64() or column.null_count for column in found):
            raise QueryFailed("where= must be one condition, such as 'reward > ?'.")
        return np.concatenate([NO_POSITIONS, *(column.to_numpy() for column in found)])

    def as_meant(self, sql: str, params: Any) -> tuple[str, Any]:
        return self._database.read(lambda cursor: as_meant(cursor, sql, sql_times.decode(params)))

    def matching_given(self, client: str, sql: str, values: Any, given: dict[str, Any]) -> Array:
        """The same among these columns, for a condition that has passed the guard and reads nothing else."""
        with self._watched(client, client, FILTER_SECONDS, _SPILL_BYTES, reuse=True) as running:
            cursor = running.reader.cursor
            with cursor.given(**given):
                return np.array([seq for (seq,) in cursor.all(sql, values or ())], np.int64)

    def table(
        self, client: str, sql: str, params: Any, missing: Sequence[Change], tables: dict[str, bytes] | None = None
    ) -> Any:
        """A whole result in memory, under the limits and the token of a filter."""
        with self._guarded(client, Query(client, sql, params, tables or {}, FILTER_SECONDS), missing) as running:
            return _batches(running.reader.cursor, sql, params).read_all()

    def cancel(self, token: str) -> None:
        for query in list(self._running):
            query.unwanted |= query.token == token
        self._cancelled.append(token)
        self.stop_overdue()
        self._drop_result(token)

    def forget(self, client: str) -> None:
        running = [(query.client, query.token) for query in list(self._running)]
        for owner, token in running + [(result.client, token) for token, result in list(self._results.items())]:
            if owner == client:
                self.cancel(token)

    def stop_overdue(self) -> None:
        """Stop the queries that were cancelled, or have passed their limit of time or disk."""
        for query in list(self._running):
            if query.unwanted or (query.token != query.client and query.token in self._cancelled):
                query.reader.cancel(QueryFailed(CANCELLED))
            elif time.monotonic() - query.started > query.seconds:
                query.reader.cancel(took_too_long(query.seconds))
            elif not query.reader.spooling and self._spilled_by(query) > query.spill_limit:
                query.reader.cancel(spilled_too_much(query.spill_limit))

    def _spilled_by(self, query: _Running) -> int:
        """DuckDB does not say whose its temporary files are, so this is their growth since the query began."""
        return self._database.spilled_bytes() - query.spilled_before

    def _default_spill_limit(self) -> int:
        with suppress(OSError):
            return spill_limit_for(self._database.path.stat().st_size)
        return _SPILL_BYTES

    @contextmanager
    def _watched(
        self, client: str, token: str, seconds: float, spill_limit: int, *, reuse: bool = False
    ) -> Iterator[_Running]:
        """A cursor whose work can be cancelled, and is stopped at its limits."""
        with ExitStack() as stack:
            try:
                reader = stack.enter_context(self._database.reading(yields=True, reuse=reuse))
            except duckdb.Error as error:  # even a new cursor needs memory
                raise failure_of(error) from None
            running = _Running(client, token, seconds, reader, spill_limit, self._database.spilled_bytes())
            self._running.add(running)
            try:
                yield running
            except Error:
                raise
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                self._database.note(error)
                raise reader.cancelled or failure_of(error) from None
            finally:
                self._running.discard(running)

    @contextmanager
    def _guarded(self, client: str, query: Query, missing: Sequence[Change]) -> Iterator[_Running]:
        spill_limit = self._default_spill_limit() if query.spill_limit is None else query.spill_limit
        with self._watched(client, query.token, query.timeout, spill_limit) as running:
            cursor = running.reader.cursor
            cursor.duck.execute(
                f"SET search_path = '{store_file.ALIAS}.main,{store_file.ALIAS}.{schema.VIEWS_SCHEMA}';"
                f"SET operator_memory_limit = '{self._database.query_memory}B';"
                f"SET VARIABLE replaydb_live = {self._live or 'NULL'}"
            )
            for name, data in query.tables.items():
                cursor.duck.register(name, _table(name, data))
            guard.check(
                cursor, query.sql, self._database.path.name,
                lambda name: fold(name) in map(fold, [*query.tables, *self._view_names()]),
            )  # fmt: skip
            cursor.duck.execute("BEGIN TRANSACTION" if missing else "BEGIN TRANSACTION READ ONLY")
            write_changes(cursor, missing)
            yield running


def filter_query(view: str, filter: Filter) -> str:
    return f"SELECT _seq FROM {view_name(view)} WHERE (\n{filter.where}\n)"


def spill_limit_for(file_bytes: int) -> int:
    return _SPILL_BYTES + 2 * file_bytes


def took_too_long(seconds: float) -> Error:
    return Timeout(f"The query took over {seconds:g} s and was stopped. Narrow it, or raise timeout.")


def spilled_too_much(limit: int) -> Error:
    return QueryFailed(
        f"The query outgrew memory and needed over {limit / 1e6:,.0f} MB of temporary files, so it was stopped. "
        "Narrow it, or allow more with spill_limit= (--spill-limit)."
    )


def failure_of(error: Exception) -> Error:
    advice = "".join(f"\n{text}" for symptom, text in _ADVICE.items() if symptom in str(error))
    return QueryFailed(str(error).partition("\n\nPossible solutions")[0] + advice)


@contextmanager
def needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageFailed(f"There is no room for the query's result ({error.strerror}). Add a LIMIT.") from None


def _table(name: str, data: bytes) -> Any:
    try:
        table = pa.ipc.open_stream(data).read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise InvalidInput(f"The table {name!r} did not arrive as valid Arrow data: {error}") from None
    return table


def _batches(cursor: Cursor, sql: str, params: Any, row_bytes: int = 1) -> Any:
    rows = min(8192, max(16, PAGE_BYTES // row_bytes))
    sql, values = as_meant(cursor, sql, sql_times.decode(params))
    return cursor.duck.sql(sql, params=values or None).to_arrow_reader(rows)


def _pages(batches: Any) -> Iterator[bytes]:
    """At least one page, so that an empty result still has its columns."""
    held, nbytes, sent = [], 0, False
    for batch in batches:
        step = max(1, len(batch) * PAGE_BYTES // max(batch.nbytes, 1))
        for start in range(0, len(batch), step):
            held.append(piece := batch.slice(start, step))
            nbytes += piece.nbytes
            if nbytes >= PAGE_BYTES // 2:
                yield _stream(batches.schema, held)
                held, nbytes, sent = [], 0, True
    if held or not sent:
        yield _stream(batches.schema, held)


def _stream(columns: Any, batches: list[Any]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, columns) as writer:
        for batch in batches:
            writer.write_batch(batch)
    data: bytes = sink.getvalue().to_pybytes()
    return data
