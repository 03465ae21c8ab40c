"""The collections in the file, their settings and fields, and the DDL that changes them."""

from collections import defaultdict
from dataclasses import replace

import msgspec
import sqlalchemy as sa

from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._core.settings import KindName, Settings
from replaydb._core.sql_text import distinct_name, fold
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.storage import schema, views
from replaydb._kernel.storage.columns import Column, variable_size
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import COMMON_TABLE, OWN_TABLE_PREFIX, Entry
from replaydb._kernel.storage.row_table import GROUP_COLUMN, SYSTEM_COLUMNS_DDL, add_columns

CLEARED = (schema.usage, schema.codes, schema.pins)  # the records that go with the rows
_OWN_TABLES = 32  # and three times as many for collections with a large limit
_LARGE_BUDGET, _LARGE_CAPACITY = 50 * 10**6, 100_000


def load(cursor: Cursor, only: int | None = None) -> dict[str, Entry]:
    """Every entry by name, or just the one whose id is `only`."""
    of_fields, of_entries = sa.select(schema.fields), sa.select(schema.collections)
    if only is not None:
        of_fields = of_fields.where(schema.fields.c.collection == only)
        of_entries = of_entries.where(schema.collections.c.id == only)
    fields = defaultdict(list)
    for collection, _, path, dtype, shape, compress, widens, column, late in cursor.all(
        of_fields.order_by(schema.fields.c.position)
    ):
        spec = Spec(tuple(msgspec.json.decode(path)), dtype, tuple(msgspec.json.decode(shape)), compress, widens, late)
        fields[collection].append((spec, column))
    entries = {}
    for number, name, kind, sql_name, table, settings in cursor.all(of_entries.order_by(schema.collections.c.id)):
        shared = not table.startswith(OWN_TABLE_PREFIX)
        columns = tuple(Column(spec, column, Column.form_for(spec, shared)) for spec, column in fields[number])
        stored = msgspec.json.decode(settings, type=Settings)
        entries[name] = Entry(number, name, kind, sql_name, table, stored, columns)
    return entries


def create(cursor: Cursor, entries: dict[str, Entry], name: str, kind: KindName, settings: Settings) -> Entry:
    """An entry with its table and no fields. `save` completes it."""
    number = max([0, *(entry.id for entry in entries.values()), *kept_ids(cursor)]) + 1
    if not KINDS[kind].reuses_ids:
        number = max(number, retired_id(cursor) + 1)
    sql_name = distinct_name(name or kind, {fold(entry.sql_name) for entry in entries.values()})
    entry = Entry(number, name, kind, sql_name, _table_for(entries, number, kind, settings), settings)
    make_table(cursor, entry)
    return entry


def make_table(cursor: Cursor, entry: Entry) -> None:
    """Or give the one that is there the columns that it lacks."""
    cursor.execute(f"CREATE TABLE IF NOT EXISTS {entry.table_name} ({SYSTEM_COLUMNS_DDL})")
    add_columns(cursor, entry.table_name, list(entry.stored_columns))


def _table_for(entries: dict[str, Entry], number: int, kind: KindName, settings: Settings) -> str:
    """A table of its own is quicker, and takes a block of the file and half a megabyte of memory however empty."""
    if shared := KINDS[kind].shared_table:
        return shared
    is_large = (settings.budget or 0) >= _LARGE_BUDGET or (settings.capacity or 0) >= _LARGE_CAPACITY
    own = sum(not entry.shared for entry in entries.values())
    return f"{OWN_TABLE_PREFIX}{number}" if own < _OWN_TABLES * (1 + 2 * is_large) else COMMON_TABLE


def retired_id(cursor: Cursor) -> int:
    return cursor.one(sa.select(schema.counters.c.value).where(schema.counters.c.name == schema.RETIRED_ID)) or 0


def kept_ids(cursor: Cursor) -> set[int]:
    """Of the collections, dropped ones too, of which checkpoints keep something."""
    return {owner for (owner,) in cursor.all(sa.select(schema.lots.c.owner).distinct())}


def highest_number(cursor: Cursor) -> int:
    return max(cursor.one(sa.select(sa.func.max(table.c.number))) or 0 for table in schema.numbered())


