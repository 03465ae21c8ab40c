"""Who a server lets in, and what it never reveals. Everything here stays on loopback."""

import multiprocessing
import os
import pickle
import socket
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest

import replaydb
from replaydb._kernel import protocol as p
from replaydb._transport.endpoint import Endpoint
from replaydb._transport.tcp import handshake, listener
from replaydb._transport.tcp.client import TcpAddress
from replaydb._transport.wire import Channel
from served import Served, make_certificate
from support import eventually, run_cli, run_python

WRONG = "not-the-token-0123456789"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Served(tmp_path_factory.mktemp("served")) as server:
        with server.open() as db:
            db.buffer("b").add({"x": 1})
        yield server


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("REPLAYDB_TOKEN", "REPLAYDB_TOKEN_FILE", "REPLAYDB_TLS"):
        monkeypatch.delenv(name, raising=False)


def test_a_wrong_or_missing_token_is_refused(server):
    with pytest.raises(replaydb.AccessDenied, match="refused the token") as caught:
        server.open(token=WRONG)
    assert WRONG not in str(caught.value) + server.log.read_text()
    with pytest.raises(replaydb.AccessDenied, match="needs its token"):
        server.open(token=None)
    with pytest.raises(replaydb.InvalidInput, match="16 to"):
        server.open(token="short")


def test_a_readonly_token_reads_and_cannot_write(server):
    with server.open(token=server.reader_token) as db:
        buffer = db["b"]
        for write in (
            lambda: buffer.add({"x": 2}),
            lambda: buffer.set_priorities(buffer.ids(), 2),
            lambda: db.state.update(a=1),
            lambda: db.buffer("b", capacity=5),
            lambda: db.drop("b"),
        ):
            with pytest.raises(replaydb.AccessDenied):
                write()
        assert db.sql("SELECT x FROM b").to_pylist() == [{"x": 1}]


def test_the_server_enforces_readonly_even_under_a_writers_client_id(server):
    with server.open() as writer:
        address = TcpAddress.of(server.url, False, server.reader_token, server.certificate, 1)
        reader = address.connect(create=False)
        reader.client = writer._connection.client
        with pytest.raises(replaydb.AccessDenied):
            reader.call(p.Drop("b"))
        reader.close()
        assert len(writer["b"]) == 1


def test_an_untrusted_certificate_is_refused(server, tmp_path):
    other, _ = make_certificate(tmp_path, "other")
    for tls in (other, True):
        with pytest.raises(replaydb.AccessDenied, match="not trusted"):
            server.open(tls=tls)
    with pytest.raises(replaydb.AccessDenied, match="requires TLS"):
        server.open(tls=False)


def test_a_trusted_certificate_for_another_name_is_refused(tmp_path):
    certificate, key = make_certificate(tmp_path, "elsewhere", "DNS:elsewhere.invalid")
    endpoint = Endpoint("127.0.0.1", 0)
    door = listener.Listener(endpoint, {}, listener.tls_context(endpoint, certificate, key, False), 1)
    door.open(lambda *_: None)
    with pytest.raises(replaydb.AccessDenied, match="mismatch"):
        replaydb.open(str(door.endpoint), token=WRONG, tls=certificate)
    door.close()


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.7", "node7.invalid", "localhost.invalid", "127.1"])
def test_off_loopback_both_sides_need_tls_unless_told_otherwise(host):
    """Only the rules are asked: nothing listens, connects or looks a name up."""
    endpoint = Endpoint.parse(f"{host}:1")
    with pytest.raises(replaydb.InvalidInput, match="needs TLS"):
        listener.tls_context(endpoint, None, None, no_tls=False)
    assert listener.tls_context(endpoint, None, None, no_tls=True) is None
    assert TcpAddress.of(str(endpoint), False, WRONG, None, 1).tls is True
    assert TcpAddress.of(str(endpoint), False, WRONG, False, 1).tls is False


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "localhost"])
def test_loopback_needs_no_tls(host):
    assert listener.tls_context(Endpoint.parse(host), None, None, no_tls=False) is None
    assert TcpAddress.of(f"replaydb://{host}", False, WRONG, None, 1).tls is False


@pytest.mark.parametrize("rest", ["", f"{WRONG}@localhost:1", f"localhost:1?token={WRONG}", "localhost:70000"])
def test_a_malformed_address_is_refused_without_being_repeated(rest):
    with pytest.raises(replaydb.InvalidInput, match="HOST:PORT") as caught:
        replaydb.open(f"replaydb://{rest}", token=WRONG)
    assert WRONG not in str(caught.value)


