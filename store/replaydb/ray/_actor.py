"""The actor that holds one shard. Like a local owner, it has the file open only while it has clients."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import ray
from msgspec import msgpack

from replaydb._core import families
from replaydb._core.errors import BadFile, ConnectionFailed, Error, FileMissing
from replaydb._core.shard_limits import file_name
from replaydb._kernel import protocol as p
from replaydb._transport.election import Seat

if TYPE_CHECKING:
    from replaydb._kernel.shard import ShardEngine

THREADS = 128

_IDLE_SECONDS = 60.0  # with the file closed, before the actor ends
_HANDOVER_SECONDS = 10.0
_HELLOS, _ENVELOPES = msgpack.Decoder(p.Hello), families.decoder(p.Envelope)


class ActorOptions(NamedTuple):
    folder: str
    shards: int
    memory_limit: int
    silence_limit: float


class Shard:
    """Every call brings its caller's Options, since an idle actor may outlive the store that it was started for."""

    def __init__(self, number: int) -> None:
        self._number = number
        self._door = threading.Lock()
        self._engine: ShardEngine | None = None
        self._store = self._count = self._busy = 0
        self._used = time.monotonic()
        threading.Thread(target=self._watch, args=(ray.get_runtime_context().current_actor,), daemon=True).start()

    def count(self) -> int | None:
        """How many shards the store has, if this one is open."""
        return self._count if self._engine else None

    def exchange(self, options: bytes, greeting: bytes, message: bytes) -> tuple[bytes, bytes]:
        """A Welcome whose `process` names the store that the file belongs to, and the Reply unless it is a refusal."""
        hello, welcome = _HELLOS.decode(greeting), p.Welcome(p.VERSION)
        try:
            if hello.version != p.VERSION:
                raise ConnectionFailed(f"The shards run replaydb {p.VERSION}, and this program {hello.version}.")
            with self._opened(options, hello.readonly) as engine:
                client, envelope = engine.join(hello), _ENVELOPES.decode(message)
                welcome.process, welcome.silence_limit = (
                    str(self._store),
                    None if client.holder.process else engine.silence_limit,
                )
                reply = engine.exchange(client, envelope)
            if isinstance(envelope.request, p.Goodbye):
                self._close_if_unused()
        except Error as error:
            welcome.failure = p.Failure.of(error)
            return msgpack.encode(welcome), b""
        return msgpack.encode(welcome), msgpack.encode(reply)

    def rehearse(self, options: bytes, request: bytes) -> bytes:
        try:
            with self._opened(options, False) as engine:
                engine.rehearse(msgpack.decode(request, type=p.Open | p.Define))
        except Error as error:
            return msgpack.encode(p.Failure.of(error))
        return b""

    @contextmanager
    def _opened(self, options: bytes, readonly: bool) -> Iterator[ShardEngine]:
        with self._door:
            engine = self._engine = self._engine or self._open(msgpack.decode(options, type=ActorOptions), readonly)
            self._busy += 1
        try:
            yield engine
        finally:
            with self._door:
                self._busy, self._used = self._busy - 1, time.monotonic()

    def _open(self, options: ActorOptions, readonly: bool) -> ShardEngine:
        from replaydb._kernel.shard import ShardEngine

        number = self._number
        path = Path(options.folder) / file_name(number, options.shards)
        if not path.exists():
            raise FileMissing(f"Shard {number} of {options.shards} is missing: {path} has left its node. Put it back.")
        self._seat = Seat(path)
        self._seat.take("a shard on Ray", _HANDOVER_SECONDS)
        try:
            engine = ShardEngine(
                path, options.memory_limit, readonly=readonly, create=False, silence_limit=options.silence_limit
            )
            if (stamp := engine.stamp()) is None or stamp[:2] != (number, options.shards):
                engine.close()
                really = f"shard {stamp.number} of {stamp.of}" if stamp else "no shard at all"
                raise BadFile(f"{path} is {really}. Put the right file in its place.")
        except BaseException:
            self._seat.leave()
            raise
        self._store, self._count = stamp.store, stamp.of
        return engine

    def _close_if_unused(self) -> None:
        with self._door:
            if (engine := self._engine) and not self._busy and not engine.has_clients():
                try:
                    engine.close()
                finally:
                    self._engine, self._used = None, time.monotonic()
                    self._seat.leave()

    def _watch(self, me: ray.actor.ActorHandle[Shard]) -> None:
        while True:
            time.sleep(1)
            try:
                self._close_if_unused()
            except Error as error:
                logging.getLogger("replaydb").error("The last commit of %s failed: %s", self._seat.path, error)
            with self._door:
                if self._engine:
                    self._seat.keep_fresh()
                elif time.monotonic() - self._used > _IDLE_SECONDS:
                    ray.kill(me)  # a client that comes too late starts another
