"""Alembic's entry point.

`replaydb.open` hands over its connection. From the checkout, `alembic -x path=FILE ...` names the file,
which is dev.duckdb by default.
"""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import context

from replaydb._core import features
from replaydb._kernel.storage import dialect, migrate, schema, store_file  # noqa: F401  (migrate registers the impl)

features.load("engine")  # their tables are in the catalog too


def _in_catalog(name: str | None, kind: str, parents: Any) -> bool:
    return kind != "schema" or name == schema.CATALOG_SCHEMA


def _run(connection: sa.Connection) -> None:
    connection.exec_driver_sql(f"CREATE SCHEMA IF NOT EXISTS {schema.CATALOG_SCHEMA}")  # holds the version
    context.configure(
        connection=connection,
        target_metadata=schema.metadata,
        version_table_schema=schema.CATALOG_SCHEMA,
        version_table_pk=False,
        include_schemas=True,
        include_name=_in_catalog,
    )
    context.run_migrations()


if "connection" in context.config.attributes:
    _run(context.config.attributes["connection"])
else:
    path = Path(context.get_x_argument(as_dictionary=True).get("path", "dev.duckdb"))
    with store_file.attached(path.resolve()) as duck, dialect.sqlalchemy_connection(duck) as own_connection:
        _run(own_connection)
    with store_file.attached(path.resolve()) as duck:
        duck.execute(f"CHECKPOINT {store_file.ALIAS}")
