"""What a query returns can be passed back to one."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

import replaydb

pandas = pytest.importorskip("pandas")

MOMENT = datetime(2024, 2, 29, 23, 59, 58, 123456)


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
