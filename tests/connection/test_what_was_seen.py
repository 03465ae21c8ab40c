"""What any process has read or been told survives the death of any processes, in the order in which it was seen."""

import gc
import os
import shutil
import stat
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest

import replaydb
from replaydb._core import platform
from replaydb._transport.election import Seat
from replaydb._transport.link import LinkDown
from served import Served
from support import contents, eventually, freeze, kill, owner_pid, run_python, start_python


@contextmanager
def silent(db):
    """The client's background thread sends nothing, as when its process is busy in C."""
    with db._connection._sending:
        yield


@pytest.fixture
def other(path, db):
    with replaydb.open(path) as other:
        yield other


def test_an_update_that_was_read_is_not_sent_again_over_a_later_one(path, db, other):
    mine, theirs = db.buffer("b"), other.buffer("b")
    row = mine.add({"x": 0})
    db.flush()
    with silent(other):
        theirs.update([row], {"x": [1]})
        assert mine.get([row])["x"][0] == 1
        kill(owner_pid(path))
        assert mine.get([row])["x"][0] == 1
        mine.update([row], {"x": [3]})
        db.flush()
    other.flush()
    assert mine.get([row])["x"][0] == 3


@pytest.mark.parametrize("width", [1, 10**6, 20 * 10**6], ids=["small", "bulk", "beyond the log"])
def test_a_row_that_was_read_outlives_its_writer_and_does_not_come_back(path, db, other, width):
    mine, theirs = db.buffer("b", fields={"x": bytes}), other.buffer("b")
    theirs.add({"x": b""}), other.flush()
    with silent(other):
        theirs.add({"x": bytes(width)}), len(theirs)
        assert len(mine) == 2
        kill(owner_pid(path))
        assert len(mine) == 2
        mine.clear()
    other.flush()
    assert len(mine) == 0


def test_a_row_that_was_drawn_from_the_mapped_cache_outlives_the_owner(path, db, other):
    mine, theirs = db.buffer("b", capacity=5000, evict="fifo"), other.buffer("b")
    theirs.extend({"x": np.zeros(5000)}), other.flush()
    for _ in range(40):
        mine.sample(4)
    with silent(other):
        theirs.extend({"x": np.ones(5000)})
        other._connection.push()
        assert mine.sample(4)["x"].all()
        kill(owner_pid(path))
        assert mine.to_dict()["x"].all()


def with_lost_answer(db, path, meanwhile):
    """The next request is carried out, and its owner dies before it answers. Others go on before it is sent again."""
    link = db._connection._link
    exchange = link.exchange

    def losing(hello, envelope, patience):
        reply = exchange(hello, envelope, patience)
        if envelope.request is None or not envelope.request.once:
            return reply
        del link.exchange
        kill(owner_pid(path))
        meanwhile()
        raise LinkDown("the owner died")

    link.exchange = losing


def test_a_request_that_is_sent_again_undoes_nothing(path, db, other):
    rows, search = db.buffer("b", capacity=5), db.search("s")
    rows.add({"x": 0}), search.record("a", 1), db.backup(backup := path.with_name("backup.duckdb"))

    def add():
        other.buffer("b").add({"x": 1}), other.flush()

    with_lost_answer(db, path, lambda: other.state.update(key=3))
    db.state["key"] = 1
    assert db.state["key"] == 3
    with_lost_answer(db, path, add)
    rows.clear()
    assert len(rows) == 1
    rows.stage({"x": [1, 2]})
    with_lost_answer(db, path, lambda: other["b"].stage({"x": [3]}))
    assert (rows.refresh(), rows.stats().staged) == (2, 1)
    with_lost_answer(db, path, lambda: other.buffer("b", capacity=9))
    assert db.buffer("b", capacity=7).stats().capacity == 9
    with_lost_answer(db, path, add)
    db.drop("b")
    assert len(db["b"]) == 1
    with_lost_answer(db, path, lambda: other["s"].record("a", 2))
    assert (search.invalidate(["a"]), search.lookup("a").score) == (1, 2)
    with_lost_answer(db, path, add)
    db.restore(backup)
    assert len(db["b"]) == 2


def test_a_remote_update_is_synced_since_its_client_can_outlive_a_power_cut(tmp_path):
    with Served(tmp_path, tls=False) as server, server.open() as db:
        rows = db.buffer("b")
        rows.update([rows.add({"x": 0})], {"x": [1]})
        assert not db._connection._outbox.uncommitted


