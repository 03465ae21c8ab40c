"""What is missing never reads as data, however it is written or read."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import replaydb

pd = pytest.importorskip("pandas")

WHOLE = {
    "real": np.float32(1.5), "image": np.ones((2, 2), "float16"), "text": "a", "blob": b"b", "json": ["c"],
    "tokens": np.array([7]), "label": 3, "flag": True, "info": {"lives": 2, "speed": 0.5},
}  # fmt: skip
FIELDS = {
    "n": int, "real": "float32", "image": replaydb.Field("float16", (2, 2), compress=True), "text": str, "blob": bytes,
    "json": "json", "tokens": ("int64", (None,)), "label": int, "flag": bool, "info": {"lives": int, "speed": float},
}  # fmt: skip


def unreadable():
    return pytest.raises(replaydb.InvalidInput, match=r"batch\.filled")


@pytest.fixture
def gappy(db):
    buffer = db.buffer("b", fields=FIELDS, score="n")
    buffer.add({"n": 1} | WHOLE)
    buffer.add({"n": 0})
    return buffer


READS = {
    "get": lambda buffer: buffer.get(buffer.ids()),
    "sample": lambda buffer: buffer.sample(2, replace=False),
    "top_k": lambda buffer: buffer.top_k(2),
    "batches": lambda buffer: next(buffer.batches(2)),
    "to_dict": lambda buffer: buffer.to_dict(),
    "pickled": lambda buffer: pickle.loads(pickle.dumps(buffer.top_k(2))),
}


@pytest.mark.parametrize("read", READS)
def test_a_gap_is_nan_or_none_and_other_columns_refuse(gappy, read):
    batch = READS[read](gappy)
    gap, whole = np.argsort(batch["n"])
    for column in (batch["real"], batch["image"], batch["info"]["speed"]):
        assert np.isnan(column[gap]).all() and not np.isnan(column[whole]).any()
    for name in ("text", "blob", "json", "tokens"):
        assert batch[name][gap] is None and batch[name][whole] == WHOLE[name]
    for columns, name in ((batch, "label"), (batch, "flag"), (batch["info"], "lives")):
        for reading in (columns.__getitem__, columns.get):
            with unreadable():
                reading(name)
        for reading in (dict, lambda c: {**c}, lambda c: list(c.values()), lambda c: list(c.items())):
            with unreadable():
                reading(columns)


def test_filled_keeps_the_dtype_where_the_value_fits_it(gappy):
    batch = gappy.top_k(2)
    assert batch.filled("label", -1).tolist() == [3, -1] and batch.filled("flag", False).dtype == bool
    assert batch.filled("flag", -1).tolist() == [1, -1] and np.isnan(batch.filled("label", np.nan)[1])
    assert batch.filled("real", 0.1).dtype == np.float32 and np.isnan(batch["real"][1])
    assert batch.filled("image", np.eye(2))[1].tolist() == [[1, 0], [0, 1]]
    assert batch.filled("json", []).tolist() == [["c"], []]
    assert batch.filled(("info", "lives"), 9).tolist() == batch.filled("info", 9)["lives"].tolist() == [2, 9]
    for value in ("none", None, [1, 2, 3]):
        with pytest.raises(replaydb.InvalidInput, match="take a number"):
            batch.filled("label", value)
    with pytest.raises(replaydb.NotFound):
        batch.filled("lable", 0)


def test_rows_tables_and_copies_keep_the_gaps(db, gappy):
    batch = gappy.top_k(2)
    assert batch["text"][1] is None and "label: int64" in repr(batch)
    assert list(gappy)[1] == list(batch.rows())[1] == {"n": 0}
    assert batch.to_pandas().drop(columns="n").iloc[1].isna().all()
    assert batch.to_arrow()["label"].to_pylist() == [3, None]
    copy = db.buffer("copy", fields=FIELDS)
    copy.extend(batch)
    assert list(copy)[1] == {"n": 0}


@pytest.mark.also_on("ray")
def test_a_gap_in_a_run_of_steps_shows_and_padding_stays(db):
    walks = db.episodes("walks")
    walks.add_episode([0, 1, 2, 3], [5, 6, 7], [1.0] * 3, fields={"lives": [2, None, 1], "value": [0.5, None, 1.5]})
    runs = walks.sequences(1, 4, pad=True, where="step = 0", every_step=False)
    assert np.array_equal(runs["value"], [[0.5, np.nan, 1.5, 0]], equal_nan=True)
    assert np.isnan(walks.sample(1, where="step = 1")["value"]).all()
    assert runs["action"].tolist() == [[5, 6, 7, 0]] and runs.filled("lives", -1).tolist() == [[2, -1, 1, -1]]
    for reading in (lambda: runs["lives"], lambda: next(runs.rows())):
        with unreadable():
            reading()


def test_hindsight_refuses_missing_goals(db):
    walks, hindsight = db.episodes("walks"), replaydb.Hindsight(lambda achieved, desired: achieved == desired)
    walks.add_episode({"achieved_goal": [0, None], "desired_goal": [9, 9]}, [1], [0.0])
    with pytest.raises(replaydb.InvalidInput, match="achieved_goal"):
        walks.sample(2, hindsight=hindsight)


def test_a_conditional_parameter_leaves_the_others_readable(db):
    search = db.search("s")
    search.record_many([{"lr": 0.1, "depth": 3}, {"lr": 0.2}], [1.0, 2.0])
    history = search.history()
    assert history["params"]["lr"].tolist() == [0.1, 0.2] and history.filled(("params", "depth"), 0).tolist() == [3, 0]
    with unreadable():
        history["params"]["depth"]


BIG = 2**53 + 1
COLUMNS = {
    "Int64": (pd.Series([BIG, None], dtype="Int64"), BIG),
    "UInt64 array": (pd.array([2**64 - 1, None], dtype="UInt64"), 2**64 - 1),
    "boolean": (pd.Series([True, None], dtype="boolean"), True),
    "float64": (pd.Series([0.5, np.nan]), 0.5),
    "Float32": (pd.Series([0.5, None], dtype="Float32"), 0.5),
    "text": (pd.Series(["a", None]), "a"),
    "objects": (pd.Series(["a", np.nan], dtype=object), "a"),
    "arrays": (pd.Series([np.array([1, 2]), np.nan]), [1, 2]),
    "category": (pd.Series([BIG, None], dtype="Int64").astype("category"), BIG),
    "backed by Arrow": (pd.Series([BIG, None], dtype="int64[pyarrow]"), BIG),
    "Arrow": (pa.chunked_array([[BIG, None]]), BIG),
    "list with NA": ([BIG, pd.NA], BIG),
    "list with masked": (list(np.ma.array([BIG, 0], mask=[False, True])), BIG),
}


@pytest.mark.parametrize("case", COLUMNS)
def test_other_libraries_gaps_are_absent_values(db, case):
    column, value = COLUMNS[case]
    db.buffer("extended").extend({"n": [0, 1], "x": column})
    db.buffer("updated").update(db.buffer("updated").extend({"n": [0, 1]}), {"x": column})
    db.episodes("walks").add_episode([0, 1, 2], [0, 0], [0.0, 0.0], fields={"n": [0, 1], "x": column})
    db.search("s").record_many(["a", "b"], [0.0, 0.0], {"n": [0, 1], "x": column})
    for name in db:
        assert db.sql(f"SELECT x FROM {name} ORDER BY n")["x"].to_pylist() == [value, None], name


def test_a_data_frame_keeps_its_gaps_whole_and_by_row(db):
    frame = pd.DataFrame({"n": [0, 1], "x": pd.array([BIG, None]), "t": ["a", None], "r": [0.5, None], "no": np.nan})
    db.buffer("whole").extend(frame)
    for _, row in frame.iterrows():
        db.buffer("by_row").add(row)
    db["whole"].add({"n": 2, "x": pd.NA, "r": np.ma.masked})
    expected = [{"n": 0, "x": BIG, "t": "a", "r": 0.5}, {"n": 1}]
    assert (list(db["by_row"]), list(db["whole"])) == (expected, [*expected, {"n": 2}])


def test_what_a_mask_hides_is_never_stored(db):
    hidden = np.ma.array([1.0, 2.0], mask=[False, True])
    with pytest.raises(replaydb.InvalidInput, match="masked"):
        db.buffer("b").add({"x": hidden})
    with pytest.raises(replaydb.InvalidInput, match="masked"):
        db.episodes("walks").add_episode([0, 1, 2], [0, 0], hidden)
