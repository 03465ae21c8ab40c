"""What an exported Parquet or npz file says about the collection that it came from."""

from typing import Literal

import msgspec

from replaydb._files.chunk import FieldPath


class Origin(msgspec.Struct, frozen=True, omit_defaults=True, tag="replaydb"):
    kind: str
    score: str | None = None
    goal: Literal["max", "min"] = "max"
    reference: float | None = None
    compressed: tuple[FieldPath, ...] = ()

    def encoded(self) -> bytes:
        return msgspec.json.encode(self)


def decode_origin(text: bytes) -> Origin | None:
    try:
        return msgspec.json.decode(text, type=Origin)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
