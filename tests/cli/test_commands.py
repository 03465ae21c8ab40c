"""Help, docs and exit codes, and the commands that read a store."""

import csv
import io
import json
import subprocess
import sys

import duckdb
import numpy as np
import pytest
import typer

import replaydb
from replaydb._tools.cli.app import app
from support import ROOT

COMMANDS = typer.main.get_command(app).commands
OWN_PAGES = {"import": "files.md", "export": "files.md", "run": "run.md"}


@pytest.fixture(scope="module", autouse=True)
def _filled(db):
    search = db.search("s", goal="min")
    for action, score in ([1, 11], 3.0), ("007", 1.0), ({"lr": 0.5}, 2.0), ("bad", float("nan")):
        search.record(action, score, {"load": np.float32([0.1, score])})
    db.buffer("b", capacity=2).extend({"x": [1, 2, 3], "text": ["a", "=1+1", "\x1b[2J[red]"]})
    db.flush()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_and_is_documented(cli, command):
    assert COMMANDS[command].help
    assert [parameter.name for parameter in COMMANDS[command].params if not parameter.help] == []
    assert (shown := cli(command, "--help")).code == 0 and "<bool>" not in shown.out
    assert f"| `replaydb {command}" in (ROOT / "docs/cli.md").read_text()


@pytest.mark.parametrize("command", ["info", "top", "sql", "check", "clear", "drop", *OWN_PAGES])
def test_every_option_is_documented(command):
    page = (ROOT / "docs" / OWN_PAGES.get(command, "cli.md")).read_text()
    options = [parameter.opts[0] for parameter in COMMANDS[command].params if parameter.opts[0].startswith("-")]
    assert [option for option in options if f"`{option}" not in page] == []


def test_info_top_and_sql_take_several_stores(cli, db, store, tmp_path):
    db.backup(other := tmp_path / "other.duckdb")
    with replaydb.open(other, in_process=True) as copy:
        copy["s"].record("new", 0.5)
        copy.checkpoint("early")
    listed = cli("info", store, other, "s", "--json").json()["collections"]
    assert [(each["run"], each["best"]) for each in listed] == [("run", 1.0), ("other", 0.5)]
    assert "2 stores" in (shown := cli("info", store, tmp_path / "*").out) and "early" in shown
    best = cli("top", other, store, "s", "-k", 3, "--where", "score < ?", "-p", 1.5, "--json").json()
    assert [(row["_run"], row["action"]) for row in best] == [("other", "new"), ("other", "007"), ("run", "007")]
    assert cli("sql", store, other, "SELECT count(DISTINCT _run) AS n FROM b", "--json").json() == [{"n": 2}]
    assert "gone.duckdb" in cli("top", store, tmp_path / "gone.duckdb").err
    assert "the buffer 'b': 2 rows read" in cli("import", tmp_path / "new.duckdb", other, "--source", "b").out


def test_info_gives_the_totals(cli, store):
    totals = {
        c["name"]: (c["rows"], c["evicted"], c["best"]) for c in cli("info", store, "--json").json()["collections"]
    }
    assert (totals["s"], totals["b"]) == ((3, 0, 1.0), (2, 1, None))
    assert "2 of 2" in cli("info", store).out
    assert "float32[2]" in cli("info", store, "s").out
    assert cli("info", store, "s", "--json").json()["settings"]["goal"] == "min"


def test_top_is_best_first_and_finds_the_only_scored_collection(cli, store):
    rows = cli("top", store, "--json").json()
    assert [(row["action"], row["score"]) for row in rows] == [("007", 1.0), ({"lr": 0.5}, 2.0), ([1, 11], 3.0)]
    assert rows[0]["load"] == [0.1, 1.0]
    assert cli("top", store, "s", "-k", 1, "--where", "score > 1").out.splitlines()[2].split()[1:3] == [
        "2.0",
        '{"lr":0.5}',
    ]
    assert cli("top", store, "-k", 0, "--json").json() == []


def test_reading_does_not_count_as_use(cli, db, store, name):
    buffer = db.buffer(name, capacity=2, score="x")
    buffer.add({"x": 9}), buffer.add({"x": 1}), buffer.flush()
    assert cli("top", store, name, "-k", 1, "--json").json()[0]["x"] == 9
    assert "Name one" in cli("top", store).err
    buffer.add({"x": 2})
    assert buffer.to_dict()["x"].tolist() == [1, 2]
    db.drop(name)


def test_sql_prints_a_table_csv_and_json_in_which_text_stays_text(cli, store):
    query = "SELECT x, text FROM b WHERE x >= ?::INT ORDER BY x"
    assert cli("sql", store, query, "-p", 2).out.splitlines() == [
        "x  text", "-  ------------", "2  =1+1", "3  \\x1b[2J[red]",
    ]  # fmt: skip
    assert list(csv.reader(io.StringIO(cli("sql", store, query, "-p", 2, "--csv").out)))[1] == ["2", "'=1+1"]
    assert cli("sql", store, query, "-p", 3, "--json").json() == [{"x": 3, "text": "\x1b[2J[red]"}]
    assert cli("sql", store, query, "-p", 9, "--json").json() == []


