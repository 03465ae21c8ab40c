"""What a query needs of each view, so that no more than that is fetched from a store.

All of it may err towards more. The query itself runs afterwards, unchanged, on what was fetched.
"""

import copy
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from replaydb._core.sql_text import fold
from replaydb._kernel.query.mentions import mentions_of, nodes_of, parse_tree
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.cursor import Cursor

SCHEMAS = ("main", schema.HISTORY_SCHEMA, schema.VIEWS_SCHEMA)

_READS_CATALOG = re.compile(r"information_schema|pg_\w+|sqlite_\w+|duckdb_\w+|pragma_table_info")
_SHOWS = ("show_special", "show_from")
_PLAIN = frozenset("COLUMN_REF CONSTANT PARAMETER COMPARISON CONJUNCTION OPERATOR BETWEEN CAST CASE TYPE".split())
_REPEATABLE = frozenset(
    "abs contains ends_with isfinite isinf isnan json_extract json_extract_string len length list_contains list_value "
    "lower regexp_matches starts_with upper".split()
)

View = tuple[str, str]  # its schema, and its name folded to one case
Node = dict[str, Any]


class Clause(NamedTuple):
    sql: str
    columns: frozenset[str]  # folded


@dataclass
class Use:
    """One place where a query names a view."""

    conditions: list[Clause] = field(default_factory=list)  # every row that matters there meets them all
    limit: Clause | None = None  # with its ORDER BY. It holds only after all the conditions
    shape_only: bool = False


class Narrowing(NamedTuple):
    sql: str = ""  # what follows the FROM clause
    columns: frozenset[str] = frozenset()


class Needs:
    """Of a query that has been parsed with the cursor. Its parameters are renamed to `$p_NAME` in the clauses."""

    def __init__(self, cursor: Cursor, sql: str) -> None:
        self._cursor = cursor
        self.mentions = mentions_of(cursor, sql)
        named = self.mentions.tables | self.mentions.schemas | self.mentions.functions
        self.reads_catalog = any(map(_READS_CATALOG.fullmatch, named)) or not self.mentions.words.isdisjoint(_SHOWS)
        self.uses: dict[View, list[Use]] = defaultdict(list)
        tree = parse_tree(cursor, sql) if self.mentions.tables else None
        self._blank = parse_tree(cursor, "SELECT 0")
        described = {id(n) for node in nodes_of(tree) if node.get("show_type") == "DESCRIBE" for n in nodes_of(node)}
        narrowed = {
            id(table): self._use(node, table)
            for node in nodes_of(tree)
            if node.get("type") == "SELECT_NODE" and not node["sample"]
            for table in _filtered_by_where(node["from_table"])
        }
        for node in nodes_of(tree):
            if node.get("type") == "BASE_TABLE":
                *qualifiers, name = map(fold, node["qualified_name"]["path"])
                use = Use(shape_only=True) if id(node) in described else narrowed.get(id(node), Use())
                for within in [q for q in qualifiers[-1:] if q in SCHEMAS] or ("main", schema.VIEWS_SCHEMA):
                    self.uses[within, name].append(use)

    def reads(self, view: View, column: str) -> bool:
        return self.reads_rows(view) and (self.mentions.reads_unnamed or fold(column) in self.mentions.words)

    def reads_rows(self, view: View) -> bool:
        return not all(use.shape_only for use in self.uses.get(view, ()))

    def narrowing(self, view: View, columns: Collection[str]) -> Narrowing:
        """For a store whose view has these columns. A clause that names any other is left to the query itself."""
        uses = [use for use in self.uses[view] if not use.shape_only]
        usable = [[c for c in use.conditions if c.columns.issubset(columns)] for use in uses]
        clauses, sql = [clause for each in usable for clause in each] * all(usable), ""
        if clauses:
            sql = " WHERE " + " OR ".join(" AND ".join(f"({c.sql})" for c in each) for each in usable)
        limit = uses[0].limit if len(uses) == 1 and usable[0] == uses[0].conditions else None
        if limit and limit.columns.issubset(columns):
            clauses, sql = [*clauses, limit], f"{sql} {limit.sql}"
        return Narrowing(sql, frozenset[str]().union(*(clause.columns for clause in clauses)))

    def _use(self, select: Node, table: Node) -> Use:
        alias, alone = fold(table["alias"] or table["table_name"]), select["from_table"] is table
        conditions = [self._clause("where_clause", each, alias, alone) for each in _conjuncts(select["where_clause"])]
        use = Use([condition for condition in conditions if condition])
        if alone and all(conditions) and _takes_first_rows(select):
            use.limit = self._clause("modifiers", select["modifiers"], alias, alone)
        return use

    def _clause(self, key: str, part: Any, alias: str, alone: bool) -> Clause | None:
        """The part as SQL over the view's own columns, unless it may read anything else or give another answer."""
        part, columns = copy.deepcopy(part), set[str]()
        for node in nodes_of(part):
            kind = node.get("class")
            if kind == "COLUMN_REF":
                names = node["column_names"]
                if len(names) > 1 and fold(names[0]) == alias:
                    del names[0]
                elif not alone:
                    return None
                columns.add(fold(names[0]))
            elif kind == "PARAMETER":
                node["identifier"] = f"p_{node['identifier'].lower()}"
            elif kind == "FUNCTION":
                if not (node["is_operator"] or fold(node["function_name"]) in _REPEATABLE):
                    return None
            elif kind is not None and kind not in _PLAIN:
                return None
        (statement,) = self._blank["statements"]
        tree = self._blank | {"statements": [statement | {"node": statement["node"] | {key: part}}]}
        sql: str = self._cursor.one("SELECT json_deserialize_sql(?::JSON)", [json.dumps(tree)])
        return Clause(sql.removeprefix("SELECT 0 ").removeprefix("WHERE "), frozenset(columns))


def _filtered_by_where(source: Node) -> Iterator[Node]:
    """The tables of a FROM clause whose rows can be tested before it, with the same result."""
    if source["type"] == "BASE_TABLE" and not (source["sample"] or source["column_name_alias"]):
        yield source
    elif source["type"] == "JOIN" and source["ref_type"] in ("REGULAR", "CROSS", "NATURAL") and not source["sample"]:
        if source["join_type"] in ("INNER", "LEFT", "SEMI", "ANTI"):
            yield from _filtered_by_where(source["left"])
        if source["join_type"] == "INNER":
            yield from _filtered_by_where(source["right"])


def _conjuncts(condition: Node | None) -> list[Node]:
    return [] if not condition else condition["children"] if condition["type"] == "CONJUNCTION_AND" else [condition]


def _takes_first_rows(select: Node) -> bool:
    """Whether it only lists columns of the first rows in some order of columns, as a preview or a top ten does."""
    *orders, limit = select["modifiers"] or [{}]
    if limit.get("limit_type") != "ROW_COUNT" or limit["offset"] or (limit["limit"] or {}).get("class") != "CONSTANT":
        return False
    grouped = select["group_sets"] or select["having"] or select["qualify"]
    if grouped or select["aggregate_handling"] != "STANDARD_HANDLING":
        return False
    return all(
        each["type"] == "ORDER_MODIFIER" and all(o["expression"]["class"] == "COLUMN_REF" for o in each["orders"])
        for each in orders
    ) and all(
        each["class"] in ("STAR", "COLUMN_REF")
        and not any(each.get(key) for key in ("alias", "replace_list", "rename_list", "columns"))
        and len(each.get("column_names", ())) < 2  # a member's name may hide a column's in ORDER BY
        for each in select["select_list"]
    )
