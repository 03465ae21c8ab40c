"""Versions, constraints, and what is learned of a result later."""

import math
import pickle

import numpy as np
import pytest

import replaydb
from replaydb import Result

quiet = pytest.mark.filterwarnings("ignore:The history")


def actions(batch):
    return batch["action"].tolist()


@pytest.mark.also_on("ray", "tcp")
def test_a_result_is_a_hit_and_best_only_under_its_version(site):
    old = site.db.search("s", niche="cell", reference=100)
    old.record_many(["a", "b"], [90, 85], {"cell": [0, 1]}, on_policy=True)
    running, new = old.claim("c"), site.db.search("s", version="it's v2")
    assert new.lookup("a") is None and new.stats().best is None and len(new) == len(new.top_k(9)) == 0
    assert new.evaluate_many(["a", "c"], lambda _: [Result(1, {"cell": 0}), 2], on_policy=True) == [1, 2]
    running.done(70)
    assert (site.db.search("s", version=None).version, site.db["s"].version) == (None, "it's v2")
    assert pickle.loads(pickle.dumps(old)).lookup("c").score == 70
    db = site.reopen()
    for search, best, elites in ((db.search("s", version=None), "abc", "ab"), (db.search("s"), "ca", "a")):
        assert actions(search.top_k(9)) == actions(search.top_k(9, "score > 0")) == list(best)
        assert actions(search.elites()) == list(elites) and search.stats().evaluated == len(search) == len(best)
        assert set(search.sample(50)["score"]) == set(search.to_dict()["score"]) == set(search.top_k(9)["score"])
        assert len(search.recent(9)) == 2 and ("b" in search) == ("b" in best)
        assert sorted(actions(search.replay(9, greedy=False))) == (["a", "b"] if "b" in best else ["c"])
    history = db["s"].history()
    assert list(zip(history["score"], history["version"], strict=True))[-1] == (70, None) and len(history) == 5
    side_by_side = "SELECT list(score ORDER BY version) FROM meta.ledger WHERE action_str = '\"a\"' GROUP BY digest"
    assert db.sql(side_by_side)[0].to_pylist() == [[1, 90]]
    assert db.sql("SELECT max(best) FROM meta.best_so_far GROUP BY version ORDER BY 1")[0].to_pylist() == [2, 90]
    assert db.stats()[0].best == 2


@pytest.mark.also_on("ray")
def test_each_version_has_a_queue_and_a_later_one_inherits(db):
    old, new = db.search("s", version="1"), db.search("s", version="2")
    assert (old.enqueue([1, 2, 3]), new.enqueue([3, 4])) == (3, 2)
    with old.take() as job:
        job.done(-1)
    assert new.work(float) >= 3 and new.lookup(job.action) in (None, Result(3)) and new.stats().queued == 0
    old.work(lambda action: -1)
    assert old.lookup(3) == Result(-1) and old.lookup(4) is None and db.sql("FROM meta.queue").num_rows == 0
    assert new.invalidate([3]) == 1 and old.lookup(3) == Result(-1)
    assert new.invalidate(where="version = '1'", requeue=True) == old.stats().queued > 0


@quiet
@pytest.mark.parametrize("evict", ["lru", "worst"])
def test_an_old_versions_scores_do_not_crowd_out_the_new(db, evict):
    old = db.search("s", version="old", capacity=3, keep_best=1, evict=evict, embedding="v")
    old.record_many(range(3), [100, 101, 102], {"v": np.eye(3, 4)})
    new = db.search("s", version="new")
    new.record("best", 1, {"checkpoint": b"x" * 5000, "v": np.ones(4)}, parents=[2])
    old.record_many(range(3, 9), range(103, 109), {"v": np.eye(6, 4) + 1})
    assert new.top_k(1)["checkpoint"][0] == b"x" * 5000 and old.top_k(1)["score"][0] == 108
    assert actions(new.nearest(np.ones(4))) == actions(new.diverse_top_k(3)) == ["best"]
    assert old.diverse_top_k(1)["score"][0] == max(old.to_dict()["score"])
    assert new.lineage("best")["version"].tolist() == ["new", "old"]


