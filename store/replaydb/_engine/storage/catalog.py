"""The collections in the file, their settings and fields, and the DDL that changes them."""

from collections import defaultdict
from dataclasses import replace

import msgspec
import sqlalchemy as sa

from replaydb._core.rows.fields import Spec
from replaydb._core.settings import Kind, Settings
from replaydb._core.sql_text import distinct_name, fold
from replaydb._engine.storage import schema, views
from replaydb._engine.storage.columns import Column
from replaydb._engine.storage.cursor import Cursor, name_of
from replaydb._engine.storage.entry import SEARCHES_TABLE, Entry
from replaydb._engine.storage.row_table import SYSTEM_COLUMNS_DDL
from replaydb._errors import InvalidInput

_MOST_COLUMN_VERSIONS = 50_000  # at about 500 bytes each
_NOT_PER_COLLECTION = (schema.collections, schema.counters, schema.receipts, schema.state)


def load(cursor: Cursor) -> dict[str, Entry]:
    fields = defaultdict(list)
    for collection, _, path, dtype, shape, compress, widens, column in cursor.all(
        sa.select(schema.fields).order_by(schema.fields.c.position)
    ):
        spec = Spec(tuple(msgspec.json.decode(path)), dtype, tuple(msgspec.json.decode(shape)), compress, widens)
        fields[collection].append((spec, column))
    entries = {}
    for number, name, kind, sql_name, table, settings in cursor.all(
        sa.select(schema.collections).order_by(schema.collections.c.id)
    ):
        shared = table == SEARCHES_TABLE
        columns = tuple(Column(spec, column, Column.form_for(spec, shared)) for spec, column in fields[number])
        stored = msgspec.json.decode(settings, type=Settings)
        entries[name] = Entry(number, name, kind, sql_name, table, stored, columns)
    return entries


def create(cursor: Cursor, entries: dict[str, Entry], name: str, kind: Kind, settings: Settings) -> Entry:
    """An entry with its table and no fields. `save` completes it."""
    number = max((entry.id for entry in entries.values()), default=0) + 1
    if kind == "study":  # workers know a study by its id, and must not take a later one for it
        number = max(number, _dropped_study(cursor) + 1)
    sql_name = distinct_name(name or kind, {fold(entry.sql_name) for entry in entries.values()})
    # A study's trials have tables of their own, so it is given the shared table and leaves nothing in it.
    table = SEARCHES_TABLE if kind in ("search", "study") else f"rows_{number}"
    entry = Entry(number, name, kind, sql_name, table, settings)
    cursor.execute(f"CREATE TABLE IF NOT EXISTS {entry.table_name} ({SYSTEM_COLUMNS_DDL})")
    return entry


def _dropped_study(cursor: Cursor) -> int:
    return cursor.one(sa.select(schema.counters.c.value).where(schema.counters.c.name == schema.DROPPED_STUDY)) or 0


def save(cursor: Cursor, old: Entry, settings: Settings, specs: tuple[Spec, ...]) -> Entry:
    """Store these settings and fields. `specs` starts with the old fields, of which some may have widened."""
    kept = {(column.spec.path, column.spec.dtype): column for column in old.columns}
    taken, columns = {column.name for column in old.columns}, []
    for spec in specs:
        same = kept.get((spec.path, spec.dtype))
        columns.append(column := Column(spec, same.name, same.form) if same else Column.free(spec, old.shared, taken))
        taken.add(column.name)
    entry = replace(old, settings=settings, columns=tuple(columns))
    had, stored = {column.name for column in old.stored_columns}, entry.stored_columns
    _add_columns(cursor, entry, [column for column in stored if column.name not in had])
    for before, after in zip(old.columns, columns, strict=False):
        if before.name != after.name and after in stored:
            _widen(cursor, entry, before, after)
    if settings.reference != old.settings.reference:
        _rerank(cursor, entry)
    _write_entry(cursor, entry)
    views.create(cursor, entry)
    return entry