def test_a_local_update_is_synced_if_it_has_state(db):
    rows = db.buffer("b")
    for step in range(5):
        rows.update([rows.add({"x": 0})], {"x": [1]}, state={"step": step})
        assert not db._connection._outbox.uncommitted


# Files


@pytest.fixture(scope="module")
def killed_once(tmp_path_factory):
    path = tmp_path_factory.mktemp("killed") / "run.duckdb"
    process = start_python(
        """
        import os
        db = replaydb.open(sys.argv[1], in_process=True)
        db.search("s").record_many(range(100), np.arange(100.0))
        db.sql("FROM s")
        db["s"].record_many(range(100, 200), np.arange(100.0))
        os.kill(os.getpid(), 9)
        """,
        path,
    )
    process.communicate()
    return path


@pytest.fixture
def killed(killed_once, tmp_path):
    return shutil.copytree(killed_once.parent, tmp_path / "killed") / killed_once.name


def results_in(path):
    with replaydb.open(path, in_process=True) as db:
        assert db.check() == []
        return len(db["s"]) if "s" in db else 0


@pytest.mark.parametrize("brought", [(), (".wal",), (".commits",)])
def test_a_killed_store_without_its_logs_is_refused_by_every_reader(killed, db, tmp_path, brought):
    (folder := tmp_path / "elsewhere").mkdir()
    for ending in ("", *brought):
        shutil.copy(f"{killed}{ending}", folder / f"copy.duckdb{ending}")
    copy, before = folder / "copy.duckdb", contents(folder)
    missing = " and ".join(f"copy.duckdb{ending}" for ending in (".wal", ".commits") if ending not in brought)
    for read in (
        lambda: replaydb.open(copy, in_process=True),
        lambda: replaydb.open(copy, readonly=True),
        lambda: replaydb.merge(tmp_path / "merged.duckdb", [copy]),
        lambda: db.restore(copy),
    ):
        with pytest.raises(replaydb.BadFile, match=f"lacks {missing}[.].*replaydb repair"):
            read()
    assert contents(folder) == before
    assert contents(replaydb.repair(copy).copy) == before
    assert results_in(copy) in ((100, 200) if brought == (".wal",) else (0,))


def test_a_hard_link_and_its_repair_do_no_harm_to_the_original(killed):
    os.link(killed, link := killed.with_name("link.duckdb"))
    with pytest.raises(replaydb.BadFile):
        replaydb.open(link, in_process=True)
    replaydb.repair(link)
    with replaydb.open(link, in_process=True) as db:
        db.state["written"] = True
    assert results_in(killed) == 200


def test_a_new_store_keeps_the_logs_of_one_that_was_moved_away(killed):
    moved = killed.rename(killed.with_name("moved.duckdb"))
    assert results_in(killed) == 0
    for ending in (".wal", ".commits"):
        Path(f"{killed}{ending}.orphaned").rename(f"{moved}{ending}")
    assert results_in(moved) == 200


def test_all_that_lies_beside_a_private_store_is_private(killed):
    def open_to_others():
        return [file.name for file in killed.parent.iterdir() if file.stat().st_mode & 0o077]

    for file in killed.parent.glob("run.*"):
        file.chmod(0o600)
    Path(f"{killed}.commits").unlink()
    replaydb.repair(killed)
    with replaydb.open(killed) as db:
        for step in (db.flush, db.compact, lambda: db.backup(killed.with_name("backup.duckdb"))):
            step()
            db.buffer("b").add({"text": "private"})
            db.sql("FROM b")
            assert Path(f"{killed}.wal").exists() and not open_to_others()
        killed.chmod(0o640)
        db.drop("b")
        assert {stat.S_IMODE(os.stat(f"{killed}{ending}").st_mode) for ending in (".wal", ".commits")} == {0o640}
    killed.chmod(0o600)
    replaydb.merge(killed.with_name("merged.duckdb"), [killed])
    assert not open_to_others()


