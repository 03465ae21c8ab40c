"""Turns the rows of a file into the records of a search."""

import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.rows.fields import Spec
from replaydb._errors import InvalidInput
from replaydb._files.chunk import Chunk, FieldPath, distinct, find_column, listed, loose, shown
from replaydb._files.source import Source

_PARAMS = "params_"
_OBJECTIVE = re.compile(r"values?(_.+)?")
_STATES = ("COMPLETE", "PRUNED", "FAIL", "RUNNING", "WAITING")
_PYTHON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?(e[-+]\d\d)?")
_BATCH_ROWS = 8192


class TrialBatch(NamedTuple):
    """JSON-like actions, float64 scores with NaN for a failure, and the other columns of the same rows."""

    actions: list[Any]
    scores: Array
    fields: Chunk


def is_optuna(columns: Sequence[Spec]) -> bool:
    """Whether these are the columns of Optuna's `trials_dataframe()`."""
    names = {loose(column.name) for column in columns}
    return (
        "state" in names and any(map(_OBJECTIVE.fullmatch, names)) and any(name.startswith(_PARAMS) for name in names)
    )


def score_column(source: Source, name: str) -> Spec:
    """The named column, provided that it has one number for each row."""
    column = find_column(source.columns, name)
    if column.dtype not in ("text", "bytes", "bool") and column.shape in ((), (1,)):
        return column
    evidence = source.non_numbers.get(column.path) or _first_value(source, column)
    raise InvalidInput(
        f"{source.path.name}: the score column {column.name!r} must hold numbers, but {evidence}; "
        "correct the value, leave it empty for a failed trial, or choose another column with --score"
    )


def _first_value(source: Source, column: Spec) -> str:
    start = 0
    for chunk in source.chunks():
        for row in np.flatnonzero(chunk.has(column.path))[:1].tolist():
            value = _python_values(column, chunk.columns[column.path][row : row + 1])[0]
            return f"{source.locate(start + row)} has {shown(value)}"
        start += len(chunk)
    return f"it holds {column.dtype}"


def match_action(columns: Sequence[Spec], pattern: str) -> dict[FieldPath, Spec]:
    """The columns that a pattern selects, each under its path inside the action; () is the bare value."""
    if named := _named(columns, pattern):
        depth, members = named
        return {column.path[depth:]: column for column in members}
    chosen: dict[FieldPath, Spec] = {}
    for part in filter(None, map(str.strip, pattern.split(","))):
        members = (
            (_named(columns, part) or (0, []))[1]
            or [column for column in columns if fnmatchcase(column.name, part)]
            or [column for column in columns if fnmatchcase(loose(column.name), loose(part))]
        )
        if not members:
            raise InvalidInput(f"no column matches {part!r}; the columns are {listed(c.name for c in columns)}")
        chosen.update((column.path, column) for column in members)
    if not chosen:
        raise InvalidInput(f"--action needs a column; the columns are {listed(c.name for c in columns)}")
    return chosen


def _named(columns: Sequence[Spec], name: str) -> tuple[int, list[Spec]] | None:
    """The column of that name, or the columns of the nested dict of that name, and the name's depth."""
    for spelling in str, loose:
        wanted = spelling(name)
        if any(spelling(column.name) == wanted for column in columns):
            column = find_column(columns, name)
            return len(column.path), [column]
        for column in columns:
            for depth in range(1, len(column.path)):
                if spelling(".".join(column.path[:depth])) == wanted:
                    return depth, [other for other in columns if other.path[:depth] == column.path[:depth]]
    return None


