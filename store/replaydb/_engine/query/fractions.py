"""Fractions that arrive as text, as every parameter from the command line does.

DuckDB casts text to the type of what it meets, so beside a column of integers '0.5' would silently become 1.
"""

import json
import re
from decimal import Decimal
from typing import Any

from replaydb._engine.query.mentions import nodes_of, without_explain
from replaydb._engine.storage.cursor import Cursor

_NUMBER = re.compile(r"\s*[-+]?(\d{1,38}\.?\d{0,38}|\.\d{1,38})(e[-+]?\d{1,2})?\s*", re.IGNORECASE | re.ASCII)
_TYPE_THAT_ROUNDS = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|DECIMAL")


def unrounded(cursor: Cursor, sql: str, params: Any) -> Any:
    """The parameters, with a number in place of each text that the query would round."""
    by_name = params if isinstance(params, dict) else {str(n): value for n, value in enumerate(params or (), 1)}
    fractions = {name: Decimal(value) for name, value in by_name.items() if _is_fraction(value)}
    if not fractions:
        return params
    plan = json.loads(cursor.one("SELECT json_serialize_plan(?::VARCHAR)", [without_explain(sql)]))
    rounded = {
        node["identifier"].lower()
        for node in nodes_of(plan)
        if node.get("expression_class") == "BOUND_PARAMETER" and _TYPE_THAT_ROUNDS.fullmatch(node["return_type"]["id"])
    }
    exact = by_name | {name: number for name, number in fractions.items() if name.lower() in rounded}
    return exact if isinstance(params, dict) else list(exact.values())


def _is_fraction(value: object) -> bool:
    if not (isinstance(value, str) and _NUMBER.fullmatch(value)):
        return False
    return Decimal(value) != Decimal(value).to_integral_value()
