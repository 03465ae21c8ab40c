"""A search's history: what it keeps, how SQL shows it, and how it is corrected."""

import math
import warnings

import numpy as np
import pytest

import replaydb


def actions(batch):
    return batch["action"].tolist()


def column(db, query, *params):
    return db.sql(query, params).column(0).to_pylist()


def never(action):
    raise AssertionError(f"{action} was paid for twice")


@pytest.mark.also_on("ray")
def test_long_actions_and_small_fields_outlive_eviction_and_failure(site):
    search = site.db.search("s", capacity=3, keep_best=0)
    vectors = np.random.default_rng(0).random((12, 56))
    for n, vector in enumerate(vectors):
        search.record(vector, math.nan if n == 1 else n, {"cost": n, "note": f"n{n}", "use": np.full(2, n, "float16")})
    search.record(vectors[11], 11, {"cost": 11.5})  # the field widens under the history too
    db = site.reopen()
    found = db.search("s").history()
    assert actions(found) == vectors.tolist() and found["cost"].tolist() == [*range(11), 11.5]
    assert found["status"].tolist() == ["done", "failed"] + ["done"] * 10 and found["use"][:, 1].tolist() == [
        *range(12)
    ]
    failed = db["s"].lookup(vectors[1])
    assert (failed.status, failed.fields["note"], db["s"].lookup(vectors[11]).fields["note"]) == ("failed", "n1", "n11")
    assert column(db, "SELECT avg((action_str ->> 0)::DOUBLE) FROM meta.ledger") == [
        pytest.approx(vectors[:, 0].mean())
    ]


@pytest.mark.parametrize(
    ("level", "kept", "notes"), [("brief", [], 1), ("standard", ["n"], 1), ("full", ["n", "image", "log"], 0)]
)
def test_each_level_keeps_its_share_and_says_once_what_it_leaves_out(db, level, kept, notes):
    search, long = db.search("s", history=level, capacity=3, keep_best=0), ["x" * 70_000]
    fields = {"n": 1, "image": np.ones((9, 9), "uint8"), "log": "y" * 2000}
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        search.record("a", 1, fields)
        search.evaluate(long, lambda action: replaydb.Result(2, fields))
    assert [(warning.filename, "history='full'" in str(warning.message)) for warning in said] == [
        (__file__, True)
    ] * notes
    for view in ("ledger", "attempts", "best_so_far"):  # the pool still has it
        assert column(db, f"SELECT strlen(action_str) FROM meta.{view} ORDER BY 1") == [3, 70_004]
    assert list(search.lookup("a").fields) == list(fields) and actions(search.history()) == ["a", long]
    search.clear()
    assert list(search.lookup("a").fields or ()) == kept
    assert actions(search.history()) == ["a", long if level == "full" else None]


@pytest.mark.also_on("ray")
def test_parameters_are_typed_columns(site):
    search = site.db.search("s", capacity=3, keep_best=0)
    for depth in (2, 10, 7):
        search.record({"depth": depth, "opt": {"lr": 1, "name": "sgd"}, "kind": depth}, depth)
    search.record(
        {"depth": 30, "opt": {"lr": 0.5}, "kind": "it's", "layers": [1, 2], "a/b": True, "A/B": None}, math.nan
    )
    search.record("baseline", 0)
    db = site.reopen()
    found = db["s"].history()
    assert found["params"]["opt"]["lr"] == pytest.approx([1, 1, 1, 0.5, math.nan], nan_ok=True)
    assert found.filled(("params", "depth"), -1).tolist() == [2, 10, 7, 30, -1]
    assert found.present("params", "opt", "name").tolist() == [True] * 3 + [False] * 2


def test_sql_compares_parameters_as_numbers(db):
    search = db.search("s", capacity=2, keep_best=0, reference=10)
    assert len(search.history()) == 0 and column(db, "SELECT count(*) FROM history.s") == [0]
    for depth in (2, 10, 7):
        search.record({"depth": depth, "opt": {"lr": 1}, "kind": depth}, depth, {"cost": -depth})
    assert column(db, "SELECT params.depth FROM history.s WHERE params.depth > 5 ORDER BY 1") == [7, 10]
    search.record({"depth": 5.5, "kind": "it's", "layers": [1, 2], "a/b": True, "A/B": None, "": 1}, math.nan)
    assert search.history("params.depth > ? AND status = 'done'", [5])["cost"].tolist() == [-10, -7]
    assert column(db, "SELECT params FROM history.s WHERE status = 'failed'") == [
        {"depth": 5.5, "kind": "it's", "opt": {"lr": None}, "A/B": None, "a/b_2": True, "layers": [1, 2]}
    ]
    assert column(db, "SELECT rank FROM history.s WHERE params.kind = '2'") == [0.2]
    assert search.top_k(5, "params.depth < 8")["score"].tolist() == [7, 2]
    db.search("vectors").record_many([[1, 2], [3, 4.5]], [0, 1])
    assert column(db, "SELECT params[2] FROM history.vectors ORDER BY score") == [2, 4.5]
    for wrong in ("params.nothing > 1", "true) UNION ALL SELECT NULL, 1, 1 WHERE (true"):
        with pytest.raises(replaydb.QueryFailed):
            search.history(wrong)


