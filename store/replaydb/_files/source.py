"""What every reader offers."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Self

from replaydb._core.arrays import Array
from replaydb._core.errors import AccessDenied, Error, FileMissing, InvalidInput, StorageFailed
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk, FieldPath, least_bytes, loose
from replaydb._files.limits import CHUNK_BYTES, MAX_COLUMNS, MAX_ROW_BYTES, ROW_TOO_LARGE, TOO_MANY_COLUMNS
from replaydb._files.origin import Origin


@dataclass(frozen=True, slots=True)
class Reading:
    """What the user has said of how to read a file. The rest is worked out from it."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    keep_totals: bool = False
    dates: str | None = None
    sheet: str | None = None
    text: str | None = None
    skip: str | None = None


class Patterns:
    """An option's names or globs, with commas between them. One that names a group covers its members."""

    def __init__(self, option: str, given: str | None) -> None:
        self._option, self._given = option, given
        self._parts = list(filter(None, map(str.strip, (given or "").split(","))))
        self._unused = set(self._parts)

    def __call__(self, name: str) -> bool:
        if name == self._given:
            self._unused.clear()
            return True
        found = {part for part in self._parts if _covers(loose(part), loose(name))}
        self._unused -= found
        return bool(found)

    def check_used(self) -> None:
        if self._unused:
            raise InvalidInput(f"nothing in it matches {min(self._unused)!r}, which {self._option} names")


def _covers(pattern: str, name: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}[./]*")


class Source(ABC):
    """A file whose columns and length are known. Its rows can be read any number of times."""

    format: str
    untyped = False  # its cells are text, from which their types are worked out
    holds_episodes = False  # by its very layout, so that it fills an episode set unless the user says otherwise
    episode_column: FieldPath | None = None  # it names each row's episode, if the layout itself keeps them apart
    next_may_hide_ends = False  # the next observations are only those of the rows below
    # What the format's library raises on a damaged file.
    _damage: tuple[type[Exception], ...] = ()

    def __init__(self, path: Path, reading: Reading | None = None) -> None:
        self.path, self.reading = path, reading or Reading()
        self._skips = Patterns("--skip", self.reading.skip)
        self.columns: list[Spec] = []
        self.rows = 0
        self.notes: list[str] = []
        self.origin: Origin | None = None
        self.about: bytes | None = None  # what an export to the same format needs beyond the rows
        # Text columns whose values are JSON, because no typed column could hold them.
        self.json_paths: set[FieldPath] = set()
        # For a column that is not plain numbers, the place and value that first showed it.
        self.non_numbers: dict[FieldPath, str] = {}
        # For a column of numbers that may be something else, why. The caller refuses it unless it knows better.
        self.doubts: dict[FieldPath, str] = {}
        # The caller adds the columns for which it wants `Chunk.written`.
        self.wanted_as_written: set[FieldPath] = set()
        self.kept_as_text: set[FieldPath] = set()  # at the user's word
        self._conversions: dict[FieldPath, Callable[[Chunk], tuple[Array, Array]]] = {}
        self._resources = ExitStack()
        self._version = self._current_version()
        with ExitStack() as on_failure, self._reading():
            on_failure.callback(self.close)
            self._survey()
            self._surveyed = self.columns  # as `_read` gives them, before any conversion
            self.columns = [column for column in self.columns if not self._skips(column.name)]
            self._skips.check_used()
            if len(self.columns) > MAX_COLUMNS:
                raise InvalidInput(f"the file {TOO_MANY_COLUMNS}")
            if self._least_row_bytes() > MAX_ROW_BYTES:
                raise InvalidInput(f"each row {ROW_TOO_LARGE}")
            on_failure.pop_all()

    @abstractmethod
    def _survey(self) -> None:
        """Fill in the columns, the row count and the notes."""

    @abstractmethod
    def _read(self) -> Iterator[Chunk]: ...

    def chunks(self) -> Iterator[Chunk]:
        with self._reading():
            for chunk in self._read():
                self._check_unchanged()
                for path, conversion in self._conversions.items():
                    chunk.put(path, *conversion(chunk))
                yield from chunk.split()

    def convert(self, column: Spec, dtype: str, conversion: Callable[[Chunk], tuple[Array, Array]]) -> Spec:
        """From now on, give the column in another type. `conversion` returns a chunk's values and presence flags."""
        converted = Spec(column.path, dtype)
        self._conversions[column.path] = conversion
        self.columns = [converted if other == column else other for other in self.columns]
        self.notes = [note for note in self.notes if not note.startswith(f"column {column.name!r} is ")]
        self.notes.append(f"column {column.name!r} holds text, which is read as {dtype}")
        return converted

    @property
    def label(self) -> str:
        """What messages call it."""
        return self.path.name

    def locate(self, row: int) -> str:
        """Where a user finds the row of that index."""
        return f"row {row + 1}"

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of the file's bytes."""
        with self._reading(), self.path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _least_row_bytes(self) -> int:
        return least_bytes(self.columns)

    def _rows_per_chunk(self) -> int:
        return max(1, CHUNK_BYTES // max(8, self._least_row_bytes()))

    def _current_version(self) -> tuple[int, int]:
        with file_errors(self.path):
            status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise InvalidInput("the file changed while it was being read; import a copy of it")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Name the file in every error. If it has changed, that is the cause to report."""
        with file_errors(self.path):
            try:
                try:
                    yield
                except Exception:
                    self._check_unchanged()
                    raise
                self._check_unchanged()
            except InvalidInput as error:
                raise InvalidInput(f"{self.label}: {error}") from error.__cause__
            except Error:
                raise
            except self._damage as error:
                raise InvalidInput(
                    f"{self.label} is damaged, cut short or not in {self.format} format: {error}"
                ) from error


def is_database(path: Path) -> bool:
    """It raises OSError for a file that cannot be read, which may well be one."""
    if not os.path.isfile(path):
        return False
    if (path := path.resolve()).with_name(f".{path.name}.scratch").is_dir():
        return True  # it is open, and reading it would drop the lock of an engine in this process
    with path.open("rb") as file:
        head = file.read(20)
    return head[8:12] == b"DUCK" and b"\0" in head[12:]  # a CSV file may have that word there, but no NUL


def belongs_to_database(path: Path) -> bool:
    """Whether it is a database, or has the name of a log of one."""
    return is_database(path) or (path.suffix in (".wal", ".commits") and is_database(path.with_suffix("")))


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    """Turn the system's errors about reading a file into ours."""
    try:
        yield
    except Error:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FileMissing(f"there is no file {path}") from error
    except PermissionError as error:
        raise AccessDenied(f"there is no permission to read {path}") from error
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read: {error}") from error


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Turn the system's errors about writing a file into ours."""
    try:
        yield
    except Error:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise FileMissing(f"there is no folder {path.parent}") from error
    except PermissionError as error:
        raise AccessDenied(f"there is no permission to write {path}") from error
    except OSError as error:
        raise StorageFailed(f"{path} could not be written: {error}") from error
