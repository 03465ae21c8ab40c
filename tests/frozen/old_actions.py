"""Searches whose actions have whole floats, from before those differed from integers.

`PYTHONPATH=tests python tests/frozen/old_actions.py FOLDER`, run with release 0.1 and then with 0.2, wrote
old_actions.tar.xz. That file is never written again. `first` is of format 0001, `continued` is that store after some
use by 0.2, and `closed` and `killed` are of format 0002 and hold the same.
"""

import shutil
import socket
import sys
import tarfile
from pathlib import Path

import replaydb
from frozen import format_0002
from frozen.format_0002 import add_files

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
LONG = {"text": "x" * 2000, "n": 1.0}
HUGE = {"text": "y" * 70_000, "n": 1.0}


def write_first(db):
    search = db.search("s", capacity=3, keep_best=0, evict="fifo")
    search.record({"n": 1.0}, 9.0, {"note": "evicted"})
    search.evaluate({"n": 2}, lambda _: 2.0, {"note": "held"})
    search.record({"n": 3.0}, 3.0, {"note": "held"})
    search.record(LONG, 4.0, {"note": "z" * 2000})
    search.enqueue([{"n": 5.0}, {"n": 6}])


def define_second(db, folder):
    db.search("s", capacity=4, keep_best=0, evict="fifo").record({"n": 1.0, "m": 1}, 1.0, {"note": "evicted"})
    db.search("tight", budget=300).record_many([[float(n)] * 9 for n in range(9)], range(9))
    (folder / "trials.csv").write_text("n,score\n1.0,0.5\n")
    db.import_file(folder / "trials.csv", "imported", action="n", score="score")


def change_second(db):
    """The writes that fit in the log. It leaves a claim held."""
    search = db["s"]
    search.record(HUGE, 0.0)
    search.record(2, 2.0)
    search.record(3, 0.0), search.record(3.0, 3.0)
    search.record(4.0, 99.0), search.invalidate([4.0], requeue=True)
    search.record(5, 99.0), search.invalidate([5]), search.record(5.0, 5.0, on_policy=True)
    search.evaluate([6.0, 1e22], lambda _: 6.0, repeats=2, parents=[2, {"n": 1.0, "m": 1}])
    search.enqueue([7.0], priority=1)
    search.take()
    db.flush()


def scores(search, *actions):
    return [(result := search.lookup(action)) and result.score for action in actions]


def verify_second(db):
    search = db["s"]
    assert scores(search, {"m": 1, "n": 1.0}, {"m": 1, "n": 1}, {"m": 1.0, "n": 1.0}) == [1, None, None]
    assert scores(search, 2, 2.0, 4, 4.0, 5, 5.0) == [2, None, None, None, None, 5]
    assert scores(search, 3, 3.0, HUGE, HUGE | {"n": 1}) == [3, 3, 0, 0]  # whose spellings were not kept
    assert scores(db["imported"], 1, 1.0) == [0.5, 0.5]
    family = search.lineage([6.0, 1e22])
    assert repr(family["action"].tolist()) == "[[6.0, 1e+22], 2, {'n': 1.0, 'm': 1}]" and family["repeats"][0] == 2
    assert search.recent(1)["action_str"].tolist() == ["5.0"] and 5.0 in search
    assert db.sql("SELECT action_str FROM s ORDER BY score")[0].to_pylist() == ["2", "3", "5.0", "[6.0,1e+22]"]
    assert len(db["tight"]) == 4 and scores(db["tight"], [8.0] * 9) == [8] and db.check() == []


def copy_to(folder, name):
    return format_0002.copy_to(folder, name, ARCHIVE)


if __name__ == "__main__":
    socket.gethostname = lambda: "host"  # the ledger names the worker's machine
    first = (scratch := Path(sys.argv[1])) / "first.duckdb"
    if replaydb.__version__.startswith("0.1"):
        with replaydb.open(first, in_process=True) as store:
            write_first(store)
        sys.exit()
    from replaydb._kernel.commit import committer

    committer.TABLES_DELAY = 3600  # so that the changes are still only in the log when it is copied
    with tarfile.open(ARCHIVE, "x:xz") as frozen:
        add_files(frozen, first, "first")
        with replaydb.open(continued := Path(shutil.copy(first, scratch / "more.duckdb")), in_process=True) as store:
            store.search("s", max_attempts=9)
        add_files(frozen, continued, "continued")
        with replaydb.open(made := scratch / "store.duckdb", in_process=True) as store:
            define_second(store, scratch)
            change_second(store)
            add_files(frozen, made, "killed")
        add_files(frozen, made, "closed")
