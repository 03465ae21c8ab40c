"""JSON fields in files, and batches as tables. The client does all of this, so one kind of connection is enough."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest

import replaydb
from contract.test_json_fields import CHAT
from support import check_and_empty


@pytest.fixture(scope="module")
def shared_db(tmp_path_factory):
    with replaydb.open(tmp_path_factory.mktemp("tables") / "run.duckdb", in_process=True) as db:
        yield db


@pytest.fixture
def db(shared_db):
    yield shared_db
    check_and_empty(shared_db)


@pytest.mark.parametrize("format", ["parquet", "npz", "jsonl", "csv"])
def test_json_fields_are_exported_and_imported(db, tmp_path, format):
    rows = [{"n": 0, "m": CHAT}, {"n": 1}, {"n": 2, "m": ["=1"]}]
    for row in rows:
        db.buffer("b").add(row)
    db.export("b", file := tmp_path / f"rows.{format}")
    if format == "jsonl":
        assert json.loads(file.read_text().splitlines()[0]) == rows[0]
    if format in ("jsonl", "csv"):  # which do not name their types
        db.buffer("copy", fields={"n": int, "m": "json"})
    db.import_file(file, "copy")
    assert list(db["copy"]) == rows


# Data frames


@pytest.fixture
def gappy(db):
    buf = db.buffer("b", fields={"n": int, "r": float, "on": bool, "t": str, "m": "json", "ids": ("int32", (None,)),
                                 "obs": {"pos": ("float32", (2,))}})  # fmt: skip
    full = {"n": 2**60 + 1, "r": 0.0, "on": False, "t": "", "m": ["a"], "ids": [], "obs": {"pos": [1, 2]}}
    return pickle.loads(pickle.dumps(buf.get([buf.add(full), buf.add({"r": 1.0}), buf.add({"n": 0})])))


def test_a_batch_becomes_an_arrow_table_with_nulls(db, gappy):
    table = gappy.to_arrow()
    assert table.to_pydict() == {
        "n": [2**60 + 1, None, 0], "r": [0, 1, None], "on": [False, None, None], "t": ["", None, None],
        "m": ['["a"]', None, None], "ids": [[], None, None], "obs": [{"pos": [1, 2]}, {"pos": None}, {"pos": None}],
    }  # fmt: skip
    assert pa.table(gappy) == table and db["b"].get([]).to_arrow().schema == table.schema


def test_a_batch_becomes_a_data_frame_with_nulls(db, gappy):
    pandas = pytest.importorskip("pandas")
    frame = gappy.to_pandas()
    assert list(frame) == ["n", "r", "on", "t", "m", "ids", "obs.pos"]
    assert frame.notna().sum().tolist() == [2, 2, 1, 1, 1, 1, 1]
    assert (frame["n"][0], frame["m"][0], frame["obs.pos"][0].tolist()) == (2**60 + 1, ["a"], [1, 2])
    search = db.search("s")
    search.record_many([{"lr": 1}, {"lr": 2}], [1.0, 2.0])
    assert search.top_k(2).to_pandas()["action"].tolist() == [{"lr": 2}, {"lr": 1}]
    assert search.top_k(2).to_arrow()["action"].to_pylist() == ['{"lr":2}', '{"lr":1}']
    with pytest.raises(replaydb.InvalidType, match="to_pandas"):
        pandas.DataFrame(search.top_k(2))


def test_a_searchs_history_becomes_a_table(db):
    search = db.search("s", history="full", fields={"raw": bytes, "ids": ("int32", (None,))})
    search.record(np.array([1, 2]), 1.0, {"raw": b"x", "ids": [3]})
    row = search.history().to_arrow().select(["action", "status", "raw", "ids"]).to_pylist()
    assert row == [{"action": "[1,2]", "status": "done", "raw": b"x", "ids": [3]}]


def test_a_sequence_is_one_row_of_a_table(db):
    eps = db.episodes("e")
    eps.add_episode(np.arange(6).reshape(3, 2), [7, 8], [0, 0])
    runs = eps.sequences(1, 3, pad=True, where="step = 0", every_step=False)
    assert runs.to_arrow().select(["action", "next_obs"]).to_pylist() == [
        {"action": [7, 8, None], "next_obs": [[2, 3], [4, 5], None]}
    ]
    pytest.importorskip("pandas")
    assert runs.to_pandas()["action"][0].tolist() == [7, 8, None]
