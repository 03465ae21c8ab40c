"""The report: one page with no scripts and nothing to fetch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from msgspec.structs import replace

import replaydb
from replaydb import Stats
from replaydb._core.sizes import format_size
from replaydb._tools.report import causes, compare, front, panels
from replaydb._tools.report.markup import TEMPLATES, Figure, figure, nothing, panel, parts, table
from replaydb._tools.report.scores import Scores
from replaydb._tools.report.subject import NO_VERSION, Querier, Subject, subject_of
from replaydb.dbapi import Connection

MOST_SECTIONS = 6
_MOST_LISTED = 25
_MANY_SEARCHES = 10
_SUMMED = "rows bytes evicted compressed staged evaluated running queued episodes".split()

Panel = Callable[[], Markup]
Tile = tuple[str, str, str]  # a label, a value and a remark


class Section(NamedTuple):
    totals: list[Tile]
    panels: list[Markup]
    name: str = ""
    subtitle: str = ""


class Report:
    """`problems` says which panels are missing, as when a busy writer had their queries cancelled."""

    def __init__(self, con: Connection, title: str, only: Sequence[str] = (), k: int = 10) -> None:
        self._con, self._k, self._contents = con, k, con._contents()
        self.problems: list[str] = []
        by_name: dict[str, list[Stats]] = {name: [] for name in only}
        for stats, _ in (held for each in self._contents.values() for held in each):
            if not only or stats.name in by_name:
                by_name.setdefault(stats.name, []).append(stats)
        for name in only:
            subject_of(con, self._contents, name)  # which refuses one that is not there
        everything = list(map(_together, by_name.values()))
        if not only and len(everything) > MOST_SECTIONS:
            everything.sort(key=lambda stats: -(stats.evaluated or stats.rows + stats.evicted))
        detailed = everything if only else everything[:MOST_SECTIONS]
        self.html = TEMPLATES.get_template("page.html").render(
            title=title,
            now=datetime.now(UTC),
            overview=self._overview(everything, len(detailed)) if len(everything) > 1 else None,
            sections=[self._section(stats) for stats in detailed],
        )

    def _missing(self, name: str, error: Exception) -> Markup:
        self.problems.append(f"A panel of {name!r} is missing: {error}")
        return panel("Missing panel", nothing(str(error)))

    def _drawn(self, name: str, draws: Iterable[Panel]) -> list[Markup]:
        drawn, failures = [], (replaydb.QueryFailed, replaydb.Timeout)
        try:
            for draw in draws:
                try:
                    drawn.append(draw())
                except failures as error:
                    drawn.append(self._missing(name, error))
        except failures as error:  # in finding out which panels there are
            drawn.append(self._missing(name, error))
        return drawn

    def _overview(self, everything: list[Stats], detailed: int) -> Section:
        def total(name: str) -> int:
            return sum(getattr(stats, name) for stats in everything)

        totals = [("Runs", figure(len(self._contents)), "")] * self._con._is_union
        totals += [("Collections", figure(len(everything)), ""), ("Rows held", figure(total("rows")), "")]
        totals.append(("Size", format_size(total("bytes")), ""))
        totals += [(name.capitalize(), figure(total(name)), "") for name in ("evaluated", "episodes") if total(name)]
        rows = (
            [
                parts.section_link(n, s.name) if n < detailed else s.name,
                *(s.kind, s.rows, Figure(format_size(s.bytes)), Figure(format_size(s.budget) if s.budget else "")),
                *(s.evicted, s.evaluated or None, s.best),
            ]
            for n, s in enumerate(everything[:_MOST_LISTED])
        )
        listing = table(["name", "kind", "rows", "size", "budget", "evicted", "evaluated", "best"], rows)
        note = (
            f"The largest {min(len(everything), _MOST_LISTED):,} of {len(everything):,} are listed and {detailed} "
            "are drawn below. Choose others with --only NAME."
        ) * (len(everything) > detailed)
        drawn = self._drawn("the overview", self._across_searches({stats.name for stats in everything}))
        return Section(totals, [*drawn, panel("Collections", listing, note, wide=True)])

    def _across_searches(self, names: set[str]) -> Iterator[Panel]:
        searches = [s for each in self._contents.values() for s, _ in each if s.kind == "search" and s.name in names]
        if len({stats.name for stats in searches}) < _MANY_SEARCHES:
            return
        columns = {"best": [stats.best for stats in searches], "evaluated": [stats.evaluated for stats in searches]}
        reader = Querier(self._con.run(self._con.runs[0]), tables={"report_totals": columns})
        for column, noun in (("best", "best score"), ("evaluated", "evaluations")):
            scores = Scores(reader, noun, None, f"SELECT {column}::DOUBLE AS value FROM report_totals")
            yield partial(scores.histogram, f"{noun.capitalize()} of each search", f"{len(searches):,} searches.")

    def _section(self, stats: Stats) -> Section:
        try:
            subject = subject_of(self._con, self._contents, stats.name)
            subtitle = subtitle_of(subject)
        except replaydb.InvalidInput as error:  # the runs disagree
            return Section([], [self._missing(stats.name, error)], stats.name, stats.kind)
        return Section(tiles_of(subject), self._drawn(stats.name, panels_of(subject, self._k)), stats.name, subtitle)


def _together(runs: Sequence[Stats]) -> Stats:
    if len(runs) == 1:
        return runs[0]
    sums = {name: sum(getattr(stats, name) for stats in runs) for name in _SUMMED}
    return replace(runs[0], budget=None, capacity=None, best=None, **sums)


def subtitle_of(subject: Subject) -> str:
    goals = subject.study.directions if subject.kind == "study" else [subject.settings.goal] * bool(subject.score)
    better = ", ".join("higher" if goal == "max" else "lower" for goal in goals)
    shown, known = sorted(set(subject.shown_versions)), subject.known_versions
    version = f", version {', '.join(each or NO_VERSION for each in shown)}" * any(known)
    version += f" (the latest of {len(known):,})" * (len(known) > len(shown))
    return subject.kind + version + f", {better} is better" * bool(goals)


def panels_of(subject: Subject, k: int = 10) -> Iterator[Panel]:
    """Each runs its queries only when it is called. Finding out which there are may take a small query too."""
    if not subject.runs:
        yield from (_study_panels if subject.kind == "study" else _panels)(subject, k)
        return
    assert isinstance(subject.reader, Connection)
    yield from compare.curve_panels(subject)
    yield partial(compare.listing, subject, subject.reader._is_live)
    if subject.kind in ("search", "study"):
        yield from (partial(front.chart, subject, *pair) for pair in front.pairs(subject))
        yield from causes.Effects(subject).panels()
        yield partial(causes.failures, subject)
    if subject.kind == "study":
        yield partial(panels.top_trials, subject, k)
    elif subject.kind != "episodes" and subject.score:
        yield partial(panels.top_rows, subject, subject.score, k)


def _panels(subject: Subject, k: int) -> Iterator[Panel]:
    stats, goal, score = subject.stats, subject.settings.goal, subject.score
    if subject.kind == "episodes":
        ended = f"{subject.meta('episodes')} AND status IN ('terminated', 'truncated')"
        order = f"SELECT row_number() OVER (ORDER BY ended, episode) AS n, episode AS key, return AS value {ended}"
        returns = Scores(subject, "return", "max", f'SELECT "return" AS value {ended}', order)
        yield partial(
            returns.trend, "Episode returns", "episode", "Every finished episode, evicted or not.", best=False
        )
        yield partial(returns.histogram, "Return distribution", "Every finished episode, evicted or not.")
    elif subject.kind == "search":
        value = "if(feasible, score, NULL) AS value"
        order = f"SELECT evaluation AS n, _id AS key, {value} {subject.meta('best_so_far')}"
        scores = Scores(subject, "score", goal, f"SELECT {value} {subject.meta('ledger')}", order)
        held = f"SELECT {value} {subject.meta('ledger')} AND _id IN (SELECT _id FROM {subject.view})"
        yield from (partial(front.chart, subject, *pair) for pair in front.pairs(subject))
        yield partial(scores.trend, "Best so far", "evaluation", "Every result, evicted or not.")
        is_whole = stats.rows >= stats.evaluated and not stats.evicted
        yield partial(scores.histogram, "Score distribution", "Every action in the ledger.", None if is_whole else held)
        yield from causes.Effects(subject).panels()
    elif score:
        values = f"{subject.column(score.path)}::DOUBLE AS value FROM {subject.view} v"
        order = f"SELECT row_number() OVER (ORDER BY v._seq) AS n, v._id AS key, {values}"
        scores = Scores(subject, score.name, goal, f"SELECT {values}", order)
        note = "Only the rows held now: a buffer keeps no ledger." if stats.evicted else "Every row."
        yield partial(scores.trend, "Best so far", "row, in order of arrival", note)
        yield partial(scores.histogram, "Score distribution", note)
    yield partial(panels.bytes_by_field, subject, stats)
    yield partial(panels.evictions, subject)
    if subject.kind != "buffer":
        yield partial(panels.workers, subject)
    if subject.kind == "episodes":
        lengths = Scores(subject, "length", "max", f"SELECT length::DOUBLE AS value {ended}")
        yield partial(lengths.histogram, "Episode lengths", "In steps, of every finished episode.")
        yield partial(panels.top_episodes, subject, k)
    elif score:
        if subject.kind == "search":
            timed = Scores(
                subject, "seconds", "min", f"SELECT seconds AS value {subject.meta('attempts')} AND seconds >= 0"
            )
            yield partial(
                timed.histogram, "Time per attempt", "From claim to end. Results recorded directly have none."
            )
            yield partial(causes.failures, subject)
        if subject.settings.objectives:
            yield partial(front.listing, subject, k)
        yield partial(panels.top_rows, subject, score, k)


def _study_panels(subject: Subject, k: int) -> Iterator[Panel]:
    study, mine = subject.study, subject.meta("trials")
    objectives = list(zip(study.value_columns, study.directions, strict=True))
    for place, (column, goal) in enumerate(objectives[: compare.MOST_OBJECTIVES], 1):
        values = f"objectives[{place}] AS value {mine} AND state = 'COMPLETE' AND feasible"
        scores = Scores(subject, column, goal, f"SELECT {values}", f"SELECT number AS n, number AS key, {values}")
        which, note = f" ({column})" * (len(objectives) > 1), "Every complete and feasible trial."
        yield partial(scores.trend, f"Best so far{which}", "trial", note)
        yield partial(scores.histogram, f"Value distribution{which}", note)
    yield from causes.Effects(subject).panels()
    lanes = f"(SELECT worker, started, finished, state AS status {mine} AND worker IS NOT NULL)"
    yield partial(panels.activity, subject, f"FROM {lanes}", "finished", "trials")
    timed = Scores(subject, "seconds", "min", f"SELECT seconds AS value {mine} AND seconds >= 0")
    yield partial(timed.histogram, "Time per trial", "Every finished trial.")
    yield partial(causes.failures, subject)
    yield partial(panels.top_trials, subject, k)


def tiles_of(subject: Subject) -> list[Tile]:
    runs = [stats for stats, _ in subject.runs.values()]
    stats, noun = _together(runs or [subject.stats]), "value" if subject.kind == "study" else "score"
    shown = [("Runs", figure(len(runs)), "")] * bool(runs)
    if len(runs) > 1 and (bests := [each.best for each in runs if each.best is not None]):
        lowest, middle, highest = min(bests), 2 * float(np.median(np.array(bests) / 2)), max(bests)
        shown.append((f"Median best {noun}", figure(middle), f"from {figure(lowest)} to {figure(highest)}"))
    shown += [(f"Best {noun}", figure(stats.best), "")] * (stats.best is not None)
    if stats.kind in ("search", "study"):
        pending = ", ".join(f"{n:,} {name}" for name in ("running", "queued") if (n := getattr(stats, name)))
        shown.append(("Evaluated" if stats.kind == "search" else "Trials finished", figure(stats.evaluated), pending))
    if stats.kind == "study":
        return shown
    if stats.kind == "episodes":
        shown.append(("Episodes", figure(stats.episodes), ""))
    of_budget = f"{stats.bytes / stats.budget:.0%} of {format_size(stats.budget)}" if stats.budget else "no budget"
    held = "Steps held" if stats.kind == "episodes" else "Rows held"
    shown.append((held, figure(stats.rows), f"of {stats.capacity:,}" if stats.capacity else ""))
    shown.append(("Size", format_size(stats.bytes), of_budget * (len(runs) < 2)))
    shown.append(("Evicted", figure(stats.evicted), f"{stats.compressed:,} kept as codes" * bool(stats.compressed)))
    return shown + [("Staged", figure(stats.staged), "")] * bool(stats.staged)
