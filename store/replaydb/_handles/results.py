"""The result of an evaluation, and how one is sent."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from replaydb import _protocol as p
from replaydb._connection.interface import Connection
from replaydb._core import arguments
from replaydb._core.rows import packing
from replaydb._core.rows.layout import Packed
from replaydb._core.rows.packing import Values
from replaydb._core.settings import OWN_FIELDS, reserved_name
from replaydb._core.state_codec import encode_value
from replaydb._errors import InvalidType
from replaydb._handles.encoder import Encoder

Fields = Mapping[str, Any] | None

_OWN_NAMES = {spec.path[0] for spec in OWN_FIELDS["search"]}


@dataclass(frozen=True)
class Result:
    """A score, the fields to store with it, and entries of `db.state` to commit in the same transaction."""

    score: float
    fields: Fields = None
    state: Fields = None

    @property
    def status(self) -> Literal["done", "failed"]:
        return "failed" if math.isnan(score_of(self.score)) else "done"


def score_of(value: Any) -> float:
    """A number, or the only number in an array, tensor or list, as a model's prediction for one input is."""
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


def new_token() -> str:
    return os.urandom(10).hex()


def search_fields(fields: Fields, encoder: Encoder) -> Values:
    values = {} if fields is None else packing.values_of("fields", fields, encoder.json_paths)
    if clash := _OWN_NAMES.intersection(path[0] for path in values):
        raise reserved_name(min(clash))
    return values


def encoded_state(state: Fields) -> dict[str, bytes | None]:
    if state is not None and not isinstance(state, Mapping):
        raise InvalidType(f"state must be a dict of keys of db.state; got {arguments.brief(state)}.")
    return {arguments.label("A state key", key): encode_value(value) for key, value in (state or {}).items()}


def record_of(
    connection: Connection, encoder: Encoder, name: str, action: bytes, score: float | Result, fields: Fields,
    on_policy: bool | None, state: Fields,
) -> p.Record:  # fmt: skip
    """`on_policy=None` leaves a held sample's flag as it is."""
    result = score if isinstance(score, Result) else Result(score)
    values = search_fields(fields, encoder) | search_fields(result.fields, encoder)
    values["action_str",] = action.decode()
    values["score",] = score_of(result.score)
    if on_policy is not None:
        values["on_policy",] = bool(on_policy)
    entries = encoded_state(state) | encoded_state(result.state)
    layout, record, blobs = encoder.current().row(values)
    rows = Packed(layout.key, connection.take_ids(1).to_bytes(8, "little"), record, blobs)
    return p.Record(name, new_token(), rows, state=entries)
