"""The lock that makes one process a file's owner, and the names by which the others find it."""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaydb import _platform
from replaydb._errors import Busy


class Seat:
    """The files, in the user's runtime folder, that belong to one store."""

    def __init__(self, path: Path) -> None:
        self.path = path
        stem = _platform.runtime_folder() / hashlib.sha256(os.fsencode(os.path.normcase(path))).hexdigest()[:32]
        self.socket = stem.with_suffix(".sock")
        self.log = stem.with_suffix(".log")
        self._holder = stem.with_suffix(".holder")
        self._held: Any = None

    def lock(self, suffix: str) -> Any:
        from filelock import FileLock  # a client that finds an owner never needs it

        return FileLock(self.socket.with_suffix(suffix), thread_local=False, fallback_to_soft=False)

    def take(self, role: str, seconds: float, waiting: Callable[[], None] = lambda: None) -> None:
        """Wait for the previous holder to finish closing. `role` is "owner", or says what else is going on."""
        lock, deadline = self.lock(".lock"), time.monotonic() + seconds
        while True:
            with suppress(TimeoutError):
                lock.acquire(timeout=0.05, poll_interval=0.01)
                break
            waiting()
            held_as, pid = self.holder()
            if time.monotonic() > deadline or held_as not in ("owner", ""):
                doing = "its owner, which serves other open handles" if held_as in ("owner", "") else held_as
                advice = "Processes can share a file only if none uses in_process=True."
                if "in_process" not in role + held_as:
                    advice = "A server must start before other programs open the file." * (role == "owner")
                raise Busy(f"{self.path} is held by process {pid} ({doing}). Close it there first. {advice}".strip())
        self._held = lock
        with suppress(OSError):  # it only serves the message above
            self._holder.write_text(f"{role}\n{_platform.process_identity(os.getpid())}")

    def holder(self) -> tuple[str, str]:
        with suppress(OSError):
            role, _, identity = self._holder.read_text().partition("\n")
            if _platform.is_running(identity):
                return role, identity.partition(" ")[0]
        return "", "unknown"

    def is_served(self) -> bool:
        try:
            _platform.connect_privately(self.socket).close()
        except OSError:
            return False
        return True

    def keep_fresh(self) -> None:
        """Cleaners of /tmp remove what looks unused, and a run may last for weeks."""
        for file in (self.socket.parent, self.socket, self._holder, self.socket.with_suffix(".lock")):
            with suppress(OSError):
                os.utime(file)

    def leave(self) -> None:
        if self._held is not None:
            self._holder.unlink(missing_ok=True)
            self._held.release()
            self._held = None
