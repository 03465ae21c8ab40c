"""Finding, electing and starting the owner."""

import os
import socket
import stat
import subprocess
import sys

import duckdb
import numpy as np
import psutil
import pytest

import replaydb
from replaydb._transport import sockets
from replaydb._transport.election import Seat
from support import contents, eventually, freeze, has_ended, kill, owner_pid, run_python

pytestmark = pytest.mark.usefixtures("fresh_owners")

ADD_ONE = "with replaydb.open(sys.argv[1]) as db: db.buffer('b').add({'n': 1})"


def test_every_spelling_of_a_long_odd_path_meets_one_private_owner(tmp_path, monkeypatch):
    folder = tmp_path.joinpath(*['répertoire d\'été "x" %s $HOME [a]* ' + "é" * 90] * 4)
    folder.mkdir(parents=True)
    path = folder / "-a WAL 'quota' 回放;.duckdb"
    (tmp_path / "link").symlink_to(path)  # dangling, until the store is made
    with replaydb.open(tmp_path / "link") as db:
        owner, seat = owner_pid(path), Seat(path.resolve())
        monkeypatch.chdir(folder)
        monkeypatch.setenv("TMPDIR", str(tmp_path))
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
        run_python(ADD_ONE, path.name)
        assert (len(db["b"]), owner_pid(path)) == (1, owner)
        assert stat.S_IMODE(seat.socket.stat().st_mode) == 0o600
        assert stat.S_IMODE(seat.socket.parent.stat().st_mode) == 0o700
        assert {c.family for c in psutil.Process(owner).net_connections("all")} == {socket.AF_UNIX}
        db.backup(folder / "copy")
        db.compact()
    assert has_ended(owner)
    assert sorted(os.listdir(folder)) == [path.name, "copy"]
    with duckdb.connect(path, read_only=True) as stock:
        assert stock.sql("SELECT n FROM b").fetchall() == [(1,)]


def test_a_backslash_in_a_path_is_named_as_the_cause(db, path, tmp_path):
    (folder := tmp_path / "a\\b").mkdir()
    (tmp_path / "link").symlink_to(folder)
    attempts = [replaydb.open, replaydb.repair, db.backup, lambda odd: replaydb.merge(odd, [path])]
    for odd in tmp_path / "a\\b.duckdb", tmp_path / "link" / "run.duckdb":
        for attempt in attempts:
            with pytest.raises(replaydb.InvalidInput, match="backslash"):
                attempt(odd)
        assert not odd.exists()
    db.buffer("b").add({"x": 1})
    db.export("b", folder / "rows.parquet")  # which DuckDB never sees
    assert db.import_file(folder / "rows.parquet", "copy").kept == 1


def test_a_stale_socket_and_lock_and_a_removed_socket_do_no_harm(db, path):
    seat = Seat(path.resolve())
    kill(owner_pid(path))
    assert seat.socket.exists()
    run_python(ADD_ONE, path)
    assert len(db["b"]) == 1
    seat.socket.unlink()
    run_python(ADD_ONE, path)
    assert len(db["b"]) == 2


def test_32_processes_open_one_new_path(tmp_path):
    path = tmp_path / "new.duckdb"
    run_python(
        f"""
        import multiprocessing
        context = multiprocessing.get_context("fork")
        together = context.Barrier(32)
        def add():
            together.wait()
            {ADD_ONE}
        workers = [context.Process(target=add) for _ in range(32)]
        [worker.start() for worker in workers], [worker.join() for worker in workers]
        assert [worker.exitcode for worker in workers] == [0] * 32
        """,
        path,
    )
    with replaydb.open(path, in_process=True) as db:
        assert len(set(db["b"].ids())) == 32
        assert db.check() == []


def test_starts_race_shutdowns(path, spawn):
    code = f"import time\nfor n in range(4):\n    time.sleep(float(sys.argv[2]) * n)\n    {ADD_ONE}"
    assert [run.wait() for run in [spawn(code, path, pause) for pause in (0, 0.02, 0.05)]] == [0, 0, 0]
    with replaydb.open(path, in_process=True) as db:
        assert len(db["b"]) == 12


