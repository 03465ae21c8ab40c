"""Temporary storage for turning rows into columns, or columns into rows."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path


class TemporaryChunks:
    """Any number of byte streams in one nameless file, so that a wide table needs one descriptor."""

    def __init__(self, folder: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._extents: defaultdict[Hashable, list[tuple[int, int]]] = defaultdict(list)

    def append(self, stream: Hashable, piece: bytes | memoryview) -> None:
        start = self._file.seek(0, os.SEEK_END)
        self._extents[stream].append((start, self._file.write(piece)))

    def pieces(self, stream: Hashable) -> Iterator[bytes]:
        for start, size in self._extents[stream]:
            self._file.seek(start)
            yield self._file.read(size)

    def close(self) -> None:
        self._file.close()
