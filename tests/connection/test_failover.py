"""Owners and workers are killed, and the living carry on."""

import os
import signal
import threading

import numpy as np
import pytest

import replaydb
from support import eventually, freeze, has_ended, kill, owner_pid


def column(db, query):
    return db.sql(query).column(0).to_pylist()


def test_uncommitted_rows_priorities_episodes_and_claims_outlive_the_owner(db, path):
    buffer, search, episodes = db.buffer("b", alpha=1), db.search("s"), db.episodes("e")
    writer, job = episodes.writer("env"), search.claim("A")
    ids = [buffer.add({"n": 0})]
    writer.reset(1.0)
    writer.step(0, 1.0, 2.0)
    db.flush()
    ids.append(buffer.add({"n": 1}))
    buffer.set_priorities(ids, [1, 0])  # applied, but hardly committed
    freeze(owner := owner_pid(path))
    ids.append(buffer.add({"n": 2}))  # never seen by this owner
    writer.step(0, 1.0, 3.0)
    kill(owner)

    assert buffer.get(ids)["n"].tolist() == [0, 1, 2]
    assert column(db, "SELECT _priority FROM b ORDER BY n") == [1, 0, 1]
    assert column(db, "SELECT status FROM meta.episodes") == ["open"]
    assert search.claim("A") is None
    writer.step(0, 1.0, 4.0, terminated=True)
    job.done(7)
    assert db.sql("SELECT status, length FROM meta.episodes").to_pylist() == [{"status": "terminated", "length": 3}]
    assert column(db, "SELECT status FROM meta.attempts") == ["done"]
    assert buffer.add({"n": 3}) not in ids


def test_threads_that_write_through_kills_lose_and_double_nothing(db, path):
    buffer, search, stop = db.buffer("b", fields={"n": "int64"}), db.search("s"), threading.Event()
    added, paid, errors = {}, [], []

    def work(first):
        try:
            for n in range(first, 10**9, 3):
                added[buffer.add({"n": n})] = n
                if n % 20 == 0:
                    search.evaluate(n, lambda action: paid.append(action) or 1.0)
                if stop.wait(0.001):
                    break
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work, args=(first,)) for first in range(3)]
    for thread in threads:
        thread.start()
    for _ in range(3):
        eventually(lambda enough=len(paid) + 5: len(paid) > enough or errors)  # noqa: B008
        kill(eventually(lambda: owner_pid(path)))
    stop.set()
    for thread in threads:
        thread.join()
    assert errors == []
    assert sorted(zip(*db.sql("SELECT _id, n FROM b").to_pydict().values(), strict=True)) == sorted(added.items())
    assert sorted(map(int, column(db, "SELECT action_str FROM meta.attempts"))) == sorted(paid) == sorted(set(paid))


def test_an_idle_writer_sends_its_rows_to_the_next_owner_unasked(db, path):
    buffer = db.buffer("b")
    buffer.add({"n": 0})
    freeze(owner := owner_pid(path))
    buffer.add({"n": 1})
    kill(owner)
    eventually(lambda: owner_pid(path))
    with replaydb.open(path, readonly=True) as reader:
        eventually(lambda: len(reader["b"]) == 2)


def test_a_claim_holds_while_its_holder_keeps_the_gil_and_the_owner_dies(db, path, spawn):
    holder = spawn(
        """
        import ctypes
        def in_c(action):
            print("in", flush=True)
            ctypes.PyDLL(None).getchar()  # PyDLL keeps the GIL
            return 5.0
        print(replaydb.open(sys.argv[1]).search("s").evaluate("A", in_c))
        """,
        path,
    )
    assert holder.stdout.readline() == "in\n"
    kill(owner_pid(path))
    search = db.search("s")
    with pytest.raises(replaydb.Timeout, match=str(holder.pid)):
        search.evaluate("A", lambda action: 6.0, timeout=1)
    holder.stdin.close()
    assert search.evaluate("A", lambda action: 6.0) == 5.0
    assert holder.stdout.read() == "5.0\n"
    assert column(db, "SELECT status FROM meta.attempts") == ["done"]


def test_a_dead_workers_action_is_handed_out_again_up_to_a_limit(db, path, spawn):
    search = db.search("s", max_attempts=2)
    with pytest.raises(ZeroDivisionError):
        search.evaluate("A", lambda action: 1 / 0)
    search.enqueue(["A", "B"])
    for with_owner in (False, True):
        worker = spawn(
            """
            db = replaydb.open(sys.argv[1])
            db.episodes("e").writer("env").reset(0.0)
            db.flush()
            db.search("s").evaluate("A", lambda action: print(flush=True) or input())
            """,
            path,
        )
        worker.stdout.readline()
        kill(*[owner_pid(path)] * with_owner, worker.pid)
    with pytest.raises(replaydb.GaveUp, match="2 workers have died"):
        search.evaluate("A", lambda action: 1.0)
    assert search.work(lambda action: 2.0) == 1
    assert column(db, "SELECT status FROM meta.attempts ORDER BY finished") == ["failed", "lost", "lost", "done"]
    assert column(db, "SELECT status FROM meta.episodes") == ["interrupted"] * 2
    assert db.search("s", max_attempts=3).evaluate("A", lambda action: 1.0) == 1.0