def test_a_field_keeps_its_name_beside_the_historys_own_columns(db):
    search = db.search("s")
    search.record({"x": 1}, 1, {"params": 9, "status": "mine"})
    (row,) = search.history("status = 'mine' AND params = 9").rows()
    assert (row["params"], row["status"], row["params_2"], row["status_2"]) == (9, "mine", {"x": 1}, "done")


@pytest.mark.also_on("ray")
def test_an_action_comes_back_as_it_was_first_given(site):
    first, alias = (
        {"n": 2, "max_features": 1.0, "in": [{"b": 0.0, "a": 3}]},
        {"in": [{"a": 3, "b": -0.0}], "max_features": 1.0, "n": 2},
    )
    search = site.db.search("s", fields={"cost": "int64"}, capacity=3)
    search.enqueue([first, alias])
    search, seen = site.reopen().search("s", fields={"cost": "int64"}), []
    search.work(lambda action: seen.append(action) or 1)
    search.record(alias, 2, on_policy=True)
    seen += [search.top_k(1)["action"][0], search.recent(1)["action"][0]]
    search.clear()
    search.record(alias, 3)
    seen += [search.top_k(1)["action"][0], search.history()["action"][0]]
    assert search.invalidate(where="true", requeue=True) == 1
    with search.take() as job:
        assert [repr(action) for action in [*seen, job.action]] == [repr(first)] * 6
    assert list(search.fields) == ["action_str", "score", "rank", "on_policy", "cost"]
    assert column(site.db, "SELECT action_str FROM meta.queue") == ['{"in":[{"a":3,"b":0.0}],"max_features":1.0,"n":2}']


@pytest.mark.also_on("ray")
def test_an_evicted_neighbour_comes_back_as_it_was_given(db):
    search, vectors = db.search("s", embedding="v", capacity=3, keep_best=0, max_codes=90), np.eye(20, 32, dtype="f4")
    search.record_many([{"x": float(n)} for n in range(20)], range(20), {"v": vectors})
    found = search.nearest(vectors[0], 1)
    assert (repr(found["action"][0]), found.compressed[0]) == ("{'x': 0.0}", True)
    search.invalidate([{"x": 0.0}])
    assert search.nearest(vectors[0], 1)["action"][0] != {"x": 0}


@pytest.mark.also_on("ray")
def test_state_has_a_view(db):
    db.state.update({"step": 3, "optimizer": {"m": np.arange(2.0)}, "large": np.zeros(9999), "raw": b"\xff"})
    shown = db.sql("SELECT key, value::VARCHAR AS value FROM meta.state WHERE bytes > 0 ORDER BY key").to_pydict()
    assert shown == {"key": ["large", "optimizer", "raw", "step"], "value": [None, '{"m":[0.0,1.0]}', None, "3"]}


# Correction


@pytest.mark.parametrize("correct", [lambda s: s.record("exploit", math.nan), lambda s: s.invalidate(["exploit"])])
@pytest.mark.also_on("ray")
def test_the_best_follows_the_results_that_stand(site, correct):
    search = site.db.search("s", reference=1)
    search.record("honest", 0.6)
    search.clear()
    search.record("exploit", 1.0)
    assert not search.is_hard()
    correct(search)
    for db in (site.db, None):
        db = db or site.reopen()
        assert [stats.best for stats in db.stats()] == [db["s"].stats().best] == [0.6] and db["s"].is_hard()
        assert set(column(db, "SELECT best FROM meta.best_so_far")) == {0.6}


