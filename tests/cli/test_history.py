"""The commands that read and correct a search's history."""

import csv
import math

import pyarrow.parquet as pq
import pytest


@pytest.fixture
def search(db, name):
    search = db.search(name, capacity=2, keep_best=0, evict="fifo")
    for depth, score in [(10, 0.9), (7, math.nan), (6, 0.5), (2, 0.1), (3, 0.2)]:
        search.record({"share": 1.0, "depth": depth}, score, {"cost": 2 * depth})
    search.record({"depth": 99}, 5, lookup_only=True)
    return search


def test_top_with_a_condition_ranks_evicted_results_too(cli, store, name, search):
    found = cli("top", store, name, "--where", "params.depth > 5 AND cost > 0", "--json").json()
    assert [(row["action"]["depth"], row["score"], row["cost"]) for row in found] == [(10, 0.9, 20), (6, 0.5, 12)]
    assert cli("top", store, name, "--where", "cost > ?::INT", "-p", 11, "--json").json() == found
    plain = cli("top", store, name, "--json")
    assert plain.json()[0]["score"] == 0.9 and plain.err == ""


def test_export_writes_the_history(cli, db, store, name, search, tmp_path):
    assert "Wrote 6 rows" in cli("export", store, name, tmp_path / "plain.csv").out
    ran = cli("export", store, name, path := tmp_path / "all.csv", "--history")
    assert (ran.code, ran.err) == (0, "")
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))
    assert [(row["params.depth"], row["status"]) for row in rows[:2]] == [("10", "done"), ("7", "failed")]
    assert len(rows) == 6 and rows[0]["action"] == '{"share": 1.0, "depth": 10}'
    path = tmp_path / "some.parquet"
    assert cli("export", store, name, path, "--history", "--where", "params.depth > ?::INT", "-p", 6).code == 0
    assert pq.read_table(path)["cost"].to_pylist() == [20, 14, None]
    db.import_file(path, f"{name} copy")
    assert repr(db[f"{name} copy"].history()["action"][0]) == "{'share': 1.0, 'depth': 10}"
    db.buffer(f"{name} rows").add({"x": 1})
    assert "not a search" in cli("export", store, f"{name} rows", tmp_path / "x.csv", "--history").err


def test_invalidate_withdraws_by_condition_or_action(cli, store, name, search):
    ran = cli("invalidate", store, name, "--where", "params.depth > ?::INT", "-p", 6, "--requeue", "--json")
    assert ran.json() == {"name": name, "withdrawn": 3, "requeued": 3}
    assert "Withdrew 1 result " in cli("invalidate", store, name, "--action", '{"depth": 6, "share": 1.0}').out
    for options in ([], ["--action", "text"], ["--where", "nothing"], ["--action", "1", "--where", "true"]):
        ran = cli("invalidate", store, name, *options)
        assert ran.code == 1 and ran.err.startswith("Error")
    assert cli("info", store, name, "--json").json()["best"] == 0.2 and search.stats().queued == 3


def test_an_import_keeps_repeats_on_request(cli, db, store, name, tmp_path):
    (path := tmp_path / "noisy.csv").write_text("x,y\n1,0.99\n2,0.8\n1,0.15\n1,\n3,\n2,0.8\n3,\n")
    command = ["import", store, path, "--action", "x", "--score", "y", "--goal", "max", "--into"]
    assert "--repeats" in cli(*command, f"{name} lucky").err and f"{name} lucky" not in db
    assert cli(*command, name, "--repeats").code == 0
    db[name].clear()
    assert cli(*command, name, "--repeats", "--json").json()["already"]
    found = db[name].history()
    assert dict(zip(found["action"], zip(found["score"], found["repeats"], strict=True), strict=True)) == {
        1: (pytest.approx(0.57), 2), 2: (0.8, 2), 3: (pytest.approx(math.nan, nan_ok=True), 1),
    }  # fmt: skip
    assert "--action" in cli("import", store, path, "--into", f"{name} rows", "--repeats").err
