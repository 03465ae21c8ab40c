"""The one way from changes to DuckDB's tables, for normal work and for recovery alike."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import sqlalchemy as sa
from msgspec.structs import astuple

from replaydb._core.arrays import distinct, from_bytes, last_of_each
from replaydb._core.rows.layout import Layout, Packed, Rows
from replaydb._kernel.commit import changes as c
from replaydb._kernel.commit.changes import RowsUpdated
from replaydb._kernel.storage import schema
from replaydb._kernel.storage.columns import Column
from replaydb._kernel.storage.cursor import GIVEN, Cursor, name_of
from replaydb._kernel.storage.kept import Covered, How, Keeper, drop_checkpoints, marks_of, records_of, rows_of
from replaydb._kernel.storage.row_table import CHUNK_BYTES, GROUP_COLUMN, RowTable, scope_of

FollowUp = Callable[[Cursor, list[Any]], None]

# These work on what the tables hold.
_InOrder = c.MarksWrittenBack | c.MarksCleared | c.EvictionsMerged | c.CheckpointMade | c.CheckpointsDropped
_SIZES = "variable_bytes"
_FOLLOW_UPS: dict[type[c.Change], FollowUp] = {}


def follows(*kinds: type[c.Change]) -> Callable[[FollowUp], FollowUp]:
    """Register what else these changes need. It is given all of a transaction's, after the rest is written."""

    def register(follow_up: FollowUp) -> FollowUp:
        _FOLLOW_UPS.update(dict.fromkeys(kinds, follow_up))
        return follow_up

    return register


def counter(cursor: Cursor, name: str) -> int | None:
    value: int | None = cursor.one(f"SELECT value FROM {name_of(schema.counters)} WHERE name = ?", [name])
    return value


def last_commit(cursor: Cursor) -> int:
    """The number of the last commit that the tables hold."""
    return counter(cursor, schema.LAST_COMMIT) or 0


def write_commits(cursor: Cursor, commits: Sequence[c.Commit], *others: c.Change) -> None:
    """Write a run of commits, and the last one's number, in the cursor's open transaction."""
    changes = chain.from_iterable(commit.changes for commit in commits)
    write_changes(cursor, chain(changes, others, [c.CounterSet(schema.LAST_COMMIT, commits[-1].number)]))


def write_changes(cursor: Cursor, changes: Iterable[c.Change]) -> None:
    """Neighbouring changes are folded, so that each table takes one DELETE and one INSERT however many there are."""
    folded = _Folded()
    for change in changes:
        if isinstance(change, _InOrder):
            folded.write(cursor)
            folded = _Folded()
            _execute(cursor, change)
        else:
            if isinstance(change, c.RowsReplaced) and change.place in folded.updated:  # updates are written last
                folded.write(cursor)
                folded = _Folded()
            folded.add(change)
    folded.write(cursor)


class _Folded:
    def __init__(self) -> None:
        self._written: dict[c.Place, list[c.RowsWritten]] = defaultdict(list)
        self.updated: dict[c.Place, list[c.RowsUpdated]] = defaultdict(list)
        self._removed: dict[c.Place, list[bytes]] = defaultdict(list)
        self._inserted: dict[sa.Table, dict[Any, tuple[Any, ...]]] = defaultdict(dict)
        self._deleted: dict[sa.Table, set[Any]] = defaultdict(set)
        self._followed: dict[FollowUp, list[c.Change]] = defaultdict(list)

    def add(self, change: c.Change) -> None:
        if follow_up := _FOLLOW_UPS.get(type(change)):
            self._followed[follow_up].append(change)
        if isinstance(change, c.Insert):
            row = astuple(change)
            self._inserted[change.table][row[0]] = row
            if change.replaces:
                self._deleted[change.table].add(row[0])
        elif isinstance(change, c.KeyDeleted):
            (key,) = astuple(change)
            if self._inserted[change.table].pop(key, None) is None:
                self._deleted[change.table].add(key)
        elif isinstance(change, c.RowsWritten):
            self._written[change.place].append(change)
        elif isinstance(change, c.RowsUpdated):
            self.updated[change.place].append(change)
        elif isinstance(change, c.RowsRemoved):
            self._removed[change.place].append(change.seqs)

    def write(self, cursor: Cursor) -> None:
        keeper = Keeper(cursor)
        for place in {**self._written, **self._removed}:
            _write_rows(keeper, place, self._written[place], self._removed[place])
        for place, updates in self.updated.items():
            _keep_rows(keeper, rows_of(place.table), "copied", place, b"".join(update.seqs for update in updates))
            write_updates(cursor, updates)
        for table in {**self._deleted, **self._inserted}:
            columns = map(list, zip(*self._inserted[table].values(), strict=True))
            write_records(
                keeper, table, list(self._deleted[table]), dict(zip(table.columns.keys(), columns, strict=False))
            )
        for follow_up, changes in self._followed.items():
            follow_up(cursor, changes)


