"""The panels of a search with several objectives."""

import math
from itertools import combinations

from markupsafe import Markup

from replaydb._tools.report.charts import Axis, Plot, Point, legend
from replaydb._tools.report.markup import figure, nothing, panel, parts, table
from replaydb._tools.report.subject import Subject

_MOST_PAIRS = 3
_MOST_DOTS = 600
_GRID = 40  # the other results are drawn as one dot for each cell that has any
_FENCE = 1.5

Objective = tuple[str, str]


def pairs(subject: Subject) -> list[tuple[Objective, Objective]]:
    return list(combinations(subject.settings.objectives or (), 2))[:_MOST_PAIRS]


def chart(subject: Subject, up: Objective, across: Objective) -> Markup:
    (front, on_front), title = subject.front, f"Pareto front: {up[0]} against {across[0]}"
    every = zip(front[across[0]].tolist(), front[up[0]].tolist(), strict=True)
    keys_at = dict(zip(every, on_front.to_pylist(), strict=True))
    points = sorted(point for point in keys_at if math.isfinite(point[0]) and math.isfinite(point[1]))
    if not points:
        return panel(title, nothing("No result has finite objectives yet."))
    source = f"""SELECT {subject.column((across[0],))} AS x, {subject.column((up[0],))} AS y,
        {{'key': v._id, 'run': {subject.run}::VARCHAR}} AS keys
        FROM {subject.results} v WHERE isfinite(x) AND isfinite(y)"""
    (marks,) = subject.rows(
        f"SELECT {', '.join(f'quantile_disc({c}, [0, 0.1, 0.9, 1])' for c in 'xy')} FROM ({source})"
    )
    (left, right), (low, high) = (_range(marks[n], [point[n] for point in points]) for n in range(2))
    others = subject.rows(
        f"""SELECT min(x), first(y ORDER BY x, y), first(keys ORDER BY x, y) FROM ({source})
        WHERE x BETWEEN $left AND $right AND y BETWEEN $low AND $high
        GROUP BY floor((x / 2 - $left / 2) / $across), floor((y / 2 - $low / 2) / $up) ORDER BY ALL""",
        left=left, right=right, low=low, high=high,
        across=(right / 2 - left / 2) / _GRID or 1.0, up=(high / 2 - low / 2) / _GRID or 1.0,
    )  # fmt: skip
    plot = Plot(Axis(left, right, margin=0.02), Axis(low, high, margin=0.04), across[0])
    plot.dots([row[:2] for row in others], "dots")
    drawn = points[:: 1 + len(points) // _MOST_DOTS]
    if len(subject.settings.objectives or ()) == 2:
        plot.line(_staircase(drawn, across[1]), "record")
    plot.dots(drawn, "record peak")
    targets = {(x, y): keys for x, y, keys in others} | {point: keys_at[point] for point in drawn}
    plot.links((at, subject.link(**keys), ", ".join(map(figure, at))) for at, keys in targets.items())
    keys = legend(
        ("record", f"the front, {len(on_front):,} result{'s' * (len(on_front) != 1)}"), ("dots", "other results")
    )
    better = {"min": "Lower", "max": "Higher"}
    note = f"{better[up[1]]} {up[0]} and {better[across[1]].lower()} {across[0]} are better. Evicted or not."
    return panel(title, keys + plot.svg(title), note)


def _range(marks: list[float] | None, on_front: list[float]) -> tuple[float, float]:
    """All of the front, and the others but for far outliers."""
    low, tenth, ninetieth, high = marks or on_front[:1] * 4
    reach = _FENCE * (ninetieth - tenth) or math.inf
    return min(max(low, tenth - reach), *on_front), max(min(high, ninetieth + reach), *on_front)


def _staircase(points: list[Point], goal_across: str) -> list[Point]:
    """The edge of what the points dominate."""
    corners = points[:1]
    for x, y in points[1:]:
        corners += [(x, corners[-1][1]) if goal_across == "min" else (corners[-1][0], y), (x, y)]
    return corners


def listing(subject: Subject, k: int) -> Markup:
    """Of one run."""
    front, ids = subject.front[0], subject.front[1]["key"].to_pylist()
    shown = min(k, len(ids))
    rows = sorted({round(n * (len(ids) - 1) / max(shown - 1, 1)) for n in range(shown)})
    listed = f"SELECT _id, left(action_str, 1001) FROM {subject.results} WHERE _id IN $ids"
    actions = dict(subject.rows(listed, ids=[ids[n] for n in rows])) if rows else {}
    cells = [[n + 1, *(float(each[n]) for each in front.values()), parts.code(actions.get(ids[n]) or "")] for n in rows]
    note = f"{shown:,} of its {len(ids):,} results, evenly spaced." * (shown < len(ids))
    links = [subject.link(ids[n]) for n in rows]
    body = table(["#", *front, "action"], cells, links) if cells else nothing("No result has a score yet.")
    return panel("On the front", body, note, wide=True)
