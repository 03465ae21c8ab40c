"""The watch and report commands."""

import os
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from rich.live import Live

import replaydb
from replaydb._core.sizes import format_size
from replaydb._files.source import belongs_to_database
from replaydb._kernel.protocol import DEFAULT_MEMORY_LIMIT
from replaydb._tools.cli import dashboard
from replaydb._tools.cli.app import (
    FAILED,
    MemoryOption,
    QueryMemoryOption,
    StoreArgument,
    StoresArgument,
    app,
    connect,
    counted,
    out,
    say,
    warn,
)
from replaydb._tools.cli.tables import print_json
from replaydb._tools.report.monitor import Monitor
from replaydb._tools.report.page import MOST_SECTIONS, Report


@app.command()
def watch(
    store: StoreArgument,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="The least time between updates.")
    ] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Measure for one interval, print and exit.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each update.")] = False,
    memory_limit: MemoryOption = DEFAULT_MEMORY_LIMIT,
) -> None:
    """Follow a run live: rates, best scores, running jobs and budgets. Ctrl-C ends it."""
    if interval != interval:
        raise typer.BadParameter("--interval must be a number of seconds.")
    with replaydb.open(store, readonly=True, memory_limit=memory_limit) as db, suppress(KeyboardInterrupt):
        readings = Monitor(db).readings(interval)
        if out.is_interactive and not (once or json):
            with Live(console=out, auto_refresh=False) as live:
                for reading in readings:
                    live.update(dashboard.screen(store, reading, out), refresh=True)
        for reading in islice(readings, 1, 2 if once else None):  # rates need two readings
            if json:
                print_json(dashboard.plain(reading))
            else:
                dashboard.print_frame(store, reading, out)
                print(end="" if once else "\n")
            sys.stdout.flush()


@app.command()
def report(
    store: StoresArgument,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write, or - for standard output.")
    ] = Path("report.html"),
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help=f"A collection to draw; may be repeated. By default, the largest {MOST_SECTIONS}."
        ),
    ] = None,
    k: Annotated[int, typer.Option("-k", "-n", min=1, max=1000, help="How many of the best rows to list.")] = 10,
    memory_limit: QueryMemoryOption = DEFAULT_MEMORY_LIMIT,
) -> None:
    """Write one self-contained HTML page of plots about a run, or comparing several, live or finished."""
    to_file = str(output) != "-"
    if to_file:
        _check_destination(output := Path(os.path.expanduser(output)))
    with connect(store, memory_limit=memory_limit) as con:
        runs = con.runs  # the page may be passed on, so it gives no more of a path than it must
        title = f"{runs[0]} and {counted(len(runs) - 1, 'other run')}" if len(runs) > 1 else runs[0]
        made = Report(con, title if con._is_union or "://" in store[0] else Path(store[0]).name, only or (), k)
    page = made.html.encode()
    if to_file:
        output.write_bytes(page)
        say(f"Wrote {output} ({format_size(len(page))}).")
    else:
        sys.stdout.buffer.write(page)
    for problem in made.problems:
        warn(problem)
    if made.problems:
        raise typer.Exit(FAILED)


def _check_destination(path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        raise replaydb.InvalidInput(f"Cannot write {path}. Give -o the name of a file in a folder that exists.")
    if belongs_to_database(path) or path.suffix == ".wal":
        raise replaydb.InvalidInput(f"{path} belongs to a database. Give -o another name, such as report.html.")
