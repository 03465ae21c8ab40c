"""A result that has been paid for is kept, and one odd result does not end a run."""

import numpy as np
import pytest

import replaydb
from replaydb import Result


def column(db, query):
    return db.sql(query).column(0).to_pylist()


def test_the_only_number_in_an_array_is_the_score(db):
    search = db.search("s")
    results = [np.array([0.5]), np.array([[0.5]], "float16"), [[0.5]], Result(np.array([0.5]), {"x": 1})]
    assert [search.evaluate(number, lambda action: results[action]) for number in range(4)] == [0.5] * 4
    search.record("one", np.array([0.5]))
    search.record_many(["a", "b"], np.full((2, 1), 0.5))
    assert column(db, "SELECT score FROM s") == [0.5] * 7
    with pytest.raises(replaydb.InvalidType, match=r"must be a number; got array\(\[1, 2\]\)"):
        search.evaluate("two", lambda action: np.array([1, 2]))


@pytest.mark.also_on("ray")
def test_a_score_outlives_the_refusal_of_its_state(db):
    search = db.search("s")
    result = Result(0.7, {"x": 3}, state={"step": 1, "seen": {1, 2}})
    with pytest.raises(replaydb.InvalidType, match=r"\{1, 2\}.* 0\.7, was recorded without its state, which was not"):
        search.evaluate("a", lambda action: result)
    assert search.evaluate("a", pytest.fail) == 0.7 and dict(db.state) == {}
    assert db.sql("SELECT score, x FROM s").to_pylist() == [{"score": 0.7, "x": 3}]


@pytest.mark.parametrize("odd", [{"curve": [[1.0]]}, {"rank": 1}, {"model": object()}, {3: 4}, {"big": bytes(10**5)}])
def test_only_the_field_that_does_not_fit_is_left_out(db, odd):
    search = db.search("s", budget=50_000)
    search.record("first", 0.0, {"curve": [1.0] * 2})
    with pytest.raises(replaydb.InvalidInput, match=f"recorded without the field '{next(iter(odd))}'"):
        search.evaluate("a", lambda action: Result(3.0, {"loss": {"last": 0.25}} | odd, {"step": 4}))
    assert search.evaluate("a", pytest.fail) == 3 and db.state["step"] == 4
    assert search.top_k(1)["loss"]["last"].tolist() == [0.25]


@pytest.mark.parametrize("fields", [[1, 2], {"a": bytes(600), "b": bytes(600)}])
def test_a_score_outlives_fields_that_are_refused_together(db, fields):
    search = db.search("s", budget=1000)
    with pytest.raises(replaydb.InvalidInput, match="recorded without its fields"):
        search.evaluate("a", lambda action: Result(3.0, fields))
    assert search.evaluate("a", pytest.fail) == 3
    assert "b" not in db.sql("FROM s").schema.names  # nor do they leave columns behind


def test_a_field_that_cannot_even_be_printed_is_left_out(db):
    class Unprintable:
        def __repr__(self):
            return self.never_set

    with pytest.raises(replaydb.InvalidType, match="without the field 'model'"):
        db.search("s").evaluate("a", lambda action: Result(3.0, {"model": Unprintable()}))
    assert column(db, "SELECT score FROM s") == [3]


def test_text_that_is_not_unicode_is_kept_with_escapes(db):
    search = db.search("s")
    search.enqueue([1, 2])
    assert search.work(lambda action: Result(1.0, {"log": "a\udc81b"})) == 2
    assert column(db, "SELECT log FROM s") == ["a\\udc81b"] * 2


def test_work_goes_on_past_odd_results_and_logs_them(db, caplog):
    search, paid = db.search("s", max_attempts=1), []
    results = [None, Result(1.0, {"x": {1}}), Result(2.0, state={"x": {1}}), Result("high"), 4.0]
    search.enqueue(range(5))
    assert search.work(lambda action: paid.append(action) or results[action]) == 3
    assert sorted(paid) == [0, 1, 2, 3, 4] and column(db, "SELECT score FROM s ORDER BY 1") == [1, 2, 4]
    errors = "\n".join(column(db, "SELECT error FROM attempts WHERE error IS NOT NULL"))
    for cause in ("got None", "without the field 'x'", "without its state", "got 'high'"):
        assert cause in caplog.text and cause in errors


def test_an_action_too_large_to_record_is_not_paid_for(db):
    search = db.search("s", budget=1000, max_attempts=1)
    with pytest.raises(replaydb.InvalidInput, match="budget"):
        search.evaluate("a" * 2000, pytest.fail)
    search.enqueue(["b" * 2000])
    assert search.work(pytest.fail) == 0
