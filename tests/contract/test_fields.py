"""Values come back with the dtype, shape and value that they went in with, or are refused by name."""

import numpy as np
import pytest

import replaydb
from replaydb import Field

DTYPES = ["bool", "float16", "float32", "float64"] + [f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)]


def extremes(dtype):
    if dtype == "bool":
        return np.array([True, False, True, True])
    if dtype.startswith("float"):
        info = np.finfo(dtype)
        return np.array([0.1, -0.0, info.max, info.smallest_subnormal, np.inf, -np.inf, np.nan], dtype)
    return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


@pytest.mark.parametrize("rows", [1, 300])
def test_every_dtype_and_shape_survives_a_reopen(site, rows):
    columns = {}
    for dtype in DTYPES:
        columns[dtype] = np.resize(extremes(dtype), rows)
        columns[dtype + " matrix"] = np.resize(extremes(dtype), (rows, 2, 4))
    columns["none"] = np.zeros((rows, 0), "float32")
    columns["image"] = np.resize(np.arange(251, dtype="uint8"), (rows, 100, 100))
    ids = site.db.buffer("b").extend(columns)
    for db in (site.db, None):
        batch = (db or site.reopen()).buffer("b").get(ids)
        assert [name for name, values in columns.items() if not same(batch[name], values)] == []


def test_single_values_return_exactly(site):
    row = {
        "u": np.uint8(255),
        "f": np.float32(0.1),
        "big": 2**53 + 1,
        "huge": 2**64 - 1,
        "nan": float("nan"),
        "text": "00000012",
        "odd": "a\0b 'é' \U0001f600",
        "empty": "",
        "raw": b"\0\xff\0",
        "long": np.arange(120_000, dtype="float32"),
    }
    row_id = site.db.buffer("b").add(row)
    (back,) = site.reopen().buffer("b").get([row_id]).rows()
    assert np.isnan(back.pop("nan")) and same(back.pop("long"), row["long"])
    assert back == {name: row[name] for name in back} and len(back) == 8
    assert (back["u"].dtype, back["f"].dtype) == (np.uint8, np.float32)


@pytest.mark.also_on("ray")
def test_float16_reads_as_numbers_in_sql(db):
    values = extremes("float16")
    db.buffer("b").extend({"x": values, "pair": np.stack([values, values], axis=1)})
    table = db.sql("SELECT x, pair[2] AS y FROM b ORDER BY _id")
    for name in "xy":
        np.testing.assert_array_equal(table[name].to_numpy(), values.astype("float32"))


@pytest.mark.also_on("tcp", "ray")
def test_nested_ragged_and_compressed_fields(site):
    fields = {
        "obs": {"pos": ("float32", 2), "tag": str},
        "path": ("int16", (None, 2)),
        "im": Field("uint8", (64, 64), True),
    }
    buf = site.db.buffer("b", fields=fields)
    paths = [np.arange(6, dtype="int16").reshape(3, 2), np.zeros((0, 2), "int16")]
    first = buf.add({"obs": {"pos": [1, 2], "tag": "a"}, "path": paths[0], "im": np.full((64, 64), 7)})
    rest = buf.extend({"obs": {"pos": [[3, 4], None]}, "path": [paths[1], None]})
    assert buf.stats().bytes < 500
    buf = site.reopen().buffer("b")
    batch = buf.get([first, *rest])
    assert batch.filled(("obs", "pos"), 0).tolist() == [[1, 2], [3, 4], [0, 0]]
    assert batch["obs"]["tag"].tolist() == ["a", None, None]
    assert same(batch["path"][0], paths[0]) and same(batch["path"][1], paths[1])
    assert batch.filled("im", 0).sum(axis=(1, 2)).tolist() == [7 * 4096, 0, 0]
    assert batch.present("path").tolist() == [True, True, False]
    assert batch.present("obs", "tag").tolist() == [True, False, False]
    assert batch.present("obs").tolist() == [True, True, False]
    assert site.db.sql("SELECT obs.pos[2] AS y FROM b ORDER BY _id")["y"].to_pylist() == [2, 4, None]
    assert site.db.buffer("copy", fields=buf.fields).fields == buf.fields


@pytest.mark.also_on("ray")
def test_absent_values_are_null_in_sql_and_flagged_in_numpy(db):
    buf = db.buffer("b")
    ids = [buf.add({"a": 1.5}), buf.add({"a": None, "b": np.ones(2)})]
    ids += list(buf.extend({"a": np.ma.array([2.5, 9.0], mask=[False, True]), "c": ["x", None]}))
    batch = buf.get(ids)
    assert batch.filled("a", 0).tolist() == [1.5, 0, 2.5, 0]
    assert batch.present("a").tolist() == [True, False, True, False]
    assert db.sql("SELECT a, b, c FROM b ORDER BY _id").to_pydict() == {
        "a": [1.5, None, 2.5, None],
        "b": [None, [1, 1], None, None],
        "c": [None, None, "x", None],
    }
    copy = db.buffer("copy")
    assert copy.get(copy.extend(batch)).present("a").tolist() == [True, False, True, False]


