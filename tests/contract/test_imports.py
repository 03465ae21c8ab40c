"""What an import promises on every kind of connection."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from episode_data import assert_same, ends_of, steps_of


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.also_on("in_process", "tcp", "ray")
def test_of_imports_at_the_same_moment_one_goes_in(db, tmp_path, again):
    (path := tmp_path / "rows.csv").write_text("x\n1\n2\n3\n4\n")
    all_have_read = threading.Barrier(3, timeout=60)

    def load(_):
        met = []

        def meet(done, total):
            if done == total and not met:
                met.append(all_have_read.wait())

        return db.import_file(path, "b", again=again, progress=meet).already

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(load, range(3))) == (0 if again else 2)
    assert db.sql("SELECT sum(x) AS total FROM b")["total"][0].as_py() == (30 if again else 10)


@pytest.mark.also_on("ray")
def test_a_search_is_exported_and_imported_whole(db, tmp_path):
    search = db.search("s", goal="min", capacity=4)
    for n in range(8):
        search.evaluate(n, lambda action: float(action), repeats=1 + n % 3, parents=range(n)[-1:])
    path = tmp_path / "s.parquet"
    assert db.export("s", path) == 8
    db.import_file(path, "copy")
    for column in "action_str", "score", "repeats":
        assert db["copy"].history()[column].tolist() == search.history()[column].tolist()
    assert db["copy"].lineage(7)["action"].tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
    assert db.import_file(path, "copy").already
    db.drop("copy")
    db.search("copy", goal="min")
    assert db.import_file(path, "copy").kept == 8


@pytest.mark.also_on("tcp", "ray")
def test_an_episode_set_is_imported_as_one(db, tmp_path, monkeypatch):
    monkeypatch.setattr("replaydb._store.transfer.import_episodes.PART_ROWS", 7)  # so that episodes span parts
    episodes = db.episodes("e", frame_stack=2)
    for n in range(30):
        episodes.add_episode(100 * n + np.arange(5)[:, None] + [0, 1], range(4), np.ones(4), terminated=n % 2 == 0)
    db.export("e", path := tmp_path / "steps.parquet")
    assert db.import_file(path, "copy", episodes=True, capacity=300).kept == 120  # on shards, no one could hold them
    assert_same(steps_of(episodes), steps_of(db["copy"]))
    assert ends_of(db, "copy") == ends_of(db, "e")
    assert (np.diff(db["copy"].sequences(20, 4)["obs"], axis=1) == 1).all()
