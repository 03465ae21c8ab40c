"""Reading a score, and any fields, from the last line that a command printed."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaydb._features.searches.result import Result
from replaydb._files.chunk import distinct, shown
from replaydb._store.transfer.import_fields import reserved_names

STDERR, OUTPUT = "stderr", "output"

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)


class Unreadable(ValueError):
    """The line gives no score."""


@dataclass(frozen=True)
class Answer:
    score: float | dict[str, float]
    fields: dict[str, Any]
    line: str
    feasible: bool = True

    @property
    def has_no_score(self) -> bool:
        return Result(self.score).status == "failed"

    def storable_forms(self, stderr: str) -> list[dict[str, Any]]:
        """The fields to store, and then ever plainer ones in case those do not fit the fields already there."""
        whole = {OUTPUT: self.line, STDERR: stderr}
        scalars = {name: value for name, value in self.fields.items() if isinstance(value, int | float | str)}
        return [self.fields | {STDERR: stderr}, scalars | whole, whole, {}]


def read_answer(line: str, score_key: str, objectives: Sequence[str] = ()) -> Answer:
    """If the search has objectives, they are the keys of the score."""
    if _NUMBER.fullmatch(line):
        if objectives and not math.isnan(float(line)):
            raise Unreadable(f"the last line of output must be a JSON object with the keys {list(objectives)}")
        return Answer(float(line), {}, line)
    try:
        members = json.loads(line)
    except (ValueError, RecursionError):
        members = None
    if not isinstance(members, dict):
        found = f"it is {shown(line)}" if line else "the command printed nothing"
        raise Unreadable(f"the last line of output must be a number or a JSON object, but {found}")
    if missing := [key for key in objectives or [score_key] if key not in members]:
        advice = "" if objectives else "; --score names another"
        raise Unreadable(f"the last line, {shown(line)}, has no key {missing[0]!r}{advice}")
    scores = {key: _number(key, members.pop(key)) for key in objectives or [score_key]}
    feasible = members.pop("feasible") if isinstance(members.get("feasible"), bool) else True
    names = distinct(members, {*reserved_names("search"), STDERR, OUTPUT})
    fields = {name: _field_value(value, 1) for name, value in zip(names, members.values(), strict=True)}
    return Answer(scores if objectives else scores[score_key], fields, line, feasible)


def _number(key: str, value: Any) -> float:
    if value is not None and not _NUMBER.fullmatch(str(value)):
        raise Unreadable(f"{key!r} must be a number, but it is {shown(value)}")
    return math.nan if value is None else float(str(value))


def _field_value(value: Any, depth: int) -> Any:
    """What no typed field can hold is kept as JSON text."""
    if isinstance(value, dict) and depth < 8:
        return {key: _field_value(inner, depth + 1) for key, inner in value.items()}
    if value is None or isinstance(value, str):
        return value
    try:
        typed = np.asarray(value).dtype.kind in "biuf"
    except ValueError:
        typed = False
    return value if typed else json.dumps(value, ensure_ascii=False)
