"""The SQLAlchemy dialect of `replaydb://` URLs, which SQLAlchemy finds through the package's entry point.

replaydb:///run.duckdb, replaydb:///runs/*.duckdb, replaydb:///a.duckdb?store=b.duckdb and replaydb://host:7683 are
what `replaydb.connect` takes. Its options follow the `?`.
"""

import re
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.engine import reflection
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.sql.compiler import GenericTypeCompiler, SQLCompiler

from replaydb import dbapi
from replaydb._core.errors import InvalidInput
from replaydb._core.sql_text import fold
from replaydb._kernel.analysis.needs import SCHEMAS
from replaydb._kernel.storage.dialect import QuoteEverything
from replaydb._transport.endpoint import DEFAULT_PORT, Endpoint

_TYPES: dict[str, Any] = {
    "BOOLEAN": sa.Boolean, "TINYINT": sa.SmallInteger, "UTINYINT": sa.SmallInteger, "SMALLINT": sa.SmallInteger,
    "USMALLINT": sa.Integer, "INTEGER": sa.Integer, "UINTEGER": sa.BigInteger, "BIGINT": sa.BigInteger,
    "UBIGINT": sa.BigInteger, "HUGEINT": sa.BigInteger, "FLOAT": sa.Float, "DOUBLE": sa.Double, "VARCHAR": sa.String,
    "BLOB": sa.LargeBinary, "JSON": sa.JSON, "TIMESTAMP": sa.DateTime, "DATE": sa.Date,
}  # fmt: skip
_OPTIONS: dict[str, Any] = {
    "timeout": lambda text: None if text.lower() == "none" else float(text),
    "memory_limit": str,
    "spill_limit": str,
    "token_file": Path,  # never the token itself, since tools print and store URLs
    "tls": lambda text: {"true": True, "false": False}.get(text.lower(), text),
}
_VIEWS = "FROM duckdb_views() WHERE database_name = 'store' AND NOT internal"


class Nested(sa.types.UserDefinedType[Any]):
    """A list or a struct, whose values arrive as lists and dicts."""

    cache_ok = True

    def __init__(self, sql: str) -> None:
        self.sql = sql

    def get_col_spec(self, **_: Any) -> str:
        return self.sql

    @property
    def python_type(self) -> type:
        return list if self.sql.endswith("]") else dict


class _Compiler(SQLCompiler):
    def limit_clause(self, select: Any, **kw: Any) -> str:
        """As literals, so that each store is asked for no more than that."""
        clauses = {"LIMIT": select._limit_clause, "OFFSET": select._offset_clause}
        kw["literal_execute"] = True
        return "".join(f" {word} {self.process(value, **kw)}" for word, value in clauses.items() if value is not None)


class _TypeCompiler(GenericTypeCompiler):
    def visit_datetime(self, type_: Any, **kw: Any) -> str:
        return "TIMESTAMP"

    def visit_JSON(self, type_: Any, **kw: Any) -> str:
        return "JSON"


class Dialect(DefaultDialect):
    name, driver = "replaydb", "replaydb"
    preparer, statement_compiler, type_compiler_cls = QuoteEverything, _Compiler, _TypeCompiler
    supports_statement_cache = supports_native_boolean = supports_native_decimal = supports_comments = True
    returns_native_bytes = True
    div_is_floordiv = False
    _json_serializer = _json_deserializer = None

    @classmethod
    def import_dbapi(cls) -> Any:
        return dbapi

    def create_connect_args(self, url: sa.URL) -> Any:
        query = dict(url.normalized_query)
        stores = [*filter(None, [url.database]), *query.pop("store", ())]
        is_union = "store" in url.query
        if url.username or url.password or (url.host and url.database) or not (url.host or stores):
            raise InvalidInput(
                "The URL of a file has three slashes, as in replaydb:///run.duckdb, and four if its path is absolute. "
                "That of a server is replaydb://HOST:PORT?token_file=PATH."
            )
        if url.host:
            stores.insert(0, str(Endpoint(url.host, url.port or DEFAULT_PORT)))
        if unknown := sorted(query.keys() - _OPTIONS.keys()):
            raise InvalidInput(f"The URL has no option {unknown[0]!r}. It takes store, {', '.join(_OPTIONS)}.")
        try:
            options = {name.removesuffix("_file"): _OPTIONS[name](values[-1]) for name, values in query.items()}
        except ValueError:
            raise InvalidInput("The URL's timeout must be a number of seconds, or none.") from None
        return [stores if is_union else stores[0]], options

    def _get_default_schema_name(self, connection: sa.Connection) -> str:
        return SCHEMAS[0]

    def get_schema_names(self, connection: sa.Connection, **kw: Any) -> list[str]:
        return list(SCHEMAS)

    def get_table_names(self, connection: sa.Connection, schema: str | None = None, **kw: Any) -> list[str]:
        return []  # the tables are private

    @reflection.cache
    def _views(self, connection: sa.Connection, **kw: Any) -> dict[tuple[str, str], Any]:
        """Each with its name, its comment and its columns, from one look at the stores."""
        listed = connection.exec_driver_sql(
            f"""SELECT v.schema_name, view_name, v.comment,
                list([column_name, data_type, c.comment] ORDER BY column_index)
            FROM ({_VIEWS} AND schema_name IN {SCHEMAS}) v JOIN duckdb_columns() c ON table_oid = view_oid
            GROUP BY ALL ORDER BY view_name"""
        )
        return {(schema, fold(name)): (name, *rest) for schema, name, *rest in listed}

    def _view(self, connection: sa.Connection, name: str, schema: str | None, kw: dict[str, Any]) -> Any:
        views = self._views(connection, info_cache=kw.get("info_cache"))
        if (view := views.get((fold(schema or SCHEMAS[0]), fold(name)))) is None:
            raise sa.exc.NoSuchTableError(f"{schema}.{name}" if schema else name)
        return view

    def get_view_names(self, connection: sa.Connection, schema: str | None = None, **kw: Any) -> list[str]:
        views = self._views(connection, info_cache=kw.get("info_cache"))
        return [view[0] for (within, _), view in views.items() if within == fold(schema or SCHEMAS[0])]

    def has_table(self, connection: sa.Connection, table_name: str, schema: str | None = None, **kw: Any) -> bool:
        if re.match(r"\s*(select|with)\s.*\sfrom\s", table_name, re.IGNORECASE | re.DOTALL):
            return False  # pandas asks this of every query, and it would cost a look at every store
        return fold(table_name) in map(fold, self.get_view_names(connection, schema, **kw))

    def get_columns(
        self, connection: sa.Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> list[Any]:
        return [
            {"name": name, "type": _TYPES[kind]() if kind in _TYPES else Nested(kind), "comment": comment}
            | {"nullable": True, "default": None}
            for name, kind, comment in self._view(connection, table_name, schema, kw)[2]
        ]

    def get_table_comment(
        self, connection: sa.Connection, table_name: str, schema: str | None = None, **kw: Any
    ) -> Any:
        return {"text": self._view(connection, table_name, schema, kw)[1]}

    def get_pk_constraint(self, *args: Any, **kw: Any) -> Any:
        return {"constrained_columns": [], "name": None}

    def _none(self, *args: Any, **kw: Any) -> list[Any]:
        return []

    get_foreign_keys = get_indexes = get_unique_constraints = get_check_constraints = _none
    get_temp_table_names = get_temp_view_names = get_materialized_view_names = _none
