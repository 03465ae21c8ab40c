"""An import loses, merges and alters no row for a guess. Each case is followed to what SQL shows."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replaydb

ADVICE = "import the study's own SQLite or journal file"


@pytest.fixture
def load(db, name, tmp_path):
    """Import lines, which " / " separates, and return the notes."""

    def load(lines, suffix="csv", **options):
        (path := tmp_path / f"data.{suffix}").write_text(lines.replace(" / ", "\n") + "\n")
        return "\n".join(db.import_file(path, name, **{"goal": "max"} | options).notes)

    return load


@pytest.fixture
def scores(db, name):
    return lambda: dict(zip(*db.sql(f"SELECT action_str, score FROM {name}").to_pydict().values(), strict=True))


def test_what_a_pruned_or_failed_trial_left_can_be_read(db, name, load):
    load("number,value,params_x,state / 0,0.25,2.0,PRUNED / 1,0.1,3.0,COMPLETE / 2,,4.0,FAIL / 3,,5.0,PRUNED")
    trials = db.sql(f"SELECT params.x, score, last_value, state FROM history.{name} ORDER BY number").to_pylist()
    assert [tuple(trial.values()) for trial in trials] == [
        (2, None, 0.25, "PRUNED"),
        (3, 0.1, None, "COMPLETE"),
        (4, None, None, "FAIL"),
        (5, None, None, "PRUNED"),
    ]
    assert db[name].stats().best == 0.1 and len(db[name]) == 1


def test_optunas_none_is_an_empty_cell(db, name, load, scores):
    notes = load("number,value,params_max_depth,state / 0,0.1,,COMPLETE / 1,0.5,3.0,COMPLETE")
    assert scores() == {'{"max_depth":null}': 0.1, '{"max_depth":3}': 0.5}
    assert db[name].stats().best == 0.5 and "column 'params_max_depth': line 2 has an empty cell" in notes


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        ("value,params_depth,params_lr,state / 1,,0.1,COMPLETE / 2,3.0,0.2,COMPLETE", "'params_depth': line 2"),
        ("value,params_batch,state / 1,16,COMPLETE / 2,32,COMPLETE", "'params_batch': line 2"),
    ],
)
def test_what_an_optuna_file_cannot_tell_is_noted(load, scores, lines, said):
    assert any(said in note and ADVICE in note for note in load(lines).splitlines())
    assert sorted(scores().values()) == [1, 2]


def none_beside_others(trial):
    trial.suggest_categorical("depth", [None, 3])
    trial.suggest_categorical("kind", ["a", "b"])
    trial.suggest_categorical("clip", ["none", "None", 2])


def digits_and_none(trial):
    trial.suggest_categorical("batch", [None, "16", "32"])


def conditional(trial):
    if trial.suggest_float("lr", 0, 1) > 0.5:
        trial.suggest_int("warmup", 1, 3)
    for layer in range(trial.suggest_int("layers", 1, 3)):
        trial.suggest_int(f"units_{layer}", 4, 6)
    if trial.number >= 25:
        trial.suggest_int("added_later", 1, 2)


def beyond_the_plain_table(trial):
    if trial.suggest_categorical("batch", ["16", "32", "True", "0.5"]) == "16":
        trial.suggest_categorical("depth", [None, 3])


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("suggest", [none_beside_others, digits_and_none, conditional, beyond_the_plain_table])
def test_every_trial_of_a_real_study_is_found_by_its_params(db, name, tmp_path, suggest, suffix):
    optuna = pytest.importorskip("optuna")
    pytest.importorskip("pandas")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(lambda trial: suggest(trial) or trial.suggest_float("x", 0, 1), 40)
    attrs = ("value", "datetime_start", "params", "state", *["distributions"] * (suggest is beyond_the_plain_table))
    table, path = study.trials_dataframe(attrs), tmp_path / f"study.{suffix}"
    if suffix == "csv":
        table.to_csv(path)
    elif suggest in (digits_and_none, conditional):
        table.to_parquet(path)
    else:
        pytest.skip("Parquet cannot hold a column of mixed types, or of distributions")
    notes = db.import_file(path, name, goal="min").notes
    assert [db[name].lookup(trial.params).score for trial in study.trials] == [trial.value for trial in study.trials]
    assert any(ADVICE in note for note in notes) == (suggest is not beyond_the_plain_table)


def test_an_infinite_parameter_is_kept_as_text(load, scores):
    notes = load("number,value,params_clip,state / 0,0.5,1.0,COMPLETE / 1,0.25,inf,COMPLETE")
    assert scores() == {'{"clip":1.0}': 0.5, '{"clip":"inf"}': 0.25}
    assert "column 'params_clip', starting at line 3" in notes


@pytest.mark.parametrize(
    ("lines", "action", "actions"),
    [
        ("max_depth,acc / None,0.9 / 3,0.8", "max_depth", [None, 3]),
        ("max_depth,acc / ,0.9 / 3,0.8", "max_depth", [None, 3]),
        ("d,acc / None,1 / none,2 / NA,3 / -,4 / 5,5 / nan,6", "d", [None, "none", "NA", "-", 5, "nan"]),
        ("d,k,acc / None,1,1 / ,1,2 / 3,NA,3", "d,k", [{"d": None, "k": 1}, {"k": 1}, {"d": 3}]),
        ('d,acc / "[1, -Infinity]",1 / [2],2', "d", [[1, "-inf"], [2]]),
        ('{"d": null, "acc": 1} / {"d": "None", "acc": 2} / {"d": 3, "acc": 3}', "d", [None, "None", 3]),
        ('{"c": {"d": null, "k": 1}, "acc": 1} / {"c": {"k": 1}, "acc": 2}', "c", [{"d": None, "k": 1}, {"k": 1}]),
        ('{"d": ["l", Infinity], "acc": 1} / {"d": "x", "acc": 2}', "d", [["l", "inf"], "x"]),
    ],
)
def test_every_scored_row_has_an_action_of_its_own(load, scores, lines, action, actions):
    load(lines, "jsonl" if lines.startswith("{") else "csv", action=action, score="acc")
    assert list(map(json.loads, scores())) == actions


def test_a_row_that_may_hold_totals_is_refused_or_kept(cli, db, store, name, tmp_path):
    (path := tmp_path / "data.csv").write_text("aggr,wins\nmax,3\nmean,4\nsum,7\n")
    refusal = cli("import", store, path, "--into", name).err
    assert "line 4" in refusal and "--keep-totals" in refusal
    assert cli("import", store, path, "--into", name, "--keep-totals").code == 0
    assert db.sql(f"SELECT wins FROM {name}")["wins"].to_pylist() == [3, 4, 7]


@pytest.mark.parametrize("options", [{}, {"action": "n"}], ids=["buffer", "search"])
@pytest.mark.parametrize("second", ['"1e-3"', "0.001"])
def test_a_score_in_quotes_is_a_number(db, name, load, options, second):
    lines = f'{{"n": 1, "acc": "0.912"}} / {{"n": 2, "acc": {second}}} / {{"n": 3, "acc": "N/A"}}'
    assert load(lines, "jsonl", score="acc", **options) == "column 'acc' holds text, which is read as float64"
    column = "score" if options else "acc"
    assert db.sql(f"SELECT {column} FROM {name} WHERE {column} IS NOT NULL")[column].to_pylist() == [0.912, 0.001]


def test_scores_as_text_in_other_formats_go_into_a_stored_score(db, name, tmp_path):
    db.buffer(name, score="acc").add({"acc": 0.25})
    pq.write_table(pa.table({"acc": ["0.5", None]}), tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", acc=["0.75"])
    for file in "a.parquet", "a.npz":
        db.import_file(tmp_path / file, name)
    assert db.sql(f"SELECT acc FROM {name}")["acc"].to_pylist() == [0.25, 0.5, None, 0.75]


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("fields", [["报酬", "é\\x", "😀"], ["é"], [f"field_{n}" for n in range(600)]])
def test_an_npz_keeps_the_names_of_structured_fields(db, name, tmp_path, fields):
    np.savez(tmp_path / "a.npz", steps=np.array([tuple(range(len(fields)))], [(field, "i2") for field in fields]))
    db.import_file(tmp_path / "a.npz", name)
    assert db.sql(f"SELECT steps FROM {name}")["steps"].to_pylist() == [{field: n for n, field in enumerate(fields)}]


@pytest.mark.parametrize(("stored", "permutation"), [((3, 2), [1, 0]), ((2, 3), None), ((2, 3, 4), [2, 0, 1])])
def test_a_parquet_tensor_has_its_logical_shape(db, name, tmp_path, stored, permutation):
    size = np.prod(stored)
    flat = pa.FixedSizeListArray.from_arrays(np.arange(2 * size), size)
    tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int64(), stored, None, permutation), flat)
    pq.write_table(pa.table({"t": tensors, "many": pa.ListArray.from_arrays([0, 2, 2], tensors)}), tmp_path / "a.pq")
    assert len(db.import_file(tmp_path / "a.pq", name).notes) == 2 * (len(stored) == 3)
    expected = np.array([tensor.transpose(permutation or [0, 1]) for tensor in np.arange(2 * size).reshape(2, *stored)])
    rows = db[name].to_dict()
    assert rows["t"].tolist() == expected.tolist() == rows["many"][0].tolist()
    assert db.sql(f"SELECT t FROM {name}")["t"].to_pylist() == expected.reshape(2, -1).tolist()
    shape = db.sql("SELECT shape FROM meta.fields WHERE collection = ? AND field = 't'", [name])["shape"][0].as_py()
    assert shape == ([2, 3] if len(stored) == 2 else [4, 2, 3])


def test_bare_spaces_that_tell_tokens_apart_are_not_removed_on_a_guess(db, name, load, scores):
    tokens = "token,n /  the,1 / the,1 / the ,1 /  ,1"  # as pandas writes them
    with pytest.raises(replaydb.InvalidInput, match=r"line 3 has 'the', and another has it after a space.*--text"):
        load(tokens, action="token", score="n")
    load(tokens, action="token", score="n", text="token")
    assert set(scores()) == {'" the"', '"the"', '"the "', '" "'}


@pytest.mark.parametrize("lines", ["n, t / 1, a / 2,a", "n,t /  1, a / 2,a", "n,t / 1, a  / 2,a", 'n,t / "1",a  / 2,a'])
def test_stray_spaces_are_still_removed(db, name, load, lines):
    load(lines, score="n")
    assert db[name].to_dict()["t"].tolist() == ["a", "a"]
