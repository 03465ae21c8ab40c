"""TorchRL's own collectors, transforms and losses on the buffer, with its stock buffer as the reference."""

import threading

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, assert_close, lazy_stack
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBufferEnsemble, TensorDictReplayBuffer
from torchrl.data.llm import History
from torchrl.data.replay_buffers.scheduler import LinearScheduler
from torchrl.envs import Compose, GymEnv, MultiStepTransform, RewardScaling, SerialEnv
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss

import replaydb
from frequencies import follows
from replaydb.torchrl import ReplayBuffer


def cartpole():
    return GymEnv("CartPole-v1")


def numbered(count, start=0):
    return TensorDict({"x": torch.arange(start, start + count)}, [count])


def stock(**options):
    return TensorDictReplayBuffer(storage=LazyTensorStorage(1000, ndim=options.pop("ndim", 1)), **options)


def assert_same(found, expected):
    found, expected = found.exclude("index"), expected.exclude("index")
    assert found.batch_size == expected.batch_size
    assert set(found.keys(True)) == set(expected.keys(True))
    for key, value in expected.items(True):
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(found[key], value, rtol=0, atol=0, equal_nan=True)
        else:
            assert found.get(key).batch_size == value.batch_size


def test_a_collector_fills_it_as_it_fills_the_stock_buffer_and_counts_on_after_eviction(db):
    ours, theirs = ReplayBuffer(db, capacity=50, batch_size=8), stock()
    for buffer in (ours, theirs):
        collector = Collector(cartpole, frames_per_batch=20, total_frames=80, replay_buffer=buffer)
        collector.set_seed(0)
        torch.manual_seed(0)
        collector.reset()
        for _ in collector:
            pass
    assert (len(ours), ours.write_count, ReplayBuffer(db).write_count) == (50, 80, 80)
    assert_same(ours[:], theirs[30:])
    assert_same(sample := ours.sample(), ours[sample["index"]])
    assert sample.exclude("index").dtype == theirs.sample(8).exclude("index").dtype
    ends = db.sql("SELECT count(*) AS n FROM replay WHERE next.done[1]")["n"][0].as_py()
    assert ends == theirs[30:]["next", "done"].sum() > 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_collectors_worker_processes_write_to_it_and_keep_what_it_held(db):
    buffer = ReplayBuffer(db, slice_len=4, batch_size=400)
    buffer.extend(next(iter(Collector(cartpole, frames_per_batch=10))))
    collector = MultiSyncCollector([cartpole] * 2, frames_per_batch=10, total_frames=60, replay_buffer=buffer)
    try:
        sizes = [len(buffer) for _ in collector]
    finally:
        collector.shutdown()
    assert sizes == [20, 30, 40, 50, 60, 70]
    slices = buffer.sample().reshape(100, 4)
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])


def test_nested_entries_come_back_with_their_types_and_batch_sizes(db):
    agents = TensorDict({"pos": torch.randn(5, 3, 2), "half": torch.randn(5, 3).half()}, [5, 3])
    data = TensorDict(
        {
            "agents": agents,
            "next": {"agents": agents.clone(), "pixels": torch.randint(255, (5, 3, 8, 8), dtype=torch.uint8)},
            "logits": torch.randn(4, 5).bfloat16().T,
            "value": torch.tensor([1.0, torch.nan, 3, 4, 5], requires_grad=True).double(),
            "prompt": NonTensorStack("a", "it's", "", "é", "007"),
        },
        [5],
    )
    index = ReplayBuffer(db).extend(data)
    found = ReplayBuffer(db).sample(40)
    places = torch.searchsorted(index, found["index"])
    assert_same(found.exclude("prompt"), data.exclude("prompt").detach()[places])
    assert found["prompt"] == [data["prompt"][place] for place in places]


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_batch_of_environments_is_whole_rollouts_or_steps_as_ndim_says(db, ndim):
    data = SerialEnv(2, cartpole).rollout(5)
    ours, theirs = ReplayBuffer(db, ndim=ndim), stock(ndim=ndim)
    for buffer in (ours, theirs):
        buffer.extend(data.clone())
    assert len(ours) == len(theirs) == (2, 10)[ndim - 1]
    assert ours.sample(3).batch_size == theirs.sample(3).batch_size
    assert_same(ours[:].reshape(2, 5), data)
    assert ours.add(data[0] if ndim == 1 else data[:, 0]).shape == ((), (2,))[ndim - 1]


