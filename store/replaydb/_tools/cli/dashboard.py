"""How `replaydb watch` shows a reading."""

import time
from dataclasses import asdict
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from replaydb._core.sizes import format_size
from replaydb._tools.cli.app import counted, printable
from replaydb._tools.cli.tables import Quantity, print_table
from replaydb._tools.report.monitor import EVALUATED_KINDS, Activity, Observation

_PIPED_ROWS = 40
_LONGEST_ACTION = 200
_GAUGE = 8
_BY_NEED = ["evicted/s", "kind", "evicted", "size", "queued", "running", "rows"]  # what a narrow terminal loses first
_TEXT_COLUMNS = ("name", "kind", "version", "search", "worker", "action")

Rows = list[dict[str, str]]


def plain(reading: Observation) -> dict[str, Any]:
    collections = [
        msgspec.structs.asdict(p.stats)
        | {"best": p.best, "per_second": p.per_second, "evicted_per_second": p.evicted_per_second}
        | ({"version": p.version} if p.version else {})
        for p in reading.collections
    ]
    jobs = [asdict(job) for job in reading.jobs]
    return {"time": time.time(), "collections": collections, "jobs": jobs, "jobs_age": reading.jobs_age}


def print_frame(store: str, reading: Observation, console: Console) -> None:
    if console.is_terminal:
        return console.print(screen(store, reading, console))
    print(_heading(store, reading, _PIPED_ROWS))
    for rows in filter(None, (_collections(reading, _PIPED_ROWS, ""), _jobs(reading))):
        print_table(list(rows[0]), ([v if n in _TEXT_COLUMNS else Quantity(v) for n, v in row.items()] for row in rows))


def screen(store: str, reading: Observation, console: Console) -> RenderableType:
    jobs = _jobs(reading)[: max(0, (console.height - 8) // 2)]
    room = max(1, console.height - 4 - (len(jobs) + 2 if jobs else 0))
    collections = _collections(reading, room, "#-" if console.options.ascii_only else "█░")
    for name in _BY_NEED:
        if collections and sum(min(_width(collections, n), 16) + 2 for n in collections[0]) - 2 > console.width:
            for row in collections:
                row.pop(name, None)
    parts: list[RenderableType] = [Text(_heading(store, reading, room), "bold", no_wrap=True, overflow="ellipsis")]
    for rows, elastic in ((collections, "name"), (jobs, "action")):
        if rows:
            parts += [Text(), _table(rows, elastic, console.width)]
    return Group(*parts)


def _heading(store: str, reading: Observation, room: int) -> str:
    count, running = len(reading.collections), sum(p.stats.running for p in reading.collections)
    shown = f" (the busiest {room} shown)" * (count > room) + f", {counted(running, 'job')} running" * bool(running)
    return f"{time.strftime('%H:%M:%S')}  {counted(count, 'collection')}{shown}  {printable(store)}"


def _collections(reading: Observation, room: int, gauge: str) -> Rows:
    """Columns that are blank for every collection are left out."""
    shown = reading.collections
    if len(shown) > room:
        shown = sorted(shown, key=lambda p: (-p.per_second, -p.stats.running, -p.stats.bytes))[:room]
    rows = [_row(progress, gauge) for progress in shown]
    names = [name for name in (rows[0] if rows else ()) if any(row[name] for row in rows)]
    return [{name: row[name] for name in names} for row in rows]


def _row(progress: Activity, gauge: str) -> dict[str, str]:
    stats = progress.stats
    limits = [used / limit for used, limit in ((stats.bytes, stats.budget), (stats.rows, stats.capacity)) if limit]
    filled = round(_GAUGE * max(limits, default=0))
    bar = gauge and gauge[0] * filled + gauge[1] * (_GAUGE - filled)
    return {
        "name": printable(stats.name),
        "kind": stats.kind,
        "version": printable(progress.version[:24]),
        "new/s": _rate(progress.per_second),
        "best": "" if progress.best is None else f"{progress.best:.7g}",
        "evaluated": f"{stats.evaluated:,}" * (stats.kind in EVALUATED_KINDS),
        "running": f"{stats.running:,}" * (stats.kind in EVALUATED_KINDS),
        "queued": f"{stats.queued:,}" * bool(stats.queued),
        "failures": f"{stats.failures:,}" * bool(stats.failures),
        "given up": f"{stats.given_up:,}" * bool(stats.given_up),
        "rows": f"{stats.rows:,}",
        "size": format_size(stats.bytes),
        "full": f"{bar} {max(limits):4.0%}".strip() if limits else "",
        "evicted": f"{stats.evicted:,}" * bool(limits or stats.evicted),
        "evicted/s": _rate(progress.evicted_per_second) * bool(limits),
    }


def _rate(per_second: float) -> str:
    return f"{per_second:,.{0 if per_second >= 100 or not per_second else 1}f}"


def _jobs(reading: Observation) -> Rows:
    duration = "running for" if reading.jobs_age < 3 else f"running, {reading.jobs_age:.0f} s ago, for"
    return [
        {
            "search": printable(job.collection[:24]),
            "worker": printable(job.worker[-24:]),
            duration: f"{job.seconds:,.1f} s",
            "action": printable((job.action_str or "(too long to show)")[:_LONGEST_ACTION]),
        }
        for job in reading.jobs
    ]


def _width(rows: Rows, name: str) -> int:
    return max(len(name), *(Text(row[name]).cell_len for row in rows))


def _table(rows: Rows, elastic: str, width: int) -> Table:
    """Only the `elastic` column is shortened to fit."""
    spare = max(6, width - sum(_width(rows, name) + 2 for name in rows[0] if name != elastic))
    columns = (
        Column(
            name, justify="left" if name in _TEXT_COLUMNS else "right", no_wrap=True,
            max_width=spare if name == elastic else None, style={"best": "green", "full": "cyan"}.get(name, ""),
        )
        for name in rows[0]
    )  # fmt: skip
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        table.add_row(*map(Text, row.values()))
    return table
