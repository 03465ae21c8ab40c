"""A host and port, and what both ends of a TCP connection agree on."""

import ipaddress
import re
import socket
from contextlib import suppress
from typing import NamedTuple

from replaydb._core.errors import InvalidInput

SCHEME = "replaydb://"
DEFAULT_PORT = 7683
GREETING_SECONDS = 10.0  # for TLS and the token together

_IPV6, _NAME = r"\[([0-9A-Fa-f:.]+(?:%[\w-]{1,16})?)\]", r"([\w-]{1,63}(?:\.[\w-]{1,63})*\.?)"
_HOST_AND_PORT = re.compile(rf"(?:{_IPV6}|{_NAME})(?::(\d{{1,5}}))?/?", re.ASCII)
# A host that vanishes is noticed within a minute, whether or not data is in flight. macOS says TCP_KEEPALIVE.
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPALIVE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_KEEPCNT": 3,
    "TCP_USER_TIMEOUT": 60_000,
}


class Endpoint(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> "Endpoint":
        found = _HOST_AND_PORT.fullmatch(text.removeprefix(SCHEME))
        if not found or (port := int(found[3] or DEFAULT_PORT)) > 65535:
            raise InvalidInput(  # the text is not repeated, since a token may have been put in it
                "A server's address is HOST:PORT, such as node7:7683 or [::1]:7683, with no user, path or query. "
                "The token is given separately."
            )
        return Endpoint((found[1] or found[2]).lower(), port)

    @property
    def is_loopback(self) -> bool:
        """No name but localhost counts, since DNS could point another anywhere."""
        with suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"

    def __str__(self) -> str:
        return f"{SCHEME}[{self.host}]:{self.port}" if ":" in self.host else f"{SCHEME}{self.host}:{self.port}"

    @property
    def socket_host(self) -> str:
        """So that localhost is loopback whatever the resolver says."""
        return "127.0.0.1" if self.host == "localhost" else self.host


def tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        with suppress(AttributeError, OSError):  # each system has only some
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
