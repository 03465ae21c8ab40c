"""The memory-bounded wrapper: real sizes, honest counters, and a budget that always wins."""

import copy
import dataclasses
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import replaydb

gymnasium = pytest.importorskip("gymnasium")

from replaydb.gym._memory import MemoryBounded  # noqa: E402

STATES = np.random.default_rng(0).normal(size=(200, 64)).astype(np.float32)
CODE = 64 * 3 // 8 + 8
CODE_ROW = 32 + 8 + CODE
SNAPSHOT = 32 + 2 * 4 * 64 + 3 * 8 + CODE  # obs and embedding; step, action and reward


class Walk(gymnasium.Env):
    """It goes through STATES, and gives each as its embedding too."""

    observation_space = gymnasium.spaces.Box(-9, 9, (64,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, reward=1.0, observe=lambda state: state):
        self.reward, self.observe, self.time = reward, observe, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options = options
        return self.observe(STATES[-1]), {}

    def step(self, action):
        self.time += 1
        state = STATES[self.time - 1]
        return self.observe(state), self.reward, False, False, {"embedding": state, "time": self.time - 1}


def run(env, steps, **reset):
    env.reset(**reset)
    outcomes = [env.step(0) for _ in range(steps)]
    return [outcome[1] for outcome in outcomes], [outcome[4]["memory"] for outcome in outcomes]


def test_quant_mode_shrinks_old_snapshots_and_keeps_the_last_three_whole(db):
    budget = 3 * SNAPSHOT + 20 * CODE_ROW
    env = MemoryBounded(Walk(), db, budget)
    rewards, reports = run(env, 40)
    assert rewards == [1] * 40
    assert reports[-1] == {
        "memory_used": budget, "memory_budget": budget, "compressed_chunks": 20, "truncated_snapshots": 17,
        "mode": "quant",
    }  # fmt: skip
    np.testing.assert_array_equal(env.memory.to_dict()["obs"], STATES[37:40])
    found = env.memory.nearest(STATES[17:40], 1)
    assert [(batch["step"][0], batch.compressed[0]) for batch in found] == [(n, n < 37) for n in range(17, 40)]


def test_baseline_mode_drops_old_snapshots_and_protects_the_last_ten(db):
    env = MemoryBounded(Walk(), db, 10 * SNAPSHOT + 500, "baseline")
    rewards, reports = run(env, 15)
    assert (rewards, env.memory.to_dict()["step"].tolist()) == ([1] * 15, list(range(5, 15)))
    assert (reports[-1]["compressed_chunks"], reports[-1]["truncated_snapshots"]) == (0, 5)
    rewards, _ = run(MemoryBounded(Walk(), db, 10 * SNAPSHOT - 1, "baseline"), 11)
    assert rewards == [1] * 9 + [0.8] * 2


@pytest.mark.parametrize("mode", ["quant", "baseline"])
def test_sizes_are_real_and_use_never_exceeds_the_budget(db, mode):
    sizes = np.random.default_rng(1).integers(60, size=80) ** 2
    env = MemoryBounded(Walk(), db, 3000, mode, snapshot=lambda obs, info: {"log": "x" * sizes[info["time"]]})
    _, reports = run(env, 80)
    assert reports[0]["memory_used"] == 32 + 8 + 4 * 64 + CODE + sizes[0]
    assert max(report["memory_used"] for report in reports) <= 3000
    whole = db.sql("SELECT coalesce(sum(_bytes), 0)::INT AS n FROM memory")["n"][0].as_py()
    assert reports[-1]["memory_used"] == whole + CODE_ROW * db.sql("FROM meta.codes").num_rows


def test_dropped_codes_are_counted(db):
    env = MemoryBounded(Walk(), db, 3 * SNAPSHOT + 60 * CODE_ROW, max_codes=50, quantize_prod=True)
    _, reports = run(env, 100)
    assert (reports[-1]["compressed_chunks"], reports[-1]["truncated_snapshots"]) == (50, 46)
    assert env.memory.stats().codes_dropped == 46


@pytest.mark.parametrize("blank", [None, [], np.zeros(64)], ids=["none", "empty", "zero"])
def test_snapshots_with_no_embedding_are_dropped_and_counted(db, blank):
    env = MemoryBounded(Walk(), db, 4 * SNAPSHOT, embed=lambda obs, info: blank if info["time"] % 2 else obs)
    _, reports = run(env, 13)
    assert (reports[-1]["compressed_chunks"], reports[-1]["truncated_snapshots"]) == (5, 5)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist], ids=["ndarray", "list"])
def test_an_embedding_may_be_an_array_or_a_list(db, form):
    env = MemoryBounded(Walk(), db, "1MB", embed=lambda obs, info: form(obs))
    run(env, 3)
    assert env.memory.nearest(STATES[1], 1)["step"] == [1]


@pytest.mark.parametrize(
    ("reward", "penalty", "expected"), [(1, 0.2, 0.8), (-0.9, 0.2, -1), (-5, 0.2, -5), (1, 0.25, 0.75), (1, 0, 1)]
)
def test_the_budget_beats_the_protected_snapshots_and_a_penalty_never_helps(db, reward, penalty, expected):
    rewards, reports = run(MemoryBounded(Walk(reward), db, 3 * SNAPSHOT - 1, penalty=penalty), 5)
    assert rewards == [reward] * 2 + [expected] * 3
    assert max(report["memory_used"] for report in reports) < 3 * SNAPSHOT


