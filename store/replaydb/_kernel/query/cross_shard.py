"""SQL over shards: what a query reads is copied to a temporary file, and the query runs there as on one store."""

import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import duckdb
import pyarrow as pa

from replaydb._core.errors import QueryFailed, StorageFailed
from replaydb._core.shard_limits import DIVIDED
from replaydb._core.sql_text import fold, literal, quote
from replaydb._kernel.protocol import Page, Query
from replaydb._kernel.query.mentions import mentions_of
from replaydb._kernel.query.queries import Queries
from replaydb._kernel.storage import schema, store_file
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.database import Database

# Runs SQL on every shard, or on the first alone, and gives the results as Arrow IPC streams.
Fetch = Callable[[str, bool], Iterator[bytes]]
View = tuple[str, str]

_COLLECTIONS, _FIELDS, _BEST = ((schema.VIEWS_SCHEMA, name) for name in ("collections", "fields", "best_so_far"))
_READS_CATALOG = re.compile(r"\b(show|information_schema|pg_catalog|duckdb_\w+|pragma_table_info)\b", re.IGNORECASE)
_SUMS = {name: f"(sum((settings ->> '{name}')::BIGINT) OVER same)::BIGINT" for name in DIVIDED}

# The views whose rows are not simply those of all the shards together.
_FINISHED = {
    _COLLECTIONS: f"""SELECT * REPLACE (
            {_SUMS["budget"]} AS budget, {_SUMS["capacity"]} AS capacity,
            json_merge_patch(settings, json_merge_patch('{{}}', json_object(
                {", ".join(f"'{name}', {total}" for name, total in _SUMS.items())}))) AS settings)
        FROM meta.collections WINDOW same AS (PARTITION BY collection)
        QUALIFY rowid = min(rowid) OVER same ORDER BY rowid""",
    _BEST: """SELECT b.* REPLACE (row_number() OVER so_far AS evaluation,
            if(c.goal = 'min', min(b.score) FILTER (feasible) OVER so_far, max(b.score) FILTER (feasible) OVER so_far)
                AS best)
        FROM meta.best_so_far b JOIN meta.collections c USING (collection)
        WINDOW so_far AS (PARTITION BY b.collection, b.version ORDER BY b.time, b.rowid)""",
}


def run(query: Query, fetch: Fetch, memory_limit: int) -> Iterator[Page]:
    """The query has run to its end by the time the first page is given."""
    with tempfile.TemporaryDirectory(prefix="replaydb-") as folder:
        path = Path(folder) / "gathered.duckdb"
        try:
            with store_file.attached(path, memory_limit=f"{memory_limit}B", temp_directory=f"{folder}/spill") as duck:
                names = _gather(duck, query.sql, fetch)
        except duckdb.Error as error:
            raise StorageFailed(
                f"Could not gather the shards' rows in {folder}: {error}. Name fewer columns, or set TMPDIR."
            ) from None
        with closing(Database(path, memory_limit, readonly=True, create=False)) as database:
            queries, done = Queries(database, lambda: names), threading.Event()

            def watch() -> None:
                while not done.wait(0.05):
                    queries.stop_overdue()

            threading.Thread(target=watch, daemon=True).start()
            try:
                page = queries.run("", query)
            finally:
                done.set()
    try:
        yield page
        while page.more:
            yield (page := queries.next_page(query.token))
    finally:
        queries.cancel(query.token)


def _gather(duck: duckdb.DuckDBPyConnection, sql: str, fetch: Fetch) -> list[str]:
    """Returns the collections' names in SQL."""
    duck.execute(f"BEGIN; CREATE SCHEMA {schema.VIEWS_SCHEMA}; CREATE SCHEMA {schema.CATALOG_SCHEMA}")
    duck.execute(f"CREATE TABLE {schema.CATALOG_SCHEMA}.alembic_version AS SELECT {literal(schema.REVISION)}")
    mentions = mentions_of(Cursor(duck), sql)
    if not mentions.schemas.isdisjoint([schema.CATALOG_SCHEMA, schema.ROWS_SCHEMA]):
        raise QueryFailed("A shard's private tables cannot be read across shards. Use the views.")
    if schema.HISTORY_SCHEMA in mentions.schemas:
        raise QueryFailed("Shards have no history views. Use search.history() or meta.ledger, or merge the shards.")
    tables, words = mentions.tables, None if mentions.reads_unnamed else mentions.words
    if _BEST[1] in tables:
        tables.add(_COLLECTIONS[1])
    views = _columns(fetch, None if _READS_CATALOG.search(sql) else tables)
    for view, types in views.items():
        if words is not None and fold(view[1]) in tables and view not in _FINISHED:
            types = {name: kind for name, kind in types.items() if fold(name) in words} or dict([min(types.items())])
        name = f"{view[0]}.{quote(view[1])}"
        duck.execute(f"CREATE TABLE {name} ({', '.join(f'{quote(column)} {kind}' for column, kind in types.items())})")
        # Arrival numbers are each shard's own. Across shards, order goes by id.
        selected = ", ".join("_id" if column == "_seq" else quote(column) for column in types)
        for page in fetch(f"SELECT {selected} FROM {name}", view != _FIELDS) if fold(view[1]) in tables else ():
            duck.register("gathered_page", pa.ipc.open_stream(page).read_all().rename_columns(list(types)))
            duck.execute(f"INSERT INTO {store_file.ALIAS}.{name} FROM temp.gathered_page")
    for view, finished in _FINISHED.items():
        if view in views:
            duck.execute(f"CREATE OR REPLACE TABLE {'.'.join(view)} AS {finished}")
    duck.execute(f"COMMIT; CHECKPOINT {store_file.ALIAS}")
    return [name for _, name in views]


def _columns(fetch: Fetch, tables: set[str] | None) -> dict[View, dict[str, str]]:
    """The SQL type of each column of these views, or of all."""
    views: dict[View, dict[str, str]] = defaultdict(dict)
    if tables is not None and not tables:
        return views
    named = "true" if tables is None else " OR ".join(f"lower(table_name) = lower({literal(t)})" for t in tables)
    query = f"""SELECT schema_name, table_name, column_name, data_type FROM duckdb_columns()
        WHERE database_name = '{store_file.ALIAS}' AND schema_name IN ('main', '{schema.VIEWS_SCHEMA}') AND ({named})
        ORDER BY table_oid, column_index"""
    for page in fetch(query, False):
        for row in pa.ipc.open_stream(page).read_all().to_pylist():
            views[row["schema_name"], row["table_name"]][row["column_name"]] = row["data_type"]
    return views
