"""An import neither bends a search's results nor brings a file in twice, and an export loses nothing."""

import math

import numpy as np
import pytest

import replaydb
from replaydb import InvalidInput

FORMATS = ["parquet", "npz", "csv", "jsonl"]


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    with replaydb.open(tmp_path_factory.mktemp("results") / "run.duckdb", in_process=True) as db:
        yield db
        assert db.check() == []


@pytest.fixture
def load(db, name, tmp_path):
    """Import lines, which " / " separates, whose score is the column s and whose action is a."""

    def load(lines, suffix="csv", **options):
        (path := tmp_path / f"data.{suffix}").write_text(lines.replace(" / ", "\n") + "\n")
        return db.import_file(path, name, **{"action": "a", "score": "s", "goal": "max"} | options)

    return load


def results(search):
    history = search.history()
    return list(zip(history["action_str"], history["score"].tolist(), history["repeats"].tolist(), strict=True))


@pytest.mark.parametrize("action", [None, "a"], ids=["buffer", "search"])
def test_a_goal_is_never_assumed(db, name, load, tmp_path, action):
    with pytest.raises(InvalidInput, match="--goal min or --goal max"):
        load("a,s / x,1", action=action, goal=...)
    load("a,s / x,1", action=action, goal="min")
    load("a,s / y,2", action=action, goal=...)
    db.export(name, path := tmp_path / "rows.parquet")
    db.search(f"{name}_max") if action else db.buffer(f"{name}_max", score="s")
    with pytest.raises(InvalidInput, match="has the goal min"):
        db.import_file(path, f"{name}_max")


def test_repeats_are_averaged_on_request_and_never_chosen_among(db, name, load):
    lines = "a,s / x, / x,0.75 / y,0.5 / x,0.125 / y,0.5 / x,0.125"
    with pytest.raises(InvalidInput, match=r'line 5 repeats the action "x".*--repeats'):
        load(lines)
    assert load(lines, repeats=True).skipped == 1
    assert sorted(results(db[name])) == [('"x"', pytest.approx(1 / 3), 3), ('"y"', 0.5, 2)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"conflicts": "keep"}, (0.5, 3)), ({"conflicts": "replace"}, (1.0, 1)), ({"repeats": True}, (0.625, 4))],
)
def test_a_paid_result_changes_only_on_request(db, name, load, options, expected):
    search = db.search(name)
    search.evaluate("paid", lambda action: 0.5, repeats=3)
    search.record("failed", math.nan)
    assert load("a,s / paid,0.5 / failed,0.25").skipped == load("a,s / paid, / b,0").skipped == 1
    with pytest.raises(InvalidInput, match=r'line 3 gives "paid" the score 1.0, but .* has 0.5.*--conflicts keep'):
        load("a,s / new,0 / paid,1")
    assert results(search) == [('"paid"', 0.5, 3), ('"failed"', 0.25, 1), ('"b"', 0, 1)]
    load("a,s / new,0 / paid,1", **options)
    assert ('"paid"', *expected) in results(search) and search.lookup("new").score == 0


def test_a_list_of_plans_is_not_recorded_as_failures(load):
    with pytest.raises(InvalidInput, match="no score under 's'"):
        load("a,s / x, / y,")


def test_a_result_that_arrives_during_an_import_stands(db, name, load):
    search = db.search(name)
    with pytest.raises(replaydb.Busy, match="Nothing was imported"):
        load("a,s / x,1 / y,2", progress=lambda done, total: done == total and search.record("y", 9))
    assert results(search) == [('"y"', 9, 1)]


@pytest.mark.parametrize(
    ("lines", "options", "actions"),
    [
        ("a,s / 1,1 / 1.0,2 / 0.5,3", {}, ["1", "1.0", "0.5"]),
        ("a;s / 1;1,5 / 1,0;2 / auto;3", {}, ["1", "1.0", '"auto"']),
        ('a,s / "[1, 0.5]",1 / "[1.0, 0.5]",2', {}, ["[1,0.5]", "[1.0,0.5]"]),
        ('{"a": 1, "s": 1} / {"a": 1.0, "s": 2}', {"suffix": "jsonl"}, ["1", "1.0"]),
        ("a,s / 1e-100,1 / auto,2 / None,3 / 3,4", {}, ["1e-100", '"auto"', "null", "3"]),
        ("a,s / a1,1 / 12,2", {}, ['"a1"', '"12"']),
        ("a,s / 3.10,1 / 3.1,2", {"text": "a"}, ['"3.10"', '"3.1"']),
        ("a,s / 3.10,1 / 3.9,2", {"decimal": "."}, ["3.1", "3.9"]),
        ("a,s / x,0.10 / y,0.9", {}, ['"x"', '"y"']),
    ],
)
def test_an_action_is_what_its_cell_spells(db, name, load, lines, options, actions):
    load(lines, **options)
    assert db[name].history()["action_str"].tolist() == actions


