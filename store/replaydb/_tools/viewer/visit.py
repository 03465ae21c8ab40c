"""One request, as a page sees it: the run and the collection that it names, and links to other pages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple
from urllib.parse import urlencode

from markupsafe import Markup

from replaydb import InvalidInput, NotFound, Stats
from replaydb._core.sql_text import literal
from replaydb._tools.report.subject import Held, Subject
from replaydb._tools.viewer import columns
from replaydb._tools.viewer.columns import WHOLE, Row, ViewColumn
from replaydb._tools.viewer.runs import Inventory, Run, WatchedRuns
from replaydb._tools.viewer.values import Shown

_MOST_DESCRIBED = 1000


class PagePart(NamedTuple):
    """A piece of a page, which is sent as soon as it is drawn."""

    draw: Callable[[], Markup]
    follows: bool = True  # whether it is drawn again while the run goes on
    paced: bool = True


@dataclass
class WebPage:
    title: str
    parts: dict[str, PagePart]
    tab: str = ""  # of the collection
    remark: str = ""


def _place_in_step(column: ViewColumn) -> int:
    """The order in which things happen."""
    order = ["_id", "episode", "step", "obs", "action", "reward", "next_obs", column.name.partition(".")[0]]
    return order.index(order[-1])


class Visit:
    def __init__(self, runs: WatchedRuns, token: str, path: str, given: Mapping[str, str]) -> None:
        self.runs, self.path, self._token = runs, path, token
        self.given = {key: value for key, value in given.items() if value != "" and key != "token"}
        self.shown = Shown(self.text("find"))
        self._contents: Callable[[Run], Inventory] = cache(Run.read)

    def text(self, key: str) -> str:
        return self.given.get(key, "")

    def whole(self, key: str, default: int | None = None) -> int:
        try:
            if abs(value := int(self.given.get(key, "" if default is None else default))) < 2**63:
                return value
        except ValueError:
            pass
        raise InvalidInput(f"The address must give {key} as a whole number; got {self.text(key)[:50]!r}.")

    def arguments(self, /, **given: object) -> dict[str, object]:
        """Those of a link, which stays in this run and collection unless it says otherwise. None leaves one out."""
        every = {key: self.text(key) for key in ("run", "name", "now")} | given | {"token": self._token}
        return {key: value for key, value in every.items() if value is not None and value != ""}

    def link(self, path: str, /, **given: object) -> str:
        return f"{path}?{urlencode(self.arguments(**given))}"

    def changed(self, /, **given: object) -> str:
        """A link to this page, with some other arguments."""
        return self.link(self.path, **self.given | given)

    def collections(self, run: Run) -> dict[str, Held]:
        """They are read once for the whole page."""
        return self._contents(run).collections

    @cached_property
    def run(self) -> Run:
        return self.runs.named(self.text("run"))

    @cached_property
    def stats(self) -> Stats:
        return self._found[0]

    @cached_property
    def subject(self) -> Subject:
        return Subject(self.run.connection, *self._found)

    @cached_property
    def _found(self) -> Held:
        if found := self.collections(self.run).get(self.text("name")):
            return found
        raise NotFound(f"{self.run.name} has no collection named {self.text('name')!r}. It may have been dropped.")

    def mine(self, view: str) -> str:
        """The collection's rows of a `meta` view."""
        return f"(SELECT * EXCLUDE (collection) FROM meta.{view} WHERE collection = {literal(self.stats.name)})"

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return list(zip(*map(columns.python_values, self.run.connection.sql(query).columns), strict=True))

    def columns(self, source: str, *, has_fields: bool = False) -> list[ViewColumn]:
        def describe(selected: str) -> list[tuple[str, str]]:
            return [row[:2] for row in self.rows(f"DESCRIBE SELECT {selected} FROM {source}")]

        known = self._contents(self.run).columns
        if (found := known.get(source)) is None:
            fields = self.subject.fields_in_view if has_fields else {}
            found = columns.described(describe, fields)
            if len(known) < _MOST_DESCRIBED:
                known[source] = found
        return found

    @cached_property
    def own_columns(self) -> list[ViewColumn]:
        found = self.columns(self.subject.view, has_fields=True)
        return sorted(found, key=_place_in_step) if self.stats.kind == "episodes" else found

    def read(self, wanted: Sequence[ViewColumn], rest: str, most: int = WHOLE) -> list[Row]:
        """`rest` is the query from FROM on."""
        table = self.run.connection.sql(f"SELECT {columns.selected(wanted, most)} {rest}")
        return columns.rows_of(table, wanted, most)
