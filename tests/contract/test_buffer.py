"""Adding, reading and the settings of a buffer."""

import pickle

import numpy as np
import pytest

import replaydb


@pytest.mark.also_on("ray")
def test_an_empty_buffer_has_a_length_and_says_why_it_cannot_sample(db):
    buf = db.buffer("b", score="r")
    assert (len(buf), len(buf.top_k(3)), len(buf.get([])), list(buf.batches(2)), buf.ready) == (0, 0, 0, [], False)
    assert len(buf.extend({"r": []})) == 0
    with pytest.raises(replaydb.Empty, match="'b'"):
        buf.sample(1)


@pytest.mark.also_on("ray")
def test_get_returns_rows_in_the_order_asked(db):
    buf = db.buffer("b")
    ids = buf.extend({"x": np.arange(5)})
    batch = buf.get(ids[[3, 0, 3]])
    assert batch["x"].tolist() == [3, 0, 3] and batch.ids.tolist() == ids[[3, 0, 3]].tolist()
    with pytest.raises(KeyError, match=str(ids[-1] + 10**9)):
        buf.get([ids[0], ids[-1] + 10**9])
    assert buf.get([-1, ids[1], 2**62], skip_missing=True)["x"].tolist() == [1]


@pytest.mark.also_on("in_process", "tcp")
def test_values_are_copied_in_and_batches_belong_to_the_caller(db):
    buf, values = db.buffer("b"), np.zeros((1, 3))
    ids = [buf.add({"x": values[0]}), *buf.extend({"x": values})]
    values += 1
    batch = buf.get(ids)
    batch["x"][:] = batch.ids[:] = 7
    assert buf.get(ids)["x"].tolist() == [[0, 0, 0]] * 2 and batch["x"].flags.c_contiguous


def test_a_batch_survives_pickling(db):
    buf = db.buffer("b")
    buf.extend({"x": [1.0, None], "n": {"t": ["a", "b"]}})
    batch = buf.sample(9, rng=0)
    copy = pickle.loads(pickle.dumps(batch))
    assert list(copy.rows()) == list(batch.rows()) and copy.population == 2


def test_columns_of_unequal_length_are_refused(db):
    buf = db.buffer("b")
    with pytest.raises(ValueError, match="'a' has 2, 'b' has 1"):
        buf.extend({"a": [1, 2], "b": [1]})
    with pytest.raises(TypeError, match="'a'"):
        buf.extend({"a": 1})
    assert len(buf) == 0


@pytest.mark.also_on("ray")
def test_a_pass_gives_each_row_once_in_a_seeded_order(db):
    buf = db.buffer("b")
    buf.extend({"x": np.arange(100)})
    passes = [[batch["x"].tolist() for batch in buf.batches(32, rng=seed)] for seed in (1, 1, 2)]
    assert [len(batch) for batch in passes[0]] == [32, 32, 32, 4] and passes[0] == passes[1] != passes[2]
    assert sorted(np.concatenate(passes[0])) == list(range(100))
    assert sorted(next(buf.batches(50, where="x < 3"))["x"]) == [0, 1, 2]


@pytest.mark.also_on("ray")
def test_rows_iterate_in_order_and_clear_removes_them(site):
    buf = site.db.buffer("b", capacity=50)
    old = buf.extend({"x": np.arange(7)})
    assert [row["x"] for row in buf] == list(range(7))
    buf.clear()
    assert (len(buf), buf.stats().bytes) == (0, 0)
    buf = site.reopen().buffer("b")
    assert buf.add({"x": 9}) > old.max() and list(buf) == [{"x": 9}] and buf.stats().capacity == 50


@pytest.mark.parametrize(("goal", "order"), [("max", [2, 0, 4, 3]), ("min", [3, 0, 4, 2])])
@pytest.mark.also_on("ray")
def test_top_k_breaks_ties_by_arrival_and_leaves_nan_out(db, goal, order):
    buf = db.buffer("b", score="r", goal=goal)
    buf.extend({"r": [1, np.nan, np.inf, -np.inf, 1, None], "n": np.arange(6)})
    assert buf.top_k(10)["n"].tolist() == order
    assert buf.top_k(1, where="n >= ?", params=[np.int64(4)])["n"].tolist() == [4]
    direction = "DESC" if goal == "max" else "ASC"
    assert db.sql(f"SELECT n FROM b ORDER BY r {direction} LIMIT 1")["n"].to_pylist() == order[:1]


