"""Finding the nodes that hold a store's files, and making a new store's.

The files alone say where each shard is. A marker on the head node says only that the store exists, so that one whose
nodes have all gone is not made again, empty.
"""

import logging
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from replaydb._core.errors import BadFile, ConnectionFailed, Error, FileMissing, InvalidInput, StorageFailed
from replaydb._core.shard_limits import FILE_NAME, file_name

NAMESPACE = "replaydb"
HEAD_RESOURCE = "node:__internal_head__"

Homes = list[str]  # the id of each shard's node
Survey = dict[tuple[int, int], dict[str, int]]  # by a shard's number and count: its file's inode on each node

_TASK_SECONDS = 600.0
_MARKER = "shards.txt"


def on(node: str) -> dict[str, Any]:
    """Options for a task or actor. It reserves no CPU, so a cluster full of workers cannot starve its store."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _run(work: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Each call is a node and then the arguments."""
    task = ray.remote(work)
    return _results([task.options(**on(node)).remote(*arguments) for node, *arguments in calls])


def _results(references: list[Any]) -> list[Any]:
    try:
        return ray.get(references, timeout=_TASK_SECONDS)
    except RayTaskError as error:
        if isinstance(cause := error.cause, Error):
            raise cause from None
        kind = StorageFailed if isinstance(cause, OSError) else ConnectionFailed
        raise kind(f"A Ray node failed: {cause}. Each needs replaydb, and the right to use the folder.") from None
    except RayError as error:
        raise ConnectionFailed(f"Could not reach all of Ray's nodes: {error}") from error


def live_nodes() -> dict[str, dict[str, float]]:
    """The resources of each, by its id."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}


def shards_in(folder: str) -> list[tuple[int, int, int]]:
    """The number, count and inode of each shard on this node."""
    files = ((FILE_NAME.fullmatch(file.name), file) for file in Path(folder).glob("shard-*"))
    return [(int(name[1]), int(name[2]), file.stat().st_ino) for name, file in files if name]


def survey(folder: str) -> Survey:
    found: Survey = defaultdict(dict)
    nodes = sorted(live_nodes())
    for node, files in zip(nodes, _run(shards_in, [(node, folder) for node in nodes]), strict=True):
        for number, count, inode in files:
            found[number, count][node] = inode
    return dict(found)


def home_of(found: Survey, folder: str, number: int, count: int) -> str:
    path = Path(folder) / file_name(number, count)
    if not (copies := found.get((number, count))):
        raise FileMissing(
            f"Shard {number} of {count} is missing: no live Ray node has {path}. "
            "Bring its node back, or put the file on any node."
        )
    if len(set(copies.values())) > 1:
        raise BadFile(f"Nodes {', '.join(copies)} have different copies of {path}. Remove all but the newest.")
    return sorted(copies)[number % len(copies)]  # nodes that share a disk all see it


def _homes(found: Survey, folder: str) -> Homes:
    if not (counts := {count for _, count in found}):
        raise FileMissing(f"No live Ray node has shards in {folder}. Give shards= to create a store.")
    if len(counts) > 1:
        raise BadFile(f"{folder} holds sets of {sorted(counts)} shards. Give each store a folder of its own.")
    (count,) = counts
    return [home_of(found, folder, number, count) for number in range(count)]


def _heads() -> list[str]:
    return [node for node, resources in live_nodes().items() if HEAD_RESOURCE in resources]


def mark(folder: str, count: int) -> None:
    """Record on the head node that the store exists."""
    try:
        _run(_write_marker, [(node, folder, count) for node in _heads()])
    except StorageFailed as error:  # the folder may be one that only the workers have
        logging.getLogger("replaydb").warning(
            "The head node cannot record that %s exists, so omit shards= when you resume it: %s", folder, error
        )


def _write_marker(folder: str, count: int) -> None:
    if not (marker := Path(folder) / _MARKER).exists():
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.write_text(f"A replaydb store has {count} shards in this folder, on the nodes of a Ray cluster.\n")


def _check_unmarked(folder: str) -> None:
    if os.path.exists(marker := Path(folder) / _MARKER):
        raise FileMissing(
            f"{folder} had shards, but no live Ray node has any of them now; the autoscaler may have removed their "
            "nodes. Bring the nodes back, or put the files on any node. To start a new, empty store instead, "
            f"delete {marker} on the head node."
        )


def locate(folder: str, create: int | None, nodes: Sequence[str] | None) -> Homes:
    """Where the shards are. If there never was any, `create` is how many to make."""
    if nodes is not None and (isinstance(nodes, str) or not nodes or not set(nodes) <= set(live_nodes())):
        raise InvalidInput("nodes must be a list of the ids of live nodes, as in ray.nodes().")
    tries = 0
    while True:
        with suppress(*[FileMissing] * bool(create)):
            return _homes(survey(folder), folder)
        options = {"name": f"{folder}:founder", "namespace": NAMESPACE, "get_if_exists": True, "num_cpus": 0}
        founder: Any = ray.remote(_Founder).options(**options).remote()
        try:
            homes: Homes = _results([founder.found.remote(folder, create, nodes)])[0]
            return homes
        except ConnectionFailed as error:  # it ends with the opener that started it, which may have been another
            if not isinstance(error.__cause__, RayActorError) or (tries := tries + 1) == 3:
                raise


class _Founder:
    """It takes one call at a time, so openers that race make one store."""

    def found(self, folder: str, count: int, nodes: Sequence[str] | None) -> Homes:
        if existing := survey(folder):
            return _homes(existing, folder)
        _run(_check_unmarked, [(node, folder) for node in _heads()])
        places, store = list(nodes or sorted(live_nodes())), secrets.randbits(63)
        homes = [places[number % len(places)] for number in range(count)]
        calls = [(node, folder, [n for n in range(count) if homes[n] == node], count) for node in set(homes)]
        _run(_draft, [(*call, store) for call in calls])  # the slow part, which leaves no shard if it is cut short
        _run(_move_in, calls)
        return homes


def _draft(folder: str, numbers: list[int], count: int, store: int) -> None:
    from replaydb._kernel.storage import store_file
    from replaydb._kernel.storage.stamps import Stamp, create_shard

    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        store_file.check_before_opening(Path(folder) / file_name(number, count), readonly=False, create=True)
        create_shard(Path(folder) / f".{file_name(number, count)}", Stamp(number, count, store))


def _move_in(folder: str, numbers: list[int], count: int) -> None:
    from replaydb._kernel.storage import store_file

    for number in numbers:
        store_file.replace(Path(folder) / f".{file_name(number, count)}", Path(folder) / file_name(number, count))