@quiet
@pytest.mark.parametrize("evict", ["lru", "fifo", "worst"])
@pytest.mark.parametrize("mistaken", [0, 20])
def test_a_misspelt_version_costs_the_real_one_none_of_its_best_samples(site, evict, mistaken):
    real = site.db.search("s", version="v2", capacity=6, keep_best=2, evict=evict)
    real.record_many(["best", "second"], [100, 99], {"checkpoint": [b"x" * 5000] * 2})
    typo = site.db.search("s", version="v2 ")
    for action in range(mistaken):
        typo.record(action, 1000 + action)
    for start in (0, 40):
        for action in range(start, start + 20):
            real.record(action, action)
        real = site.reopen().search("s", version="v2")
    assert real.top_k(2)["checkpoint"].tolist() == [b"x" * 5000] * 2 and site.db["s"].version == "v2 "
    assert {18, 19} <= set(site.db["s"].to_dict()["action"]) if mistaken else 58 in real


def test_every_version_keeps_its_front_and_its_niches_in_the_pool(db):
    old = db.search("s", goal={"gain": "max", "cost": "min"}, niche="cell", keep_best=1, capacity=7)
    old.record_many(list("abc"), {"gain": [3, 2, 1], "cost": [2, 1, 5]}, {"cell": [0, 0, 1]})
    new = db.search("s", version="new")
    for action in range(20):
        new.record(action, {"gain": 50 - action, "cost": 0}, {"cell": action % 2})
    assert all(action in old for action in "abc") and 0 in new and 1 in new
    old.record("d", {"gain": 0, "cost": 0}, {"cell": 1})
    assert (actions(old.pareto()), actions(new.pareto())) == (list("abd"), [0])
    new.invalidate([0])
    assert actions(new.elites()) == [1, 2] and 2 in new


@pytest.mark.parametrize("evict", ["lru", "worst"])
@pytest.mark.parametrize("settings", [{"niche": "cell", "keep_best": 1}, {"goal": {"gain": "max", "cost": "min"}}])
@pytest.mark.parametrize("pinned", [[], [0]])
def test_versions_share_a_pool_that_cannot_hold_all_their_best(db, evict, settings, pinned):
    def fill(search, bonus):
        for n in range(7):
            search.record(n, {"gain": bonus + n, "cost": n} if "goal" in settings else bonus + n, {"cell": n})

    fill(old := db.search("s", version="old", capacity=7, evict=evict, **settings), 100)
    old.pin(pinned)
    fill(new := db.search("s", version="new"), 0)
    assert sorted(new.to_dict()["action"]) == [3, 4, 5, 6][len(pinned) :]
    assert sorted(old.to_dict()["action"]) == [*pinned, 4, 5, 6]
    db.search("s", capacity=4 + len(pinned), shrink=True)
    assert sorted(new.to_dict()["action"]) == [5, 6] and db.check() == []


def test_evicting_the_worst_takes_an_earlier_versions_samples_first(db):
    old = db.search("s", version="old", capacity=5, keep_best=1, evict="worst")
    old.record_many(range(5), range(100, 105))
    new = db.search("s", version="new")
    for action in (3, 1, 4, 5, 2, 0):
        new.record(action, action)
    assert (list(old.to_dict()["action"]), sorted(new.to_dict()["action"])) == ([4], [2, 3, 4, 5])


def test_fields_keep_the_names_version_and_feasible(db):
    old, new = db.search("s"), db.search("s", version="2")
    assert len(old.to_dict()["score"]) == 0
    new.record("a", Result(1, {"version": 7, "feasible": "maybe"}))
    row = next(new.history().rows())
    assert (row["version"], row["version_2"], row["feasible"], row["feasible_2"]) == (7, "2", "maybe", True)
    assert (len(old), len(new), len(new.ids("version = 7"))) == (0, 1, 1)
    for bad in ("", 2, "x" * 2000):
        with pytest.raises(replaydb.InvalidInput, match="version"):
            db.search("s", version=bad)


