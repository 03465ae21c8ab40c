"""Holding a store for other hosts until told to stop."""

import signal
import threading
from collections.abc import Callable
from pathlib import Path

from replaydb._core.errors import InvalidInput
from replaydb._transport import tokens
from replaydb._transport.endpoint import Endpoint
from replaydb._transport.local import owner
from replaydb._transport.tcp.handshake import Rights
from replaydb._transport.tcp.listener import Listener

_HANDOVER_SECONDS = 10.0


def keys_from(token_file: Path | None, readonly_token_file: Path | None) -> dict[Rights, bytes]:
    if (token := tokens.find(token_file)) is None:
        raise InvalidInput(
            f"A server needs a token. Give --token-file, which is made if it is missing, or set {tokens.VARIABLE}."
        )
    keys: dict[Rights, bytes] = {"write": token.usable_key()}
    if reader := tokens.find(readonly_token_file, tokens.READONLY_VARIABLE):
        keys["read"] = reader.usable_key()
        if keys["read"] == keys["write"]:
            raise InvalidInput("The read-only token is the same as the other, so it could write. Make another.")
    return keys


def serve(
    path: Path, listener: Listener, memory_limit: int, silence_limit: float, ready: Callable[[Endpoint], None]
) -> None:
    """Return after SIGTERM or Ctrl-C, once everything is committed and the file is free."""
    try:
        server = owner.start(
            path, lambda visited: True, _HANDOVER_SECONDS, memory_limit=memory_limit, silence_limit=silence_limit
        )
        signal.signal(signal.SIGINT, lambda *_: threading.Thread(target=server.stop).start())
        listener.open(server.serve)
        try:
            ready(listener.endpoint)
            server.run()
        finally:
            server.stop()
    finally:
        listener.close()
    if server.failure:
        raise server.failure