def test_transforms_apply_on_the_way_in_and_on_the_way_out(db):
    def transform():
        return Compose(MultiStepTransform(3, 0.5), RewardScaling(0.0, 10.0, in_keys=[("next", "reward")]))

    data = cartpole().rollout(30, break_when_any_done=False)
    ours, theirs = ReplayBuffer(db, transform=transform()), stock(transform=transform())
    for buffer in (ours, theirs):
        buffer.extend(data.clone())
        buffer.append_transform(lambda batch: batch.set("twice", 2 * batch["observation"]))
    assert_same(ours[:], theirs[:])
    assert_same(sample := ours.sample(50), ours[sample["index"]])
    assert sample["next", "reward"].max() == 17.5
    assert db["replay"].sample(50)["next"]["reward"].max() == 1.75


def test_draws_follow_priorities_which_outlive_the_buffer_object(db):
    buffer = ReplayBuffer(db, prioritized=True, alpha=0.5, capacity=4)
    index = buffer.extend(numbered(5))
    buffer.update_priority(index[[0, 1, 2, 3, 4, 4]], torch.tensor([99.0, 1, 4, 9, 16, 2], requires_grad=True)[:, None])
    torch.manual_seed(0)
    sample, info = ReplayBuffer(db, prioritized=True, beta=1.0).sample(20_000, return_info=True)
    assert follows(sample["x"].numpy(), [0, 1, 2, 3, 4])
    torch.testing.assert_close(info["priority_weight"], 1 / sample["x"])


def test_a_loss_reads_the_weights_and_its_errors_become_priorities(db):
    buffer, env = ReplayBuffer(db, prioritized=True, alpha=1.0, batch_size=200), cartpole()
    buffer.extend(env.rollout(6))
    loss = DQNLoss(QValueActor(torch.nn.Linear(4, 2), spec=env.action_spec), action_space="one-hot", delay_value=False)
    loss(sample := buffer.sample())
    buffer.update_tensordict_priority(sample)
    stored = dict(zip(*db.sql("SELECT _id, _priority FROM replay").to_pydict().values(), strict=True))
    np.testing.assert_allclose(
        [stored[id_] for id_ in (sample["index"] - 10**18).tolist()], sample["td_error"].ravel(), 1e-4, 1e-6
    )
    weighted = buffer.sample()
    assert loss(weighted.clone())["loss"] < loss(weighted.exclude("priority_weight"))["loss"]


def test_a_scheduler_anneals_beta_and_a_checkpoint_keeps_it(db):
    buffer = ReplayBuffer(db, prioritized=True, alpha=1.0, beta=0.0)
    buffer.update_priority(buffer.extend(numbered(2)), torch.tensor([1.0, 4]))
    LinearScheduler(buffer, "beta", final_value=1.0, num_steps=2).step()
    (resumed := ReplayBuffer(db, prioritized=True)).load_state_dict(buffer.state_dict())
    assert resumed.sample(200)["priority_weight"].unique().tolist() == pytest.approx([0.5, 1])


def test_an_ensemble_mixes_it_with_a_stock_buffer(db):
    offline, online = ReplayBuffer(db), stock()
    offline.extend(numbered(3))
    online.extend(numbered(2, 10))
    mixed = ReplayBufferEnsemble(offline, online, sample_from_all=True).sample(200)
    assert [set(half["x"].tolist()) for half in mixed.unbind(0)] == [{0, 1, 2}, {10, 11}]


def test_a_priority_in_the_data_applies_from_the_start(db):
    buffer = ReplayBuffer(db, prioritized=True, eps=0)
    buffer.extend(numbered(3).set("td_error", torch.tensor([0.0, 1, 0])))
    buffer.add(TensorDict({"x": torch.tensor(3), "td_error": torch.tensor(0.0)}))
    assert set(buffer.sample(50)["x"].tolist()) == {1}
    with pytest.raises(replaydb.InvalidInput, match="prioritized=True"):
        ReplayBuffer(db).update_priority(buffer.sample(1)["index"], 1.0)
    assert len(ReplayBuffer(db).extend(numbered(1).set("td_error", torch.ones(1)))) == 1


