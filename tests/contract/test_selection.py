"""Fronts, niches, and SQL expressions that choose what to replay."""

import math

import numpy as np
import pytest

import replaydb
from frequencies import follows

GOAL = {"loss": "min", "speed": "max"}


def actions(batch):
    return batch["action"].tolist()


def true_front(points):
    """Lower is better in every column."""
    return {n for n, p in enumerate(points) if not ((points <= p).all(axis=1) & (points < p).any(axis=1)).any()}


# Several objectives


@pytest.mark.also_on("ray")
def test_objectives_go_in_and_come_out_as_dicts(site):
    search = site.db.search("f", goal=GOAL)
    given = {"speed": 7, "loss": np.float32(0.5)}
    assert search.evaluate("a", lambda action: replaydb.Result(given, {"n": 1})) == {"loss": 0.5, "speed": 7}
    search.record_many(["twin", "worse"], {"loss": [0.5, 0.5], "speed": [7, 6]})
    search.record_many(["fast", "failed"], [{"loss": 2, "speed": math.inf}, {"loss": 0, "speed": math.nan}])
    search.claim("crashed").fail("why")
    search.record("test", {"loss": 0, "speed": 99}, lookup_only=True)
    search = site.reopen().search("f", goal=GOAL)
    assert search.evaluate("a", lambda action: 1 / 0, on_policy=True) == {"loss": 0.5, "speed": 7}
    front = search.pareto()
    assert (actions(front), front["speed"].tolist()) == (["a", "twin", "fast"], [7, 7, math.inf])
    assert front["score"].tolist() == front["loss"].tolist() and search.stats().best == 0.5
    assert search.lookup("failed").status == "failed" and search.recent(1)["speed"] == [7]
    assert search.evaluate("a", lambda action: {"loss": 1.5, "speed": 9}, repeats=2) == {"loss": 1, "speed": 8}
    search.evaluate("test", lambda action: 1 / 0)
    assert actions(search.pareto()) == ["test", "fast"]


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.also_on("ray")
def test_the_front_is_evicted_last(site, count):
    points = np.random.default_rng(count).integers(40, size=(250, count)).astype(float)
    front, goal = true_front(points), {f"o{n}": "min" for n in range(count)}
    search = site.db.search("f", goal=goal, capacity=30 * count)
    search.record_many(range(200), dict(zip(goal, points[:200].T, strict=True)))
    for n in range(200, 250):
        search.record(n, dict(zip(goal, points[n], strict=True)))
    assert set(actions(search.pareto())) == front and all(n in search for n in front)
    search = site.reopen().search("f", capacity=3, shrink=True)  # the limit wins, and the history still has the answer
    assert len(search) <= 3 and set(actions(search.pareto())) == front


@pytest.mark.also_on("ray")
def test_what_a_corrected_point_hid_returns_to_the_front_and_the_pool(db):
    search = db.search("f", goal=GOAL, capacity=3, keep_best=0)
    for name, loss, speed in [("honest", 1, 1), ("exploit", 0, 9), *((n, 5 + n, 0) for n in range(30))]:
        search.record(name, {"loss": loss, "speed": speed})
    assert "honest" not in search and search.invalidate(["exploit"]) == 1
    assert actions(search.pareto()) == ["honest"] and "honest" in search


def test_bad_objectives_are_refused(db):
    for goal in ({}, {"a": "low"}, {1: "min"}, {"a": "min", "score": "max"}, {"rank": "min"}, ["min", "max"]):
        with pytest.raises(replaydb.InvalidInput):
            db.search("f", goal=goal)
    with pytest.raises(replaydb.InvalidInput, match="Only a search"):
        db.buffer("f", score="x", goal=GOAL)
    assert "f" not in db
    search = db.search("f", goal=GOAL)
    for goal in ("min", {"loss": "min"}, {"speed": "max", "loss": "min"}):
        with pytest.raises(replaydb.InvalidInput, match="stored as"):
            db.search("f", goal=goal)
    for score in (1.0, [1, 2], {"loss": 1}, {"loss": 1, "speed": "x"}, {"loss": 1, "speed": 1, "other": 1}):
        with pytest.raises(replaydb.InvalidInput, match="speed"):
            search.record("a", score)
    with pytest.raises(replaydb.InvalidInput, match="loss"):
        search.record("a", {"loss": 1, "speed": 1}, {"loss": 2})
    assert search.stats().evaluated == len(search.pareto()) == 0
    with pytest.raises(replaydb.InvalidInput, match="was recorded without the key 'other'"):
        search.evaluate("paid", lambda action: {"loss": 1, "speed": 2, "other": 3})
    assert search.pareto()["speed"] == [2]
    with pytest.raises(replaydb.InvalidInput, match="objectives"):
        db.search("plain").pareto()


