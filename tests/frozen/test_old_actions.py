"""A result from an earlier release is a hit for the spelling that it was given in, or for either if that was lost."""

import pytest

import replaydb
from frozen import old_actions
from frozen.old_actions import LONG, scores, verify_second


@pytest.mark.parametrize("name", ["first", "continued"])
def test_a_result_of_the_first_format_answers_for_either_until_it_is_replaced(tmp_path, name):
    with replaydb.open(path := old_actions.copy_to(tmp_path, name), in_process=True) as db:
        search = db["s"]
        assert [search.evaluate({"n": n}, pytest.fail) for n in (1, 1.0, 2, 2.0)] == [9, 9, 2, 2]
        assert {"n": 2.0} in search and search.enqueue([{"n": 1.0}, {"n": 5.0}]) == 0
        assert search.evaluate({"n": 2.0}, lambda _: 4, repeats=2) == 3
        search.record({"n": 3.0}, 7, parents=[{"n": 1.0}])
        assert search.lineage({"n": 3.0})["score"].tolist() == [7, 9] and search.stats().evaluated == 4
        assert search.invalidate([{"n": 1.0}], requeue=True) == 1
        search.clear()
        search.record("new", 0, {"note": "kept"})
    with replaydb.open(path, in_process=True) as db:
        search, queued = db["s"], []
        assert scores(search, {"n": 1}, {"n": 2}, {"n": 2.0}, {"n": 3}, {"n": 3.0}, LONG) == [None, 3, 3, None, 7, 4]
        top = search.top_k(4)  # the standard history has taken what the pool held
        assert top["note"].tolist() == ["held", None, "held", "kept"] and top["action"][1] == LONG
        assert search.work(lambda action: queued.append(repr(action["n"])) or 0) == 3 and queued == ["5.0", "6", "1.0"]
        assert db.check() == []


@pytest.mark.parametrize("name", ["closed", "killed"])
def test_a_result_of_the_second_format_keeps_its_spelling(tmp_path, name):
    path = old_actions.copy_to(tmp_path, name)
    with replaydb.open(path, readonly=True, in_process=True) as db:
        verify_second(db)
    with replaydb.open(path, in_process=True) as db:
        verify_second(db)
        search, queued = db["s"], []
        assert search.enqueue([7.0, 4.0]) == 0 and search.evaluate(3, lambda _: 5, repeats=2) == 4
        assert search.work(lambda action: queued.append(repr(action)) or 0, timeout=30) == 2
        assert queued == ["7.0", "4.0"] and search.evaluate(5, lambda _: -5) == -5
        db["tight"].record("next", 0)
        assert db["tight"].stats().bytes <= 300 and db.check() == []


def test_old_stores_merge_with_their_spellings(tmp_path):
    with replaydb.open(new := tmp_path / "new.duckdb", in_process=True) as db:
        db.search("tight", budget=1).enqueue([])
    replaydb.merge(tmp_path / "out.duckdb", [*(old_actions.copy_to(tmp_path, n) for n in ("killed", "first")), new])
    with replaydb.open(tmp_path / "out.duckdb", in_process=True) as db:
        assert scores(db["s"], {"n": 1}, {"n": 1.0}, 5, 5.0) == [9, 9, None, 5] and len(db["tight"]) == 4
