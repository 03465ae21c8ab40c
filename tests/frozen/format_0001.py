"""A store of format 0001 with every feature in it: how it was written, and what it must always read as.

`python tests/frozen/format_0001.py` wrote format_0001.duckdb.xz. That file is never written again.
"""

import lzma
import math
import socket
import tempfile
from pathlib import Path

import numpy as np

import replaydb
from replaydb.stages import StagedMemory
from replaydb.tracker import EpisodeTracker

STORE = Path(__file__).with_suffix(".duckdb.xz")
DTYPES = ["bool", "float16", "float32", "float64"] + [f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)]
VECTORS = np.cos(np.outer(np.arange(1, 41), np.arange(1, 33)) ** 1.5).astype("float32")
FRAMES = [np.full((40, 40), n, "uint8") for n in range(8)]
TYPED = {
    **{dtype: np.array([1, 0], dtype) for dtype in DTYPES},
    "Float16": np.float16(0.1),
    "large": np.arange(3000, dtype="float32"),
    "image": np.full((100, 100), 3, "uint8"),
    "text": "00é12",
    "raw": b"\0\xff",
    "big": 2**53 + 1,
}


def write(db):
    typed = db.buffer("typed")
    typed.add(TYPED | {"nested": {"n": 1}})
    typed.add({"nested": {"n": 2.5}})
    fields = {"tokens": ("int32", (None, 2)), "screen": replaydb.Field("uint8", (40, 40), compress=True)}
    db.buffer("Typed", fields=fields).add({"tokens": [[1, 2], [3, 4]], "screen": FRAMES[5]})

    steps = db.buffer("steps", budget="1MB", capacity=4, score="x", keep_best=1, alpha=1, min_size=2)
    ids = steps.extend({"x": [9.0, 1, 2, 3, 4]})
    steps.set_priorities(ids[2:], [0, 3, 0])
    steps.get(ids[2:3])
    steps.stage({"x": [7.0]}, pool="reinforce")

    search = db.search("search", goal="min", reference=2, capacity=2, keep_best=1, window=3)
    search.evaluate([1, 11], lambda action: replaydb.Result(4, {"use": [0.5, 0.25]}), on_policy=True)
    search.record_many([{"a": 1.5}, "late", "nan"], [8, 16, math.nan])
    search.record("test only", 1, lookup_only=True)
    search.claim("flaky").fail("why", retry=True)
    search.enqueue(["queued"])

    for name, options in {"exact": {}, "coded": {"keep_exact": False, "quantize_prod": True}}.items():
        memory = db.buffer(name, embedding="v", score="n", capacity=10, budget="100kB", evict="fifo", **options)
        memory.extend({"v": VECTORS, "n": np.arange(40)})

    writer = db.episodes("pong", frame_stack=2).writer("env-0")
    for end in ("terminated", "truncated", None):
        writer.reset(np.stack(FRAMES[:2]))
        for n in range(3):
            ends = (n == 2 and end == "terminated", n == 2 and end == "truncated")
            writer.step(n, 0.5, np.stack(FRAMES[n + 1 : n + 3]), *ends, fields={"logp": -1.0})

    tracker = EpisodeTracker(db)
    tracker.observe("s", "arm", "a"), tracker.observe("s", "arm", "b")
    StagedMemory(db, "pools").stage(np.ones((2, 3)), np.zeros((2, 1)))

    db.state["optimizer"] = {"moments": np.arange(3.0), "step": np.int32(2), "big": 2**70, "pair": (1, None)}
    db.state["rng"] = np.random.Generator(np.random.PCG64(5))


