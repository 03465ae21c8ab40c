"""A read-only PEP 249 connection to one store or to many, for pandas, Polars, SQLAlchemy and notebooks.

>>> ids = db.buffer("steps").extend({"reward": [1.0, 3.0]})
>>> db.backup("seed0.duckdb")
>>> db.backup("seed1.duckdb")
>>> with replaydb.connect("seed*.duckdb") as con:
...     con.execute("SELECT _run, sum(reward) FROM steps GROUP BY _run ORDER BY _run").fetchall()
[('seed0', 4.0), ('seed1', 4.0)]
"""

from __future__ import annotations

import builtins
import datetime as dt
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from types import EllipsisType as Omitted
from typing import TYPE_CHECKING, Any, Self

from replaydb._client import display
from replaydb._client.params import Params
from replaydb._client.sql import query_of
from replaydb._core import arguments, errors
from replaydb._core.html_tables import html_table
from replaydb._core.sizes import Size
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT, Stats
from replaydb._store import opening
from replaydb._store.handle import SQL_TIMEOUT, Store
from replaydb._transport.address import memory_bytes
from replaydb._transport.election import Seat
from replaydb._transport.endpoint import SCHEME

if TYPE_CHECKING:
    import pyarrow as pa

    from replaydb._store.runs import Contents, Place

Source = str | os.PathLike[str] | Store
Row = tuple[Any, ...]

apilevel, threadsafety, paramstyle = "2.0", 2, "qmark"

# PEP 249's names for the errors.
Warning = builtins.Warning
Error = DatabaseError = errors.Error
InterfaceError = errors.Closed
ProgrammingError = NotSupportedError = errors.QueryFailed
DataError = IntegrityError = errors.InvalidInput
OperationalError = InternalError = errors.StorageFailed

Date, Time, Timestamp, Binary = dt.date, dt.time, dt.datetime, bytes
DateFromTicks, TimestampFromTicks = dt.date.fromtimestamp, dt.datetime.fromtimestamp


def TimeFromTicks(ticks: float) -> dt.time:
    """The local time of day at `ticks` seconds since 1970."""
    return dt.datetime.fromtimestamp(ticks).time()


class _TypeCodes(tuple[type, ...]):
    """Equal to each of its classes. A column's type code is the class of its values, or else its Arrow type."""

    def __eq__(self, other: object) -> bool:
        return other is self or other in self

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


STRING, BINARY, ROWID = _TypeCodes([str]), _TypeCodes([bytes]), _TypeCodes([int])
NUMBER, DATETIME = _TypeCodes([bool, int, float, Decimal]), _TypeCodes([dt.date, dt.time, dt.datetime, dt.timedelta])

_CHECKED_AT_ONCE = 32  # stores. More are checked by the first query, which opens them all anyway


def connect(
    stores: Source | Iterable[Source], *, timeout: float | None = SQL_TIMEOUT,
    memory_limit: Size = DEFAULT_MEMORY_LIMIT, spill_limit: Size | None = None,
    token: str | os.PathLike[str] | None = None, tls: bool | str | os.PathLike[str] | None = None,
) -> Connection:  # fmt: skip
    """Connect to a store for SQL, or to many as one. They may be live, closed, killed or of an older format.

    It changes no store, starts no process, and never keeps a run from starting. Each query sees the stores as they
    then are.

    >>> ids = db.buffer("steps").extend({"reward": [1.0, 3.0]})
    >>> replaydb.connect(db).execute("SELECT max(reward) FROM steps").fetchone()
    (3.0,)

    Args:
        stores: A path, an address or an open `Store`. With a glob or a list of these, each view is the union of the
            stores' views of that name, and its column `_run` says which store a row is from.
        timeout, spill_limit: The limits of each query, as in `Store.sql`.
        memory_limit: The memory that a query may use in this process.
        token, tls: For addresses, as in `open`.

    Raises:
        FileMissing: If a file does not exist, or a glob matches none.
        BadFile: If a file is not a store.
    """
    return Connection(stores, timeout, memory_limit, spill_limit, token, tls)


