"""Where a search's results keep their fields, and the view `history.NAME` that shows them.

A field's column has the same name as in the searches' shared table. A row's `seq` is the number of its attempt.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import sqlalchemy as sa

from replaydb._core.embedding import CODE
from replaydb._core.niches import niche_paths
from replaydb._core.rows.fields import Path, nest
from replaydb._core.settings import FORM, OWN_FIELDS, VERSION, Settings, objective_fields
from replaydb._core.sql_text import distinct_name, fold, literal, quote
from replaydb._features.searches import parameters
from replaydb._features.searches.columns import ADDED, added_names
from replaydb._features.searches.engine import tables
from replaydb._kernel.query.mentions import Mentions
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.columns import Column
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.row_table import add_columns
from replaydb._kernel.storage.views import expression

TABLE = f"{schema.ROWS_SCHEMA}.history"
RESULTS = f"{schema.CATALOG_SCHEMA}.results"  # the view of the attempts that stand, with the mean as their score

# What the history keeps.
LONGEST_ACTION = {"brief": 2**10, "standard": 2**16, "full": 2**62}  # by the setting `history`
MOST_NUMBERS = 64  # in an array of fixed shape, at the standard level
LONGEST_VALUE = 1024  # the bytes of any other value

_OWN = len(OWN_FIELDS["search"])
_ADDED = {
    "status": "t.status",
    "params": "NULL",
    "repeats": "coalesce(t.repeats, 1)",
    "spread": "t.spread",
    "digest": "lower(hex(t.own_digest))",
    "parents": "regexp_extract_all(lower(hex(coalesce(t.parents, ''::BLOB))), '.{32}')",
    "children": "coalesce(c.children, 0)",
    "lookup_only": "t.source = 'lookup'",
    "worker": "t.worker",
    "program": "t.program",
    "version": "t.version",
    "feasible": "coalesce(t.feasible, true)",
}


def field_columns(entry: Entry) -> list[Column]:
    """Those that hold the user's own fields."""
    return [column for column in entry.stored_columns[_OWN:] if column.spec.path not in (FORM, VERSION, CODE)]


def needed_paths(entry: Entry) -> set[Path]:
    """The fields that every level of history keeps, since results are ranked by them."""
    objectives = (spec.path for spec in objective_fields(entry.settings))
    return {*objectives, *niche_paths(entry.settings.niche or (), entry.specs)}


def view_of(entry: Entry) -> str:
    return f"{schema.HISTORY_SCHEMA}.{quote(entry.sql_name)}"


def named_columns(entry: Entry, mentions: Callable[[str], Mentions], *expressions: str) -> dict[str, str]:
    """Those that the expressions name and the pool's view lacks, each with what it is called in this search."""
    if not any(name in text.lower() for text in expressions for name in ADDED):
        return {}
    words = mentions("SELECT " + ", ".join(f"(\n{text}\n)" for text in expressions)).words
    names = {column: name for column, name in added_names(entry.specs).items() if fold(name) in words}
    return {column: name for column, name in names.items() if column != "version" or not entry.settings.versions}


def pool_source(entry: Entry, mentions: Callable[[str], Mentions], *expressions: str) -> str:
    """The FROM clause that expressions on the pool need, which may also name the columns of the history."""
    view = f"main.{quote(entry.sql_name)}"
    if not (names := named_columns(entry, mentions, *expressions).values()):
        return view
    return f"{view} JOIN (SELECT _id, {', '.join(map(quote, names))} FROM {view_of(entry)}) USING (_id)"


def action_types(cursor: Cursor, collection: int) -> parameters.Type:
    table = tables.action_types.c
    stored = cursor.one(sa.select(table.types).where(table.collection == collection))
    return stored and msgspec.json.decode(stored)


def learn_action_types(cursor: Cursor, collection: int) -> None:
    """From all of the ledger and the pool, for a search that did not learn them as its results came."""
    known = None
    query = f"SELECT action FROM {RESULTS} WHERE collection = {collection} AND action IS NOT NULL"
    for batch in cursor.batches(query, 2048):
        for action in batch.column(0).to_pylist():
            known = parameters.learned(known, action)
    save_action_types(cursor, collection, known)


