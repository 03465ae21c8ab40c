"""What an exported Parquet or npz file says about the collection that it came from."""

from typing import Any, Literal

import msgspec

from replaydb._core.rows.fields import NUMERIC, Spec
from replaydb._files.chunk import FieldPath


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, tag="replaydb"):
    kind: str
    score: str | None = None
    goal: Literal["max", "min"] = "max"
    reference: float | None = None
    compressed: tuple[FieldPath, ...] = ()
    json: tuple[FieldPath, ...] = ()  # columns of text that are JSON fields
    frame_stack: int = 1
    stack_axis: int = 0
    objectives: tuple[tuple[str, str], ...] | None = None
    bfloat16: tuple[FieldPath, ...] = ()  # columns of float32 that are such fields
    groups: str | None = None  # the column that tells groups of any size apart
    group_by: str | None = None
    group_size: int | None = None

    def encoded(self) -> bytes:
        return msgspec.json.encode(self)


def decode_origin(text: bytes) -> Origin | None:
    try:
        return msgspec.json.decode(text, type=Origin)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def column_note(column: Spec) -> dict[str, Any]:
    """A column as an exported file describes it. These three keys are part of the files' format."""
    return {"path": column.path, "dtype": column.dtype, "shape": column.shape}


def noted_column(note: dict[str, Any]) -> Spec:
    """The column that a file describes. Raises msgspec.ValidationError if there can be no such column."""
    column = msgspec.convert([note.get("path"), note.get("dtype"), note.get("shape", ())], Spec)
    known = column.dtype in NUMERIC or (column.dtype in ("text", "bytes") and not column.shape)
    if not known or not column.path or None in column.shape[1:] or min(column.fixed_shape, default=0) < 0:
        raise msgspec.ValidationError(f"column {column.name!r} cannot be {column.describe()}")
    return column
