"""An owner that is stopped, as by SIGSTOP or a debugger, makes calls time out and loses nothing."""

import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import replaydb
from served import Served
from support import freeze, kill, owner_pid

pytestmark = pytest.mark.slow


@contextmanager
def stopped(pid):
    freeze(pid)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_calls_time_out_and_name_the_owner(db, path):
    buffer, search = db.buffer("b"), db.search("s")
    buffer.add({"n": 0})
    db.flush()
    with stopped(pid := owner_pid(path)):
        buffer.add({"n": 1})
        for call in (
            lambda: db.sql("FROM b", timeout=1),
            lambda: buffer.sample(1, timeout=1),
            lambda: search.evaluate("a", len, timeout=1),
            lambda: replaydb.open(path),
        ):
            with pytest.raises(replaydb.Timeout, match=f"Process {pid}, .* stopped"):
                call()
    assert [row["n"] for row in buffer] == [0, 1]
    assert search.evaluate("a", len, timeout=20) == 1


def test_a_claim_that_timed_out_is_not_left_behind(db, path):
    search = db.search("s")
    with stopped(owner_pid(path)), pytest.raises(replaydb.Timeout):
        search.evaluate("a", len, timeout=1)
    assert search.stats().running == 0


def test_a_paid_result_waits_for_the_owner(db, path):
    def pay(action):
        freeze(pid)
        threading.Timer(2.5, os.kill, (pid, signal.SIGCONT)).start()
        return 7.0

    pid = owner_pid(path)
    assert db.search("s").evaluate("a", pay, timeout=1) == 7
    assert db["s"].lookup("a").score == 7


def test_killing_a_stopped_owner_loses_no_write(db, path):
    buffer = db.buffer("b")
    buffer.add({"x": np.zeros(200_000)})
    db.flush()
    freeze(pid := owner_pid(path))
    buffer.add({"x": np.ones(200_000)})  # more than a socket holds
    with pytest.raises(replaydb.Timeout):
        buffer.sample(1, timeout=1)
    kill(pid)
    assert [row["x"][0] for row in buffer] == [0, 1]


def test_a_stopped_server_is_named_over_tcp(tmp_path):
    with Served(tmp_path) as server, server.open() as db:
        db.buffer("b").add({"n": 0})
        db.flush()
        with stopped(pid := server.process.pid), pytest.raises(replaydb.Timeout, match=f"Process {pid}, .* stopped"):
            db.sql("FROM b", timeout=1)
        assert len(db.sql("FROM b")) == 1
