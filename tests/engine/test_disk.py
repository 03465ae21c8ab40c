"""A full disk, a slow one, a damaged log, and kills while the file is cared for."""

import os
import threading
from contextlib import contextmanager

import duckdb
import numpy as np
import psutil
import pytest

import replaydb
from replaydb._kernel.storage import catalog
from support import contents, eventually, freeze, kill, owner_pid, size_on_disk

needs_rlimit = pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")


def noise(first, count, width=10_000):
    obs = np.random.default_rng(first).integers(256, size=(count, width), dtype=np.uint8)
    return {"n": np.arange(first, first + count), "obs": obs}


def numbers(db):
    return db.sql("SELECT n FROM b ORDER BY n")["n"].to_pylist()


def log_of(path):
    return path.with_name(path.name + ".wal")


@contextmanager
def files_limited_to(nbytes, path):
    """To the owner, the disk is full once a file has this size."""
    owner = psutil.Process(owner_pid(path))
    soft, hard = owner.rlimit(psutil.RLIMIT_FSIZE)
    owner.rlimit(psutil.RLIMIT_FSIZE, (nbytes, hard))
    try:
        yield
    finally:
        owner.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))


def add_until_refused(buffer, count, batch):
    with pytest.raises(replaydb.StorageFailed, match=r"disk .* is full"):
        while count < 50_000:
            buffer.extend(noise(count, batch))
            count += batch
    return count


@needs_rlimit
def test_a_full_disk_reaches_the_writer_and_work_resumes(db, path):
    buffer, search = db.buffer("b"), db.search("s")
    buffer.extend(noise(0, 10))
    assert numbers(db) == list(range(10))
    with files_limited_to(50, path):
        with pytest.raises(replaydb.StorageFailed, match=r"Nothing was changed.*is full"):
            db.buffer("new")
        accepted = add_until_refused(buffer, 10, 1)  # it never flushes, so the failure is a background commit's
        for call in (
            db.flush, db.close, db.compact, lambda: search.evaluate("A", float), lambda: buffer.set_priorities([1], 1),
        ):  # fmt: skip
            with pytest.raises(replaydb.StorageFailed):
                call()
        assert len(buffer.sample(4)) == 4
        assert numbers(db) == list(range(10))
    eventually(lambda: numbers(db) == list(range(accepted)))
    buffer.extend(noise(accepted, 1))
    assert search.evaluate("A", len) == 1
    kill(owner_pid(path))
    assert (numbers(db), list(db)) == (list(range(accepted + 1)), ["b", "s"])


@needs_rlimit
def test_a_full_disk_in_a_checkpoint_loses_nothing(db, path):
    buffer = db.buffer("b")
    buffer.extend(noise(0, 3000))
    db.compact()
    with files_limited_to(path.stat().st_size + 2**20, path):  # the log can pass the size that starts a checkpoint
        accepted = add_until_refused(buffer, 3000, 100)
        assert accepted > 5600
    db.flush()
    assert numbers(db) == list(range(accepted))
    kill(owner_pid(path))
    assert np.array_equal(buffer.get(buffer.ids()[-100:])["obs"], noise(accepted - 100, 100)["obs"])


def test_a_writer_waits_for_an_owner_that_cannot_keep_up(db, path):
    buffer, added = db.buffer("b"), []
    buffer.extend(noise(0, 1))
    buffer.extend({"n": np.arange(2000)})  # leaves it with ids in hand
    buffer.extend(noise(0, 1))
    writer = threading.Thread(target=lambda: [added.append(buffer.extend(noise(n, 1, 10_000))) for n in range(1000)])
    freeze(owner := owner_pid(path))
    try:
        writer.start()
        writer.join(1)
        assert len(added) * 10_000 < 9 * 2**20  # what is on its way, and as much again
    finally:
        psutil.Process(owner).resume()
    writer.join()
    assert len(buffer) == 3002


@pytest.mark.usefixtures("fresh_owners")
@pytest.mark.parametrize(("width", "evict"), [(10_000, "fifo"), (500_000, "lru")])
def test_churn_levels_off_under_an_analyst_and_a_fast_writer(path, width, evict):
    limit, batch, peak, stop = 64 * 2**20, 2_000_000 // width, 0, threading.Event()

    def analyse():
        while not stop.wait(0.01):
            try:
                db.sql("SELECT count(sleep_ms(10 + (n < range)::INT)) FROM b, range(10000)", timeout=10)
            except replaydb.Error as error:
                ended.append(str(error))

    with replaydb.open(path, memory_limit=limit) as db:
        buffer, owner, ended = db.buffer("b", budget="20MB", evict=evict), psutil.Process(owner_pid(path)), []
        buffer.extend(rows := noise(0, batch, width))
        (analyst := threading.Thread(target=analyse)).start()
        try:
            memory = []
            for _ in range(200):
                buffer.extend(rows)
                buffer.get(buffer.ids()[::9][:3])
                peak = max(peak, size_on_disk([path, log_of(path)]))
                memory.append(owner.memory_info().rss)
        finally:
            stop.set()
            db.compact()  # which ends the last query
            analyst.join()
        assert peak < 3 * 20e6 + 100e6
        assert max(memory) - max(memory[:50]) < 150 * 2e6 / 2  # the later rounds wrote 2 MB each
        assert any("writers needed" in reason for reason in ended)
        assert path.stat().st_size < 30e6
        assert np.isin(buffer.to_dict()["obs"].sum(axis=1), rows["obs"].sum(axis=1)).all()
        assert db.check() == []


