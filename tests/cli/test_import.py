"""Importing files, through the command and the library."""

import json

import numpy as np
import pytest

import replaydb
from replaydb._files import source
from support import kill, owner_pid, shared_data, start_python

TRIALS = "arch,acc,note\n007,0.5,a\n010,0.9,b\n100,,c\n"


@pytest.fixture
def file(tmp_path):
    def write(text, name="data.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def test_real_files_give_their_known_answers(cli, db, store):
    def load(relative, name, *options):
        return cli("import", store, shared_data(relative), "--into", name, "--json", *options).json()

    assert load("imports/hiplot_sweep_ml1.csv", "hiplot", "--score", "valid ppl", "--goal", "min")["kept"] == 6968
    assert db["hiplot"].top_k(7)["valid ppl"].tolist() == [1.15] * 6 + [1.16]
    assert load("imports/ray_results_distiller.csv", "ray", "--score", "best_accuracy", "--goal", "max")["kept"] == 30
    pendulum = load("imports/sb_expert_pendulum.npz", "pendulum")
    assert pendulum["kept"] == 20_000 and "episode_returns" in pendulum["notes"][0]
    assert db["pendulum"].to_dict()["episode_starts"].sum() == 100
    nas = load("nas/nas-bench-macro_cifar10.json", "nas", "--action", "key", "--score", "mean_acc", "--goal", "max")
    assert nas["kept"] == 6561
    assert set(db["nas"].top_k(2)["action"]) == {"22212220", "22212202"}
    assert len(db["nas"].ids("action_str LIKE '\"0%'")) == 2187


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_an_optuna_study_gives_the_parameters_with_the_best_mean(cli, db, store, name, tmp_path, direction):
    optuna = pytest.importorskip("optuna")
    pytest.importorskip("pandas")
    noise = np.random.default_rng(0)

    def objective(trial):
        depth = trial.suggest_int("depth", 1, 4) if trial.suggest_categorical("kind", ["a", "b"]) == "a" else 2
        if trial.number % 7 == 3:
            trial.report(100.0 * (-1) ** trial.number, 0)
            raise optuna.TrialPruned
        if trial.number % 7 == 5:
            raise ZeroDivisionError
        return depth + noise.normal()  # the same parameters come up again, with other scores

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction=direction, sampler=optuna.samplers.RandomSampler(0))
    study.optimize(objective, 40, catch=ZeroDivisionError)
    study.trials_dataframe().to_csv(path := tmp_path / "study.csv")
    assert "--goal min or --goal max" in cli("import", store, path, "--into", name).err
    assert f"The goal is {direction[:3]}" in cli("import", store, path, "--into", name, "--goal", direction[:3]).out
    draws = {}
    for trial in study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
        draws.setdefault(json.dumps(trial.params), []).append(trial.value)
    params = {"minimize": min, "maximize": max}[direction](draws, key=lambda params: np.mean(draws[params]))
    best = db[name].top_k(1)
    assert (best["action"][0], best["score"][0]) == (json.loads(params), pytest.approx(np.mean(draws[params])))


def test_a_search_keeps_text_actions_and_logs_failures(db, name, file):
    done = db.import_file(file(TRIALS), name, action="arch", score="acc", goal="max")
    assert (done.kind, done.read, done.kept, done.failed) == ("search", 3, 2, 1)
    assert db[name].top_k(9)["action"].tolist() == ["010", "007"]
    assert db[name].lookup("100").status == "failed"


def test_rows_read_kept_and_evicted_are_reported(cli, db, store, name, file):
    db.buffer(name).add({"x": 1000})
    db.flush()
    path = file("x\n" + "\n".join(map(str, range(100))))
    ran = cli(
        "import", store, path, "--into", name, "--score", "x", "--goal", "max", "--capacity", 10, "--evict", "worst"
    )
    assert "100 rows read, 9 kept, 91 evicted" in ran.out
    assert db[name].top_k(10)["x"].tolist() == [1000, *range(99, 90, -1)]


def test_the_reading_options_reach_the_reader(cli, db, store, name, file):
    path = file("\n".join(["a|b", "имя|x", "щи|1,234"]).encode("cp1251"), "data.txt")
    options = ["--format", "csv", "--separator", "|", "--decimal", ",", "--encoding", "cp1251", "--header-line", 2]
    assert cli("import", store, path, "--into", name, *options).code == 0
    assert list(db[name]) == [{"имя": "щи", "x": 1.234}]


