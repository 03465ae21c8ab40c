"""What reads return."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NoReturn

import numpy as np
from msgspec.structs import replace

from replaydb._core.arguments import brief, one_of
from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput, InvalidType, NotFound
from replaydb._core.html_tables import html_table
from replaydb._core.rows.fields import Path, Spec, flatten, nest
from replaydb._core.rows.layout import Layout, Packed
from replaydb._kernel.protocol import Drawn

if TYPE_CHECKING:
    import pandas
    import pyarrow

    from replaydb._client.frames import FrameColumn

_SHOWN_ROWS = 10


class Batch:
    """What reads return: rows as numpy columns by field name. The arrays belong to the caller.

    It reads like a dict, except that `len` counts rows. Nested fields are nested dicts, and text, bytes, JSON and
    variable-length arrays are object arrays. Asking for a field that it lacks raises NotFound.

    Where a row has no value, its column has a gap: NaN among floats, and None in an object array. Integers and bools
    cannot show one, so reading such a column raises InvalidInput, and `filled` gives it.

    >>> steps = db.buffer("steps")
    >>> batch = steps.get(steps.extend({"obs": {"x": [1, 2]}, "reward": [0.0, 1.0]}))
    >>> len(batch), batch["obs"]["x"]
    (2, array([1, 2]))

    Attributes:
        ids: The rows' ids, for `get`, `update`, `delete` and `set_priorities`.
        step_ids: From `Episodes.sequences`, the id of every step, with -1 for padding. Otherwise None.
        similarities: From `nearest`, how like the query each row is. Otherwise None.
        compressed: From `nearest`, which rows are only the code of an evicted one. Otherwise None.
        sources: From a `Mixture`, the number of the source of each row. Otherwise None.
    """

    __slots__ = (
        "_absent", "_columns", "_drawn", "_has_gaps", "_raw", "_unmarked", "compressed", "ids", "similarities",
        "sources", "step_ids",
    )  # fmt: skip

    def __init__(
        self, columns: dict[Path, Array], ids: Array, absent: Callable[[Path], Array], drawn: Drawn | None = None,
        has_gaps: Callable[[], bool] | None = None,
    ) -> None:  # fmt: skip
        """`has_gaps` may rule out gaps in all the columns at once."""
        self.ids = ids
        self.similarities: Array | None = None
        self.compressed: Array | None = None
        self.step_ids: Array | None = None
        self.sources: Array | None = None
        self._raw = columns  # what lies in a gap here means nothing
        self._columns = nest(columns.items())
        self._unmarked = set(self._columns)  # gaps are looked for only in the columns that are read
        self._absent, self._drawn, self._has_gaps = absent, drawn, has_gaps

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

    @property
    def groups(self) -> Array | None:
        """Each row's `_group`, from `take`, `get` or `sample(groups=True)` of a buffer with groups. Otherwise None."""
        return np.frombuffer(self._drawn.groups, np.int64).copy() if self._drawn and self._drawn.groups else None

    def present(self, *name: str) -> Array:
        """Which rows have a value for the field `name`. A NaN that was stored is a value, and padding is none.

        A nested field is named in parts, as in `present("obs", "pos")`. A dict of fields is present where any is.

        >>> steps = db.buffer("steps")
        >>> batch = steps.get(steps.extend({"reward": [0.0, None]}))
        >>> batch["reward"], batch.present("reward")
        (array([ 0., nan]), array([ True, False]))

        Raises:
            NotFound: If the batch has no such field.
        """
        present: Array = ~np.logical_and.reduce([self._absent(path) for path in self._paths_under(name)])
        return present

    def filled(self, name: str | tuple[str, ...], value: Any) -> Any:
        """A copy of the column `name` with `value` wherever it is not `present`, in a wider dtype if that needs one.

        A nested field is named by a tuple, as in `filled(("obs", "pos"), 0)`. A dict of fields gives a dict.

        >>> steps = db.buffer("steps")
        >>> steps.get(steps.extend({"label": [3, None]})).filled("label", -1)
        array([ 3, -1])

        Raises:
            NotFound: If the batch has no such field.
            InvalidInput: If a column of numbers is given anything but a number, or an array of a row's shape.
        """
        name = name if isinstance(name, tuple) else (name,)
        filled = {
            path[len(name) :]: _filled(path, self._raw[path], self._absent(path), value)
            for path in self._paths_under(name)
        }
        return filled[()] if () in filled else nest(filled.items())

    def padded(
        self, name: str | tuple[str, ...], value: float = 0, *, side: Literal["left", "right"] = "right"
    ) -> tuple[Array, Array]:
        """The arrays of the field `name` as one, padded to the longest, and a mask that is True where they are real.

        A row that lacks the field is all padding. A nested field is named by a tuple.

        >>> rollouts = db.buffer("rollouts", fields={"tokens": ("int32", (None,))})
        >>> tokens, mask = rollouts.get(rollouts.extend({"tokens": [[7, 8], [9]]})).padded("tokens", -1, side="left")
        >>> tokens.tolist(), mask.tolist()
        ([[7, 8], [-1, 9]], [[True, True], [False, True]])

        Args:
            value: The number to pad with. The array has a wider dtype if it needs one.
            side: Where the padding goes, "right" or "left".

        Raises:
            NotFound: If the batch has no such field.
            InvalidInput: If the field does not hold an array of numbers in each row.
        """
        one_of("side", side, ("left", "right"))
        path = name if isinstance(name, tuple) else (name,)
        values, present = self._one_column("padded", path)
        if values.dtype != object and values.ndim > 1:
            mask = np.broadcast_to(present if present.ndim > 1 else present[:, None], values.shape[:2]).copy()
            return _filled(path, values, ~mask, value), mask
        if (spec := self._specs().get(path)) is None or not spec.ragged or values.ndim > 1:
            raise InvalidInput(f"Field {'.'.join(path)!r} has no array of numbers in each row, so it cannot be padded.")
        lengths = np.array([len(row) if held else 0 for row, held in zip(values, present, strict=True)], np.int64)
        mask = np.arange(lengths.max(initial=0)) < lengths[:, None]
        mask = mask if side == "right" else mask[:, ::-1].copy()
        array = np.zeros((*mask.shape, *spec.fixed_shape), spec.read_dtype)
        if present.any():
            array[mask] = np.concatenate(values[present].tolist())
        return _filled(path, array, ~mask, value), mask

    def _one_column(self, asker: str, name: str | tuple[str, ...]) -> tuple[Array, Array]:
        """The raw values of a field that is not a dict of them, and which rows have one."""
        path = name if isinstance(name, tuple) else (name,)
        if (paths := self._paths_under(path)) != [path]:
            raise InvalidInput(f"{'.'.join(path)!r} is a dict of fields. Give {asker} one of them, as in {paths[0]}.")
        return self._raw[path], ~self._absent(path)

    def _specs(self) -> dict[Path, Spec]:
        specs = {spec.path: spec for spec in Layout.named(self._drawn.rows.layout).specs} if self._drawn else {}
        return {("next_obs", *path[1:]): spec for path, spec in specs.items() if path[0] == "obs"} | specs

    def _paths_under(self, name: Path) -> list[Path]:
        if not (paths := [path for path in self._raw if path[: len(name)] == name]):
            raise self._no_field(".".join(map(str, name)))
        return paths

    def __getitem__(self, name: str) -> Any:
        try:
            column = self._columns[name]
        except (KeyError, TypeError):
            raise self._no_field(name) from None
        if name in self._unmarked and not self._is_whole():
            raw = self._raw[name,] if (name,) in self._raw else nest(self._raw.items())[name]
            column = self._columns[name] = self._marked((name,), raw)
            self._unmarked.discard(name)
        return _readable(column)

    def _is_whole(self) -> bool:
        test, self._has_gaps = self._has_gaps, None
        if test and not test():
            self._unmarked.clear()
        return not self._unmarked

    def _marked(self, path: Path, column: Any) -> Any:
        """The column, or the dict of them, with its gaps shown."""
        if isinstance(column, dict):
            marked = {key: self._marked((*path, key), inner) for key, inner in column.items()}
            return _Guarded(marked) if any(isinstance(inner, _Unreadable) for inner in marked.values()) else marked
        gaps = self._absent(path) if self.step_ids is None else self._absent(path) & (self.step_ids >= 0)
        if count := np.count_nonzero(gaps):
            if column.dtype.kind not in "fO":
                return _Unreadable(path, column.dtype.name, int(count))
            column[gaps] = np.nan if column.dtype.kind == "f" else None
        return column

    def _as_dict(self) -> dict[str, Any]:
        columns: dict[str, Any] = nest(self._raw.items())
        return columns if self._has_gaps and not self._has_gaps() else self._marked((), columns)

    def _no_field(self, name: object) -> NotFound:
        return NotFound(f"The batch has no field {name!r}. It has {', '.join(map(repr, self._columns)) or 'none'}.")

    def get(self, name: str, default: Any = None) -> Any:
        """The column `name`, or `default` if the batch has no such field."""
        return self[name] if name in self._columns else default

    def keys(self) -> KeysView[str]:
        """The names of the fields."""
        return self._columns.keys()

    def values(self) -> ValuesView[Any]:
        """The columns, in the order of `keys`."""
        return self._as_dict().values()

    def items(self) -> ItemsView[str, Any]:
        """Each field's name with its column."""
        return self._as_dict().items()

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
        # A run of steps may lack a value at only some of them.
        readable = self._raw.items() if self.step_ids is None else flatten(self._as_dict())
        columns = [(path, values, self._absent(path)) for path, values in readable]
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
        from replaydb._client import frames

        return frames.data_frame(self._frame_columns())

    def to_arrow(self) -> "pyarrow.Table":
        """The rows as an Arrow table, in which absent values are null.

        Nested fields are structs, arrays and sequences are lists, and JSON values and actions are JSON text.

        >>> steps = db.buffer("steps")
        >>> steps.get(steps.extend({"reward": [0.5, None]})).to_arrow().to_pydict()
        {'reward': [0.5, None]}
        """
        from replaydb._client import frames

        return frames.arrow_table(self._frame_columns())

    def _frame_columns(self) -> list["FrameColumn"]:
        from replaydb._client.frames import FrameColumn

        specs = self._specs()
        return [FrameColumn(path, values, self._absent(path), specs.get(path)) for path, values in self._in_order()]

    def _in_order(self) -> Iterator[tuple[Path, Array]]:
        """The raw columns, with those of each dict together."""
        return flatten(nest(self._raw.items()))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        """pandas and numpy try this first, and would otherwise take the fields' names for the rows."""
        raise InvalidType(
            "A batch is not one array. For a data frame call batch.to_pandas(), and for a column use batch[name]."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        absent = {path: self._absent(path) for path in self._raw}
        drawn = self._drawn and replace(self._drawn, rows=Packed(self._drawn.rows.layout, b"", b"", []))
        extras = {name: getattr(self, name) for name in ("similarities", "compressed", "step_ids", "sources")}
        return Batch, (self._raw, self.ids, absent.__getitem__, drawn), (None, extras)

    def __repr__(self) -> str:
        columns = (f"{'.'.join(path)}: {v.dtype}{list(v.shape[1:]) or ''}" for path, v in self._in_order())
        return f"<Batch of {len(self):,} rows: {', '.join(columns)}>"

    def _repr_html_(self) -> str:
        columns = [(".".join(path), values, self._absent(path)) for path, values in self._in_order()]
        more = {
            "similarity": self.similarities,
            "weight": self.weights if self._drawn and self._drawn.weights else None,
        }
        rows = [
            {"_id": self.ids[row]}
            | {name: "" if absent[row].all() else values[row] for name, values, absent in columns}
            | {f"({name})": values[row] for name, values in more.items() if values is not None}
            for row in range(min(len(self), _SHOWN_ROWS))
        ]
        return html_table(f"Batch of {len(self):,} rows" + f", the first {len(rows)}" * (len(self) > len(rows)), rows)


class _Unreadable(NamedTuple):
    """Stands for a column whose dtype cannot show its gaps."""

    path: Path
    dtype: str
    gaps: int


def _readable(column: Any) -> Any:
    if type(column) is not _Unreadable:
        return column
    path = column.path
    raise InvalidInput(
        f"Field {'.'.join(path)!r} lacks {column.gaps:,} of these values, and {column.dtype} cannot show a gap. "
        f"Say what to put there, as in batch.filled({path if path[1:] else path[0]!r}, -1), or read only the rows "
        "that have it, with a where= that says IS NOT NULL."
    )


class _Guarded(dict[str, Any]):
    """A dict of columns of which some cannot be read. The others can."""

    def __getitem__(self, name: str) -> Any:
        return _readable(super().__getitem__(name))

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # without its own, dict() and ** would bypass __getitem__

    def pop(self, name: str, /, *default: Any) -> Any:
        return _readable(super().pop(name, *default))

    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]