@pytest.mark.also_on("ray")
def test_an_infeasible_result_is_known_and_never_best(site):
    search = site.db.search("s", goal={"gain": "max", "cost": "min"}, niche="cell", capacity=3, keep_best=1)
    search.record("modest", {"gain": 1, "cost": 5}, {"cell": 0})
    for n in range(8):
        search.evaluate(n, lambda n: Result({"gain": 9 + n, "cost": 0}, {"cell": n % 2}, feasible=np.float32(n) < 0))
    search = site.reopen()["s"]
    assert search.evaluate(7, pytest.fail) == {"gain": 16, "cost": 0} and not search.lookup(7).feasible
    for best in (search.top_k(9), search.top_k(9, "true"), search.elites(), search.pareto(), search.replay(9)):
        assert actions(best) == ["modest"]
    assert "modest" in search and search.stats().best == 1 and search.history()["feasible"].sum() == 1
    assert site.db.sql("SELECT max(best) FROM meta.best_so_far")[0][0].as_py() == 1
    search.record_many([7, "modest"], {"gain": [16, 1], "cost": [9, 5]}, feasible=np.array([True, False]))
    assert actions(search.pareto()) == [7] and "modest" not in search


def test_one_infeasible_draw_or_a_doubtful_flag_makes_a_result_infeasible(db):
    search, flags = db.search("s"), iter([False, True])
    assert search.evaluate("a", lambda _: Result(2, feasible=next(flags)), repeats=2) == 2
    with pytest.raises(replaydb.InvalidType, match="feasible must be"):
        search.evaluate("b", lambda _: Result(3, feasible=-0.5))
    assert search.lookup_many(["a", "b"]) == [Result(2, feasible=False), Result(3, feasible=False)]


@pytest.mark.also_on("ray")
def test_the_front_of_the_results_that_meet_a_condition(db):
    search = db.search("s", goal={"loss": "min", "ms": "min"})
    assert len(search.pareto(where="size < 9")) == 0
    search.record_many(list("abcd"), {"loss": [1, 2, 3, 4], "ms": [1, 3, 2, 4]}, {"size": [9, 1, 1, 1]})
    assert (actions(search.pareto()), actions(search.pareto(where="size < ?", params=[9]))) == (["a"], ["b", "c"])


@pytest.mark.parametrize("level", ["brief", "standard"])
@quiet
@pytest.mark.also_on("ray")
def test_annotating_adds_fields_and_changes_nothing_else(site, level):
    search = site.db.search("s", capacity=3, keep_best=0, history=level)
    for action in range(12):
        draws = iter([action, action + 2, action + 4])
        search.evaluate(action, lambda _, draws=draws: Result(next(draws), {"n": 1}), repeats=3)
    views = [f"FROM meta.{view} ORDER BY ALL" for view in ("attempts", "best_so_far")] + [
        "SELECT _id FROM s ORDER BY 1"
    ]
    before, _ = [site.db.sql(view) for view in views], search.top_k(12, "true")
    for action in (0, 11):
        search.annotate(action, {"acc": 0.5, "log": "x" * 2000})
        search.annotate(action, {"acc": 0.9})
    for reopen in (False, True):
        search = site.reopen()["s"] if reopen else search
        assert [site.db.sql(view) for view in views] == before
        for result in search.lookup_many([0, 11]):
            assert (result.fields["acc"], len(result.fields["log"])) == (0.9, 2000)
        assert actions(search.history("acc = 0.9")) == [0, 11] and search.top_k(12)["acc"][-1] == 0.9
    assert (search.lookup(0).fields.get("n"), set(search.history()["repeats"])) == (
        None if level == "brief" else 1,
        {3},
    )
    with pytest.raises(replaydb.NotFound):
        search.annotate("unknown", {"other": 1})
    for fields in ({"score": 1}, {"acc": "text"}, {}):
        with pytest.raises(replaydb.InvalidInput):
            search.annotate(0, fields)
    assert "other" not in search.fields


def test_an_annotation_may_move_a_result_to_another_niche(db):
    search = db.search("s", niche="cell", keep_best=1, capacity=2)
    search.record_many(list("abcd"), [4, 3, 2, 1], {"cell": [0] * 4})
    assert actions(search.elites()) == ["a"]
    search.annotate("b", {"cell": 1})
    assert actions(search.elites()) == ["a", "b"] and "b" in search


