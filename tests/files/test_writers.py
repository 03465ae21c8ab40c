import csv
import json
import math
import subprocess
import sys
import zipfile

import duckdb
import numpy as np
import pytest

from replaydb._core.arrays import objects
from replaydb._core.errors import FileMissing, InvalidInput, Timeout
from replaydb._core.rows.fields import NUMERIC, Spec
from replaydb._files.chunk import Chunk, blank
from replaydb._files.formats import open_source, write_chunks
from replaydb._files.formatting import csv_header, csv_lines, json_lines

FORMATS = ["parquet", "npz", "csv", "jsonl"]


def awkward_table():
    """Every dtype with random bits, so NaN payloads and extremes too, under names that could collide."""
    rng = np.random.default_rng(0)
    columns, chunk = [], Chunk({})

    def add(column, values, present=(True, False, True, True, False)):
        values = objects(values) if column.holds_objects else values
        for row in np.flatnonzero(~np.array(present)):
            values[row] = blank(column)
        columns.append(column)
        chunk.put(column.path, values, np.array(present))

    def noise(dtype, *shape):
        if dtype == "bool":
            return rng.random(shape) < 0.5
        data = rng.bytes(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.frombuffer(data, dtype).reshape(shape).copy()

    for dtype in sorted(NUMERIC):
        add(Spec(("scalar", dtype), dtype), noise(dtype, 5))
        add(Spec(("block", dtype), dtype, (2, 3)), noise(dtype, 5, 2, 3))
        add(Spec((dtype,), dtype, (None, 2)), [noise(dtype, n, 2) for n in (2, 1, 0, 3, 1)])
    add(Spec(("nan",), "float16"), np.array([np.nan, 0, -0.0, np.inf, 0], "float16"))
    add(Spec(("nul",), "text"), ["a\0", "", "", "\0é晨", ""])
    add(Spec(("words",), "text"), ["a\0b", "", "", "007", ""])
    add(Spec(("bytes",), "bytes"), [b"\xff\0", b"", b"", b"\0", b""])
    add(Spec(("even",), "int8", (None,)), [noise("int8", 2) for _ in range(5)], [True] * 5)
    add(Spec(("never",), "int8", (4,)), noise("int8", 5, 4), [False] * 5)
    add(Spec(("hollow",), "int8", (0, 3)), noise("int8", 5, 0, 3))
    names = ["a.b", "a/b", "Q", "q", "", "../up", "nan.present", "nul.lengths", "q.npy", 'x"\0']
    for path in [("a", "b"), ("a", "c.d", ""), *((name,) for name in names)]:
        add(Spec(path, "int16"), noise("int16", 5), [True] * 5)
    return columns, chunk


def bits(column, chunks):
    def exact(value):
        return value if column.dtype in ("text", "bytes") else (value.dtype, value.shape, value.tobytes())

    return [
        exact(value) if has else None
        for chunk in chunks
        for value, has in zip(chunk.columns[column.path], chunk.has(column.path), strict=True)
    ]


@pytest.mark.parametrize("format", ["parquet", "npz"])
def test_binary_formats_round_trip_exactly(tmp_path, format):
    columns, chunk = awkward_table()
    parts = [chunk.take(slice(0, 1)), chunk.take(slice(1, 1)), chunk.take(slice(1, 5))]
    assert write_chunks(tmp_path / f"a.{format}", columns, parts) == 5
    with open_source(tmp_path / f"a.{format}") as source:
        assert (source.columns, source.rows, source.notes) == (columns, 5, [])
        back = list(source.chunks())
    for column in columns:
        assert bits(column, back) == bits(column, [chunk]), column


@pytest.mark.parametrize("format", ["parquet", "npz"])
def test_no_rows_keep_their_schema(tmp_path, format):
    columns, _ = awkward_table()
    assert write_chunks(tmp_path / f"a.{format}", columns, []) == 0
    with open_source(tmp_path / f"a.{format}") as source:
        assert (source.columns, list(source.chunks())) == (columns, [])


@pytest.mark.parametrize("format", FORMATS)
def test_no_columns_can_be_written(tmp_path, format):
    assert write_chunks(tmp_path / f"a.{format}", [], []) == 0


def test_text_formats_stay_well_formed(tmp_path):
    columns, chunk = awkward_table()
    write_chunks(tmp_path / "a.jsonl", columns, [chunk])
    rows = [json.loads(line, parse_constant=pytest.fail) for line in (tmp_path / "a.jsonl").open("rb")]
    assert [row["nan"] for row in rows] == ["NaN", None, 0, "Infinity", None]
    assert rows[0]["bytes"] == "/wA="
    assert rows[0]["scalar"]["uint64"] == int(chunk.columns["scalar", "uint64"][0])
    write_chunks(tmp_path / "a.csv", columns, [chunk])
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert len(set(header)) == len(columns) and [len(row) for row in rows] == [len(columns)] * 5


def test_npz_members_stay_inside_the_folder_they_are_unpacked_in(tmp_path):
    columns, chunk = awkward_table()
    write_chunks(tmp_path / "a.npz", columns, [chunk])
    with zipfile.ZipFile(tmp_path / "a.npz") as archive:
        assert not [name for name in archive.namelist() if name.startswith(("/", "../"))]


PLAIN = [Spec(("obs", "pos"), "float32", (2,)), Spec(("name",), "text"), Spec(("r",), "float64")]
PLAIN_ROWS = Chunk(
    {
        ("obs", "pos"): np.array([[0.5, 2], [3, 4]], "float32"),
        ("name",): objects(["a", "é"]),
        ("r",): np.array([-1.5, 0]),
    },
    {("r",): np.array([True, False])},
)


@pytest.mark.parametrize("format", FORMATS)
def test_plain_values_come_back_from_every_format(tmp_path, load, format):
    write_chunks(tmp_path / f"a.{format}", PLAIN, [PLAIN_ROWS])
    expected = {"obs.pos": [[0.5, 2], [3, 4]], "name": ["a", "é"], "r": [-1.5, None]}
    assert load(tmp_path / f"a.{format}").values == expected


def test_other_programs_read_the_files_naturally(tmp_path):
    for format in "parquet", "npz":
        write_chunks(tmp_path / f"a.{format}", PLAIN, [PLAIN_ROWS])
    with np.load(tmp_path / "a.npz") as arrays:
        assert np.isnan(np.load(tmp_path / "a.npz")["r"][1])
        assert {name: np.nan_to_num(values).tolist() for name, values in arrays.items()} == {
            "obs/pos": [[0.5, 2], [3, 4]],
            "name": ["a", "é"],
            "r": [-1.5, 0],
            "r.present": [True, False],
        }
    rows = duckdb.read_parquet(str(tmp_path / "a.parquet")).select("obs.pos[1], name, r").fetchall()
    assert rows == [(0.5, "a", -1.5), (3, "é", None)]
    assert pytest.importorskip("pandas").read_parquet(tmp_path / "a.parquet")["name"].tolist() == ["a", "é"]


def test_csv_cells_cannot_run_as_formulas(tmp_path, load):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1", "\uff1d1", "'=1"]
    columns = [Spec(("=x",), "text"), Spec(("n",), "int64")]
    chunk = Chunk({("=x",): objects(texts), ("n",): np.full(len(texts), -1)})
    write_chunks(tmp_path / "a.csv", columns, [chunk])
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [["'=x", "n"], *([f"'{text}", "-1"] for text in texts)]
    assert load(tmp_path / "a.csv").values["=x"] == texts


def test_query_results_are_formatted_like_exports():
    result = duckdb.sql("""
        select 0.1::float a, -1.50 a, '=x' "-t", ['nan'::float, 0.1] l, {'d': date '2024-01-02'} s,
               'a;b' two, null n, interval 90 second i, '2024-01-02 03:04:05.123456789'::timestamp_ns ts,
               'x'::enum('x') e, [0.1, 2]::float[2] fixed, map {1: 'inf'::double} m, sum(5) total
    """)
    (batch,) = result.to_arrow_table().to_batches()
    assert csv_header(batch.schema.names) == "a,a,'-t,l,s,two,n,i,ts,e,fixed,m,total"
    assert list(csv_lines(batch)) == [
        '0.1,-1.50,\'=x,"[""NaN"",0.1]","{""d"":""2024-01-02""}","a;b",,P0M0DT90.000000S,'
        '2024-01-02 03:04:05.123456789,x,"[0.1,2.0]","[[1,""Infinity""]]",5'
    ]
    (row,) = (json.loads(line, parse_constant=pytest.fail) for line in json_lines(batch))
    assert (row["a"], row["a_2"], row["-t"], row["l"], row["total"]) == (0.1, -1.5, "=x", ["NaN", 0.1], 5)


@pytest.mark.parametrize("format", FORMATS)
def test_a_failed_export_leaves_the_old_file_and_nothing_else(tmp_path, save, format):
    def chunks():
        yield PLAIN_ROWS
        raise Timeout("the query ran out of time")

    path = save("old", f"a.{format}")
    with pytest.raises(Timeout):
        write_chunks(path, PLAIN, chunks())
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_bad_targets_and_chunks_are_refused(tmp_path):
    with pytest.raises(InvalidInput, match="--format"):
        write_chunks(tmp_path / "a.xlsx", PLAIN, [])
    with pytest.raises(FileMissing, match="no folder"):
        write_chunks(tmp_path / "none/a.csv", PLAIN, [])
    with pytest.raises(InvalidInput, match="not a regular file"):
        write_chunks(tmp_path, PLAIN, [], format="csv")
    with pytest.raises(InvalidInput, match=r"'r' is float32 .* got float64"):
        write_chunks(tmp_path / "a.npz", [Spec(("r",), "float32")], [PLAIN_ROWS])


STREAM = """
import re, sys
import numpy as np
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk
from replaydb._files.formats import write_chunks

chunks = (Chunk({("x",): np.full((2000, 1000), float(n))}) for n in range(int(sys.argv[2])))  # 16 MB each
write_chunks(sys.argv[1], [Spec(("x",), "float64", (1000,))], chunks)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("format", ["parquet", "npz"])
def test_memory_does_not_grow_with_the_file_that_is_written(tmp_path, format):
    def peak(chunks):
        kib = subprocess.run([sys.executable, "-c", STREAM, path, str(chunks)], check=True, capture_output=True).stdout
        path.unlink()
        return int(kib) * 1024

    path = tmp_path / f"a.{format}"
    assert peak(20) - peak(5) < 15 * 16e6 / 3
