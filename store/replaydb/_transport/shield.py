"""Keeping work out of the reach of signal handlers.

Python runs them in the main thread, between any two of its steps. One that raises would leave the engine half
changed, and one that uses the store would wait for a lock that its own thread holds. So the main thread hands such
work to another thread and waits for it, and a handler interrupts only the wait.
"""

import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

from replaydb._core import platform
from replaydb._transport.link import TICK_SECONDS

T = TypeVar("T")

_IDLE_SECONDS = 1.0


class _Task(Generic[T]):
    """Its queues are written in C and re-entrant. An exception can leave a Future or an Event locked for ever."""

    result: T
    error: BaseException | None = None
    under_way = False

    def __init__(self, work: Callable[[], T]) -> None:
        self.work = work
        self.ended: SimpleQueue[None] = SimpleQueue()

    def run(self, worker: "_Worker") -> None:
        try:
            self.result = self.work()
        except BaseException as error:
            self.error = error
        self.under_way = False
        _idle.append(worker)  # first, so that the caller's next call finds it
        self.ended.put(None)

    def wait(self, on_silence: Callable[[float], None] | None) -> None:
        silent = 0.0
        while True:
            try:
                return self.ended.get(timeout=TICK_SECONDS)
            except Empty:
                silent += TICK_SECONDS
            if on_silence:
                on_silence(silent)


_Worker = SimpleQueue[_Task[object]]  # a thread, known by its inbox

_idle: list[_Worker] = []
platform.on_fork(lambda: None, _idle.clear)


def shielded(work: Callable[[], T], *, brief: bool = False, on_silence: Callable[[float], None] | None = None) -> T:
    """Do the work where no signal handler runs. It goes on to its end even if this call is interrupted.

    An interrupt waits for `brief` work, so that nothing the caller does next can overtake it. `on_silence` is told
    now and then how many seconds the work has lasted, and may raise to end the wait.
    """
    if on_silence is None and threading.current_thread() is not threading.main_thread():
        return work()
    if (worker := _idle_worker()) is None:
        return work()
    task = _Task(work)
    try:
        task.under_way = True
        worker.put(task)  # type: ignore[arg-type]
        task.wait(on_silence)
    finally:
        while brief and task.under_way:
            time.sleep(0.001)
    try:
        if task.error is not None:
            raise task.error
        return task.result
    finally:
        task.error = None  # its traceback holds the task


def _idle_worker() -> _Worker | None:
    try:
        return _idle.pop()
    except IndexError:
        worker: _Worker = SimpleQueue()
    return worker if start_thread(lambda: _serve(worker), "replaydb-shield") else None


def start_thread(work: Callable[[], None], name: str) -> bool:
    """Returns False if no thread can start, as while the interpreter exits."""
    earlier = sys.exception()
    try:
        threading.Thread(target=work, name=name, daemon=True).start()
    except RuntimeError as error:
        if error.__context__ is not None and error.__context__ is not earlier:
            raise error.__context__ from None  # an interrupt, which upset a lock inside `start`
        return False
    return True


def _serve(worker: _Worker) -> None:
    while True:
        try:
            worker.get(timeout=_IDLE_SECONDS).run(worker)
        except Empty:
            with suppress(ValueError):  # it has just been taken
                _idle.remove(worker)
                return
