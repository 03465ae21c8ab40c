"""Pieces that several pages draw."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from replaydb._tools.report.charts import Axis, Plot
from replaydb._tools.report.markup import figure, nothing
from replaydb._tools.viewer.columns import Row
from replaydb._tools.viewer.values import html, is_number
from replaydb._tools.viewer.visit import Visit

MOST_POINTS = 400


def fields(visit: Visit, values: Mapping[str, Any]) -> Markup:
    return html.fields([(name, visit.shown.full(value)) for name, value in values.items()])


def time_tile(label: str, time: str | None) -> tuple[str, str, str]:
    day, _, clock = (time or "").partition(" ")
    return label, clock, f"{day}, UTC" * bool(day)


def says_something(name: str, rows: Sequence[Row], usual: Mapping[str, object]) -> bool:
    """Whether a column has any value but its usual one."""
    return any(row[name] is not None and (name not in usual or row[name] != usual[name]) for row in rows)


def grid(visit: Visit, rows: Sequence[Row], links: Sequence[str] = (), usual: Mapping[str, object] = {}) -> Markup:
    """A short table, without the columns that are empty. Each row's first cell is its link."""
    names = [name for name in (rows[0] if rows else ()) if says_something(name, rows, usual)]
    headings = [(name, any(is_number(row[name]) for row in rows), "", "") for name in names]
    cells = [[visit.shown.brief(row[name]) for name in names] for row in rows]
    return html.table(headings, list(zip(links or [""] * len(rows), cells, strict=True)))


def curve(points: Sequence[tuple[Any, ...]], x_label: str, description: str, span: Sequence[float] = ()) -> Markup:
    """A line through points, each an x, a y and the address that it leads to, if any.

    The y axis also covers `span`.
    """
    drawn = [(x, float(y), link) for x, y, link in points if y is not None and math.isfinite(y)]
    if not drawn:
        return nothing("There is no finite value to draw.")
    xs, ys, _ = zip(*drawn, strict=True)
    up = Axis(min([*ys, *span]), max([*ys, *span]), margin=0.06)
    plot = Plot(Axis(min(xs), max(xs), margin=0.02, whole=True), up, x_label)
    drawn = drawn[:: 1 + len(drawn) // (4 * MOST_POINTS)]
    plot.line([(x, y) for x, y, _ in drawn], "thin")
    if len(drawn) <= MOST_POINTS // 4:
        plot.dots([(x, y) for x, y, _ in drawn], "dots solid")
    plot.links([((x, y), link, f"{x_label} {figure(x)}: {figure(y)}") for x, y, link in drawn if link])
    return plot.svg(description)
