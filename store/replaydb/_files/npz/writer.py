"""Writes npz archives that `numpy.load` opens without pickle.

A column is one array under its path joined with "/". Bytes, ragged arrays, and text that numpy's
fixed-width strings cannot hold are laid end to end, beside `NAME.lengths`. A column with absent values
has `NAME.present`. The exact path and type go in the member's zip comment, which numpy does not show.
"""

import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.lib import format as npy

from replaydb._core.arrays import Array
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.arrow import flatten, unflatten
from replaydb._files.chunk import Chunk, distinct
from replaydb._files.limits import CHUNK_BYTES
from replaydb._files.origin import column_note
from replaydb._files.spool import TemporaryChunks

_PIECE_BYTES = CHUNK_BYTES // 4
_LONGEST_COMMENT = 2**16 - 1


class MemberNote(msgspec.Struct, omit_defaults=True):
    """What a member's comment says about it, and the names of its companions."""

    column: dict[str, Any]
    lengths: str | None = None
    present: str | None = None


class _SpooledColumn:
    def __init__(self, column: Spec, spool: TemporaryChunks) -> None:
        self.column = column
        self._spool = spool
        self._rows = self._items = self._widest = 0
        self._has_absent = self._ends_in_nul = False

    def add(self, chunk: Chunk) -> None:
        values, present = chunk.columns[self.column.path], chunk.has(self.column.path)
        if self.column.dtype == "text":
            self._widest = max(self._widest, max(map(len, values[present]), default=0))
            self._ends_in_nul |= any(text.endswith("\0") for text in values[present])
        if self.column.holds_objects:
            values, lengths = flatten(self.column, values, present)
            self._append("lengths", lengths)
        elif not present.all():  # for a reader who overlooks NAME.present
            values = values.copy()
            values[~present] = np.nan if values.dtype.kind == "f" else 0
        self._append("values", values)
        self._append("present", present)
        self._rows += len(present)
        self._items += len(values)
        self._has_absent |= not present.all()

    def _append(self, part: str, values: Array) -> None:
        self._spool.append((self.column.path, part), np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)

    def _pieces(self, part: str) -> Iterator[bytes]:
        return self._spool.pieces((self.column.path, part))

    def write(self, archive: zipfile.ZipFile, name: str, taken: set[str]) -> None:
        column, note = self.column, MemberNote(column_note(self.column))
        # numpy drops trailing NULs, and pads every value to the longest.
        padded_bytes = 4 * self._widest * self._rows
        modest = padded_bytes <= max(CHUNK_BYTES, 32 * (self._items + self._rows)) and self._widest < 2**20
        as_strings = column.dtype == "text" and modest and not self._ends_in_nul
        if column.holds_objects and not as_strings:
            (note.lengths,) = distinct([f"{name}.lengths"], taken)
            _write_member(archive, note.lengths, np.int64, (self._rows,), self._pieces("lengths"))
        if self._has_absent:
            (note.present,) = distinct([f"{name}.present"], taken)
            _write_member(archive, note.present, bool, (self._rows,), self._pieces("present"))
        taken.update(filter(None, [note.lengths, note.present]))
        comment = msgspec.json.encode(note)
        if len(comment) > _LONGEST_COMMENT:
            raise InvalidInput(f"the name of column {column.name[:40]!r}... is too long for an npz file")
        if as_strings:
            dtype = np.dtype(f"U{max(1, self._widest)}")
            _write_member(archive, name, dtype, (self._rows,), self._padded(dtype), comment)
        else:
            element = "uint8" if column.dtype in ("text", "bytes") else column.dtype
            shape = (self._items, *column.fixed_shape)
            _write_member(archive, name, element, shape, self._pieces("values"), comment)

    def _padded(self, dtype: np.dtype[Any]) -> Iterator[bytes]:
        step = max(1, _PIECE_BYTES // dtype.itemsize)
        for data, lengths in zip(self._pieces("values"), self._pieces("lengths"), strict=True):
            texts = unflatten(self.column, np.frombuffer(data, np.uint8), np.frombuffer(lengths, np.int64))
            for start in range(0, len(texts), step):
                yield texts[start : start + step].astype(dtype).tobytes()


def _write_member(
    archive: zipfile.ZipFile,
    name: str,
    dtype: Any,
    shape: tuple[int, ...],
    pieces: Iterable[bytes],
    comment: bytes = b"",
) -> None:
    info = zipfile.ZipInfo(f"{name}.npy")
    info.comment = comment
    with archive.open(info, "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
        for piece in pieces:
            member.write(piece)


def _member_name(column: Spec) -> str:
    """A name that zip can hold, and that stays inside the folder where the archive is unpacked."""
    name = re.sub(r"[\0\\]", "_", "/".join(column.path))
    name = "/".join(part if part.strip(".") else "_" for part in name.split("/"))
    return name.removesuffix(".npy") + "_npy" if name.endswith(".npy") else name  # numpy would confuse it


def write_npz(file: BinaryIO, columns: Sequence[Spec], chunks: Iterable[Chunk], folder: Path, origin: bytes) -> None:
    """Spools in `folder`, beside the result: the system's temporary folder may be in memory."""
    with closing(TemporaryChunks(folder)) as spool:
        spooled = [_SpooledColumn(column, spool) for column in columns]
        for chunk in chunks:
            for part in chunk.split(_PIECE_BYTES):
                for column in spooled:
                    column.add(part)
        names = distinct(map(_member_name, columns))
        taken = set(names)
        with zipfile.ZipFile(file, "w") as archive:
            archive.comment = origin if len(origin) <= _LONGEST_COMMENT else b""
            for column, name in zip(spooled, names, strict=True):
                column.write(archive, name, taken)
