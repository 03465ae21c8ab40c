"""The owner process: it opens one file, serves whoever needs it, and ends when they have all gone."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from replaydb._core import platform
from replaydb._core.errors import Error
from replaydb._kernel.engine import Engine
from replaydb._kernel.protocol import Failure
from replaydb._transport.election import Seat
from replaydb._transport.local.launch import READY, START_SECONDS, Launch
from replaydb._transport.local.without_pandas import refuse_pandas
from replaydb._transport.server import Server

_HANDOVER_SECONDS = 120.0  # how long the previous owner may take to close the file
_FIRST_CLIENT_SECONDS = 10.0


def start(
    path: Path, stay: Callable[[bool], bool], seconds: float = _HANDOVER_SECONDS,
    waiting: Callable[[], None] = lambda: None, **engine_options: Any,
) -> Server:  # fmt: skip
    """Make this process the file's owner. SIGTERM then commits and ends it."""
    refuse_pandas()
    sys.setswitchinterval(0.0005)  # a sampler waits this long for the thread that is preparing a commit
    platform.allow_many_sockets()
    seat = Seat(path)
    seat.take("owner", seconds, waiting)
    try:
        server = Server(Engine(path, **engine_options), seat, stay)
    except BaseException:
        seat.leave()
        raise
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.stop).start())
    return server


def main(argument: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # while it starts; the starter takes that for a kill, and tries again
    launch = msgspec.json.decode(argument, type=Launch)

    def stay(visited: bool) -> bool:
        return not visited and time.monotonic() < deadline and platform.is_running(launch.starter)

    def end_if_needless() -> None:
        """An earlier starter may have died or been interrupted, and its owner come up all the same."""
        if Seat(Path(launch.path)).is_served() or not platform.is_running(launch.starter):
            _answer(READY)
            os._exit(0)

    try:
        server = start(
            Path(launch.path), stay, START_SECONDS, end_if_needless,
            memory_limit=launch.memory_limit, readonly=launch.readonly, create=launch.create,
        )  # fmt: skip
    except Error as error:
        _answer(msgspec.json.encode(Failure.of(error)) + b"\n")
        os._exit(1)
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGTERM))
    deadline = time.monotonic() + _FIRST_CLIENT_SECONDS
    _answer(READY)
    server.run()
    if not os.fstat(2).st_size:
        with suppress(OSError):
            Seat(Path(launch.path)).log.unlink()
    os._exit(0)


def _answer(line: bytes) -> None:
    with suppress(OSError):  # the starter may have been interrupted
        os.write(1, b"\n" + line)
    os.dup2(2, 1)
