"""Carrying a session's envelopes to a shard's actor, and starting the actor on the node that has its file."""

import atexit
import logging
import os
from contextlib import suppress
from typing import Any

import ray
from msgspec import msgpack
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from replaydb._core import families
from replaydb._core.errors import BadFile, Closed, ConnectionFailed, FileMissing
from replaydb._core.locks import ClientLock
from replaydb._kernel import protocol as p
from replaydb._transport import process_hooks
from replaydb._transport.link import LinkDown
from replaydb.ray import _files, _keeper
from replaydb.ray._actor import THREADS, ActorOptions, Shard

_WELCOMES, _REPLIES = msgpack.Decoder(p.Welcome), families.decoder(p.Reply)
_joining = ClientLock()
_joined_in: int | None = None  # the process that first used Ray


def running_count(folder: str) -> int | None:
    """How many shards the store has, if it is open somewhere. It spares a look at every node."""
    with suppress(ValueError, RayError):
        asked: ray.ObjectRef[int | None] = ray.get_actor(f"{folder}:0", _files.NAMESPACE).count.remote()
        return ray.get(asked, timeout=10)
    return None


class Cluster:
    """What the links to one store's shards share."""

    def __init__(self, address: str, options: ActorOptions, homes: _files.Homes | None) -> None:
        self.options = options
        self._address, self._homes = address, dict(enumerate(homes or ()))
        self._surveying = ClientLock()
        self._store: dict[str, str] = {}

    def join(self) -> None:
        """A handle that is unpickled outside Ray joins its cluster. Ray itself would start a new, empty one."""
        global _joined_in
        if _joined_in not in (None, os.getpid()):
            raise Closed("Ray cannot be used in a forked child. Send the handle to a Ray task or a spawned process.")
        with _joining:
            if _joined_in is None:
                if not ray.is_initialized():
                    ray.init(address=self._address, log_to_driver=False, logging_level=logging.WARNING)
                _joined_in = os.getpid()
                atexit.register(process_hooks.disconnect_all)  # again, so that it runs before Ray's own shutdown
        if not ray.is_initialized():
            raise ConnectionFailed("Ray has been shut down. Close the store before calling ray.shutdown().")

    def actor(self, number: int) -> Any:
        options = self.options
        name = f"{options.folder}:{number}"
        with suppress(ValueError):
            return ray.get_actor(name, _files.NAMESPACE)
        lasting = {"name": name, "namespace": _files.NAMESPACE, "get_if_exists": True, "lifetime": "detached"}
        _keeper.keep(options.folder, home := self._home(number))
        placed = {"max_restarts": -1, "max_concurrency": THREADS, **_files.on(home)}
        return ray.remote(Shard).options(**lasting, **placed).remote(number)

    def _home(self, number: int) -> str:
        """Each answer is used once, since a node that comes back has a new id."""
        folder, count = self.options.folder, self.options.shards
        with self._surveying:
            if number not in self._homes:
                found = _files.survey(folder)
                known = [n for n in range(count) if n == number or (n, count) in found]
                self._homes = {n: _files.home_of(found, folder, n, count) for n in known}
            return self._homes.pop(number)

    def check_store(self, store: str) -> None:
        if self._store.setdefault("first seen", store) != store:
            raise BadFile(f"The shards in {self.options.folder} belong to different stores. Put the right ones back.")


class ActorLink:
    def __init__(self, cluster: Cluster, number: int) -> None:
        self.silence_limit: float | None = None
        self._cluster, self._number = cluster, number
        self._options = msgpack.encode(cluster.options)
        self._actor: Any = None
        self._has_connected = False

    def exchange(self, hello: p.Hello, envelope: p.Envelope, patience: float) -> p.Reply:
        if envelope.again and isinstance(envelope.request, p.NextPage):  # it might get the page after the lost one
            raise ConnectionFailed(f"Part of the result was lost with shard {self._number}. Run the query again.")
        greeting, reply = self._call("exchange", msgpack.encode(hello), msgpack.encode(envelope))
        welcome = _WELCOMES.decode(greeting)
        if welcome.failure:
            if welcome.failure.kind == FileMissing.__name__ and (actor := self._actor):
                self._actor = None
                ray.kill(actor)  # the next try looks for the file on every node
                raise LinkDown(welcome.failure.message.rstrip("."), unreached=True)
            raise welcome.failure.error()
        self._cluster.check_store(welcome.process)
        self.silence_limit, self._has_connected = welcome.silence_limit, True
        return _REPLIES.decode(reply)

    def rehearse(self, request: p.Open | p.Define) -> None:
        try:
            if refusal := self._call("rehearse", msgpack.encode(request)):
                raise msgpack.decode(refusal, type=p.Failure).error()
        except LinkDown as error:
            raise ConnectionFailed(f"Nothing was written: {error}. Try again.") from None

    def _call(self, method: str, *messages: bytes) -> Any:
        self._cluster.join()
        try:
            actor = self._actor = self._actor or self._cluster.actor(self._number)
        except (FileMissing, ConnectionFailed) as error:
            if not self._has_connected:
                raise
            raise LinkDown(str(error).rstrip("."), unreached=True) from None  # its node may be restarting
        try:
            return ray.get(getattr(actor, method).remote(self._options, *messages))
        except RayTaskError as error:
            raise ConnectionFailed(f"Shard {self._number} met an unexpected error: {error.cause!r}") from error
        except RayError as error:
            if not isinstance(error, ActorUnavailableError):
                self._actor = None
            raise LinkDown(f"shard {self._number} is away ({type(error).__name__})", unreached=True) from error

    def is_connected(self) -> bool:
        return self._actor is not None

    def close(self) -> None:
        self._actor, self.silence_limit = None, None

    def forget(self) -> None:
        """The actor's handle is kept, since freeing it would call into Ray."""
