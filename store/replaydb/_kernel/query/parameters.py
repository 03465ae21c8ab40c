"""Making a value in a query mean what its user meant, which depends on the type that it meets.

Left to itself, DuckDB compares a FLOAT column with a float parameter as DOUBLE, so 0.1 exceeds 0.1. It casts text to
the type beside it, so '0.5' becomes 1 beside integers, and a time loses its offset beside a TIMESTAMP. So the query is
first planned with a marker in place of each such value, and the plan shows what each marker is cast to.
"""

import json
import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from replaydb._core.sql_text import literal, quote
from replaydb._kernel.query.mentions import nodes_of, parse_tree, without_explain
from replaydb._kernel.storage.cursor import Cursor

_NUMBER = re.compile(r"\s*[-+]?(\d{1,38}\.?\d{0,38}|\.\d{1,38})(e[-+]?\d{1,2})?\s*", re.IGNORECASE | re.ASCII)
_EXPONENT = re.compile(r"[\d.]e[-+]?\d", re.IGNORECASE)
_OFFSET = re.compile(r"\d:\d\d(\.\d+)? ?[-+]\d\d")
_TYPE_THAT_ROUNDS = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL")
_TYPE_WITHOUT_ZONE = re.compile(r"TIMESTAMP(_S|_MS|_NS)?")
_OTHER_TYPES = {bytes: "BLOB", datetime: "TIMESTAMP", timedelta: "INTERVAL", bool: "BOOLEAN"}
_FIRST_MARKER = 314_159_000  # the digits of a decimal that no query is likely to hold
_DECIMAL_DIGITS = 38
_CALLERS_TABLES = """SELECT table_name, list(column_name ORDER BY column_index), list(data_type ORDER BY column_index)
    FROM duckdb_columns() WHERE database_name = 'temp' AND NOT internal GROUP BY ALL"""


class _Place(NamedTuple):
    """A parameter or a literal, in the query's UTF-8."""

    start: int
    stop: int
    value: Any
    parameter: str | None


def as_meant(cursor: Cursor, sql: str, params: Any) -> tuple[str, Any]:
    """The query and its parameters, with each value that DuckDB would misread in a form that it reads rightly."""
    named = params.items() if isinstance(params, dict) else enumerate(params or (), 1)
    given = {str(name).lower(): value for name, value in named}
    if not (any(map(_is_in_doubt, given.values())) or _EXPONENT.search(sql) or _OFFSET.search(sql)):
        return sql, params
    query = without_explain(sql)
    places = sorted({place.start: place for place in _places(parse_tree(cursor, query), given)}.values())
    if not any(_is_in_doubt(place.value) for place in places):
        return sql, params
    markers = {place.start: _stand_in(place.value, _FIRST_MARKER + n) for n, place in enumerate(places)}
    met = dict(_casts_in(_plan(cursor, _replaced(query, places, markers))))
    literals = {}
    for number, place in enumerate(places, _FIRST_MARKER):
        kind = met.get(str(number))
        if isinstance(place.value, list):
            kind = kind or met.get(f"scale {_list_scale(number)}")
        if kind and (value := _beside(cursor, place.value, kind)) is not place.value:
            if place.parameter:
                given[place.parameter] = value
            else:
                literals[place.start] = _written(value)
    sql = sql.removesuffix(query) + _replaced(query, places, literals)
    return sql, given if isinstance(params, dict) else list(given.values())


def _places(tree: Any, given: dict[str, Any]) -> Iterator[_Place]:
    for node in nodes_of(tree):
        if not node.get("query_location_length"):
            continue
        span = node["query_location"], node["query_location"] + node["query_location_length"]
        if node.get("class") == "PARAMETER":
            yield _Place(*span, given.get(name := node["identifier"].lower()), name)
        elif node.get("class") == "CONSTANT":
            kind, text = node["literal"]["kind"], node["literal"].get("text", "")
            if kind == "NUMERIC" and "e" in text.lower():
                yield _Place(*span, float(text), None)
            elif kind == "STRING" and _OFFSET.search(text):
                yield _Place(*span, text, None)


def _is_in_doubt(value: Any) -> bool:
    if isinstance(value, list):
        return float in set(map(type, value))
    if isinstance(value, str):
        return bool(_OFFSET.search(value, endpos=64)) or _is_fraction(value)
    return isinstance(value, float)


