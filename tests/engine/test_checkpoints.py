"""Checkpoints as users meet them. test_store_model.py tries them against everything else at random."""

import json
from datetime import UTC, datetime

import numpy as np
import pytest

import replaydb
from served import Served
from support import ROOT, freeze, kill, owner_pid, run_cli, run_python


def values(collection):
    return collection.to_dict()["x"].tolist()


def names(db):
    return [checkpoint.name for checkpoint in db.checkpoints()]


def test_what_goes_is_kept_outside_the_budget_and_given_back(db):
    rows = db.buffer("rows", budget=100_000)
    rows.extend({"x": np.zeros((90, 1000), np.uint8)})
    db.checkpoint("first")
    db.checkpoint("second")
    size = rows.stats().bytes
    assert [(each.name, each.bytes) for each in db.checkpoints()] == [("first", 0), ("second", 0)]
    assert abs((datetime.now(UTC) - db.checkpoints()[0].time).total_seconds()) < 60
    for _ in range(5):
        rows.extend({"x": np.ones((90, 1000), np.uint8)})
    assert db.sql("SELECT min(x[1]) AS x FROM rows")["x"].to_pylist() == [1] and rows.stats().bytes <= 100_000
    assert [each.bytes for each in db.checkpoints()] == [0, 0]
    assert db.stats()[0].checkpoint_bytes == rows.stats().checkpoint_bytes == size
    db.drop_checkpoint("second")
    assert db.checkpoints()[0].bytes == size
    db.checkpoint("third", keep=1)
    assert names(db) == ["third"] and db.stats()[0].checkpoint_bytes == 0


def test_the_file_stays_bounded_while_old_checkpoints_go(db, path):
    rows, rng = db.buffer("rows", budget="4MB"), np.random.default_rng(0)
    for turn in range(40):
        rows.extend({"x": rng.random((1000, 500))[:900]})
        db.checkpoint(str(turn), keep=2)
    db.sql("SELECT 1")
    assert db.stats()[0].checkpoint_bytes <= 4_000_000 and path.stat().st_size < 80_000_000  # of 144 MB written


