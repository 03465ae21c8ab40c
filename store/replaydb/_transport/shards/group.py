"""A session for each shard, and asking many of them at once."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from replaydb._kernel.protocol import Request
from replaydb._transport.session import Session

T = TypeVar("T")


class Group:
    def __init__(self, sessions: Sequence[Session]) -> None:
        self.sessions, self.first, self.count = sessions, sessions[0], len(sessions)
        self._pool: ThreadPoolExecutor | None = None
        self._pid = 0

    def each(self, work: Callable[[int], T], numbers: Iterable[int] | None = None) -> list[T]:
        """Do the work for these shards, or all, side by side. An error is raised only when all have finished."""
        if not (chosen := list(range(self.count) if numbers is None else numbers)):
            return []
        others = [self._started(work, number) for number in chosen[1:]]
        futures = [_done_here(work, chosen[0]), *others]
        wait(futures)
        return [future.result() for future in futures]

    def _started(self, work: Callable[[int], T], number: int) -> Future[T]:
        if self._pool is None or self._pid != os.getpid():
            self._pool, self._pid = ThreadPoolExecutor(max(32, self.count), "replaydb-shard"), os.getpid()
        try:
            return self._pool.submit(work, number)
        except RuntimeError:  # no thread can start while the interpreter exits
            return _done_here(work, number)

    def all(self, request: Request[T]) -> list[T]:
        return self.each(lambda number: self.sessions[number].call(request))

    def some(self, requests: Mapping[int, Request[T]]) -> list[T]:
        return self.each(lambda number: self.sessions[number].call(requests[number]), requests)

    def first_last(self, work: Callable[[int], object]) -> None:
        """For a change that no transaction covers. The first shard, which lists what exists, has it only if all do."""
        self.each(work, range(1, self.count))
        work(0)

    def rest(self) -> None:
        """End the threads. They start again if needed."""
        pool, self._pool = self._pool, None
        if pool and self._pid == os.getpid():
            pool.shutdown(wait=False)


def _done_here(work: Callable[[int], T], number: int) -> Future[T]:
    future: Future[T] = Future()
    try:
        future.set_result(work(number))
    except Exception as error:
        future.set_exception(error)
    return future
