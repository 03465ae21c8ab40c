"""Tables saved from Optuna's `trials_dataframe()`, and what can be told of the parameters that they blur."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, FieldPath, find_column, listed, loose, shown
from replaydb._files.csv.types import literal
from replaydb._files.source import Source
from replaydb._files.trials.actions import ABSENT, Actions, choice_words

_PARAMS = "params_"
_OBJECTIVE = re.compile(r"values?(_.+)?")
_STATES = ("COMPLETE", "PRUNED", "FAIL", "RUNNING", "WAITING")
_CONSTRAINT = re.compile(r"system_attrs_constraints(:.*|_\d+)?", re.DOTALL)
_CHOICES = re.compile(r"CategoricalDistribution\(choices=(\(.{0,65536}\))\)", re.DOTALL)
_PANDAS_TIME = re.compile(r"[-\d]{10} [:\d]{8}\.\d{6}")
_LONGEST_CHOICE = 8  # characters; a longer number was drawn from a range, and not typed
_TRIALS_STUDIED = 2000
_ADVICE = "if lookup misses, import the study's own SQLite or journal file, whose parameters are exact"

Trial = dict[FieldPath, Any]  # the cells of its parameters


def is_optuna(columns: Sequence[Spec]) -> bool:
    """Whether these are the columns of Optuna's `trials_dataframe()`."""
    names = {loose(column.name) for column in columns}
    return (
        "state" in names and any(map(_OBJECTIVE.fullmatch, names)) and any(name.startswith(_PARAMS) for name in names)
    )


def _is_exported_study(columns: Sequence[Spec]) -> bool:
    return {column.name for column in columns} >= {"number", "state", "feasible"}


def infeasible(source: Source, chunk: Chunk) -> Array:
    """Which trials break a constraint, by having a value above zero for it."""
    broken = np.zeros(len(chunk), bool)
    for column in source.columns:
        values, present = chunk.columns[column.path], chunk.has(column.path)
        if (column.name, column.dtype) == ("feasible", "bool") and _is_exported_study(source.columns):
            broken |= present & ~values
        elif _CONSTRAINT.fullmatch(column.name):
            broken[present] |= np.array([not _is_met(column, value) for value in values[present]], bool)
    return broken


def _is_met(column: Spec, value: Any) -> bool:
    """A sampler's `constraints_func` leaves a list or a tuple, which CSV has as Python prints it."""
    if isinstance(value, str):
        try:
            value = list(map(float, re.sub(r"(np\.)?[a-z]+\d*\(|[][(),]", " ", value).split()))
        except ValueError:
            raise InvalidInput(f"column {column.name!r} must hold a constraint's values, not {shown(value)}") from None
    return bool((np.asarray(value) <= 0).all())


def state_name(state: str) -> str:
    return state.upper().removeprefix("TRIALSTATE.")


def optuna_state(source: Source) -> Spec | None:
    """The state column, if the file is from Optuna or is our own export of a study."""
    if not is_optuna(source.columns) and not _is_exported_study(source.columns):
        return None
    column = find_column(source.columns, "state")
    if column.dtype != "text":
        return None if source.rows else column
    known, unknown, start = False, None, 0
    for chunk in source.chunks():
        for row, state in enumerate(chunk.columns[column.path], start):
            if state_name(state) in _STATES:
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


def only_objective(columns: Sequence[Spec]) -> str:
    names = [column.name for column in columns if _OBJECTIVE.fullmatch(loose(column.name))]
    if len(names) > 1:
        raise InvalidInput(f"the study has several objectives; choose one of {listed(names)} with --score")
    return names[0]


def parameter_columns(source: Source) -> dict[FieldPath, Spec]:
    """By the parameter's name."""
    return {(c.name.partition("_")[2],): c for c in source.columns if loose(c.name).startswith(_PARAMS)}