@pytest.mark.parametrize("lines", ["a,s / 3.10,1 / 3.9,2", "a,v,s / x,1.20,1 / y,1.2,2", "a,version,s / x,3.10,1"])
def test_a_version_is_not_taken_for_a_number(load, lines):
    with pytest.raises(InvalidInput, match=r"line 2 has .*last zero.*--text .*--decimal"):
        load(lines)


def test_a_number_whose_spelling_the_file_lost_answers_for_both(db, name, load, tmp_path):
    load("a,b,s / 3.0,x,1 / ,y,2", action="a,b")  # as pandas writes integers beside a gap
    db.export(name, path := tmp_path / "again.csv")
    db.import_file(path, f"{name}_copy", goal="max")
    for search in db[name], db[f"{name}_copy"]:
        assert [search.lookup({"a": a, "b": "x"}).score for a in (3, 3.0)] == [1, 1]


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("system_attrs_constraints:size", ["0.5", "0.0", ""]),
        ("system_attrs_constraints", ['"(-1.0, np.float64(1e-05))"', '"(-1.0, 0.0)"', ""]),
        ("system_attrs_constraints", ['"[-1.0, 2.0]"', '"[-1.0, -2.0]"', ""]),
    ],
)
def test_an_infeasible_trial_is_kept_but_is_not_best(db, name, load, column, cells):
    rows = (f"{3 - n},{n},COMPLETE,{cell}" for n, cell in enumerate(cells))
    assert load(" / ".join([f"value,params_x,state,{column}", *rows]), action=None, score=None).failed == 1
    assert db[name].top_k(9)["score"].tolist() == [2, 1]
    assert (found := db[name].lookup({"x": 0})).score == 3 and found.feasible is False


def test_an_exported_study_does_not_rank_its_infeasible_trials(db, name, tmp_path):
    optuna = pytest.importorskip("optuna")
    from replaydb.optuna import Storage

    def objective(trial):
        trial.set_constraint("positive", -(x := trial.suggest_int("x", -1, 1)))
        return x

    sampler = optuna.samplers.BruteForceSampler(seed=0)
    optuna.create_study(storage=Storage(db), study_name=name, sampler=sampler).optimize(objective, n_trials=3)
    db.export(name, path := tmp_path / "study.parquet")
    db.import_file(path, f"{name}_rows")
    with pytest.raises(InvalidInput, match="score"):
        db[f"{name}_rows"].top_k(1)
    db.import_file(path, f"{name}_search", action="x", score="value", goal="min")
    assert db[f"{name}_search"].stats().best == 0


