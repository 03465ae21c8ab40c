"""The filters that were used lately, each kept up to date by the cheapest means that its condition allows."""

import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.conditions.simple import simple_test
from replaydb._engine.kinds.buffer import LiveBuffer
from replaydb._engine.kinds.registry import Registry
from replaydb._engine.query import joins
from replaydb._engine.query.filters.columns import condition_in, fields_read, resolved
from replaydb._engine.query.mentions import MAX_QUERY_BYTES, Mentions, parse_tree, remembering
from replaydb._engine.query.queries import Queries, filter_query
from replaydb._engine.rows.context import Context, Stale
from replaydb._engine.selectors.matches import Matches, Untested
from replaydb._engine.storage.database import Database
from replaydb._errors import QueryFailed
from replaydb._protocol import Filter, Places

_MOST_KEPT = 16
_IDLE_SECONDS = 120.0
_TESTED_BYTES = 2**22  # of rows; for more, SQL is quicker since it reads only the columns that it needs
_RETESTS = 2
_RETEST_SECONDS = 1.0  # that an update waits for a filter which earlier updates have made start again


class Selection:
    """One filter on one collection. It needs the lock, and calling it gives the positions that it allows.

    A condition that reads only its own row is tested on new and updated rows alone: in numpy if it is simple, and
    otherwise in SQL. Any other is tested on all the rows whenever anything in the store has changed.
    """

    def __init__(self, collection: LiveBuffer, filter: Filter, condition: Any) -> None:
        entry = collection.entry
        self.collection, self.filter = collection, filter
        self.tested_at = -1  # the committer's version
        self.users, self.used_at = 0, time.monotonic()
        self.is_repeated = False
        fields = fields_read(condition, entry) if condition else None
        self.is_by_row = fields is not None
        self._condition = resolved(condition, filter.params, entry) if self.is_by_row else None
        self._test = simple_test(self._condition) if self._condition else None
        ranked_by = {(entry.settings.score,)} if entry.settings.score else set()
        self.matches = Matches(collection.rows, collection.priorities, None if fields is None else fields | ranked_by)

    def __call__(self) -> Array:
        self.catch_up()
        return self.matches.positions()

    def best(self, count: int) -> Array:
        """Enough of the allowed positions to have the best `count` among them."""
        if not self.is_by_row or self.collection.best_rows is None:
            return self()
        self.catch_up()
        return self.matches.best(count, self.collection.best_rows)

    @functools.cached_property
    def _encoded(self) -> bytes:
        return msgspec.msgpack.encode(self._condition)

    def share(self, places: Places) -> None:
        """Where that pays, let the client who is told of these places make the next draws by itself."""
        if self._test is not None and self.matches.is_current:
            self.collection.sharing.mark(self.matches, self._encoded, places)

    def catch_up(self) -> bool:
        """Test what can be tested without SQL. Returns whether that leaves no row untested."""
        matches, rowset = self.matches, self.collection.rows
        if self._test is None:  # even with no rows, SQL must see it once, to say what is wrong with it
            return self.is_by_row and self.tested_at >= 0 and matches.is_current
        if matches.is_current:
            return True
        untested = matches.untested()
        count = rowset.index.end - rowset.index.first_from(untested.first_seq) + len(untested.changed)
        if count * rowset.nbytes > _TESTED_BYTES * len(rowset):
            return False
        tested = matches.positions_of(untested)
        live = tested[self.collection.drawable().take(tested)]
        if (rows := rowset.read_cached(live)) is None or (met := self._test(rows)) is None:
            return False
        matches.answer(untested, tested, live[met])
        return True

    def learn(self, untested: Untested, seqs: Array) -> None:
        """Of the rows that were untested, SQL has selected those with these arrival numbers, which are in order."""
        collection, index = self.collection, self.collection.index
        seqs = seqs[: seqs.searchsorted(untested.next_seq)]
        if len(untested.changed):  # the query covered all that lie between them
            seqs = seqs[(seqs >= untested.first_seq) | np.isin(seqs, untested.changed)]
        found = index.find_seqs(seqs)
        found = found[(found >= 0) & collection.drawable().take(found, mode="clip")] if index.end else found[:0]
        tested = self.matches.positions_of(untested) if untested.first_seq else slice(None)
        self.matches.answer(untested, tested, found)


