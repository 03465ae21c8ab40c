"""Turning users' results into requests, and sending them."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from replaydb._client.encoder import Encoder
from replaydb._core import arguments
from replaydb._core.actions import canonical, digest, spelled
from replaydb._core.errors import InvalidInput, InvalidType
from replaydb._core.rows import cells, json_values, packing
from replaydb._core.rows.fields import Path, Spec, checked_path, merge, stretched
from replaydb._core.rows.layout import Layout, Packed
from replaydb._core.rows.packing import Values
from replaydb._core.settings import FORM, reserved_name
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.searches import messages as m
from replaydb._features.searches.result import Result, Score, score_of, search_fields
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token
from replaydb._transport.interface import Connection

Spelled = tuple[bytes, str]  # an action's canonical JSON and its form
T = TypeVar("T")

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class Recorder:
    """One handle's way of sending results. `tell` is given the first note on what the history leaves out."""

    def __init__(self, connection: Connection, encoder: Encoder, name: str) -> None:
        self.connection, self.encoder, self.name = connection, encoder, name
        self.program: str | None = None  # names the command that makes the results
        self.tell: Callable[[str], None] = warn
        self._has_told = False

    @property
    def objectives(self) -> list[str]:
        return [name for name, _ in self.encoder.current().settings.objectives or ()]

    def score(self, given: Any) -> float | dict[str, float]:
        """A score in the form that `evaluate` returns: a number, or a dict if the search has objectives."""
        if not (names := self.objectives):
            return score_of(given)
        if isinstance(given, float | np.floating) and math.isnan(given):
            return dict.fromkeys(names, math.nan)
        if not isinstance(given, Mapping):
            raise InvalidType(f"A score of {self.name!r} is a dict of {names}, or NaN; got {arguments.brief(given)}.")
        self._check_objectives(given.keys())
        return {name: _objective(name, given[name]) for name in names}

    def _check_objectives(self, given: Iterable[Any]) -> None:
        if set(given) != set(self.objectives):
            raise InvalidInput(
                f"A score of {self.name!r} has exactly the objectives {self.objectives}; got "
                f"{arguments.brief(list(given))}. Other values go in replaydb.Result(objectives, fields)."
            )

    def fields(self, fields: Fields) -> Values:
        if fields is None:
            return {}
        values = search_fields(fields, self.encoder)
        if values and (clash := {path[0] for path in values}.intersection(self.objectives)):
            raise reserved_name(min(clash))
        return values

    def check_room(self, action: Spelled, values: Values) -> None:
        """Refuse, before it is paid for, an evaluation whose action or fields could not be stored."""
        self._row(values | _action_values(action))

    def _row(self, values: Values) -> tuple[Layout, bytes, list[list[bytes]]]:
        return self._stretching(lambda: self.encoder.current().row(values), values.items())

    def _stretching(self, pack: Callable[[], T], values: Iterable[tuple[Path, Any]]) -> T:
        """A list that was learned with one length comes to vary when another arrives."""
        with suppress(InvalidInput):
            return pack()
        self.encoder.refresh()
        settings, offered, empty = self.encoder.settings, dict[Spec, None](), set()
        for path, value in () if settings.declared else values:
            if json_values.is_empty_list(value):
                empty.add(path)
            elif value is not None:
                with suppress(InvalidInput):
                    offered[cells.learn(checked_path(path), value)] = None
        held = merge(self.encoder.packer.layout.specs, offered)
        offered |= {Spec(spec.path, spec.dtype, (0, *spec.shape[1:])): None for spec in held if spec.path in empty}
        if ragged := [
            spec for spec in stretched(held, offered) if spec not in held and spec.path != (settings.embedding,)
        ]:
            self.encoder._define(tuple(ragged))
        return pack()

    def one(
        self, action: Spelled, score: Score | Result, fields: Fields, on_policy: bool | None, state: Fields
    ) -> m.Record:
        """`on_policy=None` leaves a held sample's flag as it is."""
        result = score if isinstance(score, Result) else Result(score)
        values = self.fields(fields) | self.fields(result.fields) | _action_values(action)
        if isinstance(value := self.score(result.score), dict):
            values |= {(name,): number for name, number in value.items()}
            value = next(iter(value.values()))
        values["score",] = value
        if on_policy is not None:
            values["on_policy",] = bool(on_policy)
        entries = encoded_state(state) | encoded_state(result.state)
        layout, record, blobs = self._row(values)
        rows = Packed(layout.key, self.connection.take_ids(1).to_bytes(8, "little"), record, blobs)
        return m.Record(self.name, new_token(), rows, state=entries, program=self.program)

    def many(self, actions: Sequence[Any], scores: Any, fields: Fields, on_policy: bool, parents: Any) -> m.Record:
        values, given = self.fields(fields), [spelled(action) for action in many_of("actions", actions)]
        values["action_str",] = [text.decode() for text, _ in given]
        if any(form for _, form in given):
            values[FORM] = [form or None for _, form in given]
        values |= self._score_columns(scores)
        values["on_policy",] = np.full(len(values["score",]), bool(on_policy))
        lists = [] if parents is None else list(many_of("parents", parents))
        if parents is not None and len(lists) != len(given):
            raise InvalidInput(f"parents must have a list for each action; got {len(lists)} for {len(given)}.")
        digests = [parent_digests(some, text) for some, (text, _) in zip(lists, given, strict=False)]
        columns, count = packing.columns_of(values)
        each = ((path, value) for path, column in columns.items() for value in column)
        rows = self._stretching(lambda: self.encoder.current().columns(columns, count), each)
        rows.ids = self.connection.take_ids(len(rows)) + np.arange(len(rows))
        return m.Record(self.name, new_token(), rows.pack(), parents=digests)

    def _score_columns(self, scores: Any) -> Values:
        if not (names := self.objectives):
            return {("score",): np.array([score_of(score) for score in many_of("scores", scores)])}
        if isinstance(scores, Mapping) or hasattr(scores, "columns"):
            self._check_objectives(scores.keys())
            columns = {name: [_objective(name, value) for value in many_of(name, scores[name])] for name in names}
        else:
            each: list[Any] = [self.score(score) for score in many_of("scores", scores)]
            columns = {name: [score[name] for score in each] for name in names}
        return {(name,): np.array(column) for name, column in (columns | {"score": columns[names[0]]}).items()}

    def note(self, answer: p.Texts | None) -> None:
        if answer and not self._has_told:
            self._has_told = True
            self.tell(answer.items[0])


