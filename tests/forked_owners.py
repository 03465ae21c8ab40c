"""Starts owners by forking a process that has done their imports, which are most of the cost of a start.

Each owner is still a process of its own, with the environment and the import path that replaydb asked for.
"""

import atexit
import functools
import gc
import os
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from types import SimpleNamespace

_LARGEST_MESSAGE = 2**16
_PARENT = "import sys; sys.path[:] = sys.argv[1:]; import forked_owners; forked_owners.serve()"


class ForkedOwner:
    """As much of a Popen as the launch of an owner uses."""

    def __init__(self, command, *, stderr, cwd, env, **_):
        python, _, _, launch, *import_path = command
        env = frozenset(item for item in env.items() if item[0] != "PYTEST_CURRENT_TEST")
        self.stdout, stdout = _pipe()
        self._status, status = _pipe()
        with stdout, status:
            descriptors = [stdout.fileno(), stderr.fileno(), status.fileno()]
            socket.send_fds(_parent(python, tuple(import_path), env), [f"{cwd}\0{launch}".encode()], descriptors)
        self.returncode = None
        self._waiting = threading.Lock()

    def wait(self, timeout=-1):
        if not self._waiting.acquire(timeout=timeout):
            raise subprocess.TimeoutExpired("the owner", timeout)
        try:
            if self.returncode is None:
                with self._status:
                    self.returncode = int(self._status.read())
        finally:
            self._waiting.release()
        return self.returncode


forking_subprocess = SimpleNamespace(Popen=ForkedOwner, PIPE=subprocess.PIPE, DEVNULL=subprocess.DEVNULL)


def _pipe():
    reading, writing = os.pipe()
    return open(reading, "rb"), open(writing, "wb")


@functools.cache
def _parent(python, import_path, env):
    """The socket of a process that forks owners. The process ends with this one."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [python, "-c", _PARENT, *import_path], stdin=theirs, stdout=subprocess.DEVNULL, env=dict(env),
            start_new_session=True,
        )  # fmt: skip
    atexit.register(process.wait, 30)
    atexit.register(ours.shutdown, socket.SHUT_RDWR)
    return ours


def serve():
    from replaydb._core import features
    from replaydb._kernel.storage import migrate  # noqa: F401  (for an owner that makes a new file)
    from replaydb._transport.local import owner

    features.load("engine")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=0)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, _LARGEST_MESSAGE, 3)
        if not message:
            return
        if os.fork() == 0:
            _run_and_report(owner.main, *message.decode().split("\0"), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _run_and_report(main, cwd, launch, stdout, stderr, status):
    """Fork the owner, and write how it ended to `status`. Neither process returns."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(stderr, 2)
    if (pid := os.fork()) == 0:
        os.setsid()
        os.chdir(cwd)
        os.dup2(stdout, 1)
        os.close(stdout)
        main(launch)  # it exits, or raises and so ends the interpreter
    os.close(stdout)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(BrokenPipeError):  # the starter has gone
        os.write(status, str(code).encode())
    os._exit(0)
