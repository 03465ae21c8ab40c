"""Tables saved from Optuna's `trials_dataframe()`, and what can be told of the parameters that they blur."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from replaydb._core.rows.fields import Spec
from replaydb._errors import InvalidInput
from replaydb._files.chunk import Chunk, FieldPath, find_column, listed, loose, shown
from replaydb._files.source import Source
from replaydb._files.trials.actions import ABSENT, Actions, cell_values, choice_words

_PARAMS = "params_"
_OBJECTIVE = re.compile(r"values?(_.+)?")
_STATES = ("COMPLETE", "PRUNED", "FAIL", "RUNNING", "WAITING")
_PYTHON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,30})(\.\d+)?(e[-+]\d\d)?")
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


def state_name(state: str) -> str:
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


class Parameters(Actions):
    """Actions that equal `trial.params` wherever the file can tell, with notes on where it cannot.

    An empty cell is a parameter that the trial did not use, or the choice None. In CSV, 16 may have been "16".
    The `distributions_*` columns settle both, but are saved only on request.
    """

    def __init__(self, source: Source, columns: dict[FieldPath, Spec], state: Spec) -> None:
        super().__init__(source, columns)
        self._is_csv = source.format in ("csv", "tsv")
        named = {column.name: column for column in source.columns}
        declared = ((path, named.get(f"distributions_{c.name.partition('_')[2]}")) for path, c in columns.items())
        self._distributions = {path: column for path, column in declared if column and column.dtype == "text"}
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
        untouched = self._is_as_pandas_wrote_it()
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
        self._note(unquoted, "a number or a bool, which CSV does not tell from a choice of text such as '16'")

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
        values = cell_values(self._source, column, chunk)
        if path in self._digits:
            values = [value if value is ABSENT else str(value) for value in values]
        elif self._is_csv and column.dtype == "text":
            values = [value if value is ABSENT else _python_literal(value) for value in values]
        for row, word in choice_words(column, chunk):
            values[row] = word  # None itself would have left the cell empty
        if distribution := self._distributions.get(path):
            texts = chunk.columns[distribution.path]
            choices = {text: _text_choices(text) if self._is_csv else {} for text in set(texts)}
            return [
                _declared(value, choices[text]) if text else value for value, text in zip(values, texts, strict=True)
            ]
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


def _text_choices(distribution: str) -> dict[Any, str]:
    """A categorical distribution's choices of text, by what each is read as from CSV."""
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        if match := _CHOICES.fullmatch(distribution):
            nodes = getattr(ast.parse(match[1], mode="eval").body, "elts", [])
            choices = [node.value for node in nodes if isinstance(node, ast.Constant)]
            texts = {_python_literal(choice): choice for choice in choices if isinstance(choice, str)}
            return {read: text for read, text in texts.items() if read not in choices}
    return {}


def _declared(value: Any, text_choices: dict[Any, str]) -> Any:
    """The value of a parameter that the trial is known to have used."""
    if value is ABSENT:
        return None
    return text_choices.get(value, value) if isinstance(value, int | float) else value


def _python_literal(text: str) -> Any:
    """A choice among mixed types, such as "sqrt", 0.5 or True, as it was before pandas wrote it."""
    if text in ("True", "False"):
        return text == "True"
    return json.loads(text) if _PYTHON_NUMBER.fullmatch(text) else text