def test_a_server_without_the_token_learns_nothing_and_is_refused():
    heard = []

    def pretend():
        with listener.accept()[0] as connection:
            for _ in range(2):
                heard.append(connection.recv(4096))
                Channel(connection).send(handshake._Offer(os.urandom(32)))
            heard.append(connection.recv(4096))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=pretend)).start()
        url = f"replaydb://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(replaydb.AccessDenied, match="could not prove"):
            replaydb.open(url, token=WRONG)
        thread.join()
    key = TcpAddress.of(url, False, WRONG, None, 1).token.key
    assert heard[2] == b"" and WRONG.encode() not in b"".join(heard) and key not in b"".join(heard)


def test_a_first_connection_fails_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(replaydb.ConnectionFailed, match="Could not connect"):
            replaydb.open(f"replaydb://127.0.0.1:{unused.getsockname()[1]}", token=WRONG, reconnect=None)


def test_the_token_is_in_no_repr_log_or_pickle_and_yet_workers_get_in(server, monkeypatch):
    token = server.token.read_text().strip()
    assert server.token.stat().st_mode & 0o077 == 0
    with server.open(token=token) as db:
        address, pickled = db._connection.address, pickle.dumps(db["b"])
        assert token not in repr(db) + repr(address) + server.log.read_text() + server.banner
        assert token.encode() not in pickled and address.token.key not in pickled
        assert repr(address.token.key) not in repr(replace(address))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(len, [db["b"]]) == 1
    stranger = """
        import os, pickle
        buffer = pickle.loads(bytes.fromhex(sys.argv[1]))
        try:
            len(buffer)
        except replaydb.AccessDenied as error:
            print(error)
        os.environ["REPLAYDB_TOKEN_FILE"] = sys.argv[2]
        print(len(buffer))
    """
    refusal, length = run_python(stranger, pickled.hex(), server.token).splitlines()
    assert "does not carry its token" in refusal and length == "1"


def test_the_environment_gives_the_token_and_the_certificate(server, monkeypatch):
    monkeypatch.setenv("REPLAYDB_TOKEN_FILE", str(server.token))
    monkeypatch.setenv("REPLAYDB_TLS", str(server.certificate))
    with replaydb.open(f"replaydb://localhost:{server.port}") as db:
        assert list(db) == ["b"]
    done = run_cli("sql", server.url, "SELECT x + 41 FROM b")
    assert "42" in done.stdout, done.stderr


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionError:
        return True


def test_silent_connections_hold_up_nobody_and_are_limited(server):
    with ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            for _ in range(listener.MAX_STRANGERS + 20)
        ]
        with server.open() as db:
            assert len(db["b"]) == 1
        assert sum(map(is_closed, silent)) >= 20


def test_a_stranger_that_is_slow_or_long_winded_is_cut_off(monkeypatch):
    monkeypatch.setattr(listener, "GREETING_SECONDS", 0.5)
    door = listener.Listener(Endpoint("127.0.0.1", 0), {}, None, 1)
    door.open(lambda *_: None)
    with socket.create_connection(door.endpoint) as slow, socket.create_connection(door.endpoint) as long:
        long.sendall((2**20).to_bytes(4, "little"))
        slow.sendall(handshake.MESSAGE_BYTES.to_bytes(4, "little"))
        sent = []
        eventually(lambda: is_closed(slow) or sent.append(slow.send(b"x")))
        assert len(sent) < handshake.MESSAGE_BYTES
        eventually(lambda: is_closed(long))
    door.close()


def test_a_full_or_plain_server_says_so():
    key, done = TcpAddress.of("replaydb://localhost", False, WRONG, None, 1).token.key, threading.Event()
    door = listener.Listener(Endpoint("127.0.0.1", 0), {"write": key}, None, 1)
    door.open(lambda *_: done.wait())
    with socket.create_connection(door.endpoint) as first:
        assert handshake.knock(Channel(first), key, "the server") == "write"
        with pytest.raises(replaydb.ConnectionFailed, match="max-connections"):
            replaydb.open(str(door.endpoint), token=WRONG)
        with pytest.raises(replaydb.ConnectionFailed, match="--tls-cert"):
            replaydb.open(str(door.endpoint), token=WRONG, tls=True)
    done.set()
    door.close()


def test_serve_refuses_to_start_without_a_token_or_on_a_taken_port(server, tmp_path):
    path = tmp_path / "new.duckdb"
    for options, said in (([], "needs a token"), (["--token-file", server.token], "Cannot listen")):
        done = run_cli("serve", path, "--listen", f"127.0.0.1:{server.port}", *options)
        assert done.returncode and said in done.stderr and "Traceback" not in done.stderr
    assert not path.exists()