MISFITS = [
    ("u", 300), ("u", -1), ("u", 1.5), ("u", np.int8(-1)), ("u", float("nan")), ("u", "3"), ("f", 1e39),
    ("f", 2**24 + 1), ("f", 1j), ("f", [1.0]), ("v", np.zeros(4)), ("v", [[1], [2, 3]]), ("v", 0.0),
    ("t", 5), ("t", b"x"), ("t", "\ud800"), ("v", {"x": 1}), ("d", 2**53 + 1), ("d", 2**70), ("on", 2),
    ("fresh", object()), ("fresh", ["a", object()]), ("fresh", np.datetime64("2020")), ("_id", 1),
]  # fmt: skip


def test_a_value_that_does_not_fit_is_refused_by_name_and_writes_nothing(db, subtests):
    buf = db.buffer("b")
    good = {"u": np.uint8(1), "f": np.float32(1), "v": np.zeros(3), "t": "x", "d": 0.5, "on": True}
    buf.add(good)
    for name, value in MISFITS:
        with subtests.test(f"{name}={value!r}"):
            with pytest.raises(replaydb.InvalidInput, match=f"'{name}"):
                buf.add({**good, "other": 1, name: value})
            with pytest.raises(replaydb.InvalidInput, match=f"'{name}"):
                buf.extend({key: [item, item] for key, item in {**good, name: value}.items()})
            assert len(buf) == 1 and list(buf.fields) == list(good)


def test_floats_round_to_a_narrower_field(db):
    buf = db.buffer("b", fields={"f": "float32", "n": "uint8"})
    assert list(buf.get([buf.add({"f": 0.1, "n": 3.0})]).rows()) == [{"f": np.float32(0.1), "n": 3}]


@pytest.mark.also_on("ray")
def test_a_field_learned_from_a_python_int_widens_when_that_is_exact(site):
    buf, stale = site.db.buffer("b", score="r"), site.db.buffer("b")
    stale.add({"r": 1, "v": [1, 2], "big": 2**53 + 1, "fixed": np.int64(1)})
    buf.add({"r": 0.5, "v": [0.5, 1]})
    stale.add({"r": 2})
    for name in ("big", "fixed"):
        with pytest.raises(replaydb.InvalidInput, match=name):
            buf.add({name: 0.5})
    best = site.reopen().buffer("b").top_k(5)
    assert best["r"].tolist() == [2, 1, 0.5] and best.filled("v", 0).tolist() == [[0, 0], [1, 2], [0.5, 1]]
    assert best.filled("big", 0)[1] == 2**53 + 1


NAMES = ["valid ppl", "train/loss", "select", "rank", "_step", "Q", "q", "id", "a.b", 'x"; DROP TABLE y; --', "é?$1:x%"]


@pytest.mark.also_on("ray")
def test_any_name_works_for_a_field(site):
    row = {name: number for number, name in enumerate(NAMES)}
    site.db.buffer("b", score="valid ppl").add(row)
    assert list(site.reopen().buffer("b")) == [row]
    assert site.db.sql('SELECT "train/loss", "Q", q_2, "a.b" FROM b').to_pylist() == [
        {"train/loss": 1, "Q": 5, "q_2": 6, "a.b": 8}
    ]


@pytest.mark.also_on("ray")
def test_any_name_works_for_a_collection(site):
    names = [*NAMES, "ledger", "run.duckdb", "meta", "store"]
    for number, name in enumerate(names):
        site.db.buffer(name).add({"n": number})
    db = site.reopen()
    assert list(db) == names
    for number, name in enumerate(names):
        quoted = db[name].sql_name.replace('"', '""')
        assert db.sql(f'SELECT n FROM "{quoted}"')["n"].to_pylist() == [number]
        assert db[name].sample(1, where="n = ?", params=[number])["n"] == [number]
    assert db.sql("FROM meta.ledger").num_rows == 0


@pytest.mark.parametrize("fields", [{"a": float, "b": float}, ["a", "b"]])
def test_declared_fields_are_closed(db, fields):
    buf = db.buffer("b", fields=fields)
    with pytest.raises(replaydb.InvalidInput, match="'c'"):
        buf.extend({"a": [1.0], "c": [2.0]})
    buf.add({"a": 1.0, "b": 2.0})
    assert list(buf) == [{"a": 1, "b": 2}]


def test_only_chosen_names_are_kept(db):
    buf = db.buffer("b", only=["a"])
    buf(a=[1, 2], junk=object())
    buf.add({"a": 3, "junk": object()})
    assert {name: values.tolist() for name, values in buf.to_dict().items()} == {"a": [1, 2, 3]}


@pytest.mark.also_on("tcp")
def test_limits_of_size_and_nesting_are_refused(db):
    buf, loop = db.buffer("b"), {}
    loop["again"] = loop
    for row in ({"a": loop}, {f"f{n}": n for n in range(5000)}, {}, {1: 2}, {"": 1}, [1, 2]):
        with pytest.raises(replaydb.InvalidInput):
            buf.add(row)
    assert (len(buf), buf.fields) == (0, {})
