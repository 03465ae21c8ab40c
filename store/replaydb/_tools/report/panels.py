"""The panels about storage, workers and the best rows."""

from collections import defaultdict
from itertools import accumulate

import numpy as np
from markupsafe import Markup

from replaydb import Stats
from replaydb._core.rows.fields import Spec
from replaydb._core.sizes import format_size
from replaydb._tools.report import charts
from replaydb._tools.report.markup import Figure, figure, nothing, panel, parts, table
from replaydb._tools.report.subject import Querier, Subject

_MOST_FIELDS = 8
_MOST_LANES = 12
_MOST_COLUMNS = 6
_MOST_PARAMETERS = 10
_SHOWN_VALUES = 8
_TIME_SPANS = 60
_EVICTION_SPANS = 150


def bytes_by_field(subject: Subject, stats: Stats) -> Markup:
    sums = ", ".join(["0", *(_stored_size(subject, spec) for spec in subject.specs if spec.variable)])
    ((count, _, *measured),) = subject.rows(f"SELECT count(*), {sums} FROM {subject.view} v")
    if not count:
        return panel("Bytes by field", nothing("No rows are held."))
    sizes = [(spec.name, measured.pop(0) if spec.variable else count * spec.nbytes) for spec in subject.specs]
    sizes.sort(key=lambda item: -item[1])
    if len(rest := sizes[_MOST_FIELDS - 1 :]) > 1:
        sizes[_MOST_FIELDS - 1 :] = [(f"({len(rest):,} more)", sum(size for _, size in rest))]
    sizes.append(("(overhead)", max(0, stats.bytes - sum(size for _, size in sizes))))
    total = sum(size for _, size in sizes) or 1
    bars = charts.shares([(name, n, f"{format_size(n)} · {n / total:.0%}") for name, n in sizes], "Bytes by field")
    others = {"staged rows": stats.staged, "codes": subject.settings.embedding, "first observations": stats.episodes}
    rest_is = ", ".join(["a fixed cost for each row", *(name for name, present in others.items() if present)])
    return panel("Bytes by field", bars, f"As the budget counts them. Overhead: {rest_is}.")


def _stored_size(subject: Subject, spec: Spec) -> str:
    column = subject.column(spec.path)
    if spec.compress or spec.dtype == "bytes":
        size = f"octet_length({column})"
    else:
        size = f"len({column}) * {np.dtype(spec.held_dtype).itemsize}" if spec.numeric else f"strlen({column})"
    return f"coalesce(sum({size}), 0)::BIGINT"


def evictions(subject: Subject) -> Markup:
    spans = subject.rows(
        f"""WITH e AS (SELECT epoch(time) - min(epoch(time)) OVER () AS t, rows, bytes
            FROM meta.evictions WHERE collection = $name)
        SELECT max(t), sum(rows)::BIGINT, sum(bytes)::BIGINT FROM e, (SELECT max(t) + 1e-6 AS last FROM e)
        GROUP BY floor(t * {_EVICTION_SPANS} / last) ORDER BY 1"""
    )
    if not spans:
        return panel("Evictions", nothing("Nothing has been evicted."))
    size, unit = charts.time_unit(spans[-1][0])
    totals, end = list(accumulate(rows for _, rows, _ in spans)), spans[-1][0] / size * 1.01 or 1
    outline = charts.steps([(row[0] / size, total) for row, total in zip(spans, totals, strict=True)], end)
    y = charts.Axis(0, 1.05 * totals[-1] or 1, whole=True)
    plot = charts.Plot(charts.Axis(0, end), y, f"{unit} since the first eviction")
    plot.area([(outline[0][0], 0), *outline, (end, 0)], "band")
    plot.line(outline, "line")
    freed = format_size(sum(nbytes for _, _, nbytes in spans))
    note = f"{totals[-1]:,} rows and {freed} in all, under evict={subject.settings.evict!r}."
    return panel("Evictions", charts.legend(("line", "rows evicted so far")) + plot.svg("Evictions"), note)


def workers(subject: Subject) -> Markup:
    view, ended = ("attempts", "finished") if subject.kind == "search" else ("episodes", "ended")
    return activity(subject, f"FROM meta.{view} WHERE collection = $name", ended, view)


