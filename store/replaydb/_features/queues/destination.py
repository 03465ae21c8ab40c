"""The options `into=` and `fields=`, checked and packed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from replaydb._client.collection import Collection
from replaydb._client.editing import flat_column
from replaydb._core.arguments import brief
from replaydb._core.arrays import Array
from replaydb._core.errors import AccessDenied, InvalidInput, InvalidType
from replaydb._core.rows import packing
from replaydb._core.rows.cells import Outgrown
from replaydb._core.rows.fields import Path, checked_path, merge
from replaydb._core.rows.layout import Layout
from replaydb._features.queues import messages as m
from replaydb._kernel.protocol import READ_ONLY


def destination(
    source: Collection, into: Any, fields: Mapping[str, Any] | None, ids: Array | None, option: str = "into"
) -> m.Destination | None:
    """`ids`, of any shape, are the rows that `fields` may give a value each. No field is made here."""
    if into is None:
        if fields is not None:
            raise InvalidInput(f"fields= is for rows that move to another buffer, so it needs {option}= to be one.")
        return None
    if not isinstance(into, Collection) or into._encoder.current().description.kind != "buffer":
        raise InvalidType(f"{option}= must be a buffer, such as db.buffer('archive'); got {brief(into)}.")
    if into._connection.address.location != source._connection.address.location:
        raise InvalidInput(f"{option}= must be a buffer of the same store, since no commit spans two; got {into!r}.")
    if into._connection.address.readonly:
        raise AccessDenied(READ_ONLY)
    if fields is None:
        return m.Destination(into.name)
    given = _given(source, into, fields)
    if not given.keys() <= into._encoder.packer.layout.number.keys():
        into._encoder.refresh()  # its fields may have come with the last move
        source._encoder.refresh()
        given = _given(source, into, fields)
    several = [path for path, value in given.items() if not _is_one_value(value)]
    if several and ids is None:
        raise InvalidInput(f"Field {'.'.join(several[0])!r} takes one number or text here, which every row gets.")
    ids = ids if several and ids is not None else np.zeros(1, np.int64)
    flat = {
        path: [value] * ids.size if isinstance(value, Mapping) else flat_column(path, value, ids.shape)
        for path, value in given.items()
        if value is not None
    }
    columns, _ = packing.columns_of(flat)
    known = {
        spec.path: replace(spec, late=None)
        for buffer in (source, into)
        for spec in buffer._encoder.packer.layout.specs
        if spec.path in columns
    }
    try:
        rows = packing.Packer.of(Layout.of(tuple(known.values()))).pack_columns(columns, ids.size)
    except Outgrown:
        unknown = {path: values for path, values in columns.items() if path not in known or known[path].widens}
        layout = Layout.of(merge(tuple(known.values()), packing.learn_columns(unknown)))
        rows = packing.Packer.of(layout).pack_columns(columns, ids.size)
    rows.ids = ids.reshape(-1)
    return m.Destination(into.name, rows.pack() if rows.layout.specs else None, not several, list(given))


def _given(source: Collection, into: Collection, fields: Mapping[str, Any]) -> dict[Path, Any]:
    json_paths = source._encoder.json_paths | into._encoder.json_paths
    values = packing.values_of("fields", fields, json_paths, keep_absent=True)
    return {checked_path(path): value for path, value in values.items()}


def _is_one_value(value: Any) -> bool:
    return not isinstance(value, list | tuple | range) and not getattr(value, "ndim", 0)