def _is_fraction(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and Decimal(text) != Decimal(text).to_integral_value()


def _stand_in(value: Any, marker: int) -> str:
    """SQL that is bound as the value would be if it were a literal."""
    if isinstance(value, list):
        telling = next((item for item in value if item is not None), None)
        return f"[0.{marker:0{_list_scale(marker)}}]" if _is_in_doubt(value) else f"[{_stand_in(telling, 0)}]"
    if _is_in_doubt(value):
        return f"'{marker}'" if isinstance(value, str) else f"(0.{marker})"
    if isinstance(value, str):
        return literal(value)
    if type(value) is int:
        return f"({value})"
    return f"(NULL::{_OTHER_TYPES[type(value)]})" if type(value) in _OTHER_TYPES else "(NULL)"


def _list_scale(marker: int) -> int:
    """The items of an unnested list, as in ANY, are cast far from its marker. Their type tells whose they are."""
    return 13 + (marker - _FIRST_MARKER) % 24


def _replaced(query: str, places: list[_Place], texts: dict[int, str]) -> str:
    data, parts, end = query.encode(), [], 0
    for place in places:
        if place.start in texts:
            parts += [data[end : place.start].decode(), f" {texts[place.start]} "]
            end = place.stop
    return "".join([*parts, data[end:].decode()])


def _plan(cursor: Cursor, query: str) -> Any:
    """A plan cannot be written out if it reads a table of the caller's, so those are hidden by their likenesses."""
    plan = json.loads(cursor.one("SELECT json_serialize_plan(?::VARCHAR)", [query]))
    if plan["error"] and (tables := cursor.all(_CALLERS_TABLES)):
        likenesses = ", ".join(
            f"{quote(table)} AS (SELECT {', '.join(f'NULL::{t} AS {quote(c)}' for c, t in zip(*columns, strict=True))})"
            for table, *columns in tables
        )
        query = f"WITH {likenesses} FROM (\n{query.rstrip().rstrip(';')}\n)"
        plan = json.loads(cursor.one("SELECT json_serialize_plan(?::VARCHAR)", [query]))
    return plan


def _casts_in(plan: Any) -> Iterator[tuple[str, str]]:
    """Each marker with the type that it is cast to, alone or in a sum or a list of decimals."""
    for node in nodes_of(plan):
        if node.get("type") == "OPERATOR_CAST":
            target, pending = _element_type(node), list(node["children"])
            while pending:
                inner = pending.pop()
                if inner.get("type") == "VALUE_CONSTANT":
                    if target != "DECIMAL" or _element_type(inner["value"], "type") == "VARCHAR":
                        yield str(inner["value"].get("value")).removeprefix("-"), target
                elif inner.get("type") == "BOUND_REF" and inner["return_type"]["id"] == "DECIMAL":
                    yield f"scale {inner['return_type']['type_info']['scale']}", target
                elif "return_type" in inner and _element_type(inner) == "DECIMAL":
                    pending += inner.get("children", [])


def _element_type(node: dict[str, Any], key: str = "return_type") -> str:
    kind = node[key]
    while kind["id"] in ("LIST", "ARRAY"):
        kind = kind["type_info"]["child_type"]
    return str(kind["id"])


def _beside(cursor: Cursor, value: Any, kind: str) -> Any:
    """The value in the form that it needs where it is cast to this type, or else the value itself."""
    if isinstance(value, str) and _is_fraction(value):
        return Decimal(value) if _TYPE_THAT_ROUNDS.fullmatch(kind) else value
    if isinstance(value, str) and _TYPE_WITHOUT_ZONE.fullmatch(kind):
        return cursor.one("SELECT ?::TIMESTAMPTZ::TIMESTAMP::VARCHAR", [value])
    if isinstance(value, str) or kind != "FLOAT":
        return value
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    written = Decimal(repr(value))
    return written if written.is_finite() and len(f"{written:f}") <= _DECIMAL_DIGITS else _rounded(value)


def _written(value: str | float | Decimal) -> str:
    if isinstance(value, str):
        return literal(value)
    return f"({value:f})" if isinstance(value, Decimal) else f"('{value}'::DOUBLE)"


def _rounded(value: Any) -> Any:
    fits_float = isinstance(value, float) and (value == 0 or 1e-45 < abs(value) < 3.4e38)
    return float(np.float32(value)) if fits_float else value
