from itertools import accumulate

import numpy as np
import pytest
from numpy.linalg import matrix_power

import replaydb
from replaydb.stages import Collector, StagedMemory
from support import kill, owner_pid, start_python


def line(n, policy, length=5, dtype=np.float64):
    """Trajectory t visits (t, 0), (t, 1)..."""
    return np.stack(np.meshgrid(np.arange(n), np.arange(length), indexing="ij"), axis=-1).astype(dtype)


def value(states):
    return states[:, 0] * 100 + states[:, 1] ** 2


def previous(states):
    return -1 - states[:, 1:]


def published(memory):
    memory.refresh()
    columns = memory.buffer.to_dict()
    return list(zip(map(tuple, columns["state"].tolist()), columns["label"].tolist(), strict=True))


def test_the_memory_is_fifo_with_500_000_rows_and_keeps_its_stored_capacity(db):
    assert StagedMemory(db).buffer.stats().capacity == 500_000
    StagedMemory(db, capacity=3)
    memory = StagedMemory(db)
    for number in range(5):
        memory.stage([[number]], [number])
        memory.refresh()
        memory.buffer.get(memory.buffer.ids()[:1])  # under LRU this would save the oldest
    with pytest.raises(replaydb.InvalidInput, match="shrink=True"):
        StagedMemory(db, capacity=1)
    assert memory.buffer.to_dict()["label"].tolist() == [2, 3, 4]
    assert len(StagedMemory(db, capacity=1, shrink=True)) == 1


def test_samples_are_32_distinct_published_rows_or_fewer(db):
    memory = StagedMemory(db)
    memory.stage(np.zeros((10, 2)), np.arange(10.0))
    assert len(memory) == len(memory.sample()) == 0
    memory.refresh()
    assert sorted(memory.sample()["label"]) == list(range(10))
    memory.stage(np.zeros((30, 2)), np.arange(10.0, 40))
    memory.refresh()
    assert len(set(memory.sample(rng=0)["label"])) == 32


def test_every_state_but_the_last_is_labelled_and_reinforce_is_published_first(db):
    memory = StagedMemory(db)
    assert Collector(memory, line, value).collect(2, previous, k=1) == {"reinforce": 2, "new": 6}
    assert len(memory) == 0
    new = [((t, s), t * 100 + s**2) for t in (0, 1) for s in (1, 2, 3)]
    assert published(memory) == [((0, 0), -1), ((1, 0), -1), *new]


def test_values_from_the_rollout_are_not_queried_again_and_lengths_may_differ(db):
    paths = [line(1, None, length)[0] for length in (4, 1, 0, 3)]
    memory = StagedMemory(db)
    Collector(memory, lambda n, policy: (paths, [value(path) for path in paths]), None).collect(4, previous, 1)
    assert [label for _, label in published(memory)] == [-1, -1, 1, 4, 1]


def test_the_pools_keep_every_row_unless_capped_and_count_what_they_drop(db):
    for name, cap, kept in (("all", None, 1200), ("capped", 256, 256)):
        memory = StagedMemory(db, name, pool_capacity=cap)
        Collector(memory, line, value).collect(300)
        assert (memory.refresh(), memory.buffer.stats().staged_dropped) == (kept, 1200 - kept)


@pytest.mark.parametrize("k", [4, 5, 1000])
def test_k_beyond_the_trajectory_sends_everything_to_reinforce(db, k):
    assert Collector(StagedMemory(db), line, None).collect(2, previous, k) == {"reinforce": 8, "new": 0}


def test_differences_of_float32_states_are_taken_in_float64(db):
    memory = StagedMemory(db)
    collector = Collector(memory, lambda n, policy: line(n, policy, dtype=np.float32) + 100, value, order=1)
    collector.collect(2, lambda states: -states, k=1)
    states, labels = map(np.array, zip(*published(memory), strict=True))
    assert labels[:2].tolist() == (-states[:2]).tolist()
    np.testing.assert_allclose(labels[2:], np.stack([np.full(6, 100), 2 * states[2:, 1]], axis=1), rtol=1e-6)


def test_differences_are_central_with_the_step_asked_for(db):
    memory = StagedMemory(db)
    Collector(memory, line, lambda states: states[:, 1] ** 3, order=1, noise=0.5).collect(1)
    assert [label for _, label in published(memory)] == [[0, 3 * s**2 + 0.25] for s in range(4)]


DYNAMICS = np.array([[0.9, 0.3], [-0.2, 1.1]])


