"""The result of an evaluation, and how one is sent."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from replaydb._client.encoder import Encoder
from replaydb._core import arguments
from replaydb._core.errors import InvalidType
from replaydb._core.rows import packing
from replaydb._core.rows.packing import Values
from replaydb._core.settings import OWN_FIELDS, reserved_name
from replaydb._core.state_codec import Fields

Score = float | Mapping[str, float]  # a dict if the search has objectives

_OWN_NAMES = {"action", *(spec.path[0] for spec in OWN_FIELDS["search"])}


@dataclass(frozen=True)
class Result:
    """A score with what to store beside it. An evaluation may return one, and `Search.lookup` does.

    >>> search = db.search("tuning")
    >>> search.evaluate("a", lambda action: replaydb.Result(0.9, {"note": "fine"}, state={"round": 1}))
    0.9

    Attributes:
        score: A number or, to record in a search with objectives, a dict of them.
        fields: A dict of values to store with it.
        state: A dict of entries of `db.state` to commit in the same transaction.
        feasible: False if the action breaks a constraint. It is then known, and never best.
    """

    score: Any
    fields: Fields = None
    state: Fields = None
    feasible: bool = field(default=True, kw_only=True)

    @property
    def status(self) -> Literal["done", "failed"]:
        """It is "failed" if the score, or any objective, is NaN, and otherwise "done"."""
        scores = self.score.values() if isinstance(self.score, Mapping) else [self.score]
        return "failed" if any(math.isnan(score_of(score)) for score in scores) else "done"


def score_of(value: Any) -> float:
    """A number, or the only number in an array, tensor or list, as a model's prediction for one input is."""
    if type(value) is float:  # the usual case
        return value
    if isinstance(value, tuple | Mapping):
        raise InvalidType(
            f"For a score with fields, give replaydb.Result(score, fields); got {arguments.brief(value)}."
        )
    for _ in range(2):  # as many as a prediction's tolist() has
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and set(shape) == {1}:
        value = (value if hasattr(value, "item") else np.asarray(value)).item()
    return arguments.any_number("The score", value)


def is_feasible(value: Any) -> bool:
    """A comparison of arrays or tensors gives one of those, with one bool in it."""
    if value is not True and hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
        value = value.item()
    if type(value) is not bool:
        raise InvalidType(f"feasible must be True or False, as in `ms <= 20`; got {arguments.brief(value)}.")
    return value


def search_fields(fields: Fields, encoder: Encoder) -> Values:
    values = {} if fields is None else packing.values_of("fields", fields, encoder.json_paths)
    if clash := _OWN_NAMES.intersection(path[0] for path in values):
        raise reserved_name(min(clash))
    return values
