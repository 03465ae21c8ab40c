"""One collection as the report's queries see it, in one run or in several."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from replaydb._core.arguments import first_few
from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput, NotFound
from replaydb._core.fronts import costs, front_of
from replaydb._core.rows.fields import SYSTEM_COLUMNS, Path, Spec, flatten, nest
from replaydb._core.rows.layout import Layout
from replaydb._core.settings import Settings, shown_fields
from replaydb._core.sql_text import distinct_name, literal, quote, view_name
from replaydb._features.searches import versions
from replaydb._features.searches.columns import added_names
from replaydb._features.studies.stored import StudyView
from replaydb._kernel.protocol import Description, Stats
from replaydb._store.handle import Store
from replaydb.dbapi import Connection

NO_VERSION = "(none)"

Reader = Store | Connection
Held = tuple[Stats, Description]
Contents = Mapping[str, list[Held]]  # by run


class Querier:
    """Runs queries that may mention `$name`, and the caller's tables."""

    def __init__(self, reader: Reader, name: str = "", tables: Mapping[str, Any] | None = None) -> None:
        self.reader, self.name, self._tables = reader, name, tables
        # In the viewer, the address of a run's row, result, trial or episode, by its number, or with None of the
        # collection itself. The run may be None.
        self.linker: Callable[[str | None, int | None], str] | None = None

    def link(self, key: int | None, run: str | None = None) -> str:
        return self.linker(run, key) if self.linker and key is not None else ""

    def arrow(self, query: str, **params: object) -> Any:
        mentioned = re.findall(r"\$(\w+)", re.sub(r"\"[^\"]*\"|'[^']*'", "", query))
        given = {key: value for key, value in {"name": self.name, **params}.items() if key in mentioned}
        return self.reader.sql(query, given, tables=self._tables)

    def rows(self, query: str, **params: object) -> list[tuple[Any, ...]]:
        return list(zip(*(column.to_pylist() for column in self.arrow(query, **params).columns), strict=True))


class Subject(Querier):
    def __init__(self, reader: Reader, stats: Stats, description: Description) -> None:
        super().__init__(reader, stats.name)
        self.stats, self.kind, self.settings = stats, description.kind, description.settings
        self.fields = shown_fields(description.kind, Layout.named(description.layout).specs)
        self.specs = _specs_of(description)  # those that its view has
        self.sql_name, self.view = description.sql_name, view_name(description.sql_name)
        self.runs: dict[str, Held] = {}  # if its views are unions
        self.version: str | None = None  # of a search's evaluator, if another than the latest has been chosen

    @property
    def run(self) -> str:
        """SQL for the run that a row of its own views is from."""
        return distinct_name("_run", {spec.path[0].lower() for spec in self.specs}) if self.runs else "NULL"

    @property
    def all_settings(self) -> list[Settings]:
        """Of each run."""
        return [description.settings for _, description in self.runs.values()] or [self.settings]

    @property
    def known_versions(self) -> list[str]:
        return list(dict.fromkeys(version for each in self.all_settings for version in each.versions or [""]))

    @property
    def shown_versions(self) -> list[str]:
        """For each run. A search's scores are comparable only within one version of its evaluator."""
        return [versions.latest(each) if self.version is None else self.version for each in self.all_settings]

    def _is_current(self, version: str, run: str) -> str:
        latest = list(map(literal, self.shown_versions))
        if len(set(latest)) == 1:
            return f"coalesce({version}, '') = {latest[0]}"
        cases = " ".join(f"WHEN {literal(name)} THEN {each}" for name, each in zip(self.runs, latest, strict=True))
        return f"coalesce({version}, '') = CASE {run} {cases} END"

    def meta(self, view: str) -> str:
        """A FROM clause of its rows in a view of `meta`, to which more conditions may be added."""
        versioned = self.kind == "search" and view in ("attempts", "ledger", "best_so_far")
        return f"FROM meta.{view} WHERE collection = $name" + f" AND {self._is_current('version', '_run')}" * versioned

    @property
    def results(self) -> str:
        """A search's results that count, evicted or not, with the columns of its view."""
        added = {name: quote(column) for name, column in added_names(self.specs).items()}
        counts = f"score IS NOT NULL AND NOT {added['lookup_only']} AND {added['feasible']}"
        return (
            f"(FROM history.{quote(self.sql_name)} WHERE {counts} AND {self._is_current(added['version'], self.run)})"
        )

    @cached_property
    def study(self) -> StudyView:
        directions = {tuple(each) for (each,) in self.rows(f"SELECT directions {self.meta('studies')}")}
        if len(directions) != 1:
            raise InvalidInput(f"The runs give the study {self.name!r} different directions, so it has no one order.")
        return StudyView(self.reader.sql_batches, self.name, self.sql_name, list(directions.pop()), bool(self.runs))

    @cached_property
    def front(self) -> tuple[dict[str, Array], Any]:
        """The objectives of a search's results on its Pareto front, best first, and a table of their keys."""
        names, goals = zip(*self.settings.objectives or (), strict=True)
        values = [f"{self.column((name,))}::DOUBLE" for name in names]
        known = " AND ".join(f"NOT isnan({value})" for value in values)
        found = self.arrow(
            f"SELECT {self.run} AS run, v._id AS key, {', '.join(values)} FROM {self.results} v WHERE {known} "
            "ORDER BY run, v._seq"
        )
        points = np.column_stack([column.to_numpy() for column in found.columns[2:]])
        chosen = front_of(costs(points, list(goals)))
        return dict(zip(names, points[chosen].T, strict=True)), found.select([0, 1]).take(chosen)

    @property
    def score(self) -> Spec | None:
        """The field that ranks the rows, once a row has given it."""
        return next((spec for spec in self.specs if spec.path == (self.settings.score,)), None)

    @cached_property
    def fields_in_view(self) -> dict[str, Any]:
        """The fields, nested, under its view's names, where those that differ only in case have suffixes."""
        fields = nest((spec.path, spec) for spec in self.specs)
        if self.kind == "episodes" and "obs" in fields:
            fields = {"next_obs": fields["obs"]} | fields
        return _renamed(fields, {*SYSTEM_COLUMNS, *["action"] * (self.kind == "search")})

    @cached_property
    def _names_in_view(self) -> dict[Path, Path]:
        """The first counts, since a step stores as `obs` the observation that it led to."""
        return {spec.path: names for names, spec in reversed(list(flatten(self.fields_in_view)))}

    def column(self, path: Path) -> str:
        """A field in SQL. The view's alias must be `v`."""
        return ".".join(["v", *map(quote, self._names_in_view[path])])


