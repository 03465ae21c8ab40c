"""What reads return."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from msgspec.structs import replace

from replaydb._core.arrays import Array
from replaydb._core.rows.fields import Path, flatten, nest
from replaydb._core.rows.layout import Layout, Packed
from replaydb._errors import InvalidType, NotFound
from replaydb._protocol import Drawn

if TYPE_CHECKING:
    import pandas
    import pyarrow

    from replaydb._handles.batch.frames import Column


class Batch:
    """What reads return: rows as numpy columns by field name. The arrays belong to the caller.

    It reads like a dict, except that `len` counts rows. Nested fields are nested dicts, and text, bytes, JSON and
    variable-length arrays are object arrays. Asking for a field that it lacks raises NotFound.

    >>> steps = db.buffer("steps")
    >>> batch = steps.get(steps.extend({"obs": {"x": [1, 2]}, "reward": [0.0, 1.0]}))
    >>> len(batch), batch["obs"]["x"]
    (2, array([1, 2]))

    Attributes:
        ids: The rows' ids, for `get`, `update`, `delete` and `set_priorities`.
        step_ids: From `Episodes.sequences`, the id of every step, with -1 for padding. Otherwise None.
        similarities: From `nearest`, how like the query each row is. Otherwise None.
        compressed: From `nearest`, which rows are only the code of an evicted one. Otherwise None.
    """

    __slots__ = ("_absent", "_columns", "_drawn", "compressed", "ids", "similarities", "step_ids")

    def __init__(
        self, columns: dict[Path, Array], ids: Array, absent: Callable[[Path], Array], drawn: Drawn | None = None
    ) -> None:
        self.ids = ids
        self.similarities: Array | None = None
        self.compressed: Array | None = None
        self.step_ids: Array | None = None
        self._columns = nest(columns.items())
        self._absent, self._drawn = absent, drawn

    @property
    def population(self) -> int:
        """How many rows a sample was drawn from."""
        return self._drawn.population if self._drawn else 0

    @property
    def weights(self) -> Array:
        """Importance weights, at most 1. They are all 1 unless the sample was prioritized."""
        if self._drawn and self._drawn.weights:
            return np.frombuffer(self._drawn.weights).copy()
        return np.ones(len(self))

    @property
    def probabilities(self) -> Array:
        """The chance that one draw of a sample picks each of these rows; NaN for other reads."""
        if self._drawn and self._drawn.probabilities:
            return np.frombuffer(self._drawn.probabilities).copy()
        return np.full(len(self), 1 / self.population if self.population else np.nan)

    def present(self, *name: str) -> Array:
        """Which rows have a value for the field `name`. Absent values read as zeros, so only this tells them apart.

        A nested field is named in parts, as in `present("obs", "pos")`. A dict of fields is present where any is.

        >>> steps = db.buffer("steps")
        >>> batch = steps.get(steps.extend({"reward": [0.0, None]}))
        >>> batch["reward"], batch.present("reward")
        (array([0., 0.]), array([ True, False]))

        Raises:
            NotFound: If the batch has no such field.
        """
        paths = [path for path, _ in flatten(self._columns) if path[: len(name)] == name]
        if not paths:
            raise self._no_field(".".join(map(str, name)))
        present: Array = ~np.logical_and.reduce([self._absent(path) for path in paths])
        return present

    def __getitem__(self, name: str) -> Any:
        try:
            return self._columns[name]
        except (KeyError, TypeError):
            raise self._no_field(name) from None

    def _no_field(self, name: object) -> NotFound:
        return NotFound(f"The batch has no field {name!r}. It has {', '.join(map(repr, self._columns)) or 'none'}.")

    def get(self, name: str, default: Any = None) -> Any:
        """The column `name`, or `default` if the batch has no such field."""
        return self._columns.get(name, default)

    def keys(self) -> KeysView[str]:
        """The names of the fields."""
        return self._columns.keys()

    def values(self) -> ValuesView[Any]:
        """The columns, in the order of `keys`."""
        return self._columns.values()

    def items(self) -> ItemsView[str, Any]:
        """Each field's name with its column."""
        return self._columns.items()

    def __contains__(self, name: object) -> bool:
        return name in self._columns

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self.ids)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each row as a dict, without the fields that it lacks.

        >>> steps = db.buffer("steps")
        >>> list(steps.get(steps.extend({"text": ["a", "b"], "note": ["new", None]})).rows())
        [{'text': 'a', 'note': 'new'}, {'text': 'b'}]
        """
        columns = [(path, values, self._absent(path)) for path, values in flatten(self._columns)]
        for row in range(len(self)):
            yield nest((path, values[row]) for path, values, absent in columns if not absent[row].all())

    def to_pandas(self) -> "pandas.DataFrame":
        """The rows as a data frame, in which absent values are null. It needs pandas.

        Nested fields have dotted names. A cell holds an array, a JSON value or a whole sequence as it is.

        >>> steps = db.buffer("steps")
        >>> steps.get(steps.extend({"obs": {"x": [1, 2]}, "reward": [0.5, None]})).to_pandas()
           obs.x  reward
        0      1     0.5
        1      2     NaN
        """
        from replaydb._handles.batch import frames

        return frames.data_frame(self._frame_columns())

    def to_arrow(self) -> "pyarrow.Table":
        """The rows as an Arrow table, in which absent values are null.

        Nested fields are structs, arrays and sequences are lists, and JSON values and actions are JSON text.

        >>> steps = db.buffer("steps")
        >>> steps.get(steps.extend({"reward": [0.5, None]})).to_arrow().to_pydict()
        {'reward': [0.5, None]}
        """
        from replaydb._handles.batch import frames

        return frames.arrow_table(self._frame_columns())

    def _frame_columns(self) -> list["Column"]:
        from replaydb._handles.batch.frames import Column

        specs = {spec.path: spec for spec in Layout.named(self._drawn.rows.layout).specs} if self._drawn else {}
        specs = {("next_obs", *path[1:]): spec for path, spec in specs.items() if path[0] == "obs"} | specs
        return [Column(path, values, self._absent(path), specs.get(path)) for path, values in flatten(self._columns)]

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        """pandas and numpy try this first, and would otherwise take the fields' names for the rows."""
        raise InvalidType(
            "A batch is not one array. For a data frame call batch.to_pandas(), and for a column use batch[name]."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        columns = dict(flatten(self._columns))
        absent = {path: self._absent(path) for path in columns}
        drawn = self._drawn and replace(self._drawn, rows=Packed(self._drawn.rows.layout, b"", b"", []))
        extras = {"similarities": self.similarities, "compressed": self.compressed, "step_ids": self.step_ids}
        return Batch, (columns, self.ids, absent.__getitem__, drawn), (None, extras)

    def __repr__(self) -> str:
        columns = (f"{'.'.join(path)}: {v.dtype}{list(v.shape[1:]) or ''}" for path, v in flatten(self._columns))
        return f"<Batch of {len(self):,} rows: {', '.join(columns)}>"


def with_gaps(columns: Mapping[str, Any] | Batch) -> Mapping[str, Any]:
    """A batch as columns in which absent values stay absent."""
    if not isinstance(columns, Batch):
        return columns
    return nest(
        (
            path,
            values
            if (present := columns.present(*path)).all()
            else [v if has else None for v, has in zip(values, present, strict=True)],
        )
        for path, values in flatten(dict(columns.items()))
    )
