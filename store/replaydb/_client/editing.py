"""What Buffer and Episodes have in common: rows that can be updated and deleted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from replaydb._client.batch import Batch, with_gaps
from replaydb._client.collection import Collection
from replaydb._client.params import Params
from replaydb._core import arguments
from replaydb._core.arrays import Array
from replaydb._core.errors import AccessDenied, InvalidInput, InvalidType
from replaydb._core.rows import packing
from replaydb._core.rows.fields import Path, Spec
from replaydb._core.rows.packing import Values
from replaydb._core.settings import check_updatable
from replaydb._core.state_codec import Fields, encoded_state
from replaydb._kernel import protocol as p

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Editable(Collection):
    """A collection whose rows can change."""

    def update(self, ids: ArrayLike, columns: Mapping[str, Any] | Batch, *, state: Fields = None) -> int:
        """Give some fields of these rows new values, and return how many of the ids were still held.

        The rows keep their ids, order, priorities and other fields. Other processes see the change at once,
        and it commits within a second. In an episode set, the reward, the action and extra fields can change.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"x": [1, 2]})
        >>> steps.update(ids, {"reward": [0.5, 1.5]})
        2

        Args:
            ids: One id, or an array of any shape, such as `batch.step_ids`. Those that are not held are skipped,
                and a repeated one keeps its last values.
            columns: For each field, values that start with the shape of `ids`, or one number or text for all.
                None makes a value absent. A field may be new.
            state: Entries of `db.state` to set in the same commit, which the call then waits for.

        Raises:
            InvalidInput: If a value does not fit its field or the budget. No row is changed.
        """
        self._check_writable()
        flat, shape = _flat_ids(ids)
        encoder = self._encoder.current()
        given = encoder.chosen(packing.values_of("columns", with_gaps(columns), encoder.json_paths, keep_absent=True))
        if not given:
            raise InvalidInput(f"columns has no field that {self.name!r} keeps, so there is nothing to update.")
        for path in [path for path, column in given.items() if column is None]:  # it may be a dict of fields
            given |= {spec.path: None for spec in encoder.packer.layout.specs if spec.path[: len(path)] == path}
        check_updatable(encoder.description.kind, encoder.settings, given)
        values, count = packing.columns_of({path: flat_column(path, column, shape) for path, column in given.items()})
        if not count:
            if state:
                self._connection.call(p.SetState(p.USER_STATE, encoded_state(state)))
            return 0
        rows = encoder.columns(values, count, self._learn_columns, patch=True)
        rows.ids = flat
        return self._connection.call(p.WithState.around(p.Update(self.name, rows.pack()), state))

    def _learn_columns(self, columns: Values) -> Iterable[Spec]:
        return packing.learn_columns(columns)

    def delete(
        self, ids: ArrayLike | None = None, *, where: str | None = None, params: Params = None, state: Fields = None
    ) -> int:
        """Remove rows for good, and return how many. Once it returns, no read by any process gives them.

        Rows that belong together go together: all the steps of an episode with its record in `meta.episodes`,
        or all the rows of a group.

        >>> steps = db.buffer("steps")
        >>> ids = steps.extend({"version": [1, 2, 3]})
        >>> steps.delete(where="version < ?", params=[3])
        2

        Args:
            ids: Rows' ids, or in an episode set those of steps or episodes. Those that are not held are skipped.
            where, params: Instead of `ids`, a SQL condition. It is evaluated once, before anything is removed.
            state: Entries of `db.state` to set in the same commit.

        Raises:
            InvalidInput: Unless exactly one of `ids` and `where` is given.
        """
        self._check_writable()
        if (ids is None) == (where is None) or (where is None and params is not None):
            raise InvalidInput("delete takes either ids or where= with its params. To remove every row, use clear().")
        if isinstance(ids, str):
            raise InvalidType(f"delete takes an array of ids, or a condition as where=; got {ids!r:.80}.")
        doomed = self.ids(where, params) if ids is None else _flat_ids(ids)[0]
        return self._connection.call(p.WithState.around(p.Delete(self.name, doomed.tobytes()), state))

    def _count_doomed(self, ids: ArrayLike) -> int:
        return self._connection.call(p.CountDoomed(self.name, arguments.id_array(ids).tobytes()))

    def _check_writable(self) -> None:
        if self._connection.address.readonly:
            raise AccessDenied(p.READ_ONLY)


def _flat_ids(ids: Any) -> tuple[Array, tuple[int, ...]]:
    shaped = arguments.id_array(ids, any_shape=True)
    return shaped.reshape(-1), shaped.shape


def flat_column(path: Path, column: Any, shape: tuple[int, ...]) -> Any:
    """One value for each id, in a row."""
    count = int(np.prod(shape))
    if hasattr(column, "__array__"):
        column = packing.as_array(path, column)
    if not shape:
        return [column]
    if column is None or isinstance(column, str | bytes | int | float):
        return [column] * count
    if isinstance(column, np.ndarray):
        if not column.ndim:
            return np.broadcast_to(column, count)
        if column.shape[: len(shape)] != shape:
            raise _misshapen(path, shape, column.shape)
        return column.reshape(count, *column.shape[len(shape) :])
    values = [column]
    for depth, size in enumerate(shape):
        for inner in values:
            if not isinstance(inner, list | tuple | range | np.ndarray):
                raise _misshapen(path, shape, shape[:depth])
            if len(inner) != size:
                raise _misshapen(path, shape, (*shape[:depth], len(inner)))
        values = [value for inner in values for value in inner]
    return values


def _misshapen(path: Path, wanted: tuple[int, ...], found: tuple[int, ...]) -> InvalidInput:
    return InvalidInput(
        f"Column {'.'.join(map(str, path))!r} must have a value for each id, so its shape must start with {wanted}; "
        f"got {found}."
    )
