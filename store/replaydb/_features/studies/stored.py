"""A study as the commands see it: through its view in SQL, with no need for Optuna."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from replaydb._client.params import Params, expression
from replaydb._client.sql import run_query
from replaydb._core.fronts import costs, front_of
from replaydb._core.sql_text import quote, view_name
from replaydb._features.studies import messages as m
from replaydb._kernel import protocol as p
from replaydb._transport.interface import Connection

_QUERY_SECONDS = 60.0
_AFTER_PARAMETERS = "feasible started finished seconds worker user_attrs system_attrs".split()


class StudyView:
    """`run` is like `Store.sql_batches`. In a `union` of stores, the view's first column names a trial's store."""

    def __init__(
        self, run: Callable[..., Any], name: str, sql_name: str, directions: list[m.Direction], union: bool = False
    ) -> None:
        self._run, self._union = run, union
        self.name, self.sql_name, self.directions = name, sql_name, directions
        self.view = view_name(sql_name)

    @property
    def value_columns(self) -> list[str]:
        count = len(self.directions)
        return ["value"] if count == 1 else [f"values_{n}" for n in range(count)]

    def query(self, sql: str, params: Params = None, timeout: float | None = _QUERY_SECONDS) -> Any:
        """A pyarrow.RecordBatchReader."""
        return self._run(sql, params, tables=None, timeout=timeout)

    def column_types(self) -> dict[str, str]:
        described = self.query(f"DESCRIBE {self.view}").read_all()
        return dict(zip(described["column_name"].to_pylist(), described["column_type"].to_pylist(), strict=True))

    def parameter_columns(self) -> list[str]:
        later = list(self.column_types())[self._union + 2 + len(self.directions) :]
        return [name for name in later if name not in _AFTER_PARAMETERS]

    def selected(self, where: str | None) -> str:
        """The FROM clause of the trials that meet a user's condition."""
        return f"FROM {self.view}" + ("" if where is None else f" WHERE (\n{expression('where', where)}\n)")

    def best(self, count: int, where: str | None = None, params: Params = None) -> Any:
        """An Arrow table of the best complete and feasible trials, with their values and parameters.

        With several objectives they are those that no other beats on all, in the order of the first objective.
        """
        goals = dict(zip(self.value_columns, self.directions, strict=True))
        order = ", ".join(f"{column} {'DESC' if goal == 'max' else 'ASC'}" for column, goal in goals.items())
        keys = [next(iter(self.column_types())), "number"] if self._union else ["number"]
        shown = ", ".join(map(quote, [*keys, *goals, *self.parameter_columns()]))
        ranked = (
            f"SELECT {shown} FROM ({self.selected(where)}) WHERE state = 'COMPLETE' AND feasible "
            f"AND {' AND '.join(f'{column} IS NOT NULL' for column in goals)} ORDER BY {order}, {', '.join(keys)}"
        )
        if len(goals) == 1:
            return self.query(f"{ranked} LIMIT {min(count, 2**62)}", params).read_all()
        trials = self.query(ranked, params).read_all()
        values = np.column_stack([trials[column].to_numpy() for column in goals])
        return trials.take(np.sort(front_of(costs(values, list(goals.values()))))[:count])


class StoredStudy(StudyView):
    """In an open store."""

    def __init__(self, connection: Connection, study: m.Study) -> None:
        super().__init__(partial(run_query, connection), study.name, study.sql_name, list(study.directions))
        self._connection = connection

    @staticmethod
    def find(connection: Connection, name: str) -> "StoredStudy | None":
        """None if the name is not a study's."""
        if name not in connection.call(p.ListNames("study")).items:
            return None
        study = connection.call(m.ListStudies()).by_name.get(name, 0)
        return StoredStudy(connection, connection.call(m.GetStudy(study)))

    def stats(self) -> p.Stats:
        return self._connection.call(p.GetStats(self.name))
