"""Edits and leases take effect once, whoever dies and whichever answer is lost."""

import itertools
import os
import random
import signal
import threading

import pytest

import replaydb
from connection.test_interrupts import interrupted
from replaydb._features.queues import messages as queue_messages
from replaydb._kernel import protocol as p
from replaydb._transport.link import LinkDown
from support import eventually, kill, owner_pid


def fill(db, groups=3, **settings):
    queue = db.buffer("q", group_by="g", group_size=2, fields={"g": int, "r": float}, **settings)
    queue.extend({"g": [group for group in range(1, groups + 1) for _ in range(2)]})
    return queue


@pytest.mark.slow
@pytest.mark.parametrize("in_process", [False, True])
def test_a_killed_trainers_group_is_served_again_and_a_finished_one_never(path, spawn, in_process):
    trainer = spawn(
        """
        db = replaydb.open(sys.argv[1], in_process=sys.argv[2] == "True")
        queue = db.buffer("q", group_by="g", group_size=2)
        queue.extend({"g": [1, 1, 2, 2, 3, 3]})
        queue.take(1).done(state={"step": 1})
        lease = queue.take(1)
        print(lease.batch["g"][0], flush=True)
        input()
        """,
        path,
        in_process,
    )
    assert trainer.stdout.readline() == "2\n"
    kill(*{trainer.pid, owner_pid(path)})
    with replaydb.open(path, in_process=True) as db:
        assert db["q"].take(2, timeout=10).batch["g"].tolist() == [2, 2, 3, 3]
        assert dict(db.state) == {"step": 1} and len(db["q"]) == 4 and db.check() == []


@pytest.mark.slow
def test_leases_and_uncommitted_edits_outlive_the_owner(db, path):
    queue = fill(db, 4)
    ids, lease = queue.ids(), queue.take(1)
    queue.delete(ids[2])
    queue.update(ids[4:], {"r": 1.0})
    kill(owner_pid(path))
    with replaydb.open(path) as other:
        assert other["q"].take(2, timeout=10).batch["g"].tolist() == [3, 3, 4, 4]
    lease.done(state={"step": 1})
    kill(owner_pid(path))
    assert list(queue) == [{"g": g, "r": 1.0} for g in (3, 3, 4, 4)] and db.state["step"] == 1


def lose_one_answer(db, monkeypatch, kind, meanwhile):
    """The next message of this kind is carried out, and then its connection drops."""
    link = db._connection._link
    exchange = link.exchange

    def dropping(hello, envelope, *rest):
        reply = exchange(hello, envelope, *rest)
        if any(isinstance(message, kind) for message in (*envelope.writes, envelope.request)):
            monkeypatch.setattr(link, "exchange", exchange)
            meanwhile()
            raise LinkDown("dropped")
        return reply

    monkeypatch.setattr(link, "exchange", dropping)


def test_a_lost_answer_repeats_nothing_and_the_caller_still_learns_the_outcome(db, path, monkeypatch):
    queue = fill(db, 5, capacity=12, evict="none")
    ids = queue.ids()
    with replaydb.open(path) as other:
        theirs = other["q"]
        lose_one_answer(db, monkeypatch, p.Update, lambda: theirs.update(ids[0], {"r": 2.0}))
        assert queue.update(ids[:2], {"r": 1.0}) == 2 and queue.get(ids[:2])["r"].tolist() == [2, 1]

        lose_one_answer(db, monkeypatch, p.Delete, lambda: theirs.extend({"g": [5, 5]}))
        assert queue.delete(where="g = 5") == 2 and len(queue.ids("g = 5")) == 2

        lose_one_answer(db, monkeypatch, queue_messages.LeaseRoom, lambda: None)
        queue.extend({"g": [6, 6]}, timeout=0)

        their_leases = []
        lose_one_answer(db, monkeypatch, queue_messages.LeaseRows, lambda: their_leases.append(theirs.take(1)))
        lease = queue.take(1)
        assert lease.batch["g"].tolist() == [1, 1] and len(db.sql("FROM meta.leases")) == 2

        lose_one_answer(db, monkeypatch, queue_messages.FinishLease, lambda: other.state.update(step=2))
        lease.done(state={"step": 1})
        assert db.state["step"] == 2 and len(queue) == 10

        lease = queue.take(1)
        other.drop("q")
        lose_one_answer(db, monkeypatch, queue_messages.FinishLease, lambda: None)
        with pytest.raises(replaydb.ClaimLost):
            lease.done(state={"step": 3})
        assert db.state["step"] == 2


@pytest.mark.slow
def test_a_dead_writers_room_is_given_to_others(db, path, spawn):
    queue = fill(db, 1, capacity=4, evict="none")
    writer = spawn(
        """
        db = replaydb.open(sys.argv[1])
        db._connection.stage = lambda *rows: input("has room\\n")
        db["q"].extend({"g": [2, 2]})
        """,
        path,
    )
    assert writer.stdout.readline() == "has room\n"
    kill(owner_pid(path))
    with pytest.raises(replaydb.Timeout):
        queue.extend({"g": [3, 3]}, timeout=0.3)
    kill(writer.pid)
    queue.extend({"g": [3, 3]}, timeout=30)


@pytest.mark.slow
def test_ctrl_c_anywhere_leaves_each_group_whole_and_finished_once(db):
    queue, keys, rng = fill(db, 0, capacity=1000, evict="none"), itertools.count(), random.Random(0)
    added, leases = [], []

    def add():
        added.append(next(keys))
        queue.extend({"g": [added[-1]] * 2}, priorities=2)

    def consume():
        leases.append(lease := queue.take(1, timeout=10))
        lease.done(state={"done": [*db.state.get("done", []), int(lease.batch["g"][0])]})

    def score():
        queue.update(queue.ids()[-2:], {"r": rng.random()})

    for call in (add, score, consume):
        add(), call()
        places = interrupted(call)
        for at in rng.sample(range(1, places + 1), 25):
            add()
            interrupted(call, at)
            while leases:
                leases.pop().release()
    assert len(db.sql("SELECT g FROM q GROUP BY g HAVING count(*) != 2 OR count(DISTINCT r) > 1 OR count(r) = 1")) == 0
    done, held = db.state["done"], set(queue.to_dict()["g"].tolist())
    assert len(set(done)) == len(done) and not held.intersection(done)
    assert len(set(added) - held - set(done)) <= 25  # only an interrupted add may be missing
    eventually(lambda: len(db.sql("FROM _replaydb.leases WHERE room_rows > 0")) == 0)


@pytest.mark.parametrize("edit", ["delete", "update"])
def test_an_edit_waits_for_the_row_that_another_client_must_send_again(db, path, spawn, edit):
    buffer = db.buffer("b", fields={"n": int})
    writer = spawn(
        """
        buffer = replaydb.open(sys.argv[1])["b"]
        buffer.add({"n": 0}), buffer.flush()
        row = buffer.add({"n": 1})
        len(buffer), print(row, flush=True), input(), buffer.flush(), print(flush=True), input()
        """,
        path,
    )
    owner, row = owner_pid(path), int(writer.stdout.readline())
    os.kill(writer.pid, signal.SIGSTOP)
    kill(owner)
    assert len(buffer) > 0  # which starts the next owner
    threading.Timer(0.3, os.kill, (writer.pid, signal.SIGCONT)).start()
    assert (buffer.delete([row]) if edit == "delete" else buffer.update([row], {"n": [2]})) == 1
    print(file=writer.stdin, flush=True)
    writer.stdout.readline()
    assert buffer.to_dict()["n"].tolist() == ([0] if edit == "delete" else [0, 2])
