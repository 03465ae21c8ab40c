"""Helpers for tests that use real processes and real files."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import replaydb
from replaydb._transport.election import Seat

ROOT = Path(__file__).parents[1]


def shared_data(relative):
    """A real input that is not part of the project. The test is skipped without it."""
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"needs the public data set {relative} in ../shared/data")
    return path


def python_command(code, *args):
    return [sys.executable, "-c", "import sys, replaydb, numpy as np\n" + textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, timeout=120):
    """Run a script to its end and return what it printed."""
    done = subprocess.run(python_command(code, *args), capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return done.stdout


def peak_memory(code, *args):
    """The most that a script had resident, in bytes."""
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    status = run_python(textwrap.dedent(code) + "\nprint(open('/proc/self/status').read())", *args)
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def start_python(code, *args):
    return subprocess.Popen(python_command(code, *args), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run_cli(*args, timeout=120, **options):
    command = [sys.executable, "-m", "replaydb", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def size_on_disk(files):
    """Logs come and go meanwhile."""
    sizes = []
    for file in files:
        with suppress(FileNotFoundError):
            sizes.append(file.stat().st_size)
    return sum(sizes)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def owner_pid(path):
    """The process that holds the test's own store, or None."""
    role, pid = Seat(Path(os.path.realpath(path))).holder()
    return int(pid) if role else None


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: all(map(has_ended, pids)))


def freeze(pid):
    """Stop a process where it is, as the moment before a kill."""
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def contents(folder):
    """Every file and folder under a folder, with the files' bytes."""
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def check_and_empty(db):
    """For a store that tests share. It is emptied even if unsound, so that one failure spoils no later test."""
    problems = db.check()
    with suppress(replaydb.InvalidInput):  # shards have none
        for checkpoint in db.checkpoints():
            db.drop_checkpoint(checkpoint.name)
    for name in db:
        db.drop(name)
    db.state.clear()
    assert problems == [], problems
