"""The report's panels for an Optuna study."""

from collections.abc import Callable, Iterator
from functools import partial

from markupsafe import Markup

from replaydb import Stats, Store
from replaydb._features.studies.stored import StoredStudy
from replaydb._tools.report import panels
from replaydb._tools.report.markup import figure, nothing, panel, table
from replaydb._tools.report.scores import Scores
from replaydb._tools.report.subject import Querier

_MOST_OBJECTIVES = 4
_MOST_PARAMETERS = 10


def subtitle(study: StoredStudy) -> str:
    better = ", ".join("higher" if goal == "max" else "lower" for goal in study.directions)
    return f"study, {better} is better"


def totals(stats: Stats) -> list[tuple[str, str, str]]:
    pending = ", ".join(f"{n:,} {name}" for name in ("running", "queued") if (n := getattr(stats, name)))
    best = [("Best value", figure(stats.best), "")] * (stats.best is not None)
    return [*best, ("Trials finished", figure(stats.evaluated), pending)]


def study_panels(db: Store, study: StoredStudy, k: int) -> Iterator[Callable[[], Markup]]:
    reader, mine = Querier(db, study.name), "FROM meta.trials WHERE collection = $name"
    objectives = list(zip(study.value_columns, study.directions, strict=True))
    for place, (column, goal) in enumerate(objectives[:_MOST_OBJECTIVES], 1):
        values = f"objectives[{place}] AS value {mine} AND state = 'COMPLETE' AND feasible"
        scores = Scores(reader, column, goal, f"SELECT {values}", f"SELECT number + 1 AS n, {values}")
        which, note = f" ({column})" * (len(objectives) > 1), "Every complete and feasible trial."
        yield partial(scores.trend, f"Best so far{which}", "trial", note)
        yield partial(scores.histogram, f"Value distribution{which}", note)
    lanes = f"(SELECT worker, started, finished, state AS status {mine} AND worker IS NOT NULL)"
    yield partial(panels.activity, reader, f"FROM {lanes}", "finished", "trials")
    timed = Scores(reader, "seconds", "min", f"SELECT seconds AS value {mine} AND seconds >= 0")
    yield partial(timed.histogram, "Time per trial", "Every finished trial.")
    yield partial(_best_trials, study, k)


def _best_trials(study: StoredStudy, k: int) -> Markup:
    best = study.best(k)
    names = best.column_names[: 1 + len(study.directions) + _MOST_PARAMETERS]
    rows = zip(*(best.column(n).to_pylist() for n in range(len(names))), strict=True)
    more = best.num_columns - len(names)
    title = f"Top {len(best) or k}" if len(study.directions) == 1 else "Pareto front"
    note = "Of the complete and feasible trials." + f" Parameters left out: {more:,}." * bool(more)
    return panel(title, table(names, rows) if len(best) else nothing("No trial is complete."), note, wide=True)
