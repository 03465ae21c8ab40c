"""What happens to this process's sessions when it forks, exits or unpickles a handle."""

import atexit
import logging
import sys
from contextlib import suppress
from typing import Protocol

from replaydb import _platform
from replaydb._connection.interface import Address, Connection
from replaydb._errors import Error


class Tracked(Connection, Protocol):
    """A session, as far as these hooks use one."""

    def disconnect(self) -> None: ...

    def after_fork(self) -> None: ...


_sessions: dict[Tracked, None] = {}  # held strongly: a forgotten store must still be flushed at exit
_shared: dict[Address, Connection] = {}
_finalizer = None


def track(session: Tracked) -> None:
    _sessions[session] = None


def untrack(session: Tracked) -> None:
    _sessions.pop(session, None)


def connection_for(address: Address) -> Connection:
    """For an unpickled handle. A pool's worker unpickles one for each task, so they share a connection."""
    if address.exclusive:
        for session in list(_sessions):
            if session.address == address and not session.reopens:
                return session
    if address not in _shared:
        _shared.setdefault(address, address.connect(create=False)).reopens = True
    return _shared[address]


def flush_at_exit() -> None:
    """multiprocessing's workers skip atexit, and clear the finalizers that they inherit."""
    global _finalizer
    util = sys.modules.get("multiprocessing.util")
    if util and not (_finalizer and _finalizer.still_active()):
        _finalizer = util.Finalize(None, _disconnect_all, exitpriority=-100)
        _push_before_results()


def _push_before_results() -> None:
    """In a pool's worker, hand a task's rows to the owner before its result goes to the parent.

    Leaving `with Pool()` kills the workers as soon as the last result is in. A handler for that signal would
    keep a worker that is in C code from dying, and pools offer no hook, so this wraps the results' pipe.
    """
    worker = sys.modules["multiprocessing"].current_process()
    loop = getattr(getattr(worker, "_target", None), "__module__", None)
    if loop in ("multiprocessing.pool", "concurrent.futures.process"):
        with suppress(AttributeError, IndexError):
            pipe = worker._args[1]._writer
            send = pipe.send_bytes

            def push_and_send(*message: object) -> None:
                _push_all()
                send(*message)

            pipe.send_bytes = push_and_send


def _disconnect_all() -> None:
    for session in list(_sessions):
        try:
            session.disconnect()
        except Error as error:
            logging.getLogger("replaydb").error("Writes to %s were lost at exit: %s", session.address.location, error)


def _push_all() -> None:
    for session in list(_sessions):
        with suppress(Error):  # the writes are kept, and the next call meets the error
            session.push()


def _in_forked_child() -> None:
    global _finalizer
    _finalizer = None
    for session in list(_sessions):
        session.after_fork()


atexit.register(_disconnect_all)
_platform.on_fork(_push_all, _in_forked_child)  # a child should see what its parent has added
