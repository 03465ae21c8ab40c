"""The view that carries each collection's name in SQL."""

from typing import Any, Literal

from replaydb._core.rows.fields import nest
from replaydb._core.sql_text import distinct_name, literal, quote
from replaydb._engine.storage.columns import Column
from replaydb._engine.storage.cursor import Cursor
from replaydb._engine.storage.entry import Entry
from replaydb._engine.storage.row_table import GROUP_COLUMN
from replaydb._engine.storage.views import study

RECENCY = "_recency"
MARK_COLUMNS: dict[str, Literal["tick", "priority"]] = {RECENCY: "tick", "_priority": "priority"}  # these lag behind

_COMMENTS = {
    "_id": "The row's id, as in batch.ids",
    "_seq": "Order of arrival",
    "_time": "When the row arrived, UTC",
    "_bytes": "What the row costs the budget",
    "_priority": "Its priority for prioritized sampling",
}
_RECENCY_COMMENT = "Grows each time the row is written or, under LRU, used. The lowest is evicted first"
_GROUP_COMMENT = "Its group, known by the id of the group's first row"
_CODE_COMMENT = "Its embedding's packed code"
_KIND_COMMENTS = {
    "buffer": {},
    "search": {
        "action": "The action, for JSON operators such as action ->> 'lr'",
        "action_str": "The action as canonical JSON text",
        "score": "The latest score of the action",
        "rank": "The score as a share of the reference; NULL without one",
        "on_policy": "Whether the policy proposed it",
    },
    "episodes": {
        "episode": "The episode's id, as in meta.episodes",
        "step": "Counts the episode's steps from 0",
        "terminated": "The episode reached a terminal state in this step",
        "truncated": "The episode was cut off after this step",
    },
}


def create(cursor: Cursor, entry: Entry) -> None:
    if entry.kind == "study":
        return study.create(cursor, entry.id)
    fields = nest((column.spec.path, _readable(entry, column, "r")) for column in entry.stored_columns)
    if entry.kind == "search":
        fields.pop("action", None)  # the field that holds the actions' forms
    code = {"_code": fields.pop("_code")} if entry.vector else {}
    source = f"{entry.table_name} r WHERE r.collection = {entry.id} AND r.part IS NULL"
    if isinstance(score := fields.get(entry.settings.score or ""), str):
        fields[entry.settings.score or ""] = f"if(isnan({score}::DOUBLE), NULL, {score})"  # NaN would sort as best
    if entry.kind == "search":
        fields = {"action": f"{fields['action_str']}::JSON", **fields}
    elif entry.kind == "episodes":
        fields, source = _steps(entry, fields)
    system = {
        "_seq": "r.seq",
        "_time": "make_timestamp(r.time)",
        "_bytes": f"r.variable_bytes + {entry.stored_layout.fixed_bytes}",
        "_priority": "r.priority",
        **code,
    }
    taken = {"_id", *system}
    selected = [f"{expression(value)} AS {quote(distinct_name(name, taken))}" for name, value in fields.items()]
    selected = ["r.id AS _id", *selected, *(f"{value} AS {name}" for name, value in system.items())]
    recency = distinct_name(RECENCY, taken)  # a field may have had this name first, and keeps it
    selected.append(f"r.tick AS {quote(recency)}")
    grouped = {distinct_name("_group", taken): _GROUP_COMMENT} if entry.has_groups else {}
    selected += [f"r.{GROUP_COLUMN} AS {quote(name)}" for name in grouped]
    view = f"main.{quote(entry.sql_name)}"
    cursor.duck.execute(f"CREATE OR REPLACE VIEW {view} AS SELECT {', '.join(selected)} FROM {source}")
    comments = _COMMENTS | _KIND_COMMENTS[entry.kind] | dict.fromkeys(code, _CODE_COMMENT)
    for name, comment in (comments | grouped | {recency: _RECENCY_COMMENT}).items():
        cursor.duck.execute(f"COMMENT ON COLUMN {view}.{quote(name)} IS {literal(comment)}")


def _readable(entry: Entry, column: Column, table: str) -> str:
    """A buffer's arrays have the same type in SQL whether or not it shares its table."""
    own = Column(column.spec, column.name, Column.form_for(column.spec, shared=False))
    is_listed = entry.kind != "search" and (column.form, own.form) == ("list", "array")
    return column.readable(table) + f"::{own.sql_type}" * (is_listed and column.spec.dtype != "float16")


def drop(cursor: Cursor, entry: Entry) -> None:
    cursor.duck.execute(f"DROP VIEW main.{quote(entry.sql_name)}")


def _steps(entry: Entry, fields: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """A row holds the observation that its step led to, and is a step only if the rows before it are there."""
    episode, step = (column.name for column in entry.columns[:2])

    def row_before(alias: str, distance: int) -> str:
        same = f"{alias}.collection = {entry.id} AND {alias}.{episode} = r.{episode}"
        return f"{entry.table_name} {alias} ON {same} AND {alias}.{step} + {distance} = r.{step}"

    source = f"{entry.table_name} r JOIN {row_before('previous', 1)}"
    if entry.settings.frame_stack > 1:
        source += f" SEMI JOIN {row_before('oldest', entry.settings.frame_stack)}"
    if "obs" in fields:
        before = nest((column.spec.path, _readable(entry, column, "previous")) for column in entry.columns)
        fields = {name: fields[name] for name in list(fields)[:4]} | {"next_obs": fields["obs"]} | fields
        fields["obs"] = before["obs"]
    return fields, source


def expression(value: str | dict[str, Any]) -> str:
    if isinstance(value, str):
        return value
    taken: set[str] = set()
    members = (f"{quote(distinct_name(name, taken))} := {expression(inner)}" for name, inner in value.items())
    return f"struct_pack({', '.join(members)})"
