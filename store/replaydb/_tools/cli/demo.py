"""The demo command: it opens the search, runs `replaydb.demo.search` and shows the outcome."""

import json
import math
import shlex
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.table import Table

import replaydb
from replaydb._core.sizes import format_size, parse_size
from replaydb._tools.cli.app import FAILED, INTERRUPTED, app, out, progress_bar, say, warn
from replaydb._tools.cli.options import ShrinkOption
from replaydb.demo._graph_file import read_graph
from replaydb.demo._placement import Graph, Placement
from replaydb.demo._transformer import transformer
from replaydb.demo.search import run

_NAME, _GRAPH_KEY = "placement", "placement/graph"
_FIRST_BUDGET = "100kB"  # small enough for the default run to evict
_BAR_WIDTH = 24
_QUERY = "SELECT score, loads FROM history.placement ORDER BY score LIMIT 5"


@app.command()
def demo(
    path: Annotated[str, typer.Argument(metavar="[PATH]", help="The store to create or resume.")] = "demo.duckdb",
    graph: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A layer graph in JSON. By default, a built-in transformer.")
    ] = None,
    evaluations: Annotated[int, typer.Option(min=1, metavar="N", help="The total that the file should hold.")] = 600,
    workers: Annotated[int, typer.Option(min=1, max=60, metavar="W", help="Worker processes.")] = 2,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help=f"Bytes of samples to keep. A new file gets {_FIRST_BUDGET}.")
    ] = None,
    shrink: ShrinkOption = False,
    seed: Annotated[int, typer.Option(min=0, metavar="S", help="With one worker, a seed repeats a run.")] = 0,
) -> None:
    """Search for a placement of a neural network's layers on devices. Run it again to resume."""
    problem = transformer() if graph is None else read_graph(graph)
    limit = None if budget is None else parse_size("--budget", budget)
    with replaydb.open(path) as db:
        source = "the built-in transformer" if graph is None else repr(graph.name)
        search = _open_search(db, problem, source, limit, shrink)
        before = search.stats().evaluated
        resuming = f", resuming after {before:,} evaluations" if before else ""
        say(f"Placing {len(problem.sizes):,} layers on {problem.devices} devices{resuming}.")
        out.file.flush()
        try:
            saved = _run_with_progress(search, problem, evaluations, workers, seed)
        except KeyboardInterrupt:
            warn(f"Stopped with {search.stats().evaluated:,} evaluations kept. The same command resumes.")
            raise typer.Exit(INTERRUPTED) from None
        best, stats = search.top_k(1), search.stats()
    found = len(best) > 0 and math.isfinite(best["score"][0])
    if found:
        _show_placement(problem, best["action"][0])
    _show_totals(stats, before, evaluations, saved)
    say(f"\nTry: replaydb sql {shlex.quote(path)} {shlex.quote(_QUERY)}")
    if not found:
        warn("No placement tried fits the accelerators' memory. Raise maxSizePerFPGA, maxCPUs or --evaluations.")
        raise typer.Exit(FAILED)


def _open_search(db: replaydb.Store, graph: Graph, source: str, budget: int | None, shrink: bool) -> replaydb.Search:
    """Scores of different graphs must not mix, so the file remembers which one it is for."""
    if _NAME not in db:
        db.state[_GRAPH_KEY] = {"source": source, "fingerprint": graph.fingerprint()}
        return db.search(_NAME, goal="min", budget=budget or _FIRST_BUDGET)
    if not isinstance(known := db.state.get(_GRAPH_KEY), dict):
        raise replaydb.InvalidInput(f"This store has a {_NAME!r} that the demo did not make. Give another PATH.")
    if known.get("fingerprint") != graph.fingerprint():
        raise replaydb.InvalidInput(
            f"This store was started with a different graph ({known.get('source')}, as it was then). "
            "Resume with that graph, or give another PATH."
        )
    return db.search(_NAME, goal="min", budget=budget or ..., shrink=shrink)


def _run_with_progress(search: replaydb.Search, graph: Graph, total: int, workers: int, seed: int) -> int:
    with progress_bar("Searching") as bar:

        def show() -> None:
            stats = search.stats()
            bar(stats.evaluated, max(total, stats.evaluated), None if stats.best is None else f"best {stats.best:.6g}")

        return run(search, graph, total, workers, seed, show)


def _show_placement(graph: Graph, placement: Placement) -> None:
    loads = graph.loads(placement)
    layers, memory = (np.bincount(placement, weights, graph.devices) for weights in (None, graph.sizes))
    table = Table("Device", box=None, pad_edge=False)
    for heading in ("Layers", "Memory", "Load"):
        table.add_column(heading, justify="right")
    table.add_column(style="cyan")
    block = "#" if out.options.ascii_only else "━"
    for device, load in enumerate(loads):
        name = f"{device} {'accelerator' if device < graph.accelerators else 'CPU'}"
        bar = block * round(_BAR_WIDTH * load / (loads.max() or 1))
        table.add_row(name, f"{layers[device]:,}", format_size(memory[device]), f"{load:.3f}", bar)
    out.print(f"\nBest placement: the largest load is {loads.max():.3f}", style="bold")
    say(json.dumps(placement, separators=(",", ":")) + "\n")
    out.print(table)


def _show_totals(stats: replaydb.Stats, before: int, wanted: int, saved: int) -> None:
    say(f"\nEvaluations  {stats.evaluated:,} in the file, {stats.evaluated - before:,} of them new")
    say(f"Saved        {saved:,} evaluations, whose results the store already had")
    of_budget = f" of {format_size(stats.budget)}" if stats.budget else ""
    say(f"Budget       {format_size(stats.bytes)}{of_budget}: {stats.rows:,} samples held, {stats.evicted:,} evicted")
    if stats.evaluated < wanted:
        say(f"The search ended early: all {stats.evaluated:,} placements of this graph have been evaluated.")
    elif before >= wanted:
        say("The file was complete already. Raise --evaluations to search on.")
