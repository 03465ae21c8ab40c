"""Exporting a study's view."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from replaydb._client.params import Params
from replaydb._core.rows.fields import Spec
from replaydb._core.sql_text import quote
from replaydb._features.studies.stored import StoredStudy
from replaydb._files.chunk import Chunk
from replaydb._files.formats import write_chunks
from replaydb._files.origin import Origin
from replaydb._store.transfer.imported import Progress

_DTYPES = {"BIGINT": "int64", "DOUBLE": "float64", "BOOLEAN": "bool"}  # the other columns are written as text
_UNRANKED = "SELECT 1 FROM ({}) WHERE value IS NOT NULL AND (state != 'COMPLETE' OR feasible IS NOT TRUE) LIMIT 1"
_BLANKS = {"int64": 0, "float64": 0.0, "bool": False, "text": ""}


def export_study(
    study: StoredStudy, path: str, where: str | None, params: Params, format: str | None, progress: Progress | None
) -> int:
    selected = ", ".join(f"{_exported(name, kind)} AS {quote(name)}" for name, kind in study.column_types().items())
    batches = study.query(f"SELECT {selected} FROM ({study.selected(where)}) ORDER BY number", params, None)
    dtypes = {pa.from_numpy_dtype(np.dtype(dtype)): dtype for dtype in _DTYPES.values()}
    columns = [Spec((field.name,), dtypes.get(field.type, "text")) for field in batches.schema]
    total = study.stats().rows

    def chunks() -> Iterator[Chunk]:
        done = 0
        for batch in batches:
            yield _chunk(columns, batch)
            done += len(batch)
            if progress:
                progress(done, max(done, total))

    # Imported again, the file becomes a buffer. That ranks every value, so it gets a score only if all of them count.
    is_ranked = (
        len(study.directions) == 1 and not study.query(_UNRANKED.format(study.selected(where)), params).read_all()
    )
    origin = Origin("buffer", "value" if is_ranked else None, study.directions[0])
    return write_chunks(path, columns, chunks(), format=format, origin=origin)


def _exported(name: str, sql_type: str) -> str:
    if sql_type == "TIMESTAMP":
        return f"strftime({quote(name)}, '%Y-%m-%dT%H:%M:%S.%fZ')"
    return quote(name) if sql_type in _DTYPES else f"{quote(name)}::VARCHAR"


def _chunk(columns: list[Spec], batch: Any) -> Chunk:
    chunk = Chunk({})
    for column, values in zip(columns, batch.columns, strict=True):
        filled = values.fill_null(_BLANKS[column.dtype]).to_numpy(zero_copy_only=False)
        chunk.put(column.path, filled, values.is_valid().to_numpy(zero_copy_only=False))
    return chunk