def _renamed(level: dict[str, Any], taken: set[str]) -> dict[str, Any]:
    return {
        distinct_name(name, taken): inner if isinstance(inner, Spec) else _renamed(inner, set())
        for name, inner in level.items()
    }


def version_label(settings: Settings) -> str:
    """The version that a search's totals are of, or "" if it has never had one."""
    return (versions.latest(settings) or NO_VERSION) * any(settings.versions or ())


def _specs_of(description: Description) -> list[Spec]:
    only_coded = None if description.settings.keep_exact else (description.settings.embedding,)
    shown = shown_fields(description.kind, Layout.named(description.layout).specs)
    return [spec for spec in shown if spec.path != only_coded]


def subject_of(con: Connection, contents: Contents, name: str) -> Subject:
    """The collection in all the runs that have it, which must agree on what it is and on how it is ranked."""
    runs = {run: held for run, each in contents.items() for held in each if held[0].name == name}
    if not runs:
        names = list(dict.fromkeys(stats.name for each in contents.values() for stats, _ in each))
        whose = ("The stores have", "They hold") if len(contents) > 1 else ("The store has", "It holds")
        raise NotFound(f"{whose[0]} nothing named {name!r}. {whose[1]} {first_few(names) or 'nothing yet'}.")
    (first, held), *others = runs.items()
    subject = Subject(con, *held)
    for run, (_, other) in others:
        for what, own in _meaning(held[1]).items():
            if (theirs := _meaning(other)[what]) != own:
                raise InvalidInput(
                    f"{name!r} cannot be compared: its {what} is {own!r} in {first} but {theirs!r} in {run}. "
                    "Give only the runs that agree."
                )
    if con._is_union:
        every = [spec for _, description in runs.values() for spec in _specs_of(description)]
        forms = {(spec.path, spec.numeric, spec.shape == ()) for spec in every}
        dicts = {spec.path[:depth] for spec in every for depth in range(1, len(spec.path))}
        mixed = dicts & {spec.path for spec in every}  # a value in one run, and a dict of values in another
        every = [spec for spec in every if not any(spec.path[: len(path)] == path for path in mixed)]
        alike = {spec.path: spec for spec in every if sum(form[0] == spec.path for form in forms) == 1}
        subject.runs, subject.specs = runs, list(alike.values())
    return subject


def _meaning(description: Description) -> dict[str, object]:
    ranking = {name: getattr(description.settings, name) for name in ("score", "goal", "objectives")}
    return {"kind": description.kind, "name in SQL": description.sql_name, **ranking}
