"""The engine's front door: a client joins, and then exchanges envelopes for replies."""

import gc
import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import CoroutineType
from typing import Any

from replaydb._core import features
from replaydb._core.errors import AccessDenied, Closed, Error, InvalidInput, StorageFailed
from replaydb._kernel.commit.clients import DEFAULT_SILENCE_LIMIT, Client
from replaydb._kernel.commit.committer import RoomMade
from replaydb._kernel.dispatch import HANDLERS, Call
from replaydb._kernel.handlers import checkpoints, rows, selection, state, whole_store  # noqa: F401  (they fill HANDLERS)
from replaydb._kernel.lock import Stale
from replaydb._kernel.open_store import OpenStore
from replaydb._kernel.protocol import READ_ONLY, Envelope, Failure, Hello, Message, Reply, Request
from replaydb._kernel.storage.database import TRIES

_log = logging.getLogger("replaydb")


class Engine:
    """Any number of threads may use it at once. The caller holds the store's lock file."""

    def __init__(
        self,
        path: Path,
        memory_limit: int,
        *,
        readonly: bool = False,
        create: bool = True,
        silence_limit: float = DEFAULT_SILENCE_LIMIT,
    ) -> None:
        features.load("engine")
        self._open = partial(OpenStore, path, memory_limit, silence_limit)
        self._store = self._open(readonly=readonly, create=create)
        self._reopening = threading.Lock()
        self._closed = False
        self._handlers: dict[Any, Callable[[Call, Any], Any]] = HANDLERS

    @property
    def silence_limit(self) -> float:
        return self._store.clients.silence_limit

    def has_clients(self) -> bool:
        self._store.roll_call()
        return not all(client.guest for client in list(self._store.clients.present.values()))

    def join(self, hello: Hello) -> Client:
        with self._reopening:
            database = self._store.database
            database.placement.verify_file()
            if not hello.readonly and database.write_refusal:
                raise AccessDenied(str(database.write_refusal))
            if not hello.readonly and not database.keeps_changes:
                self._end_preview()
            with self._store.lock:
                return self._store.clients.join(hello)

    def _end_preview(self) -> None:
        """The first writer has come to a store that was recovered only in memory. Its readers carry on."""
        readers = self._store.clients.present
        self._store.close()
        try:
            self._store = self._open(readonly=False, create=False)
        except Error:
            self._store = self._open(readonly=True, create=False)
            raise
        finally:
            self._store.clients.present.update(readers)

    def exchange(self, client: Client, envelope: Envelope) -> Reply:
        store = self._store
        store.clients.seen(client)
        if envelope.committed > client.applied:  # its receipt has been tidied away
            client.skip_to(envelope.committed)
        if envelope.first > (applied := client.applied) + 1:
            return Reply(applied, client.committed)
        call, reply = Call(store, client, envelope.again, envelope.ticket), Reply(0, 0)
        try:
            if self._closed:
                raise Closed("The store is closed.")
            if envelope.writes:
                self._apply(call, envelope, reply)
            if envelope.request is not None:
                reply.result = None
                reply.result = self._handle(call, envelope.request)
        except Exception as error:
            if self._has_replaced(store):
                return self.exchange(client, envelope)
            reply.failure = _failure(error)
        if envelope.request is not None or (envelope.writes and not envelope.unanswered):
            call.shown = store.committer.shown
        return self._conclude(call, reply)

    def _conclude(self, call: Call, reply: Reply) -> Reply:
        """Wait until the reply may be sent, and complete it."""
        store, client = call.store, call.client
        if call.awaited_commit and not reply.failure:
            try:
                store.committer.commit(call.awaited_commit, sync=call.needs_sync)
            except Exception as error:
                reply.result, reply.failure = None, _failure(error)
        store.committer.await_written(call.shown)
        reply.id_floor = store.ids.floor
        reply.applied, reply.committed = client.applied, client.committed
        reply.settings_version, reply.fault = store.registry.settings_version, store.committer.fault
        return reply

    def do_chores(self) -> None:
        """After a reply has been sent, while its client is busy with it. Whatever is skipped is done when needed."""
        chores = self._store.context.chores

        def do_all() -> None:
            while chores:
                chores.popitem()[1]()

        if chores:
            self._store.lock.if_free(do_all)

    def _has_replaced(self, store: OpenStore) -> bool:
        if store.database.keeps_changes:
            return False
        with self._reopening:
            return store is not self._store

    def _apply(self, call: Call, envelope: Envelope, reply: Reply) -> None:
        """All the writes under one hold of the lock, so that no commit falls between them."""
        store, client = call.store, call.client
        if client.readonly:
            raise _read_only()
        if store.committer.is_behind:  # a writer is slowed down to the speed of the disk
            store.committer.keep_pace()
        with store.lock:
            for write in envelope.writes[client.applied + 1 - envelope.first :]:
                client.applied += 1
                store.committer.expect(client)
                try:
                    reply.result = self._handler_of(write)(call, write)
                except Exception as error:
                    reply.result = None
                    reply.refused.append(_failure(error))
            if store.committer.write_ahead():  # those who read the cache by themselves wait for no reply
                store.context.files.publish()

    def _handle(self, call: Call, request: Request[Any]) -> Any:
        if request.changes and call.client.readonly:
            raise _read_only()
        try:
            return self._attempt(call, request)
        except RoomMade as error:
            failure = str(error)
        with call.store.database.retrying():
            for _ in range(TRIES - 1):
                try:
                    return self._attempt(call, request)
                except RoomMade as error:
                    failure = str(error)
        raise StorageFailed(failure)

    def _attempt(self, call: Call, request: Request[Any]) -> Any:
        lock = call.store.lock
        with lock:
            while True:
                try:
                    result = self._handler_of(request)(call, request)
                    return lock.run(result) if type(result) is CoroutineType else result
                except Stale:
                    continue

    def _handler_of(self, message: Message) -> Callable[[Call, Any], Any]:
        if (handler := self._handlers.get(type(message))) is None:
            raise InvalidInput(f"This store does not answer {type(message).__name__}.")
        return handler

    def close(self) -> None:
        with self._reopening:
            if not self._closed:
                self._closed = True
                self._store.close()

    def abandon(self) -> None:
        """In a forked child, make sure that nothing here ever touches the file or a lock again."""
        self._closed = True
        # Destroying DuckDB's objects here would delete the parent's write-ahead log. A cycle keeps them from being
        # freed by their count, and the collector skips what is frozen, even when the interpreter exits.
        self._itself = self
        gc.freeze()


def _read_only() -> Error:
    return AccessDenied(READ_ONLY)


def _failure(error: Exception) -> Failure:
    if isinstance(error, MemoryError):
        return Failure.of(StorageFailed("The process that holds the store ran out of memory. Lower memory_limit."))
    if not isinstance(error, Error):
        _log.exception("A request failed unexpectedly")
    return Failure.of(error)
