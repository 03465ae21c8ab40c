"""One type for a column that has different types in different stores."""

from collections.abc import Iterable
from typing import Any

import duckdb

from replaydb._core.sql_text import fold, quote

Type = Any  # DuckDB's

_WHOLE = {  # the bits of the largest value, and whether there are negative ones
    "boolean": (1, False), "tinyint": (7, True), "utinyint": (8, False), "smallint": (15, True),
    "usmallint": (16, False), "integer": (31, True), "uinteger": (32, False), "bigint": (63, True),
    "ubigint": (64, False), "hugeint": (127, True),
}  # fmt: skip
_LISTS = ("list", "array")


def family(kind: Type) -> str:
    """Types of one family have a common type of that family."""
    return "number" if kind.id in (*_WHOLE, "float", "double") else "list" if kind.id in _LISTS else str(kind.id)


def common(kinds: Iterable[Type]) -> Type:
    """Structs get all their members. What has nothing else in common becomes text."""
    first, *others = distinct = list({str(kind): kind for kind in kinds}.values())
    if not others:
        return first
    families = set(map(family, distinct))
    if families == {"number"}:
        if any(kind.id not in _WHOLE for kind in distinct):
            return duckdb.sqltypes.DOUBLE
        bits, signed = map(max, zip(*(_WHOLE[kind.id] for kind in distinct), strict=True))
        return duckdb.sqltypes.DuckDBPyType(next(n for n, (b, s) in _WHOLE.items() if b >= bits and s >= signed))
    if families == {"list"}:
        return duckdb.list_type(common(kind.children[0][1] for kind in distinct))
    if families == {"struct"}:
        members: dict[str, tuple[str, list[Type]]] = {}
        for name, member in (child for kind in distinct for child in kind.children):
            members.setdefault(fold(name), (name, []))[1].append(member)
        return duckdb.struct_type({name: common(each) for name, each in members.values()})
    return duckdb.sqltypes.VARCHAR


def converted(value: str, kind: Type, wanted: Type) -> str:
    """SQL for the value in a type that `common` gave. DuckDB itself casts no struct that shares no member."""
    if str(kind) == str(wanted):
        return value
    if kind.id != "struct" or wanted.id != "struct":
        return f"{value}::{wanted}"
    has = {fold(name): (n, member) for n, (name, member) in enumerate(kind.children, 1)}
    members = []
    for name, member in wanted.children:
        place, own = has.get(fold(name), (0, None))
        held = converted(f"struct_extract_at({value}, {place})", own, member) if place else f"NULL::{member}"
        members.append(f"{quote(name)} := {held}")
    return f"if({value} IS NULL, NULL, struct_pack({', '.join(members)}))"