def _filled(path: Path, values: Array, absent: Array, value: Any) -> Array:
    if values.dtype == object:
        filled = values.copy()
        filled[absent] = objects([value])
        return filled
    try:
        given = np.asarray(value)
        if given.dtype.kind not in "biuf":
            raise TypeError
        with np.errstate(all="ignore"):
            cast = given.astype(values.dtype)
        fits = np.isinf(cast) == np.isinf(given) if values.dtype.kind == "f" else cast == given
        filled = values.astype(values.dtype if np.all(fits) else np.result_type(values, given))
        filled[absent] = np.broadcast_to(given, values.shape[absent.ndim :])
    except (TypeError, ValueError):
        raise InvalidInput(
            f"Field {'.'.join(path)!r} is {values.dtype}, so its gaps take a number or an array of shape "
            f"{values.shape[absent.ndim :]}; got {brief(value)}."
        ) from None
    return filled


def with_gaps(columns: Mapping[str, Any] | Batch) -> Mapping[str, Any]:
    """A batch as columns in which absent values stay absent."""
    if not isinstance(columns, Batch):
        return columns
    return nest((path, _with_none(values, columns._absent(path))) for path, values in columns._in_order())


def _with_none(values: Array, absent: Array) -> Any:
    if not absent.any():
        return values
    if absent.ndim > 1:
        return [_with_none(steps, gaps) for steps, gaps in zip(values, absent, strict=True)]
    return [None if gap else value for value, gap in zip(values, absent, strict=True)]
