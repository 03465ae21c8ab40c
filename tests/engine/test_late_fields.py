"""A field that came after the others is charged only to the rows that have it, wherever those rows go."""

import numpy as np

import replaydb

LATE = {"reward": 0.5, "matrix": np.ones((30, 30), "float32"), "image": np.ones((84, 84, 3), "uint8")}


def test_a_merge_recounts_fields_that_came_late_in_only_some_stores(tmp_path):
    orders = {"late": [{"x": 0}, {"x": 1} | LATE], "early": [{"x": 2} | LATE, {"x": 3}]}
    for name, rows in orders.items():
        with replaydb.open(tmp_path / name, in_process=True) as db:
            for row in rows:
                db.buffer("b").add(row)
            db.buffer("b", budget=db["b"].stats().bytes)
    for names in (["late", "early"], ["early", "late"]):
        replaydb.merge(merged := tmp_path / "-".join(names), [tmp_path / name for name in names])
        with replaydb.open(merged, in_process=True) as db:
            stats, batch = db["b"].stats(), db["b"].get(db["b"].ids())
            assert db.check() == [] and stats.rows == 4 and stats.bytes <= stats.budget
            assert sorted(batch.filled("image", 0).sum(axis=(1, 2, 3))) == [0, 0, 84 * 84 * 3, 84 * 84 * 3]
            assert np.nansum(batch["matrix"]) == 1800


def test_a_late_field_is_imported_exported_and_restored(tmp_path):
    with replaydb.open(tmp_path / "store", in_process=True) as db:
        db.buffer("source").add({"x": 0} | LATE)
        db.export("source", tmp_path / "rows.parquet")
        buffer = db.buffer("b", budget="50kB")
        buffer.extend({"x": np.arange(500)})
        db.import_file(tmp_path / "rows.parquet", "b")
        db.backup(tmp_path / "backup")
        buffer.clear()
        db.restore(tmp_path / "backup")
        assert db.export("b", tmp_path / "again.parquet") == 501 and db.check() == []
        assert np.array_equal(list(buffer)[-1]["matrix"], LATE["matrix"])
