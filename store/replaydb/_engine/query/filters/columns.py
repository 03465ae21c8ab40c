"""The fields that the column names in a condition stand for."""

from collections.abc import Sequence
from typing import Any

from replaydb._core.conditions.operands import Source
from replaydb._core.conditions.simple import Condition, name_key
from replaydb._core.rows.fields import SYSTEM_COLUMNS, Path
from replaydb._core.sql_text import fold
from replaydb._engine.query.mentions import nodes_of
from replaydb._engine.storage.columns import Column
from replaydb._engine.storage.entry import Entry
from replaydb._engine.storage.views import RECENCY

_FIXED_FOR_LIFE = {"_id", "_seq"}
_MOST_NODES = 400
_CLAUSES = ("modifiers", "qualify", "having", "group_expressions", "group_sets", "sample")


def condition_in(tree: Any) -> dict[str, Any] | None:
    """The parsed condition of a filter's query, unless the text made more of it than a condition."""
    if tree["error"] or len(tree["statements"]) != 1:
        return None
    select = tree["statements"][0]["node"]
    if select["type"] != "SELECT_NODE" or any(select.get(clause) for clause in _CLAUSES):
        return None
    condition: dict[str, Any] = select["where_clause"]
    return condition if select["aggregate_handling"] == "STANDARD_HANDLING" else None


def fields_read(condition: dict[str, Any], entry: Entry) -> set[Path] | None:
    """The fields on which a row's answer depends. None if it may depend on anything else, such as other rows."""
    every, read = [column.spec.path for column in entry.stored_columns], set[Path]()
    for node in nodes_of(condition):
        if node.get("class") in ("SUBQUERY", "STAR", "POSITIONAL_REFERENCE", "WINDOW"):
            return None
        if node.get("class") != "COLUMN_REF" or (name := fold(node["column_names"][0])) in _FIXED_FOR_LIFE:
            continue
        if name in ("_time", "_bytes"):
            read.update(every)
            continue
        name = {("episodes", "next_obs"): "obs", ("search", "action"): "action_str"}.get((entry.kind, name), name)
        if not (paths := [path for path in every if fold(path[0]) == name]) or name in (RECENCY, fold(entry.sql_name)):
            return None
        read.update(paths)
    return read


def resolved(condition: dict[str, Any], params: Any, entry: Entry) -> Condition | None:
    """None if it is too large to be simple, or the parameters are not those that it names."""
    nodes = list(nodes_of(condition))
    given = params if isinstance(params, dict) else {str(n): value for n, value in enumerate(params or (), 1)}
    if len(nodes) > _MOST_NODES or given.keys() != {n["identifier"] for n in nodes if n.get("class") == "PARAMETER"}:
        return None
    sources = {
        name_key(node["column_names"]): Source(column.spec, column.form, column.spec.path == (entry.settings.score,))
        for node in nodes
        if node.get("class") == "COLUMN_REF" and (column := _own_column(node["column_names"], entry))
    }
    return Condition(condition, given, sources)


def _own_column(names: Sequence[str], entry: Entry) -> Column | None:
    """The one field of the row itself that this dotted name means, if that is beyond doubt."""
    path = tuple(map(fold, names))
    if path[0] in (*SYSTEM_COLUMNS, RECENCY) or fold(entry.sql_name) in path[:-1]:
        return None
    if (entry.kind, path[0]) in (("episodes", "obs"), ("search", "action")):  # not what the row has under that name
        return None
    if (entry.kind, path[0]) == ("episodes", "next_obs"):
        path = ("obs", *path[1:])
    columns = entry.stored_columns
    for depth in range(1, len(path) + 1):  # of names that differ only in case, the view renames all but one
        columns = tuple(column for column in columns if tuple(map(fold, column.spec.path[:depth])) == path[:depth])
        if len({column.spec.path[:depth] for column in columns}) != 1:
            return None
    return columns[0] if len(columns[0].spec.path) == len(path) else None
