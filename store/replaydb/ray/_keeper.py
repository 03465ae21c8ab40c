"""Keeping Ray's autoscaler from removing a node that has shards on its disk.

The autoscaler sees actors and reserved resources, and not files. A shard's own actor ends when its store has been
closed, so a small actor stays behind on each such node for as long as the files do.
"""

from __future__ import annotations

import threading
import time

import ray

from replaydb.ray import _files

_CHECK_SECONDS = 5.0
_LEAST_SHARE = 0.0001  # of a resource that Ray can reserve


def keep(folder: str, node: str) -> None:
    """Start the node's keeper, unless it has one or is the head, which is never removed."""
    resources = _files.live_nodes().get(node)
    if resources is None or _is_head(resources):
        return
    options = {"name": f"{folder}:keeper:{node}", "namespace": _files.NAMESPACE, "lifetime": "detached"}
    # Some autoscalers take a node for idle whose actors reserve nothing. Each node has a resource of its own name.
    own = [name for name in resources if name.startswith("node:") and name != _files.HEAD_RESOURCE]
    placed = {"resources": dict.fromkeys(own, _LEAST_SHARE), "max_restarts": -1, **_files.on(node)}
    ray.remote(NodeKeeper).options(**options, **placed, get_if_exists=True).remote(folder)


def _is_head(resources: dict[str, float]) -> bool:
    return _files.HEAD_RESOURCE in resources


class NodeKeeper:
    def __init__(self, folder: str) -> None:
        threading.Thread(target=_stay, args=(folder, ray.get_runtime_context().current_actor), daemon=True).start()


def _stay(folder: str, me: ray.actor.ActorHandle[NodeKeeper]) -> None:
    while _files.shards_in(folder):
        time.sleep(_CHECK_SECONDS)
    ray.kill(me)
