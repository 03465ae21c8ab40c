"""Merging keeps a search's history: its fields, draws, withdrawals, parents, front and niches."""

import math

import numpy as np
import pytest

import replaydb

SETTINGS = {"goal": {"loss": "min", "ms": "min"}, "niche": "cell", "keep_best": 1, "capacity": 6}


def draw(search, action, *points, **options):
    for loss, ms in points:
        search.record(action, {"loss": loss, "ms": ms}, repeat=True, **options)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """`b` starts as a copy of `a`, and `c` has nothing in common with them."""
    a, b, c, out, again = (
        tmp_path_factory.mktemp("history") / f"{name}.duckdb" for name in ("a", "b", "c", "out", "again")
    )
    with replaydb.open(a, in_process=True) as db:
        search = db.search("s", **SETTINGS)
        draw(search, "noisy", (1, 10), (3, 30))
        draw(search, "corrected", (50, 50), (60, 60))
        search.record("wrong", {"loss": 0, "ms": 0})
        search.record({"x": 1.0, "a": 1}, {"loss": 9, "ms": 99}, {"cell": 1, "n": 1}, parents=["wrong"])
        search.clear()
        db.backup(b)
        draw(search, "noisy", (5, 50))
    with replaydb.open(b, in_process=True) as db:
        search = db["s"]
        draw(search, "noisy", (7, 70))
        search.record("corrected", {"loss": 20, "ms": 20})
        draw(search, "corrected", (40, 40))
        search.invalidate(["wrong"], requeue=True)
        search.enqueue([{"q": 1.0}], priority=3)
    with replaydb.open(c, in_process=True) as db:
        search = db.search("s", **SETTINGS)
        draw(search, "noisy", (9, 90))
        search.record(
            {"x": 2.5, "y": "text"}, {"loss": 8, "ms": 1}, {"n": 0.5, "cell": 1}, parents=[{"x": 1.0, "a": 1}]
        )
        search.record("failed", math.nan, {"why": "diverged"})
    replaydb.merge(out, [a, b, c])
    replaydb.merge(again, [out, a])  # nothing counts twice
    with replaydb.open(again, in_process=True) as db:
        yield db["s"]
        assert db.check() == []


def test_each_draw_counts_once_unless_it_was_corrected(search):
    rows = {row["action"]: row for row in search.history("repeats > 1").rows()}
    assert {name: (row["repeats"], row["loss"], row["ms"]) for name, row in rows.items()} == {
        "noisy": (5, 5, 50), "corrected": (2, 30, 30),
    }  # fmt: skip
    assert rows["noisy"]["spread"] == pytest.approx(np.std([1, 3, 5, 7, 9], ddof=1))
    assert search.evaluate("noisy", lambda action: 1 / 0, repeats=5) == {"loss": 5, "ms": 50}


def test_a_withdrawal_holds_in_every_copy_and_the_queue_keeps_its_order(search):
    assert search.lookup("wrong") is None and search.stats().best == 5
    with search.take() as first, search.take() as second:
        assert (repr(first.action), second.action) == ("{'q': 1.0}", "wrong")


def test_fields_parameters_and_lineage_span_the_stores(search):
    assert search.history("params.x > 0.5")["n"].tolist() == [1, 0.5] and len(search.history("params.y = 'text'")) == 1
    assert search.lookup("failed").fields["why"] == "diverged"
    assert repr(search.lineage({"x": 2.5, "y": "text"})["action"].tolist()[1:]) == "[{'x': 1.0, 'a': 1}, 'wrong']"
    assert search.pareto()["loss"].tolist() == [5, 8] and search.elites()["loss"].tolist() == [8]


