"""The panels that set several runs of one collection side by side."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
from markupsafe import Markup

from replaydb._core.sizes import format_size
from replaydb._tools.report.charts import Axis, Plot, Point, legend, steps
from replaydb._tools.report.markup import Figure, figure, nothing, panel, table
from replaydb._tools.report.scores import drawn_range
from replaydb._tools.report.subject import Subject

_CELLS = 100  # along the axis, in each of which a run has one point
_MOST_LINES = 30
_MOST_LISTED = 25
MOST_OBJECTIVES = 4


def curve_panels(subject: Subject) -> Iterator[Callable[[], Markup]]:
    """Each series is a query for `run`, the count `n`, and `value`."""
    if subject.kind == "episodes":
        ended = f"{subject.meta('episodes')} AND ended IS NOT NULL"
        series = f"""SELECT _run AS run, sum(length) OVER (PARTITION BY _run ORDER BY ended, episode)::BIGINT AS n,
            if(status = 'interrupted', NULL, "return") AS value {ended}"""
        yield partial(_from_series, subject, series, None, "Return", "steps")
    elif subject.kind == "study":
        study = subject.study
        for place, goal in enumerate(study.directions[:MOST_OBJECTIVES], 1):
            series = f"""SELECT _run AS run, number + 1 AS n,
                if(state = 'COMPLETE' AND feasible, objectives[{place}], NULL) AS value {subject.meta("trials")}"""
            which = f" ({study.value_columns[place - 1]})" * (len(study.directions) > 1)
            yield partial(_from_series, subject, series, goal, f"Best so far{which}", "trials")
    elif subject.kind == "search":
        series = (
            f"SELECT _run AS run, evaluation AS n, if(feasible, score, NULL) AS value {subject.meta('best_so_far')}"
        )
        yield partial(_from_series, subject, series, subject.settings.goal, "Best so far", "evaluation")
    elif score := subject.score:
        series = f"""SELECT {subject.run} AS run, row_number() OVER (PARTITION BY {subject.run} ORDER BY v._seq) AS n,
            {subject.column(score.path)}::DOUBLE AS value FROM {subject.view} v"""
        yield partial(
            _from_series, subject, series, subject.settings.goal, "Best so far", "row held, in order of arrival"
        )


def _from_series(subject: Subject, series: str, goal: str | None, what: str, x_label: str) -> Markup:
    """With a goal a run's curve is its best so far, and otherwise its mean within each cell."""
    cells = subject.rows(
        f"""WITH s AS MATERIALIZED (SELECT run, n, if(isfinite(value), value, NULL) AS value FROM ({series}))
        SELECT run, max(n), {goal or "avg"}(value) FROM s, (SELECT greatest(max(n), 1) AS last FROM s)
        GROUP BY run, (n * {_CELLS} - 1) // last ORDER BY 2"""
    )
    runs: dict[str, list[Point]] = defaultdict(list)
    for run, n, value in cells:
        if value is not None or runs[run]:
            runs[run].append((n, runs[run][-1][1] if value is None else value))
    for points in runs.values() if goal else ():
        records = accumulate((y for _, y in points), min if goal == "min" else max)
        points[:] = zip([x for x, _ in points], records, strict=True)
    return curves(f"{what} of each run", x_label, {run: runs[run] for run in subject.runs if runs[run]}, goal)


def median_and_spread(runs: Sequence[Sequence[Point]], *, held: bool) -> list[tuple[float, ...]]:
    """At each x that half of the runs span: x, and the quartiles over those that do. A `held` curve has steps."""
    xs = np.unique([x for points in runs for x, _ in points])
    xs = xs[np.unique(np.linspace(0, len(xs) - 1, 2 * _CELLS).round().astype(int))]
    values = np.full((len(runs), len(xs)), np.nan)
    for row, points in zip(values, runs, strict=True):
        own_xs, own_ys = np.array(points, np.float64).T
        within = (own_xs[0] <= xs) & (xs <= own_xs[-1])
        at = xs[within]  # in halves, since the difference of two doubles may overflow
        row[within] = own_ys[own_xs.searchsorted(at, "right") - 1] / 2 if held else np.interp(at, own_xs, own_ys / 2)
    enough = 2 * np.count_nonzero(~np.isnan(values), axis=0) >= len(runs)
    quartiles = 2 * np.nanquantile(values[:, enough], [0.25, 0.5, 0.75], axis=0) if enough.any() else [[]] * 3
    return [tuple(map(float, row)) for row in zip(xs[enough], *quartiles, strict=True)]


def curves(title: str, x_label: str, runs: Mapping[str, Sequence[Point]], goal: str | None) -> Markup:
    """Each run's points are finite and in order. With a goal, a curve holds its value until its next point."""
    if not runs:
        return panel(title, nothing("No run has a finite score yet."), wide=True)
    every = list(runs.values())
    spread = median_and_spread(every, held=goal is not None)
    marks = np.quantile([y for points in every for _, y in points], [0, 0.02, 0.98, 1], method="lower").tolist()
    x = Axis(0, max(points[-1][0] for points in every), margin=0.01, whole=True)
    plot = Plot(x, Axis(*drawn_range(marks, goal), margin=0.04), x_label, wide=True)

    def shaped(points: Sequence[Point]) -> Sequence[Point]:
        return steps(points, points[-1][0]) if goal else points

    if spread:
        lower, middle, upper = (list(shaped([(row[0], row[n]) for row in spread])) for n in (1, 2, 3))
        plot.area(lower + upper[::-1], "band")
    for run, points in list(runs.items())[:_MOST_LINES]:
        plot.line([*shaped(points), points[-1]], "thin run", f"{run}: {figure(points[-1][1])}")
    if spread:
        plot.line([*middle, middle[-1]], "record")
    last = f", {figure(spread[-1][2])} at {spread[-1][0]:,.0f}" if spread else ""
    keys = legend(("record", f"median{last}"), ("band", "middle half"), ("thin", "each run"))
    note = f"{len(runs):,} run{'s' * (len(runs) != 1)}. The median and the band are over those that have got that far, "
    note += "and end where fewer than half have." + f" The first {_MOST_LINES} have lines." * (len(runs) > _MOST_LINES)
    return panel(title, keys + plot.svg(title), note, wide=True)


def listing(subject: Subject, is_live: Callable[[str], bool]) -> Markup:
    runs = [(run, stats) for run, (stats, _) in subject.runs.items()]
    sign = 1 if (subject.study.directions[0] if subject.kind == "study" else subject.settings.goal) == "min" else -1
    runs.sort(key=lambda each: (each[1].best is None, sign * (each[1].best or 0)))
    rows = (
        [
            *(run, "open now" * is_live(run), stats.best, stats.evaluated or None, stats.running or None),
            *(stats.episodes or None, stats.rows, Figure(format_size(stats.bytes)), stats.evicted),
        ]
        for run, stats in runs[:_MOST_LISTED]
    )
    names = ["run", "state", "best", "evaluated", "running", "episodes", "rows", "size", "evicted"]
    note = f"The first {_MOST_LISTED} of {len(runs):,}, best first." * (len(runs) > _MOST_LISTED)
    links = [subject.linker(run, None) for run, _ in runs[:_MOST_LISTED]] if subject.linker else []
    return panel("Runs", table(names, rows, links), note, wide=True)
