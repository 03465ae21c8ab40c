"""Handles that are never closed."""

import gc
import threading

import psutil
import pytest

import replaydb
from support import eventually, run_python

pytestmark = pytest.mark.slow


def test_dropped_handles_flush_and_free_their_threads_and_descriptors(db, path):
    db.buffer("b")
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    for n in range(100):
        replaydb.open(path)["b"].add({"n": n})
    gc.collect()
    # Not a count: an earlier test's threads may end meanwhile, and hide one that is still flushing.
    eventually(lambda: set(threading.enumerate()) <= threads)
    eventually(lambda: psutil.Process().num_fds() <= descriptors)
    assert sorted(row["n"] for row in db["b"]) == list(range(100))


def test_a_dropped_handle_gives_up_its_claims(db, path):
    replaydb.open(path).search("s").claim("a")
    gc.collect()
    assert db["s"].evaluate("a", len, timeout=20) == 1


@pytest.mark.parametrize("in_process", [False, True])
def test_a_store_can_be_opened_right_after_its_handle_is_dropped(path, in_process):
    replaydb.open(path, in_process=in_process).buffer("b").add({"n": 1})
    with replaydb.open(path, in_process=True) as db:
        assert len(db["b"]) == 1


def test_exit_starts_a_dead_owner_once_at_most(path):
    script = """
        import os, signal, time
        from replaydb._transport.election import Seat

        handles = [replaydb.open(sys.argv[1]).buffer("b") for _ in range(15)]
        for n, buffer in enumerate(handles):
            buffer.add({"n": n})
            buffer.flush()
        seat = Seat(handles[0]._connection.address.path)
        os.kill(int(seat.holder()[1]), signal.SIGKILL)
        while seat.holder()[0]:
            time.sleep(0.01)
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print("started"))
        for buffer in handles[: int(sys.argv[2])]:
            buffer.add({"n": -1})
    """
    assert run_python(script, path, 0).count("started") == 0
    assert run_python(script, path, 15).count("started") == 1
    with replaydb.open(path, in_process=True) as db:
        assert len(db["b"]) == 45


def test_a_store_in_this_process_is_closed_at_exit(path):
    script = """
        import logging
        logging.basicConfig(stream=sys.stdout)
        db = replaydb.open(sys.argv[1], in_process=True)
        db.buffer("b").extend({"n": np.arange(5000)})  # so many go through Arrow, which DuckDB gives up at exit
    """
    assert run_python(script, path) == ""
    assert list(path.parent.iterdir()) == [path]
    with replaydb.open(path, in_process=True) as db:
        assert len(db["b"]) == 5000
