"""The serve and merge commands."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from replaydb._core import arguments
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._store.closed import merge as merge_stores
from replaydb._tools.cli.app import app, err
from replaydb._transport import tokens
from replaydb._transport.address import memory_bytes, resolved
from replaydb._transport.endpoint import DEFAULT_PORT, Endpoint
from replaydb._transport.tcp import listener

_Memory = Annotated[str, typer.Option(metavar="SIZE", help="How much memory the store may use.")]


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
    memory_limit: _Memory = DEFAULT_MEMORY_LIMIT,
) -> None:
    """Hold a store for other hosts, which open replaydb://HOST:PORT. SIGTERM or Ctrl-C commits and ends it."""
    file, endpoint, memory = resolved(path), Endpoint.parse(listen), memory_bytes(memory_limit)
    lease = arguments.number("--lease", lease, 2, 30 * 86400)
    tls = listener.tls_context(endpoint, tls_cert, tls_key, no_tls)
    for token in filter(None, (token_file, readonly_token_file)):
        if tokens.create_if_missing(token):
            err.print(f"Wrote a new token to {token}", soft_wrap=True)
        elif os.name == "posix" and token.exists() and token.stat().st_mode & 0o004:
            err.print(f"Warning: every user can read {token}. Restrict it with chmod 600.", soft_wrap=True)

    def announce(bound: Endpoint) -> None:
        print(f"Serving {file} {'with' if tls else 'without'} TLS at {bound}", flush=True)

    from replaydb._transport.tcp import serving

    keys = serving.keys_from(token_file, readonly_token_file)
    serving.serve(file, listener.Listener(endpoint, keys, tls, max_connections), memory, lease, announce)


@app.command()
def merge(
    out: Annotated[str, typer.Argument(metavar="OUT", help="The new store's file.")],
    stores: Annotated[list[str], typer.Argument(metavar="STORE...", help="Closed stores, or folders of shards.")],
    partial: Annotated[bool, typer.Option("--partial", help="Go on although some shards are missing.")] = False,
    first_state: Annotated[
        bool, typer.Option("--first-state", help="Where db.state differs, keep the first store's value.")
    ] = False,
    conflicts: Annotated[
        Literal["latest", "first", "mean"] | None, typer.Option(help="Which score stands where the stores disagree.")
    ] = None,
    memory_limit: _Memory = DEFAULT_MEMORY_LIMIT,
) -> None:
    """Write one new store from several stores or shards, which are left as they are."""
    totals = merge_stores(
        out, stores, partial=partial, first_state=first_state, conflicts=conflicts, memory_limit=memory_limit
    )
    print(f"Merged {sum(stats.rows for stats in totals):,} rows into {out}. Collections: {len(totals):,}.")
