"""The engine inside the caller's process."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from replaydb._core.errors import Closed
from replaydb._kernel import protocol as p
from replaydb._transport.election import Seat
from replaydb._transport.interface import Address, Connection
from replaydb._transport.local.mapping import MappingSession
from replaydb._transport.process_hooks import exit_before
from replaydb._transport.shield import shielded

if TYPE_CHECKING:
    from replaydb._kernel.commit.clients import Client
    from replaydb._kernel.engine import Engine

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
        return MappingSession(self, InProcessLink(self, create))


class InProcessLink:
    """The engine runs only in shielded threads, so no signal handler ever finds it half changed or locked."""

    silence_limit: float | None = None

    def __init__(self, address: InProcessAddress, create: bool) -> None:
        self._address, self._create = address, create
        self._engine: Engine | None = None
        self._client: Client | None = None
        self._opening = threading.Lock()
        self._forked = False

    def exchange(self, hello: p.Hello, envelope: p.Envelope, patience: float) -> p.Reply:
        engine, client = self._engine, self._client
        if engine is None or client is None:
            engine, client = shielded(partial(self._open, hello))
        request = envelope.request
        is_long = isinstance(request, _LONG) or getattr(request, "filter", None) is not None
        return shielded(partial(engine.exchange, client, envelope), brief=not is_long)

    def _open(self, hello: p.Hello) -> tuple[Engine, Client]:
        if self._forked:
            raise Closed(
                f"{self._address.path} was opened with in_process=True, and a forked child cannot use it. "
                "Open it without in_process to share it between processes."
            )
        address = self._address
        with self._opening:
            from replaydb._kernel.engine import Engine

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
                exit_before("duckdb")
            self._client = self._engine.join(hello)
            return self._engine, self._client

    def is_connected(self) -> bool:
        return self._engine is not None

    def close(self) -> None:
        shielded(self._close, brief=True)

    def _close(self) -> None:
        with self._opening:  # an interrupted open may still be under way
            engine, self._engine, self._client = self._engine, None, None
            if engine is not None:
                try:
                    engine.close()
                finally:
                    self._seat.leave()

    def forget(self) -> None:
        if self._engine is not None:
            self._engine.abandon()
        self._engine = self._client = None
        self._opening = threading.Lock()
        self._forked = True
