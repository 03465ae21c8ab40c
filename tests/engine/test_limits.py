"""Work that is unlike the benchmark's, at the edges of memory and disk."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pytest

import replaydb
from support import eventually, kill, owner_pid, size_on_disk

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_owners")]
needs_rlimit = pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")


def duckdb_share(db):
    return db.sql("SELECT current_setting('memory_limit')")[0][0].as_py()


def test_results_with_lists_stay_within_the_disk_bound(path):
    """Each query makes the result before it a transaction of its own. Unchecked, these log 180 MB."""
    with replaydb.open(path, in_process=True) as db:
        search, peak = db.search("s", budget="10MB"), 0
        for action in range(150):
            search.evaluate(action, lambda _: replaydb.Result(1.0, {"curve": np.ones(2000)}))
            db.sql("SELECT count(*) FROM s")
            peak = max(peak, size_on_disk(path.parent.glob(f"{path.name}*")))
    assert peak < 60e6


def test_large_rows_among_small_survivors_give_their_space_back(path):
    with replaydb.open(path, in_process=True) as db:
        large, small, peak = db.search("large", budget="5MB"), db.search("small", budget="1MB"), 0
        for action in range(200):
            large.record(action, 1.0, {"blob": os.urandom(10**6)})
            small.record_many(range(5 * action, 5 * action + 5), [1.0] * 5)
            peak = max(peak, size_on_disk(path.parent.glob(f"{path.name}*")))
    assert peak < 3 * 6e6 + 100e6


def test_many_fields_take_memory_in_proportion(path):
    with replaydb.open(path, memory_limit="64MB") as db:
        owner, grown = psutil.Process(owner_pid(path)), []
        for count in (100, 2000):
            before = owner.memory_info().rss
            db.buffer(f"b{count}").add({f"x{n}": float(n) for n in range(count)})
            assert db.sql(f"SELECT x{count - 1} FROM b{count}")[0].to_pylist() == [count - 1]
            grown.append(owner.memory_info().rss - before)
        assert grown[1] - grown[0] < 1900 * 100_000  # an ALTER for each field took 500 kB a field


@pytest.mark.parametrize("analysts", [0, 1])
def test_a_write_that_needs_lent_memory_keeps_it_however_long_it_takes(path, monkeypatch, analysts):
    def analyse():
        while not stop.is_set():
            with suppress(replaydb.QueryFailed, replaydb.Timeout):
                db.sql("SELECT count(sleep_ms(10 + (range < 0)::INT)) FROM range(10000)", timeout=3)

    monkeypatch.setattr("replaydb._kernel.storage.database._BORROW_SECONDS", 0)  # so that any machine is too slow
    with replaydb.open(path, memory_limit="64MB", in_process=True) as db, ThreadPoolExecutor() as pool:
        stop, buffer, share = threading.Event(), db.buffer("b"), duckdb_share(db)
        running = [pool.submit(analyse) for _ in range(analysts)]
        try:
            buffer.add({f"x{n}": float(n) for n in range(4096)})
            db.flush()
        finally:
            stop.set()
        for analyst in running:
            analyst.result()
        assert db.sql("SELECT x4095 FROM b")[0].to_pylist() == [4095]
        db.drop("b")
        eventually(lambda: time.sleep(0.3) or duckdb_share(db) == share)


def test_many_new_fields_leave_the_rows_and_views_that_were_there(db):
    db.search("other").record("a", 1.0, {"n": 7})
    db.search("wide").record("b", 2.0, {f"x{n}": float(n) for n in range(300)})
    assert db.sql("SELECT n, x299 FROM other, wide").to_pylist() == [{"n": 7, "x299": 299}]


@needs_rlimit
def test_the_owner_recovers_when_the_system_had_no_memory_for_it(path):
    with replaydb.open(path, memory_limit="256MB") as db:
        buffer, owner = db.buffer("b"), psutil.Process(owner_pid(path))
        rows = {"obs": np.random.default_rng(0).integers(256, size=(2000, 10_000), dtype=np.uint8)}
        buffer.extend({"obs": rows["obs"][:1]})
        share, unlimited = duckdb_share(db), owner.rlimit(psutil.RLIMIT_AS)
        owner.rlimit(psutil.RLIMIT_AS, (owner.memory_info().vms + 40 * 10**6, unlimited[1]))
        (lift := threading.Timer(1.5, lambda: owner.is_running() and owner.rlimit(psutil.RLIMIT_AS, unlimited))).start()
        buffer.extend(rows)
        time.sleep(0.3)
        lift.join()
        db.flush()
        db.compact()
        assert len(db.sql("SELECT _id FROM b")) == 2001
        eventually(lambda: duckdb_share(db) == share)
        assert db.check() == []


def test_a_query_may_spill_only_so_much(path):
    query = "SELECT count(DISTINCT range) FROM range(?)"
    with replaydb.open(path, memory_limit="64MB") as db:
        with pytest.raises(replaydb.QueryFailed, match="spill_limit"):
            db.sql(query, [10**9], spill_limit="10MB")
        assert db.sql(query, [3 * 10**6], spill_limit="1GB")[0].to_pylist() == [3 * 10**6]


def test_an_import_whose_owner_dies_says_to_run_it_again(db, path, tmp_path, monkeypatch):
    def call_then_kill(request):
        result = call(request)
        if type(request).__name__ == "Spool":
            kill(owner_pid(path))
        return result

    (file := tmp_path / "rows.csv").write_text("n\n1\n2\n")
    call = db._connection.call
    with monkeypatch.context() as patch, pytest.raises(replaydb.ConnectionFailed, match="Run it again"):
        patch.setattr(db._connection, "call", call_then_kill)
        db.import_file(file, "b")
    assert "b" not in db
    db.import_file(file, "b")
    assert len(db["b"]) == 2


def test_a_row_that_no_longer_fits_a_widened_field_takes_no_neighbour_with_it(db, path):
    stale = db.buffer("b")
    stale.add({"x": 1})
    db.flush()
    with replaydb.open(path) as other:
        other["b"].add({"x": 0.5})
    with pytest.raises(replaydb.InvalidInput, match=str(2**53 + 1)):
        for x in (2, 2**53 + 1, 3):
            stale.add({"x": x})
        db.flush()
    assert [row["x"] for row in stale] == [1, 0.5, 2, 3]
