"""Ordering live rows with SQL.

The query runs over the index, which Arrow lends to DuckDB without a copy. So it sees uncommitted rows and
recency, and never waits for a commit or a checkpoint.
"""

from functools import cached_property
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from replaydb._core.arrays import NO_POSITIONS, Array

_SAMPLE = 4096


class SqlOrder:
    @cached_property
    def duck(self) -> duckdb.DuckDBPyConnection:
        return duckdb.connect(":memory:", config={"threads": 1, "async_threads": 0, "temp_directory": ""})

    def first(self, keys: Array, eligible: Array, count: int, *, later_first: bool = False) -> Array:
        """The positions of the `count` eligible rows with the lowest keys, in order."""
        if not count or not eligible.any():
            return NO_POSITIONS
        columns = {"key": keys, "eligible": eligible.view(np.uint8), "position": np.arange(len(keys), dtype=np.int32)}
        live = self.duck.from_arrow(pa.table({name: _lend(column) for name, column in columns.items()}))
        order = f"ORDER BY key, position {'DESC' if later_first else 'ASC'} LIMIT {count}"
        for bound in _bounds(keys, eligible, count):
            query = f"SELECT position FROM live WHERE eligible = 1 {bound} {order}"
            found: Any = live.query("live", query)
            positions: Array = np.asarray(found.fetchnumpy()["position"], np.int64)
            if len(positions) == count:
                break
        return positions


def _lend(values: Array) -> object:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def _bounds(keys: Array, eligible: Array, count: int) -> list[str]:
    """Conditions to try in turn. A guess at the last key that is needed spares DuckDB most of the sort."""
    stride = len(keys) // _SAMPLE | 1
    sample = np.sort(keys[::stride][eligible[::stride]])
    place = 5 * count // (4 * stride) + 16
    return [f"AND key <= {sample[place]}", ""] if stride > 1 and place < len(sample) else [""]