@pytest.mark.also_on("ray")
def test_withdrawn_results_stay_on_record_and_are_evaluated_again(site):
    search = site.db.search("s", max_attempts=1)
    search.claim(1).fail("once", retry=True)
    search.record_many([1, 2, 3, 4], [1, 2, math.nan, 4], {"gpu": [0, 1, 0, 1]}, on_policy=True)
    first_id = search.top_k(9).ids[-1]
    assert search.invalidate(where="gpu = ?", params=[0], requeue=True) == 2
    assert search.invalidate([2, 2, 1, "unknown"]) == 1
    db = site.reopen()
    search = db["s"]
    assert (search.lookup(1), actions(search.history()), actions(search.recent(9))) == (None, [4], [4])
    assert (len(search), search.stats().evaluated, search.stats().queued) == (1, 1, 2)
    assert column(db, "SELECT score FROM meta.attempts WHERE status = 'withdrawn' ORDER BY 1") == [1, 2, None]
    assert search.work(lambda action: 10 * action) == 2 and search.evaluate(2, lambda action: 20) == 20
    assert search.lookup(1) == replaydb.Result(10) and search.top_k(9).ids[-2] == first_id


def test_a_bad_invalidation_changes_nothing(db):
    search = db.search("s", history="brief", capacity=9)
    with pytest.warns(UserWarning, match="actions of over"):
        search.record_many(["x" * 2000] * 2, [1, 1], replay=False)
    for options in ({}, {"actions": "a"}, {"actions": [], "where": "true"}, {"where": "true", "requeue": True}):
        with pytest.raises(replaydb.InvalidInput):
            search.invalidate(**options)
    with pytest.raises(replaydb.QueryFailed):
        search.invalidate(where="nothing = 1")
    assert search.stats().evaluated == 1 and search.invalidate(["x" * 2000], requeue=True) == search.stats().queued == 1


def test_a_lookup_only_result_enters_the_pool_when_it_is_evaluated(site):
    search = site.db.search("s")
    search.record("a", 5, {"curve": np.arange(200.0)}, lookup_only=True)
    assert search.claim("a") is None and search.evaluate("a", never, replay=False) == 5
    assert (len(search), search.stats().best) == (0, None)
    search = site.reopen()["s"]
    assert search.evaluate("a", never) == 5 and search.top_k(1)["curve"][0, 199] == 199
    assert search.stats().best == site.reopen()["s"].stats().best == 5


@pytest.mark.filterwarnings("ignore:The history")
def test_a_record_after_a_failure_or_eviction_keeps_the_earlier_fields(site):
    search = site.db.search("s")
    search.record("a", 1, {"curve": np.arange(200.0), "note": "first"})
    search.record("a", math.nan)
    search = site.reopen()["s"]
    search.record("a", 2, {"n": 1})
    assert search.top_k(1)["curve"][0, 199] == 199
    search.clear()
    search.record("a", 3)
    assert search.lookup("a") == replaydb.Result(3, {"note": "first", "n": 1})


# Repeats


@pytest.mark.also_on("ray")
def test_repeats_pay_only_for_missing_draws_and_rank_by_the_mean(site):
    search, draws = site.db.search("s"), iter([1.0, 0.2, 0.3, 0.5, 0.5])
    search.record("steady", 0.8)
    assert search.evaluate("lucky", lambda action: next(draws)) == 1.0
    assert search.evaluate("lucky", lambda action: next(draws), repeats=3) == pytest.approx(0.5)
    search.clear()
    search = site.reopen()["s"]
    for repeats in (5, 5, 2):
        assert search.evaluate("lucky", lambda action: next(draws), repeats=repeats) == pytest.approx(0.5)
    spread = pytest.approx(np.std([1.0, 0.2, 0.3, 0.5, 0.5], ddof=1))
    assert site.db.sql("SELECT repeats, spread FROM meta.ledger ORDER BY 1").to_pydict() == {
        "repeats": [1, 5], "spread": [None, spread],
    }  # fmt: skip
    assert (search.stats().best, search.stats().evaluated, search.history()["spread"][1]) == (0.8, 2, spread)
    assert search.top_k(2)["score"] == pytest.approx([0.8, 0.5])
    search.record("lucky", 9)  # a correction replaces every draw
    assert search.evaluate("lucky", lambda action: 1, repeats=2) == 5


def test_a_failed_draw_is_final_and_an_exception_keeps_the_draws_before_it(db):
    search, draws = db.search("s"), iter([1.0, None, 3.0, 1.0, math.nan])
    with pytest.raises(TypeError):
        search.evaluate("a", lambda action: 0 + next(draws), repeats=2, on_policy=True, state={"done": "a"})
    assert (search.lookup("a").score, len(search.recent(9)), len(db.state)) == (1, 0, 0)
    assert search.evaluate("a", lambda action: next(draws), repeats=2, on_policy=True, state={"done": "a"}) == 2
    assert (search.recent(9)["score"].tolist(), db.state["done"]) == ([2], "a")
    assert math.isnan(search.evaluate("b", lambda action: next(draws), repeats=9)) and "b" not in search
    for wrong in (0, -1, 1.5, "2", None, True):
        with pytest.raises(replaydb.InvalidInput, match="repeats"):
            search.evaluate("c", never, repeats=wrong)


