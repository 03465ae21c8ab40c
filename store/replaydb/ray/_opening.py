"""Opening a sharded store."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import ray

from replaydb._core import arguments
from replaydb._core.errors import ConnectionFailed, InvalidInput
from replaydb._core.shard_limits import MAX_SHARDS
from replaydb._core.sizes import Size
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._store.handle import Store
from replaydb._transport.address import memory_bytes, resolved
from replaydb._transport.interface import Address, Connection
from replaydb._transport.session import RECONNECT_SECONDS, Session
from replaydb._transport.shards.router import Router
from replaydb.ray import _files
from replaydb.ray._actor import ActorOptions
from replaydb.ray._link import ActorLink, Cluster, running_count


@dataclass(frozen=True)
class RayAddress(Address):
    cluster: str
    options: ActorOptions
    patience: float

    @property
    def location(self) -> str:
        return f"{self.options.folder} ({self.options.shards} shards on Ray)"

    def connect(self, *, create: bool, homes: _files.Homes | None = None) -> Connection:
        cluster = Cluster(self.cluster, self.options, homes)
        links = [ActorLink(cluster, number) for number in range(self.options.shards)]
        sessions = [Session(self, link, self.patience) for link in links]
        router = Router(sessions, lambda number, request: links[number].rehearse(request), self.options.memory_limit)
        return cast(Connection, router)  # it computes two attributes that nobody assigns


def open(
    folder: str | os.PathLike[str], readonly: bool = False, memory_limit: Size = DEFAULT_MEMORY_LIMIT, *,
    shards: int | None = None, nodes: Sequence[str] | None = None, lease: float = 60.0,
    reconnect: float | None = RECONNECT_SECONDS,
) -> Store:  # fmt: skip
    """Open a sharded store on the Ray cluster that this process has joined. It gives an ordinary `Store`.

    >>> store = replaydb.ray.open("/local/run", shards=8)  # doctest: +SKIP

    Args:
        folder: Where each node keeps its shards, on its own disk.
        readonly: Whether to refuse every write.
        memory_limit: The memory of each shard. The first opener sets it.
        shards: How many shards to make, if there has never been a store there. Omit it to resume.
        nodes: Ray's ids of the nodes over which a new store is spread. By default, all.
        lease: The seconds of silence after which a client on another host loses its claims. The first opener sets it.
        reconnect: How many seconds a call waits for a shard that has gone away.

    Raises:
        ConnectionFailed: If Ray is not initialized, or a shard cannot be reached.
    """
    readonly, path, memory = arguments.flag("readonly", readonly), str(resolved(folder)), memory_bytes(memory_limit)
    wanted = None if shards is None else arguments.whole("shards", shards, 1, MAX_SHARDS)
    lease, patience = arguments.number("lease", lease, 2, 30 * 86400), arguments.seconds("reconnect", reconnect)
    if not ray.is_initialized():
        raise ConnectionFailed("This process has joined no Ray cluster. Call ray.init() first.")
    homes = None
    if (count := running_count(path)) is None:
        homes = _files.locate(path, None if readonly else wanted, nodes)
        count = len(homes)
        if not readonly:
            _files.mark(path, count)
    if wanted not in (None, count):
        raise InvalidInput(f"{path} has {count} shards, not {wanted}, and the number cannot change. Omit shards=.")
    address = RayAddress(
        readonly, ray.get_runtime_context().gcs_address, ActorOptions(path, count, memory, lease), patience
    )
    connection = address.connect(create=False, homes=homes)
    try:
        connection.flush()  # so that a missing or foreign shard fails here, and not at first use
    except BaseException:
        connection.abort()
        raise
    return Store(connection)
