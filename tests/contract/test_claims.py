"""No action is paid for twice: evaluate, jobs and the queue."""

import math
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import replaydb
from support import start_python


def statuses(db):
    return db.sql("SELECT status FROM attempts ORDER BY started")["status"].to_pylist()


@pytest.mark.also_on("ray")
def test_evaluate_gives_fn_the_action_and_stores_its_fields_and_state(site):
    action = (1, 2)

    def fn(given):
        assert given is action
        return replaydb.Result(0.5, {"loads": [1.0, 2.0]}, state={"step": 7})

    assert site.db.search("s").evaluate(action, fn, {"tag": "x"}, on_policy=True) == 0.5
    (row,) = site.reopen().search("s").top_k(1).rows()
    assert (row["loads"].tolist(), row["tag"], row["on_policy"], site.db.state["step"]) == ([1, 2], "x", True, 7)


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_many_threads_pay_for_each_action_once(db):
    search, calls = db.search("s"), []

    def fn(action):
        calls.append(action)
        time.sleep(0.01)
        return action * 2

    with ThreadPoolExecutor(10) as pool:
        scores = list(pool.map(lambda n: search.evaluate(n // 5, fn), range(100)))
    assert scores == [n // 5 * 2 for n in range(100)] and sorted(calls) == list(range(20))


@pytest.mark.also_on("tcp")
def test_eight_processes_pay_for_an_action_once(db, tmp_path):
    code = """
        import os, pickle, time
        search = pickle.loads(bytes.fromhex(sys.argv[1]))
        def fn(action):
            with open(sys.argv[2], "a") as calls:
                calls.write("call\\n")
            time.sleep(0.5)
            return os.getpid()
        print(search.evaluate({"a": 1, "b": 2} if int(sys.argv[3]) % 2 else {"b": 2, "a": 1}, fn))
    """
    handle = pickle.dumps(db.search("s")).hex()
    workers = [start_python(code, handle, tmp_path / "calls", n) for n in range(8)]
    scores = {float(worker.communicate()[0]) for worker in workers}
    assert len(scores) == 1 and (tmp_path / "calls").read_text() == "call\n"


@pytest.mark.also_on("ray")
def test_when_fn_raises_the_attempt_is_logged_and_one_waiter_tries_again(db):
    search, started, calls = db.search("s"), threading.Event(), []

    def fn(action):
        calls.append(action)
        if len(calls) == 1:
            started.set()
            time.sleep(0.2)
            raise RuntimeError("out of licences")
        return 3

    with ThreadPoolExecutor(4) as pool:
        first = pool.submit(search.evaluate, "a", fn)
        started.wait(60)
        waiters = [pool.submit(search.evaluate, "a", fn) for _ in range(3)]
        with pytest.raises(RuntimeError, match="licences"):
            first.result()
        assert [waiter.result() for waiter in waiters] == [3, 3, 3] and len(calls) == 2
    assert statuses(db) == ["failed", "done"]
    assert "out of licences" in db.sql("SELECT error FROM attempts WHERE NOT final")["error"][0].as_py()


@pytest.mark.parametrize(
    ("fn", "error", "status"),
    [
        (lambda action: None, TypeError, "failed"),
        (lambda action: replaydb.Result("high", {"x": 1}), TypeError, "failed"),
        (lambda action: (_ for _ in ()).throw(KeyboardInterrupt()), KeyboardInterrupt, "released"),
    ],
)
def test_an_evaluation_that_gives_no_score_leaves_the_action_free(db, fn, error, status):
    search = db.search("s")
    with pytest.raises(error):
        search.evaluate("a", fn)
    assert search.lookup("a") is None and statuses(db) == [status]
    assert search.evaluate("a", lambda action: 2, timeout=0) == 2


def test_evaluate_does_not_wait_for_itself(db):
    search = db.search("s")
    with pytest.raises(replaydb.InvalidInput, match="itself"):
        search.evaluate("a", lambda action: search.evaluate(action, len))


@pytest.mark.also_on("tcp", "ray")
def test_a_claim_excludes_others_until_it_ends(db):
    search = db.search("s")
    job = search.claim([1, 2])
    assert job.action == [1, 2] and search.claim((1, 2)) is None and search.stats().running == 1
    assert statuses(db) == ["running"]
    with pytest.raises(replaydb.Timeout, match="evaluating the same action"):
        search.evaluate([1, 2], len, timeout=0.05)
    job.release()
    with search.claim([1, 2]) as second:
        with pytest.raises(replaydb.ClaimLost):
            job.done(1)
        second.done(2, {"n": 1})
    assert search.claim([1, 2]) is None and search.lookup([1, 2]).score == 2
    assert statuses(db) == ["released", "done"] and search.stats().running == 0


def test_fail_is_final_unless_it_asks_for_a_retry(db):
    search = db.search("s")
    search.claim("a").fail("flaky", retry=True)
    assert search.lookup("a") is None
    search.claim("a").fail("does not compile")
    assert search.lookup("a").status == "failed" and math.isnan(search.lookup("a").score)
    assert search.claim("a") is None


@pytest.mark.also_on("in_process", "tcp", "ray")
def test_closing_releases_claims(site):
    site.db.search("s").claim("a")
    with site.reopen().search("s").claim("a"):
        assert statuses(site.db) == ["released", "running"]


@pytest.mark.also_on("tcp", "ray")
def test_three_workers_that_enqueue_the_same_actions_make_two_jobs(site):
    search = site.db.search("s")
    search.record("known", 1)
    assert [search.enqueue(["A", "B", "known", "A"]) for _ in range(3)] == [2, 0, 0]
    search = site.reopen().search("s")
    assert search.stats().queued == site.db.sql("FROM queue").num_rows == 2
    jobs = [search.take(), search.take()]
    assert sorted(job.action for job in jobs) == ["A", "B"]
    with pytest.raises(replaydb.Timeout):
        search.take(timeout=0)
    jobs[0].done(1)
    jobs[1].release()
    assert search.work(len) == 1 and search.take() is None and search.stats().queued == 0


@pytest.mark.also_on("ray")
def test_the_worker_loop_gives_up_on_an_action_after_max_attempts(db):
    search, calls = db.search("s", max_attempts=2), []
    search.enqueue([0, 1, 2])
    assert search.work(lambda n: calls.append(n) or 1 / n) == 2
    assert sorted(calls) == [0, 0, 1, 2] and search.lookup(0) is None and search.stats().queued == 1
    assert db.search("s", max_attempts=3).work(float) == 1