@pytest.mark.also_on("ray")
def test_draws_from_elsewhere_are_recorded_or_claimed(db):
    search = db.search("s")
    search.record_many(["a", "a", "b", "a"], [1, 2, math.inf, 6], repeat=True)
    search.record("b", 1, repeat=True)
    assert search.claim("a", repeats=3) is None
    search.claim("a", repeats=4).done(7)
    assert search.top_k(2)["score"].tolist() == [math.inf, 4]


# Lineage


@pytest.mark.also_on("ray")
def test_lineage_lists_each_ancestor_once_and_outlives_eviction(site):
    search = site.db.search("s", capacity=3, keep_best=0)
    search.record("root", 0, {"n": 7})
    search.record_many(["left", "right", "other"], [1, math.nan, 1], parents=[["root"], ["root", "unscored"], None])
    search.claim("child").done(2, parents=["right", "left", "left", "child"])
    search.evaluate({"last": 1.0}, lambda action: 3, parents=np.array(["child", "root"]))
    search.record("child", 2.5)
    search.invalidate(["left"])
    search.record("root", 0, parents=["child"])  # a cycle
    found = site.reopen()["s"].lineage({"last": 1.0})
    assert actions(found) == [{"last": 1.0}, "child", "root", "right", "left"] and found.filled("n", 0)[2] == 7
    assert found.to_arrow()["status"].to_pylist() == ["done", "done", "done", "failed", "withdrawn"]
    assert found["parents"][1] == found.ids[3:].tolist() and actions(site.db["s"].lineage("other")) == ["other"]
    with pytest.raises(replaydb.NotFound, match="unscored"):
        site.db["s"].lineage("unscored")


@pytest.mark.parametrize("parents", ["root", {"a": 1}, 3, [math.nan], [object()], np.float32(1), range(5000)])
def test_bad_parents_are_refused_before_the_evaluation(db, parents):
    with pytest.raises(replaydb.InvalidInput):
        db.search("s").evaluate("a", never, parents=parents)


# The queue


def test_the_queue_goes_by_priority(site):
    search = site.db.search("s")
    assert search.enqueue(["a", "b", "c"]) == 3 and search.enqueue(["low"], priority=-1.5) == 1
    assert search.enqueue(["urgent", "c"], priority=2) == 1 and search.enqueue(["urgent"]) == 0
    assert search.cancel(["b", "b", "unknown"]) == 1
    with pytest.raises(replaydb.InvalidInput, match="priority"):
        search.enqueue(["x"], priority=math.nan)
    search, seen = site.reopen()["s"], []
    assert column(site.db, "SELECT priority FROM meta.queue ORDER BY 1") == [-1.5, 0, 2, 2]
    assert search.work(lambda action: seen.append(action) or 1) == 4 and seen == ["urgent", "c", "a", "low"]


@pytest.mark.also_on("ray")
def test_a_running_action_that_is_cancelled_does_not_come_back(db):
    search = db.search("s")
    search.enqueue(["a", "b"])
    with search.take() as first, search.take() as second:
        assert search.cancel(["a", "b"]) == 2
        first.done(1)
        second.fail("why", retry=True)
    assert search.take() is None and search.stats().evaluated == 1


def test_the_history_is_read_only_on_a_read_only_store(site):
    search = site.db.search("s")
    search.record({"n": 1}, 1, {"cost": 2})
    search.enqueue(["a"])
    search = site.reopen(readonly=True)["s"]
    for change in (lambda: search.invalidate([{"n": 1}]), lambda: search.cancel(["a"])):
        with pytest.raises(replaydb.AccessDenied):
            change()
    assert search.history("cost = 2")["score"] == search.lineage({"n": 1})["score"] == [1]


def test_an_actions_form_is_no_field(db):
    db.search("s").record({"b": 1.0, "a": 2}, 0.5, {"n": 1})
    fields = db.sql("SELECT field FROM meta.fields WHERE collection = 's'")["field"].to_pylist()
    assert sorted(fields) == ["action_str", "n", "on_policy", "rank", "score"]


@pytest.mark.also_on("ray")
def test_a_collection_may_be_named_history(db):
    db.buffer("history").add({"s": 1})
    db.search("s").record("a", 0.5)
    assert db.sql("SELECT history.s FROM history").to_pylist() == [{"s": 1}]