def test_the_folder_is_synced_whenever_duckdb_has_a_new_log(path, monkeypatch):
    wal, synced, sync = Path(f"{path}.wal"), [], platform.sync
    monkeypatch.setattr(platform, "sync", lambda at: synced.append(at == path.parent and wal.exists()) or sync(at))
    with replaydb.open(path, in_process=True) as db:
        db.buffer("b")
        db.compact()
        assert not wal.exists()
        synced.clear()
        db.drop("b")
        assert wal.exists() and any(synced)


# Elections

ELSEWHERE = """
    import pathlib
    from replaydb._core import platform as _platform
    _platform.runtime_folder = lambda: pathlib.Path(sys.argv[2])
    import replaydb._kernel.engine, replaydb._kernel.storage.migrate
    print(flush=True), input()
    try:
        with replaydb.open(sys.argv[1], in_process=True) as db:
            print("opened", flush=True), input()
            db.backup(sys.argv[1] + ".backup")
    except replaydb.Busy as error:
        print(error, flush=True)
"""


@pytest.mark.parametrize("is_new", [True, False])
def test_of_two_jobs_with_their_own_tmp_one_opens_and_the_other_touches_nothing(path, tmp_path_factory, spawn, is_new):
    path = path.with_name("new.duckdb") if is_new else path
    jobs = [spawn(ELSEWHERE, path, tmp_path_factory.mktemp("tmp")) for _ in range(2)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        print(file=job.stdin, flush=True)
    said = {job.stdout.readline(): job for job in jobs}
    winner = said.pop("opened\n")
    assert "replaydb serve" in next(iter(said))
    winner.communicate("\n")
    assert winner.returncode == 0 and Path(f"{path}.backup").exists()


@pytest.mark.parametrize("stopped_first", [False, True])
def test_a_stopped_owner_gives_timeout_after_its_lock_folder_was_cleaned(path, db, stopped_first):
    owner, seat = owner_pid(path), Seat(path)
    try:
        if stopped_first:
            freeze(owner)
        for file in seat.socket.parent.glob(f"{seat.socket.stem}.*"):
            file.unlink()
        if not stopped_first:
            eventually(seat.is_served)
            freeze(owner)
        with pytest.raises(replaydb.Timeout, match=f"kill -CONT {owner}"):
            replaydb.open(path)
    finally:
        psutil.Process(owner).resume()
    with replaydb.open(path) as again:
        assert list(again) == [] and owner_pid(path) == owner


def test_spellings_that_a_mac_takes_for_one_path_have_one_seat(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    for case_sensitive in (0, 1):
        monkeypatch.setattr(os, "pathconf", lambda *_, answer=case_sensitive: answer)
        assert len({Seat(tmp_path / name).socket for name in ("Run.duckdb", "run.duckdb")}) == 1 + case_sensitive


def test_a_long_local_path_on_windows_is_no_network_share():
    assert platform.network_file_system(Path(r"\\?\C:\runs\run.duckdb")) is None
    for shared in (r"\\?\UNC\server\runs\run.duckdb", r"\\server\runs\run.duckdb"):
        assert platform.network_file_system(Path(shared)) == "smb"


# What is held


def test_what_is_dropped_unfinished_is_given_back(db, other):
    search, queue, episodes = db.search("s"), db.buffer("q"), db.episodes("e")
    queue.add({"x": 1}), search.enqueue(["queued"])
    held = [search.claim("a"), search.take(), queue.take(), writer := episodes.writer()]
    writer.reset(0.0)
    held.append(held)  # only the collector can free them
    del held, writer
    gc.collect()
    assert len(other["q"].take(timeout=10).batch) == 1
    assert [other["s"].evaluate(action, len, timeout=10) for action in ("a", "queued")] == [1, 6]
    assert db.sql("SELECT status FROM meta.episodes")[0].to_pylist() == ["interrupted"]


def test_a_restore_keeps_the_rows_of_a_writer_that_knew_newer_fields(path, db, other):
    db.buffer("b").add({"x": 1}), db.search("s").record("a", 1), db.episodes("e").add_episode([0.0, 1.0], [0], [1.0])
    db.backup(backup := path.with_name("backup.duckdb"))
    rows, search, episodes = other["b"], other["s"], other["e"]
    writes = [
        lambda **more: rows.add({"x": 3, **more}),
        lambda **more: rows.stage({"x": [4], **{name: [value] for name, value in more.items()}}),
        lambda **more: search.record("b", 2, more),
        lambda **more: episodes.add_episode([0.0, 1.0], [0], [1.0], fields={n: [v] for n, v in more.items()}),
    ]
    for write, name in zip(writes, "bbse", strict=True):
        write(extra=2.0), write(), other.flush()
        with silent(other):
            db.restore(backup)
            write()
        other.flush()
        assert len(db[name]) + db[name].stats().staged == 2


# Bounds


def test_many_small_collections_share_a_table_and_work_as_the_first_do(path):
    with replaydb.open(path, in_process=True) as db:
        for task in range(70):
            db.buffer(f"task{task}", budget="10kB").add({"obs": np.full(8, task, "float32"), "reward": 1.0})
        db.buffer("q", group_by="key", group_size=2).extend({"key": ["a", "a"]})
        for name in ("e", "f"):
            db.episodes(name).add_episode(np.arange(3.0), [0, 1], [1.0, 2.0])
        db.backup(backup := path.with_name("backup.duckdb"))
        db.drop("task68"), db["task69"].clear(), db["e"].clear()
        assert [len(db[name]) for name in ("task67", "task69", "e", "f")] == [1, 0, 0, 2]
        db.restore(backup, names=["task68", "task69", "q", "e"])
        assert db.sql("FROM task1").schema == db.sql("FROM task69").schema
        assert db.check() == []
    assert path.stat().st_size < 20e6  # a table each takes 19 MB more
    replaydb.merge(merged := path.with_name("merged.duckdb"), [path])
    with replaydb.open(merged, in_process=True) as db:
        assert [db[f"task{task}"].to_dict()["obs"].mean() for task in range(66, 70)] == [66, 67, 68, 69]
        assert len(db["q"].take().batch) == db.sql("FROM e").num_rows == 2


def test_the_records_of_evicted_episodes_are_counted(db):
    episodes = db.episodes("e", budget="1kB")
    for _ in range(200):
        episodes.add_episode([0.0, 1.0], [0], [1.0])
    stats = episodes.stats()
    assert stats.bytes <= 1000 and stats.ledger_bytes >= 200 * 100


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_huge_value_is_refused_before_it_is_copied(path):
    refusals = run_python(
        """
        import psutil, resource
        db, huge = replaydb.open(sys.argv[1]), np.zeros(10**9, "uint8")
        rows, search, text = db.buffer("b", fields={"x": ("uint8", (None,)), "y": bytes}), db.search("s"), bytes(10**9)
        most = psutil.Process().memory_info().vms + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        for write in (
            lambda: db.state.update(x=huge), lambda: db.state.update(x=[text]), lambda: rows.add({"x": huge}),
            lambda: rows.add({"y": text}), lambda: rows.extend({"x": [huge]}), lambda: db.buffer("c").add({"x": huge}),
            lambda: search.record("a", 1, state={"x": {"y": huge[: 2 * 10**8]} | {"z": huge[: 2 * 10**8]}}),
        ):
            try:
                write()
            except (replaydb.InvalidInput, MemoryError) as error:
                print("256 MiB" in str(error))
        """,
        path,
    )
    assert refusals.split() == ["True"] * 7


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_every_read_answers_on_a_full_disk(path, db):
    rows, search = db.buffer("b"), db.search("s")
    search.record("a", 1), rows.extend({"text": ["a", "b"]}), db.sql("FROM b")
    owner = psutil.Process(owner_pid(path))
    limits = owner.rlimit(psutil.RLIMIT_FSIZE)
    owner.rlimit(psutil.RLIMIT_FSIZE, (50, limits[1]))
    try:
        last = rows.add({"text": "bb"})
        with pytest.raises(replaydb.StorageFailed):
            db.flush()
        time.sleep(0.3)
        assert rows.ids(where="text LIKE 'b_'").tolist() == [last]
        assert set(rows.sample(64, where="_recency > 0 AND text LIKE 'b%'")["text"]) == {"b", "bb"}
        assert rows.top_k(1, by="length(text)").ids.tolist() == [last]
        assert set(rows.sample(8, weight="length(text) - 1").ids) == {last}
        assert search.history()["score"].tolist() == search.top_k(1, where="score > 0")["score"].tolist() == [1]
    finally:
        owner.rlimit(psutil.RLIMIT_FSIZE, limits)
    eventually(lambda: db.sql("FROM b").num_rows == 3)
