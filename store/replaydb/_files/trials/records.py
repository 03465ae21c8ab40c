"""Turns the rows of a file into the records of a search."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, distinct, listed
from replaydb._files.source import Source
from replaydb._files.trials.actions import ABSENT, Actions, match_action, spelled_out
from replaydb._files.trials.optuna import (
    OptunaParameters,
    infeasible,
    is_optuna,
    only_objective,
    optuna_state,
    parameter_columns,
    state_name,
)
from replaydb._files.trials.scores import score_column

_BATCH_ROWS = 8192

Flags = dict[str, Array]  # the rows to which each note applies. A note has {} for their count


class TrialBatch(NamedTuple):
    """JSON-like actions, float64 scores with NaN for a failure, and the other columns of the same rows."""

    actions: list[Any]
    scores: Array
    fields: Chunk
    rows: Array  # their places in the file
    blurred: Array  # whether the file leaves open which of an action's whole numbers were floats
    feasible: Array


class TrialRecords:
    """Iterate for batches of records. `notes` and `skipped` are complete once the last has been read."""

    def __init__(
        self, source: Source, *, action: str | None = None, score: str | None = None, json_action: bool = False
    ) -> None:
        """`json_action` says that the action's text is JSON, as in an exported search."""
        self._source, self._is_export = source, json_action
        self._state = None if json_action else optuna_state(source)
        self.optuna = self._state is not None
        self.notes: list[str] = []
        self.skipped = 0
        if (action is None or score is None) and not (self.optuna and (action or is_optuna(source.columns))):
            raise InvalidInput(
                f"a search needs --action and --score; the columns are {listed(c.name for c in source.columns)}"
            )
        self.score = score_column(source, only_objective(source.columns) if score is None else score)
        self._actions = self._actions_of(action, json_action)
        for column in self._actions.columns.values():
            if column.dtype == "bytes":
                raise InvalidInput(f"column {column.name!r} holds bytes, which an action cannot")
        self.action_names = [column.name for column in self._actions.columns.values()]
        used = {self.score, *self._actions.columns.values()}
        self._carried = [column for column in source.columns if column not in used]
        self.field_columns = list(self._carried)
        if self.optuna:
            (name,) = distinct(["last_value"], (column.path[0] for column in source.columns))
            self.field_columns.append(Spec((name,), "float64"))

    def _actions_of(self, pattern: str | None, as_json: bool) -> Actions:
        chosen = parameter_columns(self._source) if pattern is None else match_action(self._source.columns, pattern)
        if list(chosen.values()) == [self.score]:
            raise InvalidInput(f"column {self.score.name!r} cannot be both the action and the score")
        columns = {path: column for path, column in chosen.items() if column != self.score}
        if self._state:
            return OptunaParameters(self._source, columns, self._state)
        return Actions(self._source, columns, as_json=as_json)

    def __iter__(self) -> Iterator[TrialBatch]:
        tally: dict[str, tuple[int, int]] = {}  # by note, the first row and the count
        start = self.skipped = 0
        for whole in self._source.chunks():
            for offset in range(0, len(whole), _BATCH_ROWS):
                chunk = whole.take(slice(offset, offset + _BATCH_ROWS))
                batch, flags = self._convert(chunk, start)
                for note, flagged in flags.items():
                    if len(rows := np.flatnonzero(flagged)):
                        first, count = tally.get(note, (start + int(rows[0]), 0))
                        tally[note] = first, count + len(rows)
                start += len(chunk)
                self.skipped += len(chunk) - len(batch.actions)
                if batch.actions:
                    yield batch
        self.notes[:] = self._actions.notes + [
            note.replace("{}", f"{count:,} trial{'s' * (count != 1)}", 1)
            + f", starting at {self._source.locate(first)}"
            for note, (first, count) in tally.items()
        ]

    def _convert(self, chunk: Chunk, start: int) -> tuple[TrialBatch, Flags]:
        """The rows that are records, and which of all the rows to tell the user of."""
        scores = chunk.columns[self.score.path].astype(np.float64).reshape(-1)
        scores[~chunk.has(self.score.path)] = np.nan
        has_result, pending = ~np.isnan(scores), np.zeros(len(chunk), bool)
        broken = pending
        fields = chunk.take(slice(None), (column.path for column in self._carried))
        if self._state:
            states = np.array([state_name(state) for state in chunk.columns[self._state.path]])
            broken = (states == "COMPLETE") & infeasible(self._source, chunk)
            counts = states == "COMPLETE"
            fields.put(self.field_columns[-1].path, np.where(has_result & ~counts, scores, 0.0), has_result & ~counts)
            scores[~counts] = np.nan
            pending = np.isin(states, ["RUNNING", "WAITING"])
        actions = self._actions.of(chunk)
        empty = np.array([action is ABSENT for action in actions]) & ~pending
        names = listed(self.action_names, 5)
        if self._is_export and (lost := np.flatnonzero(empty)).size:
            raise InvalidInput(
                f"{self._source.label}: {self._source.locate(start + int(lost[0]))} has no action_str, so its result "
                "belongs to no action; remove the row, or export with --where 'action_str IS NOT NULL'"
            )
        flags = {
            "recorded {} that broke a constraint as infeasible": broken,
            "skipped {} still running or waiting": pending,
            "skipped {} without an action": empty & ~has_result,
            f"read the action as None in {{}} with a score but nothing in {names}": empty & has_result,
        }
        actions = [self._actions.empty() if action is ABSENT else action for action in actions]
        for column in self._actions.columns.values():
            rows = self._actions.not_finite(column, chunk) & ~pending
            flags[f"an action cannot hold inf or nan, so for {{}} it has that text from column {column.name!r}"] = rows
            for row in np.flatnonzero(rows):
                actions[row] = spelled_out(actions[row])
        kept = np.flatnonzero(~pending & (~empty | has_result))
        actions, blurred = [actions[row] for row in kept], self._actions.blurred(chunk)[kept]
        return TrialBatch(actions, scores[kept], fields.take(kept), start + kept, blurred, ~broken[kept]), flags