def activity(subject: Querier, source: str, ended: str, noun: str) -> Markup:
    """`source` is a FROM clause with the columns worker, status, started and the one that `ended` names."""
    cells = subject.rows(
        f"""WITH a AS MATERIALIZED (SELECT worker, epoch(coalesce({ended}, started)) AS t {source}),
            busiest AS (SELECT worker FROM a GROUP BY worker ORDER BY count(*) DESC, worker LIMIT {_MOST_LANES}),
            whole AS (SELECT min(t) AS first, max(t) - min(t) AS seconds, count(DISTINCT worker) AS everyone FROM a)
        SELECT if(worker IN (FROM busiest), worker, '(the others)') AS lane,
            least(floor((t - first) * {_TIME_SPANS} / (seconds + 1e-6)), {_TIME_SPANS - 1})::INTEGER AS span,
            count(*), any_value(seconds), any_value(everyone)
        FROM a, whole GROUP BY lane, span ORDER BY span, lane"""
    )
    if not cells:
        return panel("Worker activity", nothing("No worker has run yet."))
    lanes: dict[str, dict[int, int]] = defaultdict(dict)
    for lane, span, count, *_ in cells:
        lanes[lane][span] = count
    seconds, everyone = cells[0][3:]
    outcomes = subject.rows(f"SELECT status, count(*) {source} GROUP BY status ORDER BY 2 DESC, 1")
    listed = ", ".join(f"{count:,} {status}" for status, count in outcomes)
    note = f"{noun.capitalize()} by {everyone:,} worker{'s' * (everyone != 1)}, stronger where more ended: {listed}."
    return panel("Worker activity", charts.lanes(list(lanes.items()), _TIME_SPANS, seconds, "Worker activity"), note)


def top_rows(subject: Subject, score: Spec, k: int) -> Markup:
    is_search = subject.kind == "search"
    hidden = {"action_str", "on_policy", "rank" * (subject.settings.reference is None)} if is_search else set()
    others = [spec for spec in subject.specs if spec.path != score.path and spec.path[0] not in hidden]
    shown = [spec for spec in others if _is_shown(spec)]
    shown = [score, *shown[:_MOST_COLUMNS]]
    column, order = subject.column(score.path), "ASC" if subject.settings.goal == "min" else "DESC"
    selected = [_preview(subject, spec) for spec in shown] + ["left(v.action_str, 1001)" if is_search else "v._id"]
    rows = subject.rows(
        f"SELECT {subject.run} AS run, v._id, {', '.join(selected)} "
        f"FROM {subject.results if is_search else subject.view} v "
        f"WHERE {column} IS NOT NULL ORDER BY {column} {order}, 1, v.{'_id' if is_search else '_seq'} LIMIT {k}"
    )
    cells = [
        [place, run, *map(_cell, values), parts.code(last or "") if is_search else last]
        for place, (run, _, *values, last) in enumerate(rows, 1)
    ]
    names = ["#", "run", *(spec.name for spec in shown), "action" if is_search else "_id"]
    body = table(names, cells, [subject.link(key, run) for run, key, *_ in rows])
    more = len(others) - len(shown) + 1
    note = ("Evicted or not." if is_search else "Of the rows held now.") + f" Fields left out: {more:,}." * bool(more)
    empty = nothing("No result has a score yet." if is_search else "No scored row is held.")
    return panel(f"Top {len(rows) or k}", body if rows else empty, note, wide=True)


def _is_shown(spec: Spec) -> bool:
    """A report is made to be passed on, and a program's stderr may hold anything that was in its environment."""
    is_log = spec.path[-1].lower() == "stderr" and not spec.numeric
    return spec.dtype != "bytes" and not spec.compress and spec.elements <= 64 and not is_log


def _preview(subject: Subject, spec: Spec) -> str:
    column = subject.column(spec.path)
    return f"left({column}, 61)" if not spec.numeric else f"{column}[:{_SHOWN_VALUES + 1}]" if spec.shape else column


def _cell(value: object) -> object:
    if not isinstance(value, list):
        return value
    items = [f"{item:.4g}" if isinstance(item, float) else str(item) for item in value[:_SHOWN_VALUES]]
    return f"[{', '.join(items + ['…'] * (len(value) > _SHOWN_VALUES))}]"


def top_episodes(subject: Subject, k: int) -> Markup:
    rows = subject.rows(
        f"""SELECT "return", length, episode, status, stream, strftime(ended, '%Y-%m-%d %H:%M:%S')
        FROM meta.episodes WHERE collection = $name AND status IN ('terminated', 'truncated') AND NOT isnan("return")
        ORDER BY "return" DESC, started, episode LIMIT {k}"""
    )
    names = ["#", "return", "length", "episode", "status", "stream", "ended (UTC)"]
    cells = ([place, *row[:2], Figure(row[2]), *row[3:]] for place, row in enumerate(rows, 1))
    body = table(names, cells, [subject.link(row[2]) for row in rows]) if rows else nothing("None has ended.")
    return panel(f"Top {figure(len(rows) or k)} episodes", body, "Evicted or not.", wide=True)


def top_trials(subject: Subject, k: int) -> Markup:
    best, objectives = subject.study.best(k), len(subject.study.directions)
    names = best.column_names[: 1 + bool(subject.runs) + objectives + _MOST_PARAMETERS]
    rows = zip(*(best.column(n).to_pylist() for n in range(len(names))), strict=True)
    more = best.num_columns - len(names)
    title = f"Top {len(best) or k}" if objectives == 1 else "Pareto front"
    note = "Of the complete and feasible trials." + f" Parameters left out: {more:,}." * bool(more)
    runs = best.column(0).to_pylist() if subject.runs else [None] * len(best)
    links = list(map(subject.link, best["number"].to_pylist(), runs))
    return panel(title, table(names, rows, links) if len(best) else nothing("No trial is complete."), note, wide=True)
