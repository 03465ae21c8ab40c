"""Reaching a store that `replaydb serve` holds."""

import os
import socket
import ssl
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from replaydb._core.arguments import brief
from replaydb._core.errors import AccessDenied, ConnectionFailed, Error, InvalidInput, InvalidType
from replaydb._kernel.protocol import Envelope, Goodbye, Hello, Reply
from replaydb._transport import tokens
from replaydb._transport.endpoint import GREETING_SECONDS, Endpoint, tune
from replaydb._transport.interface import Address, Connection
from replaydb._transport.link import LinkDown
from replaydb._transport.session import Session
from replaydb._transport.sockets import OnSilence, SocketLink
from replaydb._transport.tcp import handshake
from replaydb._transport.wire import Channel

TLS_VARIABLE = "REPLAYDB_TLS"

Tls = bool | str | os.PathLike[str] | None

_PROBE_SECONDS = 2.0
_FIRST_TRIES = 3  # a crowded server drops some of those who are waiting to be let in


@dataclass(frozen=True)
class TcpAddress(Address):
    endpoint: Endpoint
    token: tokens.Token
    tls: bool | Path  # a Path holds the only certificates to trust
    patience: float

    @staticmethod
    def of(url: str, readonly: bool, token: str | os.PathLike[str] | None, tls: Tls, patience: float) -> "TcpAddress":
        endpoint = Endpoint.parse(url)
        if (found := tokens.find(token)) is None:
            raise AccessDenied(
                f"{endpoint} needs its token. Pass token=, or set {tokens.VARIABLE}_FILE or {tokens.VARIABLE}."
            )
        return TcpAddress(readonly, endpoint, found, _tls_for(endpoint, tls), patience)

    @property
    def location(self) -> str:
        return str(self.endpoint)

    def connect(self, *, create: bool) -> Connection:
        link = TcpLink(self)
        session = Session(self, link, self.patience)
        link.session = weakref.proxy(session)
        return session


def _tls_for(endpoint: Endpoint, tls: Tls) -> bool | Path:
    if tls is None:
        text = os.environ.get(TLS_VARIABLE, "")
        tls = {"on": True, "off": False, "": not endpoint.is_loopback}.get(text, text)
    if isinstance(tls, bool):
        return tls
    if not isinstance(tls, str | os.PathLike):
        raise InvalidType(f"tls must be True, False or the path of a certificate to trust; got {brief(tls)}.")
    return Path(os.path.abspath(os.path.expanduser(tls)))


class _Mute(TimeoutError):
    """The system accepts connections for a server that has been stopped."""


class TcpLink(SocketLink):
    session: Session  # held weakly

    def __init__(self, address: TcpAddress) -> None:
        super().__init__(address.location)
        self._address = address
        self._has_connected = False

    def exchange(self, hello: Hello, envelope: Envelope, patience: float) -> Reply:
        try:
            return super().exchange(hello, envelope, patience)
        except LinkDown as error:
            if error.unreached and not envelope.writes and isinstance(envelope.request, Goodbye):
                # Nothing is at stake in a goodbye, so close() need not wait for the server.
                raise ConnectionFailed(f"Lost {self._address.location}: {error}.") from None
            raise

    @cached_property
    def _context(self) -> ssl.SSLContext:
        trusted = self._address.tls
        try:
            context = ssl.create_default_context(cafile=trusted if isinstance(trusted, Path) else None)
        except (OSError, ValueError) as error:
            raise InvalidInput(f"tls must name a file of PEM certificates, and {trusted} is none: {error}") from None
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        return context

    def _stopped_owner(self) -> str | None:
        try:
            self._enter(_PROBE_SECONDS).close()
        except _Mute:
            return self.owner.partition(" ")[0]
        except (OSError, Error):
            pass
        return None

    def _dial(self, on_silence: OnSilence) -> Channel:
        """A server that has never answered is more likely mistyped than restarting, so that fails at once."""
        tries = 0
        while True:
            try:
                return self._enter(GREETING_SECONDS)
            except (AccessDenied, ConnectionFailed):
                raise
            except OSError as error:
                if self._has_connected:
                    raise LinkDown(str(error), unreached=True) from error
                final = isinstance(error, ConnectionRefusedError | TimeoutError | socket.gaierror | handshake.Full)
                if final or (tries := tries + 1) == _FIRST_TRIES:
                    raise self._unreachable(error) from None
                time.sleep(0.1 * tries)

    def _unreachable(self, error: OSError) -> ConnectionFailed:
        advice = "Check that `replaydb serve` is running there"
        if isinstance(error, handshake.Full):
            advice = "Raise that limit, or try again later"
        elif isinstance(error, ssl.SSLError):
            advice += " with --tls-cert, or pass tls=False if it has --no-tls"
        return ConnectionFailed(f"Could not connect to {self._address.location}: {error}. {advice}.")

    def _enter(self, seconds: float) -> Channel:
        address, endpoint = self._address, self._address.endpoint
        key, context = address.token.usable_key(), self._context if address.tls else None
        connection = socket.create_connection((endpoint.socket_host, endpoint.port), seconds)
        try:
            tune(connection)
            if context:
                connection = context.wrap_socket(connection, server_hostname=endpoint.host)
            rights = handshake.knock(channel := Channel(connection), key, address.location)
        except ssl.SSLCertVerificationError as error:
            raise AccessDenied(
                f"The certificate of {address.location} is not trusted: {error.verify_message.rstrip('.')}. Use a "
                f"name that it lists, and give its file or its authority's as tls= or {TLS_VARIABLE}."
            ) from None
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise _Mute("it took the connection and then said nothing") from None
            raise
        if rights == "read":  # the server would refuse a write, but only after this side had accepted it
            with suppress(ReferenceError):
                self.session.address = replace(address, readonly=True)
        self._has_connected = True
        return channel
