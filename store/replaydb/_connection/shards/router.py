"""The connection that handles use for a sharded store."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from msgspec.structs import replace

from replaydb import _protocol as p
from replaydb._connection.session import Session
from replaydb._connection.shards.ahead import SamplesAhead
from replaydb._connection.shards.catalog import Catalog, Rehearse
from replaydb._connection.shards.group import Group
from replaydb._connection.shards.history import ShardHistory
from replaydb._connection.shards.placing import Placer, priorities_of
from replaydb._connection.shards.reading import ShardReader, check_filter
from replaydb._connection.shards.sampling import POLL_SECONDS, ShardSampler
from replaydb._core.rows.layout import Packed
from replaydb._errors import Error, InvalidInput, QueryFailed, StorageFailed, Timeout

T = TypeVar("T")

# Requests that shards cannot answer, as users know them.
_CALLS: dict[type, str] = {p.LeaseRows: "take()", p.SampleGroups: "sample(groups=True)", p.Restore: "restore()"}


class Router:
    """The first shard also gives out ids, lists the collections and holds `db.state`."""

    def __init__(self, sessions: Sequence[Session], rehearse: Rehearse, memory: int) -> None:
        self.address = sessions[0].address
        self._group = group = Group(sessions)
        self._catalog = catalog = Catalog(group, rehearse)
        self._placer, self._memory = Placer(group.count, catalog.evicts_worst), memory
        self._results: dict[str, Iterator[p.Page]] = {}
        self._spooled: dict[str, Counter[int]] = {}
        reader, sampler = ShardReader(group, catalog), ShardSampler(group, catalog)
        self._ahead = SamplesAhead(group, sampler)
        history = ShardHistory(group, catalog, self._placer)
        self._routes: dict[type, Callable[[Any], Any]] = {
            **dict.fromkeys((p.ListNames, p.ReserveIds, p.GetState, p.ListState), group.first.call),
            **dict.fromkeys((p.Clear, p.Compact, p.Backup, p.Prefetch, p.Flush), self._everywhere),
            **dict.fromkeys((p.Lookup, p.Contains), lambda r: sessions[self._placer.of_digest(r.digest)].call(r)),
            p.Claim: lambda request: sessions[self._placer.of_action(request.action)].call(request),
            p.Enqueue: history.enqueue,
            p.ListResults: history.list_results, p.GetResults: history.get_results, p.Pareto: history.pareto,
            p.Ancestry: history.ancestry, p.Withdraw: history.withdraw, p.Elites: history.elites,
            **dict.fromkeys((p.TopBy, p.WeightedSample), history.refuse_expression),
            **dict.fromkeys((p.Refresh, p.CountDoomed, p.Promise), lambda request: sum(group.all(request))),
            **dict.fromkeys((p.Dequeue, p.Update, p.Delete), lambda request: sum(group.all(request))),
            p.Open: catalog.open, p.Define: catalog.define, p.Drop: catalog.drop,
            p.GetStats: catalog.stats, p.Summarize: catalog.summarize, p.Check: catalog.check,
            p.Get: reader.get, p.ListIds: reader.ids, p.TopK: reader.top_k, p.Nearest: reader.nearest,
            p.BestResults: reader.top_k, p.Recent: reader.recent,
            p.Sample: self._ahead.sample, p.AwaitRows: sampler.await_rows,
            p.Take: self._take, p.Record: self._record, p.SetState: self._set_state,
            p.ListStudies: _refuse_studies,
            p.Query: self._query, p.NextPage: self._next_page, p.Cancel: self._cancel,
            p.Spool: self._spool, p.ApplySpool: self._apply_spool,
        }  # fmt: skip

    @property
    def client(self) -> str:
        return self._group.first.client

    @property
    def settings_version(self) -> int:
        return self._catalog.version

    @property
    def reopens(self) -> bool:
        return self._group.first.reopens

    @reopens.setter
    def reopens(self, value: bool) -> None:
        for session in self._group.sessions:
            session.reopens = value

    def call(self, request: p.Request[T]) -> T:
        if (route := self._routes.get(type(request))) is None:
            asked = _CALLS.get(type(request), type(request).__name__)
            raise InvalidInput(f"A sharded store cannot answer {asked}. Merge it into one file first.")
        if filter := getattr(request, "filter", None):
            check_filter(filter)
        result: T = route(request)
        return result

    def _everywhere(self, request: p.Request[None]) -> None:
        self._group.all(request)

    # Writes

    def take_ids(self, count: int) -> int:
        for session in self._group.sessions[1:]:
            session.take_ids(0)  # which asks nobody, but raises if an earlier write has failed there
        return self._group.first.take_ids(count)

    def stage(
        self, name: str, layout: bytes, ids: bytes, records: bytes, blobs: Sequence[list[bytes]],
        stream: str | None = None, priorities: bytes | None = None,
    ) -> None:  # fmt: skip
        self._catalog.check_size(name, rows := Packed(layout, ids, records, list(blobs)))
        for shard, part in self._placer.rows(name, rows, stream).items():
            share = priorities and priorities_of(part, rows, priorities)
            self._group.sessions[shard].stage(name, layout, part.ids, part.records, part.blobs, stream, share)
        self._placer.forget_ended(name, rows)
        self._ahead.writes[name] += 1

    def _parts(self, write: p.AnyWrite) -> Mapping[int, p.AnyWrite]:
        match write:
            case p.Append():
                self._catalog.check_size(write.name, write.rows)
                return self._placer.appends(write)
            case p.MarkEpisode():
                return {self._placer.of_mark(write): write}
            case p.Revisit():
                return {self._placer.of_action(write.action): write}
        return dict.fromkeys(range(self._group.count), write)  # a shard skips ids and claims that it does not hold

    def submit(self, write: p.AnyWrite) -> None:
        for shard, part in self._parts(write).items():
            self._group.sessions[shard].submit(part)
        self._ahead.writes[write.name] += 1

    def post(self, write: p.AnyWrite) -> None:
        self.apply(write)

    def apply(self, write: p.AnyWrite) -> Any:
        parts = self._parts(write)
        results: dict[int, Any] = {}

        def apply(shard: int) -> None:
            results[shard] = self._group.sessions[shard].apply(parts[shard])

        try:
            self._group.each(apply, parts)
        except Error as error:
            if results and isinstance(write, p.Append):
                raise StorageFailed(
                    f"Shards {sorted(results)} staged their part of these rows, and another refused its own: {error} "
                    "No transaction spans shards, so a repeat would double that part."
                ) from None
            raise
        return None if None in results.values() else sum(results.values())

    def _record(self, request: p.Record) -> p.Texts | None:
        """The state follows the result, so that after a crash it is never ahead of it."""
        self._catalog.check_size(request.name, request.rows)
        notes = self._group.some(self._placer.records(request))
        if request.state:
            self._set_state(p.SetState(p.USER_STATE, request.state))
        return next(filter(None, notes), None)

    def _set_state(self, request: p.SetState) -> None:
        self.flush()  # as on one store, state that is durable implies the writes before it
        self._group.first.call(request)

    def _take(self, request: p.Take) -> p.Granted | p.Held | None:
        held = None
        for shard in self._placer.round_from(request.token):
            answer = self._group.sessions[shard].call(replace(request, wait=0))
            if isinstance(answer, p.Granted):
                return answer
            held = held or answer
        time.sleep(min(request.wait, POLL_SECONDS) if held else 0)
        return held

    def _spool(self, request: p.Spool) -> None:
        parts: Mapping[int, Any]
        match change := request.change:
            case p.Open():
                parts = {shard: self._catalog.share(change, shard) for shard in range(self._group.count)}
            case p.Append():
                parts = self._placer.appends(change) if change.stream is None else self._placer.imported(change)
            case p.Record():
                parts = self._placer.records(change)
            case _:
                parts = dict.fromkeys(range(self._group.count if isinstance(change, p.Define) else 1), change)
        counts = self._spooled.setdefault(request.token, Counter())
        self._group.some({n: p.Spool(request.token, counts[n], part, request.lock) for n, part in parts.items()})
        counts.update(parts.keys())

    def _apply_spool(self, request: p.ApplySpool) -> None:
        counts, applied = self._spooled.pop(request.token, Counter()), []

        def apply(shard: int) -> None:
            if counts[shard]:
                self._group.sessions[shard].call(p.ApplySpool(request.token, counts[shard]))
                applied.append(shard)

        try:
            self._group.first_last(apply)
        except Error as error:
            if not applied:
                raise
            raise StorageFailed(
                f"Shards {sorted(applied)} took their part, and another failed: {error} No transaction spans "
                "shards, so drop or clear the collection before you repeat this."
            ) from None

    # SQL

    def _query(self, query: p.Query) -> p.Page:
        from replaydb._engine.query import cross_shard

        deadline = time.monotonic() + query.timeout
        late = Timeout(f"The query took over {query.timeout:g} s and was stopped. Narrow it, or raise timeout.")

        def left() -> float:
            if (seconds := deadline - time.monotonic()) <= 0:
                raise late
            return seconds

        def fetch(sql: str, everywhere: bool) -> Iterator[bytes]:
            token, shards = os.urandom(10).hex(), list(range(self._group.count if everywhere else 1))
            request: p.Request[p.Page] = p.Query(token, sql, None, {}, left())
            try:
                while shards:
                    pages = self._group.some(dict.fromkeys(shards, request))
                    shards, request = [s for s, page in zip(shards, pages, strict=True) if page.more], p.NextPage(token)
                    yield from (page.arrow for page in pages)
                    left()
            finally:
                with suppress(Error):
                    self._group.some(dict.fromkeys(shards, p.Cancel(token)))

        self._group.first.call(p.ListNames("episodes"))  # a closed store must say so, whatever the query reads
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
        self._group.some(dict.fromkeys(self._spooled.pop(request.token or "", ()), request))

    # The end

    def push(self) -> None:
        for session in self._group.sessions:
            session.push()

    def flush(self) -> None:
        self._group.each(lambda shard: self._group.sessions[shard].flush())

    def close(self) -> None:
        self._group.each(lambda shard: self._group.sessions[shard].close())
        self._results.clear()
        self._ahead.forget()
        self._group.rest()

    def abort(self) -> None:
        for session in self._group.sessions:
            session.abort()
        self._group.rest()


def _refuse_studies(request: p.ListStudies) -> None:
    raise InvalidInput("A sharded store cannot hold Optuna's studies. Give one file, or a replaydb:// address.")
