"""The panels that explain a search or a study: each parameter against the score, and the failures by their error."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from markupsafe import Markup

from replaydb._core.arrays import Array
from replaydb._core.sql_text import quote
from replaydb._features.searches.columns import added_names
from replaydb._tools.report.charts import Axis, Categories, LogAxis, Plot, legend
from replaydb._tools.report.markup import nothing, panel, parts, table
from replaydb._tools.report.scores import drawn_range, score_axis
from replaydb._tools.report.subject import Subject

MOST_PARAMETERS = 24
_SAMPLE = 20_000  # results, from which the medians are taken
_MOST_DOTS = 300
_MOST_CATEGORIES = 8
_MOST_ERRORS = 12
# A traceback names its exception after the last frame. Other errors start with their cause, and `replaydb run` puts
# the program's stderr after that. A very long one has lost its start.
_ERRORS_LINE = r"""if(starts_with(error, 'Traceback ') OR length(error) >= 16384,
    regexp_extract(error, '(?s).*\n  File [^\n]*\n(?: [^\n]*\n)*([^\n]*)', 1), split_part(error, chr(10), 1))"""


class Effects:
    """One query fetches a sample of the results, which all the panels then share."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._goal: str
        if subject.kind == "study":
            study = subject.study
            self._noun, self._goal, self._key = study.value_columns[0], study.directions[0], "number"
            self._source = f"(FROM {study.view} WHERE state = 'COMPLETE' AND feasible)"
        else:
            self._noun, self._goal, self._key = "score", subject.settings.goal, "_id"
            self._source = subject.results

    @cached_property
    def parameters(self) -> dict[str, str]:
        """Each by its name, with the SQL for its value."""
        if self._subject.kind == "study":
            return {name: f"v.{quote(name)}" for name in self._subject.study.parameter_columns()}
        column = f"v.{quote(added_names(self._subject.specs)['params'])}"
        return dict(
            self._leaves("", column, self._subject.arrow(f"SELECT {column} FROM {self._source} v LIMIT 0")[0].type)
        )

    def _leaves(self, name: str, value: str, kind: Any) -> Iterator[tuple[str, str]]:
        if pa.types.is_struct(kind):
            for member in kind:
                inner = f"{name}.{member.name}" if name else member.name
                yield from self._leaves(inner, f"{value}.{quote(member.name)}", member.type)
        elif pa.types.is_list(kind):
            ((longest,),) = self._subject.rows(f"SELECT coalesce(max(len({value})), 0) FROM {self._source} v")
            for n in range(longest) if longest <= MOST_PARAMETERS else ():  # a longer one is no list of parameters
                yield from self._leaves(f"{name or 'action'}[{n}]", f"{value}[{n + 1}]", kind.value_type)
        elif not (pa.types.is_string(kind) and self._is_free_text(value)):
            yield name or "action", value

    def _is_free_text(self, value: str) -> bool:
        """As a program or a prompt is. No two results share it, so there is nothing to compare."""
        some = f"SELECT {value} AS text FROM {self._source} v WHERE text IS NOT NULL LIMIT 1000"
        ((distinct, total),) = self._subject.rows(f"SELECT count(DISTINCT text), count(*) FROM ({some})")
        return bool(distinct > max(_MOST_CATEGORIES, total / 2))

    @cached_property
    def _sample(self) -> Any:
        """In random order, after the best."""
        values = [f"{value} AS p{n}" for n, value in enumerate(list(self.parameters.values())[:MOST_PARAMETERS])]
        own = [f"{self._subject.run} AS run", f"v.{self._key} AS key", f"v.{quote(self._noun)} AS score"]
        best = f"score {'DESC' if self._goal == 'max' else 'ASC'}, run, key"
        return self._subject.arrow(
            f"""WITH s AS MATERIALIZED (
                FROM (SELECT {", ".join(own + values)} FROM {self._source} v) WHERE isfinite(score))
            SELECT s.*, total FROM s, (SELECT count(*) AS total, first((run, key) ORDER BY {best}) AS top FROM s)
            ORDER BY (run, key) IS DISTINCT FROM top, hash(run, key) LIMIT {_SAMPLE}"""
        )

    def panels(self) -> Iterator[Callable[[], Markup]]:
        for place in range(min(len(self.parameters), MOST_PARAMETERS)):
            yield partial(self._panel, place)

    def _panel(self, place: int) -> Markup:
        sample, names = self._sample, list(self.parameters)
        total = sample["total"][0].as_py() if len(sample) else 0
        note = f" From a sample of {len(sample):,} of the {total:,} results." * (total > len(sample))
        if place == MOST_PARAMETERS - 1 < len(names) - 1:
            note += f" Parameters left out: {len(names) - MOST_PARAMETERS:,}."
        values, scores = sample[f"p{place}"].to_pylist(), sample["score"].to_numpy()

        def link(n: int) -> str:
            return self._subject.link(sample["key"][n].as_py(), sample["run"][n].as_py())

        return _effect(names[place], values, scores, self._noun, self._goal, note, link)


