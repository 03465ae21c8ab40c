"""One collection, as the report's queries see it."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, cast

from replaydb import Batch, Search, Store
from replaydb._core.rows.fields import SYSTEM_COLUMNS, Path, Spec
from replaydb._core.sql_text import distinct_name, quote, view_name
from replaydb._features.searches.columns import added_names


class Querier:
    """Runs queries that may mention `$name`, and the caller's tables."""

    def __init__(self, db: Store, name: str = "", tables: Mapping[str, Any] | None = None) -> None:
        self._db, self._name, self._tables = db, name, tables

    def rows(self, query: str, **params: object) -> list[tuple[Any, ...]]:
        mentioned = re.findall(r"\$(\w+)", re.sub(r'"[^"]*"', "", query))
        given = {key: value for key, value in {"name": self._name, **params}.items() if key in mentioned}
        result = self._db.sql(query, given, tables=self._tables)
        return list(zip(*(column.to_pylist() for column in result.columns), strict=True))


class Subject(Querier):
    def __init__(self, db: Store, name: str) -> None:
        super().__init__(db, name)
        collection = db[name]
        encoder = collection._encoder.current()
        self.settings = settings = encoder.settings
        only_coded = None if settings.keep_exact else (settings.embedding,)
        self.specs = [spec for spec in encoder.shown_fields if spec.path != only_coded]
        self.kind, self.view = encoder.description.kind, view_name(collection.sql_name)

    @property
    def results(self) -> str:
        """A search's results that count, evicted or not, with the columns of its view."""
        lookup_only = quote(added_names(self.specs)["lookup_only"])
        return f"(FROM history.{self.view.removeprefix('main.')} WHERE score IS NOT NULL AND NOT {lookup_only})"

    @cached_property
    def front(self) -> Batch:
        return cast(Search, self._db[self._name]).pareto()

    @property
    def score(self) -> Spec | None:
        """The field that ranks the rows, once a row has given it."""
        return next((spec for spec in self.specs if spec.path == (self.settings.score,)), None)

    def column(self, path: Path) -> str:
        """A field in SQL, where names that differ only in case have suffixes. The view's alias must be `v`."""
        if self.kind == "episodes" and path[0] == "obs":
            return self._member("v.next_obs", path)  # a step stores the observation that it led to
        own = {"search": ["action"], "episodes": ["next_obs"]}.get(self.kind, [])
        taken = {*SYSTEM_COLUMNS, *own}
        names = {name: distinct_name(name, taken) for name in dict.fromkeys(spec.path[0] for spec in self.specs)}
        return self._member(f"v.{quote(names[path[0]])}", path)

    def _member(self, column: str, path: Path) -> str:
        for depth in range(1, len(path)):
            siblings = dict.fromkeys(spec.path[depth] for spec in self.specs if spec.path[:depth] == path[:depth])
            column = f"struct_extract_at({column}, {list(siblings).index(path[depth]) + 1})"
        return column
