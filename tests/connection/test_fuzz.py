"""No message crashes the owner, hangs it or spoils a commit."""

import os
import random
import socket
from contextlib import suppress

import msgspec
import numpy as np
import psutil
import pytest

import replaydb
from replaydb._core import platform
from replaydb._kernel import protocol as p
from replaydb._transport.election import Seat
from replaydb._transport.wire import Broken, Channel
from support import owner_pid

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", 1)))
REPLIES = msgspec.msgpack.Decoder(p.Reply)
ODD = {
    int: [0, 1, -1, 2, 255, 1000, 2**31, 2**53, 2**62, 2**63, -(2**63), 2**64 - 1],
    float: [0.0, -1.0, 1e-320, 0.05, 1e308, -np.inf, np.inf, np.nan],
    str: ["", "b", "s", "e", "\0", "a'\"", "é" * 40, "x" * 70_000, "float64", "text", "uint8", "_id", "score", "open"],
    bytes: [b"", b"\0", b"\xff" * 8, b"\xff" * 16, bytes(8), b"{", b"[1]", b"\x90"],
    bool: [True, False],
}


def recorded(db):
    """The envelopes of a session that uses every part of the store."""
    link, envelopes = db._connection._link, []
    exchange = link.exchange
    link.exchange = lambda hello, envelope, patience: envelopes.append(envelope) or exchange(hello, envelope, patience)
    buffer = db.buffer("b", budget="1MB", score="x", keep_best=1)
    columns = {"x": [1.0, 2.0], "t": ["a", "b"], "v": np.ones((2, 3), np.float16), "f": [True, False]}
    buffer.set_priorities(ids := buffer.extend(columns), 2)
    buffer.stage(columns), buffer.refresh(), buffer.get(ids), buffer.top_k(1, "x > ?", [0]), list(buffer.batches(1))
    (
        buffer.sample(2, 0, True),
        buffer.wait(),
        buffer.stats(),
        db.stats(),
        db.sql("SELECT ?", [1], tables={"t": {"a": [1]}}),
    )
    db.buffer("d", fields={"r": ("int32", (None, 2)), "z": replaydb.Field("uint8", (4,), True)}).add(
        {"r": np.ones((2, 2), np.int32), "z": np.ones(4, np.uint8)}
    )
    db.buffer("v", capacity=2, embedding="v").extend({"v": np.eye(3, 8, dtype=np.float32)})
    db["v"].nearest(np.ones(8))
    search = db.search("s", reference=2, capacity=5)
    search.record("A", 1, {"u": [1, 2]}, True, state={"k": 1}), search.evaluate("A", len, on_policy=True)
    search.enqueue(["B", "C"]), search.work(len), search.claim("D").release(), search.lookup("A"), search.recent(2)
    with db.episodes("e", capacity=20, frame_stack=2).writer("env") as writer:
        writer.reset(np.zeros((2, 2))), writer.step(0, 1.0, np.zeros((2, 2)))
    db["e"].sample(1, n_step=2), db.state.update(k=db.state["k"]), list(db.state), db["d"].clear()
    buffer.update(ids, {"x": [3.0, 4.0]}), buffer.delete(ids[:1])
    len(buffer)
    del link.exchange
    spooled = next(write for envelope in envelopes for write in envelope.writes)
    extra = [p.Spool("t", 0, spooled), p.ApplySpool("t", 1), p.NextPage("t"), p.Cancel("t"), p.Admit("b", 1, 0)]
    return [e for e in envelopes if e.writes or e.request] + [p.Envelope(0, 1, [], request) for request in extra]


def mutated(value, rng):
    """The value with one part changed, mostly to another of its type, so that it gets past the decoder."""
    if isinstance(value, list | dict) and value and rng.random() < 0.92:
        tagged = isinstance(value, list) and len(value) > 1 and str(value[0]).istitle()
        key = rng.choice(list(value) if isinstance(value, dict) else range(tagged, len(value)))
        value = value.copy()
        value[key] = mutated(value[key], rng)
        return value
    if isinstance(value, list):
        return rng.choice([[], value * 2, value[:-1]])
    if isinstance(value, bytes) and value and rng.random() < 0.7:
        with suppress(msgspec.DecodeError, ValueError, TypeError):  # a layout is a message of its own
            if isinstance(inner := msgspec.msgpack.decode(value), list):
                return msgspec.msgpack.encode(mutated(inner, rng))
        spoiled = bytearray(value)
        for _ in range(rng.choice([1, 1, 8])):
            spoiled[rng.randrange(len(value))] = rng.choice([0, 1, 2, 0x7F, 0x80, 0xFF])
        return bytes(spoiled)
    return rng.choice(ODD[type(value) if type(value) in ODD and rng.random() < 0.9 else rng.choice(list(ODD))])


