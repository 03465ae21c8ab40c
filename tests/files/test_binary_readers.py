import datetime
import io
import zipfile

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from replaydb._core.errors import InvalidInput
from replaydb._core.rows.fields import Spec
from replaydb._files.chunk import Chunk
from replaydb._files.formats import open_source, write_chunks
from replaydb._files.limits import CHUNK_BYTES


def test_parquet_from_duckdb(tmp_path, load):
    path = tmp_path / "a.parquet"
    duckdb.sql("""
        select * from (values
            ([1, 2], [1], ['a'], [1, null], {'x': 1.5}, date '2024-01-02', map {'k': 1}, 5::decimal(9),
             '00000000-0000-0000-0000-000000000001'::uuid),
            (null, [2, 3], null, [2, 3], null, null, null, null, null)
        ) t(fixed, ragged, words, holes, nest, day, pairs, whole, id)
    """).write_parquet(str(path))
    table = load(path)
    assert table.values == {
        "fixed": [[1, 2], None],
        "ragged": [[1], [2, 3]],
        "words": ['["a"]', None],
        "holes": ["[1,null]", "[2,3]"],
        "nest.x": [1.5, None],
        "day": ["2024-01-02", None],
        "pairs": ['[["k",1]]', None],
        "whole": [5, None],
        "id": ["00000000-0000-0000-0000-000000000001", None],
    }
    assert (table.types["fixed"], table.types["ragged"]) == (("int32", 2), ("int32", None))
    assert "'words' is kept as JSON text" in table.notes


def test_parquet_from_arrow_is_typed_from_every_row_group(tmp_path, load):
    images = np.arange(8, dtype="uint8").reshape(2, 2, 2)
    columns = {
        "a.b": [[1, 2], [3]],
        "kind": pa.array(["x", None]).dictionary_encode(),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
        "nothing": pa.nulls(2),
        "took": [datetime.timedelta(seconds=90), None],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=1)
    assert load(tmp_path / "a.parquet").values == {
        "a.b": [[1, 2], [3]],
        "kind": ["x", None],
        "image": images.tolist(),
        "nothing": [None, None],
        "took": ["0:01:30", None],
    }


def test_stale_parquet_metadata_is_not_believed(tmp_path, load):
    path = tmp_path / "a.parquet"
    write_chunks(path, [Spec(("x",), "int64", (2,))], [Chunk({("x",): np.ones((3, 2), "int64")})])
    pq.write_table(pa.table({"x": [[1, 2, 3], [4]]}, metadata=pq.read_schema(path).metadata), path)
    assert load(path).values == {"x": [[1, 2, 3], [4]]}


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_npz_from_numpy(tmp_path, load, monkeypatch, savez):
    monkeypatch.setattr("replaydb._files.source.CHUNK_BYTES", 1)
    block = np.arange(24).reshape(3, 2, 4)
    savez(
        tmp_path / "a.npz",
        fortran=np.asfortranarray(block),
        big_endian=np.array([1, 2, 3], ">i4"),
        words=np.array(["a", "", "é"]),
        records=np.array([(1, [2, 3])] * 3, [("a", "u1"), ("b", "f4", 2)]),
        **{"train/loss": np.zeros(3)},
        longer=np.zeros(5),
        seed=7,
        waves=np.zeros(3, complex),
    )
    for skip, refused in (None, "'waves'.*complex128"), ("waves", "'longer'.*its length is 5, not 3"):
        with pytest.raises(InvalidInput, match=f"{refused}.*--skip"):
            load(tmp_path / "a.npz", skip=skip)
    table = load(tmp_path / "a.npz", skip="waves, long*")
    assert table.values == {
        "fortran": block.tolist(),
        "big_endian": [1, 2, 3],
        "words": ["a", "", "é"],
        "records.a": [1] * 3,
        "records.b": [[2, 3]] * 3,
        "train/loss": [0] * 3,
        "seed": [7] * 3,
    }


def test_npz_is_never_unpickled(tmp_path, load):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    np.savez(tmp_path / "a.npz", infos=np.array([Trap()]), x=[1])
    with pytest.raises(InvalidInput, match=r"pickled.*--skip 'infos'"):
        load(tmp_path / "a.npz")
    assert load(tmp_path / "a.npz", skip="infos").values == {"x": [1]}
    assert not (tmp_path / "unpickled").exists()


def test_an_npz_header_that_claims_more_than_the_file_holds_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(InvalidInput, match="damaged"):
        open_source(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.parquet"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_a_damaged_file_is_refused(tmp_path, load, name, damage):
    path = tmp_path / name
    write_chunks(path, [Spec(("x",), "float64")], [Chunk({("x",): np.random.default_rng(0).random(5000)})])
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes({"cut": data[:-50], "flipped": data, "empty": b""}[damage])
    with pytest.raises(InvalidInput, match=f"{name} is damaged"):
        load(path)


@pytest.mark.parametrize("name", ["a.npz", "a.parquet"])
def test_chunks_are_bounded_however_well_the_file_compresses(tmp_path, name):
    columns = [Spec(("text",), "text"), Spec(("x",), "float64", (1000,))]
    chunk = Chunk({("text",): np.full(2000, "x" * 10_000, object), ("x",): np.zeros((2000, 1000))})
    write_chunks(tmp_path / name, columns, [chunk])
    with open_source(tmp_path / name) as source:
        rows = [len(part) for part in source.chunks()]
    assert sum(rows) == 2000 and max(rows) * 18_000 <= CHUNK_BYTES
