"""The lock that makes one process a file's owner, and the names by which the others find it."""

import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from replaydb._core import platform
from replaydb._core.errors import Busy, Error, Timeout

_STRANGER_SECONDS = 2.0  # an owner whose runtime folder was cleaned serves again within a twentieth of this
_VISITORS = "visitors"  # a folder with a note for each look that is under way
_VISITOR_SECONDS = 5.0  # a visitor notices a new holder within a hundredth of this, unless DuckDB cannot be stopped

_identity_of = functools.lru_cache(1)(platform.process_identity)


class Seat:
    """The files that say who holds one store.

    Those in the user's runtime folder serve the processes that see it. A second lock lies beside the store, where
    that can be written, for those that see another: in a container, in a batch job, or after a cleaning of /tmp.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        stem = platform.runtime_folder() / hashlib.sha256(os.fsencode(platform.one_spelling(path))).hexdigest()[:32]
        self.socket = stem.with_suffix(".sock")
        self.log = stem.with_suffix(".log")
        self._stem, self._beside = stem, platform.scratch_of(path) / platform.SCRATCH_LOCK.removesuffix(".lock")
        self._held: dict[Path, Any] = {}  # the locks, by their files' stems
        self._role = ""

    def lock(self, suffix: str) -> Any:
        return _lock(self._stem.with_suffix(suffix))

    def take(self, role: str, seconds: float, waiting: Callable[[], None] = lambda: None) -> None:
        """Wait for the previous holder to finish closing. `role` is "owner", or says what else is going on."""
        self._role, deadline = role, time.monotonic() + seconds
        while not self._acquire(self._stem):
            waiting()
            if time.monotonic() > deadline or self.holder()[0] not in ("owner", ""):
                raise self._held_here()
        try:
            deadline = time.monotonic() + _STRANGER_SECONDS
            while not self._acquire_beside():
                waiting()
                if time.monotonic() > deadline:
                    raise self._held_elsewhere()
        except BaseException:
            self.leave()
            raise
        self._note_holder(self._stem)
        self._await_visitors()

    @contextmanager
    def visited(self) -> Iterator[None]:
        """Around a look at the file by one who does not hold it. It must ask for the `holder` first, and often."""
        folder = self._stem.with_name(_VISITORS)
        note = folder / f"{self._stem.name}-{os.urandom(4).hex()} {_identity_of(os.getpid())}"
        folder.mkdir(exist_ok=True)
        note.touch(exist_ok=False)
        try:
            yield
        finally:
            note.unlink(missing_ok=True)

    def _await_visitors(self) -> None:
        """They hold no lock, so one that is stopped is no obstacle."""
        deadline = time.monotonic() + _VISITOR_SECONDS
        with suppress(OSError):
            for note in self._stem.with_name(_VISITORS).glob(f"{self._stem.name}-*"):
                process = note.name.partition(" ")[2]
                while note.exists() and time.monotonic() < deadline:
                    if not platform.is_running(process):
                        note.unlink(missing_ok=True)
                    elif platform.is_stopped(int(process.partition(" ")[0])):
                        break
                    time.sleep(0.005)

    def _acquire(self, stem: Path) -> bool:
        lock = _lock(stem.with_suffix(".lock"))
        with suppress(TimeoutError):
            lock.acquire(timeout=0.05, poll_interval=0.01)
            self._held[stem] = lock
        return stem in self._held

    def _acquire_beside(self) -> bool:
        """Where there can be no such lock, nothing is written either, or DuckDB's own lock must do."""
        read_only = any(os.path.exists(at) and not os.access(at, os.W_OK) for at in (self.path, self.path.parent))
        if read_only or platform.untrusted_file_system(self.path):
            return True
        try:
            self._beside.parent.mkdir(mode=0o700, exist_ok=True)
        except OSError:
            return True
        try:
            return self._acquire(self._beside)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)  # the last holder has just taken the folder away

    def _held_here(self) -> Busy:
        held_as, pid = self.holder()
        doing = "its owner, which serves other open handles" if held_as in ("owner", "") else held_as
        advice = "Processes can share a file only if none uses in_process=True."
        if "in_process" not in self._role + held_as:
            advice = "A server must start before other programs open the file." * (self._role == "owner")
        return Busy(f"{self.path} is held by process {pid} ({doing}). Close it there first. {advice}".strip())

    def _held_elsewhere(self) -> Error:
        held_as, pid = self.holder()
        if held_as and platform.is_stopped(int(pid)):
            return owner_is_stopped(pid, str(self.path))
        if held_as not in ("owner", ""):
            return self._held_here()
        return Busy(
            f"{self.path} is held by {f'process {pid}' if held_as else 'a process'}, which does not share this one's "
            f"{self._stem.parent}, as in another container or batch job. Give both the same folder, or run "
            "`replaydb serve` and open its address from both."
        )

    def announce(self) -> None:
        """Once the store is open, and again after a cleaning."""
        for stem in self._held:
            self._note_holder(stem)

    def _note_holder(self, stem: Path) -> None:
        with suppress(OSError):  # it only serves messages
            stem.with_suffix(".holder").touch(0o600)
            stem.with_suffix(".holder").write_text(f"{self._role}\n{platform.process_identity(os.getpid())}")

    def holder(self) -> tuple[str, str]:
        for stem in (self._stem, self._beside):
            with suppress(OSError):
                role, _, identity = stem.with_suffix(".holder").read_text().partition("\n")
                if platform.is_running(identity):
                    return role, identity.partition(" ")[0]
        return "", "unknown"

    def stopped_holder(self) -> str | None:
        """Its process id, if it is there but does not run."""
        _, pid = self.holder()
        return pid if pid.isdigit() and platform.is_stopped(int(pid)) else None

    def is_served(self) -> bool:
        try:
            platform.connect_privately(self.socket).close()
        except OSError:
            return False
        return True

    def keep_fresh(self) -> None:
        """Cleaners of /tmp remove what looks unused, and a run may last for weeks."""
        for file in (self.socket.parent, *map(self._stem.with_suffix, (".sock", ".holder", ".lock"))):
            with suppress(OSError):
                os.utime(file)

    def leave(self) -> None:
        """What a killed owner left beside the store stays until the store has been opened."""
        if lock := self._held.pop(self._beside, None):
            if not self._beside.with_suffix(".holder").exists():
                with suppress(OSError):  # while it is held, so that nobody else's is removed. Windows does it itself
                    self._beside.with_suffix(".lock").unlink()
            lock.release()
            with suppress(OSError):
                self._beside.parent.rmdir()
        if lock := self._held.pop(self._stem, None):
            with suppress(OSError):
                self._stem.with_suffix(".holder").unlink()
            lock.release()


def _lock(file: Path) -> Any:
    from filelock import FileLock  # a client that finds an owner never needs it

    return FileLock(file, mode=0o600, thread_local=False, fallback_to_soft=False)


class OwnerStopped(Timeout):
    """A caller with time to spare may ask again."""


def owner_is_stopped(pid: str, location: str) -> Timeout:
    return OwnerStopped(
        f"Process {pid}, which holds {location}, has been stopped and does not answer. Continue it with "
        f"`kill -CONT {pid}`, or kill it, which loses nothing that was acknowledged. "
        "A change that was under way may still be made."
    )