class Connection:
    """From `replaydb.connect`. Threads may share it. It is a context manager that closes on the way out.

    >>> with replaydb.connect(db) as con:
    ...     con.sql("SELECT 1 AS one").to_pylist()
    [{'one': 1}]
    """

    dialect = "duckdb"  # by which notebooks know how to read its SQL

    def __init__(
        self, stores: Source | Iterable[Source], timeout: float | None, memory_limit: Size, spill_limit: Size | None,
        token: str | os.PathLike[str] | None, tls: bool | str | os.PathLike[str] | None,
    ) -> None:  # fmt: skip
        from replaydb._store import runs  # which imports DuckDB

        is_one = isinstance(stores, str | os.PathLike | Store)
        if not is_one and (isinstance(stores, bytes | Mapping) or not isinstance(stores, Iterable)):
            raise errors.InvalidType(f"stores must be a path, a glob or a list; got {arguments.brief(stores)}.")
        given: list[Any] = [stores] if is_one else list(stores)  # type: ignore[arg-type]
        if not given:
            raise errors.InvalidInput("There is nothing to connect to. Give at least one store.")
        if (token is not None or tls is not None) and not any(map(_is_address, given)):
            raise errors.InvalidInput(
                f"A served store's address starts with {SCHEME}, and a file needs no token or tls."
            )
        self._timeout, self._spill_limit = timeout, spill_limit
        self._only: Place | None = None
        self._closed = False
        with ExitStack() as opened:
            self._sources: list[Place | runs.Glob] = []
            for each in given:
                if _is_address(each):
                    each = opened.enter_context(opening.open(each, readonly=True, token=token, tls=tls))
                self._sources.append(each._connection if isinstance(each, Store) else runs.source_of(each))
            self._reader = runs.StoreReader(memory_bytes(memory_limit))
            opened.callback(self._reader.close)
            if is_one and not isinstance(self._sources[0], runs.Glob):
                self._only = self._sources[0]
            if len(self._places()) <= _CHECKED_AT_ONCE:
                self.sql("SELECT 1", timeout=max(arguments.seconds("timeout", timeout), SQL_TIMEOUT))
            self._opened = opened.pop_all()

    def _places(self) -> dict[str, Place]:
        from replaydb._store import runs

        self.commit()
        return runs.labelled(self._sources)

    @property
    def _is_union(self) -> bool:
        """Whether it was given a glob or a list, so that its views have the column `_run`."""
        return self._only is None

    @property
    def runs(self) -> list[str]:
        """The names of the stores, as `_run` gives them. A glob is matched anew each time."""
        return list(self._places())

    def run(self, name: str) -> Connection:
        """A connection to just the store of that `name` in `runs`. It lasts as long as this one.

        >>> con = replaydb.connect([db])
        >>> con.run(con.runs[0]).execute("SELECT 1").fetchone()
        (1,)
        """
        if (place := self._places().get(name)) is None:
            raise errors.NotFound(f"There is no run named {name!r}. The connection's `runs` lists them.")
        one = Connection.__new__(Connection)
        vars(one).update(vars(self), _sources=[place], _only=place, _opened=ExitStack())
        return one

    def _is_live(self, name: str) -> bool:
        """Whether a program has the store of that `name` in `runs` open now."""
        place = self.run(name)._only
        return not isinstance(place, Path) or bool(Seat(place).holder()[0])

    def stats(self) -> dict[str, list[Stats]]:
        """For each name in `runs`, the totals of its collections, as `Store.stats` gives them.

        >>> steps = db.buffer("steps")
        >>> [stats.name for totals in replaydb.connect(db).stats().values() for stats in totals]
        ['steps']
        """
        return {name: [stats for stats, _ in contents] for name, contents in self._contents().items()}

    def _contents(self) -> dict[str, Contents]:
        return self._reader.contents(self._places(), arguments.seconds("timeout", self._timeout))

    def sql(
        self, query: str, params: Params = None, *, tables: Mapping[str, Any] | None = None,
        timeout: float | Omitted | None = ..., spill_limit: Size | Omitted | None = ...,
    ) -> pa.Table:  # fmt: skip
        """Run a query and return an Arrow table. `query`, `params`, `tables` and the errors are as in `Store.sql`.

        `timeout` and `spill_limit` are the connection's unless they are given.

        >>> replaydb.connect(db).sql("SELECT count(*) AS n FROM meta.collections").to_pylist()
        [{'n': 0}]
        """
        return self.sql_batches(query, params, tables=tables, timeout=timeout, spill_limit=spill_limit).read_all()

    def sql_batches(
        self, query: str, params: Params = None, *, tables: Mapping[str, Any] | None = None,
        timeout: float | Omitted | None = ..., spill_limit: Size | Omitted | None = ...,
    ) -> pa.RecordBatchReader:  # fmt: skip
        """Like `sql` in `query`, `params`, `tables`, `timeout` and `spill_limit`, for a result larger than memory.

        >>> sum(len(batch) for batch in replaydb.connect(db).sql_batches("FROM range(100000)"))
        100000
        """
        timeout = self._timeout if timeout is ... else timeout
        request = query_of(query, params, tables, timeout, self._spill_limit if spill_limit is ... else spill_limit)
        places = self._places()
        return (
            self._reader.query_all(places, request) if self._only is None else self._reader.query(self._only, request)
        )

    def cursor(self) -> Cursor:
        """A new cursor.

        >>> replaydb.connect(db).cursor().execute("SELECT ? + 1", [1]).fetchall()
        [(2,)]
        """
        self.commit()
        return Cursor(self)

    def execute(self, operation: str, parameters: Params = None) -> Cursor:
        """A new cursor that has run the query `operation` with these `parameters`.

        >>> replaydb.connect(db).execute("SELECT $x", {"x": "a"}).fetchone()
        ('a',)
        """
        return self.cursor().execute(operation, parameters)

    def commit(self) -> None:
        """There is never anything to commit."""
        if self._closed or not self._reader.close.alive:
            raise errors.Closed("The connection is closed.")

    def rollback(self) -> None:
        """There is never anything to roll back."""
        self.commit()

    def close(self) -> None:
        """Remove its temporary files, and disconnect from the addresses that it was given."""
        self._closed = True
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shown = [each.address.location if hasattr(each, "address") else each for each in self._sources]
        return f"<Connection {', '.join(map(str, shown[:3]))}{', ...' * (len(shown) > 3)}>"

    def _repr_html_(self) -> str | None:
        def totals() -> str:
            rows = [{"run": run} | display.summary(stats) for run, each in self.stats().items() for stats in each]
            return html_table(repr(self), rows)

        return display.page(totals)


