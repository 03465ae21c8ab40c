"""The parameters that a study's trials have used: their types in SQL, and the distributions that they allow."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from replaydb._core.errors import InvalidInput
from replaydb._features.studies.engine import tables
from replaydb._features.studies.engine.documents import parsed
from replaydb._features.studies.engine.tables import ParameterSaved
from replaydb._kernel.commit.committer import Committer
from replaydb._kernel.storage.cursor import Cursor


@dataclass(frozen=True)
class Distribution:
    """What the store needs to know of one of Optuna's distributions."""

    family: tuple[Any, ...]  # Optuna lets a parameter change its distribution only within one
    sql_type: str

    @staticmethod
    def of(text: str) -> "Distribution":
        match parsed(text):
            case {"name": str(name), "attributes": {"choices": list(choices)}}:
                return Distribution((name, choices), _type_of([choice for choice in choices if choice is not None]))
            case {"name": str(name), "attributes": {"low": low, "high": high} as attributes}:
                return Distribution((name, bool(attributes.get("log"))), _type_of([low, high]))
        raise InvalidInput(f"{text[:200]} is not one of Optuna's distributions.")


def _type_of(values: list[Any]) -> str:
    types = set(map(type, values))
    if types == {bool}:
        return "BOOLEAN"
    if types == {int} and all(-(2**63) <= value < 2**63 for value in values):
        return "BIGINT"
    return "DOUBLE" if types and types <= {int, float} else "VARCHAR"


def common_type(one: str, other: str) -> str:
    if one == other:
        return one
    return "DOUBLE" if {one, other} == {"BIGINT", "DOUBLE"} else "VARCHAR"


def saved_parameter(collection: int, position: int, name: str, sql_type: str, text: str | None) -> ParameterSaved:
    return ParameterSaved(f"{collection}:{position}", collection, position, name, sql_type, text)


class Parameters:
    """Every method needs the engine's lock."""

    def __init__(self, committer: Committer, cursor: Cursor, collection: int) -> None:
        self._committer, self._collection = committer, collection
        stored = sa.select(tables.parameters).where(tables.parameters.c.collection == collection)
        rows = (ParameterSaved(*row) for row in cursor.all(stored.order_by(tables.parameters.c.position)))
        self._by_name = {row.name: row for row in rows}

    def suggest(self, name: str, text: str) -> str | None:
        """Note that a trial draws from this distribution. Returns the one that forbids it, if there is one."""
        known = self._by_name.get(name)
        if known and known.distribution == text:
            return None
        distribution = Distribution.of(text)
        if known and known.distribution and Distribution.of(known.distribution).family != distribution.family:
            return known.distribution
        self._save(name, distribution.sql_type, text)
        return None

    def adopt(self, distributions: dict[str, str]) -> None:
        """Those of a trial that was added whole get columns, but bind no later trial, as in Optuna's own memory."""
        types = {name: Distribution.of(text).sql_type for name, text in distributions.items()}
        for name in types:
            check_name(name)
        for name, sql_type in types.items():
            self._save(name, sql_type, None)

    def _save(self, name: str, sql_type: str, text: str | None) -> None:
        if known := self._by_name.get(name):
            position, sql_type, text = known.position, common_type(known.sql_type, sql_type), known.distribution or text
        else:
            position = len(self._by_name)
        if (row := saved_parameter(self._collection, position, check_name(name), sql_type, text)) != known:
            self._by_name[name] = row
            self._committer.record(row, len(text or ""))


def check_name(name: str) -> str:
    if "\0" in name:
        raise InvalidInput(f"A parameter's name becomes that of a column, so it cannot hold NUL; got {name!r}.")
    return name