def write_records(keeper: Keeper, table: sa.Table, outdated: Any, columns: dict[str, Any]) -> None:
    """Delete the rows of a catalog's table that have these keys, and then insert the columns, if there are any."""
    cursor, key, source = keeper.cursor, table.columns.keys()[0], records_of(table)
    if len(outdated):
        with cursor.among(key, outdated) as (condition, params):
            keeper.keep(source, "copied", condition, params)
            cursor.execute(f"DELETE FROM {name_of(table)} WHERE {condition}", params)
    if not columns:
        return
    cursor.insert(name_of(table), columns)
    if source and keeper.latest and source.rising:
        for collection in set(columns["collection"]):
            keeper.began(source.table, int(collection), None, int(min(columns[key])))
    elif source and keeper.latest:
        with cursor.among(key, columns[key]) as (condition, params):
            keeper.keep(source, "absent", condition, params)


def _keep_rows(keeper: Keeper, source: Covered, how: How, place: c.Place, seqs: bytes) -> None:
    if seqs and keeper.covers(place.collection):
        with keeper.cursor.among("seq", distinct(from_bytes(seqs, "int64"))) as (condition, _):
            keeper.keep(source, how, f"{scope_of(place.collection, place.part)} AND {condition}")


def _write_rows(keeper: Keeper, place: c.Place, written: list[c.RowsWritten], removed: list[bytes]) -> None:
    cursor = keeper.cursor
    replaced = [change.seqs for change in written if isinstance(change, c.RowsReplaced)]
    assert not (replaced and keeper.covers(place.collection)), "a rewind would keep both versions of a replaced row"
    outdated = distinct(from_bytes(b"".join(removed + replaced), "int64"))
    if appended := next((change for change in written if isinstance(change, c.RowsAppended)), None):
        outdated = outdated[outdated < from_bytes(appended.seqs, "int64")[0]]  # the table never had the later ones
        keeper.began(place.table, place.collection, place.part, int(from_bytes(appended.seqs, "int64")[0]))
    if len(outdated):
        _keep_rows(keeper, rows_of(place.table), "moved", place, outdated.tobytes())
        cursor.delete(place.table, "seq", outdated, scope_of(place.collection, place.part))
    if not written:
        return
    seqs = from_bytes(b"".join(change.seqs for change in written), "int64")
    keep = np.sort(last_of_each(seqs)) if replaced else np.arange(len(seqs))
    if removed:
        keep = keep[~np.isin(seqs[keep], from_bytes(b"".join(removed), "int64"))]
    counts = [len(change.rows) for change in written]
    system = {name: np.repeat([getattr(w, name) for w in written], counts) for name in ("tick", "time", "priority")}
    if written[0].groups:
        system[GROUP_COLUMN] = from_bytes(b"".join(change.groups for change in written), "int64")
    _table_of(written[0]).insert(cursor, joined_rows(written), {"seq": seqs, **system}, keep)


def joined_rows(written: Sequence[c.RowsWritten]) -> Rows:
    """They share a layout, since a change of fields first writes all that came before it."""
    parts = [change.rows for change in written]
    blobs = [list(chain.from_iterable(column)) for column in zip(*(part.blobs for part in parts), strict=True)]
    ids, records = b"".join(part.ids for part in parts), b"".join(part.records for part in parts)
    return Rows.unpack(Packed(parts[0].layout, ids, records, blobs))


def _table_of(change: c.RowsWritten) -> RowTable:
    place, specs = change.place, Layout.named(change.rows.layout).specs
    columns = [Column(spec, name, form) for spec, (name, form) in zip(specs, change.columns, strict=True)]
    return RowTable(place.table, place.collection, place.part, columns)