def framed(body):
    return len(body).to_bytes(4, "little") + body


class Peer:
    """A client of the test's own owner that sends whatever it is given."""

    def __init__(self, path):
        self.seat, self.applied = Seat(path.resolve()), 0
        self.hello = p.Hello(p.VERSION, "fuzz", "fuzz", platform.process_identity(os.getpid()))

    def connect(self, greet=True):
        self.channel = Channel(platform.connect_privately(self.seat.socket))
        self.channel.socket.settimeout(60)
        if greet:
            self.channel.send(self.hello)
            self.channel.receive(msgspec.msgpack.Decoder(p.Welcome))

    def ask(self, writes, request, again=False):
        try:
            self.channel.send([0, self.applied + 1, writes, request, again])
            reply = self.channel.receive(REPLIES)
        except (Broken, ConnectionError):
            self.channel.close()
            self.connect()
            return None
        self.applied = reply.applied
        return reply


@pytest.fixture
def peer(db, path):
    peer, owner = Peer(path), owner_pid(path)
    yield peer
    peer.connect()
    peer.ask([], p.Goodbye())
    peer.channel.close()
    assert owner_pid(path) == owner


def test_malformed_and_oversized_frames_end_only_their_own_connection(db, path, peer):
    rng, owner = random.Random(0), psutil.Process(owner_pid(path))
    valid = [msgspec.msgpack.encode(envelope) for envelope in recorded(db) if envelope.request]
    frames = [b"\xff" * 4, (2**30).to_bytes(4, "little") + b"x", framed(b""), framed(b"\xdd\xff\xff\xff\xff")]
    frames += [framed(b"\x94\x00\x01\xdd\x7f\xff\xff\xff"), framed(b"\x81\xa1x" + b"\x91" * 4000)]
    query = msgspec.msgpack.encode([0, 1, [], ["Query", "t", "SELECT ?", ["X"], {}, 1]])
    frames += [framed(query.replace(b"\xa1X", b"\x91" * depth + b"\x01")) for depth in (900, 200_000)]
    for _ in range(300):
        body = rng.choice(valid)
        cut = rng.randrange(len(body))
        frames.append(rng.choice([rng.randbytes(cut), framed(body)[:cut], framed(body[:cut] + rng.randbytes(9))]))
    memory = owner.memory_info().rss
    for frame in frames:
        for greet in (False, True):
            peer.connect(greet)
            with suppress(ConnectionError), peer.channel.socket as connection:
                connection.sendall(frame)
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
                while connection.recv(2**16):  # a hang would be a TimeoutError
                    pass
    assert owner.memory_info().rss < memory + 100e6
    db["b"].add({"x": 1.0})


@pytest.mark.parametrize("seed", SEEDS)
def test_well_formed_nonsense_spoils_no_commit(path, seed):
    rng, peer = random.Random(seed), Peer(path)
    with replaydb.open(path) as db:
        messages = [msgspec.msgpack.decode(msgspec.msgpack.encode(e))[2:4] for e in recorded(db)]
        messages += [message for message in messages if message[0]] * 3
        good, owner, answered = db.buffer("good"), owner_pid(path), 0
        peer.connect()
        for n in range(1200):
            writes, request = rng.choice(messages)
            if request and len(request) > 2 and request[0] in ("Record", "Claim", "Take"):
                request = [*request[:2], f"token{rng.randrange(200)}", *request[3:]]
            writes, request = (mutated(writes, rng), None) if writes else ([], mutated(request, rng))
            reply = peer.ask(writes, request, rng.random() < 0.1)
            answered += reply is not None
            assert reply is None or reply.fault is None, (writes, request)
            if n % 40 == 0:
                good.add({"n": n})
                good.flush()
        peer.ask([], p.Goodbye())
        peer.channel.close()
        assert answered > 400  # the others did not get past the decoder
        assert owner_pid(path) == owner
    with replaydb.open(path, in_process=True) as db:
        assert db["good"].to_dict()["n"].tolist() == list(range(0, 1200, 40))
        assert all(len(db[name]) >= 0 for name in db)  # each still loads
