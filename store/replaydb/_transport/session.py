"""One client of one engine: it stages writes, sends them in the background, and rides out the engine's death."""

import itertools
import logging
import os
import socket
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from replaydb._core import platform
from replaydb._core.errors import AccessDenied, Closed, ConnectionFailed, Displaced, Error, StorageFailed, Timeout
from replaydb._core.locks import ClientLock
from replaydb._kernel import protocol as p
from replaydb._transport import process_hooks
from replaydb._transport.interface import Address, Streams
from replaydb._transport.link import Link, LinkDown
from replaydb._transport.outbox import Outbox, Staged
from replaydb._transport.shield import start_thread

T = TypeVar("T")

RECONNECT_SECONDS = 60.0

_HURRIED_BYTES = 2**19  # of staged rows, which then wait for no more company
_STAGED_BYTES = 2**22  # beyond which their writer waits for them to be sent
_FEW_BYTES = 2**14
_LARGEST_ID_RANGE = 2**18
_BACKGROUND_PATIENCE = 1.0  # short, since a call with a timeout may be waiting for its turn
_MOST_DEATHS = 12  # a request that kills every owner it meets must not do so for ever
SEND_DELAY = 0.05  # seconds that a write may wait for company


class Session:
    """Threads may share it, and a signal handler may use it whatever call it has interrupted.

    `_sending` keeps the stream of writes in order. It is re-entrant for the sake of such a handler, and no other
    lock is held while anything waits.
    """

    def __init__(self, address: Address, link: Link, patience: float = RECONNECT_SECONDS) -> None:
        self.address = address
        self.settings_version = 0
        self.reopens = False  # a session that unpickled handles share carries on after close()
        self._link, self._patience = link, patience
        self.closed = False
        self._sending, self._counting = ClientLock(), ClientLock()
        self._reset()
        process_hooks.track(self)

    def _reset(self) -> None:
        """Become a new client, with nothing pending and nothing held. An interrupt leaves the old one or the new."""
        client, outbox = os.urandom(8).hex(), Outbox()
        sender = Sender(self, outbox, self._link)
        self.client, self._outbox, self._sender = client, outbox, sender
        self._hello: p.Hello | None = None
        self._holds = False  # it has held something that the engine frees only when told, or when this process ends
        self._posted = 0  # the number of the last write that was sent with no wait for an answer
        self._next_id = self._id_limit = 0
        self._id_range = 256
        self._fault: str | None = None
        self._refused: list[p.Failure] = []
        self._engine_version = 0
        self._tickets, self._lanes, self._free_lanes = itertools.count(1), itertools.count(), list[int]()

    def after_fork(self) -> None:
        self._link.forget()
        self._sending, self._counting = ClientLock(), ClientLock()  # their holders are not in this process
        self._reset()

    def _start(self) -> p.Hello:
        worker, identity = f"{socket.gethostname()}:{os.getpid()}", platform.process_identity(os.getpid())
        hello = p.Hello(p.VERSION, self.client, worker, identity or "", self.address.readonly)
        with self._sending:
            if self.closed:
                raise Closed(f"{self.address.location} has been closed. Open it again to go on.")
            if self._hello is None:
                process_hooks.flush_at_exit()
                self._sender.start()
                self._hello = hello
            return self._hello

    # Requests

    def call(self, request: p.Request[T]) -> T:
        result: T
        patience = request.patience()
        self._holds |= request.holds
        if request.once and request.changes and (self._fault or self._refused):
            self.flush()  # no more is taken on while commits fail, nor after a write that it may depend on was refused
        if self._outbox.unsent:
            with self._sending:
                if not p.is_slow(request):
                    result = self._exchange(request, patience, seal=True)
                    return result
                if request.slow or self._outbox.staged_bytes > _FEW_BYTES:
                    self._exchange(None, patience, seal=True)
                else:  # a filter is mostly quick, so the writes go with it; if it is not, the sender repeats them
                    self._outbox.envelope(None, False, seal=True)
        try:
            result = self._exchange(request, patience, seal=False)
        except (KeyboardInterrupt, SystemExit):
            if getattr(request, "filter", None):
                with suppress(Error):
                    self.call(p.Cancel())
            raise
        return result

    def _exchange(self, request: Any, patience: float = p.STALL_SECONDS, *, seal: bool) -> Any:
        if request is None or not request.once:
            return self._insist(request, patience, seal, None)
        free = self._free_lanes
        try:
            lane = free.pop()
        except IndexError:
            lane = next(self._lanes)
        try:
            return self._insist(request, patience, seal, (lane, next(self._tickets)))
        finally:
            free.append(lane)  # also after an interrupt: the lane's next request then cancels this one, if it is late

    def _insist(self, request: Any, patience: float, seal: bool, ticket: p.Ticket | None) -> Any:
        hello, outbox = self._hello or self._start(), self._outbox
        deaths, deadline = 0, None
        while True:
            envelope = outbox.envelope(request, deaths > 0 or deadline is not None, seal=seal)
            envelope.ticket = ticket
            try:
                reply = self._link.exchange(hello, envelope, patience)
            except LinkDown as error:
                self._engine_version = -1  # the next engine counts afresh
                if error.unreached and request is None and not envelope.writes:
                    return None  # it is a heartbeat, or another thread has sent the writes
                deaths += not error.unreached
                deadline = deadline or time.monotonic() + self._patience
                self._pause_or_give_up(error, deaths, deadline)
                continue
            outbox.acknowledge(reply)
            if reply.applied + 1 >= envelope.first:
                break
        if reply.settings_version != self._engine_version:
            self._engine_version = reply.settings_version
            self.settings_version += 1
        if reply.id_floor > self._next_id:
            self._id_limit = 0
        self._fault = reply.fault
        if reply.refused:
            self._refused += reply.refused
        if reply.failure:
            raise reply.failure.error()
        return reply.result

    def _pause_or_give_up(self, error: LinkDown, deaths: int, deadline: float) -> None:
        if self.closed:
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
            with self._counting:
                if (first := self._next_id) + count <= self._id_limit:
                    self._next_id = first + count
                    return first
            self._check_writable()
            size = self._id_range = min(2 * self._id_range, _LARGEST_ID_RANGE)
            first = self._exchange(p.ReserveIds(size := max(size, count)), seal=False)
            with self._counting:
                self._next_id, self._id_limit = first, first + size

    def _check_writable(self) -> None:
        if self.address.readonly:
            raise AccessDenied(p.READ_ONLY)
        self._hello or self._start()

    def stage(
        self, name: str, layout: bytes, ids: bytes, records: bytes, blobs: Sequence[list[bytes]],
        stream: str | None = None, priorities: bytes | None = None, placed_by: Streams | None = None,
    ) -> None:  # fmt: skip
        outbox, size = self._outbox, len(records) + 200
        for column in blobs:
            size += sum(map(len, column))
        if outbox.staged_bytes + size > _STAGED_BYTES and outbox.staged:
            self.push()  # first, so that if the owner cannot take more, these rows are not accepted
        outbox.staged.append(Staged(name, layout, ids, records, blobs, stream, priorities))
        outbox.staged_bytes += size
        if outbox.staged_bytes > _HURRIED_BYTES:
            self._sender.hurry()
        if self._sender.asleep:
            self._sender.wake()

    def submit(self, write: p.Write) -> None:
        self._check_writable()
        self._holds |= write.holds
        self._outbox.staged.append(write)
        if self._sender.asleep:
            self._sender.wake()

    def apply(self, write: p.Write) -> Any:
        if self._fault:
            self.flush()
        with self._sending:
            self.submit(write)
            result = self._exchange(None, seal=True)
        self._raise_refusal()
        return result

    def post(self, write: p.Write) -> None:
        """The write stays in the outbox, so the next exchange sends it again and learns that it has been applied."""
        with self._sending:
            self.submit(write)
            envelope = self._outbox.envelope(None, False, seal=True)
            number = envelope.first + len(envelope.writes) - 1
            # Any other write that is waiting needs its answer, and this one may not pass it.
            if envelope.writes and envelope.writes[-1] is write and number in (envelope.first, self._posted + 1):
                with suppress(LinkDown):
                    alone = p.Envelope(envelope.committed, number, [write], None, unanswered=True)
                    self._link.exchange(self._hello or self._start(), alone, p.STALL_SECONDS)
                    self._posted = number
                    return
            self._exchange(None, seal=True)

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

    def send_in_background(self, sender: "Sender") -> None:
        try:
            with self._sending:
                if not sender.stopped and (self._link.silence_limit or self._outbox.uncommitted):
                    self._exchange(None, _BACKGROUND_PATIENCE, seal=True)
        except Error as error:
            if not isinstance(error, Timeout):
                self._fault = self._fault or str(error)  # the next write flushes, and so meets it itself
            time.sleep(0.5)

    # The end

    def commit_writes(self) -> None:
        if self._outbox.uncommitted:
            self.call(p.Flush())

    def disconnect(self, *, revive: bool = True) -> None:
        """Commit and leave. If the commit fails the session stays as it is, so that nothing is lost.

        With `revive`, an owner that has died is started again to take the goodbye, which leaves one clean file.
        """
        with self._sending:
            refused = self._leave(revive) if self._hello else []
            self._link.close()  # also when this is repeated after an interrupt
        if refused:
            raise refused[0].error()

    def _leave(self, revive: bool) -> list[p.Failure]:
        self.commit_writes()
        try:
            if revive or self._link.is_connected():
                self.call(p.Goodbye())
        except Displaced as error:  # the owner has let this client go all the same
            self._refused.append(p.Failure.of(error))
        except StorageFailed:
            raise
        except Error:
            pass  # everything is committed, and there may be no file or server left to tell
        refused = self._refused
        self._end_client()
        return refused

    def _end_client(self) -> None:
        sender = self._sender
        self._reset()
        sender.stop()

    def abort(self) -> None:
        """After a failed open."""
        self.closed = True
        self._end_client()
        self._link.close()

    def close(self) -> None:
        try:
            self.disconnect()
        finally:
            self.closed |= self._hello is None and not self.reopens

    def __del__(self) -> None:
        """The collector may run in any thread and under any lock, so the sender's thread does the work."""
        if self._hello is not None:
            process_hooks.dropped.add(self)
            self._sender.adopt(self)

    def finish_dropped(self) -> None:
        try:
            self.disconnect(revive=self._holds)
        except Error as error:
            logging.getLogger("replaydb").error("A dropped handle of %s met an error: %s", self.address.location, error)
        if self._hello is None:  # otherwise its writes get another try at exit
            process_hooks.dropped.discard(self)


