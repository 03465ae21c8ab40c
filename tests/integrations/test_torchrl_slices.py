"""A slice is consecutive steps of one trajectory, however they arrived."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import GymEnv, InitTracker, MultiStepTransform, SerialEnv, StepCounter

import replaydb
from frequencies import follows
from replaydb.torchrl import ReplayBuffer


def steps(episode, start, stop, ends=False):
    """Each step's `x` is 100 times its episode, plus its number."""
    x = 100 * episode + torch.arange(start, stop)
    done = (torch.arange(start, stop) == stop - 1)[:, None] & ends
    return TensorDict({"x": x, "episode": x // 100, "next": {"x": x + 1, "done": done}}, [stop - start])


def starts(buffer, length, count=2000):
    torch.manual_seed(0)
    x = buffer.sample(count * length)["x"].reshape(count, length)
    assert (x.diff() == 1).all()
    return x[:, 0].numpy()


@pytest.mark.parametrize("arrival", ["whole", "in turns", "step by step", "time first"])
def test_every_slice_is_equally_likely(db, arrival):
    buffer = ReplayBuffer(db, slice_len=4)
    data = torch.cat([steps(episode, 0, length, ends=episode != 3) for episode, length in enumerate([9, 3, 4, 6])])
    by_time = data[(data["x"] % 100).argsort(stable=True)]
    if arrival == "step by step":
        for step in by_time:
            buffer.add(step)
    else:
        for part in {"whole": [data], "in turns": by_time.split(5), "time first": [by_time]}[arrival]:
            buffer.extend(part)
    found, draws = np.unique(starts(buffer, 4), return_inverse=True)
    assert found.tolist() == [0, 1, 2, 3, 4, 5, 200, 300, 301, 302]
    assert follows(draws, [1] * 10)


def test_without_trajectory_ids_each_environment_is_cut_at_its_ends(db):
    buffer = ReplayBuffer(db, slice_len=3)
    first = torch.cat([steps(0, 0, 4, ends=True), steps(1, 0, 2)])
    for part in torch.stack([first, steps(2, 0, 6)]).exclude("episode").split(2, dim=1):
        buffer.extend(part)
    assert set(starts(buffer, 3)) == {0, 1, 200, 201, 202, 203}


def test_no_slice_reaches_into_evicted_steps(db):
    buffer = ReplayBuffer(db, slice_len=4, capacity=11)
    for start in range(0, 12, 3):
        buffer.extend(torch.cat([steps(0, start, start + 3), steps(1, start, start + 3)]))
    assert set(starts(buffer, 4)) == {7, 8, 106, 107, 108}


def test_the_one_slice_that_eviction_has_spared_is_found(db):
    buffer = ReplayBuffer(db, slice_len=3, capacity=1001)
    for step in range(5):
        x = 100 * torch.arange(500) + step
        buffer.extend(TensorDict({"x": x, "episode": x // 100}, [500]))
    assert starts(buffer, 3, 4).tolist() == [49902] * 4


def test_a_rare_slice_is_found_and_the_lack_of_one_is_said(db):
    buffer = ReplayBuffer(db, 'the "replay"', slice_len=5, batch_size=10, capacity=3006)
    buffer.extend(steps(0, 0, 6))
    buffer.extend(TensorDict({"x": torch.zeros(3000, dtype=int), "episode": 1 + torch.arange(3000) // 3}, [3000]))
    assert set(starts(buffer, 5, 2)) <= {0, 1} and buffer.can_sample()
    buffer.extend(steps(5000, 0, 2))
    assert not buffer.can_sample()
    with pytest.raises(replaydb.Empty, match="no 5 consecutive steps"):
        buffer.sample()


def test_rows_copied_in_another_order_make_no_false_slice(db):
    ReplayBuffer(db).extend(torch.cat([steps(0, 0, 4), steps(1, 0, 4)]))
    db.buffer("copy").extend(db["replay"].get(db["replay"].ids()[[0, 5, 2, 3, 4, 1, 6, 7]]))
    assert set(starts(ReplayBuffer(db, "copy", slice_len=2), 2, 20)) == {2, 102}


def test_a_restart_joins_nothing_and_keeps_the_old_slices(db):
    ReplayBuffer(db).extend(steps(0, 0, 4))
    (buffer := ReplayBuffer(db, slice_len=3)).extend(steps(0, 50, 53))
    assert set(starts(buffer, 3)) == {0, 1, 50}


def test_a_new_collector_that_repeats_trajectory_ids_joins_nothing(db):
    buffer = ReplayBuffer(db, num_slices=300)
    for _ in range(2):
        env = SerialEnv(2, lambda: GymEnv("Pendulum-v1"))
        for _ in Collector(env, frames_per_batch=4, total_frames=12, replay_buffer=buffer):
            pass
    slices = buffer.sample(1500).reshape(300, 5)
    assert torch.equal(slices["observation"][:, 1:], slices["next", "observation"][:, :-1])
    assert len(slices["index"][:, 0].unique()) == 4 * 2


def test_slices_are_marked_as_the_slice_sampler_marks_them(db):
    env = GymEnv("CartPole-v1").append_transform(InitTracker())
    env.set_seed(0)
    torch.manual_seed(0)
    data = next(iter(Collector(env, frames_per_batch=60))).set("x", torch.arange(60))
    sampler = SliceSampler(slice_len=4, traj_key=("collector", "traj_ids"))
    found = []
    for buffer in (
        ReplayBuffer(db, slice_len=4),
        TensorDictReplayBuffer(storage=LazyTensorStorage(99), sampler=sampler),
    ):
        buffer.extend(data.clone())
        sample = buffer.sample(12_000)
        keys = ["x", "is_init", *(("next", key) for key in ("done", "terminated", "truncated"))]
        rows = torch.cat([sample[key].reshape(3000, 4) for key in keys], dim=1)
        found.append((rows.unique(dim=0).tolist(), [sample[key].shape for key in keys]))
    assert found[0] == found[1] and data["next", "terminated"].any()


def both(db, transform=lambda: None, **options):
    sampler = SliceSampler(**options)
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(99), sampler=sampler, transform=transform())
    return ReplayBuffer(db, transform=transform(), **options), theirs


def slices_of(buffer, key, size):
    sample = buffer.sample(size)
    ends = sample["next", "truncated"].ravel().nonzero().ravel() + 1
    return {tuple(part.tolist()) for part in sample[key].ravel().tensor_split(ends[:-1])}


@pytest.mark.parametrize("rewriter", ["transform", "policy", "every key", "collector"])
def test_slices_run_on_over_calls_whoever_has_rewritten_a_key(db, rewriter):
    env = GymEnv("Pendulum-v1").append_transform(StepCounter())
    env.add_truncated_keys()
    batches = [data.clone() for data in Collector(env, frames_per_batch=4, total_frames=16)]
    for number, data in enumerate(batches):
        data["x"] = 4 * number + torch.arange(4)
        if rewriter in ("policy", "every key"):
            data["observation"] = data["observation"] * 2
        if rewriter == "every key":
            data["next", "step_count"] = data["next", "step_count"] + 1
        if rewriter == "collector":  # as with set_truncated=True
            data["next", "done"][-1] = True
    found = []
    for buffer in both(db, lambda: MultiStepTransform(3, 0.9) if rewriter == "transform" else None, slice_len=5):
        for data in batches:
            buffer.extend(data.clone())
        found.append(slices_of(buffer, "x", 2000))
    assert found[0] == found[1] and len(found[0]) == (9 if rewriter == "transform" else 12)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lengths", [(2, 6, 1, 3), (2, 1)])
def test_without_strict_length_a_short_trajectory_is_a_slice(db, lengths):
    data = torch.cat([steps(episode, 0, length) for episode, length in enumerate(lengths)])
    data["is_init"] = torch.zeros(len(data), 1, dtype=bool)
    ours, theirs = both(db, slice_len=4, strict_length=False)
    for part in data.split(2):
        ours.extend(part.clone()), theirs.extend(part.clone())
    assert slices_of(ours, "x", 2000) == slices_of(theirs, "x", 2000) and ours.can_sample(4)
    sample = ours.sample(40)
    assert torch.equal(sample["is_init"], sample["next", "truncated"].roll(1)) and sample["is_init"].sum() == 10


def test_what_eviction_leaves_of_a_trajectory_is_short_and_other_rows_are_no_slice(db):
    buffer = ReplayBuffer(db, slice_len=4, strict_length=False, capacity=4)
    buffer.extend(steps(0, 0, 9))
    db["replay"].extend({"x": [50, 51]})
    assert slices_of(buffer, "x", 40) == {(7, 8)}


def test_a_slice_has_the_priority_of_its_last_step(db):
    buffer = ReplayBuffer(db, slice_len=2, prioritized=True, alpha=1.0, beta=1.0)
    buffer.update_priority(buffer.extend(steps(0, 0, 3)), torch.tensor([5.0, 1, 3]))
    assert follows(starts(buffer, 2), [1, 3])
    sample = buffer.sample(40).reshape(20, 2)
    torch.testing.assert_close(sample["priority_weight"], (1 / (1 + 2 * sample["x"][:, :1])).expand(20, 2))


def test_mistakes_are_named(db):
    with pytest.raises(replaydb.InvalidInput, match="multiple of slice_len=4"):
        ReplayBuffer(db, slice_len=4, batch_size=10)
    with pytest.raises(replaydb.InvalidInput, match="not both"):
        ReplayBuffer(db, slice_len=4, num_slices=2)
    with pytest.raises(replaydb.InvalidInput, match="traj_key='run'"):
        ReplayBuffer(db, traj_key="run").extend(steps(0, 0, 2))
    db["replay"].add({"x": 1})
    with pytest.raises(replaydb.Empty, match="through this class"):
        ReplayBuffer(db, slice_len=2).sample(2)
