"""The conditions `where=` and `having=`. DuckDB tests them, and the answers are kept for rows that stay the same."""

from __future__ import annotations

import re
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import QueryFailed
from replaydb._core.rows.fields import Path
from replaydb._core.sql_text import fold, quote
from replaydb._kernel.index import GROUP, VARIABLE_BYTES
from replaydb._kernel.lock import unlocked
from replaydb._kernel.protocol import Filter
from replaydb._kernel.query.mentions import MAX_QUERY_BYTES, nodes_of, parse_tree, remembering
from replaydb._kernel.query.queries import Queries, filter_query
from replaydb._kernel.storage import store_file, views
from replaydb._kernel.storage.columns import Column
from replaydb._kernel.storage.cursor import GIVEN
from replaydb._kernel.storage.entry import Entry
from replaydb._kernel.storage.row_table import GROUP_COLUMN

if TYPE_CHECKING:
    from replaydb._kernel.collection import LiveCollection
    from replaydb._kernel.open_store import OpenStore

T = TypeVar("T")

_MOST_KEPT = 16
_IDLE_SECONDS = 120.0
_GIVEN_BYTES = 2**22  # of rows that are handed to DuckDB; for more, the tables are quicker
_RETESTS = 2
_RETEST_SECONDS = 1.0  # that an update waits for a condition which earlier updates have made start again
_CLAUSES = ("modifiers", "qualify", "having", "group_expressions", "group_sets", "sample")
_STORED_COLUMN = re.compile(r"\b(\w+)\.(\w+)\b(?!\()")  # in the expression of a view's column
_PASSING = quote("rows that pass")
_HAVING_ADVICE = "A buffer's having= takes aggregates such as max(reward). A condition on each row goes in where=."
_ADVICE = (
    "A field can be named once a row has had a value for it, or if it is declared with fields=. "
    "In a search, an action's parameter is params.NAME."
)


@dataclass(frozen=True)
class _OwnRow:
    """What a condition reads, if that is only its own row."""

    fields: set[Path] | None  # whose updates may change its answer; None for all
    columns: list[Column]
    view: str | None  # a query that gives its part of the view from these columns, if the engine has them all


def _own_row(names: set[str], entry: Entry) -> _OwnRow | None:
    shown = {name: value for name, value in views.columns_of(entry).items() if fold(name) in {*names, "_seq"}}
    if (names - set(map(fold, shown))) & {"main", store_file.ALIAS}:
        return None
    read = {found for value in shown.values() for found in _STORED_COLUMN.findall(value)}
    stored = {name for _, name in read}
    if stored & {"tick", "priority"}:
        return None
    columns = [column for column in entry.stored_columns if column.name in stored]
    fields = None if stored & {"time", "variable_bytes"} else {column.spec.path for column in columns}
    is_at_hand = "time" not in stored and all(table == "r" for table, _ in read)
    selected = ", ".join(f"{value} AS {quote(name)}" for name, value in shown.items())
    return _OwnRow(fields, columns, f"(SELECT {selected} FROM {GIVEN} r) {quote(entry.sql_name)}" * is_at_hand or None)


def _query(entry: Entry, filter: Filter) -> str:
    """For the `_seq` of the rows that meet `where`, in the groups that meet `having`."""
    if filter.having is None:
        return filter_query(entry.sql_name, filter)
    rows = f"FROM main.{quote(entry.sql_name)} SELECT list(_seq) FILTER (WHERE (\n{filter.where}\n)) AS {_PASSING}"
    groups = f"GROUP BY {quote(views.group_column(entry))} HAVING (\n{filter.having}\n)"
    return f"SELECT unnest({_PASSING}) AS _seq FROM ({rows} {groups})"


