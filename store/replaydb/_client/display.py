"""How handles show themselves in a terminal and in a notebook."""

from collections.abc import Callable

from replaydb._client.sql import Caller, run_query
from replaydb._core.errors import Error
from replaydb._core.html_tables import html_table
from replaydb._core.sizes import format_size
from replaydb._kernel.protocol import Stats

_QUERY_SECONDS = 5.0


def summary(stats: Stats) -> dict[str, str]:
    """The totals that are worth showing, as text."""
    shown = {
        "name": stats.name,
        "kind": stats.kind,
        "rows": f"{stats.rows:,}" + (f" of {stats.capacity:,}" if stats.capacity else ""),
        "size": format_size(stats.bytes) + (f" of {format_size(stats.budget)}" if stats.budget else ""),
    }
    for total in ("evicted", "compressed", "staged", "evaluated", "running", "queued", "episodes"):
        if count := getattr(stats, total):
            shown[total] = f"{count:,}"
    if stats.checkpoint_bytes:
        shown["kept"] = format_size(stats.checkpoint_bytes)
    return shown | ({} if stats.best is None else {"best": f"{stats.best:.8g}"})


def page(*tables: Callable[[], str]) -> str | None:
    """None if the store cannot be asked, as after `close`. A notebook then shows the plain repr."""
    try:
        return "".join(table() for table in tables)
    except Error:
        return None


def queried(connection: Caller, caption: str, query: str) -> str:
    """SQL counts as no use of any row."""
    rows = run_query(connection, query, None, None, _QUERY_SECONDS).read_all().to_pylist()
    return html_table(caption, [{k: v for k, v in row.items() if v is not None} for row in rows]) * bool(rows)
