"""The engine inside the caller's process."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import signal
import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from replaydb import _protocol as p
from replaydb._connection.election import Seat
from replaydb._connection.interface import Address, Connection
from replaydb._connection.session import Session
from replaydb._errors import Closed

if TYPE_CHECKING:
    from replaydb._engine.commit.clients import Client
    from replaydb._engine.engine import Engine

_HANDOVER_SECONDS = 3.0
_LONG = (p.Query, p.Backup, p.Compact, p.Check, p.ApplySpool)


@dataclass(frozen=True)
class InProcessAddress(Address):
    exclusive = True

    path: Path
    memory_limit: int

    @property
    def location(self) -> str:
        return str(self.path)

    def connect(self, *, create: bool) -> Connection:
        return Session(self, InProcessLink(self, create))


class _HeldInterrupt:
    """A KeyboardInterrupt in the middle of the engine would leave its state half changed, so Ctrl-C waits.

    It uses `_signal` because the public wrapper's conversions to enums cost more than a whole lookup.
    """

    _arrived = False

    def __enter__(self) -> None:
        self._handler = _signal.signal(_signal.SIGINT, self._note)

    def _note(self, number: int, frame: Any) -> None:
        self._arrived = True

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL if self._handler is None else self._handler)
        if self._arrived:
            signal.raise_signal(signal.SIGINT)


class InProcessLink:
    lease: float | None = None

    def __init__(self, address: InProcessAddress, create: bool) -> None:
        self._address, self._create = address, create
        self._engine: Engine | None = None
        self._client: Client | None = None
        self._opening = threading.Lock()
        self._main_thread = threading.main_thread().ident
        self._forked = False

    def exchange(self, hello: p.Hello, envelope: p.Envelope) -> p.Reply:
        engine, client = self._engine, self._client
        if engine is None or client is None:
            engine, client = self._open(hello)
        request = envelope.request
        if isinstance(request, _LONG) or getattr(request, "filter", None) is not None:
            return _interruptibly(engine, client, envelope)
        if threading.get_ident() != self._main_thread:
            return engine.exchange(client, envelope)
        with _HeldInterrupt():
            return engine.exchange(client, envelope)

    def _open(self, hello: p.Hello) -> tuple[Engine, Client]:
        if self._forked:
            raise Closed(
                f"{self._address.path} was opened with in_process=True, and a forked child cannot use it. "
                "Open it without in_process to share it between processes."
            )
        address = self._address
        with self._opening, self._uninterrupted():
            from replaydb._engine.engine import Engine

            if self._engine is None:
                self._seat = Seat(address.path)
                self._seat.take("opened with in_process=True", _HANDOVER_SECONDS)
                try:
                    self._engine = Engine(
                        address.path, address.memory_limit, readonly=address.readonly, create=self._create
                    )
                except BaseException:
                    self._seat.leave()
                    raise
                self._create = False
            self._client = self._engine.join(hello)
            return self._engine, self._client

    def close(self) -> None:
        with self._uninterrupted():
            engine, self._engine, self._client = self._engine, None, None
            if engine is not None:
                try:
                    engine.close()
                finally:
                    self._seat.leave()

    def _uninterrupted(self) -> AbstractContextManager[None]:
        return _HeldInterrupt() if threading.get_ident() == self._main_thread else nullcontext()

    def forget(self) -> None:
        if self._engine is not None:
            self._engine.abandon()
        self._engine = self._client = None
        self._forked = True


def _interruptibly(engine: Engine, client: Client, envelope: p.Envelope) -> p.Reply:
    """Work that may take long runs in a thread of its own, so that Ctrl-C ends only the wait for it."""
    # These are written in C. Thread.start and Future wait on conditions, which an interrupt can leave broken.
    reply: SimpleQueue[p.Reply] = SimpleQueue()
    _thread.start_new_thread(lambda: reply.put(engine.exchange(client, envelope)), ())
    return reply.get()
