"""The commands that listen on a port: serve and ui."""

import logging
import os
import secrets
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

import typer

import replaydb
from replaydb._core import arguments
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._tools.cli.app import QueryMemoryOption, StoreMemoryOption, StoresArgument, app, connect, warn
from replaydb._transport import tokens
from replaydb._transport.address import memory_bytes, resolved
from replaydb._transport.endpoint import DEFAULT_PORT, Endpoint
from replaydb._transport.tcp import listener

_USUAL_PORT = 7684


@app.command()
def serve(
    path: Annotated[str, typer.Argument(metavar="PATH", help="The store's file, which is made if it is missing.")],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen. Port 0 takes a free one.")
    ] = f"127.0.0.1:{DEFAULT_PORT}",
    token_file: Annotated[
        Path | None, typer.Option(help=f"The token's file, made if it is missing. Or set {tokens.VARIABLE}.")
    ] = None,
    readonly_token_file: Annotated[
        Path | None, typer.Option(help=f"Likewise, for a token that only reads. Or set {tokens.READONLY_VARIABLE}.")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="The server's certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key, if that is in another file.")] = None,
    no_tls: Annotated[bool, typer.Option("--no-tls", help="Allow plain text off loopback.")] = False,
    lease: Annotated[float, typer.Option(help="Seconds of silence after which a client's claims are lost.")] = 60.0,
    max_connections: Annotated[
        int, typer.Option(min=1, max=8192, help="The most connections at once.")
    ] = listener.DEFAULT_MAX_CONNECTIONS,
    memory_limit: StoreMemoryOption = DEFAULT_MEMORY_LIMIT,
) -> None:
    """Hold a store for other hosts, which open replaydb://HOST:PORT. SIGTERM or Ctrl-C commits and ends it."""
    file, endpoint, memory = resolved(path), Endpoint.parse(listen), memory_bytes(memory_limit)
    lease = arguments.number("--lease", lease, 2, 30 * 86400)
    tls = listener.tls_context(endpoint, tls_cert, tls_key, no_tls)
    for token in filter(None, (token_file, readonly_token_file)):
        _prepare_token_file(token)

    def announce(bound: Endpoint) -> None:
        print(f"Serving {file} {'with' if tls else 'without'} TLS at {bound}", flush=True)

    from replaydb._transport.tcp import serving

    keys = serving.keys_from(token_file, readonly_token_file)
    serving.serve(file, listener.Listener(endpoint, keys, tls, max_connections), memory, lease, announce)


@app.command()
def ui(
    stores: StoresArgument,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help=f"By default {_USUAL_PORT}, or a free one if that is taken, as with 0."),
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(help="Keep the token here, so that addresses outlast a restart. Made if missing.")
    ] = None,
    memory_limit: QueryMemoryOption = DEFAULT_MEMORY_LIMIT,
) -> None:
    """Look inside live or finished runs in a web browser. It only reads. Ctrl-C ends it."""
    from replaydb._tools.viewer.server import Viewer

    with connect(stores, memory_limit=memory_limit) as connection:
        token = _kept_token(token_file) if token_file else secrets.token_urlsafe(24)
        Viewer(connection, token).start(listener := _listen(port))
        with suppress(KeyboardInterrupt):
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that temporary copies are removed
            print(f"http://127.0.0.1:{listener.getsockname()[1]}/?{urlencode({'token': token})}", flush=True)
            warn("Open that address in a browser. Whoever has it, on this machine, can read the stores.")
            while True:
                time.sleep(3600)
        logging.disable()  # a page that is cut short now is no fault
    os._exit(0)  # a query may still be running, and DuckDB aborts if Python ends around it


def _prepare_token_file(file: Path) -> None:
    if tokens.create_if_missing(file):
        warn(f"Wrote a new token to {file}")
    elif os.name == "posix" and file.exists() and file.stat().st_mode & 0o004:
        warn(f"Warning: every user can read {file}. Restrict it with chmod 600.")


def _kept_token(file: Path) -> str:
    _prepare_token_file(file := Path(os.path.expanduser(file)))
    tokens.find(file)  # which refuses one that is short or cannot be read
    return file.read_text(errors="replace").strip()


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        reason = os.strerror(error.errno or 0)
        raise replaydb.InvalidInput(f"Cannot listen on port {port}: {reason}. Give another --port, or 0.") from None
