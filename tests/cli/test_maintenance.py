"""backup, restore, compact, upgrade, repair, delete, clear and drop."""

import io
import sys

import numpy as np
import pytest

import replaydb
from support import eventually, kill, start_python


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    "arguments",
    [
        ["info"], ["backup", "copy.duckdb"], ["compact"], ["upgrade"], ["repair"], ["clear", "b", "-y"],
        ["drop", "b", "-y"], ["export", "b", "out.csv"], ["run", "--", sys.executable],
    ],
    ids=lambda arguments: arguments[0],
)  # fmt: skip
def test_a_missing_store_is_not_created(cli, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    ran = cli(arguments[0], "typo.duckdb", *arguments[1:])
    assert ran.code == 1 and "does not exist" in ran.err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", ["clear", "drop"])
def test_nothing_is_deleted_without_a_yes(cli, db, store, name, monkeypatch, command):
    db.search(name).record("a", 1.0)
    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))
    assert "--yes" in cli(command, store, name).err
    monkeypatch.setattr(sys, "stdin", Terminal("n\n"))
    assert cli(command, store, name).code == 1
    assert len(db[name]) == 1
    monkeypatch.setattr(sys, "stdin", Terminal("y\n"))
    assert cli(command, store, name).code == 0
    assert name not in db if command == "drop" else (len(db[name]), db[name].lookup("a").score) == (0, 1.0)


def test_a_live_store_is_copied_and_the_copy_compacts(cli, db, store, name, tmp_path):
    db.buffer(name).extend({"x": np.random.default_rng(0).random((1000, 2000))})
    db.buffer("small").add({"x": 7})
    db.flush()
    copy = tmp_path / "copy.duckdb"
    assert cli("backup", store, copy).code == 0
    assert "exists already" in cli("backup", store, copy).err
    size = copy.stat().st_size
    with replaydb.open(copy) as copied:
        assert len(copied[name]) == 1000
        assert [cli("drop", copy, name, "--yes").code, cli("compact", copy).code, cli("upgrade", copy).code] == [0] * 3
        assert copied["small"].to_dict()["x"].tolist() == [7]
    assert copy.stat().st_size < size - 10**7


def test_repair_says_what_it_dropped(cli, tmp_path):
    path, log = tmp_path / "run.duckdb", tmp_path / "run.duckdb.wal"
    script = """
        search = replaydb.open(sys.argv[1], in_process=True).search("s")
        for action in range(20):
            search.record(action, action)
            if action >= 14:
                search.history()  # which moves the commit to DuckDB, and so into the log that is damaged
        print("done", flush=True)
        input()
    """
    with start_python(script, path) as writer:
        assert writer.stdout.readline() == "done\n"
        kill(writer.pid)
    data = bytearray(eventually(log.read_bytes))
    data[-200:-100] = b"\xff" * 100
    log.write_bytes(data)
    assert "replaydb repair" in cli("info", path).err
    ran = cli("repair", path)
    assert ran.code == 0 and f"Dropped: the last {len(data) - log.stat().st_size:,} bytes" in ran.out
    assert (tmp_path / "run.duckdb.damaged-1" / log.name).read_bytes() == data
    assert "nothing was changed" in cli("repair", path).out
    assert 15 <= cli("info", path, "--json").json()["collections"][0]["rows"] <= 20  # the commit log may have it still


def test_delete_counts_whole_episodes_before_it_asks(cli, db, store, name):
    eps = db.episodes(name)
    episodes = [eps.add_episode([0, 1, 2], [0, 0], [0.0, reward]) for reward in (1.0, 2.0, 3.0)]
    db.flush()
    assert "Delete 2 rows" in cli("delete", store, name, "--where", "reward = 2").err and len(eps) == 6
    assert "Deleted 2 rows" in cli("delete", store, name, "--where", "reward = ?", "-p", "2", "-y").out
    assert cli("delete", store, name, "--id", episodes[0], "--id", episodes[1], "-y", "--json").json()["deleted"] == 2
    assert cli("delete", store, name, "-y").code == 2 and cli("delete", store, name, "--where", "nope").code == 1
    assert [step["reward"] for step in eps] == [0, 3]


def test_restore_asks_and_takes_the_named_collection_back(cli, db, store, name, tmp_path):
    db.buffer(name).add({"x": 1})
    db.backup(copy := tmp_path / "copy.duckdb")
    db[name].add({"x": 2})
    db.flush()
    assert (
        "--yes" in cli("restore", store, copy, name).err and "'typo'" in cli("restore", store, copy, "typo", "-y").err
    )
    assert len(db[name]) == 2 and cli("restore", store, copy, name, "-y").code == 0 and list(db[name]) == [{"x": 1}]