def test_an_owner_whose_starter_was_interrupted_serves_the_next_one(path, spawn):
    with duckdb.connect(path) as stock:  # so that the first owner takes a while to open the file
        stock.execute("PRAGMA disable_checkpoint_on_shutdown; INSERT INTO _replaydb.counters VALUES ('x', 0)")
    starter = spawn(
        """
        try:
            replaydb.open(sys.argv[1])
        except KeyboardInterrupt:
            print(flush=True)
            input()
        """,
        path,
    )
    freeze(first := eventually(lambda: owner_pid(path)))
    starter.send_signal(2)
    starter.stdout.readline()
    opener = spawn("db = replaydb.open(sys.argv[1]); print(flush=True); input()", path)
    psutil.Process(first).resume()
    with replaydb.open(path):  # keeps the first owner in its seat
        assert opener.stdout.readline() == "\n"
        assert owner_pid(path) == first


def test_different_versions_say_so(db, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(replaydb._kernel.protocol, "VERSION", "99.0")
        patch.setattr(sockets, "VERSION", "99.0")
        with pytest.raises(replaydb.ConnectionFailed, match=rf"{replaydb.__version__}.*{owner_pid(path)}.*99\.0"):
            replaydb.open(path)


def test_an_owner_that_cannot_start_gives_its_reason(path, monkeypatch):
    (path.parent / "duckdb.py").write_text("raise ImportError('this build needs a newer libc')")
    monkeypatch.setattr(sys, "path", ["", str(path.parent), *sys.path])
    with pytest.raises(replaydb.ConnectionFailed, match="needs a newer libc"):
        replaydb.open(path)
    monkeypatch.setattr(sys, "executable", str(path.parent / "no-python"))
    with pytest.raises(replaydb.ConnectionFailed, match="no-python"):
        replaydb.open(path)


@pytest.mark.parametrize("read_only", [False, True])
def test_stock_duckdb_holding_the_file_is_named(path, spawn, read_only):
    stock = spawn(f"import duckdb; c = duckdb.connect(sys.argv[1], {read_only}); print(flush=True); input()", path)
    stock.stdout.readline()
    with pytest.raises(replaydb.Busy, match=f"PID {stock.pid}"):
        replaydb.open(path, in_process=read_only)
    assert os.listdir(path.parent) == [path.name]


def test_in_process_holds_the_file_alone(path):
    with replaydb.open(path, in_process=True), pytest.raises(replaydb.Busy, match=f"{os.getpid()}.*in_process"):
        replaydb.open(path)


def test_a_file_deleted_under_its_owner_is_not_silently_made_again(path):
    db = replaydb.open(path)
    path.unlink()
    with pytest.raises(replaydb.BadFile, match="deleted or replaced"):
        replaydb.open(path)
    kill(owner_pid(path))
    with pytest.raises(replaydb.FileMissing):
        db.stats()
    db._connection.abort()
    assert not path.exists()


def _newer(path):
    with duckdb.connect(path) as stock:
        stock.execute("UPDATE _replaydb.alembic_version SET version_num = '9999'")


def _foreign(path):
    path.unlink()
    with duckdb.connect(path) as stock:  # it leaves a log, which opening for writing would fold in
        stock.execute("PRAGMA disable_checkpoint_on_shutdown; CREATE TABLE theirs AS SELECT 1")


def _without_folder(path):
    path.unlink()
    path.parent.rmdir()


REFUSED = {
    "newer": (_newer, replaydb.BadFile, "newer release.*Upgrade the replaydb package"),
    "foreign": (_foreign, replaydb.BadFile, "another program"),
    "text": (lambda path: path.write_text("a,b\n1,2\n"), replaydb.BadFile, "not a database"),
    "cut short": (lambda path: os.truncate(path, 5000), replaydb.BadFile, "damaged.*backup"),
    "folder": (lambda path: path.unlink() or path.mkdir(), replaydb.BadFile, "is a folder"),
    "pipe": (lambda path: path.unlink() or os.mkfifo(path), replaydb.BadFile, "not a database"),
    "no folder": (_without_folder, replaydb.FileMissing, "folder .* does not exist"),
    "missing": (lambda path: path.unlink(), replaydb.FileMissing, "run.duckdb does not exist"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_no_store_is_refused_and_left_untouched(path, case):
    spoil, error, message = REFUSED[case]
    folder = path.parent / "WAL"
    folder.mkdir()
    spoil(path := path.rename(folder / path.name))
    before = contents(folder.parent)
    for readonly in [True] if case == "missing" else [True, False]:
        with pytest.raises(error, match=message):
            replaydb.open(path, readonly, in_process=case not in ("foreign", "missing") or not readonly)
    assert contents(folder.parent) == before


def test_a_network_file_system_is_read_but_not_written(path, monkeypatch):
    mounts = psutil.disk_partitions(all=True)
    nfs = mounts[0]._replace(mountpoint=str(path.parent.resolve()), fstype="nfs4")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [*mounts, nfs])
    with pytest.raises(replaydb.AccessDenied, match=r"nfs4.*replaydb serve.*REPLAYDB_ALLOW_NETWORK_FS=1"):
        replaydb.open(path, in_process=True)
    with replaydb.open(path, readonly=True, in_process=True):
        assert os.listdir(path.parent) == [path.name]
    replaydb.open(path.parent.with_name(path.parent.name + "-local.duckdb"), in_process=True).close()
    monkeypatch.setenv("REPLAYDB_ALLOW_NETWORK_FS", "1")
    replaydb.open(path, in_process=True).close()


@pytest.mark.parametrize("modes", [(0o444, 0o755), (0o644, 0o555)], ids=["file", "folder"])
def test_a_read_only_file_or_folder_opens_read_only(path, spawn, modes):
    run = spawn("db = replaydb.open(sys.argv[1]); db.search('s').record('A', 1); print(flush=True); input()", path)
    run.stdout.readline()
    kill(owner_pid(path), run.pid)  # the result is only in the log
    path.chmod(modes[0])
    path.parent.chmod(modes[1])
    before = contents(path.parent)
    code = """if True:
        import os, sys, pytest, replaydb
        path = sys.argv[1]
        assert not (os.access(path, os.W_OK) and os.access(os.path.dirname(path), os.W_OK))
        with replaydb.open(path, readonly=True) as db:
            assert db["s"].sample(1)["score"] == 1 and len(db.sql("FROM s")) == 1 and db.check() == []
            with pytest.raises(replaydb.AccessDenied, match="readonly=True"):
                replaydb.open(path)
        with pytest.raises(replaydb.AccessDenied, match="readonly=True"):
            replaydb.open(path)
    """
    bound_by_modes = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.getuid() == 0)
    try:
        subprocess.run([*bound_by_modes, sys.executable, "-c", code, path], check=True)
    finally:
        path.parent.chmod(0o755)
    assert contents(path.parent) == before


def test_the_owner_does_without_pandas(db, path):
    pytest.importorskip("pandas")
    db.buffer("b").add({"x": np.zeros(3), "text": "a"})
    assert len(db.sql("FROM b WHERE text = ?", ["a"])) == 1
    libraries = " ".join(mapped.path for mapped in psutil.Process(owner_pid(path)).memory_maps())
    assert "/pyarrow/" in libraries and "/pandas/" not in libraries


def test_no_thread_of_an_owner_gets_half_a_pandas(path):
    """DuckDB and pyarrow each try to import it, and pyarrow failed a commit with the empty module that it got."""
    printed = run_python(
        """
        import os
        from concurrent.futures import ThreadPoolExecutor
        from pathlib import Path
        from replaydb._transport.local import owner

        def imports(_):
            try:
                import pandas
            except ImportError:
                return False
            return True

        owner.start(Path(sys.argv[1]), bool, memory_limit=2**28, readonly=False, create=False)
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(4) as pool:
            print(sum(pool.map(imports, range(5000))), flush=True)
        os._exit(0)
        """,
        path,
    )
    assert printed == "0\n"
