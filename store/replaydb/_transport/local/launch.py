"""Reaching a file through its owner, and starting one when there is none."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from replaydb._core import platform
from replaydb._core.errors import ConnectionFailed, Timeout
from replaydb._kernel.protocol import Envelope, Failure, Hello, Reply
from replaydb._transport.election import Seat
from replaydb._transport.interface import Address, Connection
from replaydb._transport.link import LinkDown
from replaydb._transport.local.mapping import MappingSession
from replaydb._transport.shield import shielded
from replaydb._transport.sockets import OnSilence, SocketLink
from replaydb._transport.wire import Channel

START_SECONDS = 900.0  # replaying a long log, or migrating a large file
READY = b"ready\n"

_FRUGAL = {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "2"}
_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from replaydb._transport.local.owner import main; main(sys.argv[1])"


class Launch(msgspec.Struct):
    """What a new owner is told."""

    path: str
    memory_limit: int
    readonly: bool
    create: bool
    starter: str


@dataclass(frozen=True)
class LocalAddress(Address):
    path: Path
    memory_limit: int

    @property
    def location(self) -> str:
        return str(self.path)

    def connect(self, *, create: bool) -> Connection:
        return MappingSession(self, OwnerLink(self, create))


class OwnerLink(SocketLink):
    def __init__(self, address: LocalAddress, create: bool) -> None:
        super().__init__(address.location)
        self._address, self._create = address, create
        self._owner_is_leaving = False

    def exchange(self, hello: Hello, envelope: Envelope, patience: float) -> Reply:
        reply = super().exchange(hello, envelope, patience)
        self._create = False  # if the file has gone by the next start, an empty one must not stand in for it
        self._owner_is_leaving = reply.last
        return reply

    def close(self) -> None:
        super().close()
        deadline = time.monotonic() + 2
        while self._owner_is_leaving and platform.is_running(self.owner) and time.monotonic() < deadline:
            time.sleep(0.002)
        self._owner_is_leaving = False

    def is_connected(self) -> bool:
        return platform.is_running(self.owner)

    def _stopped_owner(self) -> str | None:
        return Seat(self._address.path).stopped_holder()

    def _dial(self, on_silence: OnSilence) -> Channel:
        """Shielded, since a signal handler that uses the store must not wait for a turn that its own thread has."""
        return shielded(self._connect_or_start, on_silence=on_silence)

    def _connect_or_start(self) -> Channel:
        seat = Seat(self._address.path)
        turn, deadline = None, time.monotonic() + START_SECONDS
        try:
            while True:
                with suppress(OSError):
                    return Channel(platform.connect_privately(seat.socket))
                if turn is not None and turn.is_locked:
                    self._start_owner(seat)
                    with suppress(OSError):
                        return Channel(platform.connect_privately(seat.socket))
                    raise LinkDown("the owner stopped right after it started")
                if time.monotonic() > deadline:
                    raise Timeout(f"Waited {START_SECONDS:g} s for another process to start the owner of {seat.path}.")
                turn = turn or seat.lock(".start")
                with suppress(TimeoutError):
                    turn.acquire(timeout=0.02, poll_interval=0.02)
        finally:
            if turn is not None and turn.is_locked:
                turn.release()

    def _start_owner(self, seat: Seat) -> None:
        address, starter = self._address, platform.process_identity(os.getpid()) or ""
        launch = Launch(str(address.path), address.memory_limit, address.readonly, self._create, starter)
        try:
            with seat.log.open("wb") as log:
                owner = subprocess.Popen(
                    [sys.executable, "-c", _MAIN, msgspec.json.encode(launch).decode(), *_import_path()],
                    stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, cwd=seat.socket.parent,
                    env=os.environ | _FRUGAL,
                    **platform.detached(),
                )  # fmt: skip
        except OSError as error:
            raise ConnectionFailed(f"Could not start the owner of {seat.path}: {error}. Try in_process=True.") from None
        with suppress(RuntimeError):  # no thread can start while the interpreter exits
            threading.Thread(target=owner.wait, name="replaydb-reaper", daemon=True).start()
        assert owner.stdout is not None
        with owner.stdout as pipe:
            answer = next((line for line in pipe if line == READY or line.startswith(b'{"kind"')), None)
        if answer is None and owner.wait(10) < 0:
            raise LinkDown(f"the owner was killed by signal {-owner.returncode} as it started")
        if answer is None:
            said = seat.log.read_text(errors="replace").strip()[-2000:]
            raise ConnectionFailed(f"The owner of {seat.path} could not start: {said or 'it gave no reason.'}")
        if answer != READY:
            raise msgspec.json.decode(answer, type=Failure).error()


def _import_path() -> list[str]:
    """This process's path, with the script's own folder last so that its modules shadow nothing."""
    folders = [os.path.abspath(folder) for folder in sys.path]
    return [*folders[1:], str(Path(__file__).parents[3]), *folders[:1]]
