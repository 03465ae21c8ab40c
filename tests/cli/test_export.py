"""Exporting, and importing the result again."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

import replaydb
from replaydb import Field

FIELDS = {
    "half": "float16", "big": "uint64", "flag": "bool", "Q": "float32", "q": "int8", "text": str, "blob": bytes,
    "image": Field("uint8", (2, 3), compress=True), "path": ("float32", (None, 2)), "obs": {"pos": ("int16", (2,))},
}  # fmt: skip
FULL = {
    "half": 0.1, "big": 2**64 - 1, "flag": True, "Q": float("nan"), "q": -128, "text": " 00012\0", "blob": b"\0\xff\0",
    "image": np.arange(6).reshape(2, 3), "path": np.ones((3, 2)), "obs": {"pos": [1, -2]},
}  # fmt: skip
ACTIONS = [[1, 11], "007", "1", 1, True, None, {"lr": 0.1, "k": [None]}, -2.5, "=x"]


def contents(collection):
    batch = collection.get(collection.ids())
    return {
        path: ([repr(value) for value in values] if values.dtype == object
               else values[batch.present(*path)].tobytes(),
               values.dtype, values.shape, batch.present(*path).tolist())
        for path, values in batch._in_order()
    }  # fmt: skip


@pytest.mark.parametrize("format", ["parquet", "npz"])
def test_a_buffer_round_trips_exactly(cli, db, store, name, tmp_path, format):
    buffer = db.buffer(name, fields=FIELDS, score="Q", goal="min")
    for row in FULL, {"text": "", "path": np.ones((0, 2)), "Q": -0.0}, {"Q": 5}:
        buffer.add(row)
    buffer.flush()
    assert cli("export", store, name, path := tmp_path / f"rows.{format}", "--json").json()["rows"] == 3
    assert format != "npz" or np.isnan(np.load(path)["half"]).tolist() == [False, True, True]
    assert cli("import", store, path, "--into", f"{name} copy").code == 0
    copy = db[f"{name} copy"]
    assert (copy.fields, contents(copy)) == (buffer.fields, contents(buffer))
    assert copy.top_k(2)["Q"].tolist() == [0, 5]


@pytest.mark.parametrize("format", ["parquet", "npz"])
def test_a_search_round_trips_exactly(db, name, tmp_path, format):
    search = db.search(name, goal="min", reference=0.5)
    for number, action in enumerate(ACTIONS):
        search.record(action, 1 / (number + 1), {"load": np.float16([number, 1])} if number % 2 else None, number > 6)
    db.export(name, path := tmp_path / f"search.{format}")
    assert db.import_file(path, f"{name} copy").notes == ()
    copy = db[f"{name} copy"]
    assert (copy.fields, contents(copy)) == (search.fields, contents(search))
    assert copy.top_k(1)["action"][0] == "=x"


@pytest.mark.parametrize("format", ["csv", "jsonl"])
@pytest.mark.parametrize(
    "actions", [ACTIONS, [1, 2], [1, 1.0], [[1, 2], [3, 4]], ["01", "2"], [[1, 2.5], [True]], [True, False]]
)
def test_actions_keep_their_meaning_through_text(db, name, tmp_path, format, actions):
    db.search(name).record_many(actions, range(len(actions)))
    db.export(name, path := tmp_path / f"search.{format}")
    db.import_file(path, f"{name} copy", goal="max")
    assert contents(db[f"{name} copy"]) == contents(db[name])


def test_episodes_are_exported_as_transitions(db, name, tmp_path):
    writer = db.episodes(name, frame_stack=2).writer()
    for start in 0, 100:
        writer.reset(np.uint8([start, start + 1]))
        for step in 1, 2:
            writer.step(step, 0.5, np.uint8([start + step, start + step + 1]), step == 2, False)
    assert db.export(name, tmp_path / "steps.npz") == 4
    steps = np.load(tmp_path / "steps.npz")
    assert steps["obs"].tolist() == [[0, 1], [1, 2], [100, 101], [101, 102]]
    assert (steps["next_obs"] == steps["obs"] + 1).all()
    assert steps["terminated"].tolist() == [False, True] * 2


def test_where_selects_rows_and_cells_cannot_run_as_formulas(cli, db, store, name, tmp_path):
    db.buffer(name).extend({"x": [-1, 2, 3], "=text": ["=1+1", "b", "@c"]})
    db.flush()
    assert cli("export", store, name, tmp_path / "rows.csv", "--where", "x != 2").code == 0
    rows = list(csv.reader((tmp_path / "rows.csv").read_text().splitlines()))
    assert rows == [["x", "'=text"], ["-1", "'=1+1"], ["3", "'@c"]]
    assert db.export(name, tmp_path / "rows.txt", "x = ?", [2], format="jsonl") == 1
    assert json.loads((tmp_path / "rows.txt").read_text()) == {"x": 2, "=text": "b"}
    assert db.export(name, tmp_path / "none.parquet", "x > 9") == 0
    assert db.import_file(tmp_path / "none.parquet", f"{name} copy").read == 0


def test_exporting_does_not_count_as_use(db, name, tmp_path):
    buffer = db.buffer(name, capacity=2)
    buffer.add({"x": 1}), buffer.add({"x": 2})
    db.export(name, tmp_path / "rows.npz", "x = 1")
    buffer.add({"x": 3})
    assert buffer.to_dict()["x"].tolist() == [2, 3]


def test_a_run_of_large_rows_is_fetched_a_few_at_a_time(db, name, tmp_path):
    db.buffer(name).extend({"blob": [b"x"] * 20_000 + [bytes(2**20)] * 16})
    done = [0]
    assert db.export(name, tmp_path / "rows.parquet", progress=lambda rows, total: done.append(rows)) == 20_016
    assert np.diff(np.maximum(done, 20_000)).max() <= 4


def test_a_file_that_cannot_be_read_is_not_written_over(db, name, tmp_path, monkeypatch):
    """It may be another user's store. File modes would not stop root, so the refusal is made up."""
    db.buffer(name).add({"x": 1})
    db.backup(theirs := tmp_path / "theirs.duckdb")
    before, opened = theirs.read_bytes(), Path.open

    def refusing(path, *arguments, **options):
        if path.name == theirs.name:
            raise PermissionError(13, "Permission denied")
        return opened(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(replaydb.AccessDenied):
        patch.setattr(Path, "open", refusing)
        db.export(name, theirs, format="csv")
    assert theirs.read_bytes() == before


def test_a_store_is_never_written_over_or_read_as_text(db, store, name, tmp_path):
    db.buffer(name).add({"x": 1})
    db.backup(tmp_path / "copy.duckdb")
    for path in store, tmp_path / "copy.duckdb":
        with pytest.raises(replaydb.InvalidInput, match="never written over"):
            db.export(name, path, format="csv")
        with pytest.raises(replaydb.InvalidInput, match="is a DuckDB database"):
            db.import_file(path, name, format="csv")
