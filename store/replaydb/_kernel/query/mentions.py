"""What a query may read, and whether its answer can change by itself, according to DuckDB's parse tree."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TypeVar

from replaydb._core.sql_text import fold
from replaydb._kernel.storage.cursor import Cursor

T = TypeVar("T")

MAX_QUERY_BYTES = 2**20

_SHORT_QUERY = 1024
_EXPLAIN = re.compile(r"\s*explain\s+(analy[sz]e\s+)?", re.IGNORECASE)
_READS_UNNAMED_COLUMNS = ("STAR", "POSITIONAL_REFERENCE", "PIVOT", "NATURAL", "SHOW_REF")
_CLOCKS = frozenset(["current_timestamp", "current_date", "current_time", "localtime", "localtimestamp"])  # no brackets


@dataclass
class Mentions:
    """All names are folded to one case. It errs towards saying that a query reads more than it does."""

    tables: set[str] = field(default_factory=set)
    schemas: set[str] = field(default_factory=set)
    words: set[str] = field(default_factory=set)  # they include every column that is read by name
    reads_unnamed: bool = False  # as with *, COLUMNS(...) or a table's name that stands for its whole row
    functions: set[str] = field(default_factory=set)
    varies: bool = False  # through a clock, a sample or a table function; see also `is_repeatable`

    def names(self, *tables: str) -> bool:
        return not self.tables.isdisjoint(tables)

    def may_read(self, column: str) -> bool:
        """A column whose name was taken has a suffix."""
        return self.reads_unnamed or any(word.startswith(column) for word in self.words)

    def is_repeatable(self, cursor: Cursor) -> bool:
        """Whether the same rows always give the same answer."""
        if self.varies or not self.functions:
            return not self.varies
        described = cursor.all(
            "SELECT stability, macro_definition FROM duckdb_functions() WHERE function_name IN ?",
            [sorted(self.functions)],
        )
        return all(
            mentions_of(cursor, f"SELECT {macro}").without(self.functions).is_repeatable(cursor)
            if macro
            else stability in (None, "CONSISTENT")
            for stability, macro in described
        )

    def without(self, functions: set[str]) -> "Mentions":
        return Mentions(functions=self.functions - functions, varies=self.varies)


def remembering(work: Callable[[str], T]) -> Callable[[str], T]:
    """Keep its answers for the latest queries. A parse tree is 200 times its text, so few long ones are kept."""
    short, long = functools.lru_cache(128)(work), functools.lru_cache(2)(work)
    return lambda sql: short(sql) if len(sql) <= _SHORT_QUERY else long(sql)


def without_explain(sql: str) -> str:
    return sql[explain.end() :] if (explain := _EXPLAIN.match(sql)) else sql


def parse_tree(cursor: Cursor, sql: str) -> Any:
    """It raises RecursionError if the query nests too deeply."""
    return json.loads(cursor.one("SELECT json_serialize_sql(?::VARCHAR)", [without_explain(sql)]))


def nodes_of(tree: Any) -> Iterator[dict[str, Any]]:
    pending = [tree]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield node
            pending.extend(node.values())
        elif isinstance(node, list):
            pending.extend(node)


def mentions_of(cursor: Cursor, sql: str) -> Mentions:
    """A query that does not parse mentions nothing, and the guard says what is wrong with it."""
    found, aliases, referenced = Mentions(), set[str](), set[str]()
    try:
        tree = parse_tree(cursor, sql) if len(sql) <= MAX_QUERY_BYTES and "\0" not in sql else None
    except RecursionError:
        return found
    for node in nodes_of(tree):
        values = chain.from_iterable(value if isinstance(value, list) else [value] for value in node.values())
        texts = {value for value in values if isinstance(value, str)}
        found.words.update(map(fold, texts))
        found.reads_unnamed |= bool(node.get("column_name_alias") or texts.intersection(_READS_UNNAMED_COLUMNS))
        found.varies |= bool(node.get("sample")) or node.get("type") == "TABLE_FUNCTION"
        if node.get("type") in ("BASE_TABLE", "SHOW_REF"):
            *qualifiers, table = map(fold, node.get("qualified_name", {}).get("path") or [""])
            found.schemas.update(qualifiers)
            found.tables.add(table)
            aliases.add(fold(node.get("alias") or table))
        elif node.get("type") == "COLUMN_REF":
            referenced.add(fold(node["column_names"][-1]))
        elif node.get("type") == "FUNCTION" and not node.get("is_operator"):
            found.functions.add(fold(node["function_name"]))
    found.reads_unnamed |= not aliases.isdisjoint(referenced)
    found.varies |= not _CLOCKS.isdisjoint(referenced)
    return found
