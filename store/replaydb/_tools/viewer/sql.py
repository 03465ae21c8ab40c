"""The SQL box, and its result as CSV."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from markupsafe import Markup

from replaydb import InvalidInput, QueryFailed
from replaydb._core.sql_text import quote
from replaydb._files.formatting import csv_header, csv_lines
from replaydb._tools.viewer.columns import python_values
from replaydb._tools.viewer.values import html, is_number
from replaydb._tools.viewer.visit import PagePart, Visit, WebPage
from replaydb.dbapi import Connection

_MOST_ROWS, _MOST_CELLS = 200, 6000
_MOST_VIEWS = 200
_COLUMNS = """SELECT table_schema, table_name, list([column_name, data_type] ORDER BY ordinal_position)
    FROM information_schema.columns WHERE table_schema IN ('main', 'history', 'meta')
        AND table_catalog = current_database()
    GROUP BY 1, 2 ORDER BY table_schema = 'meta', table_schema = 'history', table_name"""


def _connection(visit: Visit) -> Connection:
    """Over several stores, and with no run named, each view is their union."""
    is_one = visit.text("run") or not visit.runs.connection._is_union
    return visit.run.connection if is_one else visit.runs.connection


def page(visit: Visit) -> WebPage:
    query, is_union = visit.text("q"), visit.runs.connection._is_union
    names = [run.name for run in visit.runs.every()] if is_union else []
    form = html.sql_form(visit.arguments(run=None, name=None), query, names, visit.text("run"))
    parts = {"form": PagePart(lambda: form, follows=False, paced=False)}
    parts["views"] = PagePart(lambda: _views(visit), follows=False, paced=False)
    if query.strip():  # it costs what was asked for, as with `replaydb sql`
        parts["result"] = PagePart(lambda: _result(visit, query), follows=False, paced=False)
    return WebPage("SQL", parts, remark="read-only, in DuckDB's dialect")


def _spelt(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else quote(name)


def _views(visit: Visit) -> Markup:
    found = _connection(visit).sql(f"{_COLUMNS} LIMIT {_MOST_VIEWS + 1}")
    views = [
        (f"{schema}.{_spelt(name)}".removeprefix("main."), [(_spelt(c), kind) for c, kind in listed])
        for schema, name, listed in zip(*(column.to_pylist() for column in found.columns), strict=True)
    ]
    return html.views(views[:_MOST_VIEWS], len(views) > _MOST_VIEWS)


def _result(visit: Visit, query: str) -> Markup:
    connection, batches = _connection(visit), None
    with suppress(QueryFailed):  # then the query by itself runs, or fails in its own words
        batches = connection.sql_batches(f"FROM (\n{query.strip().rstrip(';')}\n) LIMIT {_MOST_ROWS + 1}")
    with batches or connection.sql_batches(query) as reader:
        names, most = reader.schema.names, max(1, min(_MOST_ROWS, _MOST_CELLS // len(reader.schema)))
        each = (zip(*map(python_values, batch[: most + 1].columns), strict=True) for batch in reader)
        rows: list[tuple[Any, ...]] = list(itertools.islice(itertools.chain.from_iterable(each), most + 1))
    headings = [(name, any(is_number(row[n]) for row in rows), "", "") for n, name in enumerate(names)]
    show = visit.shown.full if len(rows) == 1 else visit.shown.brief
    table = html.table(headings, [("", list(map(show, row))) for row in rows[:most]])
    count = f"The first {most:,} rows" if len(rows) > most else f"{len(rows):,} row{'s' * (len(rows) != 1)}"
    return html.sql_result(table, count, visit.link("/sql.csv", q=query))


def csv(visit: Visit) -> Iterator[str]:
    """The query has run, or raised, by the time that this returns."""
    if not visit.text("q").strip():
        raise InvalidInput("The address has no query.")
    batches = _connection(visit).sql_batches(visit.text("q"))
    lines = ("".join(f"{line}\r\n" for line in csv_lines(batch)) for batch in batches)
    return itertools.chain([f"{csv_header(batches.schema.names)}\r\n"], lines)
