"""What a query returns can be passed back to one."""

from datetime import UTC, date, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest

import replaydb

pandas = pytest.importorskip("pandas")

MOMENT = datetime(2024, 2, 29, 23, 59, 58, 123456)


@pytest.mark.also_on("ray")
def test_a_rows_time_finds_it_in_every_form(db):
    buffer = db.buffer("b")
    buffer.add({"x": 1})
    table = db.sql("SELECT _time FROM b")
    frame = table.to_pandas()
    times = frame["_time"]
    for time in times[0], times.to_numpy("datetime64[ns]")[0], table["_time"][0], table["_time"][0].as_py():
        assert db.sql("SELECT x FROM b WHERE _time = ?", [time]).to_pydict() == {"x": [1]}
        assert len(buffer.ids("_time = $t", {"t": time})) == 1
    for many in times, times.to_numpy("datetime64[ns]"), list(times), table["_time"]:
        assert len(buffer.ids("_time IN ?", [many])) == 1
    later = times[0] + pandas.Timedelta(minutes=3)
    assert [len(buffer.ids("_time > ? - ?", [later, timedelta(minutes=n)])) for n in (2, 4)] == [0, 1]


def test_times_and_durations_keep_their_values(db):
    span = timedelta(days=-40, microseconds=7)
    cases = [
        (pandas.Timestamp(MOMENT) + pandas.Timedelta(999, "ns"), "TIMESTAMP", MOMENT),
        (np.datetime64(MOMENT, "ns"), "TIMESTAMP", MOMENT),
        (np.datetime64("1901-02-03T04", "h"), "TIMESTAMP", datetime(1901, 2, 3, 4)),
        (np.datetime64("2024-02-29"), "DATE", date(2024, 2, 29)),
        (pandas.Timestamp(MOMENT, tz="UTC").tz_convert("Asia/Tokyo"), "TIMESTAMPTZ", MOMENT.replace(tzinfo=UTC)),
        (pandas.NaT, "TIMESTAMP", None),
        (np.datetime64("NaT", "ns"), "TIMESTAMP", None),
    ]
    for given, kind, expected in cases:
        assert db.sql(f"SELECT ?::{kind} AS v", [given])["v"][0].as_py() == expected
    for given in span, pandas.Timedelta(span), np.timedelta64(span).astype("m8[ns]"):
        assert db.sql("SELECT ?::TIMESTAMP + ? AS v", [MOMENT, given])["v"][0].as_py() == MOMENT + span
    assert db.sql("SELECT day > ? AS v FROM (SELECT '2025-01-01' AS day)", [MOMENT])["v"][0].as_py()


def test_a_value_that_sql_cannot_take_is_named(db):
    for value, cause in (np.timedelta64(1, "M"), "INTERVAL"), (np.datetime64("12000-01-01T00"), "9999"), (db, "Store"):
        with pytest.raises(replaydb.InvalidType, match=cause):
            db.sql("SELECT ?", [value])


@pytest.mark.also_on("in_process", "ray")
def test_float16_in_the_callers_table_is_float(db):
    halves = np.array([0.5, -2], "float16")
    table = pa.table(
        {
            "plain": halves,
            "list": [halves, halves[:1]],
            "pair": pa.FixedSizeListArray.from_arrays(np.tile(halves, 2), 2),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.tile(halves, (2, 1))),
            "struct": pa.StructArray.from_arrays([halves], ["x"]),
        }
    )
    first = {"plain": 0.5, "list": [0.5, -2], "pair": [0.5, -2], "tensor": [0.5, -2], "struct": {"x": 0.5}}
    assert db.sql("FROM t", tables={"t": table}).to_pylist()[0] == first
    assert db.sql("SELECT sum(x) AS s FROM t", tables={"t": pandas.DataFrame({"x": halves})})["s"][0].as_py() == -1.5


FLOAT_CONDITIONS = [
    "r = {}", "r > {}", "r <= {}", "{} < r", "r BETWEEN {} AND 1", "r IN ({}, 7)", "r - {} > 0", "-r >= -{}",
    "2 * r > {} * 2", "abs(r) > {}", "v[1] = {}", "list_contains(v, {})", "wide = {}", "half > {}",
    "sqrt(r) >= 0 AND r > {}",
]  # fmt: skip


@pytest.mark.parametrize("value", [0.1, 1 / 3, 1e-5])
def test_a_float_parameter_means_what_its_literal_means(db, value):
    buffer, wide = db.buffer("b"), np.array([value / 2, value, 2 * value])
    narrow = wide.astype("float32")
    ids = buffer.extend({"r": narrow, "v": narrow[:, None], "wide": wide, "half": wide.astype("float16")})
    assert buffer.ids("r = ?", [value]).tolist() == buffer.ids("r IN ?", [[value, 7]]).tolist() == [ids[1]]
    for where in "r = ANY(?) AND wide = ANY(?)", "r IN (SELECT unnest(?)) AND wide IN ?":
        assert buffer.ids(where, [[value, 7], [value]]).tolist() == [ids[1]], where
    for condition in FLOAT_CONDITIONS:
        expected = db.sql(f"SELECT _id FROM b WHERE {condition.format(f'{value:.17f}')} ORDER BY 1")["_id"].to_pylist()
        for where, params in (condition.format("?"), [value]), (condition.format(value), None):
            assert buffer.ids(where, params).tolist() == expected, where
            assert db.sql(f"SELECT _id FROM b WHERE {where} ORDER BY 1", params)["_id"].to_pylist() == expected, where
    assert buffer.delete(where="r > $X AND wide > $x AND 'é' != $t", params={"x": value, "t": "'"}) == 1


@pytest.mark.also_on("ray")
def test_a_float_parameter_stays_a_double_elsewhere(db):
    mine, third = {"t": {"r": np.float32([0.1]), "n": [2**62]}}, 1 / 3
    query = "SELECT ? AS a, n * ? AS b, r < ? AND r > ? AS c FROM t WHERE r = ? LIMIT ?;"
    found = db.sql(query, [third, third, 1e300, 1e-300, 0.1, 1], tables=mine)
    assert found.to_pylist() == [{"a": third, "b": 2**62 * third, "c": True}]


@pytest.mark.also_on("ray")
def test_a_time_given_as_text_keeps_its_offset(db):
    buffer = db.buffer("b")
    ago = (datetime.now(timezone(timedelta(hours=2))) - timedelta(hours=1)).isoformat()
    ahead = (datetime.now(timezone(-timedelta(hours=5))) + timedelta(hours=1)).strftime("%Y-%m-%d %H:%M:%S%z")
    buffer.add({"note": ago})
    for where, params in [
        ("_time BETWEEN ? AND ?", [ago, ahead]), ("_time > ?::TIMESTAMP AND note = ?", [ago, ago]),
        (f"_time > '{ago}' AND _time < '{ahead}' AND note = '{ago}'", None), ("_time > $t::TIMESTAMPTZ", {"t": ago}),
    ]:  # fmt: skip
        assert len(buffer.ids(where, params)) == len(db.sql(f"FROM b WHERE {where}", params)) == 1, where
    assert buffer.delete(where="_time < ?", params=[ago]) == 0