def test_mistakes_are_named_and_change_nothing(db):
    db.buffer("rows").add({"x": 1})
    db.search("paid")
    with pytest.raises(replaydb.NotFound, match="It has none"):
        db.rewind("a")
    db.checkpoint("a")
    db.buffer("rows").add({"x": 2})
    db.buffer("later")
    db.checkpoint("b")
    for call in (db.rewind, db.drop_checkpoint, lambda name: db.backup("never.duckdb", at=name)):
        with pytest.raises(replaydb.NotFound, match=r"no checkpoint named 'c'\. It has 'a', 'b'"):
            call("c")
    for call, error, text in [
        (lambda: db.checkpoint("a", keep=1), replaydb.InvalidInput, "already"),
        (lambda: db.checkpoint(1000), replaydb.InvalidType, "name"),
        (lambda: db.checkpoint("c", keep=0), replaydb.InvalidInput, "keep"),
        (lambda: db.rewind("a", names="rows"), replaydb.InvalidType, "list"),
        (lambda: db.rewind("a", names=[]), replaydb.InvalidInput, "empty"),
        (lambda: db.rewind("a", names=["rows", "later"]), replaydb.NotFound, "nothing named 'later'"),
        (lambda: db.rewind("a", names=["paid"]), replaydb.InvalidInput, "paid for"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert names(db) == ["a", "b"] and values(db["rows"]) == [1, 2]


def test_a_search_is_not_dropped_to_give_a_buffer_its_name_back(db):
    db.buffer("it's").add({"x": 1})
    db.checkpoint("a'; --")
    db.drop("it's")
    db.search("it's").evaluate(1, float)
    with pytest.raises(replaydb.InvalidInput, match="is now a search"):
        db.rewind("a'; --")
    db.drop("it's")
    db.search("IT'S")
    db.rewind("a'; --")
    assert values(db["it's"]) == [1] and db["it's"].sql_name.lower() != db["IT'S"].sql_name.lower()


def test_a_store_holds_only_so_many(path, monkeypatch):
    monkeypatch.setattr("replaydb._kernel.checkpoints.MOST_CHECKPOINTS", 2)
    with replaydb.open(path, in_process=True) as db:
        db.checkpoint("a")
        db.checkpoint("b")
        with pytest.raises(replaydb.InvalidInput, match="at most 2 checkpoints"):
            db.checkpoint("c")
        db.checkpoint("c", keep=2)
        assert names(db) == ["b", "c"]


def test_other_clients_see_the_rewind_and_lose_their_leases(db, path):
    queue = db.buffer("queue", evict="none")
    queue.extend({"x": np.arange(300)})
    with replaydb.open(path) as other, replaydb.open(path, readonly=True) as reader:
        early = other["queue"].take(2)
        db.checkpoint("a")
        early.done()
        late = other["queue"].take(2)
        other["queue"].extend({"x": np.arange(300, 600), "y": np.ones(300)})
        assert other["queue"].sample(500)["x"].max() >= 300
        with pytest.raises(replaydb.AccessDenied):
            reader.rewind("a")
        db.rewind("a")
        assert other["queue"].sample(500)["x"].max() < 300 and names(reader) == ["a"]
        with pytest.raises(replaydb.ClaimLost):
            late.done()
        assert other["queue"].take(4).batch["x"].tolist() == [0, 1, 2, 3]
        other["queue"].add({"x": 600, "y": 2.0})
        other.flush()
    assert values(queue) == [*range(300), 600]


def test_a_checkpoint_that_is_only_in_the_log_survives_a_kill(db, path):
    rows = db.buffer("rows", capacity=3)
    rows.extend({"x": [1, 2, 3]}, state={"cursor": 3})
    db.checkpoint("a")
    rows.extend({"x": [4, 5]}, state={"cursor": 5})
    freeze(owner := owner_pid(path))
    kill(owner)
    assert (values(rows), db.state["cursor"]) == ([3, 4, 5], 5)
    db.compact()
    db.rewind("a")
    assert (values(rows), db.state["cursor"]) == ([1, 2, 3], 3)


def test_a_merge_takes_nothing_that_is_only_kept(db, path, tmp_path):
    db.episodes("walks", capacity=3).add_episode(np.arange(4.0), [0, 1, 2], [1.0, 1.0, 1.0], terminated=True)
    db.checkpoint("a")
    db["walks"].add_episode(np.arange(3.0), [3, 4], [1.0, 1.0], terminated=True)
    db.backup(tmp_path / "copy.duckdb")
    replaydb.merge(tmp_path / "merged.duckdb", [tmp_path / "copy.duckdb"])
    with replaydb.open(tmp_path / "merged.duckdb") as merged:
        assert merged.sql("SELECT action FROM walks ORDER BY _seq")["action"].to_pylist() == [2, 3, 4]
        assert names(merged) == merged.check() == []


def test_they_work_over_tcp(tmp_path):
    with Served(tmp_path) as server, server.open() as db:
        db.buffer("rows").add({"x": 1})
        db.checkpoint("a")
        db["rows"].add({"x": 2})
        db.rewind("a")
        assert values(db["rows"]) == [1]


def test_state_commits_with_each_write_and_not_with_a_refused_one(db):
    rows, walks = db.buffer("rows", fields={"x": "int64"}), db.episodes("walks")
    writes = [
        lambda state: rows.extend({"x": [1, 2]}, state=state),
        lambda state: rows.stage({"x": [3]}, state=state),
        lambda state: rows.refresh(state=state),
        lambda state: rows.update(rows.ids()[:1], {"x": [4]}, state=state),
        lambda state: rows.delete(where="x = 2", state=state),
        lambda state: rows.delete(where="x = 99", state=state),
        lambda state: walks.add_episode(np.zeros(2), [0], [1.0], terminated=True, state=state),
        lambda state: db.search("search").enqueue([1, 2], state=state),
    ]
    for number, write in enumerate(writes):
        with pytest.raises(replaydb.InvalidType, match="State holds"):
            write({"step": object()})
        write({"step": number})
        assert db.state["step"] == number
    with pytest.raises(replaydb.InvalidInput):
        rows.extend({"y": [1]}, state={"step": -1})
    assert (values(rows), len(walks), db.state["step"]) == ([4, 3], 1, len(writes) - 1)


def test_the_commands(path, tmp_path):
    with replaydb.open(path) as db:
        db.buffer("rows").add({"x": 1})
        db.flush()
        assert run_cli("checkpoint", path, "a").returncode == 0
        db["rows"].clear()
        db.checkpoint("b")
        assert "checkpoint" in run_cli("info", path).stdout
        assert [each["name"] for each in json.loads(run_cli("checkpoints", path, "--json").stdout)] == ["a", "b"]
        assert "drop 1 later checkpoint" in " ".join(run_cli("rewind", path, "a").stderr.split())
        assert len(db["rows"]) == 0 and run_cli("rewind", path, "a", "--yes").returncode == 0
        assert values(db["rows"]) == [1]
        assert run_cli("drop-checkpoint", path, "a", "--yes").returncode == 0 and names(db) == []


def test_state_takes_tensors_and_state_dicts(db):
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    odd = [torch.tensor(True), torch.empty(0, 3), torch.arange(6).reshape(2, 3).T, torch.tensor([1j]).conj()]
    db.state.update(model=model.state_dict(), odd=(odd, model[0].weight))
    torch.testing.assert_close(db.state["model"], model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(db.state["odd"], (odd, model[0].weight.detach()), rtol=0, atol=0)
    assert db.state["model"]._metadata == model.state_dict()._metadata
    with pytest.raises(replaydb.InvalidType, match="to_dense"):
        db.state["sparse"] = torch.eye(2).to_sparse()


KILLED_TRAINING = """
    import multiprocessing, os, random, time
    sys.path[:0] = sys.argv[2:]
    import torch, staged_resume
    from support import kill, owner_pid

    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # which imports much, once for all the forks
    path, rng = sys.argv[1] + "/killed.duckdb", random.Random(0)

    def train(pipe):
        os.dup2(pipe, 1)
        staged_resume.train(path)

    for _ in range(10):
        reading, writing = os.pipe()
        (run := multiprocessing.get_context("fork").Process(target=train, args=[writing])).start()
        os.close(writing)
        with open(reading) as lines:
            assert all(lines.readline() for _ in range(rng.randint(1, 3))), "it ended before it was killed"
            time.sleep(rng.uniform(0, 0.02))
            kill(run.pid, *[owner_pid(path)] * (rng.random() < 0.5))
    print("weights", staged_resume.train(path))
    print("weights", staged_resume.train(sys.argv[1] + "/unbroken.duckdb"))
"""


def test_a_training_that_is_killed_ten_times_ends_with_the_same_weights(tmp_path):
    pytest.importorskip("torch")
    printed = run_python(KILLED_TRAINING, tmp_path, ROOT / "scripts" / "examples", ROOT / "tests", timeout=280)
    killed, unbroken = (line for line in printed.splitlines() if line.startswith("weights"))
    assert killed == unbroken
