"""The report: one page with no scripts and nothing to fetch."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from markupsafe import Markup

import replaydb
from replaydb import Stats, Store
from replaydb._core.sizes import format_size
from replaydb._features.studies.stored import StoredStudy
from replaydb._tools.report import front, panels, studies
from replaydb._tools.report.markup import TEMPLATES, Figure, figure, nothing, panel, parts, table
from replaydb._tools.report.scores import Scores
from replaydb._tools.report.subject import Querier, Subject

MOST_SECTIONS = 6
_MOST_LISTED = 25
_MANY_SEARCHES = 10

Panel = Callable[[], Markup]
Tile = tuple[str, str, str]  # a label, a value and a remark


class Section(NamedTuple):
    totals: list[Tile]
    panels: list[Markup]
    name: str = ""
    subtitle: str = ""


class Report:
    """`problems` says which panels are missing, as when a busy writer had their queries cancelled."""

    def __init__(self, db: Store, title: str, only: Sequence[str] = (), k: int = 10) -> None:
        self._db, self._k = db, k
        self.problems: list[str] = []
        everything = db.stats()
        if only:
            everything = [db._stats_of(name) for name in dict.fromkeys(only)]
        elif len(everything) > MOST_SECTIONS:
            everything.sort(key=lambda stats: -(stats.evaluated or stats.rows + stats.evicted))
        detailed = everything if only else everything[:MOST_SECTIONS]
        self.html = TEMPLATES.get_template("page.html").render(
            title=title,
            now=datetime.now(UTC),
            overview=self._overview(everything, len(detailed)) if len(everything) > 1 else None,
            sections=[self._section(stats) for stats in detailed],
        )

    def _drawn(self, name: str, draw: Panel) -> Markup:
        try:
            return draw()
        except (replaydb.QueryFailed, replaydb.Timeout) as error:
            self.problems.append(f"A panel of {name!r} is missing: {error}")
            return panel("Missing panel", nothing(str(error)))

    def _overview(self, everything: list[Stats], detailed: int) -> Section:
        def total(name: str) -> int:
            return sum(getattr(stats, name) for stats in everything)

        totals = [("Collections", figure(len(everything)), ""), ("Rows held", figure(total("rows")), "")]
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
        drawn = [self._drawn("the overview", draw) for draw in self._across_searches(everything)]
        drawn.append(panel("Collections", listing, note, wide=True))
        return Section(totals, drawn)

    def _across_searches(self, everything: list[Stats]) -> Iterator[Panel]:
        if len(searches := [stats for stats in everything if stats.kind == "search"]) < _MANY_SEARCHES:
            return
        columns = {"best": [stats.best for stats in searches], "evaluated": [stats.evaluated for stats in searches]}
        reader = Querier(self._db, tables={"report_totals": columns})
        for column, noun in (("best", "best score"), ("evaluated", "evaluations")):
            scores = Scores(reader, noun, None, f"SELECT {column}::DOUBLE AS value FROM report_totals")
            yield partial(scores.histogram, f"{noun.capitalize()} of each search", f"{len(searches):,} searches.")

    def _section(self, stats: Stats) -> Section:
        if study := StoredStudy.find(self._db._connection, stats.name):
            drawn = [self._drawn(stats.name, draw) for draw in studies.study_panels(self._db, study, self._k)]
            return Section(studies.totals(stats), drawn, stats.name, studies.subtitle(study))
        subject = Subject(self._db, stats.name)
        goal = {"max": ", higher is better", "min": ", lower is better"}[subject.settings.goal] * bool(subject.score)
        drawn = [self._drawn(stats.name, draw) for draw in _panels(subject, stats, self._k)]
        return Section(_totals(stats), drawn, stats.name, stats.kind + goal)


def _panels(subject: Subject, stats: Stats, k: int) -> Iterator[Panel]:
    mine, goal, score = "WHERE collection = $name", subject.settings.goal, subject.score
    if subject.kind == "episodes":
        ended = f"FROM meta.episodes {mine} AND status IN ('terminated', 'truncated')"
        order = f'SELECT row_number() OVER (ORDER BY ended, episode) AS n, "return" AS value {ended}'
        returns = Scores(subject, "return", "max", f'SELECT "return" AS value {ended}', order)
        yield partial(
            returns.trend, "Episode returns", "episode", "Every finished episode, evicted or not.", best=False
        )
        yield partial(returns.histogram, "Return distribution", "Every finished episode, evicted or not.")
    elif subject.kind == "search":
        order = f"SELECT evaluation AS n, score AS value FROM meta.best_so_far {mine}"
        scores = Scores(subject, "score", goal, f"SELECT score AS value FROM meta.ledger {mine}", order)
        held = f"SELECT score AS value FROM {subject.view}" if stats.rows < stats.evaluated else None
        yield from (partial(front.chart, subject, *pair) for pair in front.pairs(subject))
        yield partial(scores.trend, "Best so far", "evaluation", "Every result, evicted or not.")
        yield partial(scores.histogram, "Score distribution", "Every action in the ledger.", held)
    elif score:
        values = f"{subject.column(score.path)}::DOUBLE AS value FROM {subject.view} v"
        order = f"SELECT row_number() OVER (ORDER BY v._seq) AS n, {values}"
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
                subject, "seconds", "min", f"SELECT seconds AS value FROM meta.attempts {mine} AND seconds >= 0"
            )
            yield partial(
                timed.histogram, "Time per attempt", "From claim to end. Results recorded directly have none."
            )
        if subject.settings.objectives:
            yield partial(front.listing, subject, k)
        yield partial(panels.top_rows, subject, score, k)


def _totals(stats: Stats) -> list[Tile]:
    shown = [("Best score", figure(stats.best), "")] * (stats.best is not None)
    if stats.kind == "search":
        pending = ", ".join(f"{n:,} {name}" for name in ("running", "queued") if (n := getattr(stats, name)))
        shown.append(("Evaluated", figure(stats.evaluated), pending))
    if stats.kind == "episodes":
        shown.append(("Episodes", figure(stats.episodes), ""))
    of_budget = f"{stats.bytes / stats.budget:.0%} of {format_size(stats.budget)}" if stats.budget else "no budget"
    held = "Steps held" if stats.kind == "episodes" else "Rows held"
    shown.append((held, figure(stats.rows), f"of {stats.capacity:,}" if stats.capacity else ""))
    shown.append(("Size", format_size(stats.bytes), of_budget))
    shown.append(("Evicted", figure(stats.evicted), f"{stats.compressed:,} kept as codes" * bool(stats.compressed)))
    return shown + [("Staged", figure(stats.staged), "")] * bool(stats.staged)