def test_columns_that_clash_with_the_store_are_renamed(db, name, file):
    row = {"a": 1, "m": {"loss": 0.5}, "rank": 3, "score": 4, "_id": 5, "action": "x", "rank_2": 6, "": 7}
    path = file(json.dumps(row) + "\n" + json.dumps(row | {"a": 2}), "data.jsonl")
    assert len(db.import_file(path, name, action="a", score="m.loss", goal="min").notes) == 4
    best = db[name].top_k(1)
    fields = ["score", "rank_3", "score_2", "_id_2", "action_2", "rank_2", "unnamed"]
    assert [best[field][0] for field in fields] == [0.5, 3, 4, 5, "x", 6, 7]
    db.import_file(path, f"{name} rows", score="m.loss", goal="min")
    assert db[f"{name} rows"].top_k(1)["m.loss"].tolist() == [0.5]


def test_a_later_file_may_bring_fractions_new_columns_and_other_case(db, name, file):
    db.import_file(file("loss,id\n1,9007199254740993\n"), name, score="loss", goal="min")
    db.import_file(file("Loss ,extra\n0.5,x\n"), name, score="loss")
    assert list(db[name]) == [{"loss": 1.0, "id": 2**53 + 1}, {"loss": 0.5, "extra": "x"}]


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("x,new\n1,a\n300,b\n", [], "cannot hold 300"),
        ("x,new\n1,a\n2,b,c\n", [], "line 3"),
        ("x,new\n1,a\n", ["--score", "new"], "must hold numbers"),
        ("x,new\n1,a\n", ["--action", "new", "--score", "x"], "is a buffer"),
        ("x,new\n1,a\n", ["--goal", "min"], "--score"),
        ("x,new\n1," + "a" * 999, ["--budget", 500], "whole budget"),
        ("big,new\n0.5,a\n", [], "float64 would round"),  # only the owner can find this, inside the transaction
    ],
)
def test_a_failed_import_changes_nothing(cli, db, store, name, file, text, options, said):
    buffer = db.buffer(name)
    buffer.add({"x": np.uint8(1), "big": 2**53 + 1})
    before = buffer.fields, buffer.stats()
    ran = cli("import", store, file(text), "--into", name, "--capacity", 5, *options)
    assert ran.code == 1 and said in ran.err
    assert (buffer.fields, buffer.stats()) == before


def test_a_file_that_changes_midway_leaves_no_collection(db, name, tmp_path):
    np.savez(path := tmp_path / "rows.npz", x=np.zeros((3, source.CHUNK_BYTES // 8)))
    with pytest.raises(replaydb.InvalidInput, match="changed while"):
        db.import_file(path, name, progress=lambda done, total: done and path.touch())
    assert name not in db


def test_a_failed_import_leaves_no_store(cli, tmp_path, file):
    path = file(TRIALS)
    assert "no column 'loss'" in cli("import", tmp_path / "new.duckdb", path, "--into", "t", "--score", "loss").err
    assert list(tmp_path.iterdir()) == [path]


def test_a_killed_import_leaves_nothing(db, store, name, file):
    script = """
        def pause(done, total):
            if done:
                print("spooled", flush=True)
                input()
        replaydb.open(sys.argv[1]).import_file(sys.argv[2], sys.argv[3], progress=pause)
    """
    with start_python(script, store, path := file(TRIALS), name) as importer:
        assert importer.stdout.readline() == "spooled\n"
        kill(importer.pid)
    assert name not in db
    with pytest.raises(replaydb.ConnectionFailed, match="Run it again"):
        db.import_file(path, name, progress=lambda done, total: done or kill(owner_pid(store)))
    assert name not in db
    assert db.import_file(path, name).kept == 3


@pytest.mark.slow
def test_an_import_whose_answer_died_with_the_owner_reports_success(db, store, name, file, monkeypatch):
    call = db._connection.call

    def losing_the_answer(request):
        if type(request).__name__ == "ApplySpool":
            call(request)
            kill(owner_pid(store))
        return call(request)

    monkeypatch.setattr(db._connection, "call", losing_the_answer)
    assert db.import_file(file(TRIALS), name).kept == len(db[name]) == 3
