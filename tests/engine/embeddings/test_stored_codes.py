"""Codes in the file: they outlast a kill, decode without replaydb, and are checked."""

import io

import duckdb
import numpy as np
import pytest

import replaydb
from frozen import format_0001
from replaydb._kernel import protocol as p
from support import kill, start_python
from vectors import documented_decoder, recall_at_10, steep


def test_codes_and_their_means_survive_a_kill_together(tmp_path):
    path = tmp_path / "run.duckdb"
    writer = start_python(
        """
        buffer = replaydb.open(sys.argv[1], in_process=True).buffer(
            "b", capacity=20, embedding="e", keep_exact=False, score="n", max_codes=5000
        )
        for n, vector in enumerate(np.random.default_rng(0).normal(3, size=(1000, 64))):
            buffer.add({"e": vector, "n": n})
            if n % 7 == 0:
                buffer.flush()
            if n == 70:
                print(flush=True)
        input()
        """,
        path,
    )
    with writer:
        writer.stdout.readline()
        kill(writer.pid)
    vectors = np.random.default_rng(0).normal(3, size=(2000, 64))
    with replaydb.open(path, in_process=True) as db:
        buffer = db.buffer("b")
        held = len(buffer) + buffer.stats().compressed
        assert held > 70
        buffer.extend({"e": vectors[held:], "n": np.arange(held, 2000)})  # the means go on from where they were
        unbroken = db.buffer("unbroken", embedding="e", keep_exact=False)
        expected = unbroken.get(unbroken.extend({"e": vectors}))["e"]
        found = buffer.nearest(vectors[0], 2000)
        np.testing.assert_allclose(found["e"][found["n"].argsort()], expected, atol=1e-4)
        assert db.check() == []


def test_the_documented_decoder_reads_a_closed_file_and_check_misses_the_arrays(tmp_path):
    path = tmp_path / "run.duckdb"
    with replaydb.open(path, in_process=True) as db:
        buffer = db.buffer("b", embedding="e", keep_exact=False)
        decoded = buffer.get(buffer.extend({"e": np.random.default_rng(0).normal(size=(9, 20))}))["e"]
    with duckdb.connect(path) as duck:
        stored = duck.sql("SELECT name, value FROM _replaydb.arrays").fetchall()
        arrays = {name: np.load(io.BytesIO(value)) for name, value in stored}
        codes = [np.frombuffer(code, np.uint8) for (code,) in duck.sql("SELECT _code FROM b ORDER BY _id").fetchall()]
        duck.execute("DELETE FROM _replaydb.arrays")
    np.testing.assert_allclose([documented_decoder()(code, arrays) for code in codes], decoded, atol=1e-5)
    with replaydb.open(path, in_process=True) as db:
        assert db.check() == ["'b': the arrays that decode its 9 embedding codes are missing."]


def test_spooled_rows_are_encoded_and_a_failed_spool_leaves_no_arrays(tmp_path):
    with replaydb.open(tmp_path / "run.duckdb", in_process=True) as db:
        buffer, call = db.buffer("b", embedding="e"), db._connection.call
        good, bad = buffer._rows({"e": np.eye(8)}), buffer._rows({"e": np.eye(8)})
        bad.stored(("e",))[3] = 0
        for number, rows in enumerate([good, bad]):
            call(p.Spool("first", number, p.Append("b", rows.pack(), [8])))
        with pytest.raises(replaydb.InvalidInput, match="row 3 is all zeros"):
            call(p.ApplySpool("first", 2))
        assert (len(buffer), db.sql("FROM _replaydb.arrays").num_rows) == (0, 0)
        call(p.Spool("second", 0, p.Append("b", good.pack(), [8])))
        call(p.ApplySpool("second", 1))
        assert [batch.ids[0] for batch in buffer.nearest(np.eye(8), 1)] == good.ids.tolist()
        assert db.check() == []


@pytest.mark.slow
@pytest.mark.parametrize("killed_at", [1020, 1030])
def test_a_fit_and_its_sample_survive_a_kill_with_the_codes(path, tmp_path, spawn, killed_at):
    np.save(tmp_path / "vectors.npy", vectors := steep(1200, 32))
    writer = spawn(
        """
        buffer = replaydb.open(sys.argv[1], in_process=True).buffer("b", embedding="e", keep_exact=False)
        vectors = np.load(sys.argv[2])
        buffer.extend({"e": vectors[:1000]})
        for vector in vectors[1000 : int(sys.argv[3])]:
            buffer.add({"e": vector})
            buffer.flush()
        print(flush=True)
        input()
        """,
        path,
        tmp_path / "vectors.npy",
        killed_at,
    )
    writer.stdout.readline()
    kill(writer.pid)
    with replaydb.open(path, in_process=True) as db:
        assert (len(db["b"]), db["b"].stats().fits, db.check()) == (killed_at, killed_at > 1024, [])
        db["b"].extend({"e": vectors[killed_at:]})
        db.buffer("unbroken", embedding="e", keep_exact=False).extend({"e": vectors})
        assert db.sql("SELECT _code FROM b ORDER BY _id") == db.sql("SELECT _code FROM unbroken ORDER BY _id")
        assert db["b"].stats().fit_bytes == db["unbroken"].stats().fit_bytes
        assert db.check() == []


def test_check_names_a_fit_that_is_missing(path):
    with replaydb.open(path, in_process=True) as db:
        db.buffer("b", embedding="e").extend({"e": steep(1100, 32)})
    with duckdb.connect(path) as duck:
        duck.execute("DELETE FROM _replaydb.arrays WHERE starts_with(name, 'fit_0_')")
    with replaydb.open(path, in_process=True) as db:
        (problem,) = db.check()
        assert "a code names fit number 0, but only 0 are stored" in problem


@pytest.mark.slow
def test_codes_of_the_first_format_decode_the_same_once_their_collection_has_a_fit(tmp_path):
    def old_vectors():
        found = buffer.nearest(format_0001.VECTORS[:30], 1)
        assert all(batch.compressed[0] for batch in found)
        return [batch["v"][0] for batch in found]

    with replaydb.open(format_0001.copy_to(tmp_path), in_process=True) as db:
        buffer = db.buffer("exact", budget="10MB")
        before = old_vectors()
        buffer.extend({"v": steep(1200, 32), "n": np.arange(1200)})
        assert buffer.stats().fits == 1
        np.testing.assert_array_equal(old_vectors(), before)
        assert db.check() == []


@pytest.mark.slow
@pytest.mark.parametrize(("keep_exact", "least"), [(True, 0.995), (False, 0.83)])
def test_stores_with_different_fits_merge(tmp_path, keep_exact, least):
    halves = [steep(3600, 32, seed) for seed in (0, 1)]
    for name, half in zip("ab", halves, strict=True):
        with replaydb.open(tmp_path / f"{name}.duckdb", in_process=True) as db:
            db.buffer("b", embedding="e", keep_exact=keep_exact).extend({"e": half[100:]})
            assert db["b"].stats().fits == 1
    (stats,) = replaydb.merge(tmp_path / "both.duckdb", [tmp_path / "a.duckdb", tmp_path / "b.duckdb"])
    with replaydb.open(tmp_path / "both.duckdb", in_process=True) as db:
        assert (stats.fits, db["b"].stats(), db.check()) == (2, stats, [])
        ids = db.sql("SELECT _id FROM b ORDER BY _id")["_id"].to_numpy()
        vectors = np.vstack([half[100:] for half in halves])
        for half in halves:
            assert recall_at_10(db["b"], ids, vectors, half[:100]) >= least