class Condition:
    """One filter on one collection.

    If it reads only its own row, it is tested on new and updated rows alone, and not before they matter. Any other is
    tested on all the rows whenever anything in the store has changed.
    """

    def __init__(self, collection: LiveCollection, filter: Filter, own_row: _OwnRow | None) -> None:
        self.collection, self.filter, self.own_row = collection, filter, own_row
        self.matches = collection.matches(own_row.fields if own_row else None, by_group=filter.having is not None)
        self.query = _query(collection.entry, filter)
        self.tested_at = -1  # the committer's version
        self.users, self.used_at, self.is_repeated = 0, time.monotonic(), False
        self.as_meant: tuple[str, Any] | None = None

    @property
    def may_wait(self) -> bool:
        """Whether the untested rows are so few that they need be tested only if one is picked."""
        matches = self.matches
        return self.own_row is not None and self.tested_at >= 0 and 100 * matches.untested <= matches.size

    def given(self, positions: Array) -> dict[str, Any] | None:
        """What it reads of these rows, unless they are many or not all at hand."""
        rowset, index = self.collection.rows, self.collection.index
        if self.own_row is None or self.own_row.view is None or self.tested_at < 0:
            return None
        if rowset.size_of(positions) > _GIVEN_BYTES or (rows := rowset.read_cached(positions)) is None:
            return None
        system = {"seq": index.seq[positions], "id": rows.ids, "variable_bytes": np.zeros(len(rows))}
        for name, column in (("variable_bytes", VARIABLE_BYTES), (GROUP_COLUMN, GROUP)):
            if column in index:
                system[name] = index[column][positions]
        wanted = {name: values.astype(np.int64) for name, values in system.items() if f"r.{name}" in self.own_row.view}
        return wanted | {column.name: column.to_arrow(rows) for column in self.own_row.columns}


