"""Optuna's studies in SQL, under the commands, and from Optuna's own files."""

import csv
import math
import sqlite3

import duckdb
import pyarrow.parquet as pq
import pytest

import replaydb
from support import kill, owner_pid

optuna = pytest.importorskip("optuna")

from optuna_storage.objectives import described, seeded, two_objectives  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::optuna.exceptions.ExperimentalWarning")


@pytest.fixture(scope="module")
def storage(db):
    return replaydb.optuna.Storage(db)


@pytest.fixture(scope="module")
def live(storage):
    """It has trials in every state."""
    study = seeded(storage, "live", trials=20)
    study.ask().suggest_float("x", -5, 5)
    study.enqueue_trial({"x": 1})
    return study


@pytest.fixture(scope="module")
def front(storage):
    sampler = optuna.samplers.RandomSampler(0)
    study = optuna.create_study(
        storage=storage, study_name="front", directions=["minimize", "maximize"], sampler=sampler
    )
    study.optimize(two_objectives, n_trials=20)
    study.add_trial(study.best_trials[0])
    return study


def types_of(db, view):
    return {row["column_name"]: row["column_type"] for row in db.sql(f"DESCRIBE {view}").to_pylist()}


def ranked(study):
    return sorted(study.get_trials(states=[optuna.trial.TrialState.COMPLETE]), key=lambda trial: trial.value)


def test_the_view_has_every_trial_and_a_typed_column_for_each_parameter(db, live):
    parameters = {"x": "DOUBLE", "kind": "VARCHAR", "depth": "BIGINT", "lr": "DOUBLE", "odd": "VARCHAR"}
    assert parameters.items() <= types_of(db, "live").items()
    rows = db.sql("SELECT number, state, value, x, kind, depth, lr, (user_attrs ->> '$.note.x')::DOUBLE FROM live")
    assert [tuple(row.values()) for row in rows.to_pylist()] == [
        (t.number, t.state.name, t.value, *map(t.params.get, ["x", "kind", "depth", "lr"]),
         t.user_attrs.get("note", {}).get("x"))
        for t in live.trials
    ]  # fmt: skip
    steps = db.sql("SELECT number, step, value FROM meta.intermediate_values WHERE collection = 'live' ORDER BY ALL")
    assert [tuple(row.values()) for row in steps.to_pylist()] == [
        (t.number, step, None if math.isnan(value) else value)
        for t in live.trials
        for step, value in t.intermediate_values.items()
    ]
    about = (
        "SELECT directions, (user_attrs ->> '$.about.limit')::DOUBLE AS x FROM meta.studies WHERE collection = 'live'"
    )
    assert db.sql(about).to_pylist() == [{"directions": ["min"], "x": math.inf}]


def test_any_name_and_any_choice_gets_a_column(db, storage, cli, store):
    study = optuna.create_study(storage=storage, study_name='it\'s "odd"; <b>')
    trial = study.ask()
    choices = {
        "value": 1, "X": True, "x": 2.5, "": "empty", "a/b~0.c": -math.inf, '"; DROP': "'", "0": 2**70, "*": None,
        "<script>": "<i>",
    }  # fmt: skip
    for name, choice in choices.items():
        trial.suggest_categorical(name, [choice])
    study.tell(trial, 7.0)
    (row,) = db.sql('FROM "it\'s ""odd""; <b>"').to_pylist()
    names = ["params_value", "X", "params_x", "params_", *list(choices)[4:]]
    assert [row[name] for name in ["value", *names]] == [7.0, *choices.values()]
    page = cli("report", store, "--only", study.study_name, "-o", "-")
    assert page.code == 0 and "&lt;script&gt;" in page.out and "<script>" not in page.out and "<i>" not in page.out


def test_info_counts_the_trials(cli, store, live):
    detail = cli("info", store, "live", "--json").json()
    expected = {"kind": "study", "rows": 22, "evaluated": 20, "running": 1, "queued": 1, "best": live.best_value}
    assert expected.items() <= detail.items()
    assert detail["states"]["PRUNED"] == sum(trial.state.name == "PRUNED" for trial in live.trials) > 0
    assert detail["parameters"]["depth"] == "BIGINT"
    assert "the lowest value is best" in cli("info", store, "live").out
    assert ["live", "study", "22"] in [line.split()[:3] for line in cli("info", store).out.splitlines()]


def test_top_lists_the_best_complete_trials_or_the_front(cli, store, live, front):
    shown = cli("top", store, "live", "-k", 3, "--json").json()
    assert [(row["number"], row["x"]) for row in shown] == [(t.number, t.params["x"]) for t in ranked(live)[:3]]
    nets = cli("top", store, "live", "--where", "kind = 'net'", "--json").json()
    assert [row["number"] for row in nets] == [t.number for t in ranked(live) if t.params["kind"] == "net"][:10]
    shown = cli("top", store, "front", "-k", 99, "--json").json()
    assert sorted(row["number"] for row in shown) == [trial.number for trial in front.best_trials]
    assert cli("top", store, "front", "--where", "false").code == 0


def test_a_trial_that_violates_a_constraint_is_not_the_best(cli, store, storage, name):
    study = optuna.create_study(storage=storage, study_name=name, direction="maximize")
    for value, excess in ((1.0, -1.0), (3.0, 0.5), (2.0, 0.0)):
        trial = study.ask()
        trial.set_constraint("size", excess)
        study.tell(trial, value)
    assert [row["value"] for row in cli("top", store, name, "--json").json()] == [2.0, 1.0]
    assert cli("info", store, name, "--json").json()["best"] == study.best_value == 2.0


