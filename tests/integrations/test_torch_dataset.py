import itertools

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import replaydb
from replaydb.torch import ReplayDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


@pytest.fixture
def rows(db):
    buffer = db.buffer("rows", evict="fifo", alpha=1.0)
    buffer.extend({"x": np.arange(1000), "obs": {"pixel": np.arange(1000).astype(np.uint8)}})
    return buffer


def epoch(loader):
    return [tuple(batch["x"].tolist()) for batch in loader]


def test_draws_differ_by_worker_and_epoch_and_repeat_given_a_seed_however_workers_start(rows):
    def two_epochs(seed, **options):
        options.setdefault("multiprocessing_context", "fork")  # importing TorchRL changes the default
        loader = DataLoader(ReplayDataset(rows, 16, seed, limit=5), batch_size=None, num_workers=2, **options)
        return epoch(loader) + epoch(loader)

    forked = two_epochs(0)
    assert len(set(forked)) == 10
    assert two_epochs(0, multiprocessing_context="spawn", persistent_workers=True) == forked
    assert len({*forked, *two_epochs(1), *two_epochs(None), *two_epochs(None)}) == 40


def test_set_epoch_resumes_the_draws(rows):
    first, resumed = (ReplayDataset(rows, 16, 0, limit=2) for _ in range(2))
    epochs = [epoch(first) for _ in range(3)]
    resumed.set_epoch(2)
    assert epoch(resumed) == epochs[2] != epochs[1]


@pytest.mark.parametrize("workers", [0, 3])
def test_one_pass_gives_each_row_once_in_a_new_order_each_epoch(rows, workers):
    dataset = ReplayDataset(rows, 64, 0, one_pass=True, where="x < ? OR x = 999 -- most", params=[900])
    loader = DataLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context="fork" if workers else None
    )
    first, second = (list(itertools.chain(*epoch(loader))) for _ in range(2))
    assert sorted(first) == sorted(second) == [*range(900), 999]
    assert first != second


def test_rows_that_arrive_while_workers_start_double_nothing(rows):
    def add_some(worker):
        rows.extend({"x": np.arange(7) + 1000 + 7 * worker, "obs": {"pixel": np.zeros(7, np.uint8)}})

    loader = DataLoader(
        ReplayDataset(rows, one_pass=True, filled={"obs": 0}),
        batch_size=50,
        num_workers=2,
        worker_init_fn=add_some,
        multiprocessing_context="fork",
    )
    seen = list(itertools.chain(*epoch(loader)))
    assert len(seen) == len(set(seen)) and set(seen) >= set(range(1000))


def test_a_mixtures_items_say_which_source_each_row_came_from(db):
    sources = [db.buffer(name) for name in "ab"]
    for number, source in enumerate(sources):
        source.add({"x": number})
    mixed = replaydb.Mixture(zip(sources, (1, 3), strict=True))
    (item,) = ReplayDataset(mixed, 4, limit=1)
    assert item["x"].tolist() == item["_source"].tolist() == [0, 1, 1, 1]
    assert mixed.set_priorities(item["_id"], item["x"], sources=item["_source"]) == 4


def test_ids_and_weights_come_through_for_priority_updates(rows):
    ids = rows.ids()
    rows.set_priorities(ids, np.r_[1.0, 4.0, np.zeros(998)])
    dataset = ReplayDataset(rows, 200, 0, limit=1, prioritized=True, beta=1.0)
    (batch,) = DataLoader(dataset, batch_size=None, num_workers=1)
    assert batch["obs"]["pixel"].dtype == torch.uint8
    found = set(zip(batch["_id"].tolist(), batch["x"].tolist(), batch["_weight"].tolist(), strict=True))
    assert found == {(ids[0], 0, 1.0), (ids[1], 1, 0.25)}
    assert rows.set_priorities(batch["_id"], batch["x"]) == 200
    assert set(next(iter(dataset))["x"].tolist()) == {1}


def test_episodes_give_transitions_and_sequences(db):
    writer = (episodes := db.episodes("steps")).writer()
    writer.reset(0)
    for step in range(10):
        writer.step(0, 1.0, step + 1)
    batch = next(iter(ReplayDataset(episodes, 8, n_step=2, gamma=0.5, where="step < 9")))
    assert (batch["next_obs"] - batch["obs"]).tolist() == [2] * 8 and batch["reward"].tolist() == [1.5] * 8
    batch = next(iter(DataLoader(ReplayDataset(episodes, length=3), batch_size=5)))
    assert batch["obs"].shape == (5, 3) and (batch["obs"].diff() == 1).all()
    steps = DataLoader(ReplayDataset(episodes, one_pass=True), num_workers=2)
    assert sorted(step["obs"].item() for step in steps) == list(range(10))


def test_actions_text_and_arrays_of_varying_length_come_as_lists(db):
    search = db.search("trials", fields={"curve": ("float32", (None,))})
    search.record({"lr": 1}, 0.5, {"curve": np.ones(3, np.float32)})
    (batch,) = DataLoader(ReplayDataset(search, 2, limit=1), batch_size=None, num_workers=1)
    assert batch["action"] == [{"lr": 1}] * 2 and batch["score"].tolist() == [0.5] * 2
    assert [curve.tolist() for curve in batch["curve"]] == [[1, 1, 1]] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_collates_rows_gives_those_as_lists_too(db, workers):
    search = db.search("trials", fields={"log": {"curve": ("float32", (None,)), "epochs": "int64"}})
    actions = [7, {"kind": "sgd", "momentum": 0.9}, {"kind": "adam"}, [1, 2, 3]]
    for number, action in enumerate(actions):
        search.record(action, number, {"log": {"curve": np.ones(number + 1, np.float32), "epochs": number}})
    batches = list(
        DataLoader(
            ReplayDataset(search, one_pass=True),
            batch_size=2,
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
        )
    )
    assert len(batches) == 2
    for batch in batches:
        numbers = batch["log"]["epochs"].tolist()
        assert batch["action"] == [actions[number] for number in numbers]
        assert [curve.tolist() for curve in batch["log"]["curve"]] == [[1] * (number + 1) for number in numbers]


@pytest.mark.parametrize(
    "options", [{"n_step": 2}, {"length": 4}, {"one_pass": True, "prioritized": True}, {"one_pass": True, "limit": 1}]
)
def test_a_wrong_option_is_refused_before_any_worker_starts(rows, options):
    with pytest.raises(replaydb.InvalidInput, match=list(options)[-1]):
        ReplayDataset(rows, 4, **options)


def test_gaps_are_nan_or_none_or_take_the_values_that_are_given_for_them(db):
    buffer = db.buffer("gaps")
    buffer.extend({"r": [1.0, None], "text": ["a", None], "info": {"label": [3, None], "n": [0, 1]}})
    with pytest.raises(replaydb.InvalidInput, match="filled="):
        next(iter(ReplayDataset(buffer, 2, one_pass=True)))
    (item,) = ReplayDataset(buffer, 2, one_pass=True, filled={("info", "label"): -100})
    gap = int(item["info"]["n"].argmax())
    assert item["r"][gap].isnan() and item["text"][gap] is None and item["info"]["label"][gap] == -100
