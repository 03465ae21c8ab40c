"""Staged and pinned rows across shards."""

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import from_bytes
from replaydb._features.buffers import messages as m
from replaydb._kernel import protocol as p
from replaydb._transport.shards.router import Router, routes

routes(m.Refresh)(Router.summed)


@routes(m.Pin)
def pin(router: Router, request: m.Pin) -> int:
    """Rows that are held fit their shards' limits already, so only a missing one can be refused."""
    wanted = from_bytes(request.ids, "int64")
    held = [from_bytes(ids, "int64") for ids in router.group.all(p.ListIds(request.name))]
    if request.pinned and len(missing := np.setdiff1d(wanted, np.concatenate(held))):
        router.group.first.call(replace(request, ids=missing.tobytes()))  # for its refusal
    shares = (np.intersect1d(wanted, ids).tobytes() for ids in held)
    return sum(router.group.some({shard: replace(request, ids=ids) for shard, ids in enumerate(shares)}))
