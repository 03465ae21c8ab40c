"""Reads npz archives a run of rows at a time. Nothing is ever unpickled."""

import io
import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import numpy as np
from numpy.lib import format as npy

from replaydb._core.arrays import Array, objects
from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import NUMERIC, Spec
from replaydb._files.arrays import ArrayTable, Reader, StoredArray, run_lengths
from replaydb._files.arrow import unflatten
from replaydb._files.chunk import Chunk, FieldPath, listed, spans
from replaydb._files.limits import (
    CHUNK_BYTES,
    MAX_COLUMNS,
    MAX_DEPTH,
    MAX_ROW_BYTES,
    ROW_TOO_LARGE,
    TOO_DEEP,
    TOO_MANY_COLUMNS,
)
from replaydb._files.npz.writer import MemberNote
from replaydb._files.origin import decode_origin, noted_column
from replaydb._files.source import Source

_MAX_HEADER_BYTES = 2**18  # room for a structured dtype with the most columns allowed


@dataclass(frozen=True, slots=True)
class _Member:
    info: zipfile.ZipInfo
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    data_start: int

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])


class _Stored(StoredArray):
    """One array of the archive, with its companions and the columns that it gives."""

    def __init__(
        self, archive: zipfile.ZipFile, values: _Member, columns: dict[FieldPath, Spec],
        lengths: _Member | None = None, present: _Member | None = None,
    ) -> None:  # fmt: skip
        """`columns` go by their paths inside a structured dtype."""
        self._archive, self._inner = archive, columns
        self.values, self.lengths, self.present = values, lengths, present
        self.columns, self.row_bytes = list(columns.values()), values.row_bytes
        self.rows = next(iter((lengths or values).shape), None)

    def open(self, resources: ExitStack) -> Reader:
        values = _Cursor(self._archive, self.values, resources)
        lengths, present = (_Cursor(self._archive, m, resources) if m else None for m in (self.lengths, self.present))

        def read(rows: int) -> Chunk:
            flags, sizes = (cursor.read(rows) if cursor else None for cursor in (present, lengths))
            chunk, block = Chunk({}), values.read(rows if sizes is None else int(sizes.sum()))
            for inner, column in self._inner.items():
                part = block
                for name in inner:
                    part = part[name]
                part = _native(column, part)
                chunk.put(column.path, part if sizes is None else unflatten(column, part, sizes), flags)
            return chunk

        return read


class _Cursor:
    """Reads one member from its first row on."""

    def __init__(self, archive: zipfile.ZipFile, member: _Member, resources: ExitStack) -> None:
        self._member = member
        self._row = 0
        self._stream: IO[bytes] = resources.enter_context(archive.open(member.info))
        self._stream.read(member.data_start)
        if member.fortran_order:  # a row is scattered, and seeking in a zip member is slow
            copy = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(self._stream, copy)
            self._stream = copy

    def read(self, rows: int) -> Array:
        member = self._member
        data = bytearray()
        if member.fortran_order:
            for lane in range(math.prod(member.shape[1:])):
                self._stream.seek((lane * member.shape[0] + self._row) * member.dtype.itemsize)
                data += self._stream.read(rows * member.dtype.itemsize)
        else:
            data += self._stream.read(rows * member.row_bytes)
        if len(data) < rows * member.row_bytes:
            raise EOFError(f"{member.info.filename} ends early")
        self._row += rows
        order: Any = "F" if member.fortran_order else "C"
        return np.ndarray((rows, *member.shape[1:]), member.dtype, data, order=order)