def test_watch_and_report_show_it(cli, store, live, front):
    reading = cli("watch", store, "--once", "--interval", 0.1, "--json").json()
    assert [c["best"] for c in reading["collections"] if c["name"] == "live"] == [live.best_value]
    assert [(job["collection"], job["action_str"][:5]) for job in reading["jobs"]] == [("live", '{"x":')]
    page = cli("report", store, "--only", "live", "--only", "front", "-o", "-")
    assert page.code == 0 and "Missing panel" not in page.out
    for text in ("Best so far (values_1)", "Pareto front", "Trials by 1 worker", f"{live.best_value:,.7g}"):
        assert text in page.out


def test_export_writes_the_view(cli, store, db, live, tmp_path):
    for suffix in ("parquet", "csv", "jsonl", "npz"):
        assert cli("export", store, "live", tmp_path / f"trials.{suffix}", "--json").json()["rows"] == 22
    exported = pq.read_table(tmp_path / "trials.parquet")
    assert exported.column_names == list(types_of(db, "live"))
    assert exported["depth"].to_pylist() == [trial.params.get("depth") for trial in live.trials]
    assert db.export("live", tmp_path / "best.csv", "value = ?", [live.best_value]) == 1
    (row,) = csv.DictReader((tmp_path / "best.csv").read_text().splitlines())
    assert float(row["x"]) == live.best_params["x"] and row["started"].endswith("Z")


def test_drop_deletes_it_and_clear_refuses(cli, store, db, storage, name):
    optuna.create_study(storage=storage, study_name=name).ask()
    assert "is an Optuna study" in cli("clear", store, name, "--yes").err
    assert "with its 1 trial" in cli("drop", store, name, "--yes").out and name not in db


def optuna_file(kind, path):
    if kind == "sqlite":
        return optuna.storages.RDBStorage(f"sqlite:///{path}")
    return optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "journal"])
def test_a_study_is_imported_exactly_and_once(cli, store, storage, tmp_path, name, kind):
    source = seeded(optuna_file(kind, file := tmp_path / "study.txt"), name, trials=6, direction="maximize")
    source.ask(), source.enqueue_trial({"x": 2})
    before = file.read_bytes()
    done = cli("import", store, file)
    assert done.code == 0 and "8 trials" in done.out and "highest" in done.out and "RUNNING" in done.err
    copied = optuna.load_study(study_name=name, storage=storage)
    assert described(copied, times=True) == described(source, times=True)
    copied.tell(copied.ask(), 1.0)
    assert cli("import", store, file, "--json").json()["already"] and len(copied.trials) == 8
    assert file.read_bytes() == before

    optuna.create_study(storage=source._storage, study_name="other", directions=["maximize", "minimize"])
    refusals = {
        "holds several studies": [],
        "no study named 'third'": ["--study", "third"],
        "with other trials": ["--study", "other", "--into", name],
        "Omit --goal": ["--study", "other", "--goal", "min"],
    }
    for message, options in refusals.items():
        assert message in (refused := cli("import", store, file, *options)).err and refused.code
    renamed = cli("import", store, file, "--study", "other", "--into", f"{name}b", "--json").json()
    assert (renamed["name"], renamed["directions"]) == (f"{name}b", ["max", "min"])


def test_a_damaged_or_foreign_file_imports_nothing(cli, store, db, tmp_path):
    seeded(optuna_file("journal", journal := tmp_path / "study.log"), "damaged", trials=2)
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join([*lines[:5], "{oops\n", *lines[5:]]))
    assert "may be damaged" in cli("import", store, journal).err
    with sqlite3.connect(other := tmp_path / "other.db") as database:
        database.execute("CREATE TABLE trials (x)")
    assert "export the table as CSV" in cli("import", store, other, "--into", "damaged").err
    (table := tmp_path / "rows.csv").write_text("x\n1\n")
    assert "--into" in cli("import", store, table).err
    assert "damaged" not in db


@pytest.mark.slow
def test_a_killed_store_is_backed_up_merged_and_read_by_stock_duckdb(path, tmp_path):
    storage = replaydb.optuna.Storage(path, fail_asked=True)
    storage.store.buffer("first").add({"x": 1})
    study = seeded(storage, trials=6)
    study.ask()
    storage.store.backup(backup := tmp_path / "backup.duckdb")
    kill(owner_pid(path))
    expected = described(study, times=True)
    storage.close()
    with duckdb.connect(backup, read_only=True) as stock:
        assert stock.sql("SELECT state, x FROM s WHERE number IN (0, 6)").fetchall() == [
            ("COMPLETE", 0.5),
            ("FAIL", None),
        ]
    with replaydb.optuna.Storage(tmp_path / "other.duckdb", in_process=True) as storage:
        (other := seeded(storage, trials=6)).tell(other.ask(), state=optuna.trial.TrialState.FAIL)
        others = described(other, times=True)[3]
    *_, totals = replaydb.merge(merged := tmp_path / "merged.duckdb", [backup, tmp_path / "other.duckdb"])
    assert (totals.rows, totals.running) == (14, 0)
    with replaydb.optuna.Storage(merged, in_process=True) as storage:
        both = optuna.load_study(study_name="s", storage=storage)
        *about, trials = described(both, times=True)
        assert about == list(expected[:3]) and trials[:6] == expected[3][:6]
        assert [trial | {"number": 0} for trial in trials[7:]] == [trial | {"number": 0} for trial in others]
        assert both.tell(both.ask(), 0.0).number == 14
    with duckdb.connect(merged) as stock:
        stock.execute("DELETE FROM _replaydb.trials WHERE number = 1")
    with replaydb.open(merged, in_process=True) as db:
        assert db.check() == [
            "'s': 1 trials are missing from its numbers.",
            "'s': 4 intermediate values belong to no trial.",
        ]
