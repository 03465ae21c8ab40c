"""Workers whose evaluations take no time are served together, with the same promises as when served alone."""

import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

import replaydb
from replaydb import _platform
from replaydb import _protocol as p
from replaydb._connection.election import Seat
from replaydb._connection.hosting.server import Server
from replaydb._connection.wire import Channel
from replaydb._engine.engine import Engine
from support import eventually, kill, owner_pid

KILLS = 3 * int(os.environ.get("FUZZ_SEEDS", 1))
REPLIES = msgspec.msgpack.Decoder(p.Reply)

WORKER = """
    import itertools, os, select
    me, paid = int(sys.argv[2]), os.open(sys.argv[3], os.O_WRONLY | os.O_APPEND)

    def pay(action):
        os.write(paid, b"%d\\n" % action)
        return 2.0 * action

    with replaydb.open(sys.argv[1]) as db:
        search = db["s"]
        for n in itertools.count():
            action = 10 * n + (me if n % 8 else 0)  # now and then they all want the same one
            assert search.evaluate(action, pay) == 2.0 * action
            if select.select([sys.stdin], [], [], 0)[0]:
                break
"""


def test_a_crowd_pays_for_nothing_twice_and_loses_nothing_when_its_owner_is_killed(db, path, spawn):
    search, paid, rng = db.search("s", capacity=50), path.with_name("paid"), random.Random(0)
    paid.touch()
    workers = [spawn(WORKER, path, me, paid) for me in range(1, 5)]
    for _ in range(KILLS):
        enough = paid.stat().st_size + 3000
        eventually(lambda: paid.stat().st_size > enough)  # noqa: B023
        time.sleep(rng.uniform(0, 0.1))
        kill(owner_pid(path))
    for worker in workers:
        worker.stdin.close()
    assert [worker.wait(60) for worker in workers] == [0] * 4
    actions = sorted(map(int, paid.read_text().split()))
    history = db.sql("SELECT action_str::INT AS action, score FROM history.s ORDER BY 1").to_pydict()
    assert history == {"action": actions, "score": [2.0 * action for action in actions]}
    assert search.stats().running == 0


@pytest.fixture
def connect(path):
    """Makes bare connections to a server in this process, whose threads can be seen."""
    with replaydb.open(path) as db:
        db.search("s")
    seat = Seat(path.resolve())
    seat.take("owner", 30, lambda: None)
    server, channels = Server(Engine(path.resolve(), 2**28), seat, lambda _: True), []
    (accepting := threading.Thread(target=server.run)).start()

    def connect():
        channels.append(channel := Channel(_platform.connect_privately(seat.socket)))
        channel.socket.settimeout(30)
        channel.send(p.Hello(p.VERSION, f"client {len(channels)}", "", _platform.process_identity(os.getpid())))
        channel.receive(msgspec.msgpack.Decoder(p.Welcome))
        return channel

    yield connect
    for channel in channels:
        channel.close()
    server.stop()
    accepting.join(30)


_numbers = itertools.count()


def claim(action=None, wait=0):
    number = next(_numbers)
    return p.Envelope(0, 1, [], p.Claim("s", f"token {number}", action or b"%d" % number, wait))


def ask(channel, envelope):
    channel.send(envelope)
    return channel.receive(REPLIES).result


def gather(channels):
    def has_gathered():
        for channel in channels * 10:
            assert isinstance(ask(channel, claim()), p.Granted)
        return any(thread.name == "replaydb-crowd" for thread in threading.enumerate())

    eventually(has_gathered)


def test_half_a_message_holds_up_nobody_else(connect):
    slow, *others = channels = [connect() for _ in range(3)]
    gather(channels)
    body = msgspec.msgpack.encode(claim())
    slow.socket.sendall(len(body).to_bytes(4, "little") + body[:5])
    gather(others)
    slow.socket.sendall(body[5:])
    assert isinstance(slow.receive(REPLIES).result, p.Granted)


def test_a_member_that_waits_for_anothers_claim_gets_it_once_that_is_released(connect):
    holder, waiter = channels = [connect() for _ in range(2)]
    ask(holder, first := claim(b'"wanted"'))
    gather(channels)
    waiter.send(claim(b'"wanted"', wait=30))
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(waiter.receive, REPLIES)
        assert isinstance(ask(holder, claim()), p.Granted)
        ask(holder, p.Envelope(0, 1, [p.EndClaim("s", first.request.token, "released", None)], None))
        assert isinstance(answer.result().result, p.Granted)


def test_the_crowds_thread_ends_when_it_is_quiet_and_its_members_are_still_served(connect):
    gather(channels := [connect() for _ in range(2)])
    eventually(lambda: all(thread.name != "replaydb-crowd" for thread in threading.enumerate()))
    assert all(isinstance(ask(channel, claim()), p.Granted) for channel in channels)
