"""A search ranks all that it knows, keeps what was paid for, and lets no withdrawn result stand."""

import math
from datetime import UTC, datetime

import numpy as np
import pytest

import replaydb
from replaydb import Result


def actions(batch):
    return batch["action"].tolist()


@pytest.mark.parametrize("goal", ["max", "min"])
@pytest.mark.also_on("ray")
def test_the_best_are_the_best_of_all_through_evictions_and_corrections(site, goal):
    scores, sign = np.random.default_rng(0).permutation(90) + 1.0, 1 if goal == "min" else -1
    search = site.db.search("s", goal=goal, capacity=6, keep_best=0, evict="fifo")
    search.record_many(range(60), scores[:60], {"n": range(60)}, on_policy=True)
    for n in range(60, 90, 10):
        assert actions(search.top_k(12)) == (sign * scores[:n]).argsort()[:12].tolist()
        search.record_many(range(n, n + 10), scores[n : n + 10], {"n": range(n, n + 10)}, on_policy=True)
    order = (sign * scores).argsort().tolist()
    search.invalidate(order[:3])
    search.record(order[3], math.nan)
    search.record(order[-1], -sign * 1000, on_policy=True)
    search.record("test only", -sign * 9999, lookup_only=True)
    order = [order[-1], *order[4:-1]]
    for opened in (lambda: site.db, site.reopen):
        search = opened()["s"]
        top = search.top_k(12)
        assert actions(top) == top["n"].tolist() == order[:12] and top["on_policy"].all()
        assert top["score"][0] == search.stats().best and sorted(actions(search.replay(9))) == sorted(order[:9])
        assert search.baseline(1, 3) == pytest.approx(top["score"][:5].mean())
        assert actions(search.top_k(4, "n % ? = 0", [2])) == [n for n in order if n % 2 == 0][:4]
    search.clear()
    assert actions(search.top_k(2**40)) == order and len(search.top_k(0)) == 0


@pytest.mark.parametrize("capacity", [None, 2])
def test_conditions_and_expressions_give_the_same_whatever_was_evicted(db, capacity):
    search = db.search("s", capacity=capacity, keep_best=0, reference=10)
    assert len(search.top_k(1, "unseen > 0")) == len(search.top_k(1, by="unseen")) == 0
    search.record_many([{"d": n} for n in range(6)], [9, 9, 8, 1, 2, 3], {"cost": [5, 4, 1, 0, 0, 0]})
    search.record({"d": 0}, 9)
    assert search.top_k(3, "params.d < 4 AND status = 'done'")["cost"].tolist() == [5, 4, 1]
    assert search.top_k(2, "s.cost > ?", [2, 0], by="score - ? * cost")["cost"].tolist() == [1, 4]
    assert sorted(search.replay(5, threshold=0.85, where="cost > 0")["cost"]) == [4, 5]
    with pytest.raises(replaydb.QueryFailed, match="unseen"):
        search.top_k(1, "unseen > 0")


def test_many_results_are_ranked_as_few_are(db):
    scores = np.random.default_rng(1).integers(0, 900, 5000)
    search = db.search("s", capacity=5)
    search.record_many(range(5000), scores)
    assert actions(search.top_k(30)) == (-scores).argsort(kind="stable")[:30].tolist()


@pytest.mark.also_on("ray")
def test_elites_outlive_eviction(db):
    search = db.search("s", niche="cell", keep_best=1, capacity=3)
    search.record_many(range(12), range(12), {"cell": [n % 6 for n in range(12)]})
    assert actions(search.elites()) == [11, 10, 9, 8, 7, 6]
    search.invalidate([10])
    assert actions(search.elites()) == [11, 9, 8, 7, 6, 4]


@pytest.mark.also_on("ray")
def test_an_integer_and_its_float_are_different_actions_in_every_call(site):
    search, whole, real = site.db.search("s"), {"f": [1]}, {"f": np.ones(1)}
    assert search.enqueue([whole, real]) == 2 and search.cancel([real]) == 1 and search.enqueue([real]) == 1
    assert search.work(lambda action: isinstance(action["f"][0], float)) == 2
    search.record("child", 2, parents=[real])
    search = site.reopen()["s"]
    assert [search.evaluate(action, pytest.fail) for action in (whole, real)] == [0, 1]
    assert search.lineage("child")["action_str"].tolist() == ['"child"', '{"f":[1.0]}']
    assert search.invalidate([whole]) == 1 and (whole in search, real in search) == (False, True)


@pytest.mark.filterwarnings("error")
def test_a_result_that_never_enters_the_pool_is_kept_whole(site):
    search, fields, long = site.db.search("s", capacity=3), {"log": "x" * 5000}, "y" * 70_000
    search.record(long, math.nan, fields)
    search.record_many(["many"], [math.nan], {"log": [fields["log"]]})
    search.claim("job").done(math.nan, fields)
    search.evaluate("aside", lambda action: Result(1, fields), replay=False)
    search = site.reopen()["s"]
    assert search.history()["log"].tolist() == [fields["log"]] * 4 and long in actions(search.history())