def _effect(
    name: str, values: Sequence[Any], scores: Array, noun: str, goal: str, note: str, link: Callable[[int], str]
) -> Markup:
    """One parameter against finite scores. A value is None where it was not used. The first dots are the ones drawn."""
    title = f"{name} against {noun}"
    used = [
        n for n, value in enumerate(values) if value is not None and (type(value) is not float or math.isfinite(value))
    ]
    if not used:
        return panel(title, nothing("No result has it yet."))
    unused, values, scores = len(values) - len(used), [values[n] for n in used], scores[used]
    is_number = type(values[0]) in (int, float)
    axis, xs, groups = _numbers(values) if is_number and len(set(values)) > _MOST_CATEGORIES else _categories(values)
    low, high = drawn_range(np.quantile(scores, [0, 0.1, 0.9, 1], method="lower").tolist(), goal)
    plot = Plot(
        axis, score_axis(low, high, _median(scores), goal), name[:60] + ", log scale" * isinstance(axis, LogAxis)
    )
    plot.dots(zip(xs[:_MOST_DOTS].tolist(), scores[:_MOST_DOTS].tolist(), strict=True), "dots")
    medians = [(_median(xs[groups == g]), _median(scores[groups == g])) for g in np.unique(groups)]
    if isinstance(axis, Categories):
        for x, y in medians:
            plot.line([(round(x) - 0.35, y), (round(x) + 0.35, y)], "line")
    else:
        plot.line(medians, "line")
    best = int(scores.argmax() if goal == "max" else scores.argmin())
    plot.dots([(float(xs[best]), float(scores[best]))], "record peak")
    plot.links(
        ((float(xs[n]), float(scores[n])), link(used[n]), f"{_label(values[n])}: {noun} {scores[n]:.7g}")
        for n in {best, *range(min(len(used), _MOST_DOTS))}
    )
    keys = legend(("record peak", f"best, at {_label(values[best])[:40]}"), ("line", "median"), ("dots", "results"))
    share = _share_explained(scores, groups)
    told = "" if share is None else f"Alone, it accounts for {share:.0%} of the variation in the results' ranks."
    return panel(title, keys + plot.svg(title), told + f" Not used by {unused:,}." * bool(unused) + note)


def _median(values: Array) -> float:
    return float(np.quantile(values, 0.5, method="lower"))  # a mean of two may overflow


def _label(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _numbers(values: Sequence[float]) -> tuple[Axis, Array, Array]:
    """The axis, each value's place on it, and its group among some that are about equally large."""
    xs = np.array(values, np.float64)
    low, high = float(xs.min()), float(xs.max())
    is_logarithmic = low > 0 and high / 50 > low and _median(xs) < high / 5
    axis = LogAxis(low, high) if is_logarithmic else Axis(low, high, margin=0.02, whole=type(values[0]) is int)
    count = int(np.clip(len(xs) // 6, 2, 10))
    return axis, xs, np.searchsorted(np.quantile(xs, np.arange(1, count) / count, method="lower"), xs)


def _categories(values: Sequence[Any]) -> tuple[Axis, Array, Array]:
    counts = Counter(values)
    has_others = len(counts) > _MOST_CATEGORIES
    places = {value: n for n, value in enumerate(sorted(dict(counts.most_common(_MOST_CATEGORIES - has_others))))}
    groups = np.array([places.get(value, len(places)) for value in values])
    scattered = groups + 0.5 * (np.arange(len(groups)) * 0.618 % 1 - 0.5)  # so that equal scores show
    return Categories([*map(_label, places), *["(others)"] * has_others]), scattered, groups


def _share_explained(scores: Array, groups: Array) -> float | None:
    """Of the variance of the ranks, less what so many groups would explain by chance. None if it cannot be told."""
    ordered, sizes = np.sort(scores), np.bincount(groups)
    ranks = (ordered.searchsorted(scores) + ordered.searchsorted(scores, "right")) / 2
    count = np.count_nonzero(sizes)
    if count < 2 or len(scores) < 3 * count or not (variance := ranks.var(ddof=1)):
        return None
    means = np.bincount(groups, ranks) / np.maximum(sizes, 1)
    return max(0.0, 1 - float(((ranks - means[groups]) ** 2).sum() / (len(scores) - count) / variance))


def failures(subject: Subject) -> Markup:
    if subject.kind == "study":
        noun, blank, source = "trials", "No reason was recorded.", subject.meta("trials")
        tries = "params::VARCHAR AS action, system_attrs ->> 'fail_reason' AS error, state = 'FAIL' AS failed, started"
    else:
        noun, blank, source = "attempts", "It gave no score.", subject.meta("attempts")
        tries = "action_str AS action, if(status = 'lost', coalesce(error, 'Its worker was lost.'), error) AS error, "
        tries += "status IN ('failed', 'lost') AS failed, coalesce(finished, started) AS started"
    kinds = subject.rows(
        rf"""WITH a AS MATERIALIZED (SELECT {tries}, {"_run" if subject.runs else "NULL"} AS run {source}),
            f AS (SELECT *, left(nullif({_ERRORS_LINE}, ''), 300) AS line FROM a WHERE failed)
        SELECT count(*), nullif(count(DISTINCT run), 0), arg_max_null(line, started),
            arg_max(left(action, 1001), started), sum(count(*)) OVER ()::BIGINT, count(*) OVER (),
            (SELECT count(*) FROM a)
        FROM f GROUP BY regexp_replace(line, '(0x[0-9a-f]+|[0-9]+([.,e+-]+[0-9]+)*)', '#', 'g'),
            regexp_extract(line, '(status|signal|code) -?[0-9]+')
        ORDER BY 1 DESC, 3 LIMIT {_MOST_ERRORS}"""
    )
    if not kinds:
        return panel("Failures by error", nothing("Nothing has failed."), wide=True)
    failed, distinct, total = kinds[0][4:]
    rows = (
        [count, runs, parts.prose(line or blank), parts.code(action or "")] for count, runs, line, action, *_ in kinds
    )
    note = f"{failed:,} of {total:,} {noun} failed. Errors that differ only in their numbers are counted together."
    note += f" Rarer errors left out: {distinct - len(kinds):,}." * (distinct > len(kinds))
    return panel("Failures by error", table([noun, "runs", "latest error", "its action"], rows), note, wide=True)
