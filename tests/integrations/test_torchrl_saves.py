"""A saved buffer holds its rows, however it was saved."""

import copy
import pickle
import shutil
from multiprocessing.reduction import ForkingPickler

import pytest

pytest.importorskip("torchrl")

import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import replaydb
from replaydb.torchrl import ReplayBuffer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OPTIONS = {"prioritized": True, "slice_len": 3, "batch_size": 300, "eps": 0}


def fill(buffer, start, stop):
    """Two trajectories take turns, two steps at a time."""
    for first in range(start, stop, 2):
        x = torch.tensor([0, 1, 100, 101]) + first
        entries = {"x": x, "episode": x // 100, "td_error": 1.0 + x % 3, "note": NonTensorStack("a", None, 3, ("b",))}
        buffer.extend(TensorDict(entries | {"in": {"half": x.bfloat16(), "text": NonTensorStack(*"abcd")}}, [4]))


def seen(buffer):
    torch.manual_seed(0)
    rows, sample = buffer[:], buffer.sample()
    held = [rows["x"].tolist(), rows["note"], rows["in", "half"].tolist(), rows["in", "text"], buffer.write_count]
    return held, sample["x"].tolist(), sample["priority_weight"].tolist()


def by_folder(buffer, folder):
    buffer.dumps(folder / "saved")
    return lambda into: into.loads(folder / "saved")


def by_state(buffer, folder):
    torch.save(buffer.state_dict(), folder / "saved.pt")
    return lambda into: into.load_state_dict(torch.load(folder / "saved.pt"))


@pytest.mark.parametrize("save", [by_folder, by_state])
def test_loading_gives_the_rows_priorities_and_slices_of_that_moment(db, tmp_path, monkeypatch, save):
    monkeypatch.setattr("replaydb.torchrl._saves._PART_BYTES", 700)
    fill(buffer := ReplayBuffer(db, capacity=18, alpha=1.0, **OPTIONS), 0, 12)
    expected, load = seen(buffer), save(buffer, tmp_path)
    fill(buffer, 12, 16)
    with ReplayBuffer(tmp_path / "other.duckdb", **OPTIONS) as other:
        for into in (buffer, other):
            load(into)
            assert seen(into) == expected and into.store.check() == []


@pytest.mark.parametrize("save", [by_folder, by_state])
def test_saves_that_are_checkpoints_load_in_any_order_and_into_any_buffer(db, tmp_path, save):
    buffer, saves = ReplayBuffer(db, capacity=18, alpha=1.0, snapshot=False, **OPTIONS), []
    for start in (0, 8):
        fill(buffer, start, start + 8)
        (folder := tmp_path / str(start)).mkdir()
        saves.append((seen(buffer), save(buffer, folder)))
    assert len(db.checkpoints()) == 2
    with ReplayBuffer(tmp_path / "other.duckdb", **OPTIONS) as other:
        for into, (expected, load) in zip([buffer, buffer, other, buffer], saves[::-1] + saves, strict=True):
            fill(buffer, 20, 22)
            load(into)
            assert seen(into) == expected
    saved = pickle.dumps(buffer)
    fill(buffer, 20, 22)
    assert seen(pickle.loads(saved)) == expected != seen(buffer)


@pytest.mark.parametrize("save", [by_folder, by_state])
def test_a_save_that_does_not_fit_is_refused_and_loses_nothing(db, tmp_path, save):
    fill(buffer := ReplayBuffer(db), 0, 4)
    load = save(buffer, tmp_path)
    for name, options, message in [
        ("few", {"capacity": 7}, "capacity=7"),
        ("small", {"budget": 300}, "budget=300"),
        ("other", {}, "'x'"),
    ]:
        (into := ReplayBuffer(db, name, **options)).extend(TensorDict({"x": torch.ones(1, 2)}, [1]))
        with pytest.raises(replaydb.InvalidInput, match=message):
            load(into)
        assert into[:].to_dict().keys() == {"x"} and len(into) == 1


def test_a_damaged_or_stock_save_is_refused_and_loses_nothing(db, tmp_path):
    fill(buffer := ReplayBuffer(db), 0, 4)
    load, file = by_folder(buffer, tmp_path), tmp_path / "saved" / "storage"
    whole = file.read_bytes()
    for damaged in (whole[:-200], whole[:400] + bytes(40) + whole[440:]):
        file.write_bytes(damaged)
        with pytest.raises(replaydb.BadFile, match="damaged"):
            load(buffer)
    with pytest.raises(replaydb.InvalidInput, match="stock buffer's state"):
        buffer.load_state_dict(TensorDictReplayBuffer(storage=LazyTensorStorage(1)).state_dict())
    assert len(buffer) == 8


def test_gaps_stay_gaps_and_an_empty_save_empties(db):
    buffer = ReplayBuffer(db, batch_size=2, prefetch=2)
    empty = buffer.state_dict()
    buffer.extend(TensorDict({"x": torch.ones(1)}, [1]))
    db["replay"].add({"y": 2.0})
    buffer.sample()
    buffer.load_state_dict(buffer.state_dict())
    assert (buffer["x"].isnan().tolist(), buffer["y"].isnan().tolist()) == ([False, True], [True, False])
    assert len(buffer[buffer.sample()["index"]]) == 2
    buffer.load_state_dict(empty)
    assert len(buffer) == 0
    buffer.close()


def test_a_copy_has_rows_of_its_own_and_multiprocessing_shares_them(db):
    fill(buffer := ReplayBuffer(db, **OPTIONS), 0, 6)
    expected, twins = seen(buffer), [copy.deepcopy(buffer), pickle.loads(pickle.dumps(buffer))]
    worker = pickle.loads(ForkingPickler.dumps(buffer))
    fill(worker, 6, 8)
    worker.close()
    assert len(buffer) == 16 and [seen(twin) for twin in twins] == [expected] * 2


@pytest.mark.parametrize("since", ["nothing", "more rows", "deleted", "moved"])
def test_a_pickle_brings_its_rows_and_takes_none_from_the_store(tmp_path, monkeypatch, since):
    (folder := tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path)
    with ReplayBuffer(folder / "run.duckdb", capacity=50, **OPTIONS) as buffer:
        fill(buffer, 0, 6)
        expected, saved = seen(buffer), pickle.dumps(buffer)
        fill(buffer, 6, 8 if since == "more rows" else 6)
    if since in ("deleted", "moved"):
        shutil.rmtree(folder)
    if since == "deleted":
        folder.mkdir()
    loaded = pickle.loads(saved)
    assert seen(loaded) == expected and loaded.store[loaded.name].stats().capacity == 50
    assert (loaded.name == "replay", len(loaded.store["replay"])) == (
        (False, 16) if since == "more rows" else (True, 12)
    )
    loaded.store.close()