@quiet
@pytest.mark.also_on("ray")
def test_history_reads_only_the_columns_that_are_asked_for(db):
    search = db.search("s")
    assert len(search.history(columns=["seconds"])["seconds"]) == 0
    fields = {"seconds": [1.0, None], "m": {"a": [1, 2], "b": [3, 4]}, "big": np.ones((2, 100))}
    search.record_many([{"depth": 1, "lr": 0.1}, {"depth": 2, "lr": 0.2}], [5, math.nan], fields)
    assert list(search.history(columns=["seconds"]).rows()) == [{"seconds": 1}, {}]
    some = search.history("score = 5", columns=["m.b", "params.depth", "status", "action"])
    assert list(some.rows()) == [
        {"m": {"b": 3}, "params": {"depth": 1}, "status": "done", "action": {"depth": 1, "lr": 0.1}}
    ]
    assert search.history(columns=["big"])["big"].sum() == 200
    with pytest.raises(replaydb.NotFound, match=r"'second'.*'seconds'"):
        search.history(columns=["second"])
    with pytest.raises(replaydb.InvalidType):
        search.history(columns="seconds")


@quiet
@pytest.mark.parametrize("evict", ["lru", "worst"])
@pytest.mark.also_on("ray")
def test_a_pinned_sample_keeps_its_checkpoint(site, evict):
    search = site.db.search("s", capacity=6, evict=evict)
    search.record("promoted", -1, {"checkpoint": b"x" * 5000})
    assert search.pin(["promoted", "promoted"]) == 1 and search.pin(["promoted"]) == 0
    for start in (0, 2000):
        search.record_many(range(start, start + 2000), range(start, start + 2000))
        search = site.reopen()["s"]
    assert search.lookup("promoted").fields == {"checkpoint": b"x" * 5000} and search.stats().pinned == 1
    with pytest.raises(replaydb.InvalidInput, match="would not fit"):
        search.pin(range(1980, 2000))
    with pytest.raises(replaydb.NotFound):
        search.pin([3999, "unknown"])
    with pytest.raises(replaydb.InvalidInput, match=r"evicted.*'checkpoint'"):
        search.pin([0])
    assert search.unpin(["promoted", 1, "unknown"]) == 1 and site.db.sql("FROM meta.pins").num_rows == 0
    search.record_many(range(4000, 4030), range(4000, 4030))
    assert "promoted" not in search


def test_pins_always_fit_the_budget(db):
    search = db.search("s", budget=10_000, history="full", keep_best=0)
    for action in "abcd":
        search.record(action, 1, {"blob": b"x" * 4000})
    assert search.pin(["a", "d"]) == 2 and "a" in search and "c" not in search
    for too_much in (
        lambda: search.pin(["b"]),
        lambda: search.annotate("a", {"more": b"x" * 3000}),
        lambda: search.record("a", 2, {"blob": b"x" * 7000}),
        lambda: db.search("s", budget=5000, shrink=True),
    ):
        with pytest.raises(replaydb.InvalidInput, match="would not fit"):
            too_much()
    search.invalidate(["a"])
    assert search.stats().pinned == 1
    search.clear()
    assert search.stats().pinned == 0


@pytest.mark.also_on("ray")
def test_a_buffers_pins_outlast_restarts_and_go_with_their_rows(site):
    buffer = site.db.buffer("b", capacity=9, score="n", keep_best=2)
    ids = buffer.extend({"n": [0, 1, 2]})
    assert buffer.pin(ids[:2]) == 2
    for _ in range(2):
        buffer.extend({"n": np.arange(3, 3000)})
        buffer = site.reopen()["b"]
    assert {0, 1, 2999} <= set(buffer.to_dict()["n"]) and len(buffer) == 9
    with pytest.raises(replaydb.NotFound, match="Nothing was pinned"):
        buffer.pin([buffer.ids()[-1], ids[2]])
    assert buffer.delete(ids[:1]) == buffer.stats().pinned == buffer.unpin(ids) == 1
    buffer.extend({"n": np.arange(3, 30)})
    assert buffer.to_dict()["n"].min() > 2


def test_a_checkpoint_covers_pins_and_groups_have_none(db):
    buffer = db.buffer("b", capacity=2)
    ids = buffer.extend({"n": [0, 1]})
    buffer.pin(ids[:1]), db.checkpoint("then"), buffer.unpin(ids), buffer.pin(ids[1:]), buffer.extend({"n": [2, 3]})
    db.rewind("then"), db.drop_checkpoint("then")
    buffer.extend({"n": [4, 5]})
    assert buffer.to_dict()["n"].tolist() == [0, 5]
    queue = db.buffer("q", group_by="g", group_size=1)
    with pytest.raises(replaydb.InvalidInput, match="groups"):
        queue.pin([queue.add({"g": 1})])