def play(firsts, actions):
    """A step leads from s to DYNAMICS @ s + a, and its value is the squared length of that."""
    paths = []
    for first, moves in zip(firsts, actions, strict=True):
        paths.append(np.array(list(accumulate(moves, lambda state, move: DYNAMICS @ state + move, initial=first))))
    return paths, [(path[1:] ** 2).sum(axis=1) for path in paths]


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("lengths", [(4, 4, 4), (5, 1, 0, 3)])
def test_labels_come_from_the_step_that_leaves_each_state(db, order, lengths):
    rng, k = np.random.default_rng(0), 1
    firsts, actions = rng.normal(size=(len(lengths), 2)), [rng.normal(size=(length, 2)) for length in lengths]
    form = np.array if len(set(lengths)) == 1 else list
    memory = StagedMemory(db)
    Collector(
        memory, lambda n, policy: tuple(map(form, (*play(firsts, actions), actions))),
        lambda moved, again: form(play(moved, again)[1]), order,
    ).collect(len(lengths), lambda states: -states if order else -states[:, 0], k)  # fmt: skip

    def state_at(step, first, moves):  # in closed form
        return matrix_power(DYNAMICS, step) @ first + sum(
            matrix_power(DYNAMICS, step - 1 - n) @ moves[n] for n in range(step)
        )

    expected = [
        (first, -first if order else -first[0]) for first, moves in zip(firsts, actions, strict=True) if len(moves)
    ]
    for first, moves in zip(firsts, actions, strict=True):
        for step in range(k, len(moves)):
            reached = state_at(step + 1, first, moves)
            gradient = 2 * matrix_power(DYNAMICS, step + 1).T @ reached
            expected.append((state_at(step, first, moves), gradient if order else reached @ reached))
    for found, wanted in zip(zip(*published(memory), strict=True), zip(*expected, strict=True), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-8)


def test_one_value_for_each_step_needs_no_other_function(db):
    memory = StagedMemory(db)
    Collector(memory, lambda n, policy: (line(n, policy, 3), [[5, 6], [7, 8]])).collect(2)
    assert published(memory) == [((0, 0), 5), ((0, 1), 6), ((1, 0), 7), ((1, 1), 8)]


@pytest.mark.parametrize(
    ("arguments", "policy", "message"),
    [
        ((line, lambda states: value(states).astype(np.float32), 1), np.negative, "float64"),
        ((lambda n, policy: line(n, policy) + 1e12, value, 1), np.negative, "too small"),
        ((line, value, 1), previous, "policy must return labels of shape"),
        ((line, lambda states: states), previous, "value must return labels of shape"),
        ((lambda n, policy: np.zeros((n, 4)), value), previous, "rollout must return"),
        ((line, lambda states: value(states + 0.1).astype(np.float32).tolist(), 1), np.negative, "float32"),
        ((lambda n, policy: (line(n, policy), np.ones((n, 4))), value, 1), np.negative, "playing the actions again"),
        ((lambda n, policy: (line(n, policy), [np.ones(4), np.ones(5)]),), previous, r"shape \(4,\); got \(5,\)"),
        ((lambda n, policy: (line(n, policy), None, []), lambda *_: [[1] * 4], 1), np.negative, "for 2 trajectories"),
        ((line,), previous, "need the function `value`"),
        ((line, value), None, "previous policy"),
    ],
)
def test_labels_that_would_be_wrong_are_refused_and_nothing_is_staged(db, arguments, policy, message):
    memory = StagedMemory(db)
    with pytest.raises(replaydb.InvalidInput, match=message):
        Collector(memory, *arguments).collect(2, policy, k=1)
    assert memory.buffer.stats().staged == 0


def test_collected_rows_survive_a_kill_unpublished(tmp_path):
    code = """
        from replaydb.stages import Collector, StagedMemory
        memory = StagedMemory(replaydb.open(sys.argv[1]))
        print(Collector(memory, lambda n, _: np.ones((n, 4, 2)), lambda s: s.sum(1)).collect(5), flush=True)
        input()
    """
    with start_python(code, path := tmp_path / "run.duckdb") as process:
        process.stdout.readline()
        kill(process.pid, owner_pid(path))
    with replaydb.open(path) as db:
        memory = StagedMemory(db)
        assert (len(memory), memory.refresh(), db.check()) == (0, 15, [])


def test_a_memory_that_names_its_own_embedding_opens_again(db):
    replaydb.stages.StagedMemory(db, "embedded", embedding="e").buffer.add({"state": 1.0, "e": np.ones(8, "float32")})
    assert len(replaydb.stages.StagedMemory(db, "embedded", embedding="e")) == 1
