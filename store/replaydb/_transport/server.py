"""Serving an engine over sockets, with a thread for each connection."""

import hmac
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from replaydb._core import families, platform
from replaydb._core.errors import Error
from replaydb._kernel.commit.clients import Client
from replaydb._kernel.engine import Engine
from replaydb._kernel.protocol import VERSION, Envelope, Failure, Goodbye, Hello, Reply, Welcome
from replaydb._transport.election import Seat
from replaydb._transport.endpoint import GREETING_SECONDS
from replaydb._transport.wire import GREETING_BYTES, Broken, Channel

_POLL_SECONDS = 0.1
_FRESHEN_SECONDS = 3600.0
_ENVELOPES = families.decoder(Envelope)
_HELLOS = msgspec.msgpack.Decoder(Hello)
_log = logging.getLogger("replaydb")


class Server:
    def __init__(self, engine: Engine, seat: Seat, stay: Callable[[bool], bool]) -> None:
        """With no client left, the server ends unless `stay` says otherwise. It is told if any ever came."""
        self.failure: Error | None = None  # from the last commit
        self._engine, self._seat, self._stay = engine, seat, stay
        self._identity = platform.process_identity(os.getpid()) or ""
        self._door = threading.Lock()  # nobody joins while the last client leaves
        self._stopped = self._visited = False
        self._farewells = threading.Condition()
        self._leaving = 0
        self._listen()

    def _listen(self) -> None:
        platform.runtime_folder()
        self._listener, self._secret = platform.listen_privately(self._seat.socket)
        self._listener.settimeout(_POLL_SECONDS)
        self._seat.announce()

    def run(self) -> None:
        """Accept local clients until the server stops."""
        freshened = time.monotonic()
        while not self._stopped:
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve_local, args=(connection,), daemon=True).start()
            except TimeoutError:
                self._stop_if_unused()
                with self._door:
                    if not self._stopped and not self._seat.socket.exists():
                        self._listener.close()
                        self._listen()
            except (OSError, RuntimeError):  # out of descriptors or threads, which passes
                time.sleep(_POLL_SECONDS * (not self._stopped))
            if time.monotonic() - freshened > _FRESHEN_SECONDS:
                self._seat.keep_fresh()
                freshened = time.monotonic()
        self.stop()  # waits for the thread that is closing the file
        with self._farewells:
            self._farewells.wait_for(lambda: not self._leaving, 2)

    def _serve_local(self, connection: socket.socket) -> None:
        connection.settimeout(GREETING_SECONDS)
        with suppress(OSError), connection:
            if self._secret:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if not self._secret or hmac.compare_digest(connection.recv(len(self._secret)), self._secret):
                self.serve(Channel(connection))

    def serve(self, channel: Channel, restrict: Callable[[Hello], Hello] = lambda hello: hello) -> None:
        """Answer one trusted connection until it ends. `restrict` may take rights from what it asks for."""
        try:
            if (client := self._welcome(channel, restrict)) is None:
                return
            channel.socket.settimeout(None)
            channel.takes_runs = True
            while True:
                envelope = channel.receive(_ENVELOPES)
                if isinstance(envelope.request, Goodbye):
                    self._see_off(channel, client, envelope)
                    continue
                reply = self._engine.exchange(client, envelope)
                if self._stopped:
                    return  # the client sends it again, to the next server
                if not envelope.unanswered:
                    channel.send(reply)
                del envelope, reply  # an idle connection must not hold a large batch
                self._engine.do_chores()
        except Broken as error:
            _log.debug("A connection ended: %s", error)
        finally:
            channel.close()

    def _welcome(self, channel: Channel, restrict: Callable[[Hello], Hello]) -> Client | None:
        hello = channel.receive(_HELLOS, GREETING_BYTES)
        welcome, client = Welcome(VERSION, self._identity), None
        with self._door:
            if self._stopped:
                return None
            try:
                client = self._engine.join(restrict(hello)) if hello.version == VERSION else None
            except Error as error:
                welcome.failure = Failure.of(error)
            self._visited |= not hello.guest
        welcome.silence_limit = self._engine.silence_limit if client and not client.holder.process else None
        channel.send(welcome)
        return client

    def _see_off(self, channel: Channel, client: Client, envelope: Envelope) -> None:
        """The last client's goodbye returns only when the file is complete and free."""
        with self._farewells:
            self._leaving += 1
        try:
            reply: Reply = self._engine.exchange(client, envelope)
            self._stop_if_unused()
            reply.last = self._stopped
            channel.send(reply)
        finally:
            with self._farewells:
                self._leaving -= 1
                self._farewells.notify_all()

    def _stop_if_unused(self) -> None:
        with self._door:
            if not self._stopped and not self._engine.has_clients() and not self._stay(self._visited):
                self._shut()

    def stop(self) -> None:
        """Commit and let go of the file, whoever is still connected."""
        with self._door:
            if not self._stopped:
                self._shut()

    def _shut(self) -> None:
        self._stopped = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread that is accepting
        self._listener.close()
        try:
            self._engine.close()
        except Error as error:
            self.failure = error
            _log.error("The last commit failed: %s", error)
        with suppress(OSError):  # on Windows, a client may be reading it
            self._seat.socket.unlink()
        self._seat.leave()
