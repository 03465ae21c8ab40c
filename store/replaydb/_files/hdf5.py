"""Reads an HDF5 file of arrays that share a first dimension, such as D4RL's, a run of rows at a time."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from replaydb._core.arrays import Array, objects
from replaydb._core.extras import needs_extra
from replaydb._core.rows.fields import NUMERIC, Spec
from replaydb._errors import InvalidInput
from replaydb._files.chunk import Chunk, listed
from replaydb._files.source import Source

with needs_extra("hdf5", "h5py", user="Reading an HDF5 file"):
    import h5py

_D4RL_ARRAYS = {"observations", "actions", "rewards", "terminals"}


class Hdf5Source(Source):
    """Groups become nested columns. Links are not followed, and nothing is read from another file."""

    format = "hdf5"
    _damage = (OSError, KeyError, RuntimeError, TypeError, ValueError)

    def _survey(self) -> None:
        file = self._resources.enter_context(h5py.File(self.path, "r"))
        if "episode_0/rewards" in file:
            raise InvalidInput(f"it is part of a Minari dataset; import the folder {self.path.parent} instead")
        arrays: dict[str, Any] = {}
        file.visititems(lambda name, item: arrays.update({name: item}) if isinstance(item, h5py.Dataset) else None)
        self.holds_episodes = {name.partition("/")[0] for name in arrays} >= _D4RL_ARRAYS
        left_out: dict[str, list[str]] = {}
        for name, array in list(arrays.items()):
            if reason := self._flaw(name, array):
                left_out.setdefault(reason, []).append(name)
                del arrays[name]
        lengths = Counter(map(len, arrays.values()))
        self.rows = max(lengths, key=lambda rows: (lengths[rows], rows), default=0)
        if self.holds_episodes and "rewards" in arrays:
            self.rows = len(arrays["rewards"])
        self._arrays = {_column(name, array): array for name, array in arrays.items() if len(array) == self.rows}
        self.columns = list(self._arrays)
        if others := [name for name, array in arrays.items() if len(array) != self.rows]:
            left_out[f"the length is not {self.rows:,}"] = others
        self.notes += [f"left out {listed(names, 5)}: {reason}" for reason, names in left_out.items()]

    def _flaw(self, name: str, array: Any) -> str | None:
        if self.holds_episodes and name.startswith("metadata/"):
            return "D4RL's metadata describes the policy, not the steps"
        if not array.shape:
            return "a single value, not one for each row"
        if array.external or array.is_virtual:
            return "the data is in another file"
        is_text = h5py.check_string_dtype(array.dtype) and array.ndim == 1
        if not is_text and (array.dtype.name not in NUMERIC or 0 in array.shape[1:]):
            return "no field can hold that type"
        return None

    def _read(self) -> Iterator[Chunk]:
        step = self._rows_per_chunk()
        for start in range(0, self.rows, step):
            rows = slice(start, start + step)
            yield Chunk({column.path: _values(column, array, rows) for column, array in self._arrays.items()})


def _column(name: str, array: Any) -> Spec:
    dtype = array.dtype.name if array.dtype.name in NUMERIC else "text"
    return Spec(tuple(name.split("/")), dtype, array.shape[1:])


def _values(column: Spec, array: Any, rows: slice) -> Array:
    if column.numeric:
        return np.ascontiguousarray(array[rows], column.dtype)
    return objects(array.asstr("utf-8", "backslashreplace")[rows].tolist())
