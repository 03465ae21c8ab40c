"""The old versions that checkpoints need: setting them aside, bringing them back and letting them go.

Checkpoints have rising numbers. A version that was made after checkpoint `since` and ended after checkpoint `until`
is needed by those in (since, until]. Versions that agree in these form a lot, whose number is negative. Rows stay in
their table, with their lot in place of their collection, so that evicting copies nothing. The catalog's records are
copied to a table beside them. Whatever is new needs nothing kept, and is known by where its numbers began.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from typing import Any, Literal

import sqlalchemy as sa

from replaydb._core.sql_text import literal
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.storage import catalog, schema
from replaydb._kernel.storage.cursor import Cursor, name_of
from replaydb._kernel.storage.entry import OWN_TABLE_PREFIX

How = Literal["moved", "copied", "absent", "marks"]  # "absent" says that the key had no row

STATE = 0  # in place of a collection, for the rows of `schema.state`
_WHOLE = ""  # in place of a table, where a whole collection is new
_LAST = 2**63 - 1
_CHECKPOINTS, _LOTS, _BEGINNINGS = map(name_of, (schema.checkpoints, schema.lots, schema.beginnings))
_RECORD_BYTES, _MARK_BYTES = 64, 24


@dataclass(frozen=True)
class Covered:
    """A table whose rows checkpoints cover. Its SQL has the table as `t`."""

    table: str
    home: str  # where its old versions are
    key: tuple[str, ...] = ("part", "seq")
    rising: str | None = "seq"  # a column that is higher in each new row of a collection's part
    part: str = "t.part"
    owner: str = "t.collection"
    size: str | None = None  # None for users' rows, which cost what they cost the budget
    columns: str = "t.*"

    @property
    def lot(self) -> str:
        return "collection" if self.home == self.table else "lot"

    @property
    def same_key(self) -> str:
        """With an old version as `k`."""
        return " AND ".join(f"k.{key} {'IS NOT DISTINCT FROM' if key == 'part' else '='} t.{key}" for key in self.key)


def rows_of(table: str) -> Covered:
    return Covered(table, table)


def marks_of(table: str) -> Covered:
    """Recency and priorities alone, since keeping whole rows for their sake would copy every row that is drawn."""
    columns = "t.part, t.seq, t.tick, t.priority"
    return Covered(table, f"{schema.ROWS_SCHEMA}.kept_marks", size=str(_MARK_BYTES), columns=columns)


@cache
def records_of(table: sa.Table) -> Covered | None:
    care = schema.care_of(table)
    if table is schema.codes:
        return rows_of(name_of(table))
    owners = {schema.collections: "t.id", schema.state: f"{STATE}::BIGINT"}
    if care.is_of_holds or not (table in owners or "collection" in table.c):
        return None
    key, home = table.columns.keys()[0], f"{schema.ROWS_SCHEMA}.kept_{table.name}"
    size, owner = f"{_RECORD_BYTES} + coalesce({care.row_size or 0}, 0)", owners.get(table, "t.collection")
    return Covered(name_of(table), home, (key,), key if care.numbered else None, "NULL", owner, size)


@cache
def source_of(table: str, how: str) -> Covered:
    """As a lot names it."""
    records = next((records_of(each) for each in schema.tables() if name_of(each) == table), None)
    return marks_of(table) if how == "marks" else records or rows_of(table)


class Keeper:
    """For one transaction. With no checkpoint, each method returns at once."""

    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor

    @cached_property
    def latest(self) -> int:
        """The newest checkpoint's number, or 0."""
        return self.cursor.one(f"SELECT max(number) FROM {_CHECKPOINTS}") or 0

    @cached_property
    def _owners(self) -> set[int]:
        kinds = ", ".join(literal(kind.name) for kind in KINDS.every() if kind.rewinds)
        found = self.cursor.all(f"SELECT id FROM {name_of(schema.collections)} WHERE kind IN ({kinds})")
        return {STATE, *(number for (number,) in found)}

    def covers(self, collection: int) -> bool:
        return bool(self.latest) and collection in self._owners

    # As things change

    def began(self, table: str, collection: int, part: str | None, first: int) -> None:
        """The rows from this number on are new."""
        if not self.covers(collection):
            return
        key = [self.latest, table, collection, part]
        same = "after = ? AND source = ? AND owner = ? AND part IS NOT DISTINCT FROM ?"
        if (
            known := self.cursor.one(f"SELECT min(first) FROM {_BEGINNINGS} WHERE {same}", key)
        ) is None or first < known:
            self.cursor.execute(f"INSERT INTO {_BEGINNINGS} VALUES (?, ?, ?, ?, ?)", [*key, first])

    def created(self, collection: int) -> None:
        self.__dict__.pop("_owners", None)
        self.began(_WHOLE, collection, None, 0)

    def keep(self, source: Covered | None, how: How, condition: str, params: Sequence[Any] = ()) -> None:
        """Before the rows that meet the condition go or change; for "absent", after they have come."""
        if source is None or not self.latest:
            return
        span = f"min(t.{source.rising}), max(t.{source.rising})" if source.rising else "0, 0"
        found = f"SELECT {source.owner}, {source.part}, {span} FROM {source.table} t WHERE {condition} GROUP BY 1, 2"
        for owner, part, low, high in self.cursor.all(found, params):
            for born, first, last in self._bands(source, owner, part, low, high) if owner in self._owners else ():
                band = f"{condition} AND {source.owner} = {owner} AND {_in_part(source, part)}"
                if source.rising:
                    band += f" AND t.{source.rising} BETWEEN {first} AND {last}"
                since = self._since(source, how, owner, born, (first, last))
                self._keep_band(source, how, owner, since, band, params)

    @contextmanager
    def rewriting(self, source: Covered | None, condition: str, params: Sequence[Any] = ()) -> Iterator[None]:
        """Around any change to the catalog's records that meet the condition, before or after it."""
        self.keep(source, "copied", condition, params)
        yield
        self.keep(source, "absent", condition, params)

    def keep_all(self, collection: int, rows: str, records: Collection[sa.Table]) -> None:
        """Before a collection loses its rows, which are in the table `rows`, and these of its records."""
        for source in [rows_of(rows), *map(records_of, records)] if self.covers(collection) else ():
            if source and source.table != name_of(schema.state):
                self.keep(
                    source, "moved" if source.home == source.table else "copied", f"{source.owner} = {collection}"
                )

    def _bands(self, source: Covered, owner: int, part: str | None, low: int, high: int) -> list[tuple[int, int, int]]:
        """Split the numbers by the checkpoint after which their rows came, leaving out those after the latest."""
        beginnings = self.cursor.all(
            f"SELECT after, if(source = '{_WHOLE}', 0, first) FROM {_BEGINNINGS} WHERE owner = ? AND (source = "
            f"'{_WHOLE}' OR source = ? AND part IS NOT DISTINCT FROM ? AND first <= ?) ORDER BY 1 DESC, 2",
            [owner, source.table, part, high],
        )
        bands = []
        for born, first in [*beginnings, (0, 0)]:
            if (first := max(first, low)) <= high:
                bands.append((born, first, high))
                high = first - 1
        return [band for band in bands if band[0] < self.latest]

    def _since(self, source: Covered, how: How, owner: int, born: int, span: tuple[int, int]) -> str:
        """SQL for when a row's version was made: when the one before it ended, if that is kept."""
        hows = "how = 'marks'" if how == "marks" else "how IN ('copied', 'absent')"
        earlier = (
            f"FROM {_LOTS} WHERE source = {literal(source.table)} AND owner = {owner} AND {hows} AND until > {born}"
        )
        if not self.cursor.one(f"SELECT count(*) {earlier}"):
            return f"{born}::BIGINT"
        near = f"k.{source.rising} BETWEEN {span[0]} AND {span[1]}" if source.rising else "true"
        return f"""coalesce((SELECT max(l.until) FROM {source.home} k JOIN ({earlier}) l ON l.lot = k.{source.lot}
            WHERE k.{source.lot} < 0 AND {near} AND {source.same_key}), {born})"""

    def _keep_band(self, source: Covered, how: How, owner: int, since: str, band: str, params: Sequence[Any]) -> None:
        cursor, size = self.cursor, "0" if how == "absent" else source.size or "variable_bytes"
        totals = (
            f"SELECT since, count(*), sum(size) FROM (SELECT {since} AS since, {size} AS size FROM {source.table} t"
        )
        found = cursor.all(f"{totals} WHERE {band}) GROUP BY 1", params)
        for made, count, nbytes in (totals for totals in found if totals[0] < self.latest):
            if source.size is None:
                nbytes += count * self._fixed_bytes(source, owner)
            lot = self._add_to_lot(source, how, owner, made, count, nbytes)
            chosen = f"WHERE {band}" + f" AND {since} = {made}" * (len(found) > 1)
            if how == "moved":
                cursor.execute(f"UPDATE {source.table} t SET collection = {lot} {chosen}", params)
                continue
            if source.home == source.table:
                columns = f"t.* REPLACE ({lot} AS collection)"
            else:
                columns = f"{f't.{source.key[0]}' if how == 'absent' else source.columns}, {lot} AS lot"
            cursor.execute(f"INSERT INTO {source.home} BY NAME SELECT {columns} FROM {source.table} t {chosen}", params)

    def _fixed_bytes(self, source: Covered, owner: int) -> int:
        (entry,) = catalog.load(self.cursor, owner).values()
        return (entry.table() if source.table == entry.table_name else entry.codes_table()).layout.fixed_bytes

    def _add_to_lot(self, source: Covered, how: How, owner: int, since: int, count: int, nbytes: int) -> int:
        """Returns its number."""
        cursor, key = self.cursor, [source.table, how, owner, since, self.latest]
        same = "source = ? AND how = ? AND owner = ? AND since = ? AND until = ?"
        if lot := cursor.one(f"SELECT lot FROM {_LOTS} WHERE {same}", key):
            grown = "row_count = row_count + ?, bytes = bytes + ?"
            cursor.execute(f"UPDATE {_LOTS} SET {grown} WHERE lot = ?", [count, nbytes, lot])
            return int(lot)
        lot = cursor.one(f"SELECT coalesce(min(lot), 0) - 1 FROM {_LOTS}")
        cursor.execute(f"INSERT INTO {_LOTS} VALUES (?, ?, ?, ?, ?, ?, ?, ?)", [lot, *key, count, nbytes])
        if source.home != source.table:
            blank = f"SELECT {source.columns}, 0::BIGINT AS lot FROM {source.table} t LIMIT 0"
            cursor.execute(f"CREATE TABLE IF NOT EXISTS {source.home} AS {blank}")
        return int(lot)