@pytest.mark.also_on("ray")
def test_a_list_may_change_its_length(site):
    search = site.db.search("s", capacity=3, keep_best=0)
    other = site.db["s"]
    curves = [[3, 2, 1], [4, 5, 6], [7], [], [0.5, 1.5], np.arange(4.0), [8, 9, 10]]
    for n, curve in enumerate(curves):
        (other if n in (1, 6) else search).evaluate(n, lambda n, curve=curve: Result(n, {"curve": curve}))
    search.record_many(["a", "b"], [0, 0], {"points": [[[1, 2]], [[0.5, 1], [2, 3]]]})
    search = site.reopen()["s"]
    assert [list(search.lookup(n).fields["curve"]) for n in range(7)] == [list(curve) for curve in curves]
    assert search.lookup("b").fields["points"].tolist() == [[0.5, 1], [2, 3]]


def test_a_declared_shape_and_an_embedding_stay_as_they_are(db):
    for search in (db.search("d", fields={"v": ("float64", (2,))}), db.search("e", embedding="v")):
        search.record("a", 1, {"v": [1.0, 2.0]})
        with pytest.raises(replaydb.InvalidInput, match="shape"):
            search.record("b", 1, {"v": [1.0, 2.0, 3.0]})


@pytest.mark.parametrize(
    ("options", "lost"),
    [
        ({"state": {"f": {1}}}, "its state"),
        ({"parents": [{1}]}, "its parents"),
        ({"fields": {"n": 1, "f": {1}}}, "the field"),
    ],
)
def test_a_job_keeps_its_score_and_the_rest_when_a_part_is_refused(db, options, lost):
    search = db.search("s")
    with pytest.raises(replaydb.InvalidInput, match=f"recorded without {lost}"), search.claim("a") as job:
        job.done(Result(0.7, {"m": 2}), **{"fields": {"n": 1}} | options)
    assert search.lookup("a") == Result(0.7, {"n": 1, "m": 2}) and dict(db.state) == {}


@pytest.mark.also_on("ray")
def test_invalidate_covers_the_running_jobs_whose_results_it_would_have_withdrawn(db):
    search = db.search("s")
    search.record({"d": 0}, 99, {"gpu": "bad"})
    jobs = [search.claim({"d": n}) for n in range(1, 5)]
    assert (
        search.invalidate(where="score > ? AND gpu = 'bad' AND (action ->> 'd')::INT < 9", params=[50], requeue=True)
        == 1
    )
    assert search.invalidate([{"d": 4}]) == 0
    later = search.claim({"d": 5})
    for job, score in [(jobs[0], 99), (jobs[3], 1)]:
        with pytest.raises(replaydb.ClaimLost, match="invalidate"), job:
            job.done(score, {"gpu": "bad"}, state={"best": score})
    jobs[1].done(2, {"gpu": "bad"}), jobs[2].done(60, {"gpu": "good", "new": 1}), later.done(70, {"gpu": "bad"})
    assert search.top_k(9)["score"].tolist() == [70, 60, 2] and dict(db.state) == {}
    assert search.work(lambda action: 0) == 2 and search.lookup({"d": 4}) is None
    withdrawn = db.sql("SELECT score FROM meta.attempts WHERE status = 'withdrawn' ORDER BY 1")
    assert withdrawn["score"].to_pylist() == [1, 99, 99]


@pytest.mark.parametrize(
    ("where", "result", "stands"),
    [
        ("status = 'failed'", math.nan, False),
        ("status = 'failed'", 1, True),
        ("_time < $now", 1, False),
        ("params.x = 1 AND late.n > 0", Result(1, {"late": {"n": 1}}), False),
        ("never_seen > 0", 1, True),
    ],
)
def test_a_condition_is_tested_on_the_result_when_it_arrives(db, where, result, stands):
    search = db.search("s")
    job = search.claim({"x": 1})
    search.invalidate(where=where, params={"now": datetime.now(UTC)} if "$" in where else None)
    if stands:
        job.done(result)
    else:
        with pytest.raises(replaydb.ClaimLost):
            job.done(result)
    assert (search.lookup({"x": 1}) is not None) == stands


def test_a_draw_falls_with_the_draws_before_it(db):
    search = db.search("s", goal={"a": "max", "b": "min"})
    search.record("x", {"a": 99, "b": 1})

    def draw(action):
        search.invalidate(where="a > 50")
        return {"a": 1, "b": 1}

    with pytest.raises(replaydb.ClaimLost):
        search.evaluate("x", draw, repeats=2)
    assert search.lookup("x") is None and search.stats().running == 0