class OptunaParameters(Actions):
    """Actions that equal `trial.params` wherever the file can tell, with notes on where it cannot.

    An empty cell is a parameter that the trial did not use, or the choice None. In CSV, 16 may have been "16".
    The `distributions_*` columns settle both, but are saved only on request.
    """

    def __init__(self, source: Source, columns: dict[FieldPath, Spec], state: Spec) -> None:
        super().__init__(source, columns)
        self._is_csv = source.untyped
        named = {column.name: column for column in source.columns}
        declared = ((path, named.get(f"distributions_{c.name.partition('_')[2]}")) for path, c in columns.items())
        self._distributions = {path: column for path, column in declared if column and column.dtype == "text"}
        self._blurred -= {columns[path] for path in self._distributions}
        self._none: set[FieldPath] = set()  # the parameters whose empty cells are None
        self._digits: set[FieldPath] = set()  # those whose whole numbers were text
        self._study(dict(islice(self._complete_trials(state), _TRIALS_STUDIED)))

    def _complete_trials(self, state: Spec) -> Iterator[tuple[int, Trial]]:
        """By row. Others may have stopped before they asked for all of their parameters."""
        start = 0
        for whole in self._source.chunks():
            for offset in range(0, len(whole), _TRIALS_STUDIED):
                chunk = whole.take(slice(offset, offset + _TRIALS_STUDIED))
                cells = {path: self._values(path, chunk) for path in self.columns}
                for row, name in enumerate(chunk.columns[state.path]):
                    if state_name(name) == "COMPLETE":
                        yield start + row, {path: values[row] for path, values in cells.items()}
                start += len(chunk)

    def _study(self, trials: dict[int, Trial]) -> None:
        none, unused, digits, unquoted = {}, {}, {}, {}  # by parameter, the first row that was read so
        untouched = self._source.format != "xlsx" and self._is_as_pandas_wrote_it()
        for path in self.columns.keys() - self._distributions.keys():
            gaps = [row for row, trial in trials.items() if trial[path] is ABSENT]
            bare = [row for row, trial in trials.items() if isinstance(trial[path], int | float)]
            if gaps and (len(self.columns) == 1 or _gaps_have_no_cause(path, trials)):
                none[path] = gaps[0]
            elif gaps:
                unused[path] = gaps[0]
            if not self._is_csv or not bare or any(_was_drawn(trials[row][path]) for row in bare):
                continue
            if gaps and untouched and self.columns[path].dtype == "int64" and len(gaps) + len(bare) == len(trials):
                digits[path] = bare[0]  # beside a gap, pandas writes the number 16 as 16.0
            else:
                unquoted[path] = bare[0]
        self._none, self._digits = set(none), set(digits)
        self._note(none, "an empty cell, read as the choice None and not as a parameter that the trial did not use")
        self._note(unused, "an empty cell, read as a parameter that the trial did not use and not as the choice None")
        self._note(digits, "digits, read as text since pandas would have given a number a decimal point")
        self._note(
            unquoted, "a number or a bool, which CSV does not tell from a choice of text such as '16' (see --text)"
        )

    def _note(self, first_rows: dict[FieldPath, int], what: str) -> None:
        if first_rows:
            first, *others = sorted(first_rows, key=lambda path: (first_rows[path], path))
            place = f"column {self.columns[first].name!r}: {self._source.locate(first_rows[first])}"
            likewise = f" (likewise {listed((self.columns[path].name for path in others), 5)})" * bool(others)
            self.notes.append(f"{place} has {what}{likewise}; {_ADVICE}")

    def _is_as_pandas_wrote_it(self) -> bool:
        """A spreadsheet that saves the file drops each ".0", and the microseconds of its times too."""
        first = next(self._source.chunks(), Chunk({})).columns.get(("datetime_start",), [""])[0]
        return bool(_PANDAS_TIME.fullmatch(str(first)))

    def _values(self, path: FieldPath, chunk: Chunk) -> list[Any]:
        column = self.columns[path]
        values = self._cells(column, chunk)
        if path in self._digits:
            values = [value if value is ABSENT else str(value) for value in values]
        elif self._is_csv and column.dtype == "text" and column.path not in self._source.kept_as_text:
            cells = zip(chunk.columns[column.path], chunk.has(column.path), strict=True)
            values = [literal(text) if has else ABSENT for text, has in cells]
        for row, word in choice_words(column, chunk):
            values[row] = word  # None itself would have left the cell empty
        if distribution := self._distributions.get(path):
            texts = chunk.columns[distribution.path]
            choices = {text: _choices(text, self._is_csv) for text in set(texts)}
            pairs = zip(values, texts, strict=True)
            return [_declared(value, text, choices[text]) if text else value for value, text in pairs]
        return [None if value is ABSENT else value for value in values] if path in self._none else values


def _gaps_have_no_cause(path: FieldPath, trials: dict[int, Trial]) -> bool:
    """Whether the parameter comes and goes among trials that an objective could not have told apart.

    An objective skips a parameter for the value of another, for a threshold on a continuous one, or from the
    trial at which its code was changed.
    """
    others = [other for other in next(iter(trials.values())) if other != path]
    continuous = [other for other in others if any(_was_drawn(trial[other]) for trial in trials.values())]
    continuous = [other for other in continuous if all(type(t[other]) in (int, float) for t in trials.values())]
    alike: dict[str, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
    for row, trial in trials.items():
        choices = repr([trial[other] for other in others if other not in continuous])
        alike[choices][trial[path] is ABSENT].append([row, *(trial[other] for other in continuous)])
    return any(used and gaps and not _split_by_a_threshold(used, gaps) for used, gaps in alike.values())


def _was_drawn(value: Any) -> bool:
    return isinstance(value, float) and len(str(value)) > _LONGEST_CHOICE


def _split_by_a_threshold(some: list[Any], others: list[Any]) -> bool:
    axes = zip(zip(*some, strict=True), zip(*others, strict=True), strict=True)
    return any(max(a) < min(b) or max(b) < min(a) for a, b in axes)


def _choices(distribution: str, from_text: bool) -> list[tuple[Any, Any]]:
    """A categorical distribution's choices, each after the value that it is read as. Those of text come last."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        if match := _CHOICES.fullmatch(distribution):
            nodes = getattr(ast.parse(match[1], mode="eval").body, "elts", [])
            choices = [ast.literal_eval(node) for node in nodes if isinstance(node, ast.Constant | ast.UnaryOp)]
            texts = [(literal(choice), choice) for choice in choices if isinstance(choice, str) and from_text]
            return [(choice, choice) for choice in choices if isinstance(choice, int | float)] + texts
    return []


def _declared(value: Any, distribution: str, choices: list[tuple[Any, Any]]) -> Any:
    """The value of a parameter that the trial is known to have used."""
    if value is ABSENT:
        return None
    if not isinstance(value, int | float):
        return value
    if distribution.startswith(("Int", "Float")):
        return float(value) if distribution.startswith("Float") or value % 1 else int(value)
    equal = [(type(read) is not type(value), choice) for read, choice in choices if read == value]
    return min(equal, key=lambda pair: pair[0])[1] if equal else value