# Niches


@pytest.mark.parametrize("evict", ["lru", "fifo", "worst"])
@pytest.mark.also_on("ray")
def test_each_niche_keeps_its_best(site, evict):
    rng = np.random.default_rng(0)
    cells = rng.integers(8, size=400)
    scores = rng.integers(50, size=400) + 100 * cells
    buffer = site.db.buffer("b", score="score", niche="cell", keep_best=2, capacity=60, evict=evict)
    buffer.extend({"cell": cells[:350], "score": scores[:350], "n": np.arange(350)})
    for n in range(350, 400):
        buffer.add({"cell": cells[n], "score": scores[n], "n": n})
    expected = [
        n for cell in range(7, -1, -1) for n in sorted(np.flatnonzero(cells == cell), key=lambda n: -scores[n])[:2]
    ]
    assert buffer.elites(2)["n"].tolist() == expected
    assert site.reopen()["b"].elites()["n"].tolist() == expected[::2]


@pytest.mark.also_on("ray")
def test_a_niche_may_be_several_fields_and_follows_an_update(db):
    buffer = db.buffer("b", score="x", goal="min", niche=["island", "cell"])
    rows = [
        ("a", [0, 1], 3),
        ("a", [0, 1], 2),
        ("b", [0, 1], 5),
        ("a", [-0.0, 1], 2),
        (None, [0, 1], 0),
        ("c", [0, 1], None),
    ]
    ids = [buffer.add({"island": island, "cell": np.array(cell, float), "x": x}) for island, cell, x in rows]
    assert buffer.elites().ids.tolist() == [ids[1], ids[2]] and len(buffer.elites(9)) == 4
    buffer.update(ids[:2], {"island": ["b", "z"]})
    buffer.delete([ids[3]])
    assert buffer.elites().ids.tolist() == [ids[1], ids[0]] and len(buffer.elites(0)) == 0


def test_when_the_limit_wins_every_niche_still_keeps_its_first(db):
    search = db.search("s", niche="cell", capacity=5)
    for n in range(20):
        search.record(n, n + 100 * (n % 5), {"cell": n % 5})
    assert sorted(actions(search.to_dict())) == [15, 16, 17, 18, 19]
    assert actions(search.elites(2)) == [19, 14, 18, 13, 17, 12, 16, 11, 15, 10]


def test_an_evicted_runner_up_returns_when_its_elite_is_corrected(site):
    search = site.db.search("s", niche="cell", keep_best=1, capacity=6, history="brief")
    search.record_many(["third", "second", "first"], [1, 2, 3], {"cell": ["a"] * 3})
    search.record_many(range(60), np.zeros(60), {"cell": ["b"] * 60})
    search = site.reopen()["s"]
    assert "second" not in search and search.invalidate(["first"]) == 1
    assert actions(search.elites())[0] == "second"
    search.record("second", 0.5)
    assert actions(search.elites())[0] == "third"


def test_bad_niches_are_refused(db):
    for options in ({"niche": "cell"}, {"score": "x", "niche": []}, {"score": "x", "niche": 3}):
        with pytest.raises(replaydb.InvalidInput, match="niche"):
            db.buffer("b", **options)
    with pytest.raises(replaydb.InvalidInput, match="niche="):
        db.search("plain").elites()
    db.search("s", niche="cel").record("a", 1, {"cell": 1})
    with pytest.raises(replaydb.InvalidInput, match="'cel'"):
        db["s"].elites()


# Expressions