@pytest.mark.parametrize("damage", ["flipped", "zeroed", "first entry", "cut"])
def test_duckdbs_damaged_log_is_repaired_with_a_copy_kept(path, damage):
    db = replaydb.open(path)
    for n in range(6):
        db.state[str(n)] = bytes([n + 1]) * 500
        assert len(db.state) == n + 1  # which moves it on from the commit log
    db._connection.abort()
    kill(owner_pid(path))
    commits = path.with_name(path.name + ".commits")
    commits.write_bytes(commits.read_bytes()[:32])  # as if its room had been used again
    log, kept = bytearray(log_of(path).read_bytes()), 0 if damage == "first entry" else 3
    at = log.index(bytes([kept + 1]) * 500)
    log[at:] = {"zeroed": bytes(len(log) - at), "cut": b""}.get(damage, bytes([log[at] ^ 1]) + log[at + 1 :])
    log_of(path).write_bytes(log)
    before = contents(path.parent)
    with pytest.raises(replaydb.BadFile, match="replaydb repair"):
        replaydb.open(path, in_process=True)
    assert contents(path.parent) == before
    repair = replaydb.repair(path)
    assert contents(repair.copy) == {name: before[name] for name in (path.name, path.name + ".wal", commits.name)}
    if damage != "cut":  # only the commit log tells that this was no crash
        assert repair.kept_bytes + repair.dropped_bytes == len(log)
        assert repair.dropped_bytes >= len(log) - at
    assert replaydb.repair(path) == replaydb.Repair(None)
    with replaydb.open(path, in_process=True) as db:
        assert list(db.state) == [str(n) for n in range(kept)]
        assert db.check() == []
        with pytest.raises(replaydb.Busy):
            replaydb.repair(path)


def test_compact_gives_space_back_and_is_safe_to_kill(db, path):
    db.buffer("b").extend(noise(0, 1000))
    db.buffer("dropped").extend(noise(0, 2000))
    db.compact()
    db.drop("dropped")
    scratch, size, identity = path.with_name(f".{path.name}.scratch"), path.stat().st_size, path.stat().st_ino
    (compacting := threading.Thread(target=db.compact)).start()
    for moment in (lambda: any(scratch.glob("copy*")), lambda: path.stat().st_ino != identity):
        while not moment() and compacting.is_alive():
            pass
        kill(eventually(lambda: owner_pid(path)))
        eventually(lambda: owner_pid(path) or not compacting.is_alive())
    compacting.join()
    assert numbers(db) == list(range(1000))
    assert path.stat().st_size < size / 2
    assert not any(scratch.glob("copy*"))


@pytest.mark.parametrize("width", [100, 400_000])
def test_a_backup_under_writes_is_one_moment(path, width):
    stop, copy = threading.Event(), path.with_name("copy.duckdb")

    def write():
        while not stop.is_set():
            count = db.state["count"] + 1
            search.record(count, count, {"obs": noise(count, 1, width)["obs"][0]}, state={"count": count})

    with replaydb.open(path, memory_limit="64MiB") as db:
        search = db.search("s")
        search.record_many(range(1, 61), range(1, 61), {"obs": noise(0, 60, width)["obs"]}, state={"count": 60})
        (writer := threading.Thread(target=write)).start()
        try:
            db.backup(copy)
        finally:
            stop.set()
            writer.join()
        for taken in (copy, path, log_of(path)):
            with pytest.raises(replaydb.InvalidInput):
                db.backup(taken)
    assert sorted(os.listdir(path.parent)) == [copy.name, path.name]
    with replaydb.open(copy, in_process=True) as db:
        assert len(db["s"]) == db["s"].stats().evaluated == db.state["count"] >= 60
        assert np.array_equal(db["s"].get(db["s"].ids()[:60])["obs"], noise(0, 60, width)["obs"])
        assert db.check() == []


def test_a_file_that_cannot_be_reopened_after_a_fault_refuses_work_until_it_can(path, monkeypatch):
    def fail(*_):
        path.rename(away)
        raise duckdb.FatalException("the disk went away")

    away = path.with_name("away")
    with replaydb.open(path, in_process=True) as db:
        db.buffer("b").extend(noise(0, 3))
        with monkeypatch.context() as patch, pytest.raises(replaydb.StorageFailed, match="whole or absent"):
            patch.setattr(catalog, "drop", fail)
            db.drop("b")
        with pytest.raises(replaydb.StorageFailed, match="deleted or moved"):
            db.state["k"] = 1
        away.rename(path)
        eventually(lambda: not db._connection._link._engine._store.committer.fault)
        assert numbers(db) == [0, 1, 2]
        assert db.check() == []
