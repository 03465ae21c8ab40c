"""A SQLAlchemy dialect for DuckDB 2, just wide enough for the catalog and Alembic.

It is registered under a name of our own, so that users' DuckDB dialects are untouched.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import duckdb
import sqlalchemy as sa
from sqlalchemy.dialects import registry
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.sql.compiler import IdentifierPreparer

NAME = "replaydb_duckdb"

_TYPES: dict[str, Any] = {
    "BIGINT": sa.BigInteger,
    "INTEGER": sa.Integer,
    "DOUBLE": sa.Double,
    "VARCHAR": sa.String,
    "BLOB": sa.LargeBinary,
    "BOOLEAN": sa.Boolean,
}


class _Cursor:
    """DuckDB's own cursors are separate connections; this one shares the transaction, and drains each result."""

    rowcount = -1

    def __init__(self, connection: "_Connection") -> None:
        self._connection = connection
        self._rows: list[Any] = []
        self.description: Any = None

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> None:
        result = self._connection.begun().execute(statement, list(parameters))
        self.description = [(name, str(kind), *rest) for name, kind, *rest in result.description or ()] or None
        self._rows = result.fetchall()

    def executemany(self, statement: str, parameter_sets: Sequence[Sequence[Any]]) -> None:
        for parameters in parameter_sets:
            self.execute(statement, parameters)

    def fetchmany(self, size: int = 1) -> list[Any]:
        rows, self._rows = self._rows[:size], self._rows[size:]
        return rows

    def fetchone(self) -> Any:
        return next(iter(self.fetchmany(1)), None)

    def fetchall(self) -> list[Any]:
        return self.fetchmany(len(self._rows))

    def close(self) -> None:
        self._rows = []


class _Connection:
    """Begins a transaction on first use, as the DB-API expects and DuckDB does not."""

    def __init__(self, duck: duckdb.DuckDBPyConnection) -> None:
        self._duck = duck
        self._in_transaction = False

    def begun(self) -> duckdb.DuckDBPyConnection:
        if not self._in_transaction:
            self._duck.begin()
            self._in_transaction = True
        return self._duck

    def cursor(self) -> _Cursor:
        return _Cursor(self)

    def commit(self) -> None:
        if self._in_transaction:
            self._duck.execute("SELECT 1")  # after a swallowed error this raises, where commit() would not
            self._in_transaction = False
            self._duck.commit()

    def rollback(self) -> None:
        if self._in_transaction:
            self._in_transaction = False
            self._duck.rollback()

    def close(self) -> None:
        self.rollback()


class QuoteEverything(IdentifierPreparer):
    """DuckDB reserves many words, and ignores case even inside quotes."""

    def _requires_quotes(self, value: str) -> bool:
        return True


class CatalogDialect(DefaultDialect):
    name = NAME
    driver = "duckdb"
    default_paramstyle = "qmark"
    preparer = QuoteEverything
    supports_statement_cache = True
    supports_native_boolean = True
    supports_multivalues_insert = True
    supports_sane_rowcount = False
    supports_sane_multi_rowcount = False
    postfetch_lastrowid = False

    @classmethod
    def import_dbapi(cls) -> Any:
        return _Driver

    def _get_default_schema_name(self, connection: sa.Connection) -> str:
        return "main"

    def get_schema_names(self, connection: sa.Connection, **kw: Any) -> list[str]:
        return [name for (name,) in _describe(connection, "schema_name", "duckdb_schemas()")]

    def get_table_names(self, connection: sa.Connection, schema: str | None = None, **kw: Any) -> list[str]:
        return [name for (name,) in _describe(connection, "table_name", "duckdb_tables()", schema or "main")]

    def has_table(self, connection: sa.Connection, table_name: str, schema: str | None = None, **kw: Any) -> bool:
        return table_name in self.get_table_names(connection, schema)

    def get_columns(
        self, connection: sa.Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> list[Any]:
        wanted = "column_index, table_name, column_name, data_type, is_nullable, column_default"
        found = sorted(_describe(connection, wanted, "duckdb_columns()", schema or "main"))
        return [
            {"name": name, "type": _TYPES.get(kind, sa.types.NullType)(), "nullable": null, "default": default}
            for _, table, name, kind, null, default in found
            if table == table_name
        ]

    # The store has no keys or indexes to reflect; schema.py says why.

    def get_pk_constraint(self, *args: Any, **kw: Any) -> Any:
        return {"constrained_columns": [], "name": None}

    def get_foreign_keys(self, *args: Any, **kw: Any) -> list[Any]:
        return []

    def get_indexes(self, *args: Any, **kw: Any) -> list[Any]:
        return []


class _Driver:
    paramstyle = "qmark"
    Error = duckdb.Error
    Binary = bytes


def _describe(connection: sa.Connection, columns: str, source: str, schema: str | None = None) -> list[Any]:
    query = f"SELECT {columns} FROM {source} WHERE database_name = current_database()"
    if schema is None:
        return list(connection.exec_driver_sql(query))
    return list(connection.exec_driver_sql(query + " AND schema_name = ?", (schema,)))


registry.register(NAME, __name__, CatalogDialect.__name__)
_COMPILER = CatalogDialect()


def compiled(statement: sa.ClauseElement) -> tuple[str, list[Any]]:
    """A Core statement as SQL and parameters for a plain DuckDB cursor."""
    result: Any = statement.compile(dialect=_COMPILER, compile_kwargs={"render_postcompile": True})
    values = result.params
    return str(result), [values[name] for name in result.positiontup]


@contextmanager
def sqlalchemy_connection(duck: duckdb.DuckDBPyConnection) -> Iterator[sa.Connection]:
    """One transaction on an open DuckDB connection, which stays open."""
    engine = sa.create_engine(f"{NAME}://", creator=lambda: _Connection(duck), poolclass=sa.NullPool)
    with engine.begin() as connection:
        yield connection