class NpzSource(Source):
    format = "npz"
    _damage = (
        *(zipfile.BadZipFile, zlib.error, struct.error, tokenize.TokenError),
        *(EOFError, OSError, RuntimeError, SyntaxError, ValueError),
    )

    def _survey(self) -> None:
        self._archive = self._resources.enter_context(zipfile.ZipFile(self.path))
        self.origin = decode_origin(self._archive.comment)
        infos = [info for info in self._archive.infolist() if info.filename.endswith(".npy")]
        if len(infos) > 3 * MAX_COLUMNS:
            raise InvalidInput(f"the file {TOO_MANY_COLUMNS}")
        if not infos and self._archive.infolist():
            raise InvalidInput(f"this zip archive has no numpy arrays, only {listed(self._archive.namelist(), 5)}")
        members = {info.filename.removesuffix(".npy"): self._member(info) for info in infos}
        notes = {name: note for name, member in members.items() if (note := _note(member))}
        companions = {name for note in notes.values() for name in (note.lengths, note.present)}
        found: dict[str, _Stored] = {}
        for name, member in members.items():
            if name in companions or self._skips(name):
                continue
            archive = self._archive
            found[name] = (
                _as_noted(archive, member, notes[name], members) if name in notes else self._as_found(name, member)
            )
            if member.row_bytes > MAX_ROW_BYTES:
                raise InvalidInput(f"each row of {name!r} {ROW_TOO_LARGE}")
        self._stored, self._table = list(found.values()), ArrayTable(found)
        self.rows, self.columns = self._table.rows, self._table.columns
        self.next_may_hide_ends = self._table.may_hide_ends
        self.notes += self._table.notes()

    def _member(self, info: zipfile.ZipInfo) -> _Member:
        with self._archive.open(info) as stream:
            shape, fortran_order, dtype = _read_header(stream)
            member = _Member(info, dtype, shape, fortran_order, stream.tell())
        claimed = member.data_start + dtype.itemsize * math.prod(shape)
        if not dtype.hasobject and (claimed != info.file_size or min(shape, default=0) < 0):
            raise ValueError(f"{info.filename} does not hold the {shape} values that its header says")
        return member

    def _as_found(self, name: str, member: _Member) -> _Stored:
        fields = dict(_fields(member.dtype, member.shape[1:], name, ()))
        stored = _Stored(self._archive, member, {inner: column for inner, column in fields.items() if column})
        if member.dtype.hasobject:
            stored.flaw = "it holds pickled objects, which are never loaded, and not numbers or strings"
        elif not member.row_bytes:
            stored.flaw = "its rows are empty"
        elif None in fields.values():
            stored.flaw = f"no field can hold {member.dtype} of shape {member.shape[1:]}"
        return stored

    def _read(self) -> Iterator[Chunk]:
        return self._table.chunks(self._run_lengths())

    def _run_lengths(self) -> Iterator[int]:
        """Of runs of rows that fit in a chunk, by the lengths of their values."""
        with ExitStack() as resources:
            varying = {s: _Cursor(self._archive, s.lengths, resources) for s in self._stored if s.lengths}
            stored_bytes = sum(s.row_bytes for s in self._stored if not s.lengths)
            step = max(1, min(self._rows_per_chunk(), CHUNK_BYTES // max(1, stored_bytes)))
            for count in run_lengths(self.rows, step):
                sizes = np.full(count, self._least_row_bytes(), np.int64)
                for stored, cursor in varying.items():
                    lengths = cursor.read(count)
                    if lengths.min() < 0 or int(lengths.max()) * stored.row_bytes > MAX_ROW_BYTES:
                        raise InvalidInput(f"a value of {stored.values.info.filename} {ROW_TOO_LARGE}")
                    sizes += lengths * stored.row_bytes
                yield from (span.stop - span.start for span in spans(sizes, CHUNK_BYTES))


def _read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy.read_magic(stream)[0]
    size = int.from_bytes(stream.read(2 if version == 1 else 4), "little")
    if size > _MAX_HEADER_BYTES:
        raise ValueError(f"an array's header is longer than the limit of {_MAX_HEADER_BYTES:,} bytes")
    # Version 3 is version 2 in UTF-8, and numpy has no public reader for it. Escapes carry its names through.
    header = stream.read(size).decode("utf-8" if version >= 3 else "latin-1").encode("ascii", "backslashreplace")
    return npy.read_array_header_2_0(io.BytesIO(len(header).to_bytes(4, "little") + header), len(header))


def _note(member: _Member) -> MemberNote | None:
    try:
        note = msgspec.json.decode(member.info.comment, type=MemberNote)
        noted_column(note.column)
    except msgspec.DecodeError:
        return None
    return note


def _as_noted(archive: zipfile.ZipFile, member: _Member, note: MemberNote, members: dict[str, _Member]) -> _Stored:
    column = noted_column(note.column)
    lengths, present = (members.get(name) if name else None for name in (note.lengths, note.present))
    stored = _Stored(archive, member, {(): column}, lengths, present)
    if column.dtype == "text" and not note.lengths:
        sound = member.dtype.kind == "U"
    else:
        element = "uint8" if column.dtype in ("text", "bytes") else column.dtype
        sound = member.dtype.name == element and column.holds_objects == bool(note.lengths)
    sound = sound and bool(member.shape) and member.shape[1:] == column.fixed_shape
    for name, companion, dtype in (note.lengths, lengths, "int64"), (note.present, present, "bool"):
        if name and sound:
            sound = companion is not None and companion.dtype.name == dtype and len(companion.shape) == 1
            sound = sound and companion is not None and companion.shape[0] == stored.rows
    if not sound:
        raise ValueError(f"the arrays of column {column.name!r} are missing or do not match")
    return stored


def _fields(
    dtype: np.dtype[Any], shape: tuple[int, ...], name: str, inner: FieldPath
) -> Iterator[tuple[FieldPath, Spec | None]]:
    path, shape, dtype = (name, *inner), shape + dtype.shape, dtype.base
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"array {name!r} {TOO_DEEP}")
    if dtype.names:
        for field in dtype.names:
            yield from _fields(dtype[field], shape, name, (*inner, field))
    elif dtype.name in NUMERIC:
        yield inner, Spec(path, dtype.name, shape)
    elif dtype.kind in "USMm" and not shape:
        yield inner, Spec(path, "bytes" if dtype.kind == "S" else "text")
    else:
        yield inner, None


def _native(column: Spec, values: Array) -> Array:
    if values.dtype.kind in "USMm":
        return objects((values if column.dtype == "bytes" else values.astype(str)).tolist())
    return np.ascontiguousarray(values, values.dtype.name)
