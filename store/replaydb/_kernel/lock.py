"""The engine's lock, and the one rule about it: code that holds it gives it up only at an `await`.

There is no event loop. Each thread drives its own coroutine, and does the awaited work itself, without the lock.
So across an `await` others may have changed anything, and a plain function always sees one moment.
"""

import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from threading import get_ident
from typing import Any, TypeVar

T = TypeVar("T")

Steps = Coroutine[Any, Any, T]


class Stale(Exception):
    """The collection was loaded again during an `await`, so the request must start again."""


@types.coroutine
def _pass_to_driver(work: Callable[[], T]) -> Generator[Callable[[], T], T, T]:
    return (yield work)


def unlocked(work: Callable[..., T], *arguments: Any) -> Awaitable[T]:
    """`await unlocked(work, ...)` calls `work` without the lock."""
    return _pass_to_driver(partial(work, *arguments))


def in_one_hold(steps: Steps[T]) -> T:
    """Run a read to its end without giving the lock up, for a caller whose positions must stay valid."""
    return _drive(steps, lambda work: work())


def _drive(steps: Steps[T], do: Callable[[Callable[[], Any]], Any]) -> T:
    try:
        work = steps.send(None)
        while True:
            try:
                answer = do(work)
            except BaseException as error:
                work = steps.throw(error)
            else:
                work = steps.send(answer)
    except StopIteration as end:
        result: T = end.value
        return result


class EngineLock:
    """It guards all live state. It knows its holder, so that the rules about it are assertions."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._holder = 0
        self._waiters = 0

    def __enter__(self) -> None:
        assert self._holder != get_ident(), "the engine's lock is not re-entrant"
        self._lock.acquire()
        self._holder = get_ident()

    def __exit__(self, *_: object) -> None:
        self._holder = 0
        self._lock.release()

    @property
    def is_mine(self) -> bool:
        return self._holder == get_ident()

    def if_free(self, work: Callable[[], None], seconds: float = 0) -> None:
        """Do optional work, unless the lock cannot be had in time."""
        if self._lock.acquire(timeout=seconds):
            self._holder = get_ident()
            try:
                work()
            finally:
                self.__exit__()

    def run(self, steps: Steps[T]) -> T:
        """The caller holds the lock, and has it again afterwards."""
        return _drive(steps, self._without)

    def _without(self, work: Callable[[], T]) -> T:
        self.__exit__()
        try:
            return work()
        finally:
            self.__enter__()

    async def progress(self, seconds: float, until: Callable[[], bool] | None = None) -> None:
        """Wait for the next `announce`, or for one after which the condition holds."""
        self._waiters += 1
        self._holder = 0
        try:
            self._progress.wait(seconds) if until is None else self._progress.wait_for(until, seconds)
        finally:
            self._holder = get_ident()
            self._waiters -= 1

    def announce(self) -> None:
        """Something has happened that may end a wait."""
        if self._waiters:
            self._progress.notify_all()