def _in_part(source: Covered, part: str | None) -> str:
    return f"{source.part} IS NULL" if part is None else f"{source.part} = {literal(part)}"


def _lots(cursor: Cursor, condition: str) -> Iterator[tuple[Covered, How, int, str]]:
    """Grouped by their table, kind and collection, with marks last. Each group's numbers are given as SQL."""
    order = "how = 'marks', source, owner, how"
    rows = cursor.all(f"SELECT source, how, owner, lot FROM {_LOTS} WHERE {condition} ORDER BY {order}")
    for (table, how, owner), some in groupby(rows, lambda row: row[:3]):
        yield source_of(table, how), how, owner, ", ".join(str(row[3]) for row in some)


def drop_checkpoints(cursor: Cursor, first: int, last: int = _LAST) -> None:
    """Those with these numbers and all between, and whatever no other needs."""
    neighbours = f"max(number) FILTER (number < {first}), min(number) FILTER (number > {last})"
    ((before, after),) = cursor.all(f"SELECT {neighbours} FROM {_CHECKPOINTS}")
    cursor.execute(f"DELETE FROM {_CHECKPOINTS} WHERE number BETWEEN {first} AND {last}")
    among = f"WHERE after BETWEEN {first} AND {last}"
    if before:
        merged = f"SELECT {before}, source, owner, part, min(first) FROM {_BEGINNINGS} {among} GROUP BY 2, 3, 4"
        cursor.execute(f"INSERT INTO {_BEGINNINGS} {merged}")
    cursor.execute(f"DELETE FROM {_BEGINNINGS} {among}")
    needless = f"since >= {before or 0} AND until < {after or _LAST}"
    groups = list(_lots(cursor, needless))
    for source, _, _, lots in groups:
        cursor.execute(f"DELETE FROM {source.home} WHERE {source.lot} IN ({lots})")
    cursor.execute(f"DELETE FROM {_LOTS} WHERE {needless}")
    _drop_unused(cursor, {source.table for source, *_ in groups})


