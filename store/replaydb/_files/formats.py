"""Chooses the reader or writer for a file."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.arrow import flat_batch, flat_names, nested_batch
from replaydb._files.chunk import Chunk, FieldPath
from replaydb._files.csv.reader import CsvSource
from replaydb._files.formatting import csv_header, csv_lines, json_lines
from replaydb._files.json.reader import JsonSource
from replaydb._files.limits import TEXT_BATCH_BYTES
from replaydb._files.npz.reader import NpzSource
from replaydb._files.npz.writer import write_npz
from replaydb._files.origin import Origin
from replaydb._files.parquet import ParquetSource, write_parquet
from replaydb._files.source import Reading, Source, belongs_to_database, file_errors, is_database, write_errors

READ_FORMATS = ("csv", "tsv", "xlsx", "json", "jsonl", "parquet", "npz", "hdf5", "minari")
WRITE_FORMATS = ("parquet", "csv", "jsonl", "npz")
_ALIASES = {"ndjson": "jsonl", "jsonlines": "jsonl", "pq": "parquet", "tab": "tsv", "h5": "hdf5"}
_ALIASES |= dict.fromkeys(["xlsm", "xlsb", "xls", "ods"], "xlsx")
_TABLES = ("csv", "tsv", "xlsx")
# The formats that each option is for, unless it is for all.
_APPLIES_TO = {
    "separator": ("csv", "tsv"), "sheet": ("xlsx",),
    "decimal": _TABLES, "header_line": _TABLES, "dates": _TABLES, "text": _TABLES,
}  # fmt: skip
_UNREADABLE = {
    b"\x1f\x8b": "compressed with gzip; decompress it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; decompress it first",
    b"\xfd7zXZ": "compressed with xz; decompress it first",
    b"\x93NUMPY": "a single numpy array; save it with numpy.savez, which gives it a name",
    b"\x80\x04\x95": "a pickle, which is never loaded; save the data as Parquet or npz",
    b"\x80\x05\x95": "a pickle, which is never loaded; save the data as Parquet or npz",
    b"SQLite format": "an SQLite database; export the table as CSV",
}


def open_source(path: str | os.PathLike[str], *, format: str | None = None, **options: Any) -> Source:
    """Survey a whole file and return its reader. The options are those of `Reading`."""
    reading = Reading(**options)
    format = _checked_format(format, READ_FORMATS) if format else None
    if format == "minari" or (format is None and _is_minari_folder(Path(path))):
        from replaydb._files.minari.places import data_folder
        from replaydb._files.minari.reader import MinariSource

        if reading != Reading():
            raise InvalidInput("A Minari dataset is read as it is, so omit the options on how to read a file.")
        return MinariSource(data_folder(os.fspath(path)))
    path = Path(path)
    with file_errors(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidInput(f"{path} is not a regular file; it is read twice, so save the data to one first")
        if is_database(path):
            raise InvalidInput(f"{path.name} is a DuckDB database; export it to Parquet first")
        with path.open("rb") as file:
            head = file.read(256)
    for magic, advice in _UNREADABLE.items():
        if head.startswith(magic):
            raise InvalidInput(f"{path.name} is {advice}")
    format = format or _detect(path, head)
    for option, formats in _APPLIES_TO.items():
        if getattr(reading, option) is not None and format not in formats:
            flag = "--" + option.replace("_", "-")
            raise InvalidInput(f"{flag} is for {', '.join(formats)}, but {path.name} is read as {format}")
    if format in ("csv", "tsv"):
        return CsvSource(path, format, reading)
    if format in ("json", "jsonl"):
        return JsonSource(path, format, reading)
    if format == "xlsx":
        from replaydb._files.xlsx import WorkbookSource

        return WorkbookSource(path, format, reading)
    if format == "hdf5":
        from replaydb._files.hdf5 import Hdf5Source

        return Hdf5Source(path, reading)
    return ParquetSource(path, reading) if format == "parquet" else NpzSource(path, reading)


def _is_minari_folder(path: Path) -> bool:
    return os.path.isfile(path / "data" / "metadata.json") or os.path.isfile(path / "metadata.json")


def _format_name(text: str) -> str:
    name = text.lower().lstrip(".")
    return _ALIASES.get(name, name)


def _checked_format(text: str, known: Sequence[str]) -> str:
    if _format_name(text) not in known:
        raise InvalidInput(f"the format must be one of {', '.join(known)}, not {text!r}")
    return _format_name(text)


def _detect(path: Path, head: bytes) -> str:
    extension = _format_name(path.suffix)
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith(b"\x89HDF"):
        return "hdf5"
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        return "xlsx"
    if head.startswith(b"PK\x03\x04"):
        is_workbook = extension == "xlsx" or head[30:].startswith((b"[Content", b"docProps", b"_rels", b"xl/", b"mime"))
        return "xlsx" if is_workbook and b".npy" not in head else "npz"
    if head.startswith(b"version https://git-lfs"):
        raise InvalidInput(f"{path.name} is a Git LFS pointer, not the data; run `git lfs pull`")
    if extension in READ_FORMATS and extension not in ("minari", "xlsx"):
        return extension
    return "json" if head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith((b"{", b"[")) else "csv"


def write_chunks(
    path: str | os.PathLike[str],
    columns: Sequence[Spec],
    chunks: Iterable[Chunk],
    *,
    format: str | None = None,
    origin: Origin | None = None,
) -> int:
    """Write the rows and return their number. The file appears, or is replaced, only once it is complete."""
    path, columns = Path(path), list(columns)
    if format is None and _format_name(path.suffix) not in WRITE_FORMATS:
        extensions = ", ".join(f".{name}" for name in WRITE_FORMATS)
        raise InvalidInput(f"{path.name} does not end in one of {extensions}; rename it or pass --format")
    format = _checked_format(format or path.suffix, WRITE_FORMATS)
    if len({column.path for column in columns}) < len(columns):
        raise InvalidInput("two of the columns to write have the same path")
    rows = 0

    def counted() -> Iterator[Chunk]:
        nonlocal rows
        for chunk in chunks:
            _check_chunk(columns, chunk)
            rows += len(chunk)
            yield chunk

    target, about = Path(os.path.realpath(path)), origin.encoded() if origin else b""
    with _replacing(target) as file:
        if format == "parquet":
            write_parquet(file, columns, counted(), about)
        elif format == "npz":
            write_npz(file, columns, counted(), target.parent, about)
        else:
            _write_text(file, columns, counted(), format, origin.json if origin else ())
    return rows


def _write_text(
    file: BinaryIO, columns: Sequence[Spec], chunks: Iterable[Chunk], format: str, json_paths: Sequence[FieldPath]
) -> None:
    if format == "csv":
        file.write(f"{csv_header(flat_names(columns, '.'))}\n".encode())
    for chunk in chunks:
        for part in chunk.split(TEXT_BATCH_BYTES // 4):
            if format == "csv":
                lines = csv_lines(flat_batch(columns, part), exact=True)
            else:
                lines = json_lines(nested_batch(columns, part), json_paths)
            file.writelines(f"{line}\n".encode() for line in lines)


def _check_chunk(columns: Sequence[Spec], chunk: Chunk) -> None:
    """Writers copy raw bytes, so a mismatch would otherwise make a corrupt file."""
    for column in columns:
        values = chunk.columns.get(column.path)
        dtype, shape = (object, ()) if column.holds_objects else (column.dtype, column.shape)
        if values is None or values.dtype != np.dtype(dtype) or values.shape != (len(chunk), *shape):
            found = "nothing" if values is None else f"{values.dtype} of shape {values.shape}"
            raise InvalidInput(f"column {column.name!r} is {column.dtype} of shape {column.shape}, but got {found}")


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.partial")
    with write_errors(path):
        if path.exists() and not path.is_file():
            raise InvalidInput(f"{path} exists and is not a regular file; name a file to write")
        if belongs_to_database(path):
            raise InvalidInput(f"{path} is a DuckDB database or its log, which is never written over; name another")
        file = partial.open("xb")
        try:
            with file:
                if path.exists():
                    shutil.copymode(path, partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
