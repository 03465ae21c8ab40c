"""Train DQN on 1,024 CartPoles, with 3-step returns and half of each batch from an offline data set.

Kill it at any moment, run it again, and it carries on.

python scripts/examples/many_envs.py --folder cartpoles
"""

import argparse
import copy
import os
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn

import replaydb
from replaydb.gym import RecordVectorEpisodes

ENVS = 1024
BATCH = 512
UPDATES_A_STEP = 4
SCALE = torch.tensor([1.0, 1.0, 10.0, 1.0])  # the pole's angle is small


def offline_data(db: replaydb.Store, rng: np.random.Generator) -> replaydb.Episodes:
    """Stands for a data set that you already have. Here it is made by a controller that often slips."""
    episodes = db.episodes("offline")
    if not db.state.get("complete"):
        episodes.clear()
        envs = RecordVectorEpisodes(gymnasium.make_vec("CartPole-v1", 256), episodes)
        obs, _ = envs.reset(seed=0)
        for _ in range(200):
            lean = obs[:, 2] + 0.5 * obs[:, 3] > 0
            obs, *_ = envs.step(np.where(rng.random(len(obs)) < 0.7, rng.integers(2, size=len(obs)), lean))
        envs.close()
        db.state["complete"] = True
    return episodes


class Learner:
    def __init__(self, weights: Path) -> None:
        self.step, self._weights = 0, weights
        self.net = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
        self._optimizer = torch.optim.Adam(self.net.parameters(), 2e-3)
        if weights.exists():
            self.step, net, optimizer = torch.load(weights)
            self.net.load_state_dict(net)
            self._optimizer.load_state_dict(optimizer)
        self._target = copy.deepcopy(self.net)

    def save(self) -> None:
        """To a new file first, so that a kill cannot leave half of one."""
        torch.save((self.step, self.net.state_dict(), self._optimizer.state_dict()), f"{self._weights}.new")
        os.replace(f"{self._weights}.new", self._weights)

    @torch.no_grad()
    def act(self, obs: np.ndarray) -> np.ndarray:
        return self.net(torch.from_numpy(obs) * SCALE).argmax(1).numpy()

    def learn(self, batch: replaydb.Batch) -> None:
        given = {name: torch.from_numpy(column) for name, column in batch.items()}
        with torch.no_grad():
            future = self._target(given["next_obs"] * SCALE).amax(1)
            wanted = 0.1 * given["reward"] + given["discount"] * ~given["terminated"] * future
        values = self.net(given["obs"] * SCALE).gather(1, given["action"][:, None])[:, 0]
        self._optimizer.zero_grad()
        nn.functional.mse_loss(values, wanted).backward()
        self._optimizer.step()
        with torch.no_grad():
            for slow, quick in zip(self._target.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(quick, 0.05)


def mean_return(learner: Learner) -> float:
    """Of the first episode of each of 100 new environments. The most is 500."""
    envs = gymnasium.make_vec("CartPole-v1", 100)
    obs, _ = envs.reset(seed=0)
    returns, going = np.zeros(100), np.ones(100, bool)
    while going.any():
        obs, rewards, terminated, truncated, _ = envs.step(learner.act(obs))
        returns += rewards * going
        going &= ~(terminated | truncated)
    return returns.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("cartpoles"), help="holds the stores and the weights")
    parser.add_argument("--steps", type=int, default=100, help="of all the environments at once, over every start")
    parser.add_argument("--save-every", type=int, default=10, help="steps between saves of the weights")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    options.folder.mkdir(parents=True, exist_ok=True)
    learner = Learner(options.folder / "weights.pt")
    rng = np.random.default_rng([options.seed, learner.step])
    with replaydb.open(options.folder / "offline.duckdb") as data, replaydb.open(options.folder / "run.duckdb") as db:
        online = db.episodes("online", capacity=1_000_000)
        mixed = replaydb.Mixture([(offline_data(data, rng), 0.5), (online, 0.5)])
        envs = RecordVectorEpisodes(gymnasium.make_vec("CartPole-v1", ENVS), online)
        obs, _ = envs.reset(seed=options.seed + learner.step)
        print(f"starting at step {learner.step} with {len(online)} transitions: return {mean_return(learner):.0f}")
        while learner.step < options.steps:
            obs, *_ = envs.step(np.where(rng.random(ENVS) < 0.1, rng.integers(2, size=ENVS), learner.act(obs)))
            for _ in range(UPDATES_A_STEP):
                learner.learn(mixed.sample(BATCH, n_step=3, gamma=0.98, rng=rng))
            learner.step += 1
            if learner.step % options.save_every == 0 or learner.step == options.steps:
                learner.save()
                print(f"step {learner.step}: return {mean_return(learner):.0f}", flush=True)
        envs.close()


if __name__ == "__main__":
    main()