def _drop_unused(cursor: Cursor, tables: set[str]) -> None:
    """A dropped collection's own table stays for as long as it has lots."""
    own = f"{schema.ROWS_SCHEMA}.{OWN_TABLE_PREFIX}"
    if unused := {table for table in tables if table.startswith(own)}:
        live = f"SELECT '{schema.ROWS_SCHEMA}.' || rows_table FROM {name_of(schema.collections)}"
        for table in unused - {table for (table,) in cursor.all(f"SELECT source FROM {_LOTS} UNION {live}")}:
            cursor.execute(f"DROP TABLE {table}")


def names_at(cursor: Cursor, number: int) -> dict[int, str]:
    """The collections that a checkpoint covers, by their ids."""
    newer = f"SELECT owner FROM {_BEGINNINGS} WHERE source = '{_WHOLE}' AND after >= {number}"
    since = {owner for (owner,) in cursor.all(newer)}
    names = {e.id: e.name for e in catalog.load(cursor).values() if KINDS[e.kind].rewinds and e.id not in since}
    for source, _, _, lots in _lots(
        cursor, f"{_needed_by(number)} AND source = {literal(name_of(schema.collections))}"
    ):
        names.update(cursor.all(f"SELECT id, name FROM {source.home} WHERE lot IN ({lots})"))
    return names


def _needed_by(number: int) -> str:
    return f"since < {number} AND until >= {number}"