def save(cursor: Cursor, old: Entry, settings: Settings, specs: tuple[Spec, ...]) -> Entry:
    """Store these settings and fields. `specs` starts with the old fields, which may have widened or stretched."""
    kept = {(column.spec.path, column.spec.dtype): column for column in old.columns}
    taken, columns = {column.name for column in old.columns}, []
    for spec in specs:
        same = kept.get((spec.path, spec.dtype))
        columns.append(column := Column(spec, same.name, same.form) if same else Column.free(spec, old.shared, taken))
        taken.add(column.name)
    entry = replace(old, settings=settings, columns=tuple(columns))
    had, stored = {column.name for column in old.stored_columns}, entry.stored_columns
    add_columns(cursor, entry.table_name, [column for column in stored if column.name not in had])
    if entry.has_groups:
        cursor.duck.execute(f"ALTER TABLE {entry.table_name} ADD COLUMN IF NOT EXISTS {GROUP_COLUMN} BIGINT")
    _write_entry(cursor, entry)
    views.create(cursor, entry)
    kind = KINDS[entry.kind]
    for before, after in zip(old.columns, columns, strict=False):
        if before.name != after.name and after in stored:
            for table in filter(None, [entry.table_name, kind.records_table]):
                _widen(cursor, table, entry, before, after)
    if any(after.spec.ragged and not before.spec.ragged for before, after in zip(old.columns, columns, strict=False)):
        resized = f"variable_bytes = {variable_size(stored)}"  # in a shared table, arrays are lists already
        cursor.execute(f"UPDATE {entry.table_name} SET {resized} WHERE collection = {entry.id}")
    kind.settings_changed(cursor, old, entry)
    return entry


def reinstate(cursor: Cursor, entry: Entry, sql_names: set[str]) -> None:
    """Fit the table and the views to an earlier entry, whose rows are back. `sql_names` are taken by others."""
    make_table(cursor, entry)
    save(cursor, replace(entry, sql_name=distinct_name(entry.sql_name, sql_names)), entry.settings, entry.specs)


def _write_entry(cursor: Cursor, entry: Entry) -> None:
    cursor.execute(sa.delete(schema.collections).where(schema.collections.c.id == entry.id))
    cursor.execute(sa.delete(schema.fields).where(schema.fields.c.collection == entry.id))
    row = (entry.id, entry.name, entry.kind, entry.sql_name, entry.rows_table, _json(entry.settings))
    cursor.execute(sa.insert(schema.collections).values(row))
    fields = [
        (entry.id, position, _json(spec.path), spec.dtype, _json(spec.shape), spec.compress, spec.widens, column.name,
         spec.late)
        for position, (spec, column) in enumerate(zip(entry.specs, entry.columns, strict=True))
    ]  # fmt: skip
    if fields:
        columns = map(list, zip(*fields, strict=True))
        cursor.insert(name_of(schema.fields), dict(zip(schema.fields.columns.keys(), columns, strict=True)))


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _widen(cursor: Cursor, table: str, entry: Entry, before: Column, after: Column) -> None:
    scope = f"collection = {entry.id}"
    values = before.name if before.form == "scalar" else f"unnest({before.name})"
    inexact = cursor.one(
        f"SELECT v FROM (SELECT {values} AS v FROM {table} WHERE {scope}) WHERE v::DOUBLE::HUGEINT != v LIMIT 1"
    )
    if inexact is not None:
        raise InvalidInput(
            f"Field {before.spec.name!r} is int64 and holds {inexact}, which float64 would round, so it cannot "
            "widen to take a float. Give an integer, or use another field."
        )
    cursor.execute(f"UPDATE {table} SET {after.name} = {before.name}, {before.name} = NULL WHERE {scope}")


def clear(cursor: Cursor, entry: Entry) -> None:
    """Delete the rows. The records of what happened (ledger, episodes, evictions) stay."""
    cursor.execute(f"DELETE FROM {entry.table_name} WHERE collection = {entry.id}")
    for table in CLEARED:
        cursor.execute(sa.delete(table).where(table.c.collection == entry.id))


def drop(cursor: Cursor, entry: Entry) -> None:
    views.drop(cursor, entry)
    kind = KINDS[entry.kind]
    if not kind.reuses_ids and entry.id > retired_id(cursor):
        cursor.execute(sa.delete(schema.counters).where(schema.counters.c.name == schema.RETIRED_ID))
        cursor.execute(sa.insert(schema.counters).values((schema.RETIRED_ID, entry.id)))
    if entry.shared or cursor.all(sa.select(schema.lots.c.lot).where(schema.lots.c.source == entry.table_name)):
        clear(cursor, entry)
        if kind.records_table:
            cursor.execute(f"DELETE FROM {kind.records_table} WHERE collection = {entry.id}")
    else:
        cursor.execute(f"DROP TABLE {entry.table_name}")
    for table in schema.tables():
        if "collection" in table.c:
            cursor.execute(sa.delete(table).where(table.c.collection == entry.id))
    cursor.execute(sa.delete(schema.collections).where(schema.collections.c.id == entry.id))
