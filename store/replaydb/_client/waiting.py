"""Waiting with a deadline, in requests that are each short enough to interrupt."""

import time
from collections.abc import Callable
from typing import TypeVar

from replaydb._core.arguments import seconds
from replaydb._core.errors import Timeout
from replaydb._kernel.protocol import Held

T = TypeVar("T")

DEFAULT_TIMEOUT = 300.0


def wait_for(name: str, timeout: float | None, attempt: Callable[[float], T | Held]) -> T:
    """Call `attempt` with the seconds that are left, until it is no longer held."""
    deadline = time.monotonic() + (left := seconds("timeout", timeout))
    while isinstance(result := attempt(left), Held):
        if (left := deadline - time.monotonic()) <= 0:
            raise Timeout(f"{name!r} waited {timeout:g} s for {result.reason}. Pass a longer timeout, or None.")
    return result
