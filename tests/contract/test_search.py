"""Recording, the ledger, ranks and replay."""

import math

import numpy as np
import pytest

import replaydb
from frequencies import follows


def actions(batch):
    return batch["action"].tolist()


def test_actions_that_mean_the_same_share_a_key_and_others_do_not(db):
    search = db.search("s")
    distinct = [[1, 11], [11, 1], "1", 1, True, None, 1.0, {"a": 1, "b": [2.5]}, 0.1]
    for score, action in enumerate(distinct):
        search.record(action, score)
    assert [search.lookup(action).score for action in distinct] == list(range(9))
    for alias, score in [((1, 11), 0), (np.array([11, 1], "u1"), 1), (np.half(1), 6), ({"b": (2.5,), "a": 1}, 7)]:
        assert search.lookup(alias).score == score and alias in search
    best = search.top_k(2)
    assert best["action_str"].tolist() == ["0.1", '{"a":1,"b":[2.5]}'] and actions(best) == distinct[:-3:-1]
    assert db.sql("SELECT score FROM s WHERE (action ->> 'a') = '1'")["score"].to_pylist() == [7]


def test_minus_one_is_a_score_like_any_other(db):
    search = db.search("s")
    search.record("a", -1)
    assert search.evaluate("a", lambda action: 1 / 0) == -1
    assert (search.lookup("a").status, search.lookup("b")) == ("done", None)


@pytest.mark.also_on("ray")
def test_recording_again_replaces_the_score_and_the_fields_given(site):
    search = site.db.search("s", reference=100)
    search.record("a", 50, {"use": np.array([0.5, 0.25]), "note": "first"})
    search.record("b", 70)
    row_id = search.top_k(2).ids[1]
    search.record("a", 90, {"note": "second"})
    for found in (search, None):
        found = found or site.reopen().search("s")
        best = found.top_k(1)
        assert (best.ids[0], best["score"][0], best["rank"][0], best["note"][0]) == (row_id, 90, 0.9, "second")
        assert best["use"].tolist() == [[0.5, 0.25]]
        assert (found.lookup("a").score, len(found), found.stats().evaluated) == (90, 2, 2)


@pytest.mark.also_on("ray")
def test_nan_counts_as_tried_and_is_never_best(site):
    search = site.db.search("s")
    search.record("nan", 5)
    for action, score in {"one": 1, "nan": math.nan, "inf": math.inf, "-inf": -math.inf}.items():
        search.record(action, score)
    search = site.reopen().search("s")
    assert search.top_k(9)["score"].tolist() == [math.inf, 1, -math.inf] and search.stats().evaluated == 4
    assert search.lookup("nan").status == "failed" and math.isnan(search.evaluate("nan", lambda action: 1 / 0))
    ledger = site.db.sql("SELECT score, status FROM ledger ORDER BY score DESC").to_pydict()
    assert ledger == {"score": [math.inf, 1, -math.inf, None], "status": ["done"] * 3 + ["failed"]}


def test_the_ledger_outlives_eviction(site):
    search = site.db.search("s", capacity=1, keep_best=0)
    long = list(range(1000))
    search.evaluate(long, lambda action: 3)
    first_id = search.ids()[0]
    search.evaluate("b", lambda action: 4)
    search = site.reopen().search("s")
    assert long not in search and search.evaluate(long, lambda action: 1 / 0) == 3
    assert (len(search), search.stats().evaluated) == (1, 2) and search.stats().ledger_bytes > 0
    assert site.db.sql("SELECT json_array_length(action_str) AS n FROM ledger ORDER BY score")["n"][0].as_py() == 1000
    search.record(long, 5)
    assert search.ids().tolist() == [first_id]


@pytest.mark.also_on("ray")
def test_ranks_follow_the_goal_and_the_reference(db):
    search = db.search("s", goal="min")
    search.record_many(["a", "b", "c", "d"], [4, 2, 0, -1])
    assert np.isnan(search.top_k(4)["rank"]).all() and db.sql("FROM s WHERE rank IS NULL").num_rows == 4
    db.search("s", reference=2)
    assert actions(search.top_k(4)) == ["d", "c", "b", "a"]
    assert search.top_k(4)["rank"].tolist() == [math.inf, math.inf, 1, 0.5]
    db.search("s", reference=None)
    assert not search.top_k(4).present("rank").any()


@pytest.mark.parametrize("reference", [0, -1, math.nan, math.inf])
def test_a_bad_reference_is_refused_before_anything_is_written(db, reference):
    with pytest.raises(replaydb.InvalidInput, match="reference"):
        db.search("s", reference=reference)
    assert "s" not in db


@pytest.mark.also_on("ray")
def test_replay_false_skips_only_the_pool_and_lookup_only_skips_the_rest(db):
    search = db.search("s", reference=10)
    search.record("test", 10, lookup_only=True)
    assert search.is_hard() and search.lookup("test").score == 10
    search.record("a", 10, on_policy=True, replay=False)
    assert (len(search), "a" in search, actions(search.recent(5)), search.is_hard()) == (0, False, ["a"], False)
    search.record("b", 1)
    search.record("b", 2, replay=False)
    assert actions(search.top_k(9)) == ["a", "b"] and "b" in search
    search.record("c", 1)
    assert sorted(actions(search.replay(9, threshold=None))) == ["b", "c"]
    search.record("c", 99, lookup_only=True)
    assert "c" not in search and actions(search.top_k(9, "score > 0")) == ["a", "b"]


