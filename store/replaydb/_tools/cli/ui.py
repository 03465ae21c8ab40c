"""The ui command."""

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
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._tools.cli.app import StoresArgument, app, connect, warn
from replaydb._transport import tokens

_USUAL_PORT = 7684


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
    memory_limit: Annotated[
        str, typer.Option(metavar="SIZE", help="How much memory a query of a closed store may use.")
    ] = DEFAULT_MEMORY_LIMIT,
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


def _kept_token(file: Path) -> str:
    tokens.create_if_missing(file := Path(os.path.expanduser(file)))
    tokens.find(file)  # which refuses one that is short or cannot be read
    if os.name == "posix" and file.stat().st_mode & 0o004:
        warn(f"Warning: every user can read {file}. Restrict it with chmod 600.")
    return file.read_text(errors="replace").strip()


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None:
            return _listen(0)
        reason = os.strerror(error.errno or 0)
        raise replaydb.InvalidInput(f"Cannot listen on port {port}: {reason}. Give another --port, or 0.") from None
