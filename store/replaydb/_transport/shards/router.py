"""The connection that handles use for a sharded store."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from replaydb._core import features
from replaydb._core.errors import Error, InvalidInput, QueryFailed, StorageFailed, Timeout
from replaydb._core.rows.layout import Packed
from replaydb._kernel import protocol as p
from replaydb._kernel.selectors import Best, Elites, Prioritized, Uniform
from replaydb._transport.interface import Streams
from replaydb._transport.session import Session
from replaydb._transport.shards.ahead import SamplesAhead
from replaydb._transport.shards.catalog import Catalog, Rehearse
from replaydb._transport.shards.group import Group
from replaydb._transport.shards.placing import Placer, priorities_of
from replaydb._transport.shards.reading import ShardReader, check_filter, no_expressions
from replaydb._transport.shards.sampling import ShardSampler

T = TypeVar("T")

_ROUTES, _PLACES = p.Registered(), p.Registered()

routes = _ROUTES.decorator  # how shards answer a feature's request; it takes the router and the request
places = _PLACES.decorator  # each shard's part of a feature's write or spooled change, in the same way


class Router:
    """The first shard also gives out ids, lists the collections and holds `db.state`."""

    def __init__(self, sessions: Sequence[Session], rehearse: Rehearse, memory: int) -> None:
        self.address = sessions[0].address
        features.load("shards")
        self.group = group = Group(sessions)
        self.catalog = catalog = Catalog(group, rehearse)
        self.placer, self._memory = Placer(group.count, catalog.evicts_worst), memory
        self._results: dict[str, Iterator[p.Page]] = {}
        self._spooled: dict[str, Counter[int]] = {}
        self.reader, sampler = ShardReader(group, catalog), ShardSampler(group, catalog)
        self._ahead = SamplesAhead(group, sampler)
        self._routes: dict[type, Callable[[Any], Any]] = {
            **dict.fromkeys((p.ListNames, p.ReserveIds, p.GetState, p.ListState), group.first.call),
            **dict.fromkeys((p.Clear, p.Compact, p.Backup, p.Prefetch, p.Flush), self._everywhere),
            **dict.fromkeys((p.CountDoomed, p.Update, p.Delete), self.summed),
            p.Open: catalog.open, p.Define: catalog.define, p.Drop: catalog.drop,
            p.GetStats: catalog.stats, p.Summarize: catalog.summarize, p.Check: catalog.check,
            p.Get: self.reader.get, p.ListIds: self.reader.ids,
            p.Select: self._select, p.AwaitRows: sampler.await_rows, p.SetState: self._set_state,
            p.Query: self._query, p.NextPage: self._next_page, p.Cancel: self._cancel,
            p.Spool: self._spool, p.ApplySpool: self._apply_spool,
            **{kind: partial(route, self) for kind, route in _ROUTES.items()},
        }  # fmt: skip

    @property
    def client(self) -> str:
        return self.group.first.client

    @property
    def settings_version(self) -> int:
        return self.catalog.version

    @property
    def reopens(self) -> bool:
        return self.group.first.reopens

    @reopens.setter
    def reopens(self, value: bool) -> None:
        for session in self.group.sessions:
            session.reopens = value

    def call(self, request: p.Request[T]) -> T:
        if (route := self._routes.get(type(request))) is None:
            raise _cannot_answer(request.call or type(request).__name__)
        if filter := getattr(request, "filter", None):
            check_filter(filter)
        result: T = route(request)
        return result

    def _select(self, request: p.Select) -> p.Drawn | p.Held:
        selector = request.selector
        if selector.sql:
            raise no_expressions(f"{'sample' if selector.draws else 'top_k'}({selector.sql[0]})")
        if asked := request.shape and request.shape.not_on_shards:
            raise _cannot_answer(asked)
        if isinstance(selector, Best | Elites):
            return self.reader.top_k(request, by_niche=isinstance(selector, Elites))
        if not isinstance(selector, Uniform | Prioritized):
            raise _cannot_answer(type(selector).__name__)
        return self._ahead.sample(request)

    def summed(self, request: p.Request[int]) -> int:
        return sum(self.group.all(request))

    def _everywhere(self, request: p.Request[None]) -> None:
        self.group.all(request)

    # Writes

    def take_ids(self, count: int) -> int:
        for session in self.group.sessions[1:]:
            session.take_ids(0)  # which asks nobody, but raises if an earlier write has failed there
        return self.group.first.take_ids(count)

    def stage(
        self, name: str, layout: bytes, ids: bytes, records: bytes, blobs: Sequence[list[bytes]],
        stream: str | None = None, priorities: bytes | None = None, placed_by: Streams | None = None,
    ) -> None:  # fmt: skip
        self.catalog.check_size(name, rows := Packed(layout, ids, records, list(blobs)))
        for shard, part in self.placer.rows(name, rows, placed_by if stream is None else (stream, None)).items():
            share = priorities and priorities_of(part, rows, priorities)
            self.group.sessions[shard].stage(name, layout, part.ids, part.records, part.blobs, stream, share)
        self._ahead.writes[name] += 1

    def _parts(self, write: p.Write) -> Mapping[int, p.Write]:
        if isinstance(write, p.Append):
            self.catalog.check_size(write.name, write.rows)
            return self.placer.appends(write)
        if place := _PLACES.get(type(write)):
            return dict(place(self, write))
        return dict.fromkeys(range(self.group.count), write)  # a shard skips ids and claims that it does not hold

    def submit(self, write: p.Write) -> None:
        for shard, part in self._parts(write).items():
            self.group.sessions[shard].submit(part)
        self._ahead.writes[write.name] += 1

    def post(self, write: p.Write) -> None:
        self.apply(write)

    def apply(self, write: p.Write) -> Any:
        parts = self._parts(write)
        results: dict[int, Any] = {}

        def apply(shard: int) -> None:
            results[shard] = self.group.sessions[shard].apply(parts[shard])

        try:
            self.group.each(apply, parts)
        except Error as error:
            if results and isinstance(write, p.Append):
                raise StorageFailed(
                    f"Shards {sorted(results)} staged their part of these rows, and another refused its own: {error} "
                    "No transaction spans shards, so a repeat would double that part."
                ) from None
            raise
        return None if None in results.values() else sum(results.values())

    def _set_state(self, request: p.SetState) -> None:
        self.flush()  # as on one store, state that is durable implies the writes before it
        self.group.first.call(request)

    def _spool(self, request: p.Spool) -> None:
        parts: Mapping[int, Any]
        match change := request.change:
            case p.Open():
                parts = {shard: self.catalog.share(change, shard) for shard in range(self.group.count)}
            case p.Append():
                parts = self.placer.appends(change) if change.stream is None else self.placer.imported(change)
            case _ if type(change) in _PLACES:
                parts = _PLACES[type(change)](self, change)
            case _:
                parts = dict.fromkeys(range(self.group.count if isinstance(change, p.Define) else 1), change)
        counts = self._spooled.setdefault(request.token, Counter())
        self.group.some({n: p.Spool(request.token, counts[n], part, request.lock) for n, part in parts.items()})
        counts.update(parts.keys())

    def _apply_spool(self, request: p.ApplySpool) -> None:
        counts, applied = self._spooled.pop(request.token, Counter()), []

        def apply(shard: int) -> None:
            if counts[shard]:
                self.group.sessions[shard].call(p.ApplySpool(request.token, counts[shard]))
                applied.append(shard)

        try:
            self.group.first_last(apply)
        except Error as error:
            if not applied:
                raise
            raise StorageFailed(
                f"Shards {sorted(applied)} took their part, and another failed: {error} No transaction spans "
                "shards, so drop or clear the collection before you repeat this."
            ) from None

    # SQL

    def _query(self, query: p.Query) -> p.Page:
        from replaydb._kernel.query import cross_shard

        deadline = time.monotonic() + query.timeout
        late = Timeout(f"The query took over {query.timeout:g} s and was stopped. Narrow it, or raise timeout.")

        def left() -> float:
            if (seconds := deadline - time.monotonic()) <= 0:
                raise late
            return seconds

        def fetch(sql: str, everywhere: bool) -> Iterator[bytes]:
            token, shards = os.urandom(10).hex(), list(range(self.group.count if everywhere else 1))
            request: p.Request[p.Page] = p.Query(token, sql, None, {}, left())
            try:
                while shards:
                    pages = self.group.some(dict.fromkeys(shards, request))
                    shards, request = [s for s, page in zip(shards, pages, strict=True) if page.more], p.NextPage(token)
                    yield from (page.arrow for page in pages)
                    left()
            finally:
                with suppress(Error):
                    self.group.some(dict.fromkeys(shards, p.Cancel(token)))

        self.group.first.call(p.ListNames("episodes"))  # a closed store must say so, whatever the query reads
        self._results[query.token] = cross_shard.run(query, fetch, self._memory)
        try:
            return self._next_page(p.NextPage(query.token))
        except Timeout:
            raise late from None

    def _next_page(self, request: p.NextPage) -> p.Page:
        if (pages := self._results.pop(request.token, None)) is None:
            raise QueryFailed("The rest of the result is gone, since the store was closed. Run the query again.")
        if (page := next(pages)).more:
            self._results[request.token] = pages
        return page

    def _cancel(self, request: p.Cancel) -> None:
        self._results.pop(request.token or "", None)
        self.group.some(dict.fromkeys(self._spooled.pop(request.token or "", ()), request))

    # The end

    def push(self) -> None:
        for session in self.group.sessions:
            session.push()

    def flush(self) -> None:
        self.group.each(lambda shard: self.group.sessions[shard].flush())

    def close(self) -> None:
        self.group.each(lambda shard: self.group.sessions[shard].close())
        self._results.clear()
        self._ahead.forget()
        self.group.rest()

    def abort(self) -> None:
        for session in self.group.sessions:
            session.abort()
        self.group.rest()


def _cannot_answer(asked: str) -> InvalidInput:
    return InvalidInput(f"A sharded store cannot answer {asked}. Merge it into one file first.")
