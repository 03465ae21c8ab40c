"""Opening a store."""

import os
import re
import time

from replaydb._core import arguments
from replaydb._core.errors import Displaced, InvalidInput
from replaydb._core.sizes import Size
from replaydb._kernel import protocol as p
from replaydb._store.handle import Store
from replaydb._transport import process_hooks
from replaydb._transport.address import memory_bytes, resolved
from replaydb._transport.endpoint import SCHEME
from replaydb._transport.in_process import InProcessAddress
from replaydb._transport.interface import Address
from replaydb._transport.local.launch import LocalAddress
from replaydb._transport.session import RECONNECT_SECONDS

_HOST_AND_PORT = re.compile(r"[\w.-]{2,}:\d+")
_TRIES_AFTER_REPLACEMENT = 8


def open(
    path: str | os.PathLike[str], readonly: bool = False, memory_limit: Size = p.DEFAULT_MEMORY_LIMIT,
    in_process: bool = False, *, token: str | os.PathLike[str] | None = None,
    tls: bool | str | os.PathLike[str] | None = None, reconnect: float | None = RECONNECT_SECONDS,
) -> Store:  # fmt: skip
    """Open a store. Unless `readonly` is set, this creates the file or upgrades its format as needed.

    Any number of processes may open one path. They share an owner process, which the first of them starts.

    >>> with replaydb.open("run.duckdb") as store:
    ...     store.state["step"] = 100

    Args:
        path: The store's file, or "replaydb://host:port" for a store that `replaydb serve` holds.
        readonly: Whether to refuse every write. Reads then do not count as use for eviction.
        memory_limit: The owner's memory, in bytes or as text such as "2GiB". The first opener sets it.
        in_process: Whether to run the engine in this process, which then holds the file alone.
        token: For a served store, its token, or the Path of a file that holds it.
        tls: For a served store, the path of a certificate to trust, True for the system's authorities, or False
            for plain text. By default only loopback is plain.
        reconnect: For a served store, how many seconds a call waits for a server that has gone away.

    Raises:
        FileMissing: If the folder does not exist, or `readonly` is set and the file does not.
        BadFile: If the file is not a store, is damaged, or comes from a newer release.
        Busy: If another program holds the file.
        ConnectionFailed: If the owner or the server cannot be reached.
    """
    readonly, in_process = arguments.flag("readonly", readonly), arguments.flag("in_process", in_process)
    limit = memory_bytes(memory_limit)
    if not (isinstance(path, str) and path.startswith(SCHEME)):
        if token is not None or tls is not None or _HOST_AND_PORT.fullmatch(str(path)):
            raise InvalidInput(f"A served store's address starts with {SCHEME}, and a file needs no token or tls.")
        return open_address((InProcessAddress if in_process else LocalAddress)(readonly, resolved(path), limit))
    if in_process:
        raise InvalidInput("in_process=True needs the path of a file. Omit it to open a served store.")
    from replaydb._transport.tcp.client import TcpAddress  # ssl takes a while to import

    return open_address(TcpAddress.of(path, readonly, token, tls, arguments.seconds("reconnect", reconnect)))


def open_address(address: Address) -> Store:
    process_hooks.await_dropped(address)
    for _ in range(_TRIES_AFTER_REPLACEMENT):
        try:
            return _connect(address)
        except Displaced:  # the owner of a file that this one replaced ends soon, unless others still use it
            time.sleep(0.5)
    return _connect(address)


def _connect(address: Address) -> Store:
    connection = address.connect(create=not address.readonly)
    try:
        connection.call(p.ListNames("episodes"))  # so that a bad file fails here, and not at first use
    except BaseException:
        connection.abort()
        raise
    return Store(connection)
