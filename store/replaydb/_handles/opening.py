"""Opening a store."""

import os
import re

from replaydb import _protocol as p
from replaydb._connection import process_hooks
from replaydb._connection.address import memory_bytes, resolved
from replaydb._connection.endpoint import SCHEME
from replaydb._connection.in_process import InProcessAddress
from replaydb._connection.interface import Address
from replaydb._connection.local.launch import LocalAddress
from replaydb._connection.session import RECONNECT_SECONDS
from replaydb._core import arguments
from replaydb._core.sizes import Size
from replaydb._errors import InvalidInput
from replaydb._handles.store import Store

_HOST_AND_PORT = re.compile(r"[\w.-]{2,}:\d+")


def open(
    path: str | os.PathLike[str], readonly: bool = False, memory_limit: Size = p.DEFAULT_MEMORY_LIMIT,
    in_process: bool = False, *, token: str | os.PathLike[str] | None = None,
    tls: bool | str | os.PathLike[str] | None = None, reconnect: float | None = RECONNECT_SECONDS,
) -> Store:  # fmt: skip
    """Open a store, creating it or upgrading its format unless `readonly`.

    Any number of processes may open one path: they share an owner process, which the first of them starts
    and whose `memory_limit` it sets. With `in_process`, the caller holds the file alone.

    "replaydb://host:port" opens a store that `replaydb serve` holds, and only that uses the last three options.
    `token` is its token, or the Path of a file that holds it. `tls` is the path of a certificate to trust,
    True for the system's authorities, or False for plain text; by default only loopback is plain.
    `reconnect` is how many seconds a call waits for a server that has gone away.
    """
    readonly, in_process = arguments.flag("readonly", readonly), arguments.flag("in_process", in_process)
    limit = memory_bytes(memory_limit)
    if not (isinstance(path, str) and path.startswith(SCHEME)):
        if token is not None or tls is not None or _HOST_AND_PORT.fullmatch(str(path)):
            raise InvalidInput(f"A served store's address starts with {SCHEME}, and a file needs no token or tls.")
        return open_address((InProcessAddress if in_process else LocalAddress)(readonly, resolved(path), limit))
    if in_process:
        raise InvalidInput("in_process=True needs the path of a file. Omit it to open a served store.")
    from replaydb._connection.tcp.client import TcpAddress  # ssl takes a while to import

    return open_address(TcpAddress.of(path, readonly, token, tls, arguments.seconds("reconnect", reconnect)))


def open_address(address: Address) -> Store:
    process_hooks.await_dropped(address)
    connection = address.connect(create=not address.readonly)
    try:
        connection.call(p.ListNames("episodes"))  # so that a bad file fails here, and not at first use
    except BaseException:
        connection.abort()
        raise
    return Store(connection)
