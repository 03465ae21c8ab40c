"""What users' SQL may be: one SELECT that reads tables and nothing else.

A read-only transaction with external access off still lets a statement checkpoint, or read the store's own
file, and opening that file a second time would drop its lock.
"""

import re
from collections.abc import Callable

import duckdb

from replaydb._core.errors import QueryFailed
from replaydb._kernel.query.mentions import MAX_QUERY_BYTES, nodes_of, parse_tree, without_explain
from replaydb._kernel.storage import schema, store_file
from replaydb._kernel.storage.cursor import Cursor

_TABLE_FUNCTIONS = frozenset(
    "range generate_series unnest repeat repeat_row json_each json_tree summary duckdb_columns duckdb_tables "
    "duckdb_views duckdb_schemas duckdb_functions duckdb_keywords duckdb_types duckdb_constraints duckdb_memory "
    "duckdb_settings pragma_table_info pragma_database_size pragma_version".split()
)
_BARRED_FUNCTIONS = frozenset(["json_serialize_plan", "nextval", "setval", "write_log"])
_QUALIFIERS = frozenset(
    f"{store_file.ALIAS} {schema.CATALOG_SCHEMA} {schema.ROWS_SCHEMA} {schema.VIEWS_SCHEMA} "
    f"{schema.HISTORY_SCHEMA} main temp system information_schema pg_catalog".split()
)


def check(cursor: Cursor, sql: str, file_name: str, is_view: Callable[[str], bool]) -> None:
    if len(sql) > MAX_QUERY_BYTES or "\0" in sql:
        raise QueryFailed(f"A query has at most {MAX_QUERY_BYTES:,} characters and no NUL. Pass data as params.")
    statements = cursor.duck.extract_statements(without_explain(sql))
    if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
        raise QueryFailed(
            "SQL here is read-only: give exactly one SELECT (or FROM, DESCRIBE, SUMMARIZE, SHOW or EXPLAIN; "
            "a PIVOT needs its IN list). Change data through the buffer's or the search's own methods."
        )
    try:
        tree = parse_tree(cursor, sql)
    except RecursionError:
        raise QueryFailed("The query nests too deeply. Split it with WITH.") from None
    if tree["error"]:
        raise QueryFailed(f"The query is not a plain SELECT: {tree.get('error_message')}")
    for node in nodes_of(tree):
        if node.get("type") == "TABLE_FUNCTION":
            if (name := node["function"].get("function_name", "")).lower() not in _TABLE_FUNCTIONS:
                raise _barred(f"the table function {name}")
        elif node.get("type") in ("BASE_TABLE", "SHOW_REF"):
            _check_table(node.get("qualified_name", {}).get("path") or [""], file_name, is_view)
        elif str(node.get("function_name")).lower() in _BARRED_FUNCTIONS:
            raise _barred(f"the function {node['function_name']}")


def _check_table(path: list[str], file_name: str, is_view: Callable[[str], bool]) -> None:
    """DuckDB takes the name of a missing table for the name of a file."""
    *qualifiers, name = path
    if qualifiers and (".".join(path) == file_name or not {q.lower() for q in qualifiers if q} <= _QUALIFIERS):
        raise _barred(f"{'.'.join(path)}, which is in no schema of the store (quote a name that has dots)")
    if re.search(r"[./\\]", name) and not is_view(name):
        raise _barred(f"{name!r}, which is no table of the store")


def _barred(what: str) -> QueryFailed:
    return QueryFailed(f"SQL here cannot use {what}. To join outside data, load it and pass it as tables=.")
