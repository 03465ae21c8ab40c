"""The report's panels for an Optuna study."""

from collections.abc import Callable, Iterator
from functools import partial

from markupsafe import Markup

from replaydb._tools.report import causes, panels
from replaydb._tools.report.markup import nothing, panel, table
from replaydb._tools.report.scores import Scores
from replaydb._tools.report.subject import Subject

_MOST_OBJECTIVES = 4
_MOST_PARAMETERS = 10


def study_panels(subject: Subject, k: int) -> Iterator[Callable[[], Markup]]:
    study, mine = subject.study, subject.meta("trials")
    objectives = list(zip(study.value_columns, study.directions, strict=True))
    for place, (column, goal) in enumerate(objectives[:_MOST_OBJECTIVES], 1):
        values = f"objectives[{place}] AS value {mine} AND state = 'COMPLETE' AND feasible"
        scores = Scores(subject, column, goal, f"SELECT {values}", f"SELECT number + 1 AS n, number AS key, {values}")
        which, note = f" ({column})" * (len(objectives) > 1), "Every complete and feasible trial."
        yield partial(scores.trend, f"Best so far{which}", "trial", note)
        yield partial(scores.histogram, f"Value distribution{which}", note)
    yield from causes.Effects(subject).panels()
    lanes = f"(SELECT worker, started, finished, state AS status {mine} AND worker IS NOT NULL)"
    yield partial(panels.activity, subject, f"FROM {lanes}", "finished", "trials")
    timed = Scores(subject, "seconds", "min", f"SELECT seconds AS value {mine} AND seconds >= 0")
    yield partial(timed.histogram, "Time per trial", "Every finished trial.")
    yield partial(causes.failures, subject)
    yield partial(best_trials, subject, k)


def best_trials(subject: Subject, k: int) -> Markup:
    best, objectives = subject.study.best(k), len(subject.study.directions)
    names = best.column_names[: 1 + bool(subject.runs) + objectives + _MOST_PARAMETERS]
    rows = zip(*(best.column(n).to_pylist() for n in range(len(names))), strict=True)
    more = best.num_columns - len(names)
    title = f"Top {len(best) or k}" if objectives == 1 else "Pareto front"
    note = "Of the complete and feasible trials." + f" Parameters left out: {more:,}." * bool(more)
    runs = best.column(0).to_pylist() if subject.runs else [None] * len(best)
    links = list(map(subject.link, best["number"].to_pylist(), runs))
    return panel(title, table(names, rows, links) if len(best) else nothing("No trial is complete."), note, wide=True)
