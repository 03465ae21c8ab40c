"""Newcomers' mistakes: each is named, or is taken as it was meant."""

import time

import numpy as np
import pytest

import replaydb


def test_fields_that_do_not_fit_are_refused_before_the_evaluation(db):
    search = db.search("s", fields={"pair": ("int8", (2,))})
    with pytest.raises(replaydb.InvalidInput, match="pair"):
        search.evaluate(1, pytest.fail, fields={"pair": [1, 2, 3]})
    assert search.evaluate(1, float, fields={"pair": [1, 2]}, timeout=10) == 1


def test_pandas_labels_are_kept(db):
    pandas = pytest.importorskip("pandas")
    search, table = db.search("s"), pandas.DataFrame({"lr": [0.5, 0.25], "wd": [0.1, 0.2]})
    search.record(table.iloc[0], 1.0)
    assert search.lookup({"wd": 0.1, "lr": 0.5}).score == 1 and search.lookup([0.5, 0.1]) is None
    search.record(table["lr"], 2.0)
    assert search.lookup([0.5, 0.25]).score == 2
    for call in (search.enqueue, search.lookup):
        with pytest.raises(replaydb.InvalidType, match="table"):
            call(table)
    buffer = db.buffer("b")
    buffer.extend(table), buffer.add(table.iloc[0])
    assert buffer.to_dict()["lr"].tolist() == [0.5, 0.25, 0.5]


@pytest.mark.also_on("ray")
def test_a_misspelt_score_or_embedding_is_pointed_out(db):
    buffer = db.buffer("b", score="rewrd", embedding="emb")
    buffer.add({"reward": 1.0, "embedding": np.ones(4)})
    with pytest.raises(replaydb.InvalidInput, match=r"score names 'rewrd'.*'reward'"):
        buffer.top_k(1)
    with pytest.raises(replaydb.InvalidInput, match="embedding names 'emb'"):
        buffer.near_duplicate(np.ones((1, 4)))


def test_work_says_when_actions_have_used_their_attempts(db, caplog):
    search = db.search("s", max_attempts=1)
    search.enqueue([1])
    search.work(lambda action: 1 / 0)
    caplog.clear()
    assert search.work(float) == 0 and "max_attempts" in caplog.text


def test_a_filter_on_the_clock_is_asked_afresh(db):
    buffer = db.buffer("b")
    buffer.add({"n": 1})
    ages = "_time > (ago(INTERVAL 1 second) AT TIME ZONE 'UTC')"
    buffer.ids(ages)
    time.sleep(1.1)
    assert len(buffer.ids(ages)) == 0


MISTAKES = [
    (lambda db: db["b"].add({"x": np.zeros((3, 4))}), "use extend"),
    (lambda db: db["b"].extend([{"x": np.zeros(4)}]), "Turn a list of rows"),
    (lambda db: db["b"].set_priorities(db["b"].ids(), -0.5), "got -0.5"),
    (lambda db: db.search("s").record(1, (1.0, {"a": 1})), "Result"),
    (lambda db: db.episodes("e").writer().reset((np.zeros(2), {})), "obs, info"),
    (lambda db: replaydb.open("127.0.0.1:7683"), "replaydb://"),
    (lambda db: replaydb.open("run.duckdb", token="x" * 16), "replaydb://"),
    (lambda db: replaydb.Store("run.duckdb"), "replaydb.open"),
]


def test_the_error_says_what_to_do(db, subtests):
    db.buffer("b").add({"x": np.zeros(4)})
    for mistake, advice in MISTAKES:
        with subtests.test(advice), pytest.raises(replaydb.InvalidInput, match=advice):
            mistake(db)


@pytest.mark.also_on("ray")
def test_a_fraction_given_as_text_is_not_rounded_beside_integers(db):
    buffer = db.buffer("b")
    buffer.extend({"n": [0, 1, 1], "version": ["0.50", "0.5", "x"]})
    assert db.sql("SELECT count(*) AS c FROM b WHERE n > ?", ["0.5"])["c"].to_pylist() == [2]
    assert len(buffer.ids("n * 0.1 < $Limit", {"limit": "1.4e-1"})) == 3
    assert len(buffer.ids("n BETWEEN ? AND ? AND version = ?", ["-.5", "0.9", "0.50"])) == 1
    assert db.sql("SELECT ? AS text, ?::INT AS n", ["0.50", "2.5"]).to_pylist() == [{"text": "0.50", "n": 3}]
    assert buffer.delete(where="n <= ?", params=["0.5"]) == 1


def test_a_condition_that_names_a_field_which_hides_a_column_of_the_history_is_warned_of(db):
    search = db.search("s")
    search.record("a", float("nan"))
    search.record("b", 1.0, {"status": "converged"})
    for call in (search.history, lambda where: search.invalidate(where=where)):
        with pytest.warns(UserWarning, match="status_2"):
            assert not call("Status = 'failed'")
    assert search.invalidate(where="status_2 = 'failed'") == 1


def test_errors_about_conditions_name_the_fix(db):
    buffer, search = db.buffer("b"), db.search("s")
    ids = buffer.extend({"x": [1.0, 2.0], "reward": [None, None]})
    search.record({"depth": 1}, 1.0)
    mistakes = [
        (lambda: buffer.ids("reward IS NULL"), "fields="),
        (lambda: search.history("depth = 1"), r"params\.NAME"),
        (lambda: buffer.delete("x = 1"), "where="),
        (lambda: search.invalidate("params.depth = 1"), "where="),
        (lambda: buffer.update(ids, {"x": np.ones((2, 1))}), "last dimension"),
        (lambda: db.sql("SELECT params.depth FROM s"), r"history\.NAME"),
        (lambda: db.sql("FROM frame"), "tables="),
    ]
    for call, fix in mistakes:
        with pytest.raises(replaydb.Error, match=fix):
            call()