def verify(db):
    assert db.check() == []
    first, second = db["typed"]
    assert first.pop("nested") == {"n": 1} and second == {"nested": {"n": 2.5}} and list(first) == list(TYPED)
    for name, value in TYPED.items():
        assert np.array_equal(first[name], value) and np.asarray(first[name]).dtype == np.asarray(value).dtype, name
    (row,) = db["Typed"]
    assert row["tokens"].tolist() == [[1, 2], [3, 4]] and (row["screen"] == 5).all()
    assert db.sql("SELECT tokens FROM Typed_2")["tokens"].to_pylist() == [[1, 2, 3, 4]]

    stats = db["steps"].stats()
    assert (stats.rows, stats.bytes, stats.budget, stats.evicted, stats.staged) == (4, 200, 10**6, 1, 1)
    priorities = db.sql("SELECT x, _priority FROM steps ORDER BY _seq").to_pydict()
    assert priorities == {"x": [9, 2, 3, 4], "_priority": [1, 0, 3, 0]}

    search = db["search"]
    assert [search.lookup(action).score for action in ((1, 11), {"a": 1.5}, "test only")] == [4, 8, 1]
    assert search.lookup("nan").status == "failed" and search.lookup("flaky") is None and search.stats().queued == 1
    assert db.sql("SELECT action_str, rank, use FROM search ORDER BY score").to_pydict() == {
        "action_str": ["[1,11]", '"late"'],
        "rank": [0.5, 0.125],
        "use": [[0.5, 0.25], None],
    }
    assert search.history("params.a > 1")["score"].tolist() == [8] and len(search.history()) == 5
    assert db.sql("SELECT use FROM history.search WHERE score = 4")["use"].to_pylist() == [[0.5, 0.25]]
    assert db.sql("SELECT (value ->> 'step')::INT AS n FROM meta.state WHERE key = 'optimizer'")["n"].to_pylist() == [2]
    assert search.recent(9)["action"].tolist() == [[1, 11]]
    errors = db.sql("SELECT error FROM meta.attempts WHERE collection = 'search' AND NOT final")
    assert errors["error"].to_pylist() == ["why"]

    for name in ("exact", "coded"):
        old, new = db[name].nearest(VECTORS[[3, 35]], 1)
        assert (old["n"][0], old.compressed[0], new["n"][0], new.compressed[0]) == (3, True, 35, False)
        assert np.linalg.norm(old["v"][0] - VECTORS[3]) < 0.35 * np.linalg.norm(VECTORS[3])

    episodes = db.sql("SELECT status, return FROM meta.episodes WHERE collection = 'pong' ORDER BY episode").to_pydict()
    assert episodes == {"status": ["terminated", "truncated", "interrupted"], "return": [1.5] * 3}
    steps = db["pong"].get(db["pong"].ids())
    assert steps["obs"][:, :, 0, 0].tolist() == [[0, 1], [1, 2], [2, 3]] * 3 and (steps["logp"] == -1).all()

    assert EpisodeTracker(db).episodes()["status"].to_pylist() == ["ended", "interrupted"]

    optimizer = db.state["optimizer"]
    assert optimizer.pop("moments").tolist() == [0, 1, 2] and optimizer == {"step": 2, "big": 2**70, "pair": (1, None)}
    assert db.state["rng"].bit_generator.random_raw() == np.random.PCG64(5).random_raw()


def write_more(db):
    steps = db["steps"]
    handles = db.sql("SELECT collection FROM meta.collections WHERE kind != 'study'")["collection"].to_pylist()
    newest = max(db[name].ids().max(initial=0) for name in handles)
    assert steps.refresh() == 1 and steps.to_dict()["x"].tolist() == [9, 2, 4, 7]  # by recency and keep_best
    assert steps.add({"x": 5.0, "new": "field"}) > newest
    assert db["search"].work(len) == 1 and db["search"].evaluate("nan", len) != 3
    db["coded"].add({"v": -VECTORS[0], "n": 99})
    assert db["coded"].nearest(-VECTORS[0], 1)["n"] == [99]
    (pools := StagedMemory(db, "pools")).refresh()
    assert len(pools) == 2
    writer = db["pong"].writer()
    writer.reset(np.stack(FRAMES[:2]))
    writer.step(0, 1.0, np.stack(FRAMES[1:3]), True)
    assert len(db["pong"]) == 10 and db.check() == []


def copy_to(folder):
    path = folder / "format_0001.duckdb"
    path.write_bytes(lzma.decompress(STORE.read_bytes()))
    return path


if __name__ == "__main__":
    socket.gethostname = lambda: "host"  # the ledger names the worker's machine
    with tempfile.TemporaryDirectory() as scratch, STORE.open("xb") as frozen:
        with replaydb.open(made := Path(scratch) / "store.duckdb", in_process=True) as store:
            write(store)
        frozen.write(lzma.compress(made.read_bytes()))