def test_an_index_names_one_row_and_other_integers_are_places(db):
    buffer = ReplayBuffer(db, capacity=4)
    index, last = buffer.extend(numbered(5)), buffer.add(numbered(1, 5)[0])
    assert [buffer[at]["x"].item() for at in (0, -1, last, index[3])] == [2, 5, 5, 3]
    assert buffer[1:3]["x"].tolist() == [3, 4] and buffer["x"].tolist() == [2, 3, 4, 5]
    assert buffer[[0, 3]]["x"].tolist() == buffer[torch.tensor([True, False, False, True])]["x"].tolist() == [2, 5]
    assert [row["x"].item() for row in buffer.storage] == [2, 3, 4, 5]
    for gone in (4, index[0]):
        with pytest.raises(replaydb.NotFound):
            buffer[gone]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_integers_read_the_stock_buffers_rows_whatever_holds_them(db, form):
    db.buffer("earlier").extend({"x": range(7)})
    ours, theirs = ReplayBuffer(db, prioritized=True, eps=0), stock()
    indices = [buffer.extend(numbered(9)) for buffer in (ours, theirs)]
    for places in ([5, 6], [-1, 0, 0]):
        assert_same(ours[form(places)], theirs[form(places)])
        assert_same(ours[form(indices[0][places].tolist())], theirs[indices[1][places]])
    assert_same(ours[torch.tensor([[1, 2], [3, 4]])], theirs[torch.tensor([[1, 2], [3, 4]])])
    ours.update_priority(form(list(range(9))), (torch.arange(9) == 4).float())
    assert set(ours.sample(20)["x"].tolist()) == {4}
    assert ours.storage.contains(torch.tensor([0, 9, indices[0][8]])).tolist() == [True, False, True]


def test_a_smaller_capacity_deletes_nothing_unless_asked(db):
    ReplayBuffer(db).extend(numbered(9))
    with pytest.raises(replaydb.InvalidInput, match="shrink=True"):
        ReplayBuffer(db, capacity=2)
    assert len(ReplayBuffer(db)) == 9
    assert ReplayBuffer(db, capacity=2, shrink=True)["x"].tolist() == [7, 8]


def test_dimension_names_are_the_stock_buffers(db):
    agents = TensorDict({"reward": torch.ones(4, 6, 2)}, [4, 6, 2], names=["env", "time", "agent"])
    data = TensorDict({"agents": agents}, [4, 6], names=["env", "time"])

    def names(buffer):
        buffer.extend(data.clone())
        return [(each.names, each["agents"].names) for each in (buffer.sample(3), buffer[:2], buffer[1])]

    assert names(ReplayBuffer(db)) == names(stock())
    assert ReplayBuffer(db).sample(3)["agents"].names == [None, "time", "agent"]
    (steps := ReplayBuffer(db, "steps", ndim=2)).extend(data)
    assert steps.sample(3)["agents"].names == [None, "agent"]


def test_non_tensor_data_comes_back_as_from_the_stock_buffer(db):
    calls = [["a", "b"], [None, "c"], [1, 2.5], [{"k": (1, 2), 3: None}, [1, [2]]], [np.float32(1), b"\xff"]]

    def kept(buffer):
        for values in calls:
            entry = NonTensorStack(*(NonTensorData(value) for value in values))
            buffer.extend(numbered(2).set("y", entry).set(("in", "all"), NonTensorData({"same": 1}, batch_size=[2])))
        return repr([(row["y"], row["in", "all"]) for row in buffer[torch.arange(10)]])

    assert kept(ReplayBuffer(db)) == kept(stock())
    group = TensorDict({"answer": NonTensorStack("a", "b", "c"), "task": NonTensorData("t", batch_size=[3])}, [3])
    (groups := ReplayBuffer(db, "groups")).extend(group.unsqueeze(0))
    sample = groups.sample(2)
    assert (sample.shape, sample["answer"], sample[1, 2]["task"]) == ((2, 3), [["a", "b", "c"]] * 2, "t")


def test_a_tensorclass_stays_one(db):
    chats = History.from_chats(
        [[{"role": "user", "content": text}, {"role": "assistant", "content": "!"}] for text in "ab"]
    )
    found = []
    for buffer in (ReplayBuffer(db), stock()):
        buffer.extend(numbered(2).set("history", chats.clone()))
        history = buffer[[1, 0]]["history"]
        found.append((type(history), history.batch_size, history.role, history.content))
    assert found[0] == found[1]