@pytest.mark.also_on("ray")
def test_top_k_tells_large_integers_apart(db):
    buf = db.buffer("b", score="r")
    buf.extend({"r": np.array([2**53, 2**53 + 1, -5])})
    assert buf.top_k(3)["r"].tolist() == [2**53 + 1, 2**53, -5]


def test_top_k_needs_a_score_which_can_be_named_later(db):
    db.buffer("b").extend({"r": [1.0, 3.0, 2.0]})
    with pytest.raises(replaydb.InvalidInput, match="score="):
        db.buffer("b").top_k(1)
    assert db.buffer("b", score="r", goal="min").top_k(2)["r"].tolist() == [1, 2]


@pytest.mark.also_on("ray")
def test_settings_are_stored_and_a_new_limit_applies_at_once(site):
    site.db.buffer("b", budget="1.5MB", capacity=30, evict="fifo").extend({"x": np.arange(24)})
    buf = site.reopen().buffer("b")
    assert (buf.stats().budget, buf.stats().capacity) == (1_500_000, 30)
    site.db.buffer("b", capacity=6, budget=None, shrink=True)
    assert buf.to_dict()["x"].tolist() == list(range(18, 24))
    assert (buf.stats().budget, buf.stats().evicted) == (None, 18)


@pytest.mark.parametrize(
    "change", [{"score": "x"}, {"score": None}, {"goal": "min"}, {"bits": 2}, {"fields": {"r": "float32"}}]
)
@pytest.mark.also_on("ray")
def test_a_setting_that_would_change_the_meaning_of_rows_is_refused_by_name(db, change):
    db.buffer("b", score="r").add({"r": 1.0})
    with pytest.raises(replaydb.InvalidInput, match=next(iter(change))):
        db.buffer("b", **change)


@pytest.mark.parametrize(
    "setting",
    [
        {"budget": "lots"}, {"budget": 0}, {"budget": True}, {"capacity": 0}, {"capacity": 1.5}, {"evict": "random"},
        {"evict": "worst"}, {"keep_best": 1}, {"goal": "best"}, {"alpha": -1}, {"bits": 9}, {"only": "abc"},
        {"min_size": 10, "capacity": 5}, {"samples_per_insert": 0},
    ],
)  # fmt: skip
def test_a_bad_setting_is_named_and_creates_nothing(db, setting):
    with pytest.raises(replaydb.InvalidInput, match=next(iter(setting))):
        db.buffer("b", **setting)
    assert "b" not in db


@pytest.mark.also_on("ray")
def test_a_name_belongs_to_one_kind_until_it_is_dropped(db):
    buf = db.buffer("b")
    buf.add({"x": 1})
    with pytest.raises(replaydb.InvalidInput, match="is a buffer"):
        db.search("b")
    db.drop("b")
    with pytest.raises(replaydb.NotFound, match="'b'"):
        len(buf)
    assert len(db.search("b")) == 0 and isinstance(db["b"], replaydb.Search)


def test_staged_rows_are_durable_and_unseen_until_refresh(site):
    buf = site.db.buffer("b", evict="fifo")
    buf.add({"x": 0})
    new = buf.stage({"x": np.arange(400) + 100})
    buf.stage({"x": [1, 2]}, pool="reinforce")
    buf = site.reopen().buffer("b")
    assert (len(buf), buf.stats().staged, set(buf.sample(50)["x"])) == (1, 402, {0})
    assert buf.stats().bytes == 403 * 40 and site.db.sql("FROM b").num_rows == 1
    assert buf.refresh() == 402 and buf.stats().staged == 0
    assert buf.to_dict()["x"].tolist() == [0, 1, 2, *range(100, 500)] and buf.get(new[:1])["x"] == [100]


def test_staged_rows_count_against_the_budget_and_are_dropped_only_by_a_cap(db):
    buf = db.buffer("b", budget=400, evict="fifo")
    buf.extend({"x": np.arange(10)})
    buf.stage({"x": np.arange(4)})
    assert (len(buf), buf.stats().bytes) == (6, 400)
    with pytest.raises(replaydb.InvalidInput, match="refresh"):
        buf.stage({"x": np.arange(7)})
    db.buffer("b", pool_capacity=5).stage({"x": np.arange(50, 57)})
    assert (buf.stats().staged, buf.stats().staged_dropped) == (5, 6)
    buf.refresh()
    assert buf.to_dict()["x"].tolist() == [5, 6, 7, 8, 9, 52, 53, 54, 55, 56]
