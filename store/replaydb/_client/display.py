"""How handles show themselves in a terminal and in a notebook."""

from collections.abc import Sequence
from html import escape

from replaydb._core.sizes import format_size
from replaydb._kernel.protocol import Stats

_MOST_ROWS = 40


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


def html_table(caption: str, rows: Sequence[dict[str, str]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    head = "".join(f"<th>{escape(name)}</th>" for name in names)
    body = "".join(
        "<tr>" + "".join(f"<td>{escape(row.get(name, ''))}</td>" for name in names) + "</tr>"
        for row in rows[:_MOST_ROWS]
    )
    more = f" (the first {_MOST_ROWS} of {len(rows):,})" * (len(rows) > _MOST_ROWS)
    return f"<table><caption>{escape(caption)}{more}</caption><tr>{head}</tr>{body}</table>"