def test_an_entry_that_some_rows_lack_is_never_read_as_zero(db):
    buffer = ReplayBuffer(db)
    buffer.extend(numbered(1))
    buffer.extend(numbered(1).update({"reward": torch.ones(1), "half": torch.ones(1).bfloat16()}))
    assert buffer["reward"].isnan().tolist() == buffer["half"].isnan().tolist() == [True, False]
    buffer.extend(numbered(1).set("done", torch.ones(1, dtype=bool)))
    with pytest.raises(replaydb.InvalidInput, match="lack the entry 'done'"):
        buffer[:]


@pytest.mark.parametrize(
    "transform", [lambda data: data[data["x"] % 2 == 0], lambda data: data.reshape(-1, 4), lambda data: data[3]]
)
@pytest.mark.parametrize("slice_len", [None, 4])
def test_indices_and_weights_follow_the_rows_that_a_transform_leaves(db, transform, slice_len):
    buffer = ReplayBuffer(db, transform=transform, slice_len=slice_len, prioritized=True, alpha=1.0, beta=1.0)
    index = buffer.extend(numbered(9).set("td_error", torch.arange(1.0, 10)))
    sample = buffer.sample(80)
    assert len(sample.shape) != 1 or len(sample) < 80
    assert torch.equal(sample["index"], index[sample["x"]]) and "_place" not in sample
    if slice_len is None:
        torch.testing.assert_close(sample["priority_weight"], 1 / (1 + sample["x"]))


def test_seeds_repeat_draws(db):
    ReplayBuffer(db).extend(numbered(100))
    seeded = [ReplayBuffer(db, generator=torch.Generator().manual_seed(seed)).sample(9)["x"] for seed in (0, 0, 1)]
    assert seeded[0].tolist() == seeded[1].tolist() != seeded[2].tolist()
    buffer = ReplayBuffer(db, batch_size=9)
    draws = [(torch.manual_seed(0), buffer.sample()["x"].tolist(), next(iter(buffer))["x"].tolist())[1:] for _ in "ab"]
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]


def test_empty_resets_the_write_count_or_keeps_it(db):
    buffer = ReplayBuffer(db, capacity=4)
    buffer.extend(numbered(6))
    buffer.empty(empty_write_count=False)
    buffer.extend(numbered(1))
    assert (len(buffer), buffer.write_count) == (1, 7)
    buffer.empty()
    assert (len(buffer), ReplayBuffer(db).write_count) == (0, 0)
    db.drop("replay")
    assert ReplayBuffer(db).write_count == 0


def test_a_sample_can_wait_for_another_writer(db):
    buffer = ReplayBuffer(db, batch_size=2)
    with pytest.raises(TimeoutError):
        buffer.sample(wait=True, timeout=0.01)
    threading.Timer(0.05, db["replay"].add, [{"x": 7}]).start()
    assert buffer.sample(wait=True)["x"].tolist() == [7, 7]


def test_mistakes_are_named_and_lose_nothing(db):
    with pytest.raises(replaydb.InvalidType, match="takes no 'storage'"):
        ReplayBuffer(db, storage=LazyTensorStorage(10))
    buffer = ReplayBuffer(db, prioritized=True)
    with pytest.raises(replaydb.Empty):
        buffer.sample(1)
    index = buffer.extend(numbered(2))
    ragged = lazy_stack([TensorDict({"y": torch.ones(size)}) for size in (1, 2)])
    for mistake, message in [
        (lambda: buffer.extend(ragged), "'y' must have one shape"),
        (lambda: buffer.add({"x": torch.tensor(1)}), "takes a TensorDict"),
        (lambda: buffer.extend(numbered(1)[0]), "Use add"),
        (lambda: buffer.extend(numbered(2).set("x", torch.ones(2, 3))), "'x'"),
        (lambda: buffer.extend(numbered(2).set("_link", torch.ones(2))), "Rename"),
        (lambda: buffer.extend(numbered(2).set("y", NonTensorStack(len, len))), "'y' cannot be stored"),
        (lambda: buffer.update_priority(index, torch.ones(3)), "2 indices"),
        (lambda: buffer.update_priority(index, torch.tensor([1, torch.nan])), "(?i)priorit"),
        (lambda: buffer.set_("x", torch.zeros(2)), "not slots"),
        (lambda: buffer.__setitem__("x", torch.zeros(2)), "not slots"),
    ]:
        with pytest.raises(replaydb.InvalidInput, match=message):
            mistake()
    assert_close(buffer[:], numbered(2))
