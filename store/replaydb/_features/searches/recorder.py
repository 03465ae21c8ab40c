"""Turning users' results into requests, and sending them."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from replaydb._client.encoder import Encoder
from replaydb._core import arguments
from replaydb._core.actions import canonical, digest, spelled
from replaydb._core.errors import Error, InvalidInput, InvalidType
from replaydb._core.rows import cells, json_values, packing
from replaydb._core.rows.fields import MAX_ROW_BYTES, Path, Spec, checked_path, merge, stretched
from replaydb._core.rows.layout import Layout, Packed, Rows
from replaydb._core.rows.packing import Values
from replaydb._core.settings import FORM, VERSION, reserved_name
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._features.searches import messages as m
from replaydb._features.searches.result import Result, Score, is_feasible, score_of, search_fields
from replaydb._kernel import protocol as p
from replaydb._kernel.protocol.base import new_token
from replaydb._transport.interface import Connection

Spelled = tuple[bytes, str]  # an action's canonical JSON and its form

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


class Recorder:
    """One handle's way of sending results. `tell` is given the first note on what the history leaves out."""

    def __init__(self, connection: Connection, encoder: Encoder, name: str, version: str) -> None:
        self.connection, self.encoder, self.name, self.version = connection, encoder, name, version
        self.program: str | None = None  # names the command that makes the results
        self.tell: Callable[[str], None] = warn
        self._has_told = False

    @property
    def objectives(self) -> list[str]:
        return [name for name, _ in self.encoder.current().settings.objectives or ()]

    def score(self, given: Any) -> float | dict[str, float]:
        """A score in the form that `evaluate` returns: a number, or a dict if the search has objectives."""
        if self.encoder.current().settings.objectives is None:
            return score_of(given)
        names = self.objectives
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
        settings = self.encoder.current().settings
        room = min(settings.budget or MAX_ROW_BYTES, MAX_ROW_BYTES) - self.encoder.packer.layout.most_bytes
        if values or settings.embedding or len(action[0]) + len(action[1]) + 4 * len(self.version) > room:
            self._row(values | self._action_values(action))

    def _action_values(self, action: Spelled) -> Values:
        values: Values = {("action_str",): action[0].decode()}
        if action[1]:
            values[FORM] = action[1]
        if self.version:
            values[VERSION] = self.version
        return values

    def _current(self) -> Encoder:
        """A restore may have put a search in its place that does not know of this version."""
        if self.version not in (self.encoder.current().settings.versions or ("",)):
            self.connection.call(p.Open(self.name, "search", {"versions": [self.version]}))
            self.encoder.refresh()
        return self.encoder

    def _row(self, values: Values) -> tuple[Layout, bytes, list[list[bytes]]]:
        try:
            return self._current().row(values)
        except InvalidInput:
            pass
        self._stretch(values.items())
        return self._current().row(values)

    def _stretch(self, values: Iterable[tuple[Path, Any]]) -> None:
        """A list that was learned with one length comes to vary when another arrives."""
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

    def one(
        self, token: str, action: Spelled, score: Score | Result, fields: Fields, on_policy: bool | None, state: Fields
    ) -> tuple[m.Record, Score]:
        """Also returns the score. `on_policy=None` leaves a held sample's flag as it is."""
        values, entries, infeasible = self._action_values(action), {} if state is None else encoded_state(state), []
        if fields is not None:
            values = self.fields(fields) | values
        if isinstance(score, Result):
            values |= self.fields(score.fields)
            entries |= encoded_state(score.state)
            score, infeasible = score.score, [] if is_feasible(score.feasible) else [True]
        score = value = self.score(score)
        if isinstance(value, dict):
            values |= {(name,): number for name, number in value.items()}
            value = next(iter(value.values()))
        values["score",] = value
        if on_policy is not None:
            values["on_policy",] = bool(on_policy)
        layout, record, blobs = self._row(values)
        rows = Packed(layout.key, self.connection.take_ids(1).to_bytes(8, "little"), record, blobs)
        return m.Record(self.name, token, rows, state=entries, program=self.program, infeasible=infeasible), score

    def many(self, actions: Sequence[Any], scores: Any, fields: Fields, on_policy: bool, parents: Any) -> m.Record:
        actions = list(many_of("actions", actions))
        values, given, scores = self.fields(fields), list(map(spelled, actions)), by_labels(scores, actions)
        digests = parents_of_each(parents, [text for text, _ in given])
        return m.Record(self.name, new_token(), self._rows(given, values, scores, on_policy), parents=digests)

    def of_results(
        self, token: str, given: list[Spelled], results: list[Any], on_policy: bool
    ) -> tuple[m.Record, list[Any]]:
        """For a score or a Result of each action. Also returns the scores."""
        columns: Values = {}
        scores, entries, infeasible = list(results), encoded_state(None), [False] * len(results)
        for place, result in enumerate(results):
            if isinstance(result, Result):
                scores[place], infeasible[place] = result.score, not is_feasible(result.feasible)
                entries |= encoded_state(result.state)
                for path, value in self.fields(result.fields).items():
                    (columns.get(path) or columns.setdefault(path, [None] * len(results)))[place] = value
        scores = list(map(self.score if self.objectives else score_of, scores))
        request = m.Record(self.name, token, self._rows(given, columns, scores, on_policy), state=entries)
        request.infeasible = infeasible if any(infeasible) else []
        return request, scores

    def _rows(self, given: list[Spelled], values: Values, scores: Any, on_policy: bool) -> Packed:
        values["action_str",] = [text.decode() for text, _ in given]
        if any(form for _, form in given):
            values[FORM] = [form or None for _, form in given]
        if self.version:
            values[VERSION] = [self.version] * len(given)
        values |= self._score_columns(scores)
        values["on_policy",] = np.full(len(values["score",]), bool(on_policy))
        columns, count = packing.columns_of(values)
        try:
            rows = self._current().columns(columns, count)
        except InvalidInput:
            rows = None
        if rows is None:
            self._stretch((path, value) for path, column in columns.items() for value in column)
            rows = self._current().columns(columns, count)
        rows.ids = self.connection.take_ids(len(rows)) + np.arange(len(rows))
        return rows.pack()

    def _score_columns(self, scores: Any) -> Values:
        if not (names := self.objectives):
            return {("score",): np.array([score_of(score) for score in one_each("scores", scores)])}
        if isinstance(scores, Mapping) or hasattr(scores, "columns"):
            self._check_objectives(scores.keys())
            columns = {name: [_objective(name, value) for value in one_each(name, scores[name])] for name in names}
        else:
            each: list[Any] = [self.score(score) for score in one_each("scores", scores)]
            columns = {name: [score[name] for score in each] for name in names}
        return {(name,): np.array(column) for name, column in (columns | {"score": columns[names[0]]}).items()}

    def of_columns(self, scores: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Objectives that were given as columns."""
        columns = [list(one_each(f"The objective {name!r}", column)) for name, column in scores.items()]
        if len(set(map(len, columns))) > 1:
            raise InvalidInput(f"The objectives must have equally many values; got {dict(scores)!r:.12000}")
        return [dict(zip(scores, values, strict=True)) for values in zip(*columns, strict=True)]

    def patch(self, fields: Fields) -> Packed:
        if not (values := self.fields(fields)):
            raise InvalidInput("fields has no value, so there is nothing to add.")
        layout, record, blobs = self._row(values)
        return Rows.unpack(Packed(layout.key, bytes(8), record, blobs)).conformed(layout.only(values)).pack()

    def insist(self, request: m.Record) -> p.Texts | None:
        """Send results that have been paid for, even after Ctrl-C."""
        try:
            return self.connection.call(request)
        except (KeyboardInterrupt, SystemExit):
            with suppress(Error):
                self.connection.call(request)
            raise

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


def parents_of_each(parents: Iterable[Iterable[Any] | None] | None, children: list[bytes]) -> list[bytes]:
    if parents is None:
        return []
    if len(lists := list(one_each("parents", parents))) != len(children):
        raise InvalidInput(f"parents must have a list for each action; got {len(lists)} for {len(children)}.")
    return list(map(parent_digests, lists, children))


def parent_digests(parents: Iterable[Any] | None, child: bytes) -> bytes:
    """Each parent once. A mutation that changed nothing does not make an action its own parent."""
    if parents is None:
        return b""
    texts = dict.fromkeys(canonical(parent) for parent in many_of("parents", parents))
    if len(texts) > m.MAX_PARENTS:
        raise InvalidInput(f"An action has at most {m.MAX_PARENTS:,} parents; got {len(texts):,}.")
    return b"".join([digest(text) for text in texts if text != child])


def by_labels(scores: Any, actions: list[Any]) -> Any:
    """pandas sorts what it groups, so scores whose labels are the actions go by those. Integers may be row numbers."""
    if hasattr(scores, "loc") and all(isinstance(action, str | float) for action in actions):
        labels = scores.index.tolist()
        is_labelled = all(isinstance(label, str | float) for label in labels) and set(labels) == set(actions)
        if is_labelled and scores.index.is_unique:
            return scores.loc[actions]
    return scores


def one_each(name: str, values: Any) -> Iterable[Any]:
    """Values that are matched to actions by their order."""
    if isinstance(values, set | frozenset):
        raise InvalidType(f"{name} is a set, which has no order. Give a list, in the order of the actions.")
    return many_of(name, values, "a list with an entry for each action, in their order")


def many_of(name: str, values: Any, expected: str = "a list of them, even for one") -> Iterable[Any]:
    if type(values) is list:
        return values
    if hasattr(values, "columns"):
        raise InvalidType(f"{name} is a table. Give its rows, as with .to_dict('records'), or one of its columns.")
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0:
        raise InvalidType(f"{name} must be {expected}; got {arguments.brief(values)}.")
    if hasattr(values, "present"):
        raise InvalidType(f"{name} is a Batch. Give one of its columns, such as batch['action'].")
    return values
