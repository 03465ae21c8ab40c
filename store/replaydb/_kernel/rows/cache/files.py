"""The files behind mapped caches, and the room that they may take."""

import os
import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Protocol

import psutil

from replaydb._core import platform
from replaydb._core.rows.mapped import Files

WRITERS_RESERVE = 256 * 2**20  # of the disk, which no cache may take

_MOST_CACHES = 32  # each has six descriptors open
_PAUSE_SECONDS = 10.0


class MappedCache(Protocol):
    @property
    def disk_bytes(self) -> int: ...

    def drop_if_wasteful(self) -> None: ...

    def drop(self) -> None: ...

    def publish(self) -> None: ...


class CacheFiles:
    """The files have no names, so they go with the last process that has them open, however it ends.

    Every method needs the engine's lock.
    """

    def __init__(self, folder: Path) -> None:
        self.caches: set[MappedCache] = set()
        self.changing: list[MappedCache] = []  # those whose readers are waiting for `publish`
        self._folder = folder
        self._most_bytes = psutil.virtual_memory().total * 3 // 4
        self._paused_until = 0.0
        self._lifeline: tuple[int, int] | None = None

    @property
    def disk_bytes(self) -> int:
        return sum(cache.disk_bytes for cache in list(self.caches))

    @property
    def lifeline(self) -> int:
        """A pipe to which nothing is written. It ends when this process does, which its readers can see."""
        self._lifeline = self._lifeline or os.pipe()
        return self._lifeline[0]

    def allows_another(self) -> bool:
        return len(self.caches) < _MOST_CACHES and time.monotonic() > self._paused_until

    def has_room(self, nbytes: int) -> bool:
        """More than the machine's memory would be read from the disk, where SQL does as well."""
        if self.disk_bytes + nbytes > self._most_bytes:
            return False
        return self._free_bytes() - nbytes > 2 * WRITERS_RESERVE

    def _free_bytes(self) -> int:
        try:
            return shutil.disk_usage(self._folder).free
        except OSError:
            return 0

    def open(self, on_disk: bool) -> Files:
        def on_the_disk() -> IO[bytes]:
            return tempfile.TemporaryFile(buffering=0, dir=self._folder)

        with ExitStack() as on_failure:
            control = on_failure.enter_context(platform.memory_file())
            others = [on_failure.enter_context(on_the_disk() if on_disk else platform.memory_file()) for _ in range(2)]
            on_failure.pop_all()
        return Files(control, *others)

    def pause(self) -> None:
        """After a cache was lost, make none for a while, or it might be filled and lost over and over."""
        self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def publish(self) -> None:
        """Show readers what has changed. The live state must be one that a request could see."""
        while self.changing:
            self.changing.pop().publish()

    def tidy(self, *, writers_are_stuck: bool) -> None:
        """Give up the files that are mostly empty, and the largest one if the disk is nearly full."""
        for cache in list(self.caches):
            cache.drop_if_wasteful()
        if self.disk_bytes and (writers_are_stuck or self._free_bytes() < WRITERS_RESERVE):
            max(self.caches, key=lambda cache: cache.disk_bytes).drop()
            self.pause()

    def close(self) -> None:
        for cache in list(self.caches):
            cache.drop()
        self._paused_until = float("inf")
        for descriptor in self._lifeline or ():
            os.close(descriptor)
        self._lifeline = None
