"""What happens to this process's sessions when it forks, exits or unpickles a handle."""

import atexit
import logging
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from functools import cache
from typing import Protocol

from replaydb._core import platform
from replaydb._core.errors import Error
from replaydb._transport.interface import Address, Connection

_POOL_WORKERS = ("multiprocessing.pool", "concurrent.futures.process")


class Tracked(Connection, Protocol):
    """A session, as far as these hooks use one."""

    closed: bool

    def commit_writes(self) -> None: ...

    def disconnect(self, *, revive: bool) -> None: ...

    def finish_dropped(self) -> None: ...

    def after_fork(self) -> None: ...


dropped: set[Tracked] = set()  # nobody uses them any more, and their own threads are closing them
_in_use: set[weakref.ref[Tracked]] = set()
_shared: dict[Address, Connection] = {}
_finalizer = None


def track(session: Tracked) -> None:
    _in_use.add(weakref.ref(session, _in_use.discard))


def _sessions() -> set[Tracked]:
    return {session for ref in _in_use.copy() if (session := ref())} | dropped


def sessions_at(location: str) -> list[Tracked]:
    return [session for session in _sessions() if session.address.location == location and not session.closed]


def await_dropped(address: Address) -> None:
    """Before a store is opened again, let what was written through its dropped handles arrive."""
    for session in dropped.copy():
        if session.address.location == address.location:
            session.finish_dropped()


def connection_for(address: Address) -> Connection:
    """For an unpickled handle. A pool's worker unpickles one for each task, so they share a connection."""
    if address.exclusive:
        await_dropped(address)
        for session in _sessions():
            if session.address == address and not (session.reopens or session.closed):
                return session
    if address not in _shared:
        _shared.setdefault(address, address.connect(create=False)).reopens = True
    return _shared[address]


def flush_at_exit() -> None:
    """multiprocessing's workers skip atexit, and clear the finalizers that they inherit."""
    global _finalizer
    util = sys.modules.get("multiprocessing.util")
    if util and not (_finalizer and _finalizer.still_active()):
        _finalizer = util.Finalize(None, disconnect_all, exitpriority=-100)
        _push_before_results()


def _push_before_results() -> None:
    """In a pool's worker, hand a task's rows to the owner before its result goes to the parent.

    Leaving `with Pool()` kills the workers as soon as the last result is in. A handler for that signal would
    keep a worker that is in C code from dying, and pools offer no hook, so this wraps the results' pipe.
    """
    worker = sys.modules["multiprocessing"].current_process()
    if not _is_pool_worker():
        return
    try:
        pipe = worker._args[1]._writer
        send = pipe.send_bytes
    except (AttributeError, IndexError, TypeError):
        warnings.warn(
            "replaydb does not know this Python's process pools, so rows that a task leaves unflushed can be lost "
            "when the pool ends. Call flush() at the end of each task.", RuntimeWarning, stacklevel=1,
        )  # fmt: skip
        return

    def push_and_send(*message: object) -> None:
        _push_all()
        send(*message)

    pipe.send_bytes = push_and_send


def _is_pool_worker() -> bool:
    """Told from the stack, and not from the private attributes whose absence must be noticed."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    caller = ""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module == "multiprocessing.process":
            return caller in _POOL_WORKERS
        caller, frame = module, frame.f_back
    return False


def disconnect_all() -> None:
    """All commit before any leaves, so that an owner that has died is started at most once."""
    sessions = _sessions()
    for session in list(sessions):
        try:
            session.commit_writes()
        except Error as error:
            _report_loss(session, error)
            sessions.discard(session)
    for session in sessions:
        try:
            session.disconnect(revive=False)
        except Error as error:
            _report_loss(session, error)


@cache
def exit_before(library: str) -> None:
    """Call it once the library is in use. It shuts down at exit too, and the hook that came last runs first."""
    atexit.register(disconnect_all)


def _report_loss(session: Tracked, error: Error) -> None:
    logging.getLogger("replaydb").error("Writes to %s were lost at exit: %s", session.address.location, error)


def _push_all() -> None:
    for session in _sessions():
        with suppress(Error):  # the writes are kept, and the next call meets the error
            session.push()


def _in_forked_child() -> None:
    global _finalizer
    _finalizer = None
    for session in _sessions():
        session.after_fork()
    dropped.clear()


atexit.register(disconnect_all)
platform.on_fork(_push_all, _in_forked_child)  # a child should see what its parent has added
