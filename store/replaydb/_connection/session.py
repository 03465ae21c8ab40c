"""One client of one engine: it stages writes, sends them in the background, and rides out the engine's death."""

import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

from replaydb import _platform
from replaydb import _protocol as p
from replaydb._connection import process_hooks
from replaydb._connection.interface import Address
from replaydb._connection.link import Link, LinkDown
from replaydb._connection.outbox import Outbox, Staged
from replaydb._errors import AccessDenied, Closed, ConnectionFailed, Displaced, Error, StorageFailed

T = TypeVar("T")

SEND_DELAY = 0.05  # seconds that a write may wait for company
RECONNECT_SECONDS = 60.0

_STAGED_BYTES = 2**20
_LARGEST_ID_RANGE = 2**18
_MOST_DEATHS = 12  # a request that kills every owner it meets must not do so for ever


class Session:
    def __init__(self, address: Address, link: Link, patience: float = RECONNECT_SECONDS) -> None:
        self.address = address
        self.settings_version = 0
        self.reopens = False  # a session that unpickled handles share carries on after close()
        self._link, self._patience = link, patience
        self._closed = False
        self._reset()
        process_hooks.track(self)

    def _reset(self) -> None:
        """Become a new client, with nothing pending and nothing held."""
        self.client = os.urandom(8).hex()
        self._hello: p.Hello | None = None
        self._outbox = Outbox()
        self._sending = threading.RLock()
        self._wake = threading.Lock()  # released to wake the sender; Ctrl-C can leave an Event locked for ever
        self._next_id = self._id_limit = 0
        self._id_range = 256
        self._fault: str | None = None
        self._refused: list[p.Failure] = []
        self._engine_version = 0

    def after_fork(self) -> None:
        self._link.forget()
        self._reset()

    def _start(self) -> p.Hello:
        with self._outbox.lock:
            if self._closed:
                raise Closed(f"{self.address.location} has been closed. Open it again to go on.")
            if self._hello is None:
                worker, identity = f"{socket.gethostname()}:{os.getpid()}", _platform.process_identity(os.getpid())
                process_hooks.flush_at_exit()
                sender = threading.Thread(target=self._send_in_background, args=(self._outbox,), daemon=True)
                with suppress(RuntimeError):  # no thread can start while the interpreter exits
                    sender.start()
                self._hello = p.Hello(p.VERSION, self.client, worker, identity or "", self.address.readonly)
            return self._hello

    # Requests

    def call(self, request: p.Request[T]) -> T:
        result: T
        if self._outbox.unsent:
            with self._sending:
                if not p.is_slow(request):
                    result = self._exchange(request, seal=True)
                    return result
                self._exchange(None, seal=True)
        try:
            result = self._exchange(request, seal=False)
        except KeyboardInterrupt:
            if getattr(request, "filter", None):
                with suppress(Error):
                    self._exchange(p.Cancel(), seal=False)
            raise
        return result

    def _exchange(self, request: Any, *, seal: bool) -> Any:
        hello, outbox = self._hello or self._start(), self._outbox
        deaths, deadline = 0, None
        while True:
            envelope = outbox.envelope(request, deaths > 0 or deadline is not None, seal=seal)
            try:
                reply = self._link.exchange(hello, envelope)
            except LinkDown as error:
                deaths += not error.unreached
                deadline = deadline or time.monotonic() + self._patience
                self._pause_or_give_up(error, deaths, deadline)
                continue
            outbox.acknowledge(reply)
            if reply.applied + 1 >= envelope.first:
                break
        if reply.settings_version != self._engine_version or deadline is not None:
            self._engine_version = reply.settings_version
            self.settings_version += 1
        self._fault = reply.fault
        if reply.refused:
            self._refused += reply.refused
        if reply.failure:
            raise reply.failure.error()
        return reply.result

    def _pause_or_give_up(self, error: LinkDown, deaths: int, deadline: float) -> None:
        if self._closed:
            raise Closed(f"{self.address.location} was closed during the call.") from None
        if deaths > _MOST_DEATHS or (error.unreached and time.monotonic() > deadline):
            raise ConnectionFailed(
                f"Lost {self.address.location} and could not get it back: {error}. "
                "Writes that are not yet committed are kept, and the next call tries again."
            ) from None
        time.sleep(0.1 if error.unreached else 0.01 * deaths)

    # Writes

    def take_ids(self, count: int) -> int:
        if self._fault or self._refused:
            self.flush()
        while True:
            with self._outbox.lock:
                if (first := self._next_id) + count <= self._id_limit:
                    self._next_id = first + count
                    return first
            self._check_writable()
            size = self._id_range = min(2 * self._id_range, _LARGEST_ID_RANGE)
            first = self._exchange(p.ReserveIds(size := max(size, count)), seal=False)
            with self._outbox.lock:
                self._next_id, self._id_limit = first, first + size

    def _check_writable(self) -> None:
        if self.address.readonly:
            raise AccessDenied(p.READ_ONLY)
        self._hello or self._start()

    def stage(
        self, name: str, layout: bytes, ids: bytes, records: bytes, blobs: Sequence[list[bytes]],
        stream: str | None = None,
    ) -> None:  # fmt: skip
        outbox, size = self._outbox, len(records) + 200
        for column in blobs:
            size += sum(map(len, column))
        if outbox.staged_bytes + size > _STAGED_BYTES and outbox.staged:
            self.push()  # first, so that if the owner cannot take more, these rows are not accepted
        with outbox.lock:
            outbox.staged.append(Staged(name, layout, ids, records, blobs, stream))
            outbox.staged_bytes += size
            if self._wake.locked():
                self._wake.release()

    def submit(self, write: p.AnyWrite) -> None:
        self._check_writable()
        with self._outbox.lock:
            self._outbox.staged.append(write)
            if self._wake.locked():
                self._wake.release()

    def apply(self, write: p.AnyWrite) -> Any:
        if self._fault:
            self.flush()
        with self._sending:
            self.submit(write)
            result = self._exchange(None, seal=True)
        self._raise_refusal()
        return result

    def push(self) -> None:
        if self._outbox.unsent:
            with self._sending:
                self._exchange(None, seal=True)

    def flush(self) -> None:
        self.call(p.Flush())
        self._raise_refusal()

    def _raise_refusal(self) -> None:
        if self._refused:
            failures, self._refused = self._refused, []
            raise failures[0].error()

    def _send_in_background(self, outbox: Outbox) -> None:
        """Keeps asking until the writes are committed, since that is how it learns of the owner's death."""
        wake = self._wake
        while self._outbox is outbox:
            lease = self._link.lease
            wake.acquire(timeout=min(lease / 4, 15) if lease else 0.5)
            due = lease or outbox.uncommitted
            while due and self._outbox is outbox:
                time.sleep(SEND_DELAY)
                try:
                    with self._sending:
                        if self._outbox is outbox and (lease or outbox.uncommitted):
                            self._exchange(None, seal=True)
                except Error as error:
                    self._fault = self._fault or str(error)  # the next write flushes, and so meets it itself
                    time.sleep(0.5)
                due = outbox.uncommitted

    # The end

    def disconnect(self) -> None:
        """Commit and leave. If the commit fails the session stays as it is, so that nothing is lost."""
        with self._sending:
            if self._hello is None:
                return
            if self._outbox.uncommitted:
                self.call(p.Flush())
            try:
                self.call(p.Goodbye())
            except Displaced as error:  # the owner has let this client go all the same
                self._refused.append(p.Failure.of(error))
            except StorageFailed:
                raise
            except Error:
                pass  # everything is committed, and there may be no file or server left to tell
            refused = self._refused
            self._reset()
            self._link.close()
        if refused:
            raise refused[0].error()

    def abort(self) -> None:
        """After a failed open."""
        self._closed = True
        self._reset()
        self._link.close()
        process_hooks.untrack(self)

    def close(self) -> None:
        try:
            self.disconnect()
        finally:
            if self._hello is None and not self.reopens:
                self._closed = True
                process_hooks.untrack(self)
