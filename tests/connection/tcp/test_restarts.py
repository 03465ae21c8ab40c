"""Servers that die, stop or lose their connections, and clients that fall silent."""

import os
import signal
import socket
import threading
from contextlib import suppress

import duckdb
import psutil
import pytest

import replaydb
from replaydb._transport.outbox import Outbox
from served import Served
from support import eventually, start_python
from writers import Writers


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("served"), "--lease", "3") as server:
        yield server


def test_killing_the_server_in_mid_write_loses_and_doubles_nothing(server):
    with server.open() as db:
        with Writers(db, "killed") as writers:
            for _ in range(2):
                writers.await_progress()
                server.kill()
                server.start()
            writers.await_progress()
        writers.verify()


@pytest.mark.parametrize("call", [replaydb.Store.flush, replaydb.Store.check])
def test_a_call_rides_out_a_restart_when_the_sender_has_just_taken_its_writes(server, monkeypatch, call):
    with server.open() as db:
        (buffer := db.buffer(call.__name__)).add({"x": 1})
        assert len(buffer) == 1
        server.kill()
        monkeypatch.setattr(Outbox, "unsent", True)  # as the caller saw it, before it got its turn
        (restart := threading.Timer(0.5, server.start)).start()
        try:
            assert not call(db)
        finally:
            restart.join()
        assert len(buffer) == 1


def test_dropped_connections_lose_and_double_nothing(server):
    with server.open() as db:
        with Writers(db, "dropped") as writers:
            for _ in range(8):
                writers.await_progress()
                for channel in list(db._connection._link._all):
                    with suppress(OSError):
                        socket.socket.shutdown(channel.socket, socket.SHUT_RDWR)
        writers.verify()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_commits_and_frees_the_file(server, how):
    with server.open(reconnect=0.2) as db:
        buffer = db.buffer(how.name)
        buffer.extend({"x": range(100)})
        assert len(buffer) == 100
        server.process.send_signal(how)
        assert server.process.wait(60) == 0
        with duckdb.connect(server.path, read_only=True) as duck:
            assert duck.sql(f"SELECT count(*) FROM {how.name}").fetchall() == [(100,)]
        with pytest.raises(replaydb.ConnectionFailed):
            len(buffer)
        server.start()
        assert len(buffer) == 100


def test_local_processes_share_the_served_file(server):
    with replaydb.open(server.path) as local:
        local.state["from"] = "this host"
    with server.open() as remote:
        assert remote.state["from"] == "this host"


def test_a_claim_lasts_while_its_holder_speaks_and_a_late_result_is_refused(server):
    holder = """
        from pathlib import Path
        search = replaydb.open(sys.argv[1], token=Path(sys.argv[2]), tls=sys.argv[3]).search("leased")
        job = search.claim("A")
        print("claimed", flush=True)
        input()
        try:
            job.done(1.0)
        except replaydb.ClaimLost:
            print("lost")
    """
    with server.open() as db, start_python(holder, server.url, server.token, server.certificate) as worker:
        try:
            assert worker.stdout.readline() == "claimed\n"
            search = db.search("leased")
            with pytest.raises(replaydb.Timeout):
                search.evaluate("A", lambda _: 2.0, timeout=4)
            os.kill(worker.pid, signal.SIGSTOP)
            assert search.evaluate("A", lambda _: 2.0, timeout=60) == 2.0
        finally:
            os.kill(worker.pid, signal.SIGCONT)
        assert worker.communicate("\n", 60)[0] == "lost\n"
        assert search.lookup("A").score == 2.0
        statuses = db.sql("SELECT status FROM meta.attempts WHERE collection = 'leased' ORDER BY finished")
        assert statuses["status"].to_pylist() == ["lost", "done"]


def test_ctrl_c_stops_a_filter_on_the_server(server):
    with server.open() as db:
        buffer = db.buffer("b")
        buffer.add({"n": 1}), buffer.flush()
        threading.Timer(1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            buffer.ids("n < (SELECT sum(hash(range + n)) FROM range(10000000000000))")
        process = psutil.Process(server.process.pid)
        eventually(lambda: process.cpu_percent(0.5) < 10, 15)