class Conditions:
    """The last few that were used."""

    def __init__(self, store: OpenStore) -> None:
        self._store = store
        self._kept: OrderedDict[bytes, Condition] = OrderedDict()
        self._retesting: list[str] = []  # the names of the collections
        self._names_in = remembering(self._parse)

    async def get(self, collection: LiveCollection, filter: Filter) -> Condition:
        key = msgspec.msgpack.encode([collection.entry.name, filter])
        if (condition := self._kept.get(key)) is None or condition.collection is not collection:
            examined = await unlocked(self._examine, collection, filter)
            collection.rows.still_current()
            if (condition := self._kept.get(key)) is None or condition.collection is not collection:
                condition = self._kept[key] = Condition(collection, *examined)
        else:
            condition.is_repeated = True
        self._kept.move_to_end(key)
        return condition

    @contextmanager
    def using(self, condition: Condition) -> Iterator[None]:
        condition.users, nbytes = condition.users + 1, condition.matches.nbytes
        try:
            yield
        except QueryFailed:  # it may name a field that is yet to come, and must then be looked at afresh
            condition.used_at = 0
            raise
        else:
            condition.used_at = time.monotonic()
        finally:
            condition.users -= 1
            if condition.matches.nbytes != nbytes or len(self._kept) > _MOST_KEPT or not condition.used_at:
                self.tidy()

    async def settle(self, client: str, condition: Condition) -> None:
        """Test every row that is there now. Those that arrive meanwhile may stay untested.

        Rows that are updated meanwhile are tested again, and further updates wait for that, or the rows that a busy
        writer keeps changing would never be selected.
        """
        name = condition.collection.entry.name
        if not await self._test(client, condition):
            return
        self._retesting.append(name)
        try:
            for _ in range(_RETESTS):
                if not await self._test(client, condition):
                    break
        finally:
            self._retesting.remove(name)
            self._store.lock.announce()

    async def await_retests(self, name: str) -> None:
        """Before the collection's rows get new values."""
        if name in self._retesting:
            await self._store.lock.progress(_RETEST_SECONDS, until=lambda: name not in self._retesting)

    async def _test(self, client: str, condition: Condition) -> bool:
        """Returns whether rows were updated meanwhile."""
        store, collection, matches, query = self._store, condition.collection, condition.matches, condition.query
        if of_all := condition.own_row is None:
            is_repeatable = await unlocked(self._prepare_for, query)
            collection.rows.still_current()
            if is_repeatable and condition.tested_at == store.committer.version:
                return False
        elif condition.tested_at >= 0 and not matches.untested:  # even with no rows, SQL must see it once
            return False
        positions, version = matches.untested_positions(), store.committer.version
        with matches.testing() as test:
            if given := condition.given(positions):
                seqs = await unlocked(self._test_given, client, condition, query, given)
            else:
                first_seq = 0 if of_all or not len(positions) else collection.index.seq.item(positions[0])
                seqs = await unlocked(self._test_in_tables, client, query, condition.filter.params, first_seq)
            collection.rows.still_current()
            matches.answer(test, seqs, of_all=of_all)
        condition.tested_at = max(condition.tested_at, version)
        return bool(test.changed)

    def tidy(self) -> None:
        """Forget those that nobody uses any more, since each costs every write a little. It needs the lock.

        Where they are too many, those that were used only once go first, but not the latest few, or two new ones that
        take turns would push each other out. The very latest stays however large it is.
        """
        memory, kept = self._store.context.memory, self._kept
        nbytes, latest = sum(condition.matches.nbytes for condition in kept.values()), next(reversed(kept), None)
        recent = list(kept)[-_MOST_KEPT // 2 :]
        for key, condition in sorted(kept.items(), key=lambda item: item[1].is_repeated):
            is_idle = condition.collection.rows.closed or not condition.used_at
            is_idle |= time.monotonic() - condition.used_at > _IDLE_SECONDS
            is_surplus = len(kept) > _MOST_KEPT and key not in recent
            is_surplus |= nbytes > memory.limit // 8 and key != latest
            if (is_idle or is_surplus) and not condition.users:
                nbytes -= condition.matches.nbytes
                kept.pop(key).matches.close()
        memory.need(self, sum(condition.matches.list_bytes for condition in kept.values()))

    def __len__(self) -> int:
        return len(self._kept)

    # These run without the lock.

    @property
    def _queries(self) -> Queries:
        return self._store.queries

    def _examine(self, collection: LiveCollection, filter: Filter) -> tuple[Filter, _OwnRow | None]:
        entry = collection.entry
        if (source := collection.source(self._queries.mentions, filter.where)) != f"main.{quote(entry.sql_name)}":
            return Filter(f"_seq IN (SELECT _seq FROM {source} WHERE (\n{filter.where}\n))", filter.params), None
        read = filter
        if filter.having is not None:  # only to be parsed; its "own row" is then the group
            read = Filter(f"(\n{filter.where}\n) AND (\n{filter.having}\n) AND {quote(views.group_column(entry))}")
        references = self._names_in(filter_query(entry.sql_name, read))
        if references is None or (fold(entry.sql_name),) in references - {(fold(n),) for n in views.columns_of(entry)}:
            return filter, None  # the view's own name stands for the whole row, with its recency
        return filter, _own_row({name for names in references for name in names}, entry)

    def _parse(self, query: str) -> frozenset[tuple[str, ...]] | None:
        """The dotted names in a condition, unless it reads other rows, a clock or randomness, or something is wrong."""
        if len(query) > MAX_QUERY_BYTES or "\0" in query or not self._queries.is_repeatable(query):
            return None
        try:
            tree = self._store.database.read(lambda cursor: parse_tree(cursor, query))
        except RecursionError:
            return None
        select = {} if tree["error"] or len(tree["statements"]) != 1 else tree["statements"][0]["node"]
        if select.get("type") != "SELECT_NODE" or select["aggregate_handling"] != "STANDARD_HANDLING":
            return None
        nodes = list(nodes_of(select["where_clause"]))
        classes = {node.get("class") for node in nodes}
        if any(map(select.get, _CLAUSES)) or classes & {"SUBQUERY", "STAR", "POSITIONAL_REFERENCE", "WINDOW"}:
            return None
        return frozenset(tuple(map(fold, node["column_names"])) for node in nodes if node.get("class") == "COLUMN_REF")

    def _prepare_for(self, query: str) -> bool:
        self._store.write_back(self._queries.mentions(query))
        return self._queries.is_repeatable(query)

    def _test_in_tables(self, client: str, query: str, params: Any, first_seq: int) -> Array:
        committer = self._store.committer
        with committer.acknowledged(committer.latest, live=True) as missing:
            return self._queries.matching(client, query, params, first_seq, missing)

    def _test_given(self, client: str, condition: Condition, query: str, given: dict[str, Any]) -> Array:
        """The tables lag the rows, and waiting for them would cost a transaction."""
        if condition.as_meant is None:
            assert condition.own_row and condition.own_row.view
            sql, values = self._queries.as_meant(query, condition.filter.params)
            view = f"main.{quote(condition.collection.entry.sql_name)}"
            condition.as_meant = sql.replace(view, condition.own_row.view, 1), values
        return self._queries.matching_given(client, *condition.as_meant, given)


async def unless_too_early(run: Callable[[], Awaitable[T]], too_early: Callable[[], T | None]) -> T:
    """Fields are learned from rows, so a reader that starts before the writers names some that do not exist yet.

    If a name in a user's SQL is unknown, `too_early` may answer instead.
    """
    try:
        return await run()
    except QueryFailed as error:
        if not str(error).startswith("Binder Error"):
            raise
    if (answer := too_early()) is not None:
        return answer
    try:
        return await run()  # it is a mistake, unless the field has arrived since
    except QueryFailed as error:
        if "Referenced column" in str(error):
            raise QueryFailed(f"{error}\n{_ADVICE}") from None
        if "GROUP BY clause" in str(error) or "WHERE clause cannot contain aggregates" in str(error):
            raise QueryFailed(f"{error}\n{_HAVING_ADVICE}") from None
        raise