@pytest.mark.slow
def test_repeats_are_shared_by_processes_and_outlive_kills(db, path, spawn):
    draws = """
        def draw(action):
            print("drawing", flush=True)
            return float(input())
        print(replaydb.open(sys.argv[1]).search("s").evaluate("a", draw, repeats=4))
    """
    first = spawn(draws, path)
    first.stdin.write("1\n2\n"), first.stdin.flush()
    assert [first.stdout.readline() for _ in range(3)] == ["drawing\n"] * 3
    kill(first.pid, owner_pid(path))
    others = [spawn(draws, path) for _ in range(2)]
    for other in others:
        other.stdin.write("4.5\n" * 4), other.stdin.flush()
    printed = [other.communicate(timeout=60)[0].split() for other in others]
    assert [lines[-1] for lines in printed] == ["3.0"] * 2 and sum(lines.count("drawing") for lines in printed) == 2


def test_a_late_answer_cannot_overwrite(db, path):
    other = replaydb.open(path)
    job = other.search("s").claim("A")
    if (child := os.fork()) == 0:  # a child inherits the job, but not the claim
        try:
            job.done(1.0)
        except replaydb.ClaimLost:
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    other.close()
    kill(owner_pid(path))  # the claim's process lives on, so only a committed release can free it
    assert db.search("s").evaluate("A", lambda action: 2.0, timeout=5) == 2.0
    with pytest.raises(replaydb.Closed):
        job.done(1.0)
    assert db.search("s").lookup("A").score == 2.0


@pytest.mark.parametrize("in_process", [False, True])
def test_a_killed_run_resumes_exactly(path, spawn, in_process):
    run = spawn(
        f"""
        db = replaydb.open(sys.argv[1], in_process={in_process})
        db.buffer("five").extend({{"n": range(5)}})
        weighted, rng = db.buffer("weighted", alpha=1), np.random.default_rng(3)
        weighted.set_priorities(weighted.extend({{"n": range(3)}}), [1, 0, 3])
        db.buffer("five").sample(8, rng), db.buffer("five").sample(8, rng)
        db.search("s").record("A", 1.0, state={{"rng": rng}})
        print([db.buffer("five").sample(8, rng)["n"].tolist() for _ in range(2)], flush=True)
        input()
        """,
        path,
    )
    later_samples = run.stdout.readline().strip()
    kill(*{run.pid, owner_pid(path)})
    for _ in range(3):
        with replaydb.open(path, in_process=True) as db:
            assert db["five"].to_dict()["n"].tolist() == [0, 1, 2, 3, 4]
            rng, drawn = db.state["rng"], db["weighted"].sample(64, 0, prioritized=True)
            assert str([db["five"].sample(8, rng)["n"].tolist() for _ in range(2)]) == later_samples
            np.testing.assert_allclose(drawn.probabilities, np.array([0.25, 0, 0.75])[drawn["n"]])
            assert set(drawn["n"]) == {0, 2}
            assert db.check() == []


def test_adds_commit_unasked_and_no_owner_outlives_its_clients(path, spawn):
    run = spawn(
        """
        import time
        buffer = replaydb.open(sys.argv[1]).buffer("b")
        buffer.add({"n": 1})
        while buffer._connection._outbox.uncommitted:
            time.sleep(0.01)
        print(flush=True)
        input()
        """,
        path,
    )
    run.stdout.readline()
    owner = owner_pid(path)
    kill(run.pid)
    eventually(lambda: has_ended(owner))
    assert os.listdir(path.parent) == [path.name]
    with replaydb.open(path, in_process=True) as db:
        assert len(db["b"]) == 1


def test_an_owner_that_is_asked_to_end_hands_over(db, path):
    buffer = db.buffer("b")
    buffer.extend({"n": range(3)})
    os.kill(owner := owner_pid(path), signal.SIGTERM)
    while not has_ended(owner):
        buffer.set_priorities(buffer.ids(), 2)
    assert column(db, "SELECT _priority FROM b") == [2, 2, 2]


def test_a_population_outlives_the_owner_and_passes_on_when_its_worker_dies(db, path, spawn):
    search = db.search("s", version="v")
    assert search.evaluate_many([1, 2], lambda xs: kill(owner_pid(path)) or xs, state={"k": 1}) == [1, 2]
    code = "import replaydb, sys; replaydb.open(sys.argv[1])['s'].evaluate_many([2, 3, 4], lambda _: input('\\n'))"
    (worker := spawn(code, path)).stdout.readline()
    calls = []
    assert search.evaluate_many([4, 5, 3], lambda xs: calls.append(xs) or worker.kill() or xs) == [4, 5, 3]
    assert calls[0] == [5] and sorted(x for call in calls for x in call) == [3, 4, 5] and db.state["k"] == 1
    assert column(db, "SELECT action_str FROM meta.attempts WHERE status = 'lost' ORDER BY 1") == ["3", "4"]