@pytest.mark.parametrize("history", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_an_exported_search_comes_back_whole(db, name, tmp_path, format, history):
    search, draws = db.search(name, goal="min", capacity=1), iter([1.0, 2.0, 3.0, 6.0])
    search.record({"lr": 1, "b": 0}, 5.0, {"status": "mine", "n": 1})
    search.evaluate({"lr": 1.0}, lambda action: next(draws), repeats=4, parents=[{"lr": 1, "b": 0}])
    search.record({"lr": 3}, math.nan, {"n": 2})
    search.record({"lr": 4}, 0.0, lookup_only=True)
    path = tmp_path / f"search.{format}"
    assert db.export(name, path, history=history) == 4
    copy = db[db.import_file(path, f"{name}_copy", **{"goal": "min"} if format in ("csv", "jsonl") else {}).name]
    query = "SELECT * EXCLUDE (_id, _seq, _bytes, _priority, worker) FROM history.{} ORDER BY _seq"
    assert db.sql(query.format(copy.name)).to_pylist() == db.sql(query.format(name)).to_pylist()
    assert copy.evaluate({"lr": 1.0}, None, repeats=4) == copy.stats().best == 3
    assert list(copy.lineage({"lr": 1.0})["action"][1]) == ["lr", "b"]
    assert db.import_file(path, name).skipped == 4


def test_a_history_of_the_second_format_is_recognised(db, name, load):
    header = "action_str,score,rank,on_policy,status,repeats,spread,params.lr"
    load(f'{header} / "{{""lr"":2}}",3.0,,false,done,4,0.5,2', action=None, score=None)
    assert db[name].evaluate({"lr": 2.0}, None, repeats=4) == 3 and not {"status", "params.lr"} & set(db[name].fields)


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_objectives_come_back(db, name, tmp_path, format):
    goal = {"loss": "min", "acc": "max"}
    db.search(name, goal=goal).record_many([*"abc"], {"loss": [1, 2, 3], "acc": [1, 3, 2]})
    db.export(name, path := tmp_path / f"search.{format}")
    db.import_file(path, f"{name}_copy", **{"goal": goal} if format == "csv" else {})
    assert db[f"{name}_copy"].pareto()["action"].tolist() == ["a", "b"]


@pytest.mark.parametrize("format", FORMATS)
def test_gaps_and_text_survive_a_round_trip(db, name, tmp_path, format):
    rows = [
        {"n": 0, "x": 0.0, "on": False, "code": "12", "word": "", "day": "31.01.2026", "v": [1, 2]},
        {"on": True},
        {"code": "NA", "word": " the "},
        {"n": 2, "x": math.inf, "word": "true"},
    ]
    buffer = db.buffer(name)
    for row in rows:
        buffer.add(row)
    db.export(name, path := tmp_path / f"rows.{format}")
    db.import_file(path, f"{name}_copy")
    query = 'SELECT n, x, "on", code, word, day, v FROM {} ORDER BY _seq'
    assert db.sql(query.format(f"{name}_copy")).to_pylist() == db.sql(query.format(name)).to_pylist()


def test_a_file_stays_imported_until_the_collection_is_cleared_or_dropped(db, name, load, tmp_path):
    def already():
        return load("x / -1 / -2", action=None, score=None, goal=...).already

    buffer = db.buffer(name, capacity=3, evict="fifo")
    db.backup(before := tmp_path / "before.duckdb")
    assert [already(), already()] == [False, True]
    db.backup(after := tmp_path / "after.duckdb")
    buffer.extend({"x": np.arange(3)})
    assert already() and buffer.to_dict()["x"].tolist() == [0, 1, 2]
    for forget in buffer.clear, lambda: db.drop(name), lambda: db.restore(before, names=[name]):
        forget()
        assert [already(), already(), len(db[name])] == [False, True, 2]
    db.drop(name)
    db.restore(after, names=[name])
    assert already() and list(db.state) == []


def test_draws_are_not_counted_again_after_a_clear(db, name, load):
    load("a,s / x,1", repeats=True)
    db[name].clear()
    assert load("a,s / x,1", repeats=True).already and not load("a,s / x,1", repeats=True, again=True).already
    assert results(db[name]) == [('"x"', 1, 2)]


def test_a_limit_below_what_is_held_needs_shrink(db, name, load):
    db.buffer(name).extend({"x": np.arange(9)})
    plain = {"action": None, "score": None, "goal": ..., "capacity": 2}
    with pytest.raises(InvalidInput, match="--shrink"):
        load("x / 9", **plain)
    assert len(db[name]) == 9 and load("x / 9", shrink=True, **plain).evicted == 8


def groups_of(db, name):
    query = f"SELECT list(x ORDER BY _seq) FROM {name} GROUP BY _group ORDER BY 1"
    return db.sql(query)[0].to_pylist()


@pytest.mark.parametrize("format", FORMATS)
def test_groups_of_any_size_survive_an_export(db, name, tmp_path, monkeypatch, format):
    monkeypatch.setattr("replaydb._store.transfer.import_groups.PART_ROWS", 2)
    for group in (expected := [[1, 2, 3, 4, 5], [6], [7, 8]]):
        db.buffer(name).add_group({"x": group})
    db.export(name, path := tmp_path / f"queue.{format}")
    assert db.import_file(path, copy := f"{name}_copy").kept == 8
    assert groups_of(db, copy) == expected and list(db[copy].take(1).batch) == ["x"]
    with pytest.raises(replaydb.Error, match="capacity"):
        db.import_file(path, f"{name}_small", capacity=6)
    db.import_file(path, f"{name}_small", capacity=6, evict="fifo")
    assert groups_of(db, f"{name}_small") == expected[1:]


@pytest.mark.parametrize("given_whole", [[], [[4, 5, 6]]])
def test_groups_that_were_made_by_key_survive_an_export(db, name, tmp_path, given_whole):
    queue = db.buffer(name, group_by="key", group_size=2)
    for x in range(4):
        queue.add({"key": x % 2, "x": x})
    queue.add({"key": 2, "x": 8})  # whose group is unfinished
    for group in given_whole:
        queue.add_group({"key": [0] * 3, "x": group})
    db.export(name, path := tmp_path / "queue.parquet")
    db.import_file(path, copy := f"{name}_copy")
    db[copy].add({"key": 2, "x": 9})
    assert groups_of(db, copy) == [[0, 2], [1, 3], *given_whole, [8, 9]]


@pytest.mark.parametrize("format", FORMATS)
def test_a_stray_row_joins_no_whole_group_on_import(db, name, tmp_path, format):
    queue = db.buffer(name, group_by="key", group_size=2)
    queue.add({"key": 0, "x": 0})
    queue.extend({"key": [0, 0], "x": [1, 2]})
    db.export(name, path := tmp_path / f"queue.{format}")
    assert db.import_file(path, copy := f"{name}_copy").kept == 3
    assert groups_of(db, copy) == [[0], [1, 2]]


def test_a_group_whose_rows_lie_apart_is_refused(db, name, load):
    lines, plain = "x,_group / 1,7 / 2,8 / 3,7", {"action": None, "score": None, "goal": ...}
    with pytest.raises(InvalidInput, match="--skip _group"):
        load(lines, **plain)
    assert name not in db and load(lines, skip="_group", **plain).kept == 3


def test_the_format_that_is_named_is_the_one_read(db, name, tmp_path):
    (path := tmp_path / "rows.json").write_text("x,y\n1,2\n")
    assert db.import_file(path, name, format="csv").kept == 1 and list(db[name]) == [{"x": 1, "y": 2}]
    with pytest.raises(InvalidInput):
        db.import_file(path, f"{name}_other", format="parquet")
