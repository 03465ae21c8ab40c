"""Two stores of format 0003 that hold the same: one closed, and one killed while its last commits were only in the log.

`PYTHONPATH=tests python tests/frozen/format_0003.py` wrote format_0003.tar.xz. That file is never written again.
"""

import socket
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import replaydb
from frozen import format_0002

ARCHIVE = Path(__file__).with_suffix(".tar.xz")


def define(db):
    """The writes that go straight to the tables. Returns the study."""
    study = format_0002.define(db)
    db.buffer("demos", capacity=3).extend({"n": [0, 1, 2]})
    db.buffer("answers", fields={"n": "int64", "logprobs": ("bfloat16", (None,))}, evict="none")
    db["answers"].add_group({"n": [0, 1, 2], "logprobs": [[-0.5], [-1.5, -2], []]})
    db.buffer("archive")
    db["answers"].add_group({"n": [3], "logprobs": [[-4]]})
    db["answers"].delete(where="n = 3", into=db["archive"], fields={"step": 0})
    db.search("versions", version="v1").record(1, 1.0, {"test": 0.0})
    db.search("versions", version="v2")
    db.episodes("vector").add_episode(np.zeros((2, 1)), [0], [1.0])
    db.buffer("dropped").add({"n": 7})
    db.checkpoint("defined")
    db.drop("dropped")
    db["demos"].add({"n": 3})
    db.sql("FROM demos")
    return study


def change(db, study):
    """The writes that fit in the log."""
    demos = db["demos"]
    demos.pin(demos.ids()[:1])
    demos.set_priorities(demos.ids()[:1], [3.0])
    db.checkpoint("pinned")
    demos.extend({"n": [4, 5]}, state={"cursor": 6})
    db["answers"].take().done(into=db["archive"], fields={"step": 1})
    db.checkpoint("needless"), db.drop_checkpoint("needless")

    versions = db.search("versions", version="v2")
    versions.evaluate_many([1, 1.0], lambda _: [2.0, replaydb.Result(9.0, feasible=False)])
    versions.annotate(1, {"test": 0.5})

    writer = db["vector"].vector_writer(2)
    writer.reset(np.zeros((2, 1)))
    writer.step(np.arange(2), np.array([2.0, 3.0]), np.ones((2, 1)), np.ones(2, bool), np.zeros(2, bool))
    format_0002.change(db, study)


def verify(db):
    format_0002.verify(db)
    assert db["demos"].to_dict()["n"].tolist() == [1, 4, 5] and db.state["cursor"] == 6
    assert [checkpoint.name for checkpoint in db.checkpoints()] == ["defined", "pinned"]
    archived = db.sql("SELECT list(logprobs ORDER BY n) AS p FROM archive GROUP BY _group, step ORDER BY step")
    assert archived["p"].to_pylist() == [[[-4]], [[-0.5], [-1.5, -2], []]] and len(db["answers"]) == 0
    results = db.sql("SELECT version, score, feasible, test FROM history.versions ORDER BY score").to_pylist()
    assert [tuple(row.values()) for row in results] == [
        ("v1", 1, True, 0),
        ("v2", 2, True, 0.5),
        ("v2", 9, False, None),
    ]
    assert db["versions"].stats().best == 2
    assert db.sql("SELECT reward FROM vector ORDER BY 1")["reward"].to_pylist() == [1, 2, 3]


def write_more(db):
    format_0002.write_more(db)
    db.rewind("pinned")
    assert db.sql("SELECT n, _priority FROM demos ORDER BY n").to_pydict() == {"n": [1, 2, 3], "_priority": [3, 1, 1]}
    assert db["answers"].take().batch["n"].tolist() == [0, 1, 2] and "cursor" not in db.state
    db.rewind("defined")
    assert list(db["dropped"]) == [{"n": 7}] and db["demos"].to_dict()["n"].tolist() == [0, 1, 2]
    assert db.check() == []


def copy_to(folder, name):
    return format_0002.copy_to(folder, name, ARCHIVE)


if __name__ == "__main__":
    from replaydb._kernel.commit import pace

    socket.gethostname = lambda: "host"  # the ledger names the worker's machine
    pace.TABLES_DELAY = 3600  # so that the changes are still only in the log when it is copied
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "x:xz") as frozen:
        with replaydb.open(made := Path(scratch) / "store.duckdb", in_process=True) as store:
            change(store, define(store))
            format_0002.add_files(frozen, made, "killed")
        format_0002.add_files(frozen, made, "closed")
