"""Windows and goals against a plain model, through eviction, compaction and restarts."""

import subprocess
import sys

import numpy as np
import pytest

import replaydb
from support import kill, owner_pid


class Walker:
    """One stream. Its actions count up from `first`, and its newest frame is the last action plus one."""

    def __init__(self, name, first, depth):
        self.name, self.next, self.depth, self.writer = name, first, depth, None

    def observation(self, action):
        frames = np.arange(action - self.depth + 1, action + 1)
        return {"achieved_goal": frames, "desired_goal": -frames}

    def play(self, episodes, rng):
        steps, first = int(rng.integers(1, 40)), self.next
        self.next += steps
        self.writer = self.writer or episodes.writer(self.name)
        if self.writer.episode is None and rng.random() < 0.5:
            obs = [self.observation(action) for action in range(first, self.next + 1)]
            return episodes.add_episode(obs, np.arange(first, self.next), np.zeros(steps), stream=self.name)
        for action in range(first, self.next):
            if self.writer.episode is None:
                self.writer.reset(self.observation(action))
            self.writer.step(action, 0.0, self.observation(action + 1), bool(rng.random() < 0.1))


@pytest.mark.parametrize("depth", [1, 3])
def test_every_window_and_goal_is_one_that_the_model_has(tmp_path, depth):
    rng = np.random.default_rng(depth)
    walkers = [Walker(f"env-{n}", 10**6 * n, depth) for n in range(3)]
    for _ in range(2):
        with replaydb.open(tmp_path / "store.duckdb", in_process=True) as db:
            eps = db.episodes("e", capacity=200, frame_stack=depth)
            for turn in range(100):
                walkers[rng.integers(3)].play(eps, rng)
                if turn % 5 == 4:
                    held = eps.get(eps.ids())
                    check_windows(eps, held, int(rng.integers(2, 30)), filtered=turn % 25 == 24)
                    check_goals(eps, held, {walker.writer.episode for walker in walkers if walker.writer})
            assert db.check() == []
        for walker in walkers:
            walker.writer = None


def check_windows(eps, held, length, filtered):
    actions = {action for action in held["action"].tolist() if not filtered or action % 31}
    starts = sorted(action for action in actions if actions.issuperset(range(action, action + length)))
    options = {"where": "action % 31 != 0", "every_step": True} if filtered else {}
    batch = eps.sequences(999, length, across=True, replace=False, **options)
    assert sorted(batch["action"][:, 0]) == starts and (np.diff(batch["action"]) == 1).all()
    assert (batch["obs"]["achieved_goal"][..., -1] == batch["action"]).all()
    assert (batch["next_obs"]["achieved_goal"] == batch["obs"]["achieved_goal"] + 1).all()
    if starts:
        assert set(eps.sequences(3, length, across=True, **options)["action"][:, 0]) <= set(starts)


def check_goals(eps, held, still_open):
    episode_of = dict(zip(held["action"].tolist(), held["episode"].tolist(), strict=True))
    ended = {action for action, episode in episode_of.items() if episode not in still_open}
    hindsight = replaydb.Hindsight(lambda achieved, desired: np.zeros(len(desired)), strategy="episode", share=1)
    if ended:
        batch = eps.sample(4000, rng=0, hindsight=hindsight)
        goals = (batch["obs"]["desired_goal"][:, -1] - 1).tolist()
        assert set(goals) == set(batch["action"].tolist()) == ended
        assert [episode_of[goal] for goal in goals] == batch["episode"].tolist()


ADD_FOR_EVER = """
import itertools, sys, numpy as np, replaydb
eps = replaydb.open(sys.argv[1]).episodes("e")
for n in itertools.count(1):
    eps.add_episode(np.zeros((3001, 8)), np.zeros(3000), np.ones(3000))
    if n == 10:
        eps.flush()
    print(n, flush=True)
"""


@pytest.mark.slow
def test_a_kill_leaves_whole_episodes_only(tmp_path):
    path = tmp_path / "store.duckdb"
    with subprocess.Popen([sys.executable, "-c", ADD_FOR_EVER, path], stdout=subprocess.PIPE) as writer:
        assert [int(writer.stdout.readline()) for _ in range(60)][-1] == 60
        kill(writer.pid, owner_pid(path))
    with replaydb.open(path, in_process=True) as db:
        ends = db.sql("SELECT status, length, count(*) AS n FROM meta.episodes GROUP BY ALL").to_pylist()
        assert ends == [{"status": "terminated", "length": 3000, "n": len(db["e"]) / 3000}] and ends[0]["n"] >= 10