def _add_columns(cursor: Cursor, entry: Entry, wanted: list[Column]) -> None:
    """Each ALTER keeps a version of all the table's columns until the commit, so for many the table is copied."""
    if not wanted:
        return
    table = entry.table_name
    present = set(cursor.duck.sql(f"FROM {table}").columns)  # another search may have added some
    new = [column for column in wanted if column.name not in present]
    if len(new) * (len(present) + len(new)) <= _MOST_COLUMN_VERSIONS:
        for column in new:
            cursor.execute(f"ALTER TABLE {table} ADD COLUMN {column.name} {column.sql_type}")
        return
    blanks = ", ".join(f"NULL::{column.sql_type} AS {column.name}" for column in new)
    cursor.duck.execute(f"CREATE OR REPLACE TABLE {table} AS SELECT *, {blanks} FROM {table}")


def _write_entry(cursor: Cursor, entry: Entry) -> None:
    cursor.execute(sa.delete(schema.collections).where(schema.collections.c.id == entry.id))
    cursor.execute(sa.delete(schema.fields).where(schema.fields.c.collection == entry.id))
    row = (entry.id, entry.name, entry.kind, entry.sql_name, entry.rows_table, _json(entry.settings))
    cursor.execute(sa.insert(schema.collections).values(row))
    fields = [
        (entry.id, position, _json(spec.path), spec.dtype, _json(spec.shape), spec.compress, spec.widens, column.name)
        for position, (spec, column) in enumerate(zip(entry.specs, entry.columns, strict=True))
    ]
    if fields:
        columns = map(list, zip(*fields, strict=True))
        cursor.insert(name_of(schema.fields), dict(zip(schema.fields.columns.keys(), columns, strict=True)))


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _widen(cursor: Cursor, entry: Entry, before: Column, after: Column) -> None:
    scope = f"collection = {entry.id}"
    values = before.name if before.form == "scalar" else f"unnest({before.name})"
    inexact = cursor.one(
        f"SELECT v FROM (SELECT {values} AS v FROM {entry.table_name} WHERE {scope}) "
        "WHERE v::DOUBLE::HUGEINT != v LIMIT 1"
    )
    if inexact is not None:
        raise InvalidInput(
            f"Field {before.spec.name!r} is int64 and holds {inexact}, which float64 would round, so it cannot "
            "widen to take a float. Give an integer, or use another field."
        )
    cursor.execute(f"UPDATE {entry.table_name} SET {after.name} = {before.name}, {before.name} = NULL WHERE {scope}")


def _rerank(cursor: Cursor, entry: Entry) -> None:
    score, rank = (next(c.name for c in entry.columns if c.spec.path == (name,)) for name in ("score", "rank"))
    ratio = f"{score} / $1" if entry.settings.goal == "max" else f"if({score} <= 0, 'inf'::DOUBLE, $1 / {score})"
    cursor.execute(
        f"UPDATE {entry.table_name} SET {rank} = if($1::DOUBLE IS NULL OR isnan({score}), NULL, {ratio}) "
        f"WHERE collection = {entry.id}",
        [entry.settings.reference],
    )


def clear(cursor: Cursor, entry: Entry) -> None:
    """Delete the rows. The records of what happened (ledger, episodes, evictions) stay."""
    cursor.execute(f"DELETE FROM {entry.table_name} WHERE collection = {entry.id}")
    for table in (schema.usage, schema.codes):
        cursor.execute(sa.delete(table).where(table.c.collection == entry.id))


def drop(cursor: Cursor, entry: Entry) -> None:
    views.drop(cursor, entry)
    if entry.kind == "study" and entry.id > _dropped_study(cursor):
        cursor.execute(sa.delete(schema.counters).where(schema.counters.c.name == schema.DROPPED_STUDY))
        cursor.execute(sa.insert(schema.counters).values((schema.DROPPED_STUDY, entry.id)))
    if entry.shared:
        clear(cursor, entry)
    else:
        cursor.execute(f"DROP TABLE {entry.table_name}")
    for table in schema.metadata.tables.values():
        if table not in _NOT_PER_COLLECTION:
            cursor.execute(sa.delete(table).where(table.c.collection == entry.id))
    cursor.execute(sa.delete(schema.collections).where(schema.collections.c.id == entry.id))