class Served(Protocol):
    def send_in_background(self, sender: "Sender") -> None: ...

    def finish_dropped(self) -> None: ...


class Sender:
    """It holds its session weakly, so that one that nobody uses any more can be noticed.

    `wake`, `hurry`, `adopt` and `stop` take no lock, and may be called from a signal handler or a finalizer.
    """

    def __init__(self, session: Served, outbox: Outbox, link: Link) -> None:
        self.asleep = False
        self.stopped = False
        self._session, self._outbox = weakref.ref(session), outbox
        self._link = link  # held here so that the collector does not close the sockets of a dropped session
        self._calls: SimpleQueue[Served | None] = SimpleQueue()
        self._hurried: SimpleQueue[None] = SimpleQueue()

    def start(self) -> None:
        start_thread(self._run, "replaydb-sender")

    def wake(self) -> None:
        self.asleep = False
        self._calls.put(None)

    def hurry(self) -> None:
        if self._hurried.empty():
            self._hurried.put(None)

    def adopt(self, dropped: Served) -> None:
        self._calls.put(dropped)

    def stop(self) -> None:
        self.stopped = True
        self.wake()

    def _run(self) -> None:
        """It keeps asking until the writes are committed, since that is how it learns of the owner's death."""
        while not self.stopped:
            if dropped := self._sleep():
                dropped.finish_dropped()
                return
            if self._link.silence_limit or self._outbox.uncommitted:
                with suppress(Empty):
                    self._hurried.get(timeout=SEND_DELAY)
                self._send()

    def _sleep(self) -> Served | None:
        self.asleep = True
        silence_limit = self._link.silence_limit
        try:
            return self._calls.get(not self._outbox.uncommitted, min(silence_limit / 4, 15) if silence_limit else 0.5)
        except Empty:
            return None
        finally:
            self.asleep = False

    def _send(self) -> None:
        if session := self._session():
            session.send_in_background(self)