def test_sql_prints_every_type_as_valid_json(cli, store):
    query = """SELECT 'nan'::DOUBLE a, 2::HUGEINT ** 2 b, 1.50 c, DATE '2020-01-02' d, INTERVAL 1 DAY e, 'a'::BLOB f,
        {'k': [1]} g, MAP {1: 2} h, uuid() i, now() j, NULL k, sum(9007199254740993) l, 'x'::ENUM('x') m, 1 a"""
    line = cli("sql", store, query, "--format", "jsonl").out
    row = json.loads(line, parse_constant=pytest.fail)
    assert (row["a"], row["d"], row["g"], row["l"], row["m"]) == ("NaN", "2020-01-02", {"k": [1]}, 2**53 + 1, "x")
    assert len(row) == 14
    assert cli("sql", store, query).code == cli("sql", store, query, "--csv").code == 0


def test_a_large_result_streams_and_a_closed_pipe_is_no_error(store):
    command = [sys.executable, "-m", "replaydb", "sql", str(store), "FROM range(3000000)", "--csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert [process.stdout.readline() for _ in range(2)] == [b"range\n", b"0\n"]
        process.stdout.close()
        assert (process.stderr.read(), process.wait(60)) == (b"", 0)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["sql", "DELETE FROM b"], 1, "Error"),
        (["sql", "FROM nothing"], 1, "nothing"),
        (["sql", "SELECT max(hash(range)) FROM range(100000000000000)", "--timeout", 0.1], 1, "stopped"),
        (["sql", "FROM b", "--csv", "--json"], 2, "only one"),
        (["top", "b"], 1, "no score"),
        (["top", "nothing"], 1, "nothing named"),
        (["top", "-k", -1], 2, "-k"),
        (["info", "nothing"], 1, "nothing named"),
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code(cli, store, arguments, code, said):
    ran = cli(arguments[0], store, *arguments[1:])
    assert (ran.code, ran.out) == (code, "")
    assert said in ran.err


def test_check_fails_when_the_file_disagrees_with_itself(cli, db, store, tmp_path):
    assert cli("check", store, "--json").json() == {"ok": True, "problems": []}
    db.backup(copy := tmp_path / "copy.duckdb")
    with duckdb.connect(copy) as duck:
        duck.execute("INSERT INTO _replaydb_rows.searches FROM _replaydb_rows.searches")
    ran = cli("check", copy, "--json")
    assert ran.code == 1
    with replaydb.open(copy, readonly=True, in_process=True) as damaged:
        assert json.loads(ran.out) == {"ok": False, "problems": damaged.check()}


def test_commands_say_which_version_of_a_search_they_show(cli, tmp_path):
    with replaydb.open(store := tmp_path / "run.duckdb") as db:
        db.search(name := "s").record("a", 9.0)
        db.search(name, version="v1").record_many(["a", "b"], [5.0, 4.0])
        db.search(name, version="v2").record("a", 1.0)
    for stores in (store, store.parent / "*.duckdb"):
        latest = cli("top", stores, name, "--json")
        assert [row["score"] for row in latest.json()] == [1] and "'v2'" in latest.err and "--version" in latest.err
        for version, scores in (("v1", [5, 4]), ("", [9])):
            assert [row["score"] for row in cli("top", stores, name, "--version", version, "--json").json()] == scores
        assert "no version 'v3'" in cli("top", stores, name, "--version", "v3").err
    assert "v2" in cli("info", store, name).out.split("\n\n")[0]
    for command in (["info"], ["watch", "--once", "--interval", 0.1]):
        assert [row["version"] for row in cli(*command, store, "--json").json()["collections"]] == ["v2"]
    assert "version v2 (the latest of 3)" in cli("report", store, "--only", name, "-o", "-").out
    assert "'v1'" in cli("invalidate", store, name, "--action", '"b"', "--version", "v1").out
    assert "3 evaluations" in cli("drop", store, name).err


def test_no_file_is_written_over_a_stores_log(cli, store, db, name):
    db.buffer(name).add({"x": 1})
    for log in (f"{store}.wal", f"{store}.commits"):
        assert "database" in cli("report", store, "-o", log).err
        assert "database" in cli("export", store, name, log, "--format", "csv").err


def test_a_table_with_a_databases_mark_in_its_header_is_a_table(cli, store, name, tmp_path):
    (file := tmp_path / "birds.csv").write_text("sparrow,DUCK,heron\n1,2,3\n")
    assert cli("import", store, file, "--into", name, "--json").json()["kept"] == 1