class Filters:
    def __init__(
        self, context: Context, registry: Registry, database: Database, queries: Queries,
        write_back: Callable[[Mentions], None],
    ) -> None:  # fmt: skip
        self._context, self._committer, self._lock = context, context.committer, context.committer.lock
        self._registry, self._database, self._queries, self._write_back = registry, database, queries, write_back
        self._kept: OrderedDict[bytes, Selection] = OrderedDict()
        self.retesting: list[str] = []  # the names of the collections
        self._retested = threading.Condition(self._lock)
        self._condition = remembering(self._parse)

    @contextmanager
    def applied(self, client: str, name: str, filter: Filter, *, retest: bool = True) -> Iterator[Selection]:
        """Hold the lock, with every row tested that was there when this was called. It is called without the lock.

        With `retest`, rows that are updated while SQL runs are tested again, for a caller that returns their values.
        """
        key = msgspec.msgpack.encode([name, filter])
        with self._lock:
            selection = self._selection(key, name, filter)
            selection.users, nbytes = selection.users + 1, selection.matches.nbytes
            try:
                if not selection.catch_up():
                    self._test_in_sql(client, selection)
                    if retest and selection.matches.is_in_doubt:
                        self._retest(client, name, selection)
                yield selection
            except QueryFailed:  # it may name a field that is yet to come, and must then be looked at afresh
                if selection.users == 1 and self._kept.get(key) is selection:
                    self._kept.pop(key).matches.close()
                raise
            finally:
                selection.users, selection.used_at = selection.users - 1, time.monotonic()
                if selection.matches.nbytes != nbytes or len(self._kept) > _MOST_KEPT:
                    self._trim()

    def _retest(self, client: str, name: str, selection: Selection) -> None:
        """Updates wait meanwhile, or the rows that a busy writer keeps changing would never be selected."""
        self.retesting.append(name)
        try:
            for _ in range(_RETESTS):
                if selection.matches.is_in_doubt and not selection.catch_up():
                    self._test_in_sql(client, selection)
        finally:
            self.retesting.remove(name)
            self._retested.notify_all()

    def await_retests(self, names: Collection[str]) -> None:
        """Before these collections' rows get new values. It needs the lock, and may release it meanwhile."""
        self._retested.wait_for(lambda: not any(name in names for name in self.retesting), _RETEST_SECONDS)

    def _selection(self, key: bytes, name: str, filter: Filter) -> Selection:
        collection = self._registry.get(name)
        if (selection := self._kept.get(key)) is None or selection.collection is not collection:
            with self._unlocked(collection):
                filter = joins.on_the_pool(collection.entry, self._queries.mentions, filter)
                condition = self._condition(filter_query(collection.entry.sql_name, filter))
            if (selection := self._kept.get(key)) is None or selection.collection is not collection:
                selection = self._kept[key] = Selection(collection, filter, condition)
        else:
            selection.is_repeated = True
        self._kept.move_to_end(key)
        return selection

    def _test_in_sql(self, client: str, selection: Selection) -> None:
        collection, committer, queries = selection.collection, self._committer, self._queries
        view, filter = collection.entry.sql_name, selection.filter
        if not selection.is_by_row:
            with self._unlocked(collection):
                self._write_back(queries.mentions(query := filter_query(view, filter)))
                is_repeatable = queries.is_repeatable(query)
            if is_repeatable and selection.tested_at == committer.version:
                return
        untested, version = selection.matches.untested(everything=not selection.is_by_row), committer.version
        first_seq = int(untested.changed.min(initial=untested.first_seq))
        with self._unlocked(collection), committer.acknowledged(committer.latest, live=True) as missing:
            seqs = queries.matching(client, view, filter, first_seq, missing)
        selection.learn(untested, seqs)
        selection.tested_at = max(selection.tested_at, version)

    @contextmanager
    def _unlocked(self, collection: LiveBuffer) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()
        if collection.rows.closed:
            raise Stale

    def _trim(self) -> None:
        """Those that were used only once go first. The latest stays however large it is."""
        nbytes = sum(selection.matches.nbytes for selection in self._kept.values())
        for key, selection in sorted(list(self._kept.items())[:-1], key=lambda item: item[1].is_repeated):
            if (len(self._kept) > _MOST_KEPT or nbytes > self._context.memory.limit // 8) and not selection.users:
                nbytes -= selection.matches.nbytes
                self._kept.pop(key).matches.close()
        self._context.memory.need(self, sum(selection.matches.list_bytes for selection in self._kept.values()))

    def __len__(self) -> int:
        return len(self._kept)

    def tidy(self) -> None:
        """Forget those that nobody uses any more, since each costs every write a little. It needs the lock."""
        for key, selection in list(self._kept.items()):
            is_idle = selection.collection.rows.closed or time.monotonic() - selection.used_at > _IDLE_SECONDS
            if is_idle and not selection.users:
                self._kept.pop(key).matches.close()
        self._trim()

    def _parse(self, query: str) -> Any:
        """The condition's parse tree, unless it has a clock or randomness in it, or something is wrong with it."""
        if len(query) > MAX_QUERY_BYTES or "\0" in query or not self._queries.is_repeatable(query):
            return None
        try:
            return condition_in(self._database.read(lambda cursor: parse_tree(cursor, query)))
        except RecursionError:
            return None