def test_the_window_holds_the_last_on_policy_records(site):
    search = site.db.search("s", window=3, capacity=1)
    for action in "ab":
        search.record(action, 1, {"n": ord(action)}, on_policy=True)
    search.record("off", 9)
    assert search.evaluate("a", lambda action: 1 / 0, on_policy=True) == 1
    search = site.reopen().search("s")
    assert actions(search.recent(4)) == ["a", "b", "a"] and actions(search.recent(2)) == ["b", "a"]
    assert search.recent(2)["n"].tolist() == [ord("b"), ord("a")] and len(search.recent(0)) == 0
    site.db.search("s", window=2, shrink=True).record("c", 1, on_policy=True)
    assert actions(search.recent(9)) == ["a", "c"]


@pytest.mark.also_on("ray")
def test_greedy_replay_is_the_top_above_the_threshold_shuffled(db):
    search = db.search("s", reference=100)
    assert len(search.replay(5)) == len(search.replay(5, greedy=False)) == 0
    search.record_many([10, 20], [10, 20])
    assert actions(search.replay(5)) == actions(search.replay(5, greedy=False)) == [20]
    search.record_many([79, 80, 90, 95, 99], [79, 80, 90, 95, 99])
    assert sorted(actions(search.replay(9))) == [80, 90, 95, 99] and len(search.replay(9, threshold=0.15)) == 6
    orders = {tuple(actions(search.replay(3, rng=seed))) for seed in range(40)}
    assert len(orders) == 6 and {frozenset(order) for order in orders} == {frozenset([90, 95, 99])}


@pytest.mark.also_on("ray")
def test_random_replay_filters_before_it_draws(db):
    search, rng = db.search("s", reference=1), np.random.default_rng(0)
    search.record_many(range(100), [0.9] * 6 + [0.1] * 94)
    draws = [actions(search.replay(4, greedy=False, rng=rng)) for _ in range(200)]
    assert all(len(set(draw)) == 4 for draw in draws) and follows(np.concatenate(draws), np.ones(6))


@pytest.mark.also_on("ray")
def test_baseline(db):
    search = db.search("s", reference=10)
    search.record("off", 9)
    assert search.baseline(0, 1) == search.baseline(3, 1) == 0.0
    search.record_many("a b c".split(), [2, 4, 6], on_policy=True)
    search.record("failed", math.nan, on_policy=True)
    assert [
        search.baseline(0, 1),
        search.baseline(1, 1),
        search.baseline(1, 2),
        search.baseline(1, 9),
    ] == pytest.approx([0.4, 0.75, 1.9 / 3, 0.525])
    unreplayable = db.search("scores")
    unreplayable.record_many("a b".split(), [2, 4], on_policy=True, replay=False)
    assert unreplayable.baseline(5, 2) == 3


@pytest.mark.also_on("ray")
def test_is_hard_goes_by_the_best_result_that_stands(site):
    search = site.db.search("s", reference=100)
    assert search.is_hard()
    search.record("a", 98.9)
    assert search.is_hard()
    search.record("a", 99)
    search.clear()
    search = site.reopen().search("s")
    assert not search.is_hard()
    search.record("a", 5)
    assert search.is_hard()
    with pytest.raises(replaydb.InvalidInput, match="reference"):
        site.db.search("plain").is_hard()


@pytest.mark.also_on("ray")
def test_record_many_ends_with_the_last_score_of_a_repeated_action(db):
    search = db.search("s")
    search.record_many(["a", "b", "a"], [1, 2, 3], {"n": [10, 20, None]})
    best = search.top_k(9)
    assert (actions(best), best["n"].tolist()) == (["a", "b"], [10, 20])


def test_searches_with_unlike_fields_do_not_disturb_each_other(site):
    for n in range(1, 4):
        search = site.db.search(f"s{n}")
        search.record("a", n, {"use": np.full(n, n, "float32"), f"count{n}": n})
    site.db.search("s1").record("b", 0, {"count1": 0.5})
    site.db.drop("s2")
    db = site.reopen()
    assert db.search("s1").top_k(2)["count1"].tolist() == [1, 0.5]
    assert db.sql("SELECT use, count3 FROM s3").to_pylist() == [{"use": [3, 3, 3], "count3": 3}]
    assert db.search("s2").lookup("a") is None


BAD_RECORDS = [
    ({1: 2}, 1), ({"a"}, 1), (math.nan, 1), (b"x", 1), ("a", "1"), ("a", None), ("a", [1, 2]),
    ("a", 1, {"score": 2}), ("a", 1, {"action": 2}), ("a", 1, [1]),
]  # fmt: skip


def test_a_bad_record_writes_nothing(db, subtests):
    search = db.search("s")
    for arguments in BAD_RECORDS:
        with subtests.test(repr(arguments)):
            with pytest.raises(replaydb.InvalidInput):
                search.record(*arguments)
            assert search.stats().evaluated == 0