def test_versions_constraints_annotations_and_pins_survive_every_kind_of_copy(tmp_path):
    a, b, c, out, again = (tmp_path / f"{name}.duckdb" for name in ("a", "b", "c", "out", "again"))
    with replaydb.open(a, in_process=True) as db:
        db.search("s", capacity=9).record_many(["x", "y"], [9, 8], {"n": [1, 2]})
        db.search("s", version="2").record("x", 1)
        db.backup(b)
        db["s"].annotate("x", {"acc": 0.5}), db["s"].pin(["x"])
        db.buffer("b").pin(db["b"].extend({"n": [1, 2]})[1:])
    with replaydb.open(b, in_process=True) as db:
        db["s"].record("y", replaydb.Result(7, feasible=False)), db["s"].enqueue(["z"])
    with replaydb.open(c, in_process=True) as db:
        db.search("s", version="3").record("x", 3), db.buffer("b").add({"n": 0})
    replaydb.merge(out, [c, a, b])
    expected = [
        ("x", 9, None, True),
        ("y", 8, None, True),
        ("x", 1, "2", True),
        ("y", 7, "2", False),
        ("x", 3, "3", True),
    ]

    def compare(db, name):
        rows = db[name].history().rows()
        assert [(row["action"], row["score"], row.get("version"), row["feasible"]) for row in rows] == expected
        assert db[name].version == "3" and db.search(name, version="2").top_k(9)["acc"].tolist() == [0.5]

    with replaydb.open(out, in_process=True) as db:
        compare(db, "s")
        assert db.sql(
            "SELECT s.version, b.n FROM s SEMI JOIN meta.pins USING (_id), b SEMI JOIN meta.pins p ON p._id = b._id"
        ).to_pylist() == [{"version": "2", "n": 2}]
        for suffix in ("csv", "parquet"):
            db.export("s", tmp_path / f"s.{suffix}")
            db.import_file(tmp_path / f"s.{suffix}", suffix, goal="max")
            compare(db, suffix)
        db.backup(again)
        newer = db.search("s", version="4")
        db.restore(again, names=["s"])
        compare(db, "s")
        newer.record("x", 4)
        assert (db["s"].version, db["s"].stats().pinned, db.search("s", version="2").take().action) == ("4", 1, "z")
        assert db.check() == []


def test_stores_that_disagree_about_feasibility_conflict(tmp_path):
    for name, feasible in (("a", True), ("b", False)):
        with replaydb.open(tmp_path / f"{name}.duckdb", in_process=True) as db:
            db.search("s").record("x", replaydb.Result(1, feasible=feasible))
    with pytest.raises(replaydb.InvalidInput, match="infeasible"):
        replaydb.merge(tmp_path / "out.duckdb", [tmp_path / "a.duckdb", tmp_path / "b.duckdb"])


@pytest.mark.parametrize("settings", [{}, {"history": "full"}, {"history": "brief"}, {"embedding": "v"}], ids=str)
def test_annotations_of_two_copies_add_up_and_the_later_settles_a_clash(tmp_path, settings):
    a, b, c, out, again = (tmp_path / f"{name}.duckdb" for name in ("a", "b", "c", "out", "again"))
    weights, east, north = np.arange(100.0), [1.0, 0.0], [0.0, 1.0]
    with replaydb.open(a, in_process=True) as db:
        db.search("s", **settings).record("x", 1, {"v": east}), db["s"].record("bare", 0)
        db.backup(b), db.backup(c)
    with replaydb.open(b, in_process=True) as db:
        db["s"].annotate("x", {"acc": 0.5, "who": "b", "weights": weights}), db["s"].pin(["x"])
    with replaydb.open(a, in_process=True) as db:
        db["s"].annotate("x", {"loss": 2.0, "who": "a", "v": north}), db["s"].annotate("bare", {"who": "a"})
    with replaydb.open(c, in_process=True) as db:
        db["s"].annotate("x", {"seen": 1.0})

    def compare(db):
        assert db.sql("SELECT acc, loss, who, v FROM history.s ORDER BY score").to_pylist() == [
            {"acc": None, "loss": None, "who": "a", "v": None},
            {"acc": 0.5, "loss": 2.0, "who": "a", "v": east if "seen" in db["s"].fields else north},
        ]
        best = db["s"].top_k(1)
        assert (best["acc"][0], best["loss"][0], best["who"][0]) == (0.5, 2.0, "a")
        assert (best["weights"][0] == weights).all() and db["s"].stats().pinned == 1 and db.check() == []

    replaydb.merge(out, [a, b])
    replaydb.merge(again, [out, c])
    for merged in (out, again):
        with replaydb.open(merged, in_process=True) as db:
            compare(db)
    with replaydb.open(a, in_process=True) as db:
        db.import_file(b, "s")
        compare(db)
        if "embedding" in settings:
            assert db["s"].nearest(north, 1).similarities[0] > 0.99
        db["s"].clear()
        assert (db["s"].lookup("x").fields or {}).get("acc") == (None if settings.get("history") == "brief" else 0.5)