def test_top_k_ranks_by_an_expression_in_the_goals_direction(db):
    buffer = db.buffer("b", capacity=5)
    assert len(buffer.top_k(9, by="x - 0.01 * cost")) == 0
    buffer.extend({"x": [1.0, 2, 3, 3, math.nan], "cost": [0, 300, 100, 100, None], "n": range(5)})
    assert buffer.top_k(9, by="x - 0.01 * cost")["n"].tolist() == [2, 3, 0, 1]
    assert buffer.top_k(1, "n < ?", [-1, 2], by="? * x -- lowest")["n"].tolist() == [0]
    buffer.add({"n": 5})
    assert buffer.to_dict()["n"].tolist() == [0, 1, 2, 3, 5]  # it counted as use
    search = db.search("s", goal="min")
    search.record_many([{"depth": 9}, {"depth": 1}], [1, 2])
    assert actions(search.top_k(1, by="score + params.depth")) == [{"depth": 1}]
    for wrong in ("nothing", "'text'", "max(x)", "x), (x", "unnest([1, 2])"):
        with pytest.raises(replaydb.QueryFailed):
            buffer.top_k(9, by=wrong)


def test_sample_draws_in_proportion_to_an_expression(db):
    buffer = db.buffer("b")
    buffer.extend({"n": range(6), "children": [0, 1, 3, 7, None, 0]})
    options = {"weight": "1 / (1 + children)", "where": "n < $n", "params": {"n": 5}}
    batch, weights = buffer.sample(20_000, 0, **options), np.array([8, 4, 2, 1])
    assert follows(batch["n"], weights) and not follows(batch["n"], weights**0.8)
    assert batch.probabilities == pytest.approx(weights[batch["n"]] / 15) and batch.population == 4
    assert buffer.sample(20_000, 0, **options).ids.tolist() == batch.ids.tolist()
    assert sorted(buffer.sample(9, replace=False, **options)["n"]) == [0, 1, 2, 3]
    assert buffer.sample(2, replace=False, weight="pow(1e50, n)")["n"].tolist() == [5, 4]
    for weight, error in [("n - 1", replaydb.InvalidInput), ("1 / n", replaydb.InvalidInput), ("0", replaydb.Empty)]:
        with pytest.raises(error, match="weight"):
            buffer.sample(1, weight=weight)
    with pytest.raises(replaydb.InvalidInput, match="not both"):
        buffer.sample(1, prioritized=True, weight="n")
    with pytest.raises(replaydb.Timeout):
        db.buffer("b", min_size=9).sample(1, weight="n", timeout=0)


def test_a_search_counts_children_for_its_expressions(db):
    search = db.search("s")
    search.record_many(["a", "b", "c", "d"], [4, 3, 2, 1], parents=[[], ["a"], ["a", "b"], ["a"]])
    search.record("d", 1)
    batch = search.sample(4, weight="1 / (1 + children)", replace=False)
    assert dict(zip(actions(batch), batch.probabilities * 2.75, strict=True)) == pytest.approx(
        {"a": 0.25, "b": 0.5, "c": 1, "d": 1}
    )
    assert actions(search.top_k(1, "children = 0")) == ["c"]
    search.record("e", 0, parents=["c"])
    assert actions(search.top_k(1, "children = 0")) == ["d"]


@pytest.mark.parametrize("greedy", [True, False])
@pytest.mark.also_on("ray")
def test_replay_keeps_to_its_condition(db, greedy):
    search = db.search("s", reference=10)
    search.record_many([1, 2, 8, 9, 10], [1, 2, 8, 9, 10], {"island": [0, 0, 1, 1, 2]})
    for island, expected in [(1, [8, 9]), (0, [2]), (3, [])]:
        assert sorted(actions(search.replay(5, greedy, where="island = ?", params=[island]))) == expected


@pytest.mark.also_on("ray")
def test_sql_may_name_fields_before_the_first_row_has_brought_them(db):
    buffer, search = db.buffer("b", score="x"), db.search("s")
    assert len(buffer.top_k(1, "n > 0")) == len(buffer.ids("n > 0")) == buffer.delete(where="n > 0") == 0
    assert len(search.replay(1, where="cost > 0")) == len(search.history("cost > 0")) == 0
    assert search.invalidate(where="cost > 0") == 0
    with pytest.raises(replaydb.Timeout):
        db.buffer("slow", min_size=5).sample(1, where="n > 0", timeout=0)
    with pytest.raises(replaydb.QueryFailed, match="syntax"):
        buffer.ids("n >")
    with pytest.raises(replaydb.QueryFailed, match="nope"):
        db.buffer("declared", fields={"n": int}).ids("nope > 0")
    buffer.extend({"x": [1.0, 2.0], "n": [1, 0]})
    assert buffer.top_k(1, "n > 0")["x"].tolist() == [1.0]