def _is_address(source: object) -> bool:
    """Or meant for one, in which case `open` says what is wrong."""
    return isinstance(source, str) and (source.startswith(SCHEME) or bool(opening._HOST_AND_PORT.fullmatch(source)))


class Cursor:
    """A query's result, as rows or as Arrow. The query has ended by the time `execute` returns.

    >>> cursor = replaydb.connect(db).execute("FROM range(3) t(n)")
    >>> cursor.fetchone(), cursor.fetch_arrow_table().to_pydict()
    ((0,), {'n': [1, 2]})
    """

    rowcount = -1

    def __init__(self, connection: Connection) -> None:
        self.connection, self.arraysize = connection, 1
        self.description: list[tuple[Any, ...]] | None = None
        self._result: Any = None
        self._batch: Any = None  # its last rows are `_rows`
        self._rows: deque[Row] = deque()
        self._closed = False

    def _check_open(self) -> None:
        self.connection.commit()
        if self._closed:
            raise errors.Closed("The cursor is closed.")

    def _pending(self) -> Any:
        self._check_open()
        if self._result is None:
            raise errors.QueryFailed("There is no result to fetch. Call execute first.")
        return self._result

    def execute(self, operation: str, parameters: Params = None) -> Self:
        """Run the query `operation`. `parameters` is a list for each `?`, or a dict for each `$name`."""
        self._check_open()
        self._result, self.description, self._rows = None, None, deque()
        self._result = self.connection.sql_batches(operation, parameters)
        self.description = [_described(field) for field in self._result.schema]
        return self

    def executemany(self, operation: str, seq_of_parameters: Iterable[Params]) -> None:
        """Run the query `operation` with each of `seq_of_parameters`. The last result stays."""
        for parameters in seq_of_parameters:
            self.execute(operation, parameters)

    def fetchone(self) -> Row | None:
        """The next row, or None."""
        return next(iter(self.fetchmany(1)), None)

    def fetchmany(self, size: int | None = None) -> list[Row]:
        """Up to `size` rows, and by default `arraysize`."""
        result, size = self._pending(), self.arraysize if size is None else size
        rows: list[Row] = []
        while len(rows) < size:
            if self._rows:
                rows += [self._rows.popleft() for _ in range(min(size - len(rows), len(self._rows)))]
            elif (batch := next(result, None)) is None:
                break
            else:
                self._batch, self._rows = batch, deque(zip(*map(_values, batch.columns), strict=True))
        return rows

    def fetchall(self) -> list[Row]:
        """All the rows that are left."""
        return self.fetchmany(2**62)

    def fetch_record_batch(self) -> pa.RecordBatchReader:
        """The rows that are left, as a reader of Arrow record batches."""
        import pyarrow as pa

        result, rows, self._rows = self._pending(), self._rows, deque()
        begun = [self._batch.slice(len(self._batch) - len(rows))] if rows else []
        return pa.RecordBatchReader.from_batches(result.schema, (batch for part in (begun, result) for batch in part))

    def fetch_arrow_table(self) -> pa.Table:
        """The rows that are left, as an Arrow table."""
        return self.fetch_record_batch().read_all()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.fetch_record_batch().__arrow_c_stream__(requested_schema)

    def setinputsizes(self, sizes: object) -> None:
        """`sizes` is ignored, as PEP 249 allows."""

    def setoutputsize(self, size: int, column: int | None = None) -> None:
        """`size` and `column` are ignored, as PEP 249 allows."""

    def close(self) -> None:
        """Let go of the result."""
        self._closed, self._result, self._batch, self._rows = True, None, None, deque()

    def __iter__(self) -> Iterator[Row]:
        return iter(self.fetchone, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _class_of(kind: Any) -> type:
    from pyarrow import types

    if types.is_decimal(kind):
        return Decimal if kind.scale else int  # a sum of integers arrives as a decimal
    classes = {
        "boolean": bool, "integer": int, "floating": float, "string": str, "large_string": str, "binary": bytes,
        "large_binary": bytes, "timestamp": dt.datetime, "date": dt.date, "time": dt.time, "interval": dt.timedelta,
    }  # fmt: skip
    return next((value for name, value in classes.items() if getattr(types, f"is_{name}")(kind)), object)


def _described(field: Any) -> tuple[Any, ...]:
    kind = field.type
    code = _class_of(kind)
    digits = (kind.precision, kind.scale) if code is Decimal else (None, None)
    return field.name, kind if code is object else code, None, None, *digits, True


def _values(column: Any) -> list[Any]:
    values: list[Any] = column.to_pylist()
    if (code := _class_of(column.type)) is int and hasattr(column.type, "scale"):
        return [value if value is None else int(value) for value in values]
    if code is dt.timedelta:  # a month is 30 days, as in DuckDB
        return [v and dt.timedelta(30 * v.months + v.days, microseconds=v.nanoseconds // 1000) for v in values]
    return values