def test_a_snapshot_larger_than_the_budget_is_counted_and_penalised_while_protected(db):
    env = MemoryBounded(Walk(), db, 5000, snapshot=lambda obs, info: {"log": "x" * 9000 * (info["time"] == 4)})
    rewards, reports = run(env, 9)
    assert rewards == [1] * 4 + [0.8] * 3 + [1] * 2
    assert reports[-1]["truncated_snapshots"] == 1


def test_reset_clears_history_and_counters_unless_asked_to_keep_them(db):
    env = MemoryBounded(Walk(), db, 4 * SNAPSHOT)
    _, reports = run(env, 20)
    assert env.reset(options={"keep_history": True, "level": 2})[1]["memory"] == reports[-1]
    assert env.unwrapped.options == {"level": 2}
    env.close()
    resumed = MemoryBounded(Walk(), db, 4 * SNAPSHOT, keep_history=True)
    assert resumed.reset()[1]["memory"] == reports[-1]
    assert resumed.step(0)[4]["memory"]["truncated_snapshots"] == reports[-1]["truncated_snapshots"] + 1
    cleared = {"memory_used": 0, "compressed_chunks": 0, "truncated_snapshots": 0}
    assert resumed.reset(options={"keep_history": False})[1]["memory"] == reports[-1] | cleared
    assert len(resumed.memory.nearest(STATES[19])) == 0


def test_open_environments_never_share_a_memory(db):
    first, second = (MemoryBounded(Walk(), db, "1MB") for _ in range(2))
    run(first, 5)
    envs = (second, copy.deepcopy(first), gymnasium.make(MemoryBounded(gymnasium.make("CartPole-v1"), db, "1MB").spec))
    for env in envs:
        run(env, 2)
    assert [len(env.memory) for env in (first, *envs)] == [5, 2, 2, 2]
    assert len({env.memory.name for env in (first, *envs)}) == 4 and second.memory.name == "memory_2"
    for options in ({"name": "memory"}, {"keep_history": True}):
        with pytest.raises(replaydb.Busy, match="its own name="):
            MemoryBounded(Walk(), db, "1MB", **options)
    for env in envs:
        env.close()


@pytest.mark.slow
def test_nor_do_those_of_other_processes(db):
    envs = gymnasium.vector.AsyncVectorEnv([lambda: MemoryBounded(Walk(), db, "1MB")] * 2)
    envs.reset()
    for _ in range(3):
        envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([True, False])})
    envs.close()
    assert sorted(stats.rows for stats in db.stats()) == [0, 3]


def test_a_smaller_budget_needs_shrink(db):
    with MemoryBounded(Walk(), db, "1MB") as env:
        run(env, 20)
    with pytest.raises(replaydb.InvalidInput, match="shrink=True"):
        MemoryBounded(Walk(), db, 4 * SNAPSHOT, keep_history=True)
    assert len(env.memory) == 20
    assert len(MemoryBounded(Walk(), db, 4 * SNAPSHOT, keep_history=True, shrink=True).memory) == 3


@dataclasses.dataclass(frozen=True)
class Frozen:
    memory_used: int
    memory_budget: int


@pytest.mark.parametrize("kind", [dict, Frozen, SimpleNamespace, namedtuple("Named", "memory_used memory_budget")])
def test_observations_that_have_the_memory_fields_get_them(db, kind):
    own = kind(memory_used=np.zeros(1, np.float32), memory_budget=0)
    env = MemoryBounded(Walk(observe=lambda state: own), db, 9000, snapshot=lambda obs, info: {})
    env.reset()
    obs, *_, info = env.step(0)
    get = dict.get if kind is dict else getattr
    assert (get(obs, "memory_used").tolist(), get(obs, "memory_budget")) == ([info["memory"]["memory_used"]], 9000)
    assert (get(obs, "memory_used").dtype, get(own, "memory_budget")) == (np.float32, 0)


@pytest.mark.parametrize(
    "options", [{"mode": "qaunt"}, {"budget": None}, {"penalty": -1}, {"keep_last": 0}, {"bits": 9}, {"embed": "obs"}]
)
def test_bad_options_are_refused_by_name(db, options):
    with pytest.raises(replaydb.InvalidInput, match=next(iter(options))):
        MemoryBounded(Walk(), db, **{"budget": 9000} | options)
    assert list(db) == []


def test_another_buffer_of_that_name_is_not_taken_over(db):
    db.buffer("memory").add({"x": 1})
    with pytest.raises(replaydb.InvalidInput, match="another name"):
        MemoryBounded(Walk(), db, 9000)
    assert len(db.buffer("memory")) == 1


def test_a_real_environment_is_unchanged_but_for_the_report(db):
    plain = gymnasium.make("CartPole-v1")
    env = MemoryBounded(gymnasium.make("CartPole-v1"), db, 600, embed=lambda obs, info: obs)
    np.testing.assert_array_equal(env.reset(seed=0)[0], plain.reset(seed=0)[0])
    for action in [0, 1] * 6:
        np.testing.assert_equal(env.step(action)[:4], plain.step(action)[:4])
    assert env.memory.stats().compressed > 0


def test_a_staged_memory_is_not_put_where_a_reset_would_clear_it(db):
    with MemoryBounded(Walk(), db, "10kB") as env:
        with pytest.raises(replaydb.InvalidInput, match="another name="):
            replaydb.stages.StagedMemory(db)
        assert env.memory.stats().capacity is None
    memory = replaydb.stages.StagedMemory(db, "pairs")
    memory.stage(np.zeros((3, 2)), np.ones(3))
    memory.refresh()
    with pytest.raises(replaydb.InvalidInput):
        MemoryBounded(Walk(), db, "10kB", name="pairs")
    assert len(memory) == 3