def bring_back(cursor: Cursor, number: int, collections: Collection[int], state_keys: str) -> None:
    """Make these collections, and the state whose `key` meets the condition, as at the newest checkpoint."""
    owners = f"owner IN ({', '.join(map(str, [STATE, *collections]))})"
    begun = f"FROM {_BEGINNINGS} WHERE after = {number} AND {owners}"
    for table, owner, part, first in cursor.all(f"SELECT source, owner, part, min(first) {begun} GROUP BY 1, 2, 3"):
        if table != _WHOLE and _exists(cursor, table):
            source = source_of(table, "moved")
            newer = f"{_in_part(source, part)} AND t.{source.rising} >= {first}"
            cursor.execute(f"DELETE FROM {table} t WHERE {source.owner} = {owner} AND {newer}")
    cursor.execute(f"DELETE {begun}")
    groups = list(_lots(cursor, f"{_needed_by(number)} AND {owners}"))
    for source, how, owner, lots in groups:
        if how in ("copied", "absent"):
            kept = f"FROM {source.home} k WHERE k.{source.lot} IN ({lots}) AND {source.same_key}"
            chosen = state_keys if owner == STATE else f"{source.owner} = {owner}"
            cursor.execute(f"DELETE FROM {source.table} t WHERE {chosen} AND EXISTS ({kept})")
    for source, how, owner, lots in groups:
        _put_back(cursor, source, how, owner, f"{source.lot} IN ({lots})" + f" AND {state_keys}" * (owner == STATE))
    cursor.execute(f"DELETE FROM {_LOTS} WHERE {_needed_by(number)} AND {owners} AND owner != {STATE}")
    if state := next((source for source, _, owner, _ in groups if owner == STATE), None):
        _recount(cursor, state)


def _exists(cursor: Cursor, table: str) -> bool:
    named = "database_name = current_database() AND schema_name || '.' || table_name = ?"
    return bool(cursor.all(f"FROM duckdb_tables() WHERE {named}", [table.replace('"', "")]))


def _put_back(cursor: Cursor, source: Covered, how: How, owner: int, chosen: str) -> None:
    if source.home == source.table:
        cursor.execute(f"UPDATE {source.table} SET collection = {owner} WHERE {chosen}")
        return
    if how == "marks":
        same = f"k.{chosen} AND {source.same_key} AND t.collection = {owner}"
        cursor.execute(
            f"UPDATE {source.table} t SET tick = k.tick, priority = k.priority FROM {source.home} k WHERE {same}"
        )
    elif how == "copied":
        cursor.execute(f"INSERT INTO {source.table} BY NAME SELECT * EXCLUDE (lot) FROM {source.home} WHERE {chosen}")
    cursor.execute(f"DELETE FROM {source.home} WHERE {chosen}")


def _recount(cursor: Cursor, state: Covered) -> None:
    """Only some keys of a lot may have gone back."""
    left = f"SELECT lot, count(*) AS count, sum({state.size}) AS size FROM {state.home} GROUP BY 1"
    cursor.execute(f"DELETE FROM {_LOTS} WHERE owner = {STATE} AND lot NOT IN (SELECT lot FROM {state.home})")
    totals = "row_count = count, bytes = if(how = 'absent', 0, size)"
    cursor.execute(f"UPDATE {_LOTS} l SET {totals} FROM ({left}) k WHERE k.lot = l.lot")


def kept_bytes(cursor: Cursor) -> dict[int, int]:
    """By collection."""
    return dict(cursor.all(f"SELECT owner, sum(bytes)::BIGINT FROM {_LOTS} GROUP BY 1"))


def mean_sizes(cursor: Cursor) -> dict[str, int]:
    """For each table that has old versions, how large one is in its widest lot."""
    sizes = f"SELECT source, max(bytes // row_count) FROM {_LOTS} WHERE how IN ('moved', 'copied') GROUP BY 1"
    return {source_of(table, "copied").home: size for table, size in cursor.all(sizes)}


def problems(cursor: Cursor) -> Iterator[str]:
    counted: dict[str, dict[int, int]] = {}
    for table, how, lot, count in cursor.all(f"SELECT source, how, lot, row_count FROM {_LOTS}"):
        source = source_of(table, how)
        if source.home not in counted:
            found = f"SELECT {source.lot}, count(*) FROM {source.home} WHERE {source.lot} < 0 GROUP BY 1"
            counted[source.home] = dict(cursor.all(found))
        if (held := counted[source.home].pop(lot, 0)) != count:
            yield f"Checkpoints need {count:,} old rows of {table}, and the file has {held:,}."
    for home, strays in counted.items():
        if strays:
            yield f"{home} has {sum(strays.values()):,} old rows that no checkpoint needs."
