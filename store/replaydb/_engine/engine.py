"""The engine's front door: a client joins, and then exchanges envelopes for replies."""

import ctypes
import logging
from pathlib import Path
from typing import Any

from replaydb._engine import handlers  # noqa: F401  (fills HANDLERS)
from replaydb._engine.commit.clients import DEFAULT_LEASE, Client
from replaydb._engine.dispatch import HANDLERS, Call
from replaydb._engine.open_store import OpenStore
from replaydb._engine.rows.context import Stale
from replaydb._errors import AccessDenied, BadFile, Closed, Error
from replaydb._protocol import READ_ONLY, Envelope, Failure, Hello, Reply, Request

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
        lease: float = DEFAULT_LEASE,
    ) -> None:
        self._store = OpenStore(path, memory_limit, lease, readonly=readonly, create=create)
        self._closed = False

    @property
    def lease(self) -> float:
        return self._store.clients.lease

    def has_clients(self) -> bool:
        self._store.roll_call()
        return bool(self._store.clients.present)

    def join(self, hello: Hello) -> Client:
        database = self._store.database
        if not database.broken and (not database.path.exists() or database.path.stat().st_ino != database.identity):
            raise BadFile(f"{database.path} was deleted or replaced while it was open. End the programs that use it.")
        if not hello.readonly and database.write_refusal:
            raise AccessDenied(str(database.write_refusal))
        with self._store.lock:
            return self._store.clients.join(hello)

    def exchange(self, client: Client, envelope: Envelope) -> Reply:
        store = self._store
        store.clients.seen(client)
        if envelope.committed > client.applied:  # its receipt has been tidied away
            client.applied = client.committed = envelope.committed
        reply = Reply(client.applied, client.committed)
        if envelope.first > client.applied + 1:
            return reply
        call = Call(store, client, envelope.again)
        try:
            if self._closed:
                raise Closed("The store is closed.")
            if envelope.writes:
                self._apply(call, envelope, reply)
            if envelope.request is not None:
                reply.result = None
                reply.result = self._handle(call, envelope.request)
        except Exception as error:
            reply.failure = _failure(error)
        reply.applied, reply.committed = client.applied, client.committed
        reply.settings_version, reply.fault = store.registry.settings_version, store.committer.fault
        return reply

    def _apply(self, call: Call, envelope: Envelope, reply: Reply) -> None:
        """All the writes under one hold of the lock, so that no commit falls between them."""
        store, client = call.store, call.client
        if client.readonly:
            raise _read_only()
        store.committer.admit_writer()
        with store.lock:
            for write in envelope.writes[client.applied + 1 - envelope.first :]:
                client.applied += 1
                store.committer.expect(client)
                try:
                    reply.result = HANDLERS[type(write)][0](call, write)
                except Exception as error:
                    reply.result = None
                    reply.refused.append(_failure(error))

    def _handle(self, call: Call, request: Request[Any]) -> Any:
        if request.changes and call.client.readonly:
            raise _read_only()
        handler, locked = HANDLERS[type(request)]
        while True:
            try:
                if not locked:
                    return handler(call, request)
                with call.store.lock:
                    return handler(call, request)
            except Stale:
                continue

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._store.close()

    def abandon(self) -> None:
        """In a forked child, make sure that nothing here ever touches the file or a lock again."""
        self._closed = True
        # Destroying DuckDB's objects here would delete the parent's write-ahead log, so they are leaked.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


def _read_only() -> Error:
    return AccessDenied(READ_ONLY)


def _failure(error: Exception) -> Failure:
    if not isinstance(error, Error):
        _log.exception("A request failed unexpectedly")
    return Failure.of(error)