class Trials:
    """Iterate for batches of records. `notes` and `skipped` are complete once the last has been read."""

    def __init__(
        self, source: Source, *, action: str | None = None, score: str | None = None, json_action: bool = False
    ) -> None:
        """`json_action` says that the action's text is JSON, as in an exported search."""
        self._source, self._json_action = source, json_action
        self._state = optuna_state(source)
        self.optuna = self._state is not None
        self.notes: list[str] = []
        self.skipped = 0
        columns = source.columns
        if not self.optuna and (action is None or score is None):
            raise InvalidInput(
                f"a search needs --action and --score; the columns are {listed(c.name for c in columns)}"
            )
        self.score = score_column(source, _only_objective(columns) if score is None else score)
        self._action: dict[FieldPath, Spec]
        if action is None:
            params = [column for column in columns if loose(column.name).startswith(_PARAMS)]
            self._action = {(column.name.partition("_")[2],): column for column in params}
        else:
            self._action = match_action(columns, action)
        if list(self._action.values()) == [self.score]:
            raise InvalidInput(f"column {self.score.name!r} cannot be both the action and the score")
        self._action = {key: column for key, column in self._action.items() if column != self.score}
        for column in self._action.values():
            if column.dtype == "bytes":
                raise InvalidInput(f"column {column.name!r} holds bytes, which an action cannot")
        self.action_names = [column.name for column in self._action.values()]
        used = {self.score, *self._action.values()}
        self._carried = [column for column in columns if column not in used]
        self.field_columns = list(self._carried)
        self._whole: set[FieldPath] = set()
        if self.optuna:
            (name,) = distinct(["last_value"], (column.path[0] for column in columns))
            self.field_columns.append(Spec((name,), "float64"))
            self._whole = _widened_integers(source, list(self._action.values()))

    def __iter__(self) -> Iterator[TrialBatch]:
        skips: dict[str, tuple[int, int]] = {}  # by reason, the first row and the count
        start = 0
        for whole in self._source.chunks():
            for offset in range(0, len(whole), _BATCH_ROWS):
                chunk = whole.take(slice(offset, offset + _BATCH_ROWS))
                batch, reasons = self._convert(chunk)
                keep = np.ones(len(chunk), bool)
                for reason, flags in reasons.items():
                    if len(rows := np.flatnonzero(flags & keep)):
                        first, count = skips.get(reason, (start + int(rows[0]), 0))
                        skips[reason] = first, count + len(rows)
                        keep[rows] = False
                start += len(chunk)
                if keep.any():
                    actions = [action for action, kept in zip(batch.actions, keep, strict=True) if kept]
                    yield TrialBatch(actions, batch.scores[keep], batch.fields.take(keep))
        self.skipped = sum(count for _, count in skips.values())
        self.notes[:] = [
            f"skipped {count:,} {'trial' if count == 1 else 'trials'} {reason}, "
            f"starting at {self._source.locate(first)}"
            for reason, (first, count) in skips.items()
        ]

    def _convert(self, chunk: Chunk) -> tuple[TrialBatch, dict[str, Array]]:
        """Every row as a record, and by reason the rows to skip."""
        actions = self._actions(chunk)
        scores = chunk.columns[self.score.path].astype(np.float64).reshape(-1)
        scores[~chunk.has(self.score.path)] = np.nan
        fields = chunk.take(slice(None), (column.path for column in self._carried))
        reasons = {}
        if self._state:
            states = np.array([_state_name(state) for state in chunk.columns[self._state.path]])
            pruned = (states == "PRUNED") & chunk.has(self.score.path)
            fields.put(self.field_columns[-1].path, np.where(pruned, scores, 0.0), pruned)
            scores[states != "COMPLETE"] = np.nan
            reasons["still running or waiting"] = np.isin(states, ["RUNNING", "WAITING"])
        reasons["without an action"] = ~np.any([chunk.has(c.path) for c in self._action.values()], axis=0)
        return TrialBatch(actions, scores, fields), reasons

    def _actions(self, chunk: Chunk) -> list[Any]:
        if () in self._action:
            return self._values(self._action[()], chunk)
        actions: list[dict[str, Any]] = [{} for _ in range(len(chunk))]
        for path, column in self._action.items():
            for action, value in zip(actions, self._values(column, chunk), strict=True):
                if value is not None:
                    for key in path[:-1]:
                        action = action.setdefault(key, {})
                    action[path[-1]] = value
        return actions

    def _values(self, column: Spec, chunk: Chunk) -> list[Any]:
        restore: Any = None
        if column.path in self._source.json_paths or (self._json_action and column.dtype == "text"):
            restore = partial(_json_value, column)
        elif column.path in self._whole:
            restore = int
        elif self.optuna and column.dtype == "text" and self._source.format in ("csv", "tsv"):
            restore = _python_literal
        values = zip(_python_values(column, chunk.columns[column.path]), chunk.has(column.path), strict=True)
        return [None if not has else restore(value) if restore else value for value, has in values]


def _python_values(column: Spec, values: Array) -> list[Any]:
    return [value.tolist() for value in values] if column.ragged else list(values.tolist())


def _json_value(column: Spec, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidInput(f"column {column.name!r} must hold JSON, but has {shown(text)}") from None


def _state_name(state: str) -> str:
    return state.upper().removeprefix("TRIALSTATE.")


def optuna_state(source: Source) -> Spec | None:
    """The state column, if the file is from Optuna."""
    if not is_optuna(source.columns):
        return None
    column = find_column(source.columns, "state")
    if column.dtype != "text":
        return None if source.rows else column
    known, unknown, start = False, None, 0
    for chunk in source.chunks():
        for row, state in enumerate(chunk.columns[column.path], start):
            if _state_name(state) in _STATES:
                known = True
            elif unknown is None:
                unknown = row, state
        start += len(chunk)
    if known and unknown:
        raise InvalidInput(
            f"{source.path.name}: {source.locate(unknown[0])} has the state {shown(unknown[1])}; "
            f"an Optuna trial's is one of {', '.join(_STATES)}"
        )
    return None if unknown else column


def _only_objective(columns: Sequence[Spec]) -> str:
    names = [column.name for column in columns if _OBJECTIVE.fullmatch(loose(column.name))]
    if len(names) > 1:
        raise InvalidInput(f"the study has several objectives; choose one of {listed(names)} with --score")
    return names[0]


def _widened_integers(source: Source, columns: list[Spec]) -> set[FieldPath]:
    """pandas turns an integer column into floats when, and only when, it has gaps."""
    whole = {column.path for column in columns if column.dtype == "float64" and not column.shape}
    gaps: set[FieldPath] = set()
    for chunk in source.chunks():
        gaps.update(chunk.present)
        for path in list(whole):
            values = chunk.columns[path]
            if not ((np.abs(values) <= 2**53) & (values == np.trunc(values))).all():
                whole.discard(path)
    return whole & gaps


def _python_literal(text: str) -> Any:
    """A choice among mixed types, such as "sqrt", 0.5 or True, as it was before pandas wrote it."""
    if text in ("True", "False"):
        return text == "True"
    return json.loads(text) if _PYTHON_NUMBER.fullmatch(text) else text
