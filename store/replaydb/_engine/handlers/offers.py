"""Draws that a shard makes before its caller knows how many it needs."""

from replaydb import _protocol as p
from replaydb._core.arrays import Array
from replaydb._engine.dispatch import Call, handles
from replaydb._engine.rows.promises import Promises
from replaydb._engine.rows.rowset import Watcher
from replaydb._errors import InvalidInput


class _Stamper(Watcher):
    def __init__(self, promises: Promises, name: str) -> None:
        self._promises, self._name = promises, name

    def added(self, span: slice) -> None:
        self._promises.changed(self._name)

    def removing(self, positions: Array) -> None:
        self._promises.changed(self._name)

    replaced = removing


@handles(p.Offer)
def offer(call: Call, request: p.Offer) -> p.Offered:
    sample, promises = request.sample, call.store.context.promises
    if not sample.draws_from_all or sample.mapping:
        raise InvalidInput("Only unseeded draws with replacement from all the rows can be offered.")
    collection = call.store.registry.get(sample.name)
    if not any(isinstance(watcher, _Stamper) for watcher in collection.rows.watchers):
        collection.rows.watchers.append(_Stamper(promises, sample.name))
    collection.sampler.prepare(sample)
    weight, stamp = collection.weigh(sample, None), promises.of_rows(sample.name, promised=request.promised)
    return p.Offered(weight, collection.sample(sample, None) if weight.population and sample.count else None, stamp)
