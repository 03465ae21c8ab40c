"""The TCP side of `replaydb serve`: who is let in, and how many."""

import logging
import socket
import ssl
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from replaydb._core.errors import ConnectionFailed, InvalidInput
from replaydb._kernel.protocol import Hello
from replaydb._transport.endpoint import GREETING_SECONDS, Endpoint, tune
from replaydb._transport.tcp import handshake
from replaydb._transport.tcp.handshake import Rights
from replaydb._transport.wire import Channel

MAX_STRANGERS = 256  # connections that have not yet proved a token
DEFAULT_MAX_CONNECTIONS = 2048

Serve = Callable[[Channel, Callable[[Hello], Hello]], None]

_GRACE_SECONDS = 1.0  # before a stranger may be dropped to make room for the next
_POLL_SECONDS = 0.1
_TLS_ALERT = bytes([21, 3, 3, 0, 2, 2, 40])  # "handshake failure", so that the client can say what is wrong
_log = logging.getLogger("replaydb")


def tls_context(endpoint: Endpoint, certificate: Path | None, key: Path | None, no_tls: bool) -> ssl.SSLContext | None:
    """None for plain text, which off loopback must have been asked for."""
    if certificate is None:
        if key is not None:
            raise InvalidInput("--tls-key needs --tls-cert too.")
        if not endpoint.is_loopback and not no_tls:
            raise InvalidInput(
                f"Other hosts can reach {endpoint}, so it needs TLS. Give --tls-cert and --tls-key, "
                "or --no-tls on a network where nobody else can read or change the traffic."
            )
        return None
    if no_tls:
        raise InvalidInput("Give either --tls-cert or --no-tls, not both.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    try:
        context.load_cert_chain(certificate, key, password="")  # a batch job must not stop at a prompt
    except OSError as error:
        raise InvalidInput(
            f"Cannot use the certificate {certificate} with the key in {key or 'the same file'}: {error}. "
            "Give matching PEM files, with no passphrase."
        ) from None
    return context


class Listener:
    def __init__(
        self, endpoint: Endpoint, keys: Mapping[Rights, bytes], tls: ssl.SSLContext | None, max_connections: int
    ) -> None:
        """It takes the port at once, so that a clash is found before the file is touched."""
        self._keys, self._tls, self._max_connections = keys, tls, max_connections
        self._lock = threading.Lock()
        self._strangers: dict[socket.socket, float] = {}  # oldest first, each a copy by which to cut it off
        self._members: set[socket.socket] = set()
        family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
        try:
            self._listener = socket.create_server((endpoint.socket_host, endpoint.port), family=family, backlog=4096)
        except OSError as error:
            raise ConnectionFailed(f"Cannot listen at {endpoint}: {error}. Choose another with --listen.") from None
        self._listener.settimeout(_POLL_SECONDS)
        self.endpoint = Endpoint(endpoint.host, self._listener.getsockname()[1])

    def open(self, serve: Serve) -> None:
        threading.Thread(target=self._accept, args=(serve,), name="replaydb-listener", daemon=True).start()

    def close(self) -> None:
        self._listener.close()

    def _accept(self, serve: Serve) -> None:
        while self._listener.fileno() >= 0:
            try:
                if not self._make_room():
                    time.sleep(0.01)
                    continue
                connection, peer = self._listener.accept()
                with self._lock:
                    self._strangers[copy := connection.dup()] = time.monotonic()
                threading.Thread(target=self._attend, args=(connection, copy, peer[0], serve), daemon=True).start()
            except TimeoutError:
                pass
            except (OSError, RuntimeError):  # out of descriptors or threads, which passes
                time.sleep(_POLL_SECONDS)

    def _make_room(self) -> bool:
        """A timeout on each read would not stop a peer that sends a byte now and then."""
        with self._lock:
            for copy, since in list(self._strangers.items()):
                crowded = len(self._strangers) >= MAX_STRANGERS
                if time.monotonic() - since < (_GRACE_SECONDS if crowded else GREETING_SECONDS):
                    break
                del self._strangers[copy]
                with copy, suppress(OSError):
                    copy.shutdown(socket.SHUT_RDWR)
            return len(self._strangers) < MAX_STRANGERS

    def _attend(self, connection: socket.socket, copy: socket.socket, peer: str, serve: Serve) -> None:
        try:
            connection.settimeout(GREETING_SECONDS)
            tune(connection)
            speaks_tls = connection.recv(1, socket.MSG_PEEK) == handshake.TLS_FIRST_BYTE
            if speaks_tls and self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True)
            elif speaks_tls:
                connection.recv(4096)
                return connection.sendall(_TLS_ALERT)
            elif self._tls:
                return handshake.demand_tls(Channel(connection))
            channel = Channel(connection)
            if rights := handshake.answer(channel, self._keys, partial(self._admit, copy)):
                serve(channel, partial(_restricted, rights))
            else:
                _log.warning("Refused %s: its token is wrong, or --max-connections is reached.", peer)
        except OSError as error:
            _log.debug("A connection from %s ended: %s", peer, error)
        finally:
            with self._lock:
                self._strangers.pop(copy, None)
                self._members.discard(copy)
                copy.close()
            connection.close()

    def _admit(self, copy: socket.socket) -> bool:
        with self._lock:
            if len(self._members) >= self._max_connections:
                return False
            self._members.add(copy)
            self._strangers.pop(copy, None)
            copy.close()
            return True


def _restricted(rights: Rights, hello: Hello) -> Hello:
    """A remote peer holds by lease, and its id can match no local client's, nor one with other rights."""
    readonly = hello.readonly or rights == "read"
    client = f"{'reader' if readonly else 'writer'}:{hello.client}"
    return msgspec.structs.replace(hello, client=client, process="", readonly=readonly)
