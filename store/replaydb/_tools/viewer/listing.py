"""A table to sort, filter, search and page through.

A page starts after a given row and not at a given count, so rows that come and go in a live run do not shift it.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from markupsafe import Markup

from replaydb import InvalidInput
from replaydb._core.sql_text import literal
from replaydb._tools.viewer import columns
from replaydb._tools.viewer.columns import Row, ViewColumn
from replaydb._tools.viewer.drawing import says_something
from replaydb._tools.viewer.values import html
from replaydb._tools.viewer.visit import PagePart, Visit

PAGE_ROWS = 50
_MOST_COLUMNS = 40
_LONGEST_PLACE = 200  # characters of a sort value that an address may carry
_PLACE = {"after": None, "before": None, "at": None}


def has_text(searched: Sequence[ViewColumn], text: str) -> str:
    """The condition that one of these columns has the text, in any case."""
    spellings = {"VARCHAR": text, "JSON": json.dumps(text, ensure_ascii=False)[1:-1]}
    tests = [
        f"contains(lower({column.sql}::VARCHAR), lower({literal(spelling)}))"
        for column in searched
        if column.is_text
        for spelling in dict.fromkeys([text, spellings[column.type]])
    ]
    return f"({' OR '.join(tests) or 'false'})"


@dataclass
class Listing:
    visit: Visit
    source: str
    noun: str
    shown: Callable[[], list[ViewColumn]]  # the first one tells the rows apart, and is their link
    link: Callable[[Row], str]
    example: str = ""  # of a condition
    searches_itself: bool = False  # whether `source` has only the rows with the text that is looked for
    usual: Mapping[str, object] = field(default_factory=dict)  # a column with only this value is left out
    locator: str = ""  # a column that lets DuckDB skip most of the source when it fetches a page's rows

    def parts(self) -> dict[str, PagePart]:
        visit, is_first = self.visit, not self.visit.given.keys() & _PLACE
        kept = visit.arguments(**visit.given | _PLACE | {"where": None, "find": None})
        form = html.filters(visit.path, kept, visit.text("where"), visit.text("find"), self.example)
        return {
            "filters": PagePart(lambda: form, follows=False, paced=False),
            "table": PagePart(self._table, follows=is_first),
        }

    @cached_property
    def _columns(self) -> list[ViewColumn]:
        return self.shown()

    def _conditions(self) -> list[str]:
        where, find = self.visit.text("where"), self.visit.text("find")
        found = [has_text(self._columns, find)] if find and not self.searches_itself else []
        return [f"(\n{where}\n)"] * bool(where.strip()) + found or ["true"]

    def _sorted_by(self) -> ViewColumn:
        name = self.visit.text("sort") or self._columns[0].name
        for column in self._columns:
            if column.name == name and column.is_sortable:
                return column
        raise InvalidInput(f"There is no column {name!r} to sort by.")

    def _beyond(self, value: str, key: str, start: int, goes_up: bool, nulls_follow: bool) -> str:
        """The condition on the rows that come after the one with the key `start`."""
        sign = ">" if goes_up else "<"
        if value == key:
            return f"{key} {sign} {start}"
        if not (at := self.visit.text("at")):
            return f"({value} IS NULL AND {key} {sign} {start}{f' OR {value} IS NOT NULL' * (not nulls_follow)})"
        place = literal(at[1:])
        if len(at) > _LONGEST_PLACE:
            place = f"coalesce((SELECT any_value({value}) FROM {self.source} WHERE {key} = {start}), {place})"
        tied = f"{value} = {place} AND {key} {sign} {start}"
        return f"({value} {sign} {place} OR {tied}{f' OR {value} IS NULL' * nulls_follow})"

    def _places(self, sort: ViewColumn, ascending: bool, backwards: bool) -> list[tuple[Any, ...]]:
        """The key, sort value and locator of the page's rows and of one more, in the direction of travel."""
        key, conditions, goes_up = self._columns[0].sql, self._conditions(), ascending != backwards
        value = sort.sql + "::VARCHAR" * (sort.type == "JSON")
        if self.visit.given.keys() & {"after", "before"}:
            start = self.visit.whole("before" if backwards else "after")
            conditions.append(self._beyond(value, key, start, goes_up, not backwards))
        way = f"{'ASC' if goes_up else 'DESC'} NULLS {'FIRST' if backwards else 'LAST'}"
        return self.visit.rows(
            f"SELECT k, left('=' || v::VARCHAR, {_LONGEST_PLACE + 1}), l FROM ("
            f"SELECT {key} AS k, {value} AS v, {self.locator or 0} AS l FROM {self.source} "
            f"WHERE {' AND '.join(conditions)} ORDER BY 2 {way}, 1 {way} LIMIT {PAGE_ROWS + 1}) "
            f"ORDER BY v {way}, k {way}"
        )

    def _rows(self, places: list[tuple[Any, ...]], wanted: list[ViewColumn]) -> list[Row]:
        if not places:
            return []
        among = {wanted[0].sql: [place[0] for place in places]}
        among |= {self.locator: [place[2] for place in places]} if self.locator else {}
        found = " AND ".join(
            f"{sql} BETWEEN {min(values)} AND {max(values)} AND {sql} IN ({', '.join(map(str, set(values)))})"
            for sql, values in among.items()
        )
        rows = self.visit.read(wanted, f"FROM {self.source} WHERE {found}", columns.BRIEF)
        by_key = {row[wanted[0].name]: row for row in rows}
        return [by_key[key] for key, *_ in places if key in by_key]  # some may have been evicted meanwhile

    def _table(self) -> Markup:
        visit, sort = self.visit, self._sorted_by()
        ascending, backwards = visit.text("order") == "up", "before" in visit.given
        places = self._places(sort, ascending, backwards)
        goes_on, places = len(places) > PAGE_ROWS, places[:PAGE_ROWS][:: -1 if backwards else 1]
        wanted = list(dict.fromkeys([*self._columns[:_MOST_COLUMNS], sort]))
        rows = self._rows(places, wanted)
        used = [column for column in wanted if column is sort or says_something(column.name, rows, self.usual)]

        def heading(column: ViewColumn) -> tuple[str, bool, str, str]:
            way = ("ascending" if ascending else "descending") * (column is sort)
            order = "up" if way == "descending" else None
            link = visit.changed(**_PLACE, sort=column.name, order=order) * column.is_sortable
            return column.name, column.is_number, link, way

        def turn(side: str, place: int, exists: bool) -> str:
            return visit.changed(**_PLACE | {side: places[place][0], "at": places[place][1]}) if exists and rows else ""

        is_later = bool(visit.given.keys() & _PLACE)
        matching = f"FROM {self.source}" + f" WHERE {' AND '.join(self._conditions())}".removesuffix(" WHERE true")
        query = f"{matching}\nORDER BY {sort.sql}{' DESC' * (not ascending)}"
        left_out, is_filtered = len(self._columns) - len(wanted), bool(visit.given.keys() & {"where", "find"})
        note = f" {left_out:,} more columns are on each row's page." * bool(left_out)
        if is_filtered and rows and not is_later:
            count = visit.rows(f"SELECT count(*) {matching}")[0][0] if goes_on else len(rows)
            note = f"{count:,} found.{note}"
        return html.listing(
            headings=list(map(heading, used)),
            rows=[(self.link(row), [visit.shown.brief(row[column.name]) for column in used]) for row in rows],
            empty=f"No {'further ' * is_later}{self.noun}{' match' * is_filtered}.",
            first=visit.changed(**_PLACE) * is_later,
            previous=turn("before", 0, goes_on if backwards else is_later),
            next=turn("after", -1, backwards or goes_on),
            sql=visit.link("/sql", name=None, q=query),
            csv=visit.link("/sql.csv", name=None, q=query),
            note=note,
        )
