"""Codes in the file: they outlast a kill, decode without replaydb, and are checked."""

import io
import re

import duckdb
import numpy as np
import pytest

import replaydb
from replaydb import _protocol as p
from support import ROOT, kill, start_python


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
    path, namespace = tmp_path / "run.duckdb", {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/codes.md").read_text(), re.DOTALL)[-1], namespace)
    with replaydb.open(path, in_process=True) as db:
        buffer = db.buffer("b", embedding="e", keep_exact=False)
        decoded = buffer.get(buffer.extend({"e": np.random.default_rng(0).normal(size=(9, 20))}))["e"]
    with duckdb.connect(path) as duck:
        stored = duck.sql("SELECT name, value FROM _replaydb.arrays").fetchall()
        arrays = {name: np.load(io.BytesIO(value)) for name, value in stored}
        codes = [np.frombuffer(code, np.uint8) for (code,) in duck.sql("SELECT _code FROM b ORDER BY _id").fetchall()]
        duck.execute("DELETE FROM _replaydb.arrays")
    np.testing.assert_allclose([namespace["decode"](code, arrays) for code in codes], decoded, atol=1e-5)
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
