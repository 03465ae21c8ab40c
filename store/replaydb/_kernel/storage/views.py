"""The view that carries each collection's name in SQL."""

from typing import Any, Literal

from replaydb._core.rows.fields import nest
from replaydb._core.sql_text import distinct_name, literal, quote, view_name
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.storage.columns import Column
from replaydb._kernel.storage.cursor import Cursor
from replaydb._kernel.storage.entry import COMMON_TABLE, Entry
from replaydb._kernel.storage.row_table import GROUP_COLUMN

RECENCY = "_recency"
MARK_COLUMNS: dict[str, Literal["tick", "priority"]] = {RECENCY: "tick", "_priority": "priority"}  # these lag behind

_GROUP = f"coalesce(abs(nullif(r.{GROUP_COLUMN}, 0)), r.id)"  # a row that is in no group is one by itself

_COMMENTS = {
    "_id": "The row's id, as in batch.ids",
    "_seq": "Order of arrival",
    "_time": "When the row arrived, UTC",
    "_bytes": "What the row costs the budget",
    "_priority": "Its priority for prioritized sampling",
}
_LATER_COMMENTS = {
    "r.tick": "Grows each time the row is written or, under LRU, used. The lowest is evicted first",
    _GROUP: "Its group, known by the id of the group's first row",
    "r.code": "Its embedding's packed code",
}


def columns_of(entry: Entry) -> dict[str, str]:
    """The view's columns, each with its expression over the stored row `r`."""
    fields = fields_of(entry, "r")
    code = {"_code": fields.pop("_code")} if entry.vector else {}
    if isinstance(score := fields.get(entry.settings.score or ""), str):
        fields[entry.settings.score or ""] = f"if(isnan({score}::DOUBLE), NULL, {score})"  # NaN would sort as best
    system = {
        "_seq": "r.seq",
        "_time": "make_timestamp(r.time)",
        "_bytes": f"r.variable_bytes + {entry.stored_layout.fixed_bytes}",
        "_priority": "r.priority",
        **code,
    }
    taken, shown = {"_id", *system}, KINDS[entry.kind].shown(entry, fields)
    columns = {"_id": "r.id"} | {distinct_name(name, taken): expression(value) for name, value in shown.items()}
    later = {RECENCY: "r.tick"} | ({"_group": _GROUP} if entry.has_groups else {})
    # A field may have had one of the later names first, and keeps it.
    return columns | system | {distinct_name(name, taken): value for name, value in later.items()}


def group_column(entry: Entry) -> str:
    """The name of the column that tells the view's groups apart."""
    return next((name for name, value in columns_of(entry).items() if value == _GROUP), "_id")


def fields_of(entry: Entry, table: str) -> dict[str, Any]:
    return nest((column.spec.path, _readable(entry, column, table)) for column in entry.stored_columns)


def create(cursor: Cursor, entry: Entry) -> None:
    (kind := KINDS[entry.kind]).create_views(cursor, entry)
    if not kind.has_rows:
        return
    columns, view = columns_of(entry), view_name(entry.sql_name)
    selected = ", ".join(f"{value} AS {quote(name)}" for name, value in columns.items())
    cursor.duck.execute(f"CREATE OR REPLACE VIEW {view} AS SELECT {selected} FROM {kind.view_source(entry)}")
    later = {name: _LATER_COMMENTS[value] for name, value in columns.items() if value in _LATER_COMMENTS}
    for name, comment in (_COMMENTS | kind.comments | later).items():
        cursor.duck.execute(f"COMMENT ON COLUMN {view}.{quote(name)} IS {literal(comment)}")


def _readable(entry: Entry, column: Column, table: str) -> str:
    """A buffer's arrays have the same type in SQL whether or not it shares its table."""
    own = Column(column.spec, column.name, Column.form_for(column.spec, shared=False))
    is_listed = entry.rows_table == COMMON_TABLE and (column.form, own.form) == ("list", "array")
    return column.readable(table) + f"::{own.sql_type}" * (is_listed and column.spec.dtype != "float16")


def drop(cursor: Cursor, entry: Entry) -> None:
    cursor.duck.execute(f"DROP VIEW {view_name(entry.sql_name)}")
    KINDS[entry.kind].drop_views(cursor, entry)


def expression(value: str | dict[str, Any]) -> str:
    if isinstance(value, str):
        return value
    taken: set[str] = set()
    members = (f"{quote(distinct_name(name, taken))} := {expression(inner)}" for name, inner in value.items())
    return f"struct_pack({', '.join(members)})"
