"""An engine whose file is one of a set."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb._core.errors import InvalidInput, StorageFailed
from replaydb._kernel import protocol as p
from replaydb._kernel.collection import LiveCollection
from replaydb._kernel.commit.clients import Client
from replaydb._kernel.dispatch import ON_SHARDS, Call, handles_on_shard
from replaydb._kernel.engine import Engine
from replaydb._kernel.handlers import selection
from replaydb._kernel.kinds import KINDS
from replaydb._kernel.lock import unlocked
from replaydb._kernel.rows.rowset import Watcher
from replaydb._kernel.selectors import Prioritized
from replaydb._kernel.storage.stamps import Stamp, stamp_in


class _Rehearsed(Exception):
    pass


class ShardEngine(Engine):
    """It answers some requests in the way that the router needs to combine them."""

    def stamp(self) -> Stamp | None:
        return self._store.database.read(stamp_in)

    def rehearse(self, request: p.Open | p.Define) -> None:
        """Raise if the change would be refused, and change nothing."""
        with suppress(_Rehearsed), self._store.exclusive() as cursor:
            self._store.registry.change(cursor, request)
            raise _Rehearsed

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._promises: dict[str, _Promise] = {}
        self._handlers = {**self._handlers, **ON_SHARDS, p.Offer: self._offer}

    def exchange(self, client: Client, envelope: p.Envelope) -> p.Reply:
        """A reply that could tell of a change waits until the promises that the change broke have run out."""
        reply = super().exchange(client, envelope)
        messages = [*envelope.writes, *filter(None, [getattr(envelope.request, "sample", envelope.request)])]
        names = {getattr(message, "name", None) for message in messages}
        broken = [promise.broken_until for name, promise in list(self._promises.items()) if names & {name, None}]
        time.sleep(max(0, max(broken, default=0) - time.monotonic()))
        return reply

    def _handle(self, call: Call, request: p.Request[Any]) -> Any:
        if filter := getattr(request, "filter", None):
            with call.store.lock:
                entry = call.store.registry.entry(request.name)  # type: ignore[attr-defined]
            KINDS[entry.kind].check_on_shard(entry, call.store.queries.mentions, filter.where)
        return super()._handle(call, request)

    async def _offer(self, call: Call, request: p.Offer) -> p.Offered:
        sample = request.sample
        if not sample.draws_from_all or sample.maps:
            raise InvalidInput("Only unseeded draws with replacement from all the rows can be offered.")
        collection = call.store.registry.get(sample.name)
        collection.check_shape(sample)
        picked = await selection.pick(call, collection, sample)
        promise = self._promises.setdefault(sample.name, _Promise())
        weight, stamp = await _weigh(call, p.Weigh(sample)), promise.stamp_of(collection, promised=request.promised)
        drawn = await selection.deliver(call, collection, sample, picked) if len(picked.positions) else None
        return p.Offered(weight, drawn, stamp)


class _Promise(Watcher):
    """A reader that fetches ahead is promised that no change to a collection will be acknowledged for a moment.

    Each side measures the moment by its own clock, the reader from before it asked. So it holds across hosts.
    """

    def __init__(self) -> None:
        self.broken_until = self._until = 0.0
        self._stamp = int.from_bytes(os.urandom(6))  # so that another engine's stamps differ

    def stamp_of(self, collection: LiveCollection, *, promised: bool) -> int:
        if self not in collection.rows.watchers:
            collection.rows.watchers.append(self)
        if promised:
            self._until = time.monotonic() + p.PROMISE_SECONDS
        return self._stamp

    def closing(self, *_: object) -> None:
        self._stamp, self.broken_until = self._stamp + 1, self._until

    added = removing = replaced = closing  # type: ignore[assignment]


@handles_on_shard(p.Select)
async def _select(call: Call, request: p.Select) -> p.Drawn:
    """`min_size` is for the whole, so it holds nobody here. Probabilities are over just what Weigh counts."""
    collection = call.store.registry.get(request.name)
    collection.check_shape(request)
    exact = isinstance(request.selector, Prioritized) and not replace(request, seed=None).draws_from_all
    return await selection.deliver(
        call, collection, request, await selection.pick(call, collection, request, exact=exact)
    )


@handles_on_shard(p.Weigh)
async def _weigh(call: Call, request: p.Weigh) -> p.Weight:
    sample = request.sample
    collection, is_prioritized = call.store.registry.get(sample.name), isinstance(sample.selector, Prioritized)
    collection.check_shape(sample)
    if sample.filter is None and not (sample.shape and sample.shape.narrows):
        if not is_prioritized:
            return p.Weight(len(collection))
        tree = collection.priorities.tree()
        return p.Weight(len(collection), tree.total(), tree.least(), collection.priorities.tree_log_scale)
    among = collection.narrowed(sample, await selection.matching(call, collection, sample.filter))
    if not is_prioritized:
        return p.Weight(among.size)
    weights, log_scale = among.weights()
    return p.Weight(among.size, float(weights.sum()), float(weights[weights > 0].min(initial=np.inf)), log_scale)


@handles_on_shard(p.Backup)
async def _backup(call: Call, request: p.Backup) -> None:
    if request.checkpoint is not None:
        raise InvalidInput("backup(at=) is not available on shards, which have no checkpoints. Leave out at=.")
    try:
        (folder := Path(request.destination)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageFailed(
            f"Shards are backed up to a folder, and {folder} cannot be one: {error.strerror}."
        ) from None
    await unlocked(call.store.back_up, folder / call.store.database.path.name)