def _execute(cursor: Cursor, change: _InOrder) -> None:
    keeper = Keeper(cursor)
    match change:
        case c.MarksWrittenBack(place):
            _keep_rows(keeper, marks_of(place.table), "marks", place, change.seqs)
            values = from_bytes(change.values, "int64" if change.mark == "tick" else "float64")
            same = f"seq = key AND {scope_of(place.collection, place.part)}"
            with cursor.given(key=from_bytes(change.seqs, "int64"), value=values):
                cursor.execute(f"UPDATE {place.table} SET {change.mark} = value FROM {GIVEN} WHERE {same}")
        case c.MarksCleared(place):
            logged = f"{scope_of(place.collection, place.part)} AND kind = '{change.mark}'"
            keeper.keep(records_of(schema.usage), "copied", logged)
            cursor.execute(f"DELETE FROM {name_of(schema.usage)} WHERE {logged}")
        case c.EvictionsMerged(place):
            keeper.keep(records_of(schema.evictions), "copied", scope := scope_of(place.collection, place.part))
            _merge_evictions(cursor, scope, change.spans)
        case c.CheckpointMade():
            cursor.execute(sa.insert(schema.checkpoints).values(astuple(change)))
        case c.CheckpointsDropped(first, last):
            drop_checkpoints(cursor, first, last)


def _merge_evictions(cursor: Cursor, scope: str, spans: int) -> None:
    """Spans of equal time, so that the whole run keeps one resolution."""
    table = name_of(schema.evictions)
    merged = cursor.all(
        f"""SELECT min(number), any_value(collection), any_value(part), max(time), sum(row_count)::BIGINT,
            sum(bytes)::BIGINT, sum(scored)::BIGINT, min(score_min), sum(score_sum), max(score_max)
        FROM (SELECT *, (time - min(time) OVER ()) // ((max(time) OVER () - min(time) OVER ()) // {spans} + 1) AS span
            FROM {table} WHERE {scope})
        GROUP BY span"""
    )
    cursor.execute(f"DELETE FROM {table} WHERE {scope}")
    columns = map(list, zip(*merged, strict=True))
    cursor.insert(table, dict(zip(schema.evictions.columns.keys(), columns, strict=True)))


def write_updates(cursor: Cursor, updates: Sequence[RowsUpdated]) -> None:
    """They are of one place. Each value is written once, however often it changed, and columns go together."""
    setters: dict[str, list[int]] = defaultdict(list)
    for number, update in enumerate(updates):
        for name in [name for name, _ in update.columns] + [_SIZES] * bool(update.variable_bytes):
            setters[name].append(number)
    together: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name, numbers in setters.items():
        together[tuple(numbers)].append(name)
    for shared, names in together.items():
        _write_columns(cursor, [updates[number] for number in shared], names)


def _write_columns(cursor: Cursor, updates: list[RowsUpdated], names: list[str]) -> None:
    first, place = updates[0], updates[0].place
    specs = Layout.named(first.rows.layout).specs
    columns = [Column(spec, *column) for spec, column in zip(specs, first.columns, strict=True) if column[0] in names]
    layout = Layout.of([column.spec for column in columns])
    every = Rows.concatenate([Rows.unpack(update.rows).conformed(layout) for update in updates])
    seqs = from_bytes(b"".join(update.seqs for update in updates), "int64")
    sizes = from_bytes(b"".join(update.variable_bytes for update in updates), "int64")
    latest = last_of_each(seqs)
    step = max(1, 4 * CHUNK_BYTES // (layout.width + 64 + int(every.variable_bytes().mean())))
    assignments = ", ".join(f"{name} = new.{name}" for name in names)
    for which in np.split(latest, range(step, len(latest), step)):
        rows = every.take(which)
        values: dict[str, Any] = {column.name: column.to_arrow(rows) for column in columns}
        if _SIZES in names:
            values[_SIZES] = sizes[which]
        span = f"seq BETWEEN {seqs[which[0]]} AND {seqs[which[-1]]}"  # so that DuckDB skips whole row groups
        with cursor.given(key=seqs[which], **values):
            cursor.execute(
                f"UPDATE {place.table} SET {assignments} FROM {GIVEN} new "
                f"WHERE seq = key AND {span} AND {scope_of(place.collection, place.part)}"
            )
