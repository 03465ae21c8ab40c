"""Two stores of format 0002 that hold the same: one closed, and one killed while its last commits were only in the log.

`PYTHONPATH=tests python tests/frozen/format_0002.py` wrote format_0002.tar.xz. That file is never written again.
"""

import io
import math
import socket
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import replaydb
from frozen import format_0001

ARCHIVE = Path(__file__).with_suffix(".tar.xz")
CHAT = [{"role": "user", "content": "2 + 2 ≟ 5"}]
# Enough rows to learn a fit from, which vary far more in some directions than in others.
VECTORS = (np.cos(np.outer(np.arange(1, 1501), np.arange(1, 33)) ** 1.5) / np.arange(1, 33)).astype("float32")
POINTS = {"a": (1, 9), "b": (5, 5), "c": (9, 1), "hidden": (6, 6)}


def define(db):
    """The writes that go straight to the tables. Returns the study."""
    import optuna

    format_0001.write(db)
    db.buffer("chats").extend({"messages": [CHAT] * 3, "reward": [0.0, 1.0, 2.0]})
    db.buffer("rollouts", group_by="prompt", group_size=2, capacity=8, evict="none").add({"prompt": "g1", "n": 0})
    db.buffer("fitted", embedding="v", keep_exact=False).extend({"v": VECTORS, "n": np.arange(len(VECTORS))})
    db.search("tuning", capacity=2).record({"depth": 1.0, "act": "relu"}, 0.125, {"note": "first"})
    db.search("front", goal={"loss": "min", "ms": "min"}, capacity=3)
    db.search("cells", niche="cell", keep_best=1, capacity=2).record("x", 1.0, {"cell": 0})
    db.episodes("whole").add_episode(np.zeros((3, 1)), [0, 1], [1.0, 1.0])
    return optuna.create_study(storage=replaydb.optuna.Storage(db), study_name="study")


def change(db, study):
    """The writes that fit in the log. It leaves a claim and a lease held."""
    chats = db["chats"]
    first, second, _ = chats.ids()
    chats.update([first], {"reward": [0.5]})
    chats.delete([second])

    rollouts = db["rollouts"]
    rollouts.extend({"prompt": ["g1", "g2", "g2", "g3", "g3"], "n": [1, 2, 3, 4, 5]})
    rollouts.take().done(state={"trained": 1})
    rollouts.take()

    tuning = db["tuning"]
    for draw in (0.25, 0.75):
        tuning.record("noisy", draw, repeat=True)
    tuning.evaluate({"depth": 7.0, "act": "gelu"}, lambda _: 0.875, {"note": "child"}, parents=["noisy"])
    tuning.record("exploit", 9.0)
    tuning.invalidate(["exploit"])
    tuning.record("looked up", 0.0625, lookup_only=True)
    tuning.evaluate("looked up", len)
    tuning.enqueue(["later", "never"]), tuning.enqueue(["urgent"], priority=5), tuning.cancel(["never"])
    tuning.claim("under way")

    for name, (loss, ms) in POINTS.items():
        db["front"].record(name, {"loss": loss, "ms": ms})
    db["cells"].record_many(["y", "z"], [3.0, 2.0], {"cell": [1, 1]})

    db["whole"].add_episode(np.ones((4, 1)), [0, 1, 2], [1.0, 2.0, 3.0], terminated=False)
    db["whole"].delete(db["whole"].ids()[:1])

    study.set_user_attr("owner", {"team": "vision"})
    study.enqueue_trial({"lr": 0.5, "norm": None})
    trial = study.ask()
    trial.suggest_float("lr", 0, 1), trial.suggest_categorical("norm", [None, "batch"])
    trial.report(0.75, step=3)
    study.tell(trial, math.inf)
    db.flush()


def verify(db):
    format_0001.verify(db)
    assert list(db["chats"]) == [{"messages": CHAT, "reward": 0.5}, {"messages": CHAT, "reward": 2.0}]
    assert db["rollouts"].to_dict()["n"].tolist() == [2, 3, 4, 5] and db.state["trained"] == 1

    found = db["fitted"].nearest(VECTORS[1400], 1)
    assert db["fitted"].stats().fits == 1 and found["n"].tolist() == [1400]
    assert np.linalg.norm(found["v"][0] - VECTORS[1400]) < 0.1 * np.linalg.norm(VECTORS[1400])

    tuning = db["tuning"]
    child = tuning.history("params.depth > 5")["action"][0]
    assert repr(child) == "{'depth': 7.0, 'act': 'gelu'}" and tuning.lineage(child)["score"].tolist() == [0.875, 0.5]
    assert tuning.lookup({"depth": 1.0, "act": "relu"}).fields == {"note": "first"}
    assert tuning.lookup("exploit") is None and (tuning.stats().best, tuning.stats().queued) == (0.875, 2)
    assert db.sql("SELECT score FROM meta.attempts WHERE status = 'withdrawn'")["score"].to_pylist() == [9]
    others = db.sql("SELECT score, repeats, lookup_only FROM history.tuning WHERE score IN (0.0625, 0.5) ORDER BY 1")
    assert others.to_pydict() == {"score": [0.0625, 0.5], "repeats": [1, 2], "lookup_only": [False, False]}
    assert sorted(db["front"].pareto()["action"]) == ["a", "b", "c"]
    assert sorted(db["cells"].elites()["action"]) == ["x", "y"]

    episodes = db.sql("SELECT status, return FROM meta.episodes WHERE collection = 'whole'").to_pylist()
    assert episodes == [{"status": "truncated", "return": 6}] and len(db["whole"]) == 3

    trials = db.sql("SELECT number, state, value, lr, norm FROM study").to_pylist()
    assert trials == [{"number": 0, "state": "COMPLETE", "value": math.inf, "lr": 0.5, "norm": None}]
    assert db.sql("SELECT step, value FROM meta.intermediate_values").to_pylist() == [{"step": 3, "value": 0.75}]


def write_more(db):
    format_0001.write_more(db)
    with db["rollouts"].take(timeout=30) as lease:
        assert lease.batch["n"].tolist() == [2, 3]
        lease.done()
    tuning = db["tuning"]
    assert tuning.evaluate("under way", len, timeout=30) == 9
    assert tuning.evaluate("noisy", lambda _: 2.0, repeats=3) == 1
    with tuning.take() as job:
        assert job.action == "urgent"
    db["fitted"].add({"v": -VECTORS[0], "n": -1})
    assert db["fitted"].nearest(-VECTORS[0], 1)["n"] == [-1] and db.check() == []


def copy_to(folder, name, source=ARCHIVE):
    """`name` is "closed" or "killed"."""
    with tarfile.open(source) as archive:
        for member in archive:
            if member.name.startswith(name):
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder / f"{name}.duckdb"


def add_files(archive, path, name):
    for file in sorted(path.parent.glob(f"{path.name}*")):
        member = tarfile.TarInfo(file.name.replace(path.stem, name))
        member.size = len(data := file.read_bytes())
        archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    from replaydb._kernel.commit import committer

    socket.gethostname = lambda: "host"  # the ledger names the worker's machine
    committer.TABLES_DELAY = 3600  # so that the changes are still only in the log when it is copied
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "x:xz") as frozen:
        with replaydb.open(made := Path(scratch) / "store.duckdb", in_process=True) as store:
            change(store, define(store))
            add_files(frozen, made, "killed")
        add_files(frozen, made, "closed")
