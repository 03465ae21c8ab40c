"""A DuckDB cursor with the few ways in which the engine uses one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from replaydb._core.sql_text import quote
from replaydb._kernel.storage import dialect, schema, store_file

Statement = str | sa.ClauseElement

# Up to here, Python's own values cost less than registering an Arrow table.
_FEW_VALUES = 2048
_FEW_BYTES = 8192


def name_of(table: sa.Table) -> str:
    return f"{table.schema}.{quote(table.name)}"


class _Loan:
    """DuckDB keeps a registered object until its transaction ends, so it gets this, which can be emptied."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        return self.table.__arrow_c_stream__(requested_schema)


class Cursor:
    def __init__(self, root: duckdb.DuckDBPyConnection) -> None:
        self.duck = root.cursor()
        self.duck.execute(f"USE {store_file.ALIAS}")
        # Making one costs as much as using it. It keeps its columns' types, but so do their names.
        self.appenders: dict[str, Any] = {}
        self._parsed: dict[str, Any] = {}

    def execute(self, statement: Statement, params: Sequence[Any] = ()) -> duckdb.DuckDBPyConnection:
        if not isinstance(statement, str):
            statement, params = dialect.compiled(statement)
        return self.duck.execute(self._parse(statement), params)

    def _parse(self, statement: str) -> Any:
        if statement not in self._parsed:  # parsing is a third of a small statement's cost
            if len(self._parsed) > 512:
                self._parsed.clear()
                self.appenders.clear()
            (self._parsed[statement],) = self.duck.extract_statements(statement)
        return self._parsed[statement]

    def all(self, statement: Statement, params: Sequence[Any] = ()) -> list[tuple[Any, ...]]:
        return self.execute(statement, params).fetchall()

    def one(self, statement: Statement, params: Sequence[Any] = ()) -> Any:
        """The first value of the first row, or None."""
        rows = self.all(statement, params)
        return rows[0][0] if rows else None

    def roll_back(self) -> None:
        with suppress(duckdb.Error):  # a failed COMMIT has rolled back already
            self.duck.rollback()

    def batches(self, query: str, rows: int = 2**16) -> Iterator[Any]:
        reader = self.duck.sql(query).to_arrow_reader(rows)
        try:
            yield from reader
        except (OSError, pa.ArrowException) as error:
            raise driver_error(error) from error

    @contextmanager
    def given(self, **columns: Any) -> Iterator[None]:
        """Make these columns the table `given` for the statements inside."""
        self.duck.register(_GIVEN, loan := _Loan(pa.table(columns)))
        try:
            yield
        except BaseException:
            with suppress(duckdb.Error):  # in a failed transaction; the next use replaces it
                self.duck.unregister(_GIVEN)
            raise
        finally:
            loan.table = None
        self.duck.unregister(_GIVEN)  # if an error here were swallowed, the transaction would silently roll back

    def insert(self, table: str, columns: Mapping[str, Any]) -> None:
        """Insert columns of equal length: lists, numpy arrays or Arrow arrays."""
        count = len(next(iter(columns.values())))
        into = f"INSERT INTO {table} ({', '.join(map(quote, columns))})"
        bulk = sum(getattr(column, "nbytes", 0) for column in columns.values())
        if count * len(columns) > _FEW_VALUES or bulk > _FEW_BYTES:
            with self.given(**columns):
                self.execute(f"{into} FROM {GIVEN}")
        elif count:
            self._insert_few(into, table, list(columns), list(zip(*map(_listed, columns.values()), strict=True)))

    def _insert_few(self, into: str, table: str, names: list[str], rows: list[tuple[Any, ...]]) -> None:
        if len(rows) == 1:
            self.duck.execute(self._parse(f"{into} VALUES ({', '.join('?' * len(names))})"), rows[0])
            return
        if (appender := self.appenders.get(into)) is None:
            appender = self.appenders[into] = self.duck.appender(table, columns=names)
        try:
            appender.append_rows(rows)
            appender.flush()
        finally:
            appender.clear()

    def delete(self, table: str, column: str, keys: Sequence[Any] | Any, scope: str = "true") -> None:
        with self.among(column, keys) as (condition, params):
            self.execute(f"DELETE FROM {table} WHERE {scope} AND {condition}", params)

    @contextmanager
    def among(self, column: str, keys: Any) -> Iterator[tuple[str, list[Any]]]:
        """A condition that the column is one of these keys. A numpy array must be sorted and distinct."""
        if isinstance(keys, np.ndarray):
            # The bounds let DuckDB skip whole row groups.
            span = f"{column} BETWEEN {keys[0]} AND {keys[-1]}"
            if keys[-1] - keys[0] + 1 == len(keys):
                yield span, []
            elif len(keys) <= 32:
                yield f"{span} AND {column} IN ({', '.join(map(str, keys))})", []
            else:
                with self.given(key=keys):
                    yield f"{span} AND {column} IN (FROM {GIVEN})", []
        elif len(keys) <= 32:
            yield f"{column} IN ({', '.join('?' * len(keys))})", list(keys)
        else:
            with self.given(key=list(keys)):
                yield f"{column} IN (FROM {GIVEN})", []


_GIVEN = f"{schema.CATALOG_SCHEMA}_given"
GIVEN = f"temp.main.{_GIVEN}"


def driver_error(error: Exception) -> duckdb.Error:
    """Arrow reports DuckDB's errors in mid-stream as its own, keeping only the text."""
    text = str(error)
    if "Out of Memory" in text:
        return duckdb.OutOfMemoryException(text)
    return duckdb.FatalException(text) if "FATAL" in text else duckdb.Error(text)


def _listed(column: Any) -> Any:
    if isinstance(column, np.ndarray):
        return column.tolist()
    return column.to_pylist() if isinstance(column, pa.Array) else column