def warn(note: str) -> None:
    import inspect

    level, frame = 1, inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):  # so that it names the user's own line
        level, frame = level + 1, frame.f_back
    warnings.warn(note, stacklevel=level)


def _objective(name: str, value: Any) -> float:
    try:
        return score_of(value)
    except InvalidType:
        raise InvalidType(f"The objective {name!r} must be a number; got {arguments.brief(value)}.") from None


def _action_values(action: Spelled) -> Values:
    text, form = action
    return {("action_str",): text.decode(), FORM: form} if form else {("action_str",): text.decode()}


def parent_digests(parents: Iterable[Any] | None, child: bytes) -> bytes:
    """Each parent once. A mutation that changed nothing does not make an action its own parent."""
    if parents is None:
        return b""
    texts = dict.fromkeys(canonical(parent) for parent in many_of("parents", parents))
    if len(texts) > m.MAX_PARENTS:
        raise InvalidInput(f"An action has at most {m.MAX_PARENTS:,} parents; got {len(texts):,}.")
    return b"".join([digest(text) for text in texts if text != child])


def many_of(name: str, values: Any) -> Iterable[Any]:
    if hasattr(values, "columns"):
        raise InvalidType(f"{name} is a table. Give its rows, as with .to_dict('records'), or one of its columns.")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise InvalidType(f"{name} must be a list of them, even for one; got {arguments.brief(values)}.")
    if hasattr(values, "present"):
        raise InvalidType(f"{name} is a Batch. Give one of its columns, such as batch['action'].")
    return values
