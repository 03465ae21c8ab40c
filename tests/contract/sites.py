"""The kinds of connection that the contract suite runs against. A site is one store that can be reopened."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import replaydb
from ray_cluster import ray_cluster
from replaydb._transport.shards.placing import Placer
from served import Served


@contextmanager
def local(folder, in_process):
    yield partial(replaydb.open, folder / "store.duckdb", in_process=in_process)


@contextmanager
def tcp(folder):
    with Served(folder) as server:
        yield server.open


@contextmanager
def shards(folder):
    # Dealing starts at the first shard, so that who is evicted does not depend on the ids that earlier tests used.
    with ray_cluster(), mock.patch.object(Placer, "_first_turn", return_value=0):
        import replaydb.ray

        yield partial(replaydb.ray.open, folder / "store", shards=3)


# Each makes, in a folder, a function that opens the same store again and takes `readonly`.
SITES = {
    "in_process": partial(local, in_process=True),
    "owner": partial(local, in_process=False),
    "tcp": tcp,
    "ray": shards,
}
