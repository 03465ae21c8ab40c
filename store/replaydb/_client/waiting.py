"""Waiting with a deadline, in requests that are each short enough to interrupt, or in an asyncio task.

A task's requests are the ordinary ones, made by a few threads that each connection shares among all tasks. None of
them waits in a thread, on either side: a task that is held sleeps in its loop, and asks again.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from replaydb._core import platform
from replaydb._core.arguments import seconds
from replaydb._core.errors import Timeout
from replaydb._kernel.protocol import Held
from replaydb._transport.election import OwnerStopped
from replaydb._transport.interface import Connection

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")

DEFAULT_TIMEOUT = 300.0

_THREADS = 8  # so that results which arrive together can share a sync
_LONGEST_PAUSE = 0.05
_PAUSE_PER_LINE = 0.002  # however many wait, a connection asks at most 500 times a second


def wait_for(name: str, timeout: float | None, attempt: Callable[[float], T | Held]) -> T:
    """Call `attempt` with the seconds that are left, until it is no longer held."""
    deadline = time.monotonic() + (left := seconds("timeout", timeout))
    while isinstance(result := attempt(left), Held):
        if (left := deadline - time.monotonic()) <= 0:
            raise _too_long(name, timeout, result)
    return result


def _too_long(name: str, timeout: float | None, held: Held) -> Timeout:
    return Timeout(f"{name!r} waited {timeout:g} s for {held.reason}. Pass a longer timeout, or None.")


class _Desk:
    """What the tasks that use one connection share. Its threads end with the connection."""

    def __init__(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self.threads = ThreadPoolExecutor(_THREADS, "replaydb-async")
        self.lines: weakref.WeakValueDictionary[Hashable, asyncio.Lock] = weakref.WeakValueDictionary()


_desks: weakref.WeakKeyDictionary[Connection, _Desk] = weakref.WeakKeyDictionary()
platform.on_fork(lambda: None, _desks.clear)


def _desk_of(connection: Connection) -> _Desk:
    return _desks.get(connection) or _desks.setdefault(connection, _Desk())


async def off_loop(connection: Connection, work: Callable[..., T], *arguments: Any) -> T:
    """Await `work(*arguments)`, which may make requests on the connection, but must not wait for other clients.

    The work always runs to its end. A cancellation waits for that, so that nothing the task does next can overtake
    it, and then takes the place of its result or error. A second cancellation does not wait.
    """
    import asyncio

    ended = asyncio.wrap_future(_desk_of(connection).threads.submit(work, *arguments))
    ended.add_done_callback(asyncio.Future.exception)  # or the loop would log an error that nobody is left to hear
    try:
        return await asyncio.shield(ended)
    except asyncio.CancelledError:
        await asyncio.wait([ended])
        raise


async def wait_for_async(
    connection: Connection, name: str, timeout: float | None, attempt: Callable[[float], T | Held], line: Hashable
) -> T:
    """Like `wait_for`, but `attempt` is run by `off_loop`, and is given no time to wait.

    Tasks that name the same `line` wait for the same thing, so they stand in turn and only the first keeps asking.
    After a cancellation or a Timeout the last attempt may have succeeded, so the caller must end what it asked for.
    """
    import asyncio

    started, limit = time.monotonic(), seconds("timeout", timeout)

    def left() -> float:
        return started + limit - time.monotonic()

    async def ask() -> T | Held:
        try:
            return await off_loop(connection, attempt, 0.0)
        except OwnerStopped:
            if left() <= 0:
                raise
            return Held("the process that holds the store, which has been stopped")

    if not isinstance(result := await ask(), Held):
        return result
    lines = _desk_of(connection).lines
    turn, has_turn = lines.setdefault((asyncio.get_running_loop(), name, line), asyncio.Lock()), False
    try:
        with suppress(TimeoutError):  # then it asks once more, out of turn
            async with asyncio.timeout(None if limit == math.inf else left()):
                has_turn = await turn.acquire()
        first_in_line = time.monotonic()  # a long wait behind others says nothing of how long this one will be
        while isinstance(result := await ask(), Held):
            if left() <= 0 or not has_turn:
                raise _too_long(name, timeout, result)
            pause = min((time.monotonic() - first_in_line) / 10, _LONGEST_PAUSE)
            await asyncio.sleep(min(max(pause, len(lines) * _PAUSE_PER_LINE), left()))
        return result
    finally:
        if has_turn:
            turn.release()