def save_action_types(cursor: Cursor, collection: int, types: parameters.Type) -> None:
    cursor.execute(f"DELETE FROM {name_of(tables.action_types)} WHERE collection = ?", [collection])
    cursor.execute(sa.insert(tables.action_types).values((collection, msgspec.json.encode(types).decode())))


def create(cursor: Cursor, entry: Entry) -> None:
    """Give the table the entry's columns, and make its view anew."""
    add_columns(cursor, TABLE, field_columns(entry))
    cursor.duck.execute(
        f"""CREATE OR REPLACE VIEW {view_of(entry)} AS SELECT {selected(entry, action_types(cursor, entry.id))}
        FROM {RESULTS} t
        LEFT JOIN {TABLE} h ON h.collection = {entry.id} AND h.seq = t.number
        LEFT JOIN {entry.table_name} p ON p.collection = {entry.id} AND p.part IS NULL AND p.id = t.row_id
        LEFT JOIN {schema.CATALOG_SCHEMA}.children c ON c.collection = {entry.id} AND c.digest = t.own_digest
        WHERE t.collection = {entry.id}"""
    )


def selected(entry: Entry, types: parameters.Type) -> str:
    """The view's columns, from an attempt `t`, its fields in the history `h` and the pool `p`, and its children `c`."""
    _, _, rank, on_policy = (column.name for column in entry.columns[:_OWN])
    own = {
        "_id": "t.row_id",
        "action": "t.action::JSON",
        "action_str": "t.action",
        "score": "t.score",
        "rank": rank_of("t.score", entry.settings) or f"p.{rank}",
        "on_policy": f"coalesce(p.{on_policy}, t.on_policy)",
    }
    system = {
        "_seq": "t.number",
        "_time": "make_timestamp(t.finished)",
        "_bytes": f"p.variable_bytes + {entry.stored_layout.fixed_bytes}",
        "_priority": "p.priority",
    }
    fields = nest((c.spec.path, f"coalesce({c.readable('h')}, {c.readable('p')})") for c in field_columns(entry))
    taken, added = {*own, *system}, _ADDED | {"params": _params(types)}
    named = own | {distinct_name(name, taken): expression(value) for name, value in fields.items()}
    named |= {name: added[column] for column, name in added_names(entry.specs).items()} | system
    return ", ".join(f"{value} AS {quote(name)}" for name, value in named.items())


def rank_of(score: str, settings: Settings) -> str | None:
    if settings.reference is None:
        return None
    reference = f"'{settings.reference!r}'::DOUBLE"
    if settings.goal == "max":
        return f"{score} / {reference}"
    return f"if({score} <= 0, 'inf'::DOUBLE, {reference} / {score})"


def _params(types: parameters.Type) -> str:
    leaves = list(parameters.leaves(types))
    if not leaves[0][0]:
        return _typed("t.action ->> '$'", leaves[0][1])
    texts = f"json_extract_string(t.action, [{', '.join(literal(_pointer(path)) for path, _ in leaves)}])"
    members = nest((path, _typed(f"texts[{n}]", kind)) for n, (path, kind) in enumerate(leaves, 1))
    return f"list_transform([{texts}], lambda texts: {expression(members)})[1]"  # so each action is parsed once


def _pointer(path: Path) -> str:
    return "".join("/" + key.replace("~", "~0").replace("/", "~1") for key in path)


def _typed(text: str, kind: parameters.Type) -> str:
    if isinstance(kind, list):
        return f"json_transform(try_cast(({text}) AS JSON), {literal(msgspec.json.encode(_filled(kind)).decode())})"
    return f"try_cast(({text}) AS {_filled(kind)})"


def _filled(kind: parameters.Type) -> Any:
    """What has only been null so far compares as a number."""
    return [_filled(kind[0])] if isinstance(kind, list) else kind or parameters.INTEGER
